"""Python lets a program set any attribute or key, and drop any result."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import Pass, PassEnd
from conformance.watching.measures.parameters import StaleCast
from conformance.watching.measures.settings import (
    FreezeMissed,
    GeneratorSpent,
    IteratorSpent,
    ResultDropped,
    TrainNeverCalled,
    UnreadSetting,
)
from conformance.watching.words import listed

_FEWEST_VALUES = 3
"""So many are a schedule."""


@dataclass
class _Setting:
    first: UnreadSetting
    values: set[float] = field(default_factory=set)
    """The first few that it has had."""
    is_followed: bool = False
    """Whether the optimizer's own setting has ever changed."""
    always_differs: bool = True


class ChangesTake(Check):
    id = "effects/changes_take"
    holds = "What the program sets or computes, it sets where torch reads it."
    needs = "an update by one of torch's own optimizers"
    fails_when = (
        "A rate or a weight decay is scheduled in a place that the optimizer does not read; one `autocast` block is "
        "around many updates, which its cached weights miss"
    )
    sound = (
        "Keys of your own in a group, a copy for logging, a decay that you apply by hand. A single such setting is a "
        "note, as are `requires_grad` on a module, a `train` of your own that is never called, a `clamp` or "
        "`masked_fill` whose result is dropped, and a second loop over `parameters()` or over an iterator of batches"
    )
    harm = "The run goes on as if that line were not there."
    fix = 'Set `group["lr"]` or `group["weight_decay"]` for each group in `optimizer.param_groups`.'

    def set_up(self) -> None:
        self._settings: dict[tuple[int, int, str], _Setting] = {}
        self._iterators: dict[Pass, IteratorSpent] = {}

    @on(UnreadSetting)
    def _setting(self, event: UnreadSetting) -> None:
        self.observed = True
        setting = self._settings.setdefault((event.updater.number, event.table, event.where), _Setting(event))
        forget_oldest(self._settings)
        if len(setting.values) < _FEWEST_VALUES:
            setting.values.add(event.value)
        setting.is_followed |= event.in_use != setting.first.in_use
        setting.always_differs &= event.value not in event.in_use

    @on(StaleCast)
    def _stale_cast(self, event: StaleCast) -> None:
        seen = f"{event.name} ran with the weights that autocast had cached before the last updates"
        self.report(seen, event.when, fix="Enter `autocast` anew in each step, around the forward pass and the loss.")

    @on(FreezeMissed)
    def _freeze_missed(self, event: FreezeMissed) -> None:
        seen = f"`{event.flag} = False` on {listed(event.names)} is only an attribute, and freezes nothing"
        self.report(seen, event.when, is_note=True, times=0, fix="Call `requires_grad_(False)` on it.")

    @on(TrainNeverCalled)
    def _never_called(self, event: TrainNeverCalled) -> None:
        seen = f"nothing calls `{event.name}.train`, so what it would freeze is trained"
        self.report(seen, event.when, is_note=True, times=0, fix="Call `train()` yourself, before training begins.")

    @on(ResultDropped)
    def _dropped(self, event: ResultDropped) -> None:
        seen = f"`{event.function}` returns a new tensor, and that is dropped"
        self.report(seen, event.when, is_note=True, times=0, fix="Assign the result, or use the form that ends in `_`.")

    @on(GeneratorSpent)
    def _spent(self, event: GeneratorSpent) -> None:
        seen = f"`{event.name}` is a generator of parameters that has been used up, so this loop does nothing"
        self.report(seen, event.when, is_note=True, times=0, fix="Make a `list` of it first.")

    @on(IteratorSpent)
    def _spent_iterator(self, event: IteratorSpent) -> None:
        self._iterators[event.loader] = event
        forget_oldest(self._iterators)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        iterator = self._iterators.pop(event.loader, None)
        if iterator is not None and event.is_exhausted:  # Beside another in `zip`, it may last for all epochs.
            seen = f"`{iterator.name}` is an iterator that one epoch uses up, so later ones get no batch"
            self.report(seen, iterator.when, is_note=True, times=0, fix="Make it anew in each epoch.")

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        settings = list(self._settings.values())
        # One group that follows a key shows that the program applies it. Another may be held still on purpose.
        told = {(setting.first.updater.made_at, setting.first.where) for setting in settings if setting.is_followed}
        for setting in settings:
            first = setting.first
            # Groups may well have other values than the defaults that they started from.
            is_odd = len(setting.values) > 1 or (setting.always_differs and not first.where.startswith("`defaults"))
            if is_odd and (first.updater.made_at, first.where) not in told:
                told.add((first.updater.made_at, first.where))
                seen = f"{first.updater.name} does not read {first.where}, so its `{first.meant}`"
                seen += f" stayed at {first.in_use[0]:g}"
                # A decay in a group may be applied by code that was not read. A rate cannot be.
                may_be_own = first.meant != "lr" and first.where.startswith("the key")
                yield Finding(seen, first.when, is_note=may_be_own or len(setting.values) < _FEWEST_VALUES)
