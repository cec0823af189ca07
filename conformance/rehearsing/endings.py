"""Says how a run has ended that should not have."""

import re
import signal

from conformance.rehearsing.history import Run

_ERROR = re.compile(r"^(\[rank\d+\]: )?(?P<text>[\w.]*(Error|Exception|error)\b.*)$")
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)')
_LIBRARY = re.compile(r"-packages/|/lib/python|^<|/conformance/|/torch/")
_STYLE = re.compile(r"\x1b\[[\d;]*m")
_LONGEST = 300


def how_it_ended(run: Run) -> str:
    """Return the end of a sentence whose subject is the run, with the job's own error if it has printed one."""
    if run.has_stalled or run.status is None:
        return "stands still, and was killed."
    if run.status < 0:
        return f"is ended by signal {-run.status} ({signal.strsignal(-run.status)})."
    lines = [line.strip() for line in _STYLE.sub("", run.output).splitlines() if line.strip()]
    errors = [index for index, line in enumerate(lines) if _ERROR.match(line) and "ChildFailedError" not in line]
    if not lines:
        return f"exits with status {run.status}."
    if not errors:
        return f"exits with status {run.status}: {lines[-1][:_LONGEST]}"
    frames = [frame for line in lines[: errors[-1]] if (frame := _FRAME.search(line))]
    own = [frame for frame in frames if not _LIBRARY.search(frame["file"])]
    place = f" at {own[-1]['file']}:{own[-1]['line']}" if own else ""
    error = re.sub(r"^\[rank\d+\]: ", "", lines[errors[-1]])
    return f"exits with status {run.status}{place}: {error[:_LONGEST]}"
