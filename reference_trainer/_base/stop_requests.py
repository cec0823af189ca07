"""Who has asked `fit` to stop."""


class StopRequests:
    """`min_epochs` or `min_steps` can put a stop off, and its reason may be gone by then. So each is kept apart."""

    def __init__(self) -> None:
        self.any = False
        self.by_program = False
        """Whether `trainer.should_stop` was assigned, which may have happened on this rank alone."""
        self._monitors: set[int] = set()

    def assign(self, wanted: bool) -> None:
        """What `trainer.should_stop = wanted` does. `False` overrules the monitors too."""
        if not wanted:
            self._monitors.clear()
        self.any = self.by_program = wanted

    def set_for(self, monitor: object, wanted: bool) -> None:
        """Make or take back the request of a callback that decides alike on all ranks."""
        (self._monitors.add if wanted else self._monitors.discard)(id(monitor))
        self.any = self.by_program or bool(self._monitors)

    @property
    def by_monitor(self) -> bool:
        return bool(self._monitors)
