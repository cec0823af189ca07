from collections.abc import Iterator

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import BatchMade, Draw, Pass, PassEnd
from conformance.watching.measures.state import OptimizerLoad

_COMPARED = 32
"""How many of an epoch's first samples stand for its order."""
_FEWEST = 4


class EpochTold(Check):
    id = "fetch/epoch_told"
    holds = "A sampler that shuffles by the epoch is told the epoch."
    needs = "two training epochs with a sampler that shuffles by the epoch"
    fails_when = "A sampler with `set_epoch` shuffles every training epoch alike"
    sound = "One that does not shuffle. One that is told the epoch and keeps its order is a note"
    harm = "Every epoch has the same batches in the same order."
    fix = "Call the sampler's `set_epoch(epoch)` before each epoch."

    def set_up(self) -> None:
        self._orders: dict[Pass, list[int]] = {}
        self._previous: dict[int, tuple[PassEnd, list[int]]] = {}
        self._repeats: dict[int, Finding | None] = {}
        """By source. `None` once the order has changed."""
        self._has_gone_back = False

    @on(OptimizerLoad)
    def _restart(self, event: OptimizerLoad) -> None:
        """Let a run go back to a saved state once, as after a search for the rate."""
        if not self._has_gone_back:
            self._has_gone_back = bool(self._previous)
            self._previous.clear()

    @on(Draw)
    def _draw(self, event: Draw) -> None:
        self._extend(event.loader, event.indices)

    @on(BatchMade)
    def _batch_made(self, event: BatchMade) -> None:
        # Workers deliver in any order, so one of them stands for a stream.
        if event.loader.is_stream and event.worker == 0:
            self._extend(event.loader, event.fingerprints)

    def _extend(self, loader: Pass, samples: tuple[int, ...]) -> None:
        if loader.shuffler:
            order = self._orders.setdefault(loader, [])
            if len(order) < _COMPARED:
                order += samples
            forget_oldest(self._orders)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        order = self._orders.pop(event.loader, [])
        if not (order and event.is_trained):
            return
        earlier, earlier_order = self._previous.get(event.loader.source, (event, []))
        self._previous[event.loader.source] = event, order
        forget_oldest(self._previous)
        shared = min(len(order), len(earlier_order))
        was_a_dry_run = earlier.pulled == 1 < event.pulled
        if shared >= _FEWEST and earlier.trained_by == event.trained_by and not was_a_dry_run:
            self._compare(event, earlier, order[:shared], earlier_order[:shared])

    def _compare(self, latest: PassEnd, earlier: PassEnd, order: list[int], earlier_order: list[int]) -> None:
        loader = latest.loader
        is_another_epoch = loader.stage is None or latest.began.epoch != earlier.began.epoch
        if order != earlier_order:
            self.observed = True
            self._repeats[loader.source] = None
        elif order != sorted(order) and is_another_epoch:
            self.observed = True
            seen = f"{loader.shuffler} gave {loader.name} the same shuffled order as in the epoch before"
            finding = Finding(seen, latest.began)
            if loader.epoch_told != earlier.loader.epoch_told:  # Its order may be a curriculum, or go by length.
                fix = "Add the epoch to the seed of its shuffle."
                finding = Finding(f"{seen}, although it was told the epoch", latest.began, is_note=True, fix=fix)
            self._repeats.setdefault(loader.source, finding)
        forget_oldest(self._repeats)

    def findings(self) -> Iterator[Finding]:
        return filter(None, list(self._repeats.values()))
