"""Before each update, its part must have had a forward pass in training mode. Others, such as an attack's, are free."""

from collections.abc import Iterator

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import Aspect, Forward, Mode, Update
from conformance.watching.measures.intents import Intent
from conformance.watching.measures.settings import ModeUndone, NoisyTeacher


class TrainingMode(Check):
    id = "effects/training_mode"
    holds = "A model is trained in training mode."
    needs = "a module's forward pass before an optimizer step"
    fails_when = "A model or a part with dropout or batch statistics is updated in eval mode"
    sound = (
        "A frozen part, one that gets no gradients, a head on a frozen backbone, a prompt around one, single layers, "
        "frozen normalization. A frozen part whose `eval()` is undone by the model's `train()` is a note, as are a "
        "fixed teacher in training mode, and a policy whose dropout is always off"
    )
    harm = "Dropout is off and batch statistics stand still, so another model is trained than was meant."
    fix = "Call `train()` after each evaluation, and on a pretrained part that is to learn."
    relies_on = frozenset({Aspect.MODES})

    def set_up(self) -> None:
        self._turn = 0
        """Counts the events, to tell which came first."""
        self._suspects: dict[int, dict[int, Forward]] = {}
        """For each updater and model: the first forward pass in eval mode since its update."""
        self._passes: dict[int, dict[frozenset[int], int]] = {}
        """For each model and the updaters whose parts were in eval mode: the turn of the latest such pass."""
        self._in_training: dict[int, tuple[int, frozenset[int]]] = {}
        """For each model: the turn of its latest pass with modules in training mode, and those modules."""
        self._updated: dict[int, int] = {}
        """For each updater, the turn of its latest update."""
        self._policies: dict[int, None] = {}
        """The models that have made rollouts in eval mode."""
        self._teacher: NoisyTeacher | None = None
        self._places_in_training: dict[str, None] = {}
        """The lines that have called a model in training mode. Such a loop is not meant for eval mode."""

    @on(Forward)
    def _forward(self, event: Forward) -> None:
        mode = event.mode
        if event.is_rollout and not mode.has_layer_in_training:
            self._policies[mode.model] = None
            forget_oldest(self._policies)
        if not event.has_grad:
            return
        self._turn += 1
        passes = self._passes.setdefault(mode.model, {})
        passes[frozenset(mode.in_eval)] = self._turn
        if mode.modules_in_training:
            self._in_training[mode.model] = self._turn, mode.modules_in_training
            self._places_in_training[event.when.place] = None
            forget_oldest(self._in_training)
            forget_oldest(self._places_in_training)
        for updater in mode.in_eval:
            suspects = self._suspects.setdefault(updater, {})
            suspects.setdefault(mode.model, event)
            forget_oldest(suspects)
        if mode.in_eval and event.stage in (None, "train"):
            self.doubt()
        forget_oldest(passes)
        forget_oldest(self._passes)
        forget_oldest(self._suspects, KEPT)

    @on(ModeUndone)
    def _undone(self, event: ModeUndone) -> None:
        if not any(finding.is_note and finding.when.place == event.when.place for finding in self.findings()):
            seen = f"{event.name} was frozen and put in eval mode here, and `train()` has turned its"
            fix = "Call its `eval()` after each `train()` of the model, or override `train`."
            self.report(f"{seen} dropout or batch statistics on again", event.when, is_note=True, fix=fix)

    @on(NoisyTeacher)
    def _noisy_teacher(self, event: NoisyTeacher) -> None:
        self._teacher = event

    def findings(self) -> Iterator[Finding]:
        told = list(super().findings())
        yield from told
        teacher = self._teacher
        if teacher is not None and teacher.is_fixed and not any(finding.is_note for finding in told):
            seen = f"{teacher.name} teaches with fixed weights, and its dropout or batch statistics are on"
            yield Finding(seen, teacher.when, is_note=True, fix="Call its `eval()`, also after a `train()` around it.")

    @on(Update)
    def _update(self, event: Update) -> None:
        updater = event.updater.number
        self._turn += 1
        previous_update = self._updated.get(updater, 0)
        self._updated[updater] = self._turn
        forget_oldest(self._updated, KEPT)
        suspects = self._suspects.pop(updater, {})
        if not event.parameters:
            return
        self.observed |= bool(self._passes)
        for model, forward in suspects.items():
            passes = self._passes.get(model, {}).items()
            has_trained = any(turn > previous_update and updater not in in_eval for in_eval, turn in passes)
            part = forward.mode.in_eval[updater]
            if has_trained or part in event.unfed_parts:
                continue
            if not self._has_trained_elsewhere(forward.mode, updater, since=previous_update):
                self._report_part(part, forward, event)

    def _has_trained_elsewhere(self, mode: Mode, updater: int, *, since: int) -> bool:
        """Return whether the part also ran in training mode, in a call of a module around it or inside it.

        A method such as `model.predict(x)` shows only the calls of the model's parts, and `model(x)` only the whole.
        """
        modules = mode.modules_in_eval.get(updater, frozenset())
        others = (latest for model, latest in self._in_training.items() if model != mode.model)
        return any(turn > since and not modules.isdisjoint(in_training) for turn, in_training in others)

    def _report_part(self, part: str, forward: Forward, update: Update) -> None:
        mode = forward.mode
        seen = f"{part} was trained in eval mode"
        if mode.eval_called_at:
            seen += f", since {mode.eval_called_at}"
        if not mode.matters:
            seen += "; none of its layers depends on the mode"
        # A policy gradient needs the very policy that has acted, so dropout is often off throughout.
        is_a_policy = mode.model in self._policies and forward.loader is None and forward.stage is None
        is_on_policy = is_a_policy and mode.model not in self._in_training and not mode.has_statistics
        finding = Finding(seen, update.when.at(forward.when.place), is_note=is_on_policy or not mode.matters)
        has_trained_here = forward.when.place in self._places_in_training
        self.keep(finding.excused_by("" if has_trained_here else self.name_for(Intent.ADAPTING)))
