"""The base class of the checks in `checks/`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from conformance.watching.events import Aspect, Event, Unfollowed, When
from conformance.watching.measures.intents import Intent, IntentNamed
from spec import Level

_SomeCheck = TypeVar("_SomeCheck", bound="Check")
_SomeEvent = TypeVar("_SomeEvent", bound=Event)
_Share = TypeVar("_Share")
_EVENT_ATTRIBUTE = "event_type"
_MOST_KEPT = 20


class Finding(NamedTuple):
    """Something amiss. `seen` is a sentence without its full stop."""

    seen: str
    when: When
    is_note: bool = False
    """It may well be meant, so it fails nothing."""
    fix: str = ""
    """If the check's own does not fit."""

    def excused_by(self, name: str) -> "Finding":
        """Return it as a note if there is a name: one with which the program speaks of a sound method like this."""
        if not name or self.is_note:
            return self
        return self._replace(seen=f"{self.seen}; the name `{name}` suggests that this is meant", is_note=True)


def on(
    event_type: type[_SomeEvent],
) -> Callable[[Callable[[_SomeCheck, _SomeEvent], None]], Callable[[_SomeCheck, _SomeEvent], None]]:
    """Have a method of a check called with each event of this type."""

    def mark(method: Callable[[_SomeCheck, _SomeEvent], None]) -> Callable[[_SomeCheck, _SomeEvent], None]:
        setattr(method, _EVENT_ATTRIBUTE, event_type)
        return method

    return mark


class Check:
    """Judges the events of one process. Its state has to be bounded, since a run can have any length."""

    id: ClassVar[str]
    level: ClassVar[Level] = Level.MUST
    holds: ClassVar[str]
    """What has to hold, as a sentence."""
    needs: ClassVar[str]
    """What a run must have for the check to pass, as the end of "It needs ..."."""
    fails_when: ClassVar[str]
    """For the manual's table, like `sound`."""
    sound: ClassVar[str] = ""
    """Habits that resemble the mistake, and pass or get a note."""
    harm: ClassVar[str]
    fix: ClassVar[str]
    relies_on: ClassVar[frozenset[Aspect]] = frozenset()
    """If one of these cannot be followed, the check is `unsupported` unless it has proven a failure."""

    def __init__(self, now: Callable[[], When] = When) -> None:
        self.now = now
        """Returns where the run stands, with the user's line. It is slow, so call it only for a finding."""
        self.observed = False
        """Set it once the run has held something to judge. Without that, the check is `unsupported`."""
        self.doubts = 0
        self.obstacle = ""
        """Why the check cannot pass, if it cannot."""
        self.precedence = 0
        """Of a program's processes, only those in which it is highest are judged on this check."""
        self.on_failure: Callable[[Finding], None] = lambda _: None
        self._reported: dict[str, tuple[Finding, int]] = {}
        self._intents: dict[Intent, str] = {}
        self.set_up()

    def set_up(self) -> None:
        """Make the check's own state, if it has any."""

    @classmethod
    def after(cls, events: Iterable[Event]) -> Self:
        """Return a check that has seen these events. A test needs no more."""
        check = cls()
        handlers = check.handlers()
        for event in events:
            for event_type, handler in handlers:
                if type(event) is event_type:
                    handler(event)
        return check

    def handlers(self) -> list[tuple[type[Event], Callable[[Any], None]]]:
        """Return each method that is marked with `on`, with its type of event."""
        methods = {name: value for kind in reversed(type(self).__mro__) for name, value in vars(kind).items()}
        marked = [name for name, method in methods.items() if hasattr(method, _EVENT_ATTRIBUTE)]
        return [(getattr(methods[name], _EVENT_ATTRIBUTE), getattr(self, name)) for name in marked]

    def report(self, seen: str, when: When, *, is_note: bool = False, times: int = 1, fix: str = "") -> None:
        """Keep a finding. One with the same text is counted, and keeps the moment of the first."""
        self.doubt()
        if seen in self._reported or len(self._reported) < _MOST_KEPT:
            first, count = self._reported.get(seen, (Finding(seen, when, is_note, fix), 0))
            self._reported[seen] = first._replace(is_note=first.is_note and is_note), count + times
        if not is_note:
            self.on_failure(Finding(seen, when))

    def name_for(self, intent: Intent) -> str:
        """Return the name with which the program speaks of a sound method, or an empty text."""
        return self._intents.get(intent, "")

    def keep(self, finding: Finding, *, times: int = 1) -> None:
        """Report a finding that is already made, such as one from `excused_by`."""
        self.report(finding.seen, finding.when, is_note=finding.is_note, times=times, fix=finding.fix)

    def alarm_now(self) -> None:
        """Tell the user of a failure in `findings` at once. Others are told when they have stood for a while."""
        if failure := next((finding for finding in self.findings() if not finding.is_note), None):
            self.on_failure(failure)

    def doubt(self) -> None:
        """Say that something may be amiss, so that the coming steps are examined and not just timed."""
        self.doubts += 1

    def findings(self) -> Iterator[Finding]:
        """Yield what is wrong if the run ends here. Another thread may call this, so it must change nothing."""
        for first, count in list(self._reported.values()):
            if count > 1:
                yield first._replace(seen=f"{first.seen} ({count} times)")
            else:
                yield first

    @on(IntentNamed)
    def _note_intent(self, event: IntentNamed) -> None:
        self._intents.setdefault(event.intent, event.name)

    @on(Unfollowed)
    def _note_obstacle(self, event: Unfollowed) -> None:
        if event.aspects & self.relies_on:
            self.obstacle = self.obstacle or event.reason


class RankCheck(Check, Generic[_Share]):
    """A check that also compares ranks, once they have all ended."""

    share_type: ClassVar[type]
    """The type of `share`'s result, which travels between processes as JSON."""

    def share(self) -> _Share:
        """Return what the comparison needs from this rank."""
        raise NotImplementedError

    def compare(self, shares: Mapping[int, _Share]) -> None:
        """Judge the ranks' shares. It is called on a new object, which reports and observes as any check does."""
        raise NotImplementedError
