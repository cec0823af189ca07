"""The evidence of a scenario: everything that the suite's own code saw, in order, as plain data."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from conformance.adapter import Capabilities, Profile
from conformance.scenario import Scenario


class BatchId(NamedTuple):
    stage: str
    loader: int
    number: int

    def __repr__(self) -> str:
        return f"{self.stage}[{self.loader}]#{self.number}"


class Kind(Enum):
    ENTER = auto()
    """A hook was entered. Named `<owner>.<hook>`, with its `arguments`, its `host` and, later, its `exit`."""
    EXIT = auto()
    STEP = auto()
    """A step got its batch. Named after the stage."""
    ITER = auto()
    PULL = auto()
    SET_EPOCH = auto()
    MOVE = auto()
    """`.to()` was called on a batch's tensor."""
    BACKWARD = auto()
    UPDATE = auto()
    SPAN_START = auto()
    SPAN_STOP = auto()
    LOG = auto()
    """The suite tried to log, and the trainer `accepted` it or not."""
    ROW = auto()
    """A logger received `metrics` at a `step`."""
    METRICS = auto()
    SAMPLE = auto()
    """The trainer measured its device, and got `stats`."""
    ESTIMATE = auto()
    """The trainer said how many optimizer `steps` it will take."""
    CUSTOM_CALL = auto()
    """A step had the trainer call a custom hook, which `returned` something."""
    NOTICE = auto()
    """The trainer called the scenario's stray method, or gave a warning. Named after that, or its text."""
    SAVE = auto()
    FAULT = auto()


@dataclass
class Event:
    kind: Kind
    name: str
    call: int
    at: int
    """Its place in the ledger: the only clock that order is judged by."""
    data: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.data[key]


@dataclass
class Outcome:
    """How one call ended, and the state that it left."""

    error: str | None
    raised_the_fault: bool
    fails_process: bool
    """Whether a script that ended this way would have a status other than 0."""
    restored_handler: bool
    returned: Any
    results: list[dict[str, float]] | None
    """The metrics of each loader, if that is what the call returned."""
    weights: list[float]
    modes: dict[str, bool]


@dataclass
class Ledger:
    scenario: Scenario
    capabilities: Capabilities
    events: list[Event] = field(default_factory=list)
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    profile: Profile | None = None
    peers: list[Ledger] = field(default_factory=list)
    """The ledgers of the other ranks."""
    call: int = 0
    planted_delay: float = 0.0
    """Seconds that each hook and each pull takes, to be found in the profile."""

    def ranks(self) -> list[Ledger]:
        return [self, *self.peers]

    def pause(self) -> None:
        if self.planted_delay:
            time.sleep(self.planted_delay)

    def add(self, kind: Kind, name: str = "", /, **data: Any) -> Event:
        event = Event(kind, name, self.call, len(self.events), data)
        self.events.append(event)
        return event

    def select(self, kind: Kind, name: str | None = None, call: int | None = None) -> list[Event]:
        return [
            each
            for each in self.events
            if each.kind is kind and name in (None, each.name) and call in (None, each.call)
        ]

    def entries(self, site: object, call: int | None = None) -> list[Event]:
        return self.select(Kind.ENTER, str(site), call)

    def spans(self) -> Iterator[tuple[str, int, int | None]]:
        """Each profiler span with its start and its stop, which is `None` if it was left open."""
        started: list[Event] = []
        for event in self.events:
            if event.kind is Kind.SPAN_START:
                started.append(event)
            elif event.kind is Kind.SPAN_STOP and (matches := [each for each in started if each.name == event.name]):
                started.remove(matches[-1])
                yield event.name, matches[-1].at, event.at
        yield from ((event.name, event.at, None) for event in started)
