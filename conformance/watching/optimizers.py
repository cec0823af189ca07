"""Follows backward passes and optimizers.

A gradient's life is read from identities and version counters, which never wait for a device. Values are read only
to rule out a change made through `.data`, which no counter shows, and only a few times in a run.
"""

import gc
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, count
from types import FrameType
from typing import Any
from weakref import finalize, ref

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from conformance.trace import Kind
from conformance.watching.loaders import Loaders
from conformance.watching.parameters import Replicas, Strays, some_values
from conformance.watching.routine import Routine
from conformance.watching.schedulers import Schedulers
from conformance.watching.session import BACKWARD_ROW, Session, on_any_thread
from conformance.watching.torch_private import version_of

_FOLLOWED, _MOST_LOOKS = 6, 4
_BACKWARD = "backward"


@dataclass(eq=False, slots=True)
class _Parameter:
    tensor: torch.Tensor
    key: int
    version: int
    owners: list["Known"] = field(default_factory=list)
    gradient: tuple[int, int] | None = None
    """Its id and its version, when last seen."""
    is_unused: bool = False
    was_fed: bool = False
    """A backward pass has been seen to give it a gradient. Others may hold one from before."""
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
    def row(self) -> str:
        return f"[Optimizer]{self.name}.step"

    @cached_property
    def label(self) -> tuple[int, str]:
        return self.number, f"the {self.name} from {self.made_at}" if self.made_at else self.name


class Optimizers:
    def __init__(self, session: Session, loaders: Loaders) -> None:
        self.known: dict[int, Known] = {}
        """By the optimizer's id."""
        self.changes = 0
        """Rises whenever any optimizer's parameters do."""
        self.parts_in_eval_mode: dict[str, list[Callable[[], Any]]] = {}
        """The parameters of each part of a model that has run in eval mode, until an update shows whether it learns."""
        self.unfed_parts: set[str] = set()
        """Those that got no gradients in this epoch, as a teacher under `no_grad` does not."""
        self.strays, self.replicas = Strays(), Replicas(session)
        self.schedulers = Schedulers(session, self._know)
        self._session, self._loaders = session, loaders
        self._routine = Routine(session.judgement.breaches)
        """Its calls are `_BACKWARD`, an optimizer's number for its update, and an object's id for its `zero_grad`."""
        self._unexamined: Counter[tuple[int, str]] = Counter()
        """By an optimizer's number and name: the updates that the rules have yet to hear of."""
        self._unexamined_passes, self._backward_at = 0, ""
        self._parameters: dict[int, _Parameter] = {}
        self._numbers = count(1)
        self._stepping: tuple[FrameType | None, str, Known, list[int] | None] | None = None
        self._in_backward = self._has_lazy = self._moves_weights_unseen = False
        self._at_backward: tuple[_Parameter, torch.Tensor] | None = None
        """Some weights as they were at the latest backward pass, early in the run."""
        self._backward_passes_in_step = self._passes_at_update = 0
        self._cleared_at = ""
        self._handles: list[Any] = []

    def attach(self, *, is_late: bool) -> None:
        session = self._session

        def before_backward(args: Any, kwargs: Any) -> Any:
            if not session.backward_passes:
                session.adopt_thread()
            return self._before_backward(args) if session.is_watched_thread() else None

        session.examine, session.on_new_pass = self.examine, self._look_at_what_learns
        session.patch(torch.autograd, "backward", on_any_thread(before_backward), self._after_backward)
        session.patch(Optimizer, "add_param_group", on_any_thread(lambda args, _: args), self._group_added)
        for owner in (Optimizer, torch.nn.Module):
            session.patch(owner, "zero_grad", self._before_zeroing, self._after_zeroing)
        session.patch(torch.amp.GradScaler, "step", lambda args, _: (args, session.updates), self._scaler_stepped)
        self.schedulers.attach()
        self._handles = [
            register_optimizer_step_pre_hook(session.ask(self._before_step)),
            register_optimizer_step_post_hook(session.ask(self._after_step)),
        ]
        for each in _instances_of(Optimizer, lr_scheduler.LRScheduler) if is_late else ():
            if issubclass(type(each), lr_scheduler.LRScheduler) and hasattr(each, "optimizer"):
                self.schedulers.add(each)
            elif issubclass(type(each), Optimizer) and "param_groups" in vars(each):
                self._know(each)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def finish(self) -> None:
        self.examine()
        self._look()
        self.schedulers.finish()

    def examine(self) -> None:
        """Examine the next few updates. The gradients show what the latest call has done, if that was only timed."""
        session, routine = self._session, self._routine
        was_examining = routine.is_examining
        routine.examine()
        if was_examining:
            return
        session.is_examining = True
        session.catch_up()
        for each in self._parameters.values():
            each.version, each.gradient = version_of(each.tensor), _gradient_of(each.tensor)
            each.is_spent = each.gradient is not None and any(routine.latest == one.number for one in each.owners)
        while self._unexamined:
            (number, name), times = self._unexamined.popitem()
            self._emit_update(Known(number, name, ""), [], [], is_by_hand=False, times=times)
        if routine.latest == _BACKWARD and not self._in_backward:
            self._unexamined_passes -= 1
            self._emit_backward([each for each in self._parameters.values() if each.gradient and each.was_fed], [], ())

    def _skips(self, call: Hashable) -> bool:
        if self._routine.skips(call):
            return True
        if not self._routine.is_examining:
            self.examine()
        self._routine.note(call)
        return False

    def _look_at_what_learns(self) -> None:
        """Parts of a model are thawed, frozen or replaced between epochs."""
        if self.unfed_parts:
            self.unfed_parts, self.changes = set(), self.changes + 1
        if self.strays.have_models_changed(self._session.backward_passes):
            self.examine()
            self.changes += 1
            for known in list(self.known.values()):
                self._choose_followed(known)

    def _know(self, optimizer: Any, made_at: str = "") -> Known:
        known = self.known.get(id(optimizer))
        if known is None:
            known = self.known[id(optimizer)] = Known(next(self._numbers), type(optimizer).__name__, made_at)
            finalize(optimizer, self._forget, id(optimizer)).atexit = False
        groups = optimizer.param_groups
        if sum(len(group["params"]) for group in groups) != len(known.parameters):
            self.examine()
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
                followed.gradient = _gradient_of(tensor)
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
            if (seen := _gradient_of(tensor)) != each.gradient:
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
        if session.backward_passes + 1 >= self.strays.next_search:
            self.examine()
        spent = None
        if not self._skips(_BACKWARD):
            self._look()
            spent = self._spent(self._parameters.values())
        session.set_evaluating(False)
        # A trainer's hook of this name has the row already.
        row = ""
        if not session.tree.top.name.endswith("backward"):
            row = session.start(session.entry.backward_row if session.entry else BACKWARD_ROW)
        was_busy, session.is_busy, self._in_backward = session.is_busy, True, True
        return row, was_busy, spent, args

    def _after_backward(self, token: Any, _: Any, error: BaseException | None) -> None:
        session = self._session
        row, session.is_busy, spent, args = token
        self._in_backward = False
        if row:
            session.stop(row)
        if error is None:
            session.backward_passes += 1
            self._backward_passes_in_step += 1
            if self._loaders.has_own_pass:
                session.emit(Kind.STEP, "backward", stage=None, trains=True, batches_taken=1)
        if not self._routine.is_examining:
            self._unexamined_passes += 1
            self._loaders.note_training()
            return
        fed = [each for each in self._parameters.values() if _gradient_of(each.tensor) not in (None, each.gradient)]
        if error is not None:
            for each in fed:
                each.gradient, each.is_spent = _gradient_of(each.tensor), False
            return
        is_early = fed and session.backward_passes <= _MOST_LOOKS
        self._at_backward = (fed[0], some_values(fed[0].tensor)) if is_early else None
        self._backward_at = session.here()
        self._emit_backward(fed, spent or [], args)

    def _emit_backward(self, fed: list[_Parameter], spent: list[int], args: Any) -> None:
        session = self._session
        for each in fed:
            each.gradient, each.is_unused, each.is_spent = _gradient_of(each.tensor), True, False
            each.was_fed = True
        owners = list(dict.fromkeys(owner for each in fed for owner in each.owners))
        self._loaders.note_training(owners[0].number if owners else 0)
        strays, adopted, feeds_inputs = self.strays.find(session.backward_passes, args, self.known.values())
        keys, times, self._unexamined_passes = [each.key for each in fed], self._unexamined_passes + 1, 0
        session.emit(
            Kind.BACKWARD,
            parameters=keys,
            spent=[key for key in spent if key in keys] if spent else (),
            optimizers=[each.label for each in owners],
            when=session.when(self._backward_at),
            loader=session.loader,
            batch=session.batches,
            feeds_inputs=feeds_inputs,
            strays=strays,
            adopted=adopted,
            times=times,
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
        is_in_place = False
        if not self._skips(id(args[0])):
            self._cleared_at = session.here() if any(each.is_unused for each in self._parameters.values()) else ""
            if is_in_place := not kwargs.get("set_to_none", args[1] if len(args) > 1 else True):
                self._look()
        is_timed = isinstance(args[0], Optimizer) and not session.tree.top.name.endswith("zero_grad")
        return is_in_place, is_timed and session.start(f"[Optimizer]{type(args[0]).__name__}.zero_grad")

    def _after_zeroing(self, token: Any, *_: object) -> None:
        is_in_place, row = token
        if row:
            self._session.stop(row)
        if is_in_place:
            self._look(after_zeroing=True)

    def _before_step(self, args: Any, _: object) -> None:
        session, optimizer, frame = self._session, args[0], _step_frame()
        if self._stepping is not None:
            if any(each is self._stepping[0] for each in _frames()):  # One optimizer inside another.
                return
            self._abandon_step()
        self.schedulers.latest_optimizer = ref(optimizer)
        known, spent = self.known.get(id(optimizer)), None
        if known is None or self._routine.is_examining:
            known = self._know(optimizer)
            self._look()
            spent = self._spent(known.followed)
        if not known.updates and known.parameters:
            session.note_ranks()
            session.time_on(known.parameters[0].device)
        if session.world_size > 1:
            self.replicas.before_update(known.number, known.updates, known.parameters, self.strays.name_of)
        self._stepping, self._backward_passes_in_step = (frame, session.start(known.row), known, spent), 0

    def _abandon_step(self) -> None:
        """Torch calls no hook after a step that failed."""
        assert self._stepping is not None
        row, self._stepping = self._stepping[1], None
        if row in self._session.recorder.open_spans():
            self._session.stop(row)

    def _after_step(self, *_: object) -> None:
        session = self._session
        if self._stepping is None or _step_frame() is not self._stepping[0]:
            return
        row, known, spent = self._stepping[1:]
        self._stepping = None
        session.stop(row)
        if self._passes_at_update == session.backward_passes:  # The gradients have come from `autograd.grad`.
            self._loaders.note_training(known.number)
        self._passes_at_update = session.backward_passes
        if session.world_size > 1:
            self.replicas.after_update(known.number)
        if self._skips(known.number):
            known.updates += 1
            self._unexamined[known.number, known.name] += 1
            session.updates, session.step = session.updates + 1, session.step + 1 if session.entry else known.updates
        elif self._backward_passes_in_step:
            self._stepped(known, [])
        else:
            self._stepped(known, self._spent(known.followed) if spent is None else spent)
        if (act := session.on_first_steps) is not None:
            session.on_first_steps = None
            act()

    def _stepped(self, known: Known, spent: list[int]) -> None:
        session, taken, self._at_backward = self._session, [], None
        for each in known.followed:
            each.version, each.is_unused = version_of(each.tensor), False
            if (gradient := each.tensor.grad) is not None:
                each.gradient, each.is_spent = (id(gradient), version_of(gradient)), True
                taken.append(each)
        self._find_unfed_parts(known)
        known.updates += 1
        if spent or known.updates.bit_count() == 1:
            known.steps_at = session.here()
        session.updates += 1
        self._emit_update(known, taken, spent, is_by_hand=False)
        if session.entry is None:
            session.step = known.updates
        is_waiting = any(each.backward_passes and not each.updates for each in self.known.values())
        self._routine.updated(is_settled=not (is_waiting or any(each.is_unused for each in self._parameters.values())))
        session.is_examining = self._routine.is_examining

    def _find_unfed_parts(self, known: Known) -> None:
        for label, parameters in list(self.parts_in_eval_mode.items()):
            if own := [tensor for each in parameters if id(tensor := each()) in known.ids]:
                del self.parts_in_eval_mode[label]
                if all(each.grad is None for each in own):
                    self.unfed_parts, self.changes = self.unfed_parts | {label}, self.changes + 1

    def _scaler_stepped(self, token: Any, _: Any, error: BaseException | None) -> None:
        """A scaler skips the steps whose gradients overflow, on purpose."""
        args, updates = token
        if (
            error is None
            and updates == self._session.updates
            and len(args) > 1
            and (known := self.known.get(id(args[1])))
        ):
            self.examine()
            self._emit_update(known, known.followed, [], is_by_hand=True)

    def _emit_update(
        self, known: Known, taken: list[_Parameter], spent: list[int], *, is_by_hand: bool, times: int = 1
    ) -> None:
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
            listed_twice=len(known.parameters) - len(known.ids),
            unfed_parts=self.unfed_parts,
            when=session.when(known.steps_at),
            loader=session.loader,
            batch=session.batches,
            times=times,
        )


def _instances_of(*bases: type) -> list[Any]:
    kinds = list(bases)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    wanted, everything = set(map(id, kinds)), gc.get_objects()
    return list(compress(everything, map(wanted.__contains__, map(id, map(type, everything)))))  # There are millions.


def _gradient_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    gradient = tensor.grad
    return None if gradient is None else (id(gradient), version_of(gradient))


def _step_frame() -> FrameType | None:
    """The call of `step` that has called a hook, by way of `Session.ask`."""
    return sys._getframe(4)  # noqa: SLF001 (documented, despite its name)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
