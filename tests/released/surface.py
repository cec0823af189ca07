"""The public names, signatures, command-line flags and check ids, as plain data."""

import contextlib
import importlib
import inspect
import io
import re

from pydantic import BaseModel

import reference_trainer as L

_PACKAGES = ("spec", "conformance", "reference_trainer")


def members(kind):
    """The public members of a class that this project defines, and not torch or pydantic."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0].strip("_") in _PACKAGES]
    names = {name for base in ours for name in vars(base) if not name.startswith(("_", "model_"))}
    return sorted(names | set(kind.model_fields if issubclass(kind, BaseModel) else ()))


def describe(dotted):
    """The parameters of a callable, and `None` for anything else. Raises if the name is missing."""
    path, _, attributes = dotted.partition(":")
    found = importlib.import_module(path)
    for name in attributes.split("."):
        if name in getattr(found, "model_fields" if inspect.isclass(found) else "", ()):
            return None
        if inspect.isclass(found):
            static = inspect.getattr_static(found, name)
            if isinstance(static, property) or inspect.isdatadescriptor(static):
                return None
        found = getattr(found, name)
    if not (inspect.isroutine(found) or inspect.isclass(found)):
        return None
    try:
        parameters = inspect.signature(found).parameters.values()
    except ValueError:
        return None
    return [[each.name, each.kind.name, _default(each)] for each in parameters]


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    return repr(parameter.default) if isinstance(parameter.default, str | int | float | None) else "..."


def breaks(released, current):
    """Why a call that fits the `released` parameters might not fit the `current` ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    problems = []
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            problems += [] if any(each[1] == kind for each in current) else [f"*{name} is gone"]
        elif name not in now:
            problems.append(f"{name} is gone")
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            problems.append(f"{name} has moved")
        elif default not in (None, now[name][2]):
            problems.append(f"{name} has another default")
    old = {name for name, _, _ in released}
    added = [name for name, kind, default in current if name not in old and not (default or kind.startswith("VAR_"))]
    return problems + [f"{name} is new and required" for name in added]


def instance_attributes():
    callbacks = L.callbacks
    objects = (
        L.Trainer(logger=False),
        L.DataFetcher(),
        L.CombinedLoader([range(1)]),
        callbacks.ModelCheckpoint(),
        callbacks.EarlyStopping("loss"),
        callbacks.LearningRateMonitor(),
    )
    return {type(each).__name__: [name for name in dir(each) if not name.startswith("_")] for each in objects}


def flags(command):
    """Those in the help of a command such as `conformance run`."""
    package, *words = command.split()
    main = importlib.import_module("conformance.cli" if package == "conformance" else f"{package}.__main__").main
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return sorted(set(re.findall(r"^  (-[-\w]+)", printed.getvalue(), re.MULTILINE)))


def check_ids(*options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        importlib.import_module("conformance.cli").main(["list", *options])
    return re.findall(r"^(\w+/\S+)", printed.getvalue(), re.MULTILINE)
