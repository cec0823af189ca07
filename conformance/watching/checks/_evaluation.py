"""One evaluation in training mode, with all that may excuse it."""

from dataclasses import dataclass

from conformance.watching.check import Finding
from conformance.watching.events import Forward, When


@dataclass
class Evaluation:
    seen: str
    when: When
    was_asked_for: bool
    """The user has asked for training mode since the last update, as for dropout at prediction."""
    grad_calls: int
    source: int | None = None
    may_be_meant: bool = False
    is_sampling: bool = False
    """Dropout was turned on, and one input goes through repeatedly. That is dropout at prediction, beyond doubt."""
    may_adapt: bool = False
    """A trainer's evaluation has turned on gradients and training mode, as to fine-tune a copy."""
    has_adapted: bool = False
    gathers_statistics: bool = False

    @classmethod
    def begun_by(cls, call: Forward) -> "Evaluation":
        part = call.mode.in_training or f"a layer of {call.name}"
        was_asked_for = call.was_asked_to_train and call.stage is None
        source = None if call.loader is None else call.loader.source
        return cls(f"{part} was evaluated in training mode", call.when, was_asked_for, call.grad_calls, source)

    def add(self, call: Forward, *, has_trained: bool) -> None:
        is_partly_in_training = not call.mode.in_training
        was_asked_for = call.was_asked_to_train and call.stage is None
        may_train_unseen = call.stage is None and call.has_grad and not has_trained
        adapts_to_a_task = call.has_grad and call.grad_calls > self.grad_calls
        self.gathers_statistics |= call.mode.gathers_statistics and call.stage is None
        self.is_sampling |= (is_partly_in_training or was_asked_for) and call.is_repeat
        self.may_adapt |= call.stage is not None and call.has_grad and call.was_asked_to_train
        self.may_be_meant |= self.may_adapt or adapts_to_a_task or may_train_unseen or call.is_rollout
        self.may_be_meant |= call.stage == "predict" or is_partly_in_training or call.is_repeat

    @property
    def is_sound(self) -> bool:
        return self.is_sampling or self.has_adapted

    def as_a_note(self) -> Finding:
        return Finding(self.seen, self.when, is_note=True)
