"""The user's file of failures that they know about."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError

from conformance.files import UsageError, read_text, write_text
from conformance.report.model import Report, Result, Status

FORMAT = 1
ENTRY_LIMIT = 5000
_SHAPE = 'Write each entry as a [[failure]] table with id = "..." and reason = "...".'


class Entry(NamedTuple):
    pattern: str
    reason: str
    checks: frozenset[str]
    """The ids that the pattern matches."""


class KnownFailures:
    def __init__(self, path: Path, check_ids: Collection[str], *, may_be_missing: bool = False) -> None:
        self._path = path
        self._check_ids = check_ids
        text = f"format = {FORMAT}\n" if may_be_missing and not path.exists() else read_text(path)
        try:
            self._document = tomlkit.parse(text)
        except TOMLKitError as error:
            raise UsageError(f"{path} is not valid TOML: {error}") from None
        self._entries = self._read_entries()

    def excused(self) -> frozenset[str]:
        return frozenset().union(*(entry.checks for entry in self._entries))

    def refuse_unknown_ids(self) -> None:
        for number, entry in enumerate(self._entries, start=1):
            if not entry.checks:
                raise UsageError(f"{self._path}, entry {number} ({entry.pattern}): {self._problem(entry, {})}")

    def apply(self, report: Report) -> Report:
        """The report with listed failures marked `known`, and with what is wrong with the list."""
        reasons = {check: entry.reason for entry in reversed(self._entries) for check in entry.checks}
        results = tuple(
            result.model_copy(
                update={"status": Status.KNOWN, "message": f"Known: {reasons[result.id]}\n{result.message}"}
            )
            if result.status is Status.FAIL and result.id in reasons
            else result
            for result in report.results
        )
        by_id = {result.id: result for result in report.results}
        problems = tuple(
            f"{self._path}, entry {number} ({entry.pattern}): {problem}"
            for number, entry in enumerate(self._entries, start=1)
            if (problem := self._problem(entry, by_id))
        )
        return report.model_copy(update={"results": results, "known_failure_problems": problems})

    def update(self, report: Report) -> None:
        """Rewrite the file to list just what fails. Entries that still hold keep their place, reason and comments."""
        by_id = {result.id: result for result in report.results}
        outdated = [index for index, entry in enumerate(self._entries) if self._problem(entry, by_id)]
        held = {check for index, entry in enumerate(self._entries) if index not in outdated for check in entry.checks}
        # What an outdated glob covered, and this run did not clear, is listed singly under the same reason.
        added = {
            check: self._entries[index].reason
            for index in outdated
            for check in self._entries[index].checks
            if check not in by_id or by_id[check].status in (Status.FAIL, Status.ERROR)
        }
        added = {
            each.id: report.details[each.id].cause for each in report.results if each.status is Status.FAIL
        } | added
        if not self._entries:  # An inline `failure = []` would take new entries on one line.
            self._document.pop("failure", None)
        tables: Any = self._document.setdefault("failure", tomlkit.aot())
        for index in reversed(outdated):
            del tables[index]
        for check in sorted(added.keys() - held):
            tables.append({"id": check, "reason": added[check]})
        write_text(self._path, tomlkit.dumps(self._document))
        self._entries = self._read_entries()

    def _problem(self, entry: Entry, results: dict[str, Result]) -> str | None:
        if not entry.checks:
            close = difflib.get_close_matches(entry.pattern, self._check_ids, n=1)
            return "stale, since no check has this id." + (f" Did you mean {close[0]}?" if close else " Remove it.")
        judged = [results[check] for check in sorted(entry.checks) if check in results]
        if passed := [result.id for result in judged if result.status is Status.PASS]:
            others = f" and {len(passed) - 1} more" if len(passed) > 1 else ""
            return f"unexpected pass of {passed[0]}{others}. Remove the entry, or narrow it."
        if len(judged) == len(entry.checks) and all(result.status is Status.UNSUPPORTED for result in judged):
            return "stale, since the trainer is not judged on this. Remove it."
        return None

    def _read_entries(self) -> list[Entry]:
        contents, path = self._document.unwrap(), self._path
        if contents.get("format", FORMAT) != FORMAT:
            raise UsageError(f"{path} has format {contents['format']!r}, and this release reads format {FORMAT}.")
        if unknown := sorted(contents.keys() - {"format", "failure"}):
            raise UsageError(f"{path} has the unknown key {unknown[0]!r}. {_SHAPE}")
        tables = contents.get("failure", [])
        if not isinstance(tables, list):
            raise UsageError(f"{path} has a `failure` that is not a list of entries. {_SHAPE}")
        if len(tables) > ENTRY_LIMIT:
            raise UsageError(f"{path} has {len(tables)} entries, and the limit is {ENTRY_LIMIT}. Use globs.")
        return [self._read_entry(number, table) for number, table in enumerate(tables, start=1)]

    def _read_entry(self, number: int, table: Any) -> Entry:
        fields = table if isinstance(table, dict) else {}
        where = f"{self._path}, entry {number}" + (f" ({fields['id']})" if "id" in fields else "")
        if unknown := sorted(fields.keys() - {"id", "reason"}):
            raise UsageError(f"{where} has the unknown key {unknown[0]!r}. {_SHAPE}")
        for name in ("id", "reason"):
            if not (isinstance(fields.get(name), str) and fields[name].strip()):
                raise UsageError(f"{where} has no text for `{name}`. {_SHAPE}")
        pattern = fields["id"].strip()
        is_exact = pattern in self._check_ids
        checks = [pattern] if is_exact else [check for check in self._check_ids if fnmatchcase(check, pattern)]
        return Entry(pattern, fields["reason"].strip(), frozenset(checks))
