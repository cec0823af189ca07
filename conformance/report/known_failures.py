"""The user's file of failures that they know about."""

import re
from bisect import bisect
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError

from conformance.report.files import UsageError, write_text
from conformance.results import EXPLORED, Report, Result, Status
from spec.files import parse_toml, read_text
from spec.spelling import closest

FORMAT = 1
ENTRY_LIMIT = 5000
ID_LIMIT = 1000
# Keeping comments takes a parser that needs a hundred times the text's size.
_UPDATE_MEBIBYTES, _UPDATE_LINES = 2, 100_000
_MOST_FULL_SEARCHES = 20
"""For a hint among all ids. Thousands may be stale, so later ones are compared with their alphabetical neighbours."""
_NEIGHBOURS = 5
_GLOB = re.compile(r"[*?[]")
_SHAPE = 'Write each entry as a [[failure]] table with id = "..." and reason = "...".'


class Entry(NamedTuple):
    pattern: str
    reason: str
    checks: tuple[str, ...]
    """The ids that the pattern matches, sorted."""


class KnownFailures:
    def __init__(
        self, path: Path, check_ids: Collection[str], *, updating: bool = False, explored: bool = False
    ) -> None:
        """Read the file. If `updating`, it may be missing, and is refused now if `update` could not rewrite it.

        One file serves `run` and `explore`, and each leaves the other's entries alone.
        """
        self._explored = explored
        self._path = path
        self._check_ids = dict.fromkeys(sorted(check_ids))
        text = f"format = {FORMAT}\n" if updating and not path.exists() else read_text(path)
        self._entries = self._read_entries(text)
        self._document = self._with_comments(text) if updating else None

    def patterns(self) -> list[str]:
        return [entry.pattern for entry in self._entries]

    def excused(self) -> frozenset[str]:
        return frozenset().union(*(entry.checks for entry in self._entries))

    def refuse_unknown_ids(self) -> None:
        for number, entry in enumerate(self._entries, start=1):
            if not entry.checks and (problem := self._problem(entry, {})):
                raise UsageError(self._describe(number, entry, problem))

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
        problems: list[str] = []
        for number, entry in enumerate(self._entries, start=1):
            if problem := self._problem(entry, by_id):
                problems.append(self._describe(number, entry, problem, looks_far=len(problems) < _MOST_FULL_SEARCHES))
        return report.model_copy(update={"results": results, "known_failure_problems": tuple(problems)})

    def update(self, report: Report) -> None:
        """Rewrite the file to list just what fails. Entries that still hold keep their place, reason and comments."""
        assert self._document is not None, "the file was not opened for updating"
        by_id = {result.id: result for result in report.results}
        outdated = {index for index, entry in enumerate(self._entries) if self._problem(entry, by_id)}
        held = {check for index, entry in enumerate(self._entries) if index not in outdated for check in entry.checks}
        # What an outdated glob covered, and this run did not clear, is listed singly under the same reason.
        added = {
            check: self._entries[index].reason
            for index in sorted(outdated)
            for check in self._entries[index].checks
            if check not in by_id or by_id[check].status in (Status.FAIL, Status.ERROR)
        }
        added = {
            each.id: report.details[each.id].cause for each in report.results if each.status is Status.FAIL
        } | added
        if not self._entries:  # An inline `failure = []` would take new entries on one line.
            self._document.pop("failure", None)
        tables: Any = self._document.setdefault("failure", tomlkit.aot())
        for index in sorted(outdated, reverse=True):
            del tables[index]
        for check in sorted(added.keys() - held):
            tables.append({"id": check, "reason": added[check]})
        text = tomlkit.dumps(self._document)
        entries = self._read_entries(text)  # First, so that no file is written that could not be read.
        write_text(self._path, text)
        self._entries = entries

    def _with_comments(self, text: str) -> tomlkit.TOMLDocument:
        if len(text) > _UPDATE_MEBIBYTES * 2**20 or text.count("\n") > _UPDATE_LINES:
            limits = f"{_UPDATE_MEBIBYTES} MiB and {_UPDATE_LINES:,} lines"
            raise UsageError(f"{self._path} is over the limit for updating, of {limits}. Use globs.")
        try:
            return tomlkit.parse(text)
        except TOMLKitError as error:
            raise UsageError(f"{self._path} is not valid TOML: {error}") from None

    def _describe(self, number: int, entry: Entry, problem: str, *, looks_far: bool = True) -> str:
        described = f"{self._path}, entry {number} ({entry.pattern}): {problem}"
        if entry.checks:
            return described
        ids = list(self._check_ids)
        if not looks_far:
            place = bisect(ids, entry.pattern)
            ids = ids[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        if close := closest(entry.pattern, ids):
            return f"{described} Did you mean {close[0]}?"
        return f"{described} Remove it."

    def _problem(self, entry: Entry, results: dict[str, Result]) -> str | None:
        if entry.pattern.startswith(EXPLORED) != self._explored:
            return None
        if not entry.checks and self._explored and _GLOB.search(entry.pattern):
            return None  # Another seed may find what it is for.
        if not entry.checks:
            return "stale, since no check has this id."
        judged = [results[check] for check in entry.checks if check in results]
        if passed := [result.id for result in judged if result.status is Status.PASS]:
            others = f" and {len(passed) - 1} more" if len(passed) > 1 else ""
            return f"unexpected pass of {passed[0]}{others}. Remove the entry, or narrow it."
        if len(judged) == len(entry.checks) and all(result.status is Status.UNSUPPORTED for result in judged):
            return "stale, since the trainer is not judged on this. Remove it."
        return None

    def _read_entries(self, text: str) -> list[Entry]:
        contents, path = parse_toml(text, self._path), self._path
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
        where = f"{self._path}, entry {number}" + (f" ({fields['id']!s:.200})" if "id" in fields else "")
        if unknown := sorted(fields.keys() - {"id", "reason"}):
            raise UsageError(f"{where} has the unknown key {unknown[0]!r}. {_SHAPE}")
        for name in ("id", "reason"):
            if not (isinstance(fields.get(name), str) and fields[name].strip()):
                raise UsageError(f"{where} has no text for `{name}`. {_SHAPE}")
        pattern = fields["id"].strip()
        if len(pattern) > ID_LIMIT:
            raise UsageError(f"{where} has an `id` over the limit of {ID_LIMIT} characters.")
        return Entry(pattern, fields["reason"].strip(), self._matching(pattern))

    def _matching(self, pattern: str) -> tuple[str, ...]:
        if not _GLOB.search(pattern):
            return (pattern,) if pattern in self._check_ids else ()
        literal = max(re.split(r"[*?]", pattern.partition("[")[0]), key=len)  # Finding it is quicker than matching.
        return tuple(check for check in self._check_ids if literal in check and fnmatchcase(check, pattern))
