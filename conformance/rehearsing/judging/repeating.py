"""Compares runs from the start: whether they are the same, and if not, why."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import Finding
from conformance.rehearsing.history import Feed, RankHistory, Run
from conformance.rehearsing.judging.epochs import Epochs
from conformance.rehearsing.judging.schedule import other_setting
from conformance.rehearsing.judging.trial import some_of
from conformance.rehearsing.messages import BatchDigest, TensorRole

_SEEDING = {
    "torch": "`torch.manual_seed`",
    "torch.cuda": "`torch.manual_seed`",
    "random": "`random.seed`",
    "numpy": "`numpy.random.seed`",
}
_ENOUGH_SAMPLES = 8


class Quantity(Enum):
    """What two runs can first differ in, in the order in which a feed comes to them."""

    INITIAL_WEIGHTS = auto()
    ORDER = auto()
    CONTENTS = auto()
    RESULT = auto()


class FeedParting(NamedTuple):
    """The first difference between two runs."""

    position: int
    rank: int
    quantity: Quantity
    text: str


def find_parting(first: Run, second: Run) -> FeedParting | None:
    """Return the first difference between two runs from the start, as far as both go."""
    partings = [_parting(trace, second.traces[rank], rank) for rank, trace in list(first.traces.items())]
    if second.disturbed_at is not None:
        partings = [parting for parting in partings if parting and parting.position < max(1, second.disturbed_at)]
    return min(
        filter(None, partings),
        key=lambda parting: (parting.position, parting.quantity.value, parting.rank),
        default=None,
    )


def have_same_batches(first: Run, second: Run, start: int = 0) -> bool:
    """Return whether a run has the batches that another has from a position on."""
    return all(
        ours.batch.digest == theirs.batch.digest
        for rank, trace in list(first.traces.items())
        for ours, theirs in zip(trace.feeds[start:], second.traces[rank].feeds[: second.disturbed_at], strict=False)
        if ours.batch is not None and theirs.batch is not None
    )


def _parting(first: RankHistory, second: RankHistory, rank: int) -> FeedParting | None:
    """Return the first difference between one rank's histories in two runs."""
    for position, (ours, theirs) in enumerate(zip(first.feeds, second.feeds, strict=False)):
        if position == 0 and (names := _other_weights(ours, theirs)):
            return FeedParting(0, rank, Quantity.INITIAL_WEIGHTS, f"the initial values of {some_of(names, 'tensors')}")
        if ours.fed is None or theirs.fed is None:
            break
        update = f"of update {ours.updates}"
        if ours.batch is not None and theirs.batch is not None and ours.batch.digest != theirs.batch.digest:
            place = f" ({ours.batch.place})" if ours.batch.place else ""
            if ours.batch.indices != theirs.batch.indices or _is_elsewhere(theirs.batch, first):
                return FeedParting(position, rank, Quantity.ORDER, f"which samples are in the batch {update}{place}")
            return FeedParting(position, rank, Quantity.CONTENTS, f"the contents of the batch {update}{place}")
        if repr(ours.fed.loss) != repr(theirs.fed.loss):
            losses = f"{ours.fed.loss:.9g} and {theirs.fed.loss:.9g}"
            return FeedParting(position, rank, Quantity.RESULT, f"the loss {update} ({ours.fed.place}), {losses}")
        end = min(len(first.updates), len(second.updates))
        if (following := first.feed_at(position + 1)) is not None:
            end = min(end, following.updates)
        for number in range(ours.updates, end):
            if what := _other_update(first, second, number):
                text = f"{what} of update {number} ({first.updates[number].place})"
                return FeedParting(position, rank, Quantity.RESULT, text)
    return None


def _other_update(first: RankHistory, second: RankHistory, number: int) -> str:
    """Return what differs in two runs' update of that number, or nothing."""
    ours = first.updates[number]
    theirs = second.updates[number]
    if other_setting(ours, theirs):
        return "the rates"
    if ours.gradients != theirs.gradients:
        return "the gradients"
    return "the new weights" if ours.weights != theirs.weights else ""


def _other_weights(ours: Feed, theirs: Feed) -> list[str]:
    """Return the names of the tensors in use that differ when two feeds open."""
    if ours.state is None or theirs.state is None:
        return []
    return [
        name
        for name, value in ours.state.values.items()
        if value.role in (TensorRole.TRAINED, TensorRole.WEIGHT, TensorRole.BUFFER) and value.is_used
        if theirs.state.values.get(name, value).digest != value.digest
    ]


def _is_elsewhere(batch: BatchDigest, trace: RankHistory) -> bool:
    """Return whether a batch without indices is made of rows that the other run has at some time."""
    rows = {row for feed in trace.feeds if feed.batch is not None for row in feed.batch.rows}
    return not batch.indices and rows.issuperset(batch.rows)


def judge_repetition(first: Run, plain: Run, seeded: Run, twin: Run | None) -> Iterator[Finding]:
    """Judge up to three more runs.

    `plain` is as the user would get it. In `seeded`, the global generators begin as in `first`. `twin` also has the
    same seed for hashing.
    """
    parting = find_parting(first, plain)
    remaining = find_parting(first, seeded)
    if parting is None and remaining is None:
        yield Finding(catalogue.SAME_RUN)
        return
    if parting is not None and (names := _unseeded(first, plain, seeded, parting)):
        yield _finding("Two runs", parting, _advice_on_seeding(names))
        subject = "With those generators seeded, two runs"
    else:
        subject = "Two runs"
        remaining = remaining or parting
    if remaining is None:
        return
    last = None if twin is None else find_parting(first, twin)
    if twin is not None and last is None:
        source = "With one `PYTHONHASHSEED` they agree, so it depends on the order of a set, or on `hash`."
        yield _finding(subject, remaining, source)
    else:
        yield _finding(subject, last or remaining, _unknown_source(first, twin or seeded, last or remaining))


def _advice_on_seeding(names: list[str]) -> str:
    calls = " and ".join(dict.fromkeys(_SEEDING[name] for name in names))
    advice = f"drawn from without a seed, or before it: call {calls} first."
    if len(names) == 1:
        return f"The generator of {names[0]} is {advice}"
    return f"The generators of {' and '.join(names)} are {advice}"


def _finding(subject: str, parting: FeedParting, source: str) -> Finding:
    rank = f" on rank {parting.rank}" if parting.rank else ""
    return Finding(catalogue.SAME_RUN, f"{subject} first differ{rank} in {parting.text}. {source}", cause=source)


def _other_generators(first: Run, second: Run, parting: FeedParting) -> list[str]:
    """Return the generators that differ when two runs part, or right after that."""
    names: set[str] = set()
    for position in (parting.position, parting.position + 1):
        ours = first.traces[parting.rank].feed_at(position)
        theirs = second.traces[parting.rank].feed_at(position)
        if ours is not None and theirs is not None:
            states = theirs.random
            names |= {name for name, state in ours.random.items() if states.get(name, state) != state}
    return sorted(names)


def _unseeded(first: Run, plain: Run, seeded: Run, parting: FeedParting) -> list[str]:
    """Return the global generators to blame for a parting, which is none if seeding them does not move it."""
    remaining = find_parting(first, seeded)
    if remaining is not None and remaining[:3] == parting[:3]:
        return []  # Seeding them has changed nothing.
    names = [name for name in _other_generators(first, plain, parting) if name in _SEEDING]
    return names or ["torch", "random", "numpy"]


def _unknown_source(first: Run, second: Run, parting: FeedParting) -> str:
    """Return a sentence on what may cause a parting that seeding the global generators has not removed."""
    if names := _other_generators(first, second, parting):
        return f"The state of {' and '.join(names)} differs, so it has no seed, or one from the clock or the system."
    batch = first.traces[parting.rank].feeds[parting.position].batch
    if parting.quantity in (Quantity.ORDER, Quantity.CONTENTS) and batch is not None and batch.has_workers:
        return "The loader's workers are the source: a generator without a seed, or the order in which they finish."
    if parting.quantity is Quantity.RESULT:
        return (
            "The weights and the batch are equal, so a kernel is not deterministic, or a passing generator has no seed."
        )
    return (
        "No generator that the program keeps differs. Look for a passing one without a seed, the clock, or a listing."
    )


def judge_labels(first: Run, seeded: Run, others: list[Run], *, depends_on_hashing: bool) -> Iterator[Finding]:
    """Judge the labels of other runs. Only `seeded` has the first run's seeds, and so its random labels too."""
    ours = _Labels(first)
    for other in (seeded, *others):
        theirs = _Labels(other)
        for by_key, other_by_key in ((ours.by_row, theirs.by_row), (ours.by_index, theirs.by_index)):
            shared = [key for key in by_key if key in other_by_key and len(by_key[key]) == len(other_by_key[key]) == 1]
            pairs = [(min(by_key[key]), min(other_by_key[key])) for key in shared]
            if len(pairs) < _ENOUGH_SAMPLES:
                continue
            changed = [pair for pair in pairs if pair[0] != pair[1]]
            # The two runs' labels map one to one, and there are few enough for them to be classes.
            is_renumbered = len(set(pairs)) == len(dict(pairs)) == len({pair[1] for pair in pairs}) <= len(pairs) / 2
            is_lasting = other is seeded and by_key is ours.by_row and ours.is_stable
            if changed and (is_renumbered or is_lasting):
                yield Finding(catalogue.LABELS, _relabelled(changed, len(pairs), ours.place))
            else:
                yield Finding(catalogue.LABELS)
    if depends_on_hashing and _is_encoded_otherwise(first, seeded):
        text = "With another seed for hashing, no sample has the same values, as when a vocabulary comes from a set."
        yield Finding(catalogue.LABELS, f"{ours.place}: {text}".removeprefix(": "))


class _Labels:
    """The labels that one run has given each sample."""

    def __init__(self, run: Run) -> None:
        self.by_row: defaultdict[Hashable, set[int]] = defaultdict(set)
        self.by_index: defaultdict[Hashable, set[int]] = defaultdict(set)
        batches = [feed.batch for trace in run.traces.values() for feed in trace.feeds if feed.batch is not None]
        for batch in batches:
            for row, label in zip(batch.rows, batch.labels, strict=False):
                self.by_row[row].add(label)
            for index, label in zip(batch.indices, batch.labels, strict=False):
                self.by_index[batch.loader, index].add(label)
        has_come_again = sum(len(batch.labels) for batch in batches) > 1.2 * len(self.by_row)
        self.is_stable = has_come_again and all(len(labels) == 1 for labels in self.by_row.values())
        """Whether samples have come again, always with the same label."""
        self.place = batches[0].place if batches else ""


def _relabelled(changed: list[tuple[int, int]], total: int, place: str) -> str:
    example = ""
    if all(abs(label) < 2**16 for label in changed[0]):
        example = f": what is {changed[0][0]} in one is {changed[0][1]} in the other"
    text = f"{len(changed)} of {total} samples have another label in another process{example}."
    return f"{place}: {text}".removeprefix(": ")


def _is_encoded_otherwise(first: Run, second: Run) -> bool:
    """Return whether two runs share next to no rows, although the first has been through its data twice alike."""
    epochs = Epochs(first.first)
    if len(epochs.epochs) < 2:
        return False
    known = {row for position in epochs.epochs[0] for row in epochs.batches[position].rows}
    again = [row for position in epochs.epochs[1] for row in epochs.batches[position].rows]
    known_anywhere = {
        row for trace in first.traces.values() for feed in trace.feeds if feed.batch for row in feed.batch.rows
    }
    seen = [row for feed in second.first.feeds if feed.batch is not None for row in feed.batch.rows]
    is_fixed = sum(row in known for row in again) > len(again) / (2 * len(first.traces))
    return is_fixed and sum(row in known_anywhere for row in seen) < len(seen) / 20
