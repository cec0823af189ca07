"""What a call has to do, worked out from its flags, its loaders and what the adapter declares."""

from collections import Counter
from dataclasses import dataclass, field, replace

from conformance.contract import Capabilities
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader
from conformance.trace import BatchId


@dataclass(frozen=True)
class PlannedStep:
    stage: str
    batch_idx: int
    batches: tuple[BatchId, ...]
    epoch: int
    global_step: int
    updates: bool = False
    ends_epoch: bool = False
    sanity: bool = False
    window: int = 1
    """What its loss is divided by."""
    opens_window: bool = True


@dataclass
class Pass:
    """One iteration over one loader."""

    stage: str
    position: int
    loader: Loader
    used: int = 0


@dataclass
class Plan:
    steps: list[PlannedStep] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    runs: Counter[str] = field(default_factory=Counter)
    """Training epochs, and evaluation runs of each stage."""
    skips_epoch_end: bool = False
    """The last epoch is cut short, and the trainer is one that does not announce its end."""

    def of(self, stage: str) -> list[PlannedStep]:
        return [step for step in self.steps if step.stage == stage]


def plan(ledger: Ledger, call: Call | None = None) -> Plan:
    """The plan of a call on a new trainer: by default, the scenario's first. No event of the ledger is read."""
    return _Planner(ledger, call or ledger.scenario.calls[0]).build()


def validation_follows_epoch(call: Call, declared: Capabilities) -> bool:
    return not declared.validates_before_epoch_end and _is_whole_epoch(call.settings.val_check_interval)


def _is_whole_epoch(interval: float) -> bool:
    return isinstance(interval, float) and interval == 1.0


def _limited(length: int, limit: float) -> int:
    return min(length, limit) if isinstance(limit, int) else int(length * limit)


class _Planner:
    def __init__(self, ledger: Ledger, call: Call) -> None:
        self.scenario = ledger.scenario
        self.declared = ledger.capabilities
        self.call = call
        self.settings = call.settings.in_effect()
        self.plan = Plan()
        self.epoch = self.global_step = 0

    def build(self) -> Plan:
        if self.call.entry_point != "fit":
            for stage in ("val", "test", "predict"):
                self._evaluate(stage)
            return self.plan
        if self.settings.num_sanity_val_steps:
            self._evaluate("val", sanity=True)
        while self.epoch != self.settings.max_epochs and not self._stopped():
            self._train_epoch()
            self.epoch += 1
        is_whole = self.epoch == self.settings.max_epochs or not self._is_stop_granted()
        if is_whole and self.declared.closes_window_at_fit_end and not self.declared.closes_window_at_epoch_end:
            self._close_last_window()
        stages = [step.stage for step in self.plan.steps]
        if self.declared.validates_at_fit_end and stages[-1:] == ["train"] and not self._is_stop_granted():
            self.epoch -= 1
            self._evaluate("val")
        return self.plan

    def _close_last_window(self) -> None:
        steps = self.plan.steps
        training = [place for place, step in enumerate(steps) if step.stage == "train"]
        short = len(training) % self.settings.accumulate_grad_batches
        for place in training[len(training) - short :]:
            window = short if self.declared.averages_short_window else steps[place].window
            steps[place] = replace(steps[place], window=window, updates=place == training[-1])

    def _stopped(self, *, within_epoch: bool = False) -> bool:
        waits = within_epoch and self.declared.stops_at_epoch_end
        return self._is_at_limit() or (self._is_stop_granted() and not waits)

    def _is_at_limit(self) -> bool:
        taken = len(self.plan.of("train")) if self.declared.step_limit_counts_batches else self.global_step
        return taken == self.settings.max_steps

    def _is_stop_granted(self) -> bool:
        stop_at = self.call.stop_at
        requested = stop_at is not None and len(self.plan.of("train")) >= stop_at.nth
        granted = requested and self.epoch >= (self.settings.min_epochs or 0)
        return granted and self.global_step >= (self.settings.min_steps or 0)

    def _next_batch(self, current: Pass) -> BatchId:
        """Advance a pass. A stream goes on from its earlier passes, and a cycled loader starts again."""
        same = [each for each in self.plan.passes if (each.stage, each.position) == (current.stage, current.position)]
        goes_on = current.loader.stream or (current.stage == "train" and not self.declared.restarts_limited_loader)
        index = (sum(each.used for each in same) if goes_on else current.used) % current.loader.batches
        current.used += 1
        is_descending = current.loader.order == "descending"
        return BatchId(current.stage, current.position, current.loader.batches - 1 - index if is_descending else index)

    def _next_batches(self, passes: list[Pass], mode: str | None) -> tuple[BatchId, ...]:
        return tuple(self._next_batch(each) for each in passes if mode != "max_size" or each.used < each.loader.batches)

    def _train_epoch(self) -> None:
        settings = self.settings
        passes = [Pass("train", position, loader) for position, loader in enumerate(self.call.train)]
        self.plan.passes += passes
        self.plan.runs["train"] += 1
        choose = min if self.scenario.combine == "min_size" else max
        # An epoch that is a number of batches, and not a pass, is as long as the loader says.
        is_pass = self.declared.restarts_limited_loader or not self.declared.fills_limited_epoch
        lengths = [loader.batches if is_pass else loader.claims or loader.batches for loader in self.call.train]
        count = _limited(choose(lengths), settings.limit_train_batches)
        if is_pass and not self.declared.restarts_limited_loader:
            count = min(count, lengths[0] - len(self.plan.of("train")) % max(1, lengths[0]))
        interval = settings.val_check_interval
        interval = interval if isinstance(interval, int) else max(1, int(count * interval))
        validates = (self.epoch + 1) % (settings.check_val_every_n_epoch or 1) == 0
        for batch_idx in range(count):
            if self._stopped(within_epoch=True):
                self._cut_short(validates)
                return
            batches = self._next_batches(passes, self.scenario.combine)
            updates, window = self._window(batch_idx, count)
            last = batch_idx == count - 1
            step = PlannedStep("train", batch_idx, batches, self.epoch, self.global_step, updates, last, window=window)
            self.plan.steps.append(replace(step, opens_window=batch_idx % self._window_size() == 0))
            self.global_step += updates
            elapsed = batch_idx + 1 if settings.check_val_every_n_epoch else len(self.plan.of("train"))
            stops = self.declared.validates_at_stop and self._is_stop_granted()
            if (elapsed % interval == 0 or stops) and validates:
                self._evaluate("val")

    def _window_size(self) -> int:
        return (self.epoch and self.scenario.later_window) or self.settings.accumulate_grad_batches

    def _window(self, batch_idx: int, count: int) -> tuple[bool, int]:
        """Whether the batch closes its accumulation window, and what its loss is divided by."""
        size = self._window_size()
        if not self.declared.closes_window_at_epoch_end:
            return (len(self.plan.of("train")) + 1) % size == 0, size
        actual = min(size, count - batch_idx // size * size)
        return batch_idx % size == actual - 1, actual if self.declared.averages_short_window else size

    def _cut_short(self, validates: bool) -> None:
        at_limit = self._is_at_limit()
        announced = self.declared.ends_epoch_at_step_limit if at_limit else self.declared.ends_epoch_at_stop
        self.plan.skips_epoch_end = not announced
        if validates and self.declared.validates_cut_short_epoch and _is_whole_epoch(self.settings.val_check_interval):
            self._evaluate("val")

    def _evaluate(self, stage: str, *, sanity: bool = False) -> None:
        loaders = self.call.loaders(stage) if self.settings.limit(stage) else ()
        self.plan.runs[stage] += bool(loaders)
        passes, mode = [Pass(stage, *each) for each in enumerate(loaders)], self.scenario.combine_evaluation
        self.plan.passes += passes
        for together in [[each] for each in passes] if mode in (None, "sequential") or not passes else [passes]:
            length = (min if mode == "min_size" else max)(each.loader.batches for each in together)
            count = _limited(length, self.settings.limit(stage))
            if sanity and self.settings.num_sanity_val_steps != -1:
                count = min(count, self.settings.num_sanity_val_steps)
            for batch_idx in range(count):
                batches = self._next_batches(together, mode)
                self.plan.steps.append(
                    PlannedStep(stage, batch_idx, batches, self.epoch, self.global_step, sanity=sanity)
                )
