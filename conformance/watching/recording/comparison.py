"""Finds where two recorded runs part."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from conformance.report.terminal import plain
from conformance.watching.recording.format import Rank, RecordedUpdate, RunRecord, Tensors


class Difference(NamedTuple):
    quantity: str
    detail: str


@dataclass(frozen=True)
class Parting:
    rank: int
    update: int
    agreed_at: int
    """The latest update before it that both records have, or -1."""
    differences: list[Difference]
    """In the order in which an update brings them about."""


def compare(first: RunRecord, second: RunRecord, tolerance: float | None) -> tuple[str, bool]:
    """Return the comparison as text, and whether the runs differ. Without a tolerance, every bit counts."""
    lines = [f"A: {_title(first)}", f"B: {_title(second)}", ""]
    manner = "exactly" if tolerance is None else f"within a relative tolerance of {tolerance:g}"
    others = {rank.rank: rank for rank in second.ranks}
    pairs = [(rank, others[rank.rank]) for rank in first.ranks if rank.rank in others]
    partings = [parting for ours, theirs in pairs if (parting := find_parting(ours, theirs, tolerance))]
    mismatches = list(_mismatches(first, second, pairs))
    if partings:
        parting = min(partings, key=lambda parting: (parting.update, -len(parting.differences)))
        lines += _describe(parting, has_ranks=len(pairs) > 1)
        lines += ["", f"Compared {manner}."]
    elif pairs:
        shared = min(min(ours.total, theirs.total) for ours, theirs in pairs)
        lines.append(f"The runs agree {manner} over {'their first' if mismatches else 'all'} {shared:,} updates.")
    return "\n".join(map(plain, [*lines, *mismatches])), bool(partings or mismatches)


def find_parting(first: Rank, second: Rank, tolerance: float | None) -> Parting | None:
    others = {update.number: update for update in second.updates}
    begun: set[int] = set()
    agreed_at = -1
    for ours in first.updates:
        theirs = others.get(ours.number)
        if theirs is None:
            continue
        optimizer = first.optimizers[ours.optimizer]
        differences = []
        if ours.optimizer not in begun:
            begun.add(ours.optimizer)
            weights = second.optimizers[theirs.optimizer].first_weights
            differences += _tensors("initial weights", optimizer.parts, optimizer.first_weights, weights, tolerance)
        differences += _differences(ours, theirs, optimizer.parts, tolerance)
        if not differences and tolerance is None and ours.history != theirs.history:
            differences.append(Difference("history", "this update is the same, but an earlier one was not"))
        if differences:
            return Parting(first.rank, ours.number, agreed_at, differences)
        agreed_at = ours.number
    return None


def _title(record: RunRecord) -> str:
    ranks = f" on {len(record.ranks)} ranks" if len(record.ranks) > 1 else ""
    ending = "" if record.complete else ", ended early"
    return f"{record.program} ({record.trainer}), {record.ranks[0].total:,} updates{ranks}{ending}"


def _mismatches(first: RunRecord, second: RunRecord, pairs: list[tuple[Rank, Rank]]) -> Iterator[str]:
    ranks = [[rank.rank for rank in record.ranks] for record in (first, second)]
    if ranks[0] != ranks[1]:
        yield f"They differ in their ranks: A has {ranks[0]}, and B {ranks[1]}."
    for ours, theirs in pairs:
        if ours.total != theirs.total:
            yield f"They differ in length: A makes {ours.total:,} updates, and B {theirs.total:,}."
            return


def _describe(parting: Parting, *, has_ranks: bool) -> list[str]:
    when = f"at update {parting.update}"
    if parting.update > parting.agreed_at + 1:
        when = f"after update {parting.agreed_at} and by update {parting.update}, the next that both have kept"
    where = f" on rank {parting.rank}" if has_ranks else ""
    lines = [f"The runs part {when}{where}, first in the {parting.differences[0].quantity}."]
    return lines + [f"  {quantity}: {detail}" for quantity, detail in parting.differences]


def _differences(
    ours: RecordedUpdate, theirs: RecordedUpdate, parts: list[str], tolerance: float | None
) -> Iterator[Difference]:
    if detail := _other_batch(ours, theirs, is_exact=tolerance is None):
        yield Difference("batch", detail)
    if not _is_close(ours.loss, theirs.loss, tolerance):
        yield Difference("loss", f"{ours.loss!r} against {theirs.loss!r}")
    if not _have_same_rates(ours.rates, theirs.rates, tolerance):
        yield Difference("rates", f"{ours.rates} against {theirs.rates}")
    yield from _tensors("gradients", parts, ours.gradients, theirs.gradients, tolerance)
    yield from _tensors("weights", parts, ours.weights, theirs.weights, tolerance)


def _other_batch(ours: RecordedUpdate, theirs: RecordedUpdate, *, is_exact: bool) -> str:
    """Return how two updates' batches differ, if they do."""
    if not (ours.batch and theirs.batch):
        return "the model is given other inputs" if ours.inputs != theirs.inputs else ""
    if ours.batch == theirs.batch:
        return ""
    if not (ours.indices and theirs.indices):
        return "it has other contents"
    if ours.indices != theirs.indices:
        return "it has other samples"
    # A digest cannot tell rounding from more. If it is more, the loss shows that.
    return "it has the same indices, but other contents" if is_exact else ""


def _is_close(ours: float, theirs: float, tolerance: float | None) -> bool:
    return (math.isnan(ours) and math.isnan(theirs)) or math.isclose(ours, theirs, rel_tol=tolerance or 0.0)


def _have_same_rates(ours: list[float], theirs: list[float], tolerance: float | None) -> bool:
    if len(ours) != len(theirs):  # One program has split a group.
        ours = sorted(set(ours))
        theirs = sorted(set(theirs))
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs, [tolerance] * len(ours)))


def _tensors(
    quantity: str, parts: list[str], ours: Tensors, theirs: Tensors, tolerance: float | None
) -> list[Difference]:
    if _whole_digest(ours) == _whole_digest(theirs):  # That holds also if the parameters are in another order.
        return []
    if len(ours.digests) != len(theirs.digests):
        return [Difference(quantity, "the optimizers have different numbers of parameters")]
    # A part whose gradient is all rounding, as a bias before a normalization, is held against the typical part.
    least_scale = math.hypot(*ours.norms) / len(ours.norms)
    distances = {}
    for index, digest in enumerate(ours.digests):
        if digest != theirs.digests[index]:
            distances[index] = _distance(ours, theirs, index, least_scale)
    beyond = [index for index, distance in distances.items() if tolerance is None or distance > tolerance]
    if not beyond:
        return []
    name = parts[beyond[0]] if beyond[0] < len(parts) else f"part {beyond[0]}"
    detail = f"{name}, by about {distances[beyond[0]]:.1e} of its size"
    if len(beyond) > 1:
        detail += f", and {len(beyond) - 1} more of {len(ours.digests)} parts"
    return [Difference(quantity, detail)]


def _whole_digest(tensors: Tensors) -> int:
    return sum(int(digest, 16) for digest in tensors.digests) % 2**32


def _distance(ours: Tensors, theirs: Tensors, index: int, least_scale: float) -> float:
    """Return an estimate of the distance between two parts, relative to their size."""
    norms = ours.norms[index], theirs.norms[index]
    if not all(map(math.isfinite, norms)):
        return 0.0 if repr(norms[0]) == repr(norms[1]) else math.inf
    apart = max(abs(norms[0] - norms[1]), abs(ours.projections[index] - theirs.projections[index]))
    scale = max(*norms, least_scale if math.isfinite(least_scale) else 0.0)
    return apart / scale if scale else 0.0
