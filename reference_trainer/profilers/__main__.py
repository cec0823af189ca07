"""Prints a saved profile, compares two, or sets those of a job's ranks side by side."""

import argparse

from reference_trainer.profilers import Profile
from reference_trainer.profilers.profiler import print_anywhere


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m reference_trainer.profilers", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("profile", nargs="?", help="a saved profile (.json)")
    parser.add_argument("after", nargs="?", help="a later one, to compare it with")
    source.add_argument("--ranks", nargs="+", metavar="PROFILE", help="one saved profile for each rank")
    options = parser.parse_args(argv)
    try:
        text = _describe(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    print_anywhere(text)


def _describe(options: argparse.Namespace) -> str:
    if options.ranks:  # A shell's `*` puts rank 10 before rank 2.
        return Profile.across_ranks([Profile.load(path) for path in sorted(options.ranks, key=lambda p: (len(p), p))])
    profile = Profile.load(options.profile)
    if options.after is None:
        return profile.summary() or "The profile has no spans."
    return profile.compare(Profile.load(options.after))


if __name__ == "__main__":
    main()
