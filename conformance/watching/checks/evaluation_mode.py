"""An evaluation is a trainer's stage of that name, a pass without a backward pass, or `no_grad` outside any pass."""

from collections.abc import Iterator
from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import Forward, Pass, PassEnd, RunEnd, Update, When
from conformance.watching.measures.layers import DropoutInEval

_NO_LOADER = "no loader"
_A_LOOK = 3
"""So many batches are a look at the data, and no evaluation."""
_TELLING = 32
"""So many updates show how often a model is called between them."""
_OFTEN = 4
_SAMPLES = 3
"""So many passes over one dataset, with no update between them, draw samples of the predictions."""


@dataclass
class _Suspect:
    seen: str
    when: When
    may_be_meant: bool
    """The user has asked for training mode since the last update, as for dropout at prediction."""
    grad_calls: int
    is_meant: bool = False
    is_sampling: bool = False
    """Dropout was turned on, and one input goes through repeatedly. That is dropout at prediction, beyond doubt."""
    may_adapt: bool = False
    """A trainer's evaluation has turned on gradients and training mode, as to fine-tune a copy."""
    has_adapted: bool = False
    source: int | None = None
    gathers_statistics: bool = False


class EvaluationMode(Check):
    id = "effects/evaluation_mode"
    holds = "A model is evaluated in eval mode."
    needs = "an evaluation"
    fails_when = "A model with dropout or batch statistics is evaluated in training mode"
    sound = (
        "Dropout that is turned on for repeated passes, measuring batch statistics on the training set, fine-tuning "
        "inside a validation. Prediction, a rollout, dropout alone, `train()` after the last update, and dropout that "
        "ignores the mode are notes"
    )
    harm = "Dropout makes the results noisy, and batch statistics learn from the evaluation data."
    fix = "Call `eval()` before evaluating."

    def set_up(self) -> None:
        self._in_passes: dict[Pass, _Suspect] = {}
        self._outside_passes: dict[str, _Suspect] = {}
        """By stage, or under `_NO_LOADER`."""
        self._excused: dict[int | None, tuple[_Suspect, int]] = {}
        """By source, with their number: those that count as meant only if no training follows."""
        self._evaluations_without_loader = 0
        self._updates = 0
        self._trained_sources: dict[int, None] = {}
        self._measuring: _Suspect | None = None
        """A pass that may have measured batch statistics, for an evaluation in eval mode."""
        self._before_training: list[_Suspect] = []
        """Those that set up statistics or a memory bank, if their samples turn out to be the training set."""
        self._between_updates: list[_Suspect] = []
        """The first without a loader. They wait until it shows whether most steps have such a call."""

    @on(Forward)
    def _forward(self, event: Forward) -> None:
        if event.stage == "train":
            return
        self.observed |= event.stage is not None or not event.has_grad
        if not event.mode.has_layer_in_training:
            if event.mode.matters:
                self._measuring = None
            return
        part = event.mode.in_training or f"a layer of {event.name}"
        may_be_meant = event.was_asked_to_train and event.stage is None
        suspect = first = _Suspect(f"{part} was evaluated in training mode", event.when, may_be_meant, event.grad_calls)
        if event.loader is not None:
            suspect = self._in_passes.setdefault(event.loader, suspect)
            suspect.source = event.loader.source
            suspect.gathers_statistics |= event.mode.gathers_statistics and event.stage is None
            forget_oldest(self._in_passes)
        elif event.stage is not None:
            suspect = self._outside_passes.setdefault(event.stage, suspect)
        elif event.has_grad or not event.is_sole_model or not self._updates:
            return  # With other models in play, it makes a target for training.
        else:
            self._evaluations_without_loader += _NO_LOADER not in self._outside_passes
            suspect = self._outside_passes.setdefault(_NO_LOADER, suspect)
            suspect.is_meant |= self._evaluations_without_loader > self._updates / 2  # So does one at every step.
        is_partly_in_training = not event.mode.in_training
        suspect.is_sampling |= (is_partly_in_training or may_be_meant) and event.is_repeat
        may_train_unseen = event.stage is None and event.has_grad and not self._updates
        suspect.may_adapt |= event.stage is not None and event.has_grad and event.was_asked_to_train
        suspect.is_meant |= suspect.may_adapt or event.is_rollout
        suspect.is_meant |= event.has_grad and event.grad_calls > suspect.grad_calls  # Meta-learning adapts to a task.
        suspect.is_meant |= event.stage == "predict" or is_partly_in_training or event.is_repeat or may_train_unseen
        if not event.has_grad or suspect is not first:  # Every training epoch begins with one such call.
            self.doubt()

    @on(DropoutInEval)
    def _dropout(self, event: DropoutInEval) -> None:
        seen = f"{event.name} drops values at random in eval mode"
        fix = "Make dropout a layer of the model, or tell the function `training=self.training`."
        self.report(seen, event.when, is_note=True, times=0, fix=fix)

    @on(Update)
    def _update(self, event: Update) -> None:
        self._updates += event.times
        if event.loader is not None and (suspect := self._in_passes.get(event.loader)):
            suspect.has_adapted = suspect.may_adapt
        self._judge_those_outside_passes()
        if self._updates >= _TELLING:
            self._judge_those_between_updates()
        self._judge_those_before_training(None if event.loader is None else event.loader.source)
        self._judge_measuring()
        if self._excused:
            for suspect, passes in self._unexplained():
                self.report(suspect.seen, suspect.when, is_note=suspect.is_meant, times=passes)
            self._excused = {}

    def _unexplained(self) -> list[tuple[_Suspect, int]]:
        return [(suspect, passes) for suspect, passes in list(self._excused.values()) if passes < _SAMPLES]

    def findings(self) -> Iterator[Finding]:
        told = list(super().findings())
        yield from told
        if not told:
            yield from (Finding(suspect.seen, suspect.when, is_note=True) for suspect, _ in self._unexplained()[:1])

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        suspect = self._in_passes.pop(event.loader, None)
        if event.is_trained:
            self._trained_sources[event.loader.source] = None
            forget_oldest(self._trained_sources)
        elif suspect and (event.loader.stage or event.is_complete or event.pulled > _A_LOOK):
            if suspect.gathers_statistics and not self._updates and len(self._before_training) < _SAMPLES:
                self._before_training.append(suspect)
                self.doubt()
            elif suspect.gathers_statistics and (suspect.source in self._trained_sources or suspect.may_be_meant):
                if self._measuring is not None and self._measuring.source not in self._trained_sources:
                    self._judge_measuring()
                self._measuring = suspect
                self.doubt()
            else:
                self._judge(suspect)

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        self._judge_those_outside_passes()
        self._judge_those_between_updates()
        self._judge_those_before_training(None)
        self._judge_measuring()

    def _judge_those_before_training(self, trained_source: int | None) -> None:
        while self._before_training:
            if (suspect := self._before_training.pop(0)).source != trained_source:
                self._judge(suspect)

    def _judge_those_between_updates(self) -> None:
        """A call in many of the steps makes a target or an input for training, as in self-conditioning."""
        is_part_of_training = self._evaluations_without_loader > max(_OFTEN, self._updates / 4)
        while self._between_updates:
            suspect = self._between_updates.pop(0)
            suspect.is_meant |= is_part_of_training
            self._judge(suspect)

    def _judge_measuring(self) -> None:
        """No evaluation has used the statistics. After a call of `train()`, they may still be meant for a file."""
        suspect = self._measuring
        self._measuring = None
        if suspect is not None:
            suspect.is_meant |= suspect.may_be_meant and suspect.source in self._trained_sources
            self._judge(suspect)

    def _judge_those_outside_passes(self) -> None:
        while self._outside_passes:
            stage, suspect = self._outside_passes.popitem()
            if stage == _NO_LOADER and not suspect.may_be_meant:
                self._between_updates.append(suspect)
            else:
                self._judge(suspect)

    def _judge(self, suspect: _Suspect) -> None:
        self.observed = True
        if suspect.is_sampling or suspect.has_adapted:
            return
        if not suspect.may_be_meant:
            self.report(suspect.seen, suspect.when, is_note=suspect.is_meant)
            return
        self.doubt()
        first, passes = self._excused.get(suspect.source, (suspect, 0))
        self._excused[suspect.source] = first, passes + 1
        forget_oldest(self._excused)
