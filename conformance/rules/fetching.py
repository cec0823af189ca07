"""What is fetched is used, in its own epoch, and a loader has the length that it states.

Each event names its `loader`, a `Pass`, except for a `STEP`, which uses a batch of its `stage`. Where the user's own
code iterates, that is `None`, and each forward or backward pass is a `STEP` under its own name.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.rules import CountingRule, Violation, bounded
from conformance.trace import Event, Kind, When


@dataclass(eq=False)
class Pass:
    """One pass over a loader, as far as it has come."""

    source: int
    """The same for all passes over one dataset."""
    name: str
    when: When
    stage: str | None = None
    """The trainer's stage. `None` if the user's own code iterates."""
    length: int | None = None
    """In batches, as the loader states it."""
    size: int | None = None
    """In samples, as the dataset states it."""
    is_stream: bool = True
    workers: int = 0
    drops_last: bool = False
    sampler: str = ""
    """The name of a sampler that is not known to be sound."""
    replaces: bool = False
    """Whether the sampler is known to draw with replacement."""
    shuffler: str = ""
    """The name of a sampler that has `set_epoch`, and does not say that it keeps the order."""
    shared_by: int = 1
    """How many ranks a `DistributedSampler` divides the samples between."""
    is_in_order: bool = False
    is_dispatched: bool = False
    """Whether this rank fetches the other ranks' batches too."""
    pulled: int = 0
    is_dropped_at_once: bool = False
    """Its iterator was gone before its first batch was trained on, as with `next(iter(loader))`."""
    is_trained: bool = False
    trained_by: object = None
    """Tells passes that train one model from those that train another."""
    is_exhausted: bool = False
    is_over: bool = False

    @property
    def is_complete(self) -> bool:
        return self.is_exhausted or self.pulled == self.length


@dataclass
class _Account:
    """A loader's pulls against their uses. It goes on from one exhausted pass to the next, as a lookahead does."""

    loader: Pass
    held: int = 0
    """Pulled and not yet used."""
    usual: int | None = None
    """How many were held after the first use: a lookahead, or batches that were skipped to resume."""
    latest: int = 0
    uses: dict[object, int] = field(default_factory=dict)
    """Since the latest pull, by user, since a batch may go through several modules."""
    is_used: bool = False
    trains: bool = False
    is_countable: bool = True
    may_drop_latest: bool = False
    first_loss: When | None = None

    def settle(self, when: When) -> None:
        if self.uses:
            self.latest = self.held = max(0, self.held - max(self.uses.values()))
            self.usual = self.held if self.usual is None else self.usual
            self.first_loss = (self.first_loss or when) if self.held > self.usual else None
            self.uses.clear()


class BatchesUsed(CountingRule):
    """The number of batches that are fetched and not yet used does not grow."""

    kinds = (Kind.ITER, Kind.PULL, Kind.PASS_END, Kind.STEP, Kind.END)

    def __init__(self) -> None:
        super().__init__()
        self._accounts: dict[Pass, _Account] = {}
        self._pulled_last: _Account | None = None

    def see(self, event: Event) -> None:
        kind, data = event.kind, event.data
        if kind is Kind.PULL:
            if account := self._accounts.get(data["loader"]):
                account.settle(data["when"])
                account.held += not data["is_empty"]
                account.is_countable &= not data["in_step"]
                account.may_drop_latest, self._pulled_last = data["is_short"], account
        elif kind is Kind.STEP:
            self._use(event)
        elif kind is Kind.ITER:
            self._open(data["loader"])
        elif kind is Kind.PASS_END:
            self._end(data["loader"], data["when"])
        elif kind is Kind.END:
            for account in self._accounts.values():
                account.settle(data["when"])
                if data["finished"] and account.loader.is_exhausted and account.loader.stage is None:
                    account.latest = account.held
                self._judge(account, data["when"])

    def _open(self, loader: Pass) -> None:
        earlier = [each for each in self._accounts if each.source == loader.source and each.is_exhausted]
        account = self._accounts.pop(earlier[-1]) if earlier else _Account(loader)
        if account.loader.stage != loader.stage:
            account = _Account(loader)
        account.loader, account.is_used = loader, False
        account.is_countable &= not loader.is_dispatched
        self._accounts[loader] = account
        bounded(self._accounts, 16)

    def _use(self, event: Event) -> None:
        data = event.data
        stage, trains = data["stage"], data["trains"]
        for account in self._accounts.values():
            if account.loader.stage == stage and account.held and (trains or self._may_evaluate(account)):
                account.uses[event.name] = account.uses.get(event.name, 0) + data["batches_taken"]
                account.is_used, self.observed = True, True
                account.trains |= trains
                account.is_countable &= data.get("takes_one_batch", True) or account is not self._pulled_last

    def _may_evaluate(self, account: _Account) -> bool:
        return not account.trains or account is self._pulled_last

    def _end(self, loader: Pass, when: When) -> None:
        if account := self._accounts.get(loader):
            if account.may_drop_latest and not account.uses:  # Skipping a short last batch is `drop_last` by hand.
                account.held = max(0, account.held - 1)
            account.settle(when)
            if account.is_used:
                self._judge(account, when)
            if not (loader.is_exhausted and account.is_used):
                del self._accounts[loader]

    def _judge(self, account: _Account, when: When) -> None:
        if account.is_countable and account.usual is not None and account.latest > account.usual:
            first = (account.first_loss or when)._replace(place=account.loader.when.place)
            seen = f"a batch of {account.loader.name} was fetched, and no step or forward pass took it"
            self.report(seen, first, times=account.latest - account.usual)
            account.usual, account.first_loss = account.latest, None


class OwnEpoch(CountingRule):
    """A `STEP` with a `fetched_in` gets a batch of the pass that is `current`, and a pass with data has a step."""

    kinds = (Kind.STEP,)

    def see(self, event: Event) -> None:
        if event.kind is Kind.STEP and "fetched_in" in event.data:
            self.observed = True
            if event["fetched_in"] != event["current"]:
                what = (
                    "began with a batch" if event["batches_taken"] else "had no step, as it began with an end of data"
                )
                seen = f"an epoch of the {event.name} stage {what} that was fetched ahead in the epoch before"
                # A stream may go on where it stopped, and then that batch is the next one.
                self.report(seen, event["when"], is_note=bool(event["batches_taken"] and not event["restarts"]))


class LengthKept(CountingRule):
    """A loader that runs out has given as many batches as its length."""

    kinds = (Kind.PASS_END,)

    def see(self, event: Event) -> None:
        if event.kind is Kind.PASS_END and (loader := event["loader"]).length is not None and loader.is_complete:
            self.observed = True
            dropped = max(0, loader.workers - 1) if loader.is_stream and loader.drops_last else 0  # One by each worker.
            if loader.pulled < loader.length - dropped:
                seen = f"{loader.name} has a length of {loader.length} batches, and ended after {loader.pulled}"
                self.report(seen, event["when"]._replace(place=loader.when.place))


class EpochTold(CountingRule):
    """A sampler that shuffles by the epoch gives the training epochs different orders."""

    kinds = (Kind.BATCH_MADE, Kind.PASS_END)
    _COMPARED, _FEWEST = 32, 4

    def __init__(self) -> None:
        super().__init__()
        self._orders: dict[Pass, list[object]] = {}
        self._previous: dict[int, tuple[Pass, list[object]]] = {}
        self._repeats: dict[int, Violation | None] = {}
        """By source. `None` once the order has changed."""

    def see(self, event: Event) -> None:
        if event.kind not in self.kinds or not (loader := event["loader"]).shuffler:
            return
        if event.kind is Kind.BATCH_MADE:
            order = self._orders.setdefault(loader, [])
            if len(order) < self._COMPARED and not event["worker"]:
                order += event["indices"] or event["fingerprints"] or ()
            bounded(self._orders)
        elif (order := self._orders.pop(loader, [])) and loader.is_trained:
            earlier, before = self._previous.get(loader.source, (loader, []))
            self._previous[loader.source] = loader, order
            shared = min(len(order), len(before))
            if shared >= self._FEWEST and earlier.trained_by == loader.trained_by:
                self._compare(loader, earlier, order[:shared], before[:shared])
            bounded(self._previous)

    def _compare(self, loader: Pass, earlier: Pass, order: list[object], before: list[object]) -> None:
        is_sorted = all(type(each) is int for each in order) and order == sorted(order)  # type: ignore[type-var]
        if order != before:
            self.observed, self._repeats[loader.source] = True, None
        elif not is_sorted and (loader.stage is None or loader.when.epoch != earlier.when.epoch):
            seen = f"{loader.shuffler} gave {loader.name} the same shuffled order as in the epoch before"
            self.observed = True
            self._repeats.setdefault(loader.source, Violation("", seen, when=loader.when))
        bounded(self._repeats)

    def violations(self) -> Iterator[Violation]:
        return filter(None, list(self._repeats.values()))
