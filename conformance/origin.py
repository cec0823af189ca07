"""Tells a hook that the trainer called from one that its adapter made up."""

from __future__ import annotations

import sys
from enum import Enum, auto
from types import CodeType, FrameType

from conformance.adapter import AdapterError
from conformance.scenario import is_a_step
from spec import Site

# Code that only passes a call on, as decorators and `nn.Module.__call__` do.
_GO_BETWEENS = sys.stdlib_module_names | {"torch", "conformance"}
_RUNNER = "conformance.runner"


class _Author(Enum):
    GO_BETWEEN = auto()
    ADAPTER = auto()
    ADAPTERS_FILE = auto()
    """In the adapter's file but outside its class: a helper, or a trainer that shares the file."""
    TRAINER = auto()


class Origins:
    """Looks at the stack under each hook of one scenario."""

    def __init__(self, adapter_class: type) -> None:
        self._classes = [each for each in adapter_class.__mro__ if each.__module__ not in sys.stdlib_module_names]
        self._authors: dict[CodeType, _Author] = {}
        self._callers: list[tuple[str, set[_Author]]] = []
        self._called_by_adapter: dict[FrameType, dict[str, bool]] = {}

    def note(self, site: Site) -> None:
        authors: set[_Author] = set()
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__name__") != _RUNNER and _Author.TRAINER not in authors:
            author = self._author(frame)
            if author is _Author.ADAPTER and authors <= {_Author.GO_BETWEEN}:
                self._called_by_adapter.setdefault(frame, {})[str(site)] = is_a_step(site.hook)
            authors.add(author)
            frame = frame.f_back
        self._callers.append((str(site), authors))

    def is_adapter(self, frame: FrameType) -> bool:
        return self._author(frame) is _Author.ADAPTER

    def check(self) -> None:
        trainer_is_elsewhere = any(_Author.TRAINER in authors for _, authors in self._callers)
        needed = _Author.TRAINER if trainer_is_elsewhere else _Author.ADAPTERS_FILE
        for site, authors in self._callers:
            if needed not in authors:
                raise AdapterError(
                    f"The adapter called {site} itself, with no code of the trainer under it. "
                    "Hand the hook to the trainer to call, or take it out of `hooks`."
                )
        for frame, sites in self._called_by_adapter.items():
            if any(sites.values()) and not all(sites.values()):
                made_up = next(site for site, is_step in sites.items() if not is_step)
                raise AdapterError(
                    f"The adapter's `{frame.f_code.co_name}` calls {made_up} beside the step, so that is not the "
                    "trainer's doing. Give it to an event of the trainer's own, or take it out of `hooks`."
                )

    def _author(self, frame: FrameType) -> _Author:
        code = frame.f_code
        if code not in self._authors:
            module = frame.f_globals.get("__name__", "")
            neighbours = [each for each in self._classes if each.__module__ == module]
            if any(code.co_qualname.startswith(f"{each.__qualname__}.") for each in neighbours):
                self._authors[code] = _Author.ADAPTER
            elif neighbours:
                self._authors[code] = _Author.ADAPTERS_FILE
            else:
                is_go_between = module.partition(".")[0] in _GO_BETWEENS
                self._authors[code] = _Author.GO_BETWEEN if is_go_between else _Author.TRAINER
        return self._authors[code]
