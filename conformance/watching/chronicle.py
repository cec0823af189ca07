"""Keeps what the report shows of a run besides its findings: its course, and what became of its parameters."""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import isfinite
from typing import NamedTuple

from conformance.watching.measures.course import Pulse
from conformance.watching.measures.parameters import Account, Fate

if sys.platform == "win32":
    import psutil
else:
    import resource

_MOST_MOMENTS = 1024
_MOST_PARTS = 16
_DEEPEST = 6


class PlotPoint(NamedTuple):
    """A point of the plots. A figure is `None` where it is unknown or not finite."""

    steps: int
    epoch: int
    step: int
    """As findings count it."""
    loss: float | None
    rate: float | None
    gradient_norm: float | None
    step_seconds: float | None
    memory: int


class PartFigures(NamedTuple):
    """How many values of one part of a model have had each fate."""

    name: str
    trained: int
    frozen: int
    unused: int
    stuck: int


@dataclass
class Story:
    """What a process leaves behind of its chronicle."""

    moments: list[PlotPoint] = field(default_factory=list)
    parts: list[PartFigures] = field(default_factory=list)
    updates: int = 0
    samples: int = 0
    peak_memory: int = 0
    peak_device_memory: int = 0


class Chronicle:
    def __init__(self) -> None:
        self._moments: list[PlotPoint] = []

    def note(self, pulse: Pulse) -> None:
        if len(self._moments) >= _MOST_MOMENTS:
            self._moments = self._moments[::2]
        figures = pulse.loss, pulse.rate, pulse.gradient_norm, pulse.step_seconds
        loss, rate, norm, seconds = (figure if figure is not None and isfinite(figure) else None for figure in figures)
        moment = PlotPoint(pulse.steps, pulse.when.epoch, pulse.when.step, loss, rate, norm, seconds, pulse.memory)
        self._moments.append(moment)

    def story(self, accounts: list[Account], *, updates: int, samples: int, peak_device_memory: int) -> Story:
        return Story(list(self._moments), _by_part(accounts), updates, samples, _peak_memory(), peak_device_memory)


def _by_part(accounts: list[Account]) -> list[PartFigures]:
    """Return a row for each part, as deep into the models as keeps the table short."""
    modules = [account.module for account in accounts]
    paths = {module: module.split(".") for module in modules}
    parts = {module: path[0] for module, path in paths.items()}
    for depth in range(2, min(_DEEPEST, 1 + max(map(len, paths.values()), default=0))):
        for joins_layers in (False, True):
            deeper = _parts_at(depth, paths, joins_layers=joins_layers)
            if len(set(deeper.values())) > len(set(parts.values())):
                parts = deeper
                break
    sizes: dict[str, Counter[Fate]] = defaultdict(Counter)
    for account, module in zip(accounts, modules, strict=True):
        sizes[parts[module]][account.fate] += account.size
    return [PartFigures(name, *(by_fate[fate] for fate in Fate)) for name, by_fate in sizes.items()]


def _parts_at(depth: int, paths: dict[str, list[str]], *, joins_layers: bool) -> dict[str, str]:
    """Return each module's part at that depth, or nothing if the parts are too many for the table."""
    parts = {}
    names = set()
    for module, path in paths.items():
        words = path[:depth]
        if joins_layers:
            words = ["*" if word.isdecimal() else word for word in words]
        parts[module] = ".".join(words)
        names.add(parts[module])
        if len(names) > _MOST_PARTS:
            return {}
    return parts


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
