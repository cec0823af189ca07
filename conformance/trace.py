"""What was seen of a run, in order, as plain data. It says nothing of what the run was asked to do."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple


class BatchId(NamedTuple):
    """Which batch: its stage, its loader's place in that stage, and its place in the loader."""

    stage: str
    loader: int
    number: int

    def __repr__(self) -> str:
        return f"{self.stage}[{self.loader}]#{self.number}"


class Kind(Enum):
    """What happened. Each kind says what its events are named after, and what their data holds."""

    ENTER = auto()
    """A hook was entered. Named `<owner>.<hook>`, with its `arguments`, its `host` and, later, its `exit`."""
    EXIT = auto()
    """A hook returned or raised."""
    STEP = auto()
    """A step got its batch. Named after the stage."""
    ITER = auto()
    """A pass over a `loader` was started. Named after the stage, as the next two are."""
    PULL = auto()
    """A `batch` was taken from a dataset."""
    SET_EPOCH = auto()
    """The sampler of a `loader` was told an `epoch`."""
    MOVE = auto()
    """`.to()` was called on a batch's tensor."""
    BACKWARD = auto()
    """A backward pass reached the model's loss, which had been multiplied by `scale`."""
    UPDATE = auto()
    """An optimizer stepped."""
    SPAN_START = auto()
    """The profiler started a span. Named after its row, as its stop is."""
    SPAN_STOP = auto()
    LOG = auto()
    """The suite tried to log, and the trainer `accepted` it or not."""
    ROW = auto()
    """A logger received `metrics` at a `step`."""
    REPORT = auto()
    """The trainer reported a loss or a metric of its own: a `value`, perhaps at a `step`."""
    METRICS = auto()
    """A call ended, and left these `values` for callbacks."""
    SAMPLE = auto()
    """The trainer measured its device, and got `stats`."""
    ESTIMATE = auto()
    """The trainer said how many optimizer `steps` it will take."""
    CUSTOM_CALL = auto()
    """A step had the trainer call a custom hook, which `returned` something."""
    NOTICE = auto()
    """The trainer called the scenario's stray method, or gave a warning. Named after that, or its text."""
    SAVE = auto()
    """The suite asked for a checkpoint."""
    FAULT = auto()
    """The suite raised, sent a signal or damaged a file. Named after the place."""
    VALUE = auto()
    """The suite logged a `value` as a `metric`, with some `options`. Named after the hook that did."""
    FILES = auto()
    """The checkpoints that the trainer had saved by itself when a call ended."""
    SAMPLING = auto()
    """A sampler began a pass, and had last been told this `epoch`."""
    LOGGER_CLOSED = auto()
    """A logger was told that the call is over. Named after the status that it got."""
    WRITTEN = auto()
    """A prediction writer got the predictions for some `batches`, with their `indices`. Named `batch` or `epoch`."""
    STATE = auto()
    """A call ended, and left this whole `state`."""
    READING = auto()
    """The adapter read a `value` from the trainer. Named after what it is."""


@dataclass(slots=True)
class Event:
    """One thing that happened. `event[key]` reads its data."""

    kind: Kind
    name: str
    call: int
    at: int
    """Its place in the trace: the only clock that order is judged by."""
    data: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.data[key]


@dataclass(kw_only=True, slots=True)
class Trace:
    """The events of one run."""

    events: list[Event] = field(default_factory=list)
    call: int = 0
    """Which call of an entry point, from 0, new events belong to."""

    def __iter__(self) -> Iterator[Event]:
        return iter(self.events)

    def add(self, kind: Kind, name: str = "", /, **data: Any) -> Event:
        event = Event(kind, name, self.call, len(self.events), data)
        self.events.append(event)
        return event

    def select(self, kind: Kind, name: str | None = None, call: int | None = None) -> list[Event]:
        """Return the events of a kind, in order. `name` and `call` narrow them down."""
        return [
            event
            for event in self.events
            if event.kind is kind and name in (None, event.name) and call in (None, event.call)
        ]

    def entries(self, site: object, call: int | None = None) -> list[Event]:
        """Return the events at which a hook was entered."""
        return self.select(Kind.ENTER, str(site), call)

    def spans(self) -> Iterator[tuple[str, int, int | None]]:
        """Yield each profiler span's name, its start and its stop, which is `None` if it was left open."""
        started: list[Event] = []
        for event in self.events:
            if event.kind is Kind.SPAN_START:
                started.append(event)
            elif event.kind is Kind.SPAN_STOP and (matches := [start for start in started if start.name == event.name]):
                started.remove(matches[-1])
                yield event.name, matches[-1].at, event.at
        yield from ((event.name, event.at, None) for event in started)
