"""Who has asked `fit` to stop."""


class StopRequests:
    """Keeps the requests to stop: the program's own, and that of each callback that watches a metric.

    `min_epochs` or `min_steps` can put a stop off, and its reason may be gone by then. So each is kept apart.
    """

    def __init__(self, *, needs_agreement: bool) -> None:
        self.any = False
        """Whether this rank has a request, from anyone."""
        self.by_program = False
        """Whether `trainer.should_stop` was assigned, which may have happened on this rank alone."""
        self.agreed = False
        """`any`, as of the ranks' latest vote. A thread or a signal handler may have made a request since."""
        self._needs_agreement = needs_agreement
        self._monitors: set[int] = set()

    def assign(self, wanted: bool) -> None:
        """Make or take back the program's request, for `trainer.should_stop`. `False` overrules the monitors too."""
        self.by_program = wanted
        if not wanted:
            self._monitors.clear()
        self._update()

    def set_for(self, monitor: object, wanted: bool) -> None:
        """Make or take back the request of a callback that watches a metric."""
        if wanted:
            self._monitors.add(id(monitor))
        else:
            self._monitors.discard(id(monitor))
        self._update()

    def vote(self) -> int:
        """Return what this rank tells the others: 0 for no request, 1 for a monitor's, and 2 for the program's."""
        return 2 if self.by_program else int(self.any)

    def count_votes(self, votes: list[int]) -> None:
        """Take in every rank's `vote`. A request that only other ranks have becomes the program's here."""
        self.agreed = any(votes)
        if max(votes) == 2 or (self.agreed and not self.any):
            self.assign(True)

    def _update(self) -> None:
        self.any = self.by_program or bool(self._monitors)
        if not self._needs_agreement:
            self.agreed = self.any
