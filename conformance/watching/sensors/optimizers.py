"""Observes optimizers: their making and their steps."""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress
from threading import get_ident
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.events import Aspect, Update, Updater
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import CALLBACK_DEPTH, argument
from conformance.watching.runtime.places import here, programs_frames
from conformance.watching.runtime.static import attributes_of
from conformance.watching.runtime.tensors import device_of
from conformance.watching.runtime.torch_private import is_autograd_thread
from conformance.watching.sensors.backward import BackwardSensor
from conformance.watching.sensors.eval_parts import EvalParts
from conformance.watching.sensors.gradients import Gradients
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.loaders import LoaderSensor
from conformance.watching.sensors.replicas import Replicas
from conformance.watching.sensors.updaters import Followed, Step, Tracked, Updaters, groups_of, innermost

_UNKNOWN_ENGINE = "The optimizer's gradients do not come from the backward passes in a way that can be followed."


@dataclass
class _History:
    """What is remembered of one optimizer's steps."""

    place: str = ""
    backward_passes: int = 0
    grad_calls: int = 0
    is_fed_unseen: bool = False
    """It has stepped on gradients that came neither from a backward pass nor from `autograd.grad`."""


class OptimizerSensor:
    def __init__(
        self,
        context: Context,
        loaders: LoaderSensor,
        updaters: Updaters,
        gradients: Gradients,
        backward: BackwardSensor,
        eval_parts: EvalParts,
        replicas: Replicas,
    ) -> None:
        self.listener = Listener()
        self.first_made: Updater | None = None
        """The first one that was made while the run was watched."""
        self.latest: Tracked | None = None
        """The one that has stepped last."""
        self.has_applied_gradients = False
        self._context = context
        self._loaders = loaders
        self._updaters = updaters
        self._gradients = gradients
        self._backward = backward
        self._eval_parts = eval_parts
        self._replicas = replicas
        self._histories: dict[int, _History] = {}
        self._made_at: dict[int, str] = {}
        self._unexamined: defaultdict[Updater, int] = defaultdict(int)
        self._after_next_update: Callable[[], None] | None = None

    def attach(self) -> None:
        patcher = self._context.patcher
        patcher.wrap(Optimizer, "add_param_group", lambda args, _: args, self._group_added, on_any_thread=True)
        patcher.wrap(torch.amp.GradScaler, "step", self._before_scaler, self._after_scaler)
        before = register_optimizer_step_pre_hook(patcher.callback(self._before_step, on_any_thread=True))
        after = register_optimizer_step_post_hook(patcher.callback(self._after_step, on_any_thread=True))
        patcher.on_undo(before.remove)
        patcher.on_undo(after.remove)
        self._context.sampling.when_resuming(self.emit_counted_updates)

    def idle(self) -> dict[int, str]:
        """Return, by their numbers, where those were made that have not stepped."""
        return {number: place for number, place in self._made_at.items() if number not in self._histories}

    def after_next_update(self, act: Callable[[], None]) -> None:
        self._after_next_update = act

    def add(self, optimizer: Any) -> Tracked:
        """Return the record of a torch optimizer, or of the one in a wrapper."""
        return self._updaters.add_optimizer(innermost(optimizer))

    def give_to_engine(self, optimizer: Any, parameters: Iterable[torch.Tensor], reason: str) -> Tracked:
        """Say that an engine updates these parameters through the optimizer, and keeps their gradients itself."""
        tracked = self.add(optimizer)
        self._updaters.give_to_engine(tracked, parameters)
        self._context.cannot_follow(reason, Aspect.GRADIENT_USE, Aspect.GRADIENT_AGE, Aspect.OWNERSHIP)
        return tracked

    def finish(self) -> None:
        if any(history.is_fed_unseen for history in self._histories.values()):
            aspects = Aspect.GRADIENT_USE, Aspect.GRADIENT_AGE, Aspect.OWNERSHIP, Aspect.MODES
            self._context.cannot_follow(_UNKNOWN_ENGINE, *aspects)

    def _group_added(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None and "param_groups" in attributes_of(args[0]):
            tracked = self._updaters.get(args[0]) or self._updaters.add_optimizer(args[0], here())
            self._updaters.mark_changed(tracked)
            self.first_made = self.first_made or tracked.updater
            self._made_at[tracked.number] = tracked.updater.made_at
            forget_oldest(self._made_at)
            if self._context.guard.is_watched_thread():
                self._context.sampling.examine()
                if not self._context.position.backward_passes:  # A look at a batch or a model may have come first.
                    self._context.spans.leave_out_set_up()

    # Torch's optimizers, through its hooks.

    def _is_helping_the_watched_thread(self) -> bool:
        """Return whether this is one of autograd's threads, which the watched thread waits for."""
        return self._backward.is_running and (is_autograd_thread() or not self._backward.has_other_threads)

    def _before_step(self, args: Arguments, _: object) -> None:
        if self._context.guard.thread != get_ident() and not self._is_helping_the_watched_thread():
            self._backward.note_other_thread()
            return
        frame = sys._getframe(CALLBACK_DEPTH)  # noqa: SLF001 (documented, despite its name)
        if (outer := self._updaters.step) is not None:
            around = (other for other in programs_frames() if other is not frame)
            if outer.frame is None or any((id(other), other.f_code) == outer.frame for other in around):
                outer.has_inner_step = True
                return
            self.abandon_step()  # Torch calls no hook after a step that has failed.
        optimizer = args[0]
        tracked = self.latest
        if tracked is None or tracked.holder() is not optimizer:
            tracked = self.add(optimizer)
        if self._context.sampling.is_examining and tracked.listed != _count_parameters(optimizer):
            self._updaters.mark_changed(tracked)
        self.begin_step(tracked).frame = id(frame), frame.f_code

    def _after_step(self, *_: object) -> None:
        step = self._updaters.step
        frame = sys._getframe(CALLBACK_DEPTH)  # noqa: SLF001
        if step is not None and step.frame == (id(frame), frame.f_code):
            self.end_step()

    # Any optimizer's step. An integration calls these for its library's.

    @property
    def is_stepping(self) -> bool:
        return self._updaters.step is not None

    def begin_step(self, tracked: Tracked) -> Step:
        context = self._context
        if context.brake.is_armed and not self._backward.is_running:
            context.brake.before_training()
        self.latest = tracked
        if not tracked.steps:
            self._prepare_first_step(tracked)
        applied = None
        if context.sampling.is_examining:
            self._updaters.settle()
            self._updaters.wake(tracked)
            self._gradients.look_before_step(tracked)
            applied = _applied(tracked)
        if context.position.world_size > 1:
            self._replicas.before_update(tracked)
        step = Step(tracked, context.spans.start(tracked.row), applied, context.position.backward_passes)
        self._updaters.step = step
        return step

    def _prepare_first_step(self, tracked: Tracked) -> None:
        context = self._context
        context.sampling.count_new_optimizer()
        context.position.ask_process_group()
        self._updaters.settle()
        holder = tracked.holder()
        if not self._backward.is_running and (held := tracked.list_parameters(holder)):
            context.spans.time_on(device_of(held[0].tensor))
        self.listener.before_first_step(tracked)

    def abandon_step(self) -> None:
        """End a step that has updated nothing."""
        step = self._updaters.step
        self._updaters.step = None
        if step is not None and step.row in self._context.spans.recorder.open_spans():
            self._context.spans.stop(step.row)

    def skip_step(self) -> None:
        """End a step that has left its gradients unapplied on purpose, as after an overflow."""
        step = self._updaters.step
        self.abandon_step()
        if step is not None:
            self._context.brake.count_skipped_step()
            self._context.sampling.examine()
            self._gradients.use(step.tracked)

    def end_step(self) -> None:
        context = self._context
        position = context.position
        step = self._updaters.step
        assert step is not None
        tracked = step.tracked
        self._updaters.step = None
        context.spans.stop(step.row)
        history = self._histories.get(tracked.number)
        if history is None:
            history = self._histories[tracked.number] = _History()
            forget_oldest(self._histories, KEPT)
        had_backward = history.backward_passes < position.backward_passes or self._backward.is_running
        if not had_backward:  # The gradients have come from `autograd.grad`, or from the replay of a graph.
            if self._loaders.has_own_pass:
                self._loaders.note_use("update")
            self._loaders.note_training(tracked.first_number)
        if position.world_size > 1:
            self._replicas.after_update(tracked)
        if context.sampling.skips(tracked.number):
            self._unexamined[tracked.updater] += 1
            self._updaters.count_update(tracked, is_step=True)
        else:
            self._examine(step, history, had_backward=had_backward)
        position.count_update(tracked.updates)
        history.backward_passes = position.backward_passes
        history.grad_calls = position.grad_calls
        if (act := self._after_next_update) is not None:
            self._after_next_update = None
            act()

    def _examine(self, step: Step, history: _History, *, had_backward: bool) -> None:
        context = self._context
        position = context.position
        tracked = step.tracked
        applied = _applied(tracked) if step.applied is None else step.applied
        if position.backward_passes > step.backward_passes:  # Its closure has made new gradients.
            applied = []
        repeated, is_proven = self._gradients.find_repeated(tracked, applied, had_backward=had_backward)
        sharers = self._updaters.sharers_of(tracked)
        taken = self._gradients.apply(tracked, sharers.values())
        self.has_applied_gradients |= bool(taken)
        if self._backward.is_running:
            self._backward.emit_early(taken)
        elif had_backward and taken:
            is_fed = tracked.model_ids or any(followed.has_had_gradient for followed in taken)
            history.is_fed_unseen = not is_fed and history.grad_calls == position.grad_calls
        self._eval_parts.note_update(tracked)
        self._updaters.count_update(tracked, is_step=True)
        if repeated or tracked.steps.bit_count() == 1:
            history.place = here()
        event = Update(
            tracked.updater,
            parameters=(tracked.number,) if tracked.is_engines else tuple(followed.number for followed in taken),
            sharers=tuple(sharers),
            repeated=tuple(repeated),
            is_repeat_proven=is_proven,
            listed_twice=tracked.listed - len(tracked.ids),
            unfed_parts=self._eval_parts.unfed,
            when=position.when(history.place),
            loader=self._loaders.current_pass,
            batch=position.batches,
        )
        context.emit(event)
        context.sampling.count_update(tracked.number)
        if not self._backward.is_running and self._gradients.is_settled():
            context.sampling.rest_if_sound()

    def emit_counted_updates(self) -> None:
        """Emit the updates that were only counted."""
        position = self._context.position
        while self._unexamined:
            updater, times = self._unexamined.popitem()
            loader = self._loaders.current_pass
            self._context.emit(
                Update(updater, when=position.when(), loader=loader, batch=position.batches, times=times)
            )

    def _before_scaler(self, args: Arguments, kwargs: Keywords) -> tuple[Any, int]:
        return argument(args, kwargs, 1, "optimizer"), self._context.position.updates

    def _after_scaler(self, token: tuple[Any, int], _: object, error: BaseException | None) -> None:
        """Count the gradients as used if the scaler has skipped the step, as it does after an overflow."""
        optimizer, updates_before = token
        tracked = self._updaters.get(innermost(optimizer))
        if error is None and tracked is not None and updates_before == self._context.position.updates:
            self._context.brake.count_skipped_step()
            self._context.sampling.examine()
            self._gradients.use(tracked)


def instances_of(*bases: type) -> list[Any]:
    """Return the objects of these classes that exist. A block needs those that were made before it."""
    kinds = list(bases)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    wanted = set(map(id, kinds))
    everything = gc.get_objects()
    return list(compress(everything, map(wanted.__contains__, map(id, map(type, everything)))))  # There are millions.


def _applied(tracked: Tracked) -> list[Followed]:
    return [followed for followed in tracked.followed if followed.gradient_was_applied]


def _count_parameters(optimizer: Any) -> int:
    return sum(len(group.get("params", ())) for group in groups_of(optimizer))
