"""Renders the typed base classes, already in the form that `ruff format` gives."""

import textwrap

from spec.model import Default, Hook, Owner, Site
from spec.registry import Registry

_WIDTH = 120
_HEADER = '''\
"""Typed base classes for each owner. Generated from the registry by `tox -e docs`: do not edit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from pathlib import Path

    import torch
    from torch import Tensor
    from torch.optim import Optimizer
'''


def parameter_list(site: Site) -> list[str]:
    """The source text of each parameter of a method, `self` first."""
    declared = [
        f"{parameter.name}: {parameter.annotation}" + (f" = {parameter.default}" if parameter.optional else "")
        for parameter in site.hook.parameters_for(site.owner)
    ]
    return ["self", *declared, *(["*args: Any", "**kwargs: Any"] if site.hook.forwards_extras else [])]


def _definition(site: Site) -> list[str]:
    parameters = parameter_list(site)
    if site.hook.via_strategy and any(parameter.omittable for parameter in site.hook.parameters):
        # Steps come in several shapes, and a type checker has to accept an override in any of them.
        parameters = ["self", "*args: Any", "**kwargs: Any"]
    opening, joined, closing = f"    def {site.hook.name}(", ", ".join(parameters), f") -> {site.hook.returns}:"
    if len(opening + joined + closing) <= _WIDTH:
        return [opening + joined + closing]
    inner = [joined] if len(joined) + 8 <= _WIDTH else [f"{parameter}," for parameter in parameters]
    return [opening, *(f"        {line}" for line in inner), f"    {closing}"]


def _docstring(text: str) -> list[str]:
    indent = " " * 8
    if len(text) + 14 <= _WIDTH:
        return [f'{indent}"""{text}"""']
    lines = textwrap.wrap(text, _WIDTH - 14)
    return [f'{indent}"""{lines[0]}', *(indent + line for line in lines[1:]), f'{indent}"""']


def _body(hook: Hook) -> list[str]:
    match hook.default:
        case Default.NOTHING:
            return [] if hook.returns == "None" else ["        return None"]
        case Default.PASS_THROUGH:
            return [f"        return {hook.parameters[0].name}"]
        case Default.EMPTY_DICT:
            return ["        return {}"]
        case Default.BUILT_IN | Default.REQUIRED:
            return [f'        raise NotImplementedError(f"{{type(self).__name__}} does not define `{hook.name}`.")']


def _owner_class(registry: Registry, owner: Owner) -> str:
    lines = [f"class {owner.label}Hooks:", f'    """The hooks of a {owner}."""']
    for site in registry.sites(owner):
        lines += ["", *_definition(site), *_docstring(site.hook.doc), *_body(site.hook)]
    return "\n".join(lines) + "\n"


def _calls_class(registry: Registry) -> str:
    lines = ["class HookCalls:", '    """What a dispatcher offers: one callable for each hook, whoever owns it."""', ""]
    lines += [f"    {hook.attribute}: Callable[..., {hook.returns}]" for hook in registry.hooks]
    return "\n".join(lines) + "\n"


def render_interfaces(registry: Registry) -> str:
    return "\n\n".join([_HEADER, *(_owner_class(registry, owner) for owner in Owner), _calls_class(registry)])
