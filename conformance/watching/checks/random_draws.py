from dataclasses import dataclass, field

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.events import Pass, PassEnd
from conformance.watching.measures.samples import Draws, OwnDraws, SeededEachStep, WorkerDraws


@dataclass
class _Epoch:
    by_worker: dict[int, dict[str, Draws]] = field(default_factory=dict)
    trained_by: int | None = None


class RandomDraws(Check):
    id = "samples/random_draws"
    holds = "Each worker, in each epoch, draws random numbers of its own."
    needs = "a training dataset that draws random numbers in a loader's workers"
    fails_when = (
        "Workers draw from copies of one generator, or a global one is seeded alike in each epoch; dropout has the "
        "same seed in every step"
    )
    sound = (
        "Seeding by the sample's index or by the step, one shuffle that a stream's workers share, evaluation. A "
        "training process that draws the same numbers in each epoch, or other noise than dropout's in each step, is a "
        "note"
    )
    harm = "The same augmentations or samples come again and again, so the model sees far less variety than was meant."
    fix = "Use torch's global generator, or seed yours in `worker_init_fn` from `torch.initial_seed()`."

    def set_up(self) -> None:
        self._open: dict[Pass, _Epoch] = {}
        self._previous: dict[int, _Epoch] = {}
        """By source."""
        self._is_seeded_each_step = False
        self._own: dict[Pass, dict[str, int]] = {}
        self._own_before: dict[int, tuple[PassEnd, dict[str, int]]] = {}
        """By source."""

    @on(SeededEachStep)
    def _seeded(self, event: SeededEachStep) -> None:
        self.observed = True
        self._is_seeded_each_step = True
        seen = f"{event.generator} got the seed {event.seed} in each of {event.steps} steps in a row, so"
        fix = "Seed once, or with the step in the seed. Give what is to stay fixed a `torch.Generator` of its own."
        if event.model_with_dropout:
            self.report(f"{seen} {event.model_with_dropout} drops the same values every time", event.when, fix=fix)
        else:
            self.report(f"{seen} each step draws the same numbers", event.when, is_note=True, fix=fix)

    @on(OwnDraws)
    def _own_draws(self, event: OwnDraws) -> None:
        self._own[event.loader] = event.states
        forget_oldest(self._own)

    @on(PassEnd)
    def _judge_own_draws(self, event: PassEnd) -> None:
        states = self._own.pop(event.loader, None)
        if states is None or self._is_seeded_each_step:
            return
        earlier, earlier_states = self._own_before.get(event.loader.source, (event, {}))
        self._own_before[event.loader.source] = event, states
        forget_oldest(self._own_before)
        if earlier.trained_by != event.trained_by or earlier.began.epoch == event.began.epoch:
            return
        for name, state in states.items():
            # A shuffle that comes again shows the same for torch's, and that is for `samples/order`.
            if state == earlier_states.get(name) and not (event.loader.is_shuffled and name.startswith("torch")):
                seen = f"training drew the same numbers from {name} as in the last epoch, so it is seeded anew"
                self.report(seen, event.began, is_note=True, times=0, fix="Seed once, or with the epoch in the seed.")

    @on(WorkerDraws)
    def _draws(self, event: WorkerDraws) -> None:
        epoch = self._open.setdefault(event.loader, _Epoch())
        epoch.by_worker[event.worker] = {draws.name: draws for draws in event.generators}
        forget_oldest(self._open)
        self.observed = True
        loader = event.loader
        if loader.is_stream:
            return
        for draws in event.generators:
            for worker, others in epoch.by_worker.items():
                if worker != event.worker and _are_same(draws, others.get(draws.name), from_start=False):
                    seen = f"the workers of {loader.name} draw the same numbers from {draws.name}"
                    # Generators that only meet on the way were seeded by the dataset, perhaps for a fixed pattern.
                    were_copies = draws.start == others[draws.name].start
                    self.report(seen, loader.when, is_note=not were_copies, times=0)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        epoch = self._open.pop(event.loader, None)
        if epoch is None:
            return
        epoch.trained_by = event.trained_by
        earlier = self._previous.get(event.loader.source)
        self._previous[event.loader.source] = epoch
        forget_oldest(self._previous)
        if earlier is None or earlier.trained_by != epoch.trained_by or any(self.findings()):
            return
        for worker, generators in epoch.by_worker.items():
            for name, draws in generators.items():
                if _are_same(draws, earlier.by_worker.get(worker, {}).get(name), from_start=True):
                    seen = f"the workers of {event.loader.name} draw the same numbers from {name} as in the last epoch"
                    # A dataset that seeds a generator of its own by the index makes the same samples on purpose.
                    may_be_meant = event.loader.is_stream or (event.loader.is_in_order and not draws.is_global)
                    self.report(seen, event.began, is_note=may_be_meant, times=0)


def _are_same(first: Draws, second: Draws | None, *, from_start: bool) -> bool:
    return second is not None and first.stream == second.stream and (first.start == second.start or not from_start)
