"""Every start hook has its end."""

from collections.abc import Iterator, Set

from conformance.rules import Rule, Violation
from conformance.trace import Event, Kind


class StartsHaveEnds(Rule):
    """After each of `starts`, its end hook runs on the same object before that start runs there again."""

    def __init__(self, starts: Set[str]) -> None:
        self._starts = {name for name in starts if name.endswith("_start")}
        self._open: dict[tuple[str, int], None] = {}
        self._repeated: str | None = None

    def see(self, event: Event) -> None:
        if event.kind is not Kind.ENTER:
            return
        key = (event.name.rpartition("_")[0], event.data.get("host", 0))
        if event.name in self._starts:
            if key in self._open:
                self._repeated = self._repeated or key[0]
            self._open[key] = None
        elif event.name.endswith("_end"):
            self._open.pop(key, None)

    def violations(self) -> Iterator[Violation]:
        if self._repeated:
            yield Violation(f"{self._repeated}_end after {self._repeated}_start", "another start")
        for name, _ in self._open:
            yield Violation(f"{name}_end after {name}_start", "the end of the call")
