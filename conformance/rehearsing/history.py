"""What one run of a job has done, as its processes have told it."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from conformance.rehearsing import messages
from conformance.rehearsing.messages import BatchDigest, Fed, Folder, Message, Opening, Probed, Read, State, Updated


@dataclass
class Feed:
    """The work from a first forward pass to its backward pass."""

    opening: Opening = field(default_factory=Opening)
    updates: int = 0
    """How many came before it."""
    state: State | None = None
    """At its opening, if that was asked for."""
    fed: Fed | None = None
    """`None` until it has reached its backward pass."""
    was_restored: bool = False
    """Whether it was given the uninterrupted run's state, after `opening` and `state` were taken."""

    @property
    def random(self) -> dict[str, int]:
        """The generators at its opening. Only a description finds one that the loop has just made."""
        return self.opening.random if self.state is None else self.state.random

    @property
    def batch(self) -> BatchDigest | None:
        return None if self.fed is None else self.fed.batch


class LoggedValue(NamedTuple):
    """A value that was logged."""

    step: int | None
    value: float


@dataclass
class RankHistory:
    """One rank's part of a run."""

    feeds: list[Feed] = field(default_factory=list)
    updates: list[Updated] = field(default_factory=list)
    before_passes: dict[tuple[int, str], dict[str, int]] = field(default_factory=dict)
    """By the number of feeds so far and a loader: the generators as its pass began."""
    logs: dict[int, dict[str, LoggedValue]] = field(default_factory=dict)
    """By the number of feeds so far: the first row of each name."""

    @property
    def fed(self) -> int:
        """How many feeds are complete."""
        return len(self.feeds) - bool(self.feeds and self.feeds[-1].fed is None)

    @property
    def evaluates(self) -> bool:
        return any(feed.fed is not None and feed.fed.evaluated for feed in self.feeds)

    @property
    def fewest_feeds_between_evaluations(self) -> int:
        """The shortest stretch of training without an evaluation. The start and the end count as evaluations too."""
        evaluated = [index for index, feed in enumerate(self.feeds) if feed.fed is not None and feed.fed.evaluated]
        moments = sorted({0, *evaluated, self.fed})
        return min((later - earlier for earlier, later in pairwise(moments)), default=0)

    def feed_at(self, index: int) -> Feed | None:
        return self.feeds[index] if 0 <= index < len(self.feeds) else None


@dataclass
class Save:
    """All that any rank has written between two feeds."""

    feeds: int
    updates: int
    place: str = ""
    has_weights: bool = False
    has_optimizer: bool = False
    is_in_background: bool = False
    is_listed: bool = False
    """Whether its files are known. They are not if the job has died right after it."""
    checkpoints: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    states: dict[int, State] = field(default_factory=dict)
    """By rank."""

    def touches(self, name: str) -> bool:
        """Return whether it has written this file, or a file in this folder."""
        return any(Path(path).is_relative_to(name) for path in (*self.checkpoints, *self.others))


@dataclass(frozen=True)
class Kill:
    """The job's files at one moment, and what it had saved by then."""

    snapshot: Path
    updates: int
    saves: list[Save]


@dataclass
class Run:
    """One start of the job, from its first line to its end or its kill."""

    traces: defaultdict[int, RankHistory] = field(default_factory=lambda: defaultdict(RankHistory))
    writes: dict[int, Save] = field(default_factory=dict)
    """By the number of feeds before them."""
    saves_due: list[int] = field(default_factory=list)
    """In updates."""
    reads: list[Read] = field(default_factory=list)
    """Those before the first feed."""
    folders: list[Folder] = field(default_factory=list)
    later_reads: set[str] = field(default_factory=set)
    probes: list[Probed] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    status: int | None = None
    """`None` if the rehearsal has ended it."""
    disturbed_at: int | None = None
    """The number of feeds before a signal or an experiment on the model, after which it may go its own way."""
    has_stalled: bool = False
    seconds: float = 0.0
    longest_silence: float = 0.0
    output: str = ""
    """The end of what it has printed."""

    @property
    def first(self) -> RankHistory:
        """The lowest rank's trace."""
        ranks = [rank for rank, trace in self.traces.items() if trace.feeds]
        return self.traces[min(ranks)] if ranks else RankHistory()

    @property
    def updates(self) -> int:
        return len(self.first.updates)

    @property
    def has_finished(self) -> bool:
        return self.status == 0

    @property
    def saves(self) -> list[Save]:
        """Those that have put trained weights in a file."""
        in_order = sorted(self.writes.values(), key=lambda save: save.feeds)
        return [save for save in in_order if save.has_weights and (save.checkpoints or not save.is_listed)]

    @property
    def full_saves(self) -> list[Save]:
        """Those that a restart is meant for. If some have an optimizer's state, the others are only exports."""
        saves = [save for save in self.saves if save.updates]
        if any(save.has_optimizer for save in saves):
            return [save for save in saves if save.has_optimizer or not save.is_listed]
        return saves

    def add(self, rank: int, message: Message) -> None:
        """Take in what a rank has told."""
        trace = self.traces[rank]
        match message:
            case messages.Opening():
                del trace.feeds[trace.fed :]
                trace.feeds.append(Feed(message, len(trace.updates)))
            case messages.Drawing():
                trace.before_passes.setdefault((trace.fed, message.moment.rpartition(" ")[0]), message.random)
            case messages.Described():
                trace.feeds[-1].state = message.state
            case messages.Fed() if trace.feeds:
                trace.feeds[-1].fed = message
            case messages.Logged():
                rows = trace.logs.setdefault(trace.fed, {})
                for name, value in message.values.items():
                    rows.setdefault(name, LoggedValue(message.step, value))
            case messages.Updated():
                trace.updates.append(message)
            case messages.Saving() | messages.Wrote() if trace.fed:
                self._add_write(rank, message)
            case messages.SaveDue():
                self.saves_due.append(len(trace.updates))
            case messages.Read() if not trace.fed:
                self.reads.append(message)
            case messages.Read():
                self.later_reads.add(message.path)
            case messages.Folder():
                self.folders.append(message)
            case messages.Probed():
                self.probes.append(message)
            case messages.Fault():
                self.faults.append(message.text)

    def _add_write(self, rank: int, message: messages.Saving | messages.Wrote) -> None:
        """Add a message to the save at this position. The files of one in the background may come feeds later."""
        trace = self.traces[rank]
        save = self.writes.setdefault(trace.fed, Save(trace.fed, len(trace.updates)))
        if isinstance(message, messages.Saving):
            save.has_weights = True
            save.place = message.place or save.place
            save.is_in_background |= message.is_in_background
            if message.state is not None:
                save.states[rank] = message.state
            return
        unwritten = [
            earlier for earlier in self.writes.values() if earlier.is_in_background and not earlier.checkpoints
        ]
        if unwritten and not save.has_weights:
            save = unwritten[-1]
        save.is_listed = True
        save.has_optimizer |= message.has_optimizer
        save.checkpoints += message.checkpoints
        save.others += message.others
