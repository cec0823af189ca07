"""Reads the settings that the user's running code holds, and the numbers that its objects have ended up with."""

import inspect
import re
import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from conformance.watching.bounds import KEPT
from conformance.watching.measures.given import Holder, LeftAtDefault, Setting
from conformance.watching.runtime.static import (
    attributes_of,
    bases_of,
    body_of,
    class_attribute,
    class_name,
    is_a,
    is_one_of,
    module_of,
    unwrapped,
)
from conformance.watching.sensors.models import modules_of
from spec.profiling.places import is_users

_CONFIGURATION = re.compile(
    r"(?i)(^|_)(cfg|conf|config|configuration|args|opt|opts|options|h?params|hps?|hyp|hyperparam(eter)?s|settings)$"
)
_SECTION = re.compile(
    r"(?i)(train(ing|er)?|optim(izer|ization)?|solver|model|net(work)?|data(set|loader)?|loader|loss|criterion)"
    r"(_?(cfg|config|args|params|kwargs))?"
)
"""Other tables inside a configuration may be alternatives, of which the run has taken one."""
_TABLES = ("Namespace", "SimpleNamespace", "DictConfig", "AttributeDict", "EasyDict", "CfgNode", "Munch")
_PASSIVE = ("builtins", "abc", "typing", "argparse", "pydantic", "torch.nn.modules.module")
_TRAINERS = ("lightning", "lightning_fabric", "pytorch_lightning", "reference_trainer")
"""Base classes from these and from `_PASSIVE` read no settings from their objects."""
_DEPTH = 3
_MOST_ENTRIES = 512
_MOST_OBJECTS = 256


class Told:
    """Keeps names and numbers, and nothing of the program's."""

    def __init__(self) -> None:
        self.settings: dict[Setting, None] = {}
        self.held: set[tuple[str, float]] = set()
        """The attributes of modules and of the user's other objects."""
        self.defaults: dict[str, LeftAtDefault] = {}
        self.classes: set[str] = set()
        """Of the modules whose attributes are all in `held`."""
        self.files: set[str] = set()
        """Those that define the classes of these objects."""
        self._seen: set[int] = set()

    def read(self, frames: list[FrameType], call: object) -> None:
        """Read these frames, and what a trainer's call was given."""
        self._seen = set()
        for frame in frames:
            code = frame.f_code
            variables = _variables_of(frame)
            function = unwrapped(dict.get(frame.f_globals, code.co_name))
            for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                self._add(name, variables.get(name), Holder.ARGUMENT, (code.co_name,), _defaults_of(function))
            for name, value in _entries(variables):
                self._visit(value, (name,))
        for table in {id(frame.f_globals): frame.f_globals for frame in frames}.values():
            for name, value in _entries(table):
                self._add(name, value, Holder.CONSTANT, (), {})
                self._visit(value, (name,))
        own = attributes_of(call)
        trainer = attributes_of(own.get("trainer", own.get("_trainer")))
        self._visit(own.get("model"), ("self",))
        self._visit(trainer.get("datamodule"), ("self",))
        if class_attribute(type(trainer.get("args")), "per_device_train_batch_size") is not None:
            self._read_training_arguments(trainer["args"])

    def read_model(self, model: nn.Module) -> None:
        modules = [module for _, module in islice(modules_of(model), 4 * KEPT)]
        for module in modules:
            self._note_attributes(module)
        if len(self.held) < KEPT:
            self.classes.update(map(class_name, modules[:KEPT]))

    def _visit(self, value: Any, path: tuple[str, ...]) -> None:
        kind = type(value)
        is_named_so = bool(_CONFIGURATION.search(path[-1]) or (len(path) > 1 and _SECTION.fullmatch(path[-1])))
        if id(value) in self._seen or len(path) > _DEPTH or len(self._seen) >= _MOST_OBJECTS:
            return
        if is_a(value, type) or kind is ModuleType:
            if is_named_so and _is_users_own(value):
                self._read_table(value, dict(body_of(value)) if is_a(value, type) else vars(value), path)
        elif is_a(value, dict) or class_name(value) in _TABLES:
            if is_named_so or class_name(value) == "Namespace":
                self._read_table(value, _table_of(value), path)
        elif is_a(value, nn.Module) or _file_of(kind):
            self._read_object(value, path, is_named_so=is_named_so)

    def _read_table(self, holder: object, table: dict[str, Any], path: tuple[str, ...]) -> None:
        self._seen.add(id(holder))
        for name, value in _entries(table):
            self._add(name, value, Holder.CONFIGURATION, path, {})
            if _SECTION.fullmatch(name):
                self._visit(value, (*path, name))

    def _read_object(self, value: Any, path: tuple[str, ...], *, is_named_so: bool) -> None:
        kind = type(value)
        own = attributes_of(value)
        is_passive = all(_is_passive(base) for base in bases_of(kind))
        is_module = is_a(value, nn.Module)
        if is_passive and not is_module and (is_named_so or re.search("(Config|Arg(ument)?s)$", class_name(value))):
            shared = {name: item for base in bases_of(kind)[-2::-1] for name, item in _entries(dict(body_of(base)))}
            self._read_table(value, shared | dict(_entries(own)), path)
            return
        self._seen.add(id(value))
        if is_module:
            self.read_model(value)
        else:
            self._note_attributes(value)
        if not is_passive or not _file_of(kind):
            return
        defaults = _defaults_of(class_attribute(kind, "__init__"))
        for name, item in _entries(own):
            self._add(name, item, Holder.OBJECT, (class_name(value),), defaults)
            if _CONFIGURATION.search(name) and name != "_hparams":
                self._visit(item, (name,))
        for name, item in _entries(_table_of(own.get("_hparams"))):
            self._add(name, item, Holder.OBJECT, (class_name(value), "hparams"), defaults)

    def _read_training_arguments(self, arguments: object) -> None:
        for name in ("learning_rate", "weight_decay"):
            value = attributes_of(arguments).get(name)
            if _number(value) != _number(class_attribute(type(arguments), name)):
                self._add(name, value, Holder.TRAINER, (class_name(arguments),), {})

    def _note_attributes(self, owner: object) -> None:
        own = attributes_of(owner)
        file = _file_of(type(owner))
        defaults = _defaults_of(class_attribute(type(owner), "__init__")) if file else {}
        if file:
            self.files.add(file)
        for name, value in (*_entries(own), *_entries(_table_of(own.get("_hparams")))):
            number = _number(value)
            if number is not None and len(self.held) < KEPT:
                self.held.add((name, number))
                if defaults.get(name) == number:
                    self.defaults.setdefault(name, LeftAtDefault(class_name(owner), number))

    def _add(self, name: str, value: Any, holder: Holder, path: tuple[str, ...], defaults: dict[str, float]) -> None:
        is_text = type(value) is str
        number = _is_on(value) if is_text else _number(value)
        if len(self.settings) < KEPT and (number is not None or holder is Holder.CONFIGURATION):
            is_a_default = number is not None and defaults.get(name) == number
            self.settings[Setting(name, number, holder, path, is_text, is_a_default)] = None


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a function's variables, and leave no copy of them behind."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or "locals" in code.co_names:
        return {}  # To look would change what `locals()` has given the program.
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 the frame keeps this copy, and with it a batch or a graph. A debugger writes it back.
    if type(snapshot) is dict and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def _entries(table: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in list(islice(dict.items(table), _MOST_ENTRIES)):
        if type(name) is str and name.isidentifier() and not name.startswith("_"):
            yield name, value


def _table_of(value: Any) -> dict[str, Any]:
    if is_a(value, dict):
        return dict(_entries(value))
    own = attributes_of(value)
    if class_name(value) != "DictConfig":
        return own
    nodes = dict(_entries(own["_content"])) if type(own.get("_content")) is dict else {}
    return {name: attributes_of(node).get("_val", node) for name, node in nodes.items()}


def _number(value: Any) -> float | None:
    is_plain = is_one_of(type(value), bool, int, float) and abs(value) < 2**63
    return value if is_plain else None


def _is_on(text: str) -> bool:
    return text.lower() not in ("", "no", "none", "false", "off", "0", "n", "f")


def _defaults_of(function: Any) -> dict[str, float]:
    function = unwrapped(function)
    if type(function) is not FunctionType:
        return {}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)) | (function.__kwdefaults__ or {})
    return {name: number for name, value in given.items() if (number := _number(value)) is not None}


def _file_of(kind: type) -> str:
    """Return the user's file that defines a class, or an empty text for a library's class."""
    if module_of(kind).partition(".")[0] in ("builtins", "torch", "numpy"):
        return ""
    methods = (unwrapped(value) for value in body_of(kind).values() if type(value) is FunctionType)
    files = [method.__code__.co_filename for method in methods if type(method) is FunctionType]
    files = [file for file in files if not file.startswith("<")]  # A dataclass has methods without a file.
    home = attributes_of(sys.modules.get(module_of(kind))).get("__file__")
    return next((file for file in (*files, home) if type(file) is str and is_users(file)), "")


def _is_users_own(value: Any) -> bool:
    if is_a(value, type):
        return bool(_file_of(value)) and all(map(_is_passive, bases_of(value)))
    file = vars(value).get("__file__")
    return type(file) is str and is_users(file)


def _is_passive(kind: type) -> bool:
    module = module_of(kind)
    return module in _PASSIVE or module.partition(".")[0] in (*_PASSIVE, *_TRAINERS) or bool(_file_of(kind))
