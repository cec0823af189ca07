"""What was defined runs, and what was due happens."""

from conformance.rules import CountingRule
from conformance.trace import Event, Kind


class HooksRun(CountingRule):
    """A `HOOK_DEFINED` says, once its run is over, how many `calls` it had and whether its occasion `came`."""

    kinds = (Kind.HOOK_DEFINED,)

    def __init__(self) -> None:
        super().__init__()
        self._ran: set[str] = set()

    def see(self, event: Event) -> None:
        if event.kind is not Kind.HOOK_DEFINED:
            return
        seen = f"{event.name} is defined and never ran{event['why']}"
        self.observed |= event["came"]
        if event["calls"]:  # A later call of the trainer may be the one that it is for.
            self._ran.add(event.name)
            self._found.pop(seen, None)
        elif event["came"] and event.name not in self._ran and seen not in self._found:
            self.report(seen, event["when"], is_note=event.data.get("may_be_meant", False))


class ValidationRuns(CountingRule):
    """A `VALIDATION_DUE` says how many were `due` in a stretch of training, and how many `ran`."""

    kinds = (Kind.VALIDATION_DUE,)

    def see(self, event: Event) -> None:
        if event.kind is Kind.VALIDATION_DUE and event["due"]:
            self.observed = True
            if event["ran"] < event["due"]:
                seen = f"a validation was due and was skipped{event['why']}"
                self.report(seen, event["when"], times=event["due"] - event["ran"])
