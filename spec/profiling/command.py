"""The command that prints a saved profile, compares two, or sets those of a job's ranks side by side."""

import argparse
import math
from pathlib import Path

from spec.files import write_text
from spec.profiling.comparison import slowdown
from spec.profiling.profile import Profile
from spec.profiling.text import print_anywhere

DESCRIPTION = "print a saved profile, or compare two; exit 1 past --max-slowdown"


def _percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 up, such as 10")
    return percent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("profile", nargs="?", help="a saved profile (.json)")
    parser.add_argument("after", nargs="?", help="a later one, to compare it with")
    source.add_argument("--ranks", nargs="+", metavar="PROFILE", help="one saved profile for each rank")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also draw the last profile named, as one HTML page")
    parser.add_argument(
        "--max-slowdown", type=_percent, metavar="PERCENT", help="exit 1 if the later run is slower by more than this"
    )


def run(options: argparse.Namespace) -> int:
    """Run the command, and return its exit status. A bad file raises `OSError` or `ValueError`."""
    if options.max_slowdown is not None and options.after is None:
        raise ValueError("--max-slowdown compares two profiles. Name the earlier one, then the later one.")
    # A shell's `*` puts rank 10 before rank 2.
    paths = sorted(options.ranks or (), key=lambda path: (len(path), path))
    paths = paths or [path for path in (options.profile, options.after) if path is not None]
    if options.html and options.html.resolve() in [Path(path).resolve() for path in paths]:
        raise ValueError(f"--html would overwrite the profile {options.html}. Name another file.")
    profiles = [Profile.load(path) for path in paths]
    if options.ranks:
        print_anywhere(Profile.across_ranks(profiles))
    elif options.after is None:
        print_anywhere(profiles[0].summary() or "The profile has no spans.")
    else:
        print_anywhere(profiles[0].compare(profiles[1]))
    if options.html:
        write_text(options.html, profiles[-1].html())
    if options.max_slowdown is None:
        return 0
    percent = slowdown(*profiles)
    failed = percent > options.max_slowdown
    change = f"{abs(percent):.1f}% {'less' if percent < 0 else 'more'}"
    print(f"\n{'FAILED' if failed else 'PASSED'}: the run takes {change} time; the limit is {options.max_slowdown:g}%.")
    return int(failed)
