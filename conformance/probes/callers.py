"""Tells a hook that the trainer called from one that its adapter made up."""

import inspect
import sys
import threading
import traceback
from enum import Enum, auto
from types import CodeType, FrameType

from conformance.contract import AdapterError
from spec import Site

# Code that only passes a call on, as decorators and `nn.Module.__call__` do.
_WRAPPER_PACKAGES = sys.stdlib_module_names | {"torch", "conformance"}


class _Author(Enum):
    """Whose code a frame runs."""

    WRAPPER = auto()
    ADAPTER = auto()
    ADAPTERS_FILE = auto()
    """In the adapter's file but outside its class: a helper, or a trainer that shares the file."""
    TRAINER = auto()


class Callers:
    """Looks at the stack under each hook of one scenario, as far as the first frame of the module `outermost`."""

    def __init__(self, adapter_class: type, outermost: str) -> None:
        self._outermost = outermost
        self._classes = [cls for cls in adapter_class.__mro__ if hasattr(cls, "describe")]
        self._authors: dict[CodeType, _Author] = {}
        self._callers: list[tuple[Site, set[_Author]]] = []
        self._called_from: dict[FrameType, dict[str, bool]] = {}
        self._thread = threading.current_thread()

    def on_another_thread(self) -> bool:
        return threading.current_thread() is not self._thread

    def note(self, site: Site) -> None:
        """Remember whose code is under this call of a hook, up to the first frame of the trainer's."""
        if self.on_another_thread():
            return  # Its stack does not show who handed it the work.
        authors: set[_Author] = set()
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") != self._outermost and _Author.TRAINER not in authors:
            author = self._author(frame)
            if author in (_Author.ADAPTER, _Author.ADAPTERS_FILE) and authors <= {_Author.WRAPPER}:
                # This is the adapter's frame that is nearest to the hook.
                self._called_from.setdefault(frame, {})[str(site)] = site.hook.is_step
            authors.add(author)
            frame = frame.f_back
        self._callers.append((site, authors))

    def is_adapters_typo(self, error: BaseException) -> bool:
        """Return whether the error is a slip in the adapter's own code, and so not the trainer's."""
        if not isinstance(error, AttributeError | KeyError | NameError | TypeError):
            return False
        # A function that is called with the wrong arguments has no frame, but the message names it.
        if isinstance(error, TypeError) and str(error).startswith(self._prefixes(self._classes)):
            return True
        authors = [self._author(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
        return authors[-1] is _Author.ADAPTER or (authors[-1] is _Author.ADAPTERS_FILE and _Author.TRAINER in authors)

    def check(self) -> None:
        """Raise if a hook had no code of the trainer under it, or the adapter called one beside a step."""
        steps = [authors for site, authors in self._callers if site.hook.is_step]
        # A trainer that shares the adapter's file cannot be told from it, so that file then counts as the trainer.
        trainer_is_elsewhere = bool(steps) and all(_Author.TRAINER in authors for authors in steps)
        trainers = {_Author.TRAINER} if trainer_is_elsewhere else {_Author.TRAINER, _Author.ADAPTERS_FILE}
        for site, authors in self._callers:
            if not authors & trainers:
                raise AdapterError(
                    f"The adapter called {site} itself, with no code of the trainer under it. "
                    "Hand the hook to the trainer to call, or take it out of `hooks`."
                )
        for frame, sites in self._called_from.items():
            if self._author(frame) not in trainers and any(sites.values()) and not all(sites.values()):
                made_up = next(site for site, is_step in sites.items() if not is_step)
                raise AdapterError(
                    f"The adapter's `{frame.f_code.co_name}` calls {made_up} beside the step, so that is not the "
                    "trainer's doing. Give it to an event of the trainer's own, or take it out of `hooks`."
                )

    @staticmethod
    def _prefixes(classes: list[type]) -> tuple[str, ...]:
        return tuple(f"{cls.__qualname__}." for cls in classes)

    def _author(self, frame: FrameType) -> _Author:
        """Return whose code the frame runs."""
        code = frame.f_code
        if code not in self._authors:
            module = frame.f_globals.get("__name__", "")
            neighbours = [cls for cls in self._classes if cls.__module__ == module]
            if code.co_qualname.startswith(self._prefixes(neighbours)):
                self._authors[code] = _Author.ADAPTER
            elif neighbours:
                self._authors[code] = _Author.ADAPTERS_FILE
            else:
                is_wrapper = module.partition(".")[0] in _WRAPPER_PACKAGES
                self._authors[code] = _Author.WRAPPER if is_wrapper else _Author.TRAINER
        return self._authors[code]
