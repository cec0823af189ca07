"""Reads and writes the files that users name on the command line."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from conformance.results import Report
from spec import files


class UsageError(Exception):
    """The command cannot do what it was asked. The message says why, and what to do."""


def check_writable(path: Path) -> None:
    """Refuse now what could not be written once the run is over."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    if path.is_dir():
        raise UsageError(f"Cannot write {path}: it is a folder. Name a file.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: permission denied.")


def write_text(path: Path, text: str) -> None:
    """Replace the file whole, or leave it as it was."""
    try:
        files.write_text(path, text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def render_json(report: Report, *, strict: bool) -> str:
    """Return the report as JSON. It is the same whether or not the run is strict, since it holds no verdict."""
    return report.model_dump_json(indent=1, exclude_none=True) + "\n"


def read_document(path: Path) -> Any:
    return files.parse_json(files.read_text(path), path)


def read_report(path: Path) -> Report:
    return report_of(read_document(path), path)


def report_of(document: Any, path: Path) -> Report:
    """Return the report that a parsed file holds, or raise a `UsageError` that says why it is none."""
    try:
        return Report.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",):
            raise UsageError(
                f"{path} has report format {first['input']!s:.40}. Upgrade trainer-hookspec to read it."
            ) from None
        place = ".".join(map(str, first["loc"]))
        raise UsageError(
            f"{path} is not a report from `run --json`: {place}{': ' * bool(place)}{first['msg']}"
        ) from None
