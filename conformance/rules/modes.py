"""A model trains in training mode, and is evaluated in eval mode.

A `FORWARD` gives its model's `Mode`. Only layers whose result depends on the mode count.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from conformance.rules import CountingRule, bounded
from conformance.trace import Event, Kind, When


class Mode(NamedTuple):
    model: int
    in_eval: dict[int, str]
    """For an optimizer, a part of the model that is in eval mode although that optimizer has its parameters."""
    in_training: str
    """A part that is in training mode as a whole."""
    has_layer_in_training: bool
    matters: bool
    """Whether any layer depends on the mode."""
    eval_called_at: str


class TrainingMode(CountingRule):
    """Before each update, its part has had a forward pass in training mode. Others, such as an attack's, are free."""

    kinds = (Kind.FORWARD, Kind.UPDATE)

    def __init__(self) -> None:
        super().__init__()
        self._has_forward = False
        self._in_eval: dict[int, dict[int, tuple[Mode, When]]] = {}
        """For each optimizer and model: the first forward pass in eval mode since its update."""
        self._passes: dict[int, dict[frozenset[int], int]] = {}
        """For each model and the optimizers whose parts were in eval mode: the turn of the latest such pass."""
        self._updated: dict[int, int] = {}
        self._turn = 0

    def see(self, event: Event) -> None:
        data = event.data
        self._turn += 1
        if event.kind is Kind.FORWARD and data["grad"]:
            mode, self._has_forward = data["mode"], True
            self._passes.setdefault(mode.model, {})[frozenset(mode.in_eval)] = self._turn
            for optimizer in mode.in_eval:
                self._in_eval.setdefault(optimizer, {}).setdefault(mode.model, (mode, data["when"]))
                bounded(self._in_eval[optimizer])
            bounded(self._passes[mode.model])
            bounded(self._passes)
            bounded(self._in_eval)
        elif event.kind is Kind.UPDATE:
            self._update(data)

    def _update(self, data: dict[str, Any]) -> None:
        optimizer = data["optimizer"]
        before, self._updated[optimizer] = self._updated.get(optimizer, 0), self._turn
        bounded(self._updated)
        suspects = self._in_eval.pop(optimizer, {})
        self.observed |= self._has_forward and bool(data["parameters"])
        for mode, when in suspects.values() if data["parameters"] else ():
            passes = self._passes.get(mode.model, {}).items()
            has_trained = any(turn > before and optimizer not in in_eval for in_eval, turn in passes)
            if not has_trained and mode.in_eval[optimizer] not in data["unfed_parts"]:
                since = f", since {mode.eval_called_at}" if mode.eval_called_at else ""
                seen = f"{mode.in_eval[optimizer]} was trained in eval mode{since}"
                harmless = "; none of its layers depends on the mode" * (not mode.matters)
                self.report(seen + harmless, data["when"]._replace(place=when.place), is_note=not mode.matters)


@dataclass
class _Suspect:
    part: str
    when: When
    may_be_meant: bool
    """The user has asked for training mode since the last update, as for dropout at prediction."""
    is_meant: bool
    """Only some layers are in training mode, or one input goes through several times."""


class EvaluationMode(CountingRule):
    """Evaluation is a trainer's stage of that name, a pass without a backward, or `no_grad` outside any pass."""

    kinds = (Kind.FORWARD, Kind.UPDATE, Kind.PASS_END, Kind.END)

    def __init__(self) -> None:
        super().__init__()
        self._suspects: dict[object, _Suspect] = {}
        self._before_training: list[_Suspect] = []
        self._loose = self._updates = 0

    def see(self, event: Event) -> None:
        data = event.data
        if event.kind is Kind.FORWARD:
            self._forward(event)
        elif event.kind is Kind.UPDATE:
            self._updates += data["times"]
            if self._suspects or self._before_training:
                self._training_goes_on()
        elif event.kind is Kind.PASS_END and (suspect := self._suspects.pop(loader := data["loader"], None)):
            if not loader.is_trained and (loader.stage or loader.is_complete or loader.pulled > 3):
                self._judge(suspect)
        elif event.kind is Kind.END:
            for key, suspect in self._suspects.items():
                if isinstance(key, str):
                    self._judge(suspect)

    def _forward(self, event: Event) -> None:
        data = event.data
        mode, stage, loader = data["mode"], data["stage"], data["loader"]
        if stage == "train" or (stage is None and loader is not None and loader.is_trained):
            return
        self.observed |= stage is not None or not data["grad"]
        if not mode.has_layer_in_training:
            return
        if stage is None and loader is None:
            # With other models in play, or at every step, it is a target for training.
            if data["grad"] or not data["is_sole_model"] or not self._updates:
                return
            self._loose += "no loader" not in self._suspects
        key = loader or stage or "no loader"
        is_meant = stage == "predict" or not mode.in_training or data["is_repeat"]
        is_meant |= key == "no loader" and self._loose > self._updates / 2
        is_meant |= stage is None and data["grad"] and not self._updates  # It may train by hand, with `autograd.grad`.
        part, may_be_meant = mode.in_training or f"a layer of {event.name}", data["was_asked"] and stage is None
        suspect = self._suspects.setdefault(key, _Suspect(part, data["when"], may_be_meant, is_meant))
        suspect.is_meant |= is_meant
        bounded(self._suspects)

    def _training_goes_on(self) -> None:
        for key in [key for key in self._suspects if isinstance(key, str)]:
            self._judge(self._suspects.pop(key))
        for suspect in self._before_training:
            self.report(self._text(suspect), suspect.when, times=0)
        self._before_training.clear()

    def _judge(self, suspect: _Suspect) -> None:
        self.observed = True
        self.report(self._text(suspect), suspect.when, is_note=suspect.is_meant or suspect.may_be_meant)
        if suspect.may_be_meant and not suspect.is_meant:
            self._before_training = [suspect]

    @staticmethod
    def _text(suspect: _Suspect) -> str:
        return f"{suspect.part} was evaluated in training mode"
