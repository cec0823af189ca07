"""Gathers the evidence that needs a CUDA card: `python -m tests.on_gpu`.

This process imports neither torch nor the project. So it can say what is missing, and outlives whatever a part does to
the card.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.on_gpu import machine, summary
from tests.on_gpu.parts import PARTS
from tests.on_gpu.results import Outcome
from tests.on_gpu.running import Run

SECONDS = 465
"""Leaves time to stop the last part within eight minutes."""


def _arguments(argv, names):
    epilog = "Exit status: 0 nothing failed; 1 a part failed, ran out of time or was skipped on a card; 2 cannot start."
    parser = argparse.ArgumentParser("python -m tests.on_gpu", description=__doc__.partition(":")[0], epilog=epilog)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs what needs no card")
    parser.add_argument("--output", type=Path, default=Path("build/on_gpu"), metavar="FOLDER", help="(%(default)s)")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="the limit for the whole command (%(default)s)")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="only these checks of the suite")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(names)}")
    if arguments.seconds < 1:
        parser.error("--seconds must be at least 1")
    return arguments


def main(argv=None, parts=PARTS):
    started = time.monotonic()
    arguments = _arguments(argv, [part.name for part in parts])
    chosen = [part for part in parts if part.name in arguments.parts or not arguments.parts]
    log, page = arguments.output / "log.txt", arguments.output / "summary.md"
    results = {}
    try:
        machine.require_dependencies()
        heading = machine.describe(arguments.device, arguments.seconds)
        arguments.output.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")
    except (machine.Unfit, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    def write_summary():
        page.write_text(summary.render(heading, parts, results, time.monotonic() - started), encoding="utf-8")

    print(heading, flush=True)
    write_summary()
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(arguments.device, arguments.k, Path(scratch), log, deadline=started + arguments.seconds)
        for part in chosen:
            result = results[part.name] = run.part(part)
            print(f"{part.name}: {result.outcome} ({result.seconds:.0f} s)", flush=True)
            write_summary()  # After each, in case this process is killed.
    print(f"\n{page.read_text(encoding='utf-8')}\nWritten to {page}. Each part's output is in {log}.")
    accepted = {Outcome.PASSED, Outcome.PARTLY_RUN, *([Outcome.SKIPPED] if arguments.device == "cpu" else [])}
    return int(any(result.outcome not in accepted for result in results.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running part is stopped too.
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
