"""Follows learning rate schedulers: which are made, and which of them step."""

from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import lr_scheduler

from conformance.trace import Kind
from conformance.watching.session import Session, on_any_thread

_BASES = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")


class Schedulers:
    """`know` gives what the watcher knows of an optimizer."""

    def __init__(self, session: Session, know: Callable[[Any], Any]) -> None:
        self.latest_optimizer: Callable[[], Any] = type(None)
        """The one that has stepped last."""
        self._session, self._know = session, know
        self._numbers = count()
        self._known: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()
        """Each one's number, and its `last_epoch` when it was first seen."""
        self._timed: set[type] = set()

    def attach(self) -> None:
        for name in _BASES:
            self._session.patch(
                getattr(lr_scheduler, name), "__init__", on_any_thread(lambda args, _: args), self._made
            )

    def finish(self) -> None:
        for scheduler, (number, position) in list(self._known.items()):
            if getattr(scheduler, "last_epoch", position) != position:  # As when its `step` was compiled.
                self._session.emit(Kind.SCHEDULER, was="stepped", number=number, successor=None)

    def hand_over(self, scheduler: Any) -> None:
        """A trainer, or another scheduler, has taken on stepping this one."""
        if isinstance(scheduler, lr_scheduler.LRScheduler) and scheduler in self._known:
            self._session.emit(Kind.SCHEDULER, was="handed", number=self._known[scheduler][0])

    def _made(self, args: Any, _: Any, error: BaseException | None) -> None:
        if error is None:
            self.add(args[0])

    def add(self, scheduler: Any) -> None:
        session, optimizer = self._session, _optimizer_of(scheduler)
        if scheduler in self._known:
            return
        kind, number = type(scheduler), next(self._numbers)
        self._known[scheduler] = number, getattr(scheduler, "last_epoch", 0)
        session.examine()
        session.emit(
            Kind.SCHEDULER,
            kind.__name__,
            was="made",
            number=number,
            optimizer=self._know(optimizer).number,
            is_in_a_call=session.entry is not None,
            is_trainers_own=session.entry is not None and session.entry.called_at == session.here(),
            when=session.when(session.here()),
            is_for_steps=isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR),
        )
        for held in vars(scheduler).values():
            for each in held if isinstance(held, list | tuple) else [held]:
                self.hand_over(each)
        if kind not in self._timed:
            self._timed.add(kind)
            session.patch(kind, "step", lambda args, _: self._before_step(args[0], kind), session.stop)

    def _before_step(self, scheduler: Any, kind: type) -> str | None:
        session = self._session
        if type(scheduler) is not kind or not session.backward_passes or (known := self._known.get(scheduler)) is None:
            return None
        session.emit(Kind.SCHEDULER, was="stepped", number=known[0], successor=self._successor(scheduler))
        session.set_evaluating(False)
        return session.start(f"[Scheduler]{kind.__name__}.step")

    def _successor(self, scheduler: Any) -> int | None:
        """The number of an optimizer that now updates the parameters of the scheduler's own, at rates of its own."""
        own, latest = _optimizer_of(scheduler), self.latest_optimizer()
        if latest is own or latest is None or latest.param_groups[0] is own.param_groups[0]:
            return None
        old, new = self._know(own), self._know(latest)
        is_second_phase = old.updates and old.name != new.name  # As when L-BFGS finishes what Adam began.
        return None if is_second_phase or not old.ids <= new.ids else new.number


def _optimizer_of(scheduler: Any) -> Any:
    optimizer = scheduler.optimizer
    while "param_groups" not in vars(optimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
