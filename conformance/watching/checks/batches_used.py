from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.events import BatchUse, Pass, PassEnd, PassStart, Pull, RunEnd, When
from conformance.watching.measures.loops import LoopRead

_LONGEST_CYCLE = 16
_NO_ROUTINE = (None,)


@dataclass
class _Account:
    """A loader's pulls against their uses. It goes on from one exhausted pass to the next, as a lookahead does."""

    loader: Pass
    held: int = 0
    """Pulled and not yet used."""
    usually_held: int | None = None
    """How many were held after the first use: a lookahead, or batches that were skipped to resume."""
    held_after_use: int = 0
    uses: dict[str, int] = field(default_factory=dict)
    """Since the latest pull, by user, since a batch may go through several modules."""
    most_uses: int = 0
    uses_before: int = 0
    """What `most_uses` came to the last time."""
    is_used: bool = False
    is_exhausted: bool = False
    trains: bool = False
    is_countable: bool = True
    is_latest_short: bool = False
    first_loss: When | None = None

    @property
    def is_amid_window(self) -> bool:
        """Whether several batches are fetched at once, and the latest have had fewer uses than those before."""
        return 0 < self.most_uses < self.uses_before

    def settle(self, now: Callable[[], When]) -> None:
        """Take the uses since the latest pull off what is held."""
        if not self.uses:
            return
        self.held = self.held_after_use = max(0, self.held - self.most_uses)
        self.uses_before = self.most_uses
        self.most_uses = 0
        self.uses.clear()
        if self.usually_held is None:
            self.usually_held = self.held
        if self.held <= self.usually_held:
            self.first_loss = None
        elif self.first_loss is None:
            self.first_loss = now()


class BatchesUsed(Check):
    id = "fetch/batches_used"
    holds = "Each batch that is fetched is used."
    needs = "a loader whose batches go to a model"
    fails_when = "The number of batches fetched and not used keeps growing"
    sound = (
        "A lookahead, a look at the data, skipping to resume, a short last batch or window, a limit. Batches that the "
        "loop skips with `continue`, or with an `if` around its backward pass, are a note"
    )
    harm = "The model never sees those samples, and the time to load them is lost."
    fix = "Take one batch for each step, and hand on any that were fetched ahead. Filter in the dataset or the sampler."

    def set_up(self) -> None:
        self._accounts: dict[Pass, _Account] = {}
        self._pulled_last: _Account | None = None
        self._cycle: list[Pull | BatchUse] = []
        """The latest pull, and the uses since."""
        self._cycle_before: list[Pull | BatchUse] = []
        self._routine: Sequence[Pull | BatchUse | None] = _NO_ROUTINE
        """A cycle that leaves the accounts as it finds them. Its repetitions, at every step, need no counting."""
        self._beat = 0
        """How many of its events have come since it was last complete."""
        self._choosy: dict[int, None] = {}
        """The sources whose loop says that it skips some batches."""

    @on(LoopRead)
    def _loop(self, event: LoopRead) -> None:
        if event.may_skip:
            self._choosy[event.loader.source] = None
            forget_oldest(self._choosy)

    @on(PassStart)
    def _open(self, event: PassStart) -> None:
        self._leave_routine()
        loader = event.loader
        account = _Account(loader)
        earlier = [old for old in self._accounts.values() if old.loader.source == loader.source and old.is_exhausted]
        if earlier:
            del self._accounts[earlier[-1].loader]
            if earlier[-1].loader.stage == loader.stage:
                account = earlier[-1]
        account.loader = loader
        account.is_used = False
        account.is_exhausted = False
        account.is_countable &= not loader.is_dispatched
        self._accounts[loader] = account
        forget_oldest(self._accounts, 16)

    @on(Pull)
    def _pull(self, event: Pull) -> None:
        if event is self._routine[self._beat]:
            self._beat = 1
        elif self._begins_routine(event):
            self._routine = self._cycle
            self._cycle = []
            self._beat = 1
        else:
            self._cycle_before = self._cycle
            self._leave_routine()
            self._cycle = [event]
            self._count_pull(event)

    @on(BatchUse)
    def _use(self, event: BatchUse) -> None:
        if event is self._routine[self._beat]:
            self._beat = (self._beat + 1) % len(self._routine)
            return
        if self._routine is not _NO_ROUTINE:
            self._leave_routine()
        if 0 < len(self._cycle) <= _LONGEST_CYCLE:
            self._cycle.append(event)
        self._count_use(event)

    def _begins_routine(self, event: Pull) -> bool:
        """Return whether this pull begins a third cycle alike, each of which uses one batch and no other loader's."""
        account = self._accounts.get(event.loader)
        cycle = self._cycle
        if account is None or account.most_uses != 1 or event.is_none:
            return False
        if not 1 < len(cycle) <= _LONGEST_CYCLE or event is not cycle[0] or cycle != self._cycle_before:
            return False
        return not any(other.held for other in self._accounts.values() if other is not account)

    def _leave_routine(self) -> None:
        """Count the events of a cycle that was begun, and look for a routine anew."""
        for event in self._routine[: self._beat]:
            if isinstance(event, Pull):
                self._count_pull(event)
            elif event is not None:
                self._count_use(event)
        self._routine = _NO_ROUTINE
        self._beat = 0
        self._cycle = []

    def _count_pull(self, event: Pull) -> None:
        if account := self._accounts.get(event.loader):
            account.settle(self.now)
            account.held += not event.is_none
            account.is_countable &= not event.in_step
            account.is_latest_short = event.is_short
            self._pulled_last = account

    def _count_use(self, event: BatchUse) -> None:
        for account in self._accounts.values():
            if account.loader.stage != event.stage or not account.held:
                continue
            is_latest = account is self._pulled_last
            # An evaluation in the middle of an epoch takes none of the training batches.
            if event.trains or is_latest or not account.trains:
                self.observed = True
                uses = account.uses[event.user] = account.uses.get(event.user, 0) + 1
                if uses > account.most_uses:
                    account.most_uses = uses
                account.is_used = True
                account.trains |= event.trains
                account.is_countable &= event.is_one_batch or not is_latest

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        self._leave_routine()
        account = self._accounts.get(event.loader)
        if account is None:
            return
        account.is_exhausted = event.is_exhausted
        # Skipping a short last window or batch is `drop_last` by hand.
        if not account.uses and account.usually_held == 0 and _ends_in_a_short_window(event, account):
            account.held = account.held_after_use
        elif account.is_latest_short and not account.uses:
            account.held = max(0, account.held - 1)
        if event.is_exhausted or not account.is_amid_window:
            account.settle(self.now)
        if account.is_used:
            self._judge(account, event.when)
        if not (event.is_exhausted and account.is_used):
            del self._accounts[event.loader]

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        self._leave_routine()
        for account in self._accounts.values():
            if event.succeeded or not account.is_amid_window:
                account.settle(self.now)
            if event.succeeded and account.is_exhausted and account.loader.stage is None:
                account.held_after_use = account.held  # No lookahead can hand these on now.
            self._judge(account, event.when)

    def _judge(self, account: _Account, when: When) -> None:
        if not account.is_countable or account.usually_held is None:
            return
        lost = account.held_after_use - account.usually_held
        if lost > 0:
            seen = f"a batch of {account.loader.name} was fetched, and no step or forward pass took it"
            first = (account.first_loss or when).at(account.loader.when.place)
            self.report(seen, first, is_note=account.loader.source in self._choosy, times=lost)
            account.usually_held = account.held_after_use
            account.first_loss = None


def _ends_in_a_short_window(event: PassEnd, account: _Account) -> bool:
    """Return whether the batches after a pass's last use are too few for an update, where each has taken several."""
    skipped = account.held - account.held_after_use
    updates = event.when.step - event.began.step
    if not event.is_exhausted or updates <= 0:
        return False
    window, rest = divmod(event.pulled - skipped, updates)
    return not rest and skipped < window
