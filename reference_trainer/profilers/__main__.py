"""Prints a saved profile, or compares two: `python -m reference_trainer.profilers BEFORE [AFTER]`."""

import argparse

from reference_trainer.profilers.profile import Profile
from reference_trainer.profilers.profiler import print_anywhere


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m reference_trainer.profilers", description="Print a saved profile, or compare two."
    )
    parser.add_argument("profile", help="a saved profile (.json)")
    parser.add_argument("after", nargs="?", help="a later one, to compare it with")
    options = parser.parse_args(argv)
    try:
        profile = Profile.load(options.profile)
        after = None if options.after is None else Profile.load(options.after)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    print_anywhere((profile.summary() or "The profile has no spans.") if after is None else profile.compare(after))


if __name__ == "__main__":
    main()
