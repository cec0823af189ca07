"""Works out the loss and the accuracy of a run's first passes, for comparison with what the program reports.

Each of torch's loss functions asks one helper for the number of its reduction. That helper is wrapped only while
something is measured, and the loss is computed once more from the arguments in its caller's frame.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from conformance.watching.gauges.batches import taken_apart
from conformance.watching.gauges.score_tally import ScoreTally
from conformance.watching.gauges.scoring import LOSS_FUNCTIONS, Score, scores_of_loss, scores_of_result
from conformance.watching.measures.figures import Stretch
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.guard import Arguments, Observer
from conformance.watching.runtime.places import programs_frames
from conformance.watching.runtime.static import is_a
from conformance.watching.runtime.tensors import first_tensor, readable, shape_of
from conformance.watching.runtime.torch_private import has_compiled, is_compiling, is_tracing
from conformance.watching.runtime.values import unseen
from conformance.watching.sensors.loaders import LoaderSensor, OpenPass
from conformance.watching.sensors.modules import ModuleSensor
from spec.profiling.places import users_frame

_REDUCTIONS = vars(functional)["_Reduction"]
_HELPER = "get_enum"
_EVALUATIONS = 5
"""So many passes over each loader are measured, or stretches without a loader."""
_TRAININGS = 3
_MOST_PASSES = 48
_MOST_SERIES = 24


@dataclass
class _Allowance:
    """How much more may be measured."""

    batches: int
    values: int
    """In the losses' inputs."""

    def take(self, values: int) -> bool:
        self.batches -= 1
        self.values -= values
        return self.batches >= 0 and self.values >= 0


@dataclass(eq=False)
class _Open:
    """A stretch that is being measured."""

    opened: OpenPass | None
    tally: ScoreTally
    has_grad: bool = False
    backward_passes: int = 0
    """How many came before it."""
    is_whole: bool = True
    calls: Counter[Hashable] = field(default_factory=Counter)
    """By a loss's line, or a model."""
    labels: torch.Tensor | None = None
    """A copy of the latest batch's, while no loss has shown them."""
    has_accuracy: bool = False

    @property
    def lags(self) -> bool:
        """Whether its loader has been read ahead, so that the last batch is yet to come."""
        return self.opened is not None and max(self.calls.values(), default=0) + 1 == self.opened.pulled > 1


class StretchGauge:
    def __init__(self, context: Context, courier: Courier, loaders: LoaderSensor, modules: ModuleSensor) -> None:
        self._context = context
        self._courier = courier
        self._loaders = loaders
        self._modules = modules
        self.has_begun = False
        """Whether there has been a pass or a loss, of which something could be reported."""
        self._passes: dict[OpenPass, _Open | None] = {}
        """Those that have not been told of."""
        self._loose: _Open | None = None
        """The stretch of losses that belong to no pass."""
        self._counts: Counter[Hashable] = Counter()
        """How many stretches have been measured, of each loader or without one."""
        self._passes_left = _MOST_PASSES
        self._training = _Allowance(1024, 2**28)
        self._evaluation = _Allowance(8192, 2**32)
        self._expects_loose = True
        self._has_logits = False
        """Whether a binary loss has taken logits."""
        self._is_over = False
        self._results = Observer(context.guard, self._after_model)
        self._helper: Any = None
        self._wrapper: Any = None

    def attach(self) -> None:
        self._helper = getattr(_REDUCTIONS, _HELPER)
        self._wrapper = self._context.patcher.observed(self._helper, self._before_loss)
        self._context.patcher.on_undo(partial(self._swap, self._wrapper, self._helper))
        self._swap(self._helper, self._wrapper)

    def stop(self) -> None:
        """Measure nothing more, since nothing more will be compared with it."""
        self._is_over = True
        self._passes.clear()
        self._loose = None
        self._arm()

    def _arm(self) -> None:
        """Have the wrappers in place just while they are needed."""
        measured = [stretch for stretch in self._passes.values() if stretch is not None]
        latest = next(reversed(self._passes), None)
        is_between_passes = latest is None or latest.is_over
        may_be_loose = self._loose is not None or (self._expects_loose and not self._is_over)
        is_needed = bool(measured) or (may_be_loose and (is_between_passes or self._loose is not None))
        wants_results = any(not stretch.has_grad and not stretch.has_accuracy for stretch in measured)
        self._modules.tell_results(self._results if wants_results else None)
        if has_compiled():
            return  # Compiled code may depend on which function is there, so each swap would compile it anew.
        if is_needed:
            self._swap(self._helper, self._wrapper)
        else:
            self._swap(self._wrapper, self._helper)

    def _swap(self, old: Any, new: Any) -> None:
        if getattr(_REDUCTIONS, _HELPER) is old:
            setattr(_REDUCTIONS, _HELPER, new)

    # Where stretches begin and end.

    def note_begin(self, opened: OpenPass) -> None:
        if self._is_over:
            return
        self.has_begun = True
        self._close_loose()
        for earlier in [earlier for earlier in self._passes if earlier.is_over]:
            self._close(earlier)
        facts = opened.loader
        key = facts.source, facts.batch_size, facts.stage
        is_trained = opened.is_trained or (opened.source.trained_passes > 0 and torch.is_grad_enabled())
        allowance = self._training if is_trained else self._evaluation
        fits = (facts.length or 1) <= allowance.batches and allowance.values > 0
        self._passes[opened] = None
        if self._passes_left and fits and self._counts[key] < (_TRAININGS if is_trained else _EVALUATIONS):
            self._passes_left -= 1
            self._counts[key] += 1
            self._passes[opened] = _Open(opened, ScoreTally(self._courier), has_grad=is_trained)
        self._arm()

    def note_end(self, opened: OpenPass) -> None:
        if opened in self._passes:
            stretch = self._passes[opened]
            if stretch is None or not stretch.lags:
                self._close(opened)
            self._arm()

    def note_evaluation(self) -> None:
        """Say that a model is put in eval mode."""
        self._expects_loose = self._counts[False] < _EVALUATIONS
        self._arm()

    def is_evaluating(self, current: OpenPass) -> bool:
        """Return whether an evaluation is being measured: this pass, or one without a loader in the middle of it."""
        if current.is_trained:
            return self._loose is not None
        return self._passes.get(current) is not None

    def close_finished(self) -> bool:
        """End the stretches that a figure may now be reported of. Return whether a pass is in mid-course."""
        has_evaluated = self._loose is not None and not self._loose.has_grad
        self._close_loose()
        call = self._context.position.call
        is_in_step = call is not None and call.step_stage is not None
        for opened, stretch in list(self._passes.items()):
            is_done = opened.loader.stage is not None and not opened.has_more and not is_in_step
            lags = stretch is not None and stretch.lags
            if (opened.is_over or opened.is_abandoned or is_done) and not lags:
                self._close(opened)
        self._arm()
        return self._loaders.current in self._passes and not has_evaluated

    def _close(self, opened: OpenPass) -> None:
        stretch = self._passes.pop(opened)
        if opened.pulled:
            self._send(stretch, Stretch(opened.loader, opened.is_trained, opened.pulled, self._updates()))

    def _close_loose(self) -> None:
        stretch = self._loose
        self._loose = None
        if stretch is not None:
            is_trained = stretch.has_grad and self._context.position.backward_passes > stretch.backward_passes
            batches = max(stretch.calls.values(), default=0)
            self._send(stretch, Stretch(None, is_trained, batches, self._updates()))

    def _updates(self) -> int:
        return self._context.position.updates

    def _send(self, stretch: _Open | None, event: Stretch) -> None:
        def deliver(_: object) -> None:
            if stretch is not None and stretch.is_whole:
                event.sums.extend(sums for sums in stretch.tally.sums.values() if sums.batches == event.batches)
            self._context.emit(event)

        if stretch is not None:
            stretch.tally.flush()
        self._courier.send([], deliver)  # It has to follow the stretch's own values.

    def _stretch_of_loss(self, *, has_grad: bool) -> _Open | None:
        current = self._loaders.current
        if current is not None and not current.is_abandoned and (has_grad or not current.is_trained):
            self._close_loose()
            return self._passes.get(current)
        for opened, stretch in self._passes.items():
            if opened.is_over and stretch is not None and stretch.has_grad == has_grad:
                return stretch
        backward_passes = self._context.position.backward_passes
        loose = self._loose
        if loose is not None and loose.has_grad == has_grad and (has_grad or loose.backward_passes == backward_passes):
            return loose
        self._close_loose()
        if self._counts[has_grad] < (_TRAININGS if has_grad else _EVALUATIONS) and not self._is_over:
            self._counts[has_grad] += 1
            self._loose = _Open(None, ScoreTally(self._courier), has_grad, backward_passes)
        else:
            self._expects_loose = False
            self._arm()
        return self._loose

    # Their batches.

    def note_batch(self, opened: OpenPass, batch: Any) -> bool:
        """Return whether the pass's next batch is wanted too."""
        stretch = self._passes.get(opened)
        if stretch is None or stretch.has_grad or stretch.has_accuracy or opened.is_trained:
            return False
        with unseen():
            parts = taken_apart(batch, opened.loader.batch_size)
            labels = None if parts is None else parts.labels
            stretch.labels = None if labels is None else labels.detach().flatten().clone()
        return labels is not None

    def _may_compute(self) -> bool:
        return not is_compiling() and not is_tracing() and self._context.sampling.may_copy()

    def _before_loss(self, *_: object) -> None:
        if self._is_over or not self._may_compute():
            return
        has_grad = torch.is_grad_enabled()
        frame = next(programs_frames())
        function = frame.f_code.co_name
        if function not in LOSS_FUNCTIONS or frame.f_globals is not vars(functional):
            return
        self.has_begun = True
        self._has_logits |= function.endswith("logits")
        stretch = self._stretch_of_loss(has_grad=has_grad)
        given = {} if stretch is None else frame.f_locals
        if stretch is None or not self._may_score(stretch, given["input"], has_grad=has_grad):
            return
        with unseen():
            scores = scores_of_loss(function, given)
        caller = users_frame(frame)
        line = None if caller is None else (caller.f_code.co_filename, caller.f_lineno)
        self._add(stretch, (function, line), scores)
        if has_grad != stretch.has_grad or (len(scores) > 1 and not stretch.has_accuracy):
            stretch.has_grad = has_grad
            stretch.has_accuracy |= len(scores) > 1
            self._arm()
        if stretch.opened is not None and stretch.opened.is_over and not stretch.lags:
            self.note_end(stretch.opened)

    def _after_model(self, args: Arguments, _: object) -> None:
        model, result = args
        current = self._loaders.current
        stretch = None if current is None or current.is_trained else self._passes.get(current)
        if stretch is None or stretch.labels is None or stretch.has_accuracy or not self._may_compute():
            return
        with unseen():
            tensor = first_tensor(result, depth=1)
            values = None if tensor is None else readable(tensor)
            if values is None or not values.dim() or not self._may_score(stretch, values, has_grad=False):
                return
            scores = scores_of_result(values.detach(), stretch.labels, are_logits=self._has_logits)
        self._add(stretch, id(model), scores)

    def _may_score(self, stretch: _Open, inputs: Any, *, has_grad: bool) -> bool:
        """Count a batch against what may be measured. Give the stretch up if that is spent."""
        shape = shape_of(inputs) if is_a(inputs, torch.Tensor) else None
        allowance = self._training if has_grad else self._evaluation
        if shape is not None and allowance.take(shape.numel()) and len(stretch.calls) < _MOST_SERIES:
            return True
        stretch.is_whole = False
        if stretch.opened is None:
            self._close_loose()
            self._expects_loose = False
        else:
            self._passes[stretch.opened] = None
        self._arm()
        return False

    def _add(self, stretch: _Open, key: Hashable, scores: list[Score]) -> None:
        if not scores:
            return
        stretch.calls[key] += 1
        stretch.tally.add(key, scores)
