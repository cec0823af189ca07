"""The evidence of a scenario: its trace, with what was asked for and how each call ended."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from conformance.contract import Capabilities, Profile
from conformance.scenario import Call, Scenario
from conformance.trace import Event, Kind, Trace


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
    traceback: str | None = None


# The model and the datasets hold it. With slots, a trainer that puts their attributes back leaves the evidence alone.
@dataclass(slots=True)
class Ledger(Trace):
    """A trace, with the scenario that it is of and the outcome of each call."""

    scenario: Scenario
    capabilities: Capabilities
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    profile: Profile | None = None
    peers: list[Ledger] = field(default_factory=list)
    """The ledgers of the other ranks."""
    left_behind: dict[str, str] = field(default_factory=dict)
    """The process's global settings that the scenario has changed and not put back, with the values that it left."""
    planted_delay: float = 0.0
    """Seconds that each hook and each pull takes, to be found in the profile."""

    before_event: Callable[[Kind], None] | None = None
    """Is told of each event before it is added."""

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """Leave the listener behind. A loader's worker that is no fork gets a pickled ledger, with its dataset."""
        slots = {slot.name: getattr(self, slot.name) for slot in fields(self)}
        return None, slots | {"before_event": None}

    def add(self, kind: Kind, name: str = "", /, **data: Any) -> Event:
        if self.before_event:
            self.before_event(kind)
        return Trace.add(self, kind, name, **data)

    @property
    def current_call(self) -> Call:
        return self.scenario.calls[self.call]

    def ranks(self) -> list[Ledger]:
        """Return the ledger of each rank, starting with this one."""
        return [self, *self.peers]

    def pause(self) -> None:
        """Sleep for the planted delay, if there is one."""
        if self.planted_delay:
            time.sleep(self.planted_delay)
