"""Keeps an account of which of a dataset's samples its passes reach, over the whole run."""

from collections.abc import Iterator
from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Finding
from conformance.watching.events import PassEnd

_GIVEN_INDICES = ("subset", "the sampler")
"""A sampler with one of these in its name is told which samples to draw."""
_SOME = 0.02
_MUCH = 0.1
_OFTEN = 8
"""With so many draws for each sample that was reached, hardly any other can be."""


@dataclass
class _Dataset:
    first: PassEnd
    reached: int = 0
    """A byte for each index, as one number."""
    draws: int = 0
    epochs: int = 0
    is_settled: bool = False
    """Whether the latest epoch has reached no new sample."""


class SampleReach:
    def __init__(self) -> None:
        self._datasets: dict[int, _Dataset] = {}
        self._cut: dict[int, tuple[PassEnd, int]] = {}
        """By source: a pass that always leaves out the same last samples, and how many such passes there were."""

    def note_pass(self, event: PassEnd) -> None:
        loader = event.loader
        if event.is_trained and event.is_complete and loader.is_in_order and loader.drops_last:
            first, count = self._cut.get(loader.source, (event, 0))
            self._cut[loader.source] = first, count + 1
            forget_oldest(self._cut)

    def note_draws(self, event: PassEnd, seen: bytearray, draws: int) -> None:
        """Say which indices a sampler of the user's, or one with weights, has drawn in a whole pass."""
        dataset = self._datasets.get(event.loader.source)
        if dataset is None and event.is_trained:
            dataset = self._datasets[event.loader.source] = _Dataset(event)
            forget_oldest(self._datasets, 4)
        elif dataset is None:  # The same samples may be held twice, with and without augmentation.
            dataset = next((other for other in self._datasets.values() if other.first.loader.size == len(seen)), None)
        if dataset is None or dataset.first.loader.size != len(seen):
            return
        reached = dataset.reached | int.from_bytes(seen, "little")
        if event.is_trained:
            dataset.epochs += 1
            dataset.draws += draws
            dataset.is_settled = reached == dataset.reached
        dataset.reached = reached

    def findings(self) -> Iterator[Finding]:
        for first, count in list(self._cut.values()):
            loader = first.loader
            left = (loader.size or 0) % (loader.batch_size or 1)
            if count > 1 and left and left >= _MUCH * (loader.size or 0) / 2:
                seen = f"{loader.name} drops the same last {left:,} of {loader.size:,} samples in every epoch"
                yield Finding(seen, first.began, is_note=True, fix="Shuffle, or turn `drop_last` off.")
        for dataset in list(self._datasets.values()):
            loader = dataset.first.loader
            size = loader.size or 0
            reached = dataset.reached.bit_count()
            is_final = dataset.draws >= _OFTEN * reached or (dataset.is_settled and not loader.replaces)
            if loader.replaces:  # Samples of little weight are left out here and there, and not all at one end.
                beyond = size - (dataset.reached.bit_length() + 7) // 8
                is_final &= beyond >= _MUCH * size or reached <= size / 2
            is_told = any(word in loader.sampler.lower() for word in _GIVEN_INDICES)
            if is_final and size - reached >= _SOME * size and not is_told:
                seen = f"in {dataset.draws:,} draws, {loader.sampler} reached only {reached:,} of the {size:,} samples"
                fix = "Draw from the whole dataset. Weights are one for each sample, and not for each class."
                yield Finding(f"{seen} of {loader.name}", dataset.first.began, is_note=True, fix=fix)
