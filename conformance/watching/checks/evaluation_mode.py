"""An evaluation is a trainer's stage of that name, a pass without a backward pass, or `no_grad` outside any pass."""

from collections.abc import Iterable, Iterator

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._evaluation import Evaluation
from conformance.watching.checks._lone_calls import LoneCalls
from conformance.watching.checks._named_calls import NamedCalls
from conformance.watching.checks._preparing import PreparingPasses
from conformance.watching.events import Forward, Pass, PassEnd, ResultTrained, RunEnd, Update
from conformance.watching.measures.layers import DropoutInEval
from conformance.watching.measures.samples import SamplesGiven

_A_LOOK = 3
"""So many batches are a look at the data, and no evaluation."""
_SAMPLES = 3
"""So many passes over one dataset, with no update between them, draw samples of the predictions."""


class EvaluationMode(Check):
    id = "effects/evaluation_mode"
    holds = "A model is evaluated in eval mode."
    needs = "an evaluation"
    fails_when = "A model with dropout or batch statistics is evaluated in training mode"
    sound = (
        "Dropout that is turned on for repeated passes, measuring batch statistics on the training set, fine-tuning "
        "inside a validation, a check of the result's shape. Prediction, a rollout, dropout alone, `train()` after the "
        "last update, a call with gradients that has a name such as `x_test` or `test_mask` and is not trained on, and "
        "dropout that ignores the mode are notes"
    )
    harm = "Dropout makes the results noisy, and batch statistics learn from the evaluation data."
    fix = "Call `eval()` before evaluating."

    def set_up(self) -> None:
        self._updates = 0
        self._in_passes: dict[Pass, Evaluation] = {}
        self._in_stages: dict[str, Evaluation] = {}
        """Those of a trainer's stage that has no loader."""
        self._lone_calls = LoneCalls()
        self._named_calls = NamedCalls()
        self._preparing = PreparingPasses()
        self._asked_for: dict[int | None, tuple[Evaluation, int]] = {}
        """By source, with their number: those that count as meant only if no training follows."""

    @on(Forward)
    def _forward(self, event: Forward) -> None:
        if event.stage == "train":
            return
        self.observed |= event.stage is not None or not event.has_grad or event.is_named_evaluation
        if not event.mode.has_layer_in_training:
            if event.mode.matters:
                source = None if event.loader is None else event.loader.source
                self._judge(self._preparing.note_call_in_eval_mode(source))
            return
        if event.is_named_evaluation:
            self._named_calls.add(event, self._updates)
        is_first_of_pass = event.loader is not None and event.loader not in self._in_passes
        if suspect := self._evaluation_of(event):
            suspect.add(event, has_trained=self._updates > 0)
            if not (event.has_grad and is_first_of_pass):  # Every training epoch begins with one such call.
                self.doubt()

    def _evaluation_of(self, event: Forward) -> Evaluation | None:
        if event.loader is not None:
            suspect = self._in_passes.setdefault(event.loader, Evaluation.begun_by(event))
            forget_oldest(self._in_passes)
            return suspect
        if event.stage is not None:
            return self._in_stages.setdefault(event.stage, Evaluation.begun_by(event))
        if event.has_grad or not event.is_sole_model or not self._updates:
            return None  # With other models in play, it makes a target for training.
        return self._lone_calls.evaluation_of(event, self._updates)

    @on(ResultTrained)
    def _trained(self, event: ResultTrained) -> None:
        self._named_calls.note_training(event.place)

    @on(DropoutInEval)
    def _dropout(self, event: DropoutInEval) -> None:
        seen = f"{event.name} drops values at random in eval mode"
        fix = "Make dropout a layer of the model, or tell the function `training=self.training`."
        self.report(seen, event.when, is_note=True, times=0, fix=fix)

    @on(SamplesGiven)
    def _samples(self, event: SamplesGiven) -> None:
        if event.is_named_held_out:
            self._preparing.note_held_out(event.loader.source)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        suspect = self._in_passes.pop(event.loader, None)
        if event.is_trained:
            self._preparing.note_training(event.loader.source)
        elif suspect and (event.loader.stage or event.is_complete or event.pulled > _A_LOOK):
            self.doubt()
            self._judge(self._preparing.offer(suspect, event, has_trained=self._updates > 0))

    @on(Update)
    def _update(self, event: Update) -> None:
        self._updates += event.times
        if event.loader is not None and (suspect := self._in_passes.get(event.loader)):
            suspect.has_adapted = suspect.may_adapt
        self._judge_those_waiting(None if event.loader is None else event.loader.source, is_final=False)
        for suspect, passes in self._unexplained():
            self.report(suspect.seen, suspect.when, is_note=suspect.may_be_meant, times=passes)
        self._asked_for = {}

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        self._judge_those_waiting(None, is_final=True)

    def _judge_those_waiting(self, trained_source: int | None, *, is_final: bool) -> None:
        self._judge(self._in_stages.values())
        self._in_stages = {}
        self._judge(self._lone_calls.release(self._updates, is_final=is_final))
        self._judge(self._preparing.release(trained_source))

    def _judge(self, suspects: Iterable[Evaluation]) -> None:
        for suspect in suspects:
            self.observed = True
            if suspect.is_sound:
                continue
            if not suspect.was_asked_for:
                self.report(suspect.seen, suspect.when, is_note=suspect.may_be_meant)
                continue
            self.doubt()
            first, passes = self._asked_for.get(suspect.source, (suspect, 0))
            self._asked_for[suspect.source] = first, passes + 1
            forget_oldest(self._asked_for)

    def _unexplained(self) -> list[tuple[Evaluation, int]]:
        return [(suspect, passes) for suspect, passes in list(self._asked_for.values()) if passes < _SAMPLES]

    def findings(self) -> Iterator[Finding]:
        """Yield what was reported, or else a note for an evaluation that is undecided, as when a run is killed."""
        told = list(super().findings())
        undecided = [suspect for suspect, _ in self._unexplained()]
        undecided += [*self._lone_calls.waiting, *self._preparing.waiting, *self._named_calls.waiting]
        yield from told or [suspect.as_a_note() for suspect in undecided if not suspect.is_sound][:1]
