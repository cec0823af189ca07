"""What the run was told, against what it did."""

from collections.abc import Iterator
from math import ceil

from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._divisions import Division, division_of
from conformance.watching.events import Aspect, RunEnd, Unfollowed
from conformance.watching.measures.course import Tally
from conformance.watching.measures.given import (
    SWITCHES,
    Fault,
    InEffect,
    Meaning,
    OptionLost,
    SettingUnseen,
    meaning_of,
)
from conformance.watching.measures.graph import LossGraph
from conformance.watching.words import counted, listed

_LOSSES = 2
_TRAINERS = frozenset({"Trainer", "TrainingArguments"})
_LOADERS = frozenset({"DataLoader", "BatchSampler"})
_SEEN_IN = {
    Meaning.BATCH: _LOADERS,
    Meaning.WORKERS: _LOADERS,
    Meaning.SHUFFLE: _LOADERS,
    Meaning.DROPOUT: frozenset({"Dropout", "Dropout1d", "Dropout2d", "Dropout3d"}),
    Meaning.SMOOTHING: frozenset({"CrossEntropyLoss"}),
    Meaning.CLIPPING: _TRAINERS | {"clip_grad_norm_", "clip_grad_value_"},
    Meaning.ACCUMULATION: frozenset({"Trainer"}),
}
"""Had a setting reached one of these, the run would have shown it."""
_OF_OPTIMIZERS = (Meaning.RATE, Meaning.DECAY, Meaning.MOMENTUM, Meaning.BETA)
_DID = {
    Meaning.RATE: "the optimizers' rate starts from {}",
    Meaning.DECAY: "the optimizers' weight decay is {}",
    Meaning.MOMENTUM: "the optimizers' momentum is {}",
    Meaning.BETA: "the optimizers' betas are {}",
    Meaning.BATCH: "training takes batches of {}",
    Meaning.WORKERS: "the training loader has {} workers",
    Meaning.SHUFFLE: "the training loader keeps the order",
    Meaning.DROPOUT: "the model's dropout is {}",
    Meaning.SMOOTHING: "no loss has that",
    Meaning.CLIPPING: "gradients are clipped to {}",
    Meaning.ACCUMULATION: "the backward passes for each update are {}",
    Meaning.SEED: "torch was not seeded with it",
    Meaning.FREEZING: "no weight is frozen",
}
_FAULTS = {
    Fault.UNREAD: ("`{option}` was given, and no code of the program reads `{name}`", ""),
    Fault.TAKEN_FOR_TRUE: (
        "`{option}` was turned off on the command line and is on, since `type=bool` takes any text for true",
        "Use `action=argparse.BooleanOptionalAction`.",
    ),
    Fault.KEPT_AS_TEXT: (
        "`{option}` was turned off on the command line, but stays a text, which counts as true",
        "Use `action=argparse.BooleanOptionalAction`.",
    ),
    Fault.OVERWRITTEN: ("`{option}` was given, and this line overwrites it", "Make that number the option's default."),
    Fault.UNKNOWN: ("`{option}` is dropped by `parse_known_args`, since the option is `{name}`", "Spell it that way."),
}


class SettingsTake(Check):
    id = "effects/settings_take"
    holds = "The settings that a run is given are in effect."
    needs = "an optimizer's step, and an option on the command line or a setting with a plain name such as `lr`"
    fails_when = "An option is turned off on the command line, and `type=bool` turns it on"
    sound = (
        "Settings that are scaled, applied by hand, or meant for a branch that is not taken. A setting that is nowhere "
        "in effect is a note, as are an option that nothing reads or that is overwritten, an epoch too many or few, "
        "and a loss that is divided twice for accumulation"
    )
    harm = "The run is not the one that its settings describe."
    fix = "Pass the setting on to where it is meant to act, or remove it."

    def set_up(self) -> None:
        self._did = InEffect()
        self._unseen: list[SettingUnseen] = []
        self._lost: list[OptionLost] = []
        self._is_complete = False
        self._has_engine = False
        self._losses: list[Division | None] = []
        self._window = 0

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        if len(self._losses) < _LOSSES and event.operations:
            self._losses.append(division_of(event))

    @on(Tally)
    def _tally(self, event: Tally) -> None:
        self._window = ceil(event.backward_passes / event.updates) if event.updates else 0

    @on(InEffect)
    def _in_effect(self, event: InEffect) -> None:
        self._did = event
        self.observed = event.settings > 0

    @on(SettingUnseen)
    def _setting(self, event: SettingUnseen) -> None:
        self._unseen.append(event)

    @on(OptionLost)
    def _option(self, event: OptionLost) -> None:
        self._lost.append(event)

    @on(Unfollowed)
    def _engine(self, event: Unfollowed) -> None:
        self._has_engine |= Aspect.GRADIENT_USE in event.aspects

    @on(RunEnd)
    def _end(self, event: RunEnd) -> None:
        self._is_complete = event.succeeded

    def findings(self) -> Iterator[Finding]:
        told: set[object] = set()
        for event in list(self._unseen):
            setting = event.setting
            kind = meaning_of(setting.name) or setting.name, setting.value
            if kind not in told and (did := self._contradiction(event)):
                told |= {kind, setting.name}
                value = "on" if setting.value is True else _shown(setting.value)
                unread = "" if event.uses.is_read else ": this run's code does not read it"
                yield Finding(f"{setting.title} is {value}, but {did}{unread}", event.when, is_note=True)
        for lost in list(self._lost):
            if lost.fault is not Fault.UNREAD or lost.name not in told:
                text, fix = _FAULTS[lost.fault]
                seen = text.format(option=lost.option, name=lost.name)
                yield Finding(seen, lost.when, is_note=lost.fault is not Fault.TAKEN_FOR_TRUE, fix=fix)
        twice = [loss for loss in list(self._losses) if loss and self._window > 1 and loss.is_twice_by(self._window)]
        if len(twice) == _LOSSES:
            seen = f"the loss is averaged twice over the {self._window} batches of an update"
            fix = "Leave the division to Lightning, Accelerate or Transformers, or do it once yourself."
            yield Finding(f"{seen}, so its gradients are that many times too small", twice[0].when, True, fix)

    def _contradiction(self, event: SettingUnseen) -> str:
        """Return what the run did in place of the setting, unless there may be a good reason."""
        uses = event.uses
        meaning = meaning_of(event.setting.name)
        if meaning is Meaning.EPOCHS:
            return self._epochs(event)
        is_switch = meaning in SWITCHES or type(event.setting.value) is bool
        if (event.has_rival and not event.is_typed) or (is_switch and uses.is_tested):
            return ""
        if not uses.lead_nowhere and not self._would_have_shown(event, meaning):
            return ""
        if event.left_at_default is not None and event.left_at_default.value != event.setting.value:
            return f"{event.left_at_default.owner} has kept its default of {_shown(event.left_at_default.value)}"
        if meaning is None:
            return ""
        values = sorted(self._did.values[meaning])
        if meaning is Meaning.CLIPPING and values == [0]:
            return "torch's functions clip no gradients"
        return _DID.get(meaning, f"the program has no {meaning}").format(listed(map(_shown, values)))

    def _would_have_shown(self, event: SettingUnseen, meaning: Meaning | None) -> bool:
        """Return whether the source takes a setting only to places in which the run was seen without it."""
        uses = event.uses
        if uses.is_computed_with or uses.is_in_a_branch or uses.loop_excess or self._has_engine:
            return False
        seen = self._did.optimizers if meaning in _OF_OPTIMIZERS else frozenset()
        if meaning in _SEEN_IN:
            seen = _SEEN_IN[meaning]
        return self._is_complete and uses.callees <= seen | {""}  # A run that was stopped may have had more stages.

    def _epochs(self, event: SettingUnseen) -> str:
        uses = event.uses
        (ran,) = self._did.values[Meaning.EPOCHS]
        excess = ran - (event.setting.value or 0)
        is_off_by_one = excess in uses.loop_excess and abs(excess) == 1
        if self._is_complete and not event.has_rival and (is_off_by_one or uses.lead_nowhere):
            return f"the run trained for {counted(int(ran), 'epoch')}"
        return ""


def _shown(value: float | None) -> str:
    return f"{value:g}" if type(value) is float else str(value)
