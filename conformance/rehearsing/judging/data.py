"""Compares the batches of a restart with those of the uninterrupted run.

Another order is only another random state. What counts as lost data is an epoch with a sample twice or with batches
missing, and batches that stay wrong when the random state is put back.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import Finding
from conformance.rehearsing.history import RankHistory, Run
from conformance.rehearsing.judging.epochs import Epochs
from conformance.rehearsing.judging.trial import Pair, RestartTrial
from conformance.rehearsing.messages import BatchDigest

_IN_A_ROW = 3
"""Fewer wrong batches may have been fetched before the random state could be put back."""
_FEW_TWICE = 0.02
Samples = Callable[[BatchDigest], tuple[int, ...]]


class _Compared(NamedTuple):
    """A restart's batch, beside the one that the uninterrupted run has at that position."""

    pair: Pair
    expected: BatchDigest
    seen: BatchDigest

    @property
    def is_equal(self) -> bool:
        return self.expected.digest == self.seen.digest


def judge_data(trial: RestartTrial) -> Iterator[Finding]:
    """Judge whether a restart repeats or skips samples."""
    epochs = Epochs(trial.reference)
    compared = _compared(trial, trial.restart, epochs)
    if not compared:
        return
    if all(entry.is_equal for entry in compared):
        yield Finding(catalogue.DATA)
        return
    texts = [_broken_epoch(trial, epochs), _held_out(trial, epochs, compared), _lasting_difference(trial, epochs)]
    if not epochs.loader:  # The restart's epoch may have ended early, and the next be taken for repetitions.
        texts.reverse()
    text = next(filter(None, texts), "")
    place = compared[0].expected.place
    if text and place:
        text += f" The batches come from {place}."
    yield Finding(catalogue.DATA, text, cause=str(epochs.is_boundary(trial.start)))


def judge_rest_of_epoch(finished: RankHistory, extended: RankHistory) -> Iterator[Finding]:
    """Judge whether a job that ended inside an epoch, and is given more steps, trains on the rest of that epoch."""
    epochs = Epochs(finished)
    if len(epochs.epochs) < 2 or not epochs.loader or not all(batch.indices for batch in epochs.batches.values()):
        return
    whole, cut = ([epochs.batches[position].indices for position in epoch] for epoch in epochs.epochs[-2:])
    samples = list(chain(*whole))
    rest = len(whole) - len(cut)
    if rest <= 0 or len(set(samples)) < len(samples):  # Nothing is left of it, or samples are drawn with replacement.
        return
    before = set(chain(*cut))
    batches = list(Epochs(extended, epochs.loader).batches.values())[:rest]
    seen = [sample for batch in batches for sample in batch.indices]
    text = ""
    if twice := sum(sample in before for sample in seen):
        text = (
            f"Its epoch had {rest} batches to go, but {twice} of the next {len(seen)} samples had been trained on in "
            "that epoch already, and others are left out."
        )
    yield Finding(catalogue.DATA, text, cause="extended")


def judge_random_state(trial: RestartTrial, *, has_lost_data: bool) -> Iterator[Finding]:
    """Judge whether the generators that training draws from have come back."""
    first = next(trial.pairs(trial.restart), None)
    if first is None:
        return
    epochs = Epochs(trial.reference)
    compared = _compared(trial, trial.restart, epochs)
    other = next((entry for entry in compared if not entry.is_equal), None)
    names = [
        name for name in trial.other_generators(first) if other is not None or _is_drawn_in_steps(trial, epochs, name)
    ]
    text = ""
    if names and not trial.has_same_losses:
        text = f"The state of {' and '.join(names)} did not come back."
    if other is not None and not has_lost_data and trial.has_repeatable_data:
        text = text or "The random state of the data did not come back."
        if other.expected.indices and other.expected.indices == other.seen.indices:
            where = " in the loader's workers" if other.expected.has_workers else ""
            text += f" The samples of update {other.pair.expected.updates} get other random changes{where}."
        elif (origin := _origin(epochs, other.seen)) is not None:
            text += f" Update {other.pair.expected.updates} gets the batch of update {_update(trial, origin)} again."
        else:
            text += f" Update {other.pair.expected.updates} gets another batch."
    yield Finding(catalogue.RANDOM_STATE, text)


def _is_drawn_in_steps(trial: RestartTrial, epochs: Epochs, name: str) -> bool:
    """Return whether a generator does more than give each pass over a loader a seed, which may go unused."""
    states = [feed.random.get(name) for feed in trial.reference.feeds]
    return len(set(states)) > len(epochs.epochs) + 1


def _compared(trial: RestartTrial, run: Run, epochs: Epochs) -> list[_Compared]:
    return [
        _Compared(pair, epochs.batches[pair.position], pair.seen.batch)
        for pair in trial.pairs(run)
        if pair.position in epochs.batches and pair.seen.batch is not None
        if bool(pair.seen.batch.loader) == bool(epochs.loader)
    ]


def _update(trial: RestartTrial, position: int) -> int:
    """Return the number of the update that the uninterrupted run's feed at this position belongs to."""
    return trial.reference.feeds[position].updates


def _origin(epochs: Epochs, batch: BatchDigest) -> int | None:
    """Return where the uninterrupted run first has a batch."""
    return next((position for position, other in epochs.batches.items() if _is_alike(other, batch)), None)


def _is_alike(ours: BatchDigest, theirs: BatchDigest) -> bool:
    """Return whether two batches have the same samples, however they were augmented."""
    has_same_indices = bool(ours.indices) and ours.indices == theirs.indices and ours.loader == theirs.loader
    return has_same_indices or ours.digest == theirs.digest


def _broken_epoch(trial: RestartTrial, epochs: Epochs) -> str:
    """Return how the epoch in which the job was resumed has samples twice, or misses some."""
    epoch = epochs.epoch_at(trial.start)
    if not epoch:
        return ""
    has_indices = all(epochs.batches[position].indices for position in epoch)
    runs = [trial.restart]
    if not has_indices and trial.mended is not None:  # The samples themselves may be drawn at random.
        runs.append(trial.mended)
    elif not has_indices and trial.other_generators(next(trial.pairs(trial.restart))):
        return ""
    keys: list[Samples] = [lambda batch: batch.rows]
    if has_indices:
        keys.insert(0, lambda batch: batch.indices if batch.loader == epochs.batches[epoch[0]].loader else ())
    for key in keys:
        samples = [sample for position in epoch for sample in key(epochs.batches[position])]
        if len(set(samples)) < (1 - _FEW_TWICE) * len(samples):
            if key is keys[0]:
                return ""  # They are drawn with replacement.
            continue
        texts = [_repeats(trial, run, epochs, key) for run in runs]
        if all(texts):
            return texts[0]
    return _other_length(trial, epochs)


def _repeats(trial: RestartTrial, run: Run, epochs: Epochs, key: Samples) -> str:
    """Return how a restart trains on samples again that its epoch has had, or nothing."""
    epoch = epochs.epoch_at(trial.start)
    before = {sample for position in epoch if position < trial.start for sample in key(epochs.batches[position])}
    rest = [entry for entry in _compared(trial, run, epochs) if entry.pair.position in epoch]
    if run is trial.mended and len(rest) > _IN_A_ROW:
        rest = rest[_IN_A_ROW - 1 :]
    repeating = [entry for entry in rest if len(before & set(key(entry.seen))) > len(before & set(key(entry.expected)))]
    if not repeating:
        return ""
    seen = [sample for entry in rest for sample in key(entry.seen)]
    twice = sum(sample in before for sample in seen)
    text = (
        f"{twice} of the next {len(seen)} samples had been trained on in this epoch already, and others are left out."
    )
    first = repeating[0]
    origins = [position for position in epoch if _is_alike(epochs.batches[position], first.seen)]
    if origins:
        text += f" Update {first.pair.expected.updates} gets the batch of update {_update(trial, origins[0])} again."
    return text


def _other_length(trial: RestartTrial, epochs: Epochs) -> str:
    """Return how the resumed epoch is shorter or longer than it should be, or nothing."""
    if not epochs.loader:
        return ""
    epoch = epochs.epoch_at(trial.start)
    resumed = Epochs(trial.restart.traces[trial.rank], epochs.loader)
    if not resumed.epochs:
        return ""
    expected = sum(position >= trial.start for position in epoch)
    seen = len(resumed.epochs[0])
    # A batch that a loader has fetched ahead, and the program has changed, may be counted for the feed before.
    is_whole = len(epochs.batches) == trial.reference.fed or abs(seen - expected) > 1
    if is_whole and seen < expected and len(resumed.epochs) > 1:
        return f"The epoch ends after {seen} more batches, and not after {expected}, so {expected - seen} are skipped."
    if is_whole and seen > expected and epoch is not epochs.epochs[-1]:
        return f"The epoch goes on for {seen} more batches, and not for {expected}."
    return ""


def _held_out(trial: RestartTrial, epochs: Epochs, compared: list[_Compared]) -> str:
    """Return how the restart trains on what the uninterrupted run keeps for evaluation."""
    if len(epochs.epochs) < 2 or not compared[0].expected.indices:
        return ""
    feds = [feed.fed for trace in trial.uninterrupted.traces.values() for feed in trace.feeds if feed.fed is not None]
    evaluated = {row for fed in feds for row in fed.evaluated}
    trained = {row for fed in feds if fed.batch is not None for row in fed.batch.rows}
    leaked = evaluated.intersection(row for entry in compared for row in entry.seen.rows)
    if not leaked or evaluated & trained:
        return ""
    return f"It trains on {len(leaked)} samples that had been held out for evaluation, so the data is split anew."


def _lasting_difference(trial: RestartTrial, epochs: Epochs) -> str:
    """Return how the batches differ although no known generator can account for that."""
    compared = _compared(trial, trial.closest, epochs)
    size = min(_IN_A_ROW, len(compared))
    if not compared:
        return ""
    for index in range(len(compared) - size + 1):
        stretch = compared[index : index + size]
        if any(entry.is_equal for entry in stretch):
            continue
        if _may_be_drawn(trial, epochs, stretch[0]) or (size < _IN_A_ROW and trial.other_generators(stretch[0].pair)):
            return ""
        return _shift(trial, epochs, stretch) or _other_contents(trial, epochs, stretch)
    return ""


def _may_be_drawn(trial: RestartTrial, epochs: Epochs, entry: _Compared) -> bool:
    """Return whether an order was drawn here from a generator that had not been put right."""
    if not trial.other_generators(entry.pair):
        return False
    if epochs.is_boundary(entry.pair.position) or trial.saved is None:
        return True
    has_drawn_since_save = trial.saved.random != entry.pair.expected.random
    return has_drawn_since_save and not epochs.loader and len(epochs.epochs) < 2


def _shift(trial: RestartTrial, epochs: Epochs, stretch: list[_Compared]) -> str:
    """Return where the uninterrupted run has these batches, if it has them elsewhere."""
    if any(_is_alike(entry.expected, entry.seen) for entry in stretch):
        return ""
    here = stretch[0].pair.position
    offsets = sorted((position - here for position in epochs.batches), key=abs)
    for offset in offsets:
        others = [epochs.batches.get(entry.pair.position + offset) for entry in stretch]
        if all(other and _is_alike(other, entry.seen) for other, entry in zip(others, stretch, strict=True)):
            text = (
                f"From update {_update(trial, here)} on, it gets the batches of update {_update(trial, here + offset)}"
            )
            if epochs.is_boundary(here) and epochs.is_boundary(here + offset):
                epoch = epochs.number_at(here)
                other_epoch = epochs.number_at(here + offset)
                return f"{text} and after: epoch {epoch} has the order of epoch {other_epoch}."
            return f"{text} and after, so some are {'repeated' if offset < 0 else 'skipped'}."
    return ""


def _other_contents(trial: RestartTrial, epochs: Epochs, stretch: list[_Compared]) -> str:
    """Return how a stretch of batches comes from another loader or has other contents, or nothing."""
    first = stretch[0]
    is_seeded_alike = epochs.is_boundary(first.pair.position) and not first.expected.has_lasting_workers
    if not trial.has_repeatable_data or (first.expected.has_workers and not is_seeded_alike):
        return ""
    update = first.pair.expected.updates
    if first.expected.loader != first.seen.loader:
        return f"From update {update} on, it trains on {first.seen.loader}, and not on {first.expected.loader}."
    if _was_drawn_before_the_pass(trial, first) or _is_reordered(epochs, stretch):
        return ""
    if first.expected.indices and all(entry.expected.indices == entry.seen.indices for entry in stretch):
        return f"From update {update} on, its batches have the right indices, but other contents."
    return ""


def _was_drawn_before_the_pass(trial: RestartTrial, entry: _Compared) -> bool:
    """Return whether the job itself draws from a lost generator between the save and its loader's pass.

    That is how a dataset gets new negatives or crops for an epoch, and it comes before the state can be put back.
    """
    before_pass = trial.reference.before_passes.get((trial.start, entry.expected.loader))
    if before_pass is None or trial.saved is None:
        return False
    lost = trial.other_generators(next(trial.pairs(trial.restart)))
    return any(before_pass.get(name) != trial.saved.random.get(name) for name in lost)


def _is_reordered(epochs: Epochs, stretch: list[_Compared]) -> bool:
    """Return whether the batches have other samples of the same epoch, as when a list is shuffled in place."""
    of_the_epoch = {
        row for position in epochs.epoch_at(stretch[0].pair.position) for row in epochs.batches[position].rows
    }
    is_another_order = any(entry.seen.rows != entry.expected.rows for entry in stretch)
    return is_another_order and all(of_the_epoch.issuperset(entry.seen.rows) for entry in stretch)
