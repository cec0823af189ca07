"""Reads the nodes of autograd's graph. No hook of the user's runs, and no saved tensor is computed again."""

from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

from conformance.watching.runtime.static import class_name, is_a, module_of
from conformance.watching.runtime.tensors import readable
from conformance.watching.runtime.torch_private import NODE_NUMBER, RAW_SAVED, RESULTS, SAVED, without_overrides

Node = Any
LEAF = "AccumulateGrad"


def nodes_of(tensors: Iterable[object]) -> list[Node]:
    """Return the nodes that made those of these values that are tensors with a graph."""
    with without_overrides():
        nodes = [torch.Tensor.grad_fn.__get__(tensor) for tensor in tensors if is_a(tensor, torch.Tensor)]  # type: ignore[union-attr]
    return [node for node in nodes if node is not None]


def inputs_of(node: Node) -> list[Node | None]:
    return [inner for inner, _ in node.next_functions]


def walk(roots: Iterable[Node], limit: int) -> list[Node]:
    """Return up to `limit` nodes, the nearest to the roots first."""
    found = dict.fromkeys(roots)
    waiting = deque(found)
    while waiting and len(found) < limit:
        for inner in inputs_of(waiting.popleft()):
            if inner is not None and inner not in found:
                found[inner] = None
                waiting.append(inner)
    return list(found)


def is_torchs(node: Node) -> bool:
    """Return False for the node of an `autograd.Function`, whose attributes are the user's."""
    return module_of(type(node)) == "builtins"


def kind_of(node: Node) -> str:
    """Return the operation's name, such as `LogSoftmax`."""
    return class_name(node).partition("Backward")[0]


def number_of(node: Node) -> int:
    """Return what a node is known by, without keeping its graph alive."""
    return int(getattr(node, NODE_NUMBER)())


def result_shape(node: Node) -> tuple[int, ...] | None:
    """Return the shape of what the operation gave, if that was one dense tensor."""
    results: Any = getattr(node, RESULTS, ())
    if len(results) != 1 or results[0].is_nested_tensor:
        return None
    return tuple(results[0].shape)


def setting(node: Node, name: str) -> int | None:
    """Return a whole number that the operation was given, such as its `dim`."""
    value = getattr(node, SAVED + name, None)
    if type(value) is not int:
        return None
    return value - 2**64 if value >= 2**63 else value  # Torch gives a negative one without its sign.


def saved(node: Node, name: str) -> torch.Tensor | None:
    """Return a tensor that the operation has kept for the backward pass, unless a hook has packed it away."""
    try:
        raw = getattr(node, RAW_SAVED + name)
        tensor: Any = raw.data if raw.unpack_hook is None else None
    except (AttributeError, RuntimeError):  # It has none, it was freed, or this release of torch does not show it.
        return None
    return readable(tensor) if is_a(tensor, torch.Tensor) else None


def saved_names(node: Node) -> tuple[str, ...]:
    return _saved_names(type(node)) if is_torchs(node) else ()  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    names = [name.removeprefix(RAW_SAVED) for name in dir(kind) if name.startswith(RAW_SAVED)]
    return tuple(sorted(names, key=lambda name: name.startswith("result")))
