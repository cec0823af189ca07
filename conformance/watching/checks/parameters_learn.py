"""A parameter that is frozen or unused is the user's affair. One that is trained in vain is not."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import Aspect, RunEnd, When
from conformance.watching.measures.parameters import Account, Census, Fate, ModelOfCopies, Rate, Use
from conformance.watching.words import counted, listed

_LONG_ENOUGH = 16
"""Updates after which a parameter that has not moved is not just waiting."""
_EPOCHS_OF_WARM_UP = 3
"""A schedule that steps by the epoch may well begin with a rate of 0."""
_LONGEST_WITHOUT_COPYING_BACK = 1024
_FEWEST_LOOKS = 2
_NARROW = ("bfloat16", "float16")
_RAISE_THE_RATE = "Look at the rate and at its schedule, and at anything that puts old weights back."
_KEEP_FLOAT32 = "Keep the weights in float32, and run the model under `torch.autocast`."


class ParametersLearn(Check):
    id = "outcome/parameters_learn"
    holds = "Parameters that are meant to learn do change."
    needs = "two updates"
    fails_when = (
        "No weight ever changes, for want of gradients or of a rate, or since the optimizer has copies; or the updates "
        "of 16-bit weights round to nothing"
    )
    sound = "Frozen parts, unused heads, idle experts, a warm-up from 0. A part that is cut off from the loss is a note"
    harm = "Those parameters keep their first values, however long the run goes on."
    fix = (
        "Keep the path from each trained part to the loss free of `detach`, `item`, rounding and `no_grad`. Freeze "
        "with `requires_grad_(False)` what is not to learn."
    )
    relies_on = frozenset({Aspect.VALUES})

    def set_up(self) -> None:
        self._latest: dict[int, Census] = {}
        """By the updater's number, like the next. One whose parameters have all been trained is left out."""
        self._rates: dict[int, tuple[float, float]] = {}
        """The highest before the latest, and the latest."""
        self._has_trained = False
        self._copied: ModelOfCopies | None = None
        self._end: RunEnd | None = None

    @on(Census)
    def _census(self, event: Census) -> None:
        waiting = sum(not account.has_moved or account.had_only_zeros for account in event.accounts)
        self._has_trained |= waiting < len(event.accounts)
        self.observed |= self._has_trained
        self._latest.pop(event.updater.number, None)
        if waiting:
            self._latest[event.updater.number] = event
            forget_oldest(self._latest, KEPT)

    @on(ModelOfCopies)
    def _copies(self, event: ModelOfCopies) -> None:
        if self._copied is None or not self._copied.has_changed:
            self._copied = event

    @on(Rate)
    def _rate(self, event: Rate) -> None:
        self._rates[event.updater.number] = max(self._rates.get(event.updater.number, (0.0,))), abs(event.rate)
        forget_oldest(self._rates, KEPT)

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        self._end = event

    def findings(self) -> Iterator[Finding]:
        yield from self._judge_copies()
        told: set[str] = set()
        for census in list(self._latest.values()):
            for finding in self._judge(census):
                if finding.seen not in told:
                    told.add(finding.seen)
                    yield finding

    def _judge_copies(self) -> Iterator[Finding]:
        copied = self._copied
        fewest = _LONG_ENOUGH if self._end is not None else _LONGEST_WITHOUT_COPYING_BACK
        if copied is not None and not copied.has_changed and copied.updates >= fewest:
            seen = f"{copied.updater.name} has only copies of the weights of {copied.name}, which never changed"
            yield Finding(seen, copied.when, fix="Give the optimizer the model's own parameters, or copy them back.")

    def _judge(self, census: Census) -> Iterator[Finding]:
        is_over = self._end is not None and self._end.succeeded
        if census.updates < (_FEWEST_LOOKS if is_over else _LONG_ENOUGH):
            return
        when = census.when.at(census.updater.made_at or census.when.place)
        highest, latest = self._rates.get(census.updater.number, (1.0, 1.0))
        meant = [account for account in census.accounts if account.is_meant_to_learn]
        is_idle = bool(meant) and not any(account.has_moved and not account.had_only_zeros for account in meant)
        if is_idle and not highest and not latest:
            is_proven = not self._has_trained and (is_over or census.when.epoch >= _EPOCHS_OF_WARM_UP)
            seen = f"the rate of {census.updater.name} was 0 in all {counted(census.updates, 'update')}"
            yield Finding(f"{seen} so far, so no weight changed", when, not is_proven, _RAISE_THE_RATE)
        elif is_idle:
            yield from self._judge_idle(census, meant, when, is_warming_up=latest > highest)
        elif census.updates >= _LONG_ENOUGH:
            yield from _rounded(census, meant, when, is_warming_up=latest > highest)
            yield from _cut_off(meant, when)
            yield from _without_effect(meant, when)

    def _judge_idle(
        self, census: Census, meant: list[Account], when: When, *, is_warming_up: bool
    ) -> Iterator[Finding]:
        updates = counted(census.updates, "update")
        name = census.updater.name
        is_note = self._has_trained or self.obstacle != ""
        if any(account.gradients for account in meant):
            is_proven = (
                census.is_torchs and census.updates >= _LONG_ENOUGH and not (is_warming_up and self._end is None)
            )
            seen = f"no weight changed in {updates} of {name}"
            yield Finding(seen, when, is_note=is_note or not is_proven, fix=_RAISE_THE_RATE)
        elif any(account.zero_gradients for account in meant):
            is_proven = self._end is not None or census.when.epoch >= _EPOCHS_OF_WARM_UP
            yield Finding(f"all gradients were zero in {updates} of {name}", when, is_note=is_note or not is_proven)
        elif self._has_trained and not any(account.use is Use.CUT_OFF for account in meant):
            return  # A head or an expert with an optimizer of its own.
        else:
            yield Finding(f"no parameter of {name} got a gradient in {updates}", when, is_note=is_note)


def _rounded(census: Census, meant: list[Account], when: When, *, is_warming_up: bool) -> Iterator[Finding]:
    stuck = [account for account in meant if _is_pushed_in_vain(account) and account.dtype in _NARROW]
    if stuck:
        seen = f"{listed(account.name for account in stuck)} got gradients and never changed"
        seen += f" in {counted(census.updates, 'update')}, as each one rounds to nothing in {stuck[0].dtype}"
        # A bias before a normalization has gradients that are only rounding errors.
        are_biases = all(account.name.endswith("bias") for account in stuck)
        yield Finding(seen, when, is_note=is_warming_up or are_biases or not census.is_torchs, fix=_KEEP_FLOAT32)


def _is_pushed_in_vain(account: Account) -> bool:
    return account.gradients >= _FEWEST_LOOKS and not account.has_moved


def _cut_off(meant: list[Account], when: When) -> Iterator[Finding]:
    cut_off = [account for account in meant if account.use is Use.CUT_OFF and account.fate is Fate.STUCK]
    cut_off = [account for account in cut_off if not account.gradients and not account.zero_gradients]
    if cut_off:
        seen = f"{listed(account.module for account in cut_off)} ran and never got a gradient"
        yield Finding(f"{seen}: the result is detached or dropped", when.at(cut_off[0].used_at or when.place), True)


def _without_effect(meant: list[Account], when: When) -> Iterator[Finding]:
    """Judge whole modules. One parameter alone, such as a bias before a normalization, may rightly stand still."""
    by_module = defaultdict(list)
    going_on = set()
    for account in meant:
        if account.fate is Fate.STUCK:
            by_module[account.module].append(account)
        else:
            going_on.add(account.module)
    trained_kinds = cache(lambda: {_kind_of(account) for account in meant if account.fate is Fate.TRAINED})
    only_zeros = []
    too_small = []
    for module, accounts in by_module.items():
        if module in going_on or "expert" in module.lower():
            continue
        if all(account.zero_gradients >= _FEWEST_LOOKS and not account.gradients for account in accounts):
            if not any(account.is_compiled or _kind_of(account) in trained_kinds() for account in accounts):
                only_zeros.append(module)
        elif all(_is_pushed_in_vain(account) and account.dtype not in _NARROW for account in accounts):
            too_small.append(module)
    if only_zeros:
        yield Finding(f"the gradients of {listed(only_zeros)} were always zero", when, is_note=True)
    if too_small:
        yield Finding(f"the updates of {listed(too_small)} were too small to change them", when, True, _RAISE_THE_RATE)


def _kind_of(account: Account) -> tuple[str, int]:
    """Return what the same parameter of each member of a list has in common. Such members may be idle experts."""
    return re.sub(r"\d+", "", account.name), account.size
