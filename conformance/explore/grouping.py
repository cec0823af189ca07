"""Tells which failures of an exploration are likely to be one defect."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from conformance.results import EXPLORED, Detail, Result, Status

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_NUMBERS = re.compile(rf"{_NUMBER}(?:, {_NUMBER})*")
_STAGE = re.compile(r"(?<![a-z])(?:train|training|val|validation|test|predict)(?![a-z])")


def grouped(results: Sequence[Result], details: Mapping[str, Detail]) -> dict[str, Detail]:
    """Return the details, in which failures that diverge alike, or need the very same features, name one group."""
    failures = [result for result in results if result.status is Status.FAIL]
    sharing: dict[Hashable, list[str]] = defaultdict(list)
    for result in failures:
        for mark in _marks(result, details[result.id]):
            sharing[result.level, mark].append(result.id)
    groups = {result.id: {result.id} for result in failures}
    for ids in sharing.values():
        joined = set[str]().union(*(groups[id] for id in ids))
        groups |= dict.fromkeys(joined, joined)
    names = {id: min(group) for id, group in groups.items() if len(group) > 1}
    return {id: detail.model_copy(update={"group": names.get(id)}) for id, detail in details.items()}


def _marks(result: Result, detail: Detail) -> Iterator[Hashable]:
    """Yield what a failure has in common with others of the same defect."""
    rule, _, features = result.id.removeprefix(EXPLORED).partition(".")
    expected, _, seen = result.message.rpartition(". Scenario ")[0].partition(". Seen: ")
    # One feature may bring several defects, and the rules on resuming are about different parts of the state.
    if "+" in features and not rule.startswith("resumed"):
        yield features
    if detail.traceback:
        yield "crash", _shape(seen)
    elif detail.traces:
        at = detail.traces.first_difference
        ours, theirs = ("".join(items[at : at + 1]) for items in (detail.traces.expected, detail.traces.observed))
        yield rule, _divergence(ours, theirs)
    else:
        yield rule, _divergence(expected, seen)


def _divergence(expected: str, seen: str) -> Hashable:
    """Return the words of a difference, and which way each number is off."""
    ours, theirs = (re.findall(_NUMBER, text) for text in (expected, seen))
    if len(ours) != len(theirs):
        return _shape(expected), _shape(seen), len(theirs) > len(ours)
    wrong = [(one, other) for one, other in zip(ours, theirs, strict=True) if one != other]
    if len(wrong) > 1 and any("." in one for one, _ in wrong):
        return expected, seen  # Any defect moves weights one way or the other, so only the same values tell.
    signs = ((float(other) > float(one)) - (float(other) < float(one)) for one, other in zip(ours, theirs, strict=True))
    return _shape(expected), _shape(seen), *signs


def _shape(text: str) -> str:
    """Return the text without its numbers and the names of its stages."""
    return _STAGE.sub("stage", _NUMBERS.sub("#", text))
