from collections.abc import Iterator

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._trials import Trials
from conformance.watching.events import Aspect, When
from conformance.watching.measures.course import Epoch
from conformance.watching.measures.numbers import Guarded, LossNotFinite, Origin, OriginKind
from conformance.watching.measures.parameters import Account, Census, Rate
from conformance.watching.measures.state import LoadedNan, OptimizerLoad
from conformance.watching.words import counted, listed

_FEWEST_SKIPPED = 6
_WINDOWS = (2, 4, 5, 8, 10, 16, 32)
"""The usual numbers of batches whose losses are added up for one backward pass."""
_LATELY = 2
"""A bad loss counts as the cause of bad weights if no more looks than these have found them sound since."""


class Finite(Check):
    id = "outcome/finite"
    holds = "The weights stay finite."
    needs = "an update"
    fails_when = (
        "Weights or batch statistics become NaN or infinite. It names the first step, and the sample or the operation"
    )
    sound = (
        "A scaler's overflows, a mask among the parameters. A bad loss that does not reach the weights is a note, as "
        "are a guard that skips many batches, and a trial that diverges in a search for the rate"
    )
    harm = "Nothing is learned from then on, and every later checkpoint is worthless."
    fix = (
        "Clean that sample, or guard that operation with a small constant or a clamp. After a blow-up, lower the rate."
    )
    relies_on = frozenset({Aspect.VALUES})

    def set_up(self) -> None:
        self._broken: dict[int, list[Account]] = {}
        """By the updater's number."""
        self._total = 0
        self._trials = Trials()
        self._first_loss: LossNotFinite | None = None
        self._bad_losses = 0
        self._origins: dict[tuple[int, int], Origin] = {}
        """By the epoch and the step. On a device, only a bad input is traced to the very step."""
        self._cause: LossNotFinite | None = None
        """The first bad loss since the weights were last known to be sound."""
        self._restored_after: When | None = None
        self._sound_looks = 0
        self._guard: Guarded | None = None
        self._has_told_of_guard = False
        self._is_resuming = False
        """Whether the coming epoch may skip the batches that an earlier run has had."""

    @on(Guarded)
    def _guarded(self, event: Guarded) -> None:
        self._guard = self._guard or event

    @on(OptimizerLoad)
    def _resumed(self, event: OptimizerLoad) -> None:
        self._is_resuming = True

    @on(Epoch)
    def _epoch(self, event: Epoch) -> None:
        """Note an epoch in which a guard seems to have skipped many batches.

        A loop that adds up several batches' losses also has few backward passes, but a whole share of them.
        """
        skipped = 0 if self._is_resuming else event.batches - event.backward_passes
        self._is_resuming = False
        if self._guard is None or self._has_told_of_guard or skipped < max(_FEWEST_SKIPPED, event.batches / 4):
            return
        if not any(event.backward_passes in (event.batches // size, -(-event.batches // size)) for size in _WINDOWS):
            self._has_told_of_guard = True
            seen = f"{skipped:,} of an epoch's {event.batches:,} batches got no backward pass"
            seen += ", in code that tests for values which are not finite"
            self.report(seen, event.when.at(self._guard.when.place), is_note=True)

    @on(LossNotFinite)
    def _bad_loss(self, event: LossNotFinite) -> None:
        self._first_loss = self._first_loss or event
        self._bad_losses += 1
        if self._cause is None or self._sound_looks >= _LATELY:
            self._cause = event
        self._sound_looks = 0

    @on(Origin)
    def _found_origin(self, event: Origin) -> None:
        if len(self._origins) < KEPT:
            self._origins.setdefault(event.when[:2], event)

    @on(LoadedNan)
    def _loaded(self, event: LoadedNan) -> None:
        self.report(f"{event.name} loaded weights that are NaN", event.when, fix="Go back to an earlier checkpoint.")

    @on(Rate)
    def _rate(self, event: Rate) -> None:
        self._trials.note_rate(event)

    @on(Census)
    def _census(self, event: Census) -> None:
        self._trials.note_census(event)
        self.observed |= event.updates > 0
        # One that was never finite is a mask, unless it spoils the loss.
        broken = [account for account in (*event.accounts, *event.statistics) if account.broken_at is not None]
        if not any(account.was_finite for account in broken):
            broken = []
        earlier = self._broken.pop(event.updater.number, None)
        for number, accounts in list(self._broken.items()):  # Restored weights may get a new optimizer.
            if not broken and all(account.broken_at is None for account in accounts):
                earlier = self._broken.pop(number)
        if broken:
            self._broken[event.updater.number] = broken
            self._total = len(event.accounts)
            if not earlier:
                self.alarm_now()
            forget_oldest(self._broken, KEPT)
        elif earlier:
            self._restored_after = self._restored_after or self._cause_or_look(earlier, event.when)
        elif not self._broken:
            self._sound_looks += 1

    def _cause_or_look(self, broken: list[Account], otherwise: When) -> When:
        found_at = broken[0].broken_at or otherwise
        if self._cause is not None and self._cause.when[:2] <= found_at[:2]:
            return self._cause.when
        return found_at

    def findings(self) -> Iterator[Finding]:
        broken = [account for accounts in list(self._broken.values()) for account in accounts]
        origin = next(iter(self._origins.values()), None)
        yield from super().findings()
        if broken:
            is_a_mask = self._first_loss is None and not any(account.is_nan for account in broken)
            has_bad_data = origin is not None and origin.cause is OriginKind.DATA
            is_a_search = not has_bad_data and all(map(self._trials.has_sound_twin, list(self._broken)))
            finding = self._about_weights(broken)
            if is_a_search:
                finding = finding._replace(seen=f"{finding.seen}; a trial at a lower rate stayed finite")
            yield finding._replace(is_note=is_a_mask or is_a_search)
        elif origin is not None and origin.cause is OriginKind.WEIGHTS and self._restored_after is None:
            yield Finding(f"the loss is not finite, because of the weights of {origin.what}", origin.when)
        elif self._restored_after is not None:
            yield Finding("the weights were not finite for a time, and were restored", self._restored_after, True)
        elif (first := self._first_loss) is not None:
            seen = f"the loss was {first.value} here, and not finite in {counted(self._bad_losses, 'backward pass')}"
            yield Finding(seen + _explanation(origin), first.when, is_note=True)

    def _about_weights(self, broken: list[Account]) -> Finding:
        when = self._cause_or_look(broken, When())
        if len(broken) >= self._total:
            seen = f"all {counted(self._total, 'parameter')} became NaN or infinite"
        else:
            seen = f"{listed(account.name for account in broken)} became NaN or infinite"
        origin = None if self._cause is None else self._origins.get(self._cause.when[:2])
        if origin is not None and origin.cause is OriginKind.WEIGHTS:
            if from_the_start := [account.name for account in broken if account.is_nan and not account.was_finite]:
                fix = "Look at how it is initialized or loaded."
                return Finding(f"{seen}; {listed(from_the_start)} had NaN before the first update", when, fix=fix)
            first = When(*min(when[:2], (origin.when.epoch, max(0, origin.when.step - 1))), when.place)
            return Finding(f"{seen} in an update whose loss was finite, from the gradient of {origin.what}", first)
        if self._cause is not None and when == self._cause.when:
            seen += f" after a loss of {self._cause.value}"
        return Finding(seen + _explanation(origin), when)


def _explanation(origin: Origin | None) -> str:
    if origin is None:
        return ""
    if origin.cause is OriginKind.DATA:
        return f"; it came in with {origin.what}"
    return f"; it came from {origin.what}"
