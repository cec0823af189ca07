"""Finds the torch modules of a run: the module's, and those that the datamodule and callbacks have as attributes."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from reference_trainer._session import Session
from spec import Owner

_CONTAINERS = (dict, list, tuple)


def owned_modules(session: Session) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once, with a name that is the same at every start of the program."""
    seen: set[nn.Module] = set()
    yield from session.module.named_modules(seen)
    for host in session.hooks.hosts(Owner.MODULE, Owner.DATAMODULE, Owner.CALLBACK):
        for attribute, value in list(vars(host.instance).items()):
            may_hold_modules = value if type(value) in _CONTAINERS else isinstance(value, nn.Module)
            if not may_hold_modules or attribute == "_modules":  # That is torch's own table of submodules.
                continue
            for key, member in _modules_in(value):
                owner = "" if host.owner is Owner.MODULE else host.name
                yield from member.named_modules(seen, f"<{owner}>.{attribute}{key}")


def _modules_in(value: Any) -> Iterator[tuple[str, nn.Module]]:
    """Yield the value if it is a module, or else the modules in a plain list or dict of them."""
    if isinstance(value, nn.Module):
        yield "", value
    elif type(value) in _CONTAINERS:
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(member, nn.Module):
                return
            yield f".{key}", member
