from collections.abc import Iterator
from dataclasses import dataclass

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._improvement import Improvement
from conformance.watching.events import RunEnd
from conformance.watching.measures.figures import Stretch
from conformance.watching.measures.intents import Intent
from conformance.watching.measures.state import FirstStep, ModelSaved, PartsUnsaved, Weighed, WeightsLoad
from conformance.watching.words import listed


@dataclass
class _Untrained:
    """The files of a model, while none has had trained weights."""

    first: ModelSaved
    latest: ModelSaved


class WeightsSaved(Check):
    id = "state/weights_saved"
    holds = "What is saved holds what was trained."
    needs = "a model that is saved after a few updates"
    fails_when = "Checkpoints have the weights that training began with, and no file has the trained ones"
    sound = (
        "The best copy so far, an average, a reference beside the trained model, adapters alone, one model of several. "
        "A single file of untrained weights is a note, as are trained parts that a checkpoint leaves out, and saving "
        "only the weights of the first evaluation when later ones were better"
    )
    harm = "What was learned is lost when the program ends."
    fix = "Save the `state_dict()` of the very model that the optimizer updates, and take it when you save."

    def set_up(self) -> None:
        self._untrained: dict[int, _Untrained] = {}
        """By the model's number."""
        self._saved_trained: dict[int, None] = {}
        """The numbers of the models of which a file has had trained weights."""
        self._early: ModelSaved | None = None
        """A file with the weights of a model's first evaluation."""
        self._has_saved_later = False
        self._improvement = Improvement()
        self._unsaved: PartsUnsaved | None = None
        self._optimizers = 0
        self._has_loaded = False
        self._has_succeeded = False

    @on(ModelSaved)
    def _model_saved(self, event: ModelSaved) -> None:
        self.observed = True
        if event.weights in (Weighed.EARLY, Weighed.OTHER):
            self._untrained.pop(event.model, None)
            self._saved_trained[event.model] = None
            forget_oldest(self._saved_trained)
            if event.weights is Weighed.EARLY:
                self._early = self._early or event
            else:
                self._has_saved_later = True
        elif event.model not in self._saved_trained:
            self._untrained.setdefault(event.model, _Untrained(event, event)).latest = event
            forget_oldest(self._untrained)

    @on(Stretch)
    def _stretch(self, event: Stretch) -> None:
        self._improvement.note_stretch(event)

    @on(PartsUnsaved)
    def _parts_unsaved(self, event: PartsUnsaved) -> None:
        if self._unsaved is None or self._unsaved.parts != event.parts:
            self._unsaved = event

    @on(FirstStep)
    def _first_step(self, event: FirstStep) -> None:
        self._optimizers += 1

    @on(WeightsLoad)
    def _load(self, event: WeightsLoad) -> None:
        self._has_loaded |= self._optimizers > 0

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        self._has_succeeded = event.succeeded

    def findings(self) -> Iterator[Finding]:
        for untrained in list(self._untrained.values()):
            yield from self._judge(untrained.first, untrained.latest)
        yield from self._judge_early()
        unsaved = self._unsaved
        if unsaved is not None and unsaved.parts:
            seen = f"{listed(unsaved.parts)} was trained along with what is saved here, and is in no file"
            fix = "Save every part that learns. Keep layers in an `nn.ModuleList`, and not in a list."
            yield Finding(seen, unsaved.when, is_note=True, fix=fix)

    def _judge_early(self) -> Iterator[Finding]:
        """With several optimizers, the evaluations may be of several models."""
        saved = self._early
        if saved is None or self._has_saved_later or self._optimizers != 1 or not self._has_succeeded:
            return
        if improved := self._improvement.words():
            seen = f"{saved.name} was saved only as it was at its first evaluation, although {improved} after that"
            fix = "See which way the comparison with the best figure goes, and save at the end too."
            yield Finding(seen, saved.when, is_note=True, fix=fix)

    def _judge(self, first: ModelSaved, latest: ModelSaved) -> Iterator[Finding]:
        if latest.weights is Weighed.FIRST:
            is_checkpoint = latest.has_optimizer or latest.when.step != first.when.step
            # The best may be the model that the run began with, and a run that is cut short may have had more to save.
            is_proven = is_checkpoint and self._has_succeeded and not latest.is_named_best
            seen = f"{first.name} was saved with the weights that training began with, and never with trained ones"
            finding = Finding(seen, first.when, is_note=not is_proven)
            # A file with the optimizer's state is there to resume from, whatever else the program writes.
            yield finding if latest.has_optimizer else finding.excused_by(self.name_for(Intent.EXPORTING))
        elif self._optimizers == 1 and not self._has_loaded:
            seen = f"the saved weights of {first.name} are those of a new model, and not those that were trained"
            yield Finding(seen, first.when, is_note=True)
