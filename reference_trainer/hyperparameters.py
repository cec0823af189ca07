"""Remembers the arguments that a module or a datamodule was built with."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, ClassVar

configuration: ContextVar[dict[str, Any] | None] = ContextVar("configuration", default=None)
"""While `LightningCLI` builds an object: its entries in the configuration, saved in place of its arguments."""
BUILDER_KEY, CLASS_KEY = "_instantiator", "_class_path"
"""The entries by which `LightningCLI` notes what has built the object, and its class."""


class _Dict(dict[str, Any]):
    """Python lets `replace_lightning` add Fabric's class as a base only beside a base that is not built in."""


class AttributeDict(_Dict):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name!r}, only {list(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)  # torch's `weights_only` fills in no subclass of dict, but may build one.


class HasHyperparameters:
    CHECKPOINT_HYPER_PARAMS_KEY: ClassVar[str]
    CHECKPOINT_HYPER_PARAMS_NAME: ClassVar[str]
    CHECKPOINT_HYPER_PARAMS_TYPE: ClassVar[str]

    # Class-level defaults, because subclasses often save their arguments before `super().__init__()`, or never call it.
    _hparams: Any = None
    _hparams_initial: Any = AttributeDict()
    _hparams_name: str | None = None
    _log_hyperparams = False

    @property
    def hparams(self) -> Any:
        """What `save_hyperparameters` saved, by key or by attribute. Changes to it go into checkpoints."""
        if self._hparams is None:
            self._hparams = AttributeDict()
        return self._hparams

    @property
    def hparams_initial(self) -> Any:
        """A copy of `hparams` as it was saved. Loggers get this one."""
        return copy.deepcopy(self._hparams_initial)

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, frame: FrameType | None = None, logger: bool = True
    ) -> None:
        """Call this in `__init__` to keep its arguments in `hparams`, in checkpoints and in the loggers.

        Args:
            args: Nothing, for all the arguments; the names of some; or one dict or `Namespace` to keep instead.
            ignore: Arguments to leave out, also where a base class has saved them.
            frame: The frame of `__init__`, if it is not on the stack.
            logger: Whether the loggers get them.
        """
        ignored = {ignore} if isinstance(ignore, str) else set(ignore or ())
        frame = frame or inspect.currentframe()
        configured = configuration.get()
        given = _init_arguments(self, frame) if configured is None or _is_inner(self, frame) else configured
        if all(isinstance(each, str) for each in args):
            if unknown := [name for name in args if name not in given]:
                raise ValueError(f"`save_hyperparameters` got {unknown}, but `__init__` has only {list(given)}.")
            values: Any = {name: given[name] for name in args or given}
            self._hparams_name = "kwargs"
        else:
            values = vars(args[0]) if isinstance(args[0], Namespace) else args[0]
            if len(args) > 1 or not isinstance(values, MutableMapping):
                raise ValueError(
                    f"`save_hyperparameters` got {args!r:.100}. Pass names of arguments, or one dict or `Namespace`."
                )
            self._hparams_name = next((name for name in given if _is_same(given[name], args[0])), self._hparams_name)

        self._set_hparams(values)
        self.remove_ignored_hparams(ignored)
        self._hparams_initial = copy.deepcopy(self.hparams)
        self._log_hyperparams = logger

    def remove_ignored_hparams(self, ignore_list: Iterable[str]) -> None:
        for name in set(ignore_list).intersection(self.hparams):
            del self.hparams[name]

    def _set_hparams(self, hp: Any) -> None:
        values = vars(hp) if isinstance(hp, Namespace) else hp
        if isinstance(values, dict) and isinstance(self.hparams, dict):
            self.hparams.update(values)
        else:
            self._hparams = values  # A configuration library's own mapping keeps its features.


def initial_hyperparameters(owner: HasHyperparameters) -> Any:
    """Return `hparams_initial` without copying it, which could be a whole network. Do not change the result."""
    return owner._hparams_initial  # noqa: SLF001


def logs_hyperparameters(owner: HasHyperparameters) -> bool:
    return owner._log_hyperparams  # noqa: SLF001


def argument_name(owner: HasHyperparameters) -> str | None:
    """The argument of `__init__` that held them all, or "kwargs"."""
    return owner._hparams_name  # noqa: SLF001


def _is_same(argument: Any, saved: Any) -> bool:
    return argument is saved or (isinstance(argument, Mapping | Namespace) and argument == saved)


def _init_arguments(owner: Any, frame: FrameType | None) -> dict[str, Any]:
    """The arguments of each `__init__` that is building `owner`. A subclass's win, since loading calls that one."""
    if dataclasses.is_dataclass(owner):
        return {each.name: getattr(owner, each.name) for each in dataclasses.fields(owner) if each.init}
    found: dict[str, Any] = {}
    for built, (names, _, keywords, values) in _under_construction(frame):
        if built is owner:
            found |= {name: values[name] for name in names[1:] if name in values}
            found |= values.get(keywords or "", {})
    return found


def _is_inner(owner: Any, frame: FrameType | None) -> bool:
    return any(built is not owner and isinstance(built, HasHyperparameters) for built, _ in _under_construction(frame))


def _under_construction(frame: FrameType | None) -> Iterator[tuple[Any, inspect.ArgInfo]]:
    """The `self` and the arguments of each `__init__` on the stack, from the innermost."""
    while frame is not None:
        if frame.f_code.co_name == "__init__" and (call := inspect.getargvalues(frame)).args:
            yield call.locals.get(call.args[0]), call
        frame = frame.f_back
