"""Follows backward passes, optimizers and schedulers.

A gradient's life is read from identities and version counters, which never wait for a device. Values are read only
to rule out a change made through `.data`, which no counter shows, and only a few times in a run.
"""

import gc
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from conformance.trace import Kind
from conformance.watching.loaders import Loaders
from conformance.watching.parameters import Replicas, Strays, some_values
from conformance.watching.session import Session, on_any_thread
from conformance.watching.torch_private import version_of

_FOLLOWED, _MOST_LOOKS = 6, 4
_SCHEDULER_BASES = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")


@dataclass(eq=False, slots=True)
class _Parameter:
    tensor: torch.Tensor
    key: int
    version: int
    owners: list["Known"] = field(default_factory=list)
    gradient: tuple[int, int] | None = None
    """Its id and its version, when last seen."""
    is_unused: bool = False
    is_spent: bool = False
    """An update has taken the gradient as it stands."""
    looks: int = 0
    is_zeroed_unseen: bool = False


@dataclass(eq=False)
class Known:
    """An optimizer, without a reference to it."""

    number: int
    name: str
    made_at: str
    parameters: list[torch.Tensor] = field(default_factory=list)
    ids: frozenset[int] = frozenset()
    followed: list[_Parameter] = field(default_factory=list)
    updates: int = 0
    steps_at: str = ""
    backward_passes: int = 0
    first_values: dict[int, torch.Tensor] = field(default_factory=dict)
    is_by_hand: bool = False

    @cached_property
    def label(self) -> tuple[int, str]:
        return self.number, f"the {self.name} from {self.made_at}" if self.made_at else self.name


class Optimizers:
    def __init__(self, session: Session, loaders: Loaders) -> None:
        self.known: dict[int, Known] = {}
        """By the optimizer's id."""
        self.changes = 0
        """Rises whenever any optimizer's parameters do."""
        self.strays, self.replicas = Strays(), Replicas(session)
        self._session, self._loaders = session, loaders
        self._parameters: dict[int, _Parameter] = {}
        self._numbers = count(1)
        self._stepping: tuple[FrameType | None, str, Known, list[int]] | None = None
        self._in_backward = self._has_lazy = self._moves_weights_unseen = False
        self._at_backward: tuple[_Parameter, torch.Tensor] | None = None
        """Some weights as they were at the latest backward pass, early in the run."""
        self._backward_passes_in_step = 0
        self._cleared_at = ""
        self._schedulers: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()
        self._timed_schedulers: set[type] = set()
        self._handles: list[Any] = []

    def attach(self, *, is_late: bool) -> None:
        session = self._session

        def before_backward(args: Any, kwargs: Any) -> Any:
            if not session.backward_passes:
                session.adopt_thread()
            return self._before_backward(args) if session.is_watched_thread() else None

        session.patch(torch.autograd, "backward", on_any_thread(before_backward), self._after_backward)
        session.patch(Optimizer, "add_param_group", on_any_thread(lambda args, _: args), self._group_added)
        for owner in (Optimizer, torch.nn.Module):
            session.patch(owner, "zero_grad", self._before_zeroing, self._after_zeroing)
        session.patch(torch.amp.GradScaler, "step", lambda args, _: (args, session.updates), self._scaler_stepped)
        for name in _SCHEDULER_BASES:
            session.patch(
                getattr(lr_scheduler, name), "__init__", on_any_thread(lambda args, _: args), self._scheduler_made
            )
        for register, act in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ):
            self._handles.append(register(session.notice(act)))
        for each in gc.get_objects() if is_late else ():
            if issubclass(type(each), lr_scheduler.LRScheduler) and hasattr(each, "optimizer"):
                self._scheduler_made((each,), None, None)
            elif issubclass(type(each), Optimizer) and "param_groups" in vars(each):
                self._know(each)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def finish(self) -> None:
        self._look()
        for scheduler, (number, position) in list(self._schedulers.items()):
            if getattr(scheduler, "last_epoch", position) != position:  # As when its `step` was compiled.
                self._session.emit(Kind.SCHEDULER, was="stepped", number=number)

    def hand_over(self, scheduler: Any) -> None:
        """A trainer has taken on stepping this scheduler."""
        if isinstance(scheduler, lr_scheduler.LRScheduler) and scheduler in self._schedulers:
            self._session.emit(Kind.SCHEDULER, was="handed", number=self._schedulers[scheduler][0])

    def _know(self, optimizer: Any, made_at: str = "") -> Known:
        known = self.known.get(id(optimizer))
        if known is None:
            known = self.known[id(optimizer)] = Known(next(self._numbers), type(optimizer).__name__, made_at)
            finalize(optimizer, self._forget, id(optimizer)).atexit = False
        groups = optimizer.param_groups
        if sum(len(group["params"]) for group in groups) != len(known.parameters):
            known.parameters = [each for group in groups for each in group["params"]]
            known.ids, self.changes = frozenset(map(id, known.parameters)), self.changes + 1
            self._choose_followed(known)
        return known

    def _choose_followed(self, known: Known) -> None:
        """A few from end to end of the model, and any that are followed for another optimizer."""
        learning = [each for each in known.parameters if each.requires_grad] or known.parameters
        places = {round(step * (len(learning) - 1) / (_FOLLOWED - 1)) for step in range(_FOLLOWED)} if learning else ()
        for tensor in (learning[at] for at in sorted(places)):
            if id(tensor) not in self._parameters and not is_lazy(tensor) and not tensor.is_inference():
                followed = self._parameters[id(tensor)] = _Parameter(tensor, next(self._numbers), version_of(tensor))
                followed.gradient = None if tensor.grad is None else (id(tensor.grad), version_of(tensor.grad))
        self._has_lazy |= any(map(is_lazy, learning))
        for each in list(self.known.values()):
            each.followed = [one for key, one in list(self._parameters.items()) if key in each.ids]
        for key, parameter in list(self._parameters.items()):
            parameter.owners = [each for each in list(self.known.values()) if key in each.ids]

    def _forget(self, key: int) -> None:
        """Called by the garbage collector, so the tables are replaced, not changed."""
        known = self.known[key]
        self.known = {other: each for other, each in self.known.items() if other != key}
        for parameter in known.followed:
            parameter.owners = [each for each in parameter.owners if each is not known]
        self._parameters = {other: each for other, each in self._parameters.items() if each.owners}
        self.replicas.close(known.number)

    def _group_added(self, args: Any, _: Any, error: BaseException | None) -> None:
        if error is None and "param_groups" in vars(args[0]):
            self._know(args[0], self._session.here())

    def _look(self, *, after_zeroing: bool = False) -> None:
        """Find what has happened to the weights and gradients since they were last seen."""
        by_hand, cleared = [], []
        for each in self._parameters.values():
            tensor = each.tensor
            if (version := version_of(tensor)) != each.version:
                each.version = version
                if each.is_unused:
                    each.is_unused = False
                    by_hand.append(each)
            gradient = tensor.grad
            seen = None if gradient is None else (id(gradient), version_of(gradient))
            if seen != each.gradient:
                if seen is None or after_zeroing:
                    if each.is_unused and self._has_moved_unseen():
                        by_hand.append(each)
                    each.is_unused = False
                    cleared.append(each.key)
                elif each.gradient is None or seen[0] != each.gradient[0]:  # The user has put a gradient there.
                    by_hand.append(each)
                each.gradient, each.is_spent = seen, False
        if by_hand:
            self._emit_update(by_hand[0].owners[0], by_hand, [], is_by_hand=True)
        if cleared:
            self._emit_clear(cleared)

    def _has_moved_unseen(self) -> bool:
        """Sharpness-aware training, for one, uses a gradient to move the weights through `.data`, then clears it."""
        if self._at_backward is not None:
            (parameter, values), self._at_backward = self._at_backward, None
            self._moves_weights_unseen |= not torch.equal(values, some_values(parameter.tensor))
        return self._moves_weights_unseen

    def _emit_clear(self, keys: list[int]) -> None:
        session = self._session
        session.emit(Kind.CLEAR, parameters=keys, when=session.when(self._cleared_at), in_update=self._is_repeating())

    def _is_repeating(self) -> bool:
        """Whether a step, such as L-BFGS's, has called its closure before."""
        return self._stepping is not None and self._backward_passes_in_step > 0

    def _spent(self, parameters: Any) -> list[int]:
        spent = []
        for each in parameters:
            if each.is_spent and not each.is_zeroed_unseen:
                each.looks += 1
                if each.looks <= _MOST_LOOKS and not each.tensor.grad.any():
                    each.is_zeroed_unseen = True
                    self._emit_clear([each.key])
                else:
                    spent.append(each.key)
        return spent

    def _before_backward(self, args: Any) -> Any:
        session = self._session
        if self._in_backward:
            return None
        if self._has_lazy:  # The forward pass has given them their shapes.
            self._has_lazy = False
            for known in list(self.known.values()):
                self._choose_followed(known)
        self._look()
        spent = self._spent(self._parameters.values())
        session.set_evaluating(False)
        # A trainer's hook of this name has the row already.
        row = "" if session.recorder.tree.top.name.endswith("backward") else session.start("[Torch].backward")
        was_busy, session.is_busy, self._in_backward = session.is_busy, True, True
        return row, was_busy, spent, args

    def _after_backward(self, token: Any, _: Any, error: BaseException | None) -> None:
        session = self._session
        row, session.is_busy, spent, args = token
        self._in_backward = False
        if row:
            session.stop(row)
        fed: list[_Parameter] = []
        for each in self._parameters.values():
            if (gradient := each.tensor.grad) is not None and (
                seen := (id(gradient), version_of(gradient))
            ) != each.gradient:
                each.gradient, each.is_unused, each.is_spent = seen, True, False
                fed.append(each)
        if error is not None:
            return
        session.backward_passes += 1
        self._backward_passes_in_step += 1
        is_early = fed and session.backward_passes <= _MOST_LOOKS
        self._at_backward = (fed[0], some_values(fed[0].tensor)) if is_early else None
        owners = list(dict.fromkeys(owner for each in fed for owner in each.owners))
        self._loaders.note_training(owners[0].number if owners else None)
        strays, adopted, feeds_inputs = self.strays.find(session.backward_passes, args, self.known.values())
        keys = [each.key for each in fed]
        session.emit(
            Kind.BACKWARD,
            "backward",
            parameters=keys,
            spent=[key for key in spent if key in keys] if spent else (),
            optimizers=[each.label for each in owners],
            when=session.when(session.here()),
            loader=session.loader,
            batch=session.batches,
            feeds_inputs=feeds_inputs,
            strays=strays,
            adopted=adopted,
        )
        for known in owners:
            if not known.updates:
                self._look_for_updates_by_hand(known)

    def _look_for_updates_by_hand(self, known: Known) -> None:
        known.backward_passes += 1
        unstepped = [each for each in known.followed if not any(owner.updates for owner in each.owners)]
        if not known.is_by_hand and known.backward_passes.bit_count() == 1:
            values = {each.key: some_values(each.tensor) for each in unstepped}
            known.first_values = values | known.first_values
            known.is_by_hand = not all(torch.equal(each, known.first_values[key]) for key, each in values.items())
        if known.is_by_hand:
            self._emit_update(known, unstepped, [], is_by_hand=True)

    def _before_zeroing(self, args: Any, kwargs: Any) -> Any:
        session = self._session
        self._cleared_at = session.here() if any(each.is_unused for each in self._parameters.values()) else ""
        if is_in_place := not kwargs.get("set_to_none", args[1] if len(args) > 1 else True):
            self._look()
        is_timed = isinstance(args[0], Optimizer) and not session.recorder.tree.top.name.endswith("zero_grad")
        return is_in_place, is_timed and session.start(f"[Optimizer]{type(args[0]).__name__}.zero_grad")

    def _after_zeroing(self, token: Any, *_: object) -> None:
        is_in_place, row = token
        if row:
            self._session.stop(row)
        if is_in_place:
            self._look(after_zeroing=True)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        session, frame = self._session, _step_frame()
        if self._stepping is not None:
            if any(each is self._stepping[0] for each in _frames()):  # One optimizer inside another.
                return
            self._abandon_step()
        known = self._know(optimizer)
        self._look()
        if not known.updates:
            session.note_ranks()
            session.time_on(known.parameters[0].device)
        if session.world_size > 1:
            self.replicas.before_update(known.number, known.updates, known.parameters, self.strays.name_of)
        spent = self._spent(known.followed)
        self._stepping, self._backward_passes_in_step = (
            (frame, session.start(f"[Optimizer]{known.name}.step"), known, spent),
            0,
        )

    def _abandon_step(self) -> None:
        """Torch calls no hook after a step that failed."""
        assert self._stepping is not None
        row, self._stepping = self._stepping[1], None
        if row in self._session.recorder.open_spans():
            self._session.stop(row)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        session = self._session
        if self._stepping is None or _step_frame() is not self._stepping[0]:
            return
        row, known, spent = self._stepping[1:]
        self._stepping = None
        session.stop(row)
        self._stepped(known, [] if self._backward_passes_in_step else spent)

    def _stepped(self, known: Known, spent: list[int]) -> None:
        session, taken, self._at_backward = self._session, [], None
        for each in known.followed:
            each.version, each.is_unused = version_of(each.tensor), False
            if (gradient := each.tensor.grad) is not None:
                each.gradient, each.is_spent = (id(gradient), version_of(gradient)), True
                taken.append(each)
        known.updates += 1
        if spent or known.updates.bit_count() == 1:
            known.steps_at = session.here()
        session.updates += 1
        self._emit_update(known, taken, spent, is_by_hand=False)
        if not (session.entry and session.entry.position()):
            session.step = known.updates
        if (act := session.on_first_steps) is not None:
            session.on_first_steps = None
            act()

    def _scaler_stepped(self, token: Any, _: Any, error: BaseException | None) -> None:
        """A scaler skips the steps whose gradients overflow, on purpose."""
        args, updates = token
        if (
            error is None
            and updates == self._session.updates
            and len(args) > 1
            and (known := self.known.get(id(args[1])))
        ):
            self._emit_update(known, known.followed, [], is_by_hand=True)

    def _emit_update(self, known: Known, taken: list[_Parameter], spent: list[int], *, is_by_hand: bool) -> None:
        session = self._session
        session.emit(
            Kind.UPDATE,
            known.name,
            optimizer=known.number,
            optimizers=[owner.label for owner in {known, *(owner for each in taken for owner in each.owners)}],
            made_at=known.made_at,
            parameters=[each.key for each in taken],
            spent=spent,
            is_by_hand=is_by_hand,
            when=session.when(known.steps_at),
            loader=session.loader,
            batch=session.batches,
        )

    def _scheduler_made(self, args: Any, _: Any, error: BaseException | None) -> None:
        session, scheduler = self._session, args[0]
        if error is not None or scheduler in self._schedulers:
            return
        optimizer = scheduler.optimizer
        while "param_groups" not in vars(optimizer) and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        kind, number = type(scheduler), next(self._numbers)
        self._schedulers[scheduler] = number, getattr(scheduler, "last_epoch", 0)
        session.emit(
            Kind.SCHEDULER,
            kind.__name__,
            was="made",
            number=number,
            optimizer=self._know(optimizer).number,
            when=session.when(session.here()),
            is_for_steps=isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR),
        )
        for held in vars(scheduler).values():  # It steps the schedulers that it is made of.
            for each in held if isinstance(held, list | tuple) else [held]:
                self.hand_over(each)
        if kind not in self._timed_schedulers:
            self._timed_schedulers.add(kind)
            session.patch(kind, "step", lambda args, _: self._before_scheduling(args[0], kind), session.stop)

    def _before_scheduling(self, scheduler: Any, kind: type) -> str | None:
        session = self._session
        if type(scheduler) is not kind or scheduler not in self._schedulers or not session.backward_passes:
            return None
        session.emit(Kind.SCHEDULER, was="stepped", number=self._schedulers[scheduler][0])
        session.set_evaluating(False)
        return session.start(f"[Scheduler]{kind.__name__}.step")


def _step_frame() -> FrameType | None:
    """The call of `step` that has called a hook."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "wrapper":
        frame = frame.f_back
    return frame


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
