"""Renders the lifecycle as tree diagrams: one for each entry point and each named part."""

from collections.abc import Iterator

from spec.generate.reference_page import NOTICE
from spec.registry import Registry
from spec.tree import HookCall, Node, Repeat, Sequence, Unordered, When


def _caption(registry: Registry, node: Node) -> str:
    match node:
        case HookCall():
            hook = registry.hook(node.hook)
            owners = ", ".join([node.owner] if node.owner else hook.owners)
            return hook.key if hook.key != hook.name else f"{hook.name}  [{owners}]"
        case Sequence():
            return f"→ {node.label}"
        case Repeat():
            return f"for each {node.each}:"
        case When():
            return f"if {node.condition}:"
        case Unordered():
            return "in any order:"


def _branches(registry: Registry, parent: Node, indent: str = "") -> Iterator[str]:
    for position, node in enumerate(parent.body, start=1):
        last = position == len(parent.body)
        yield indent + ("└─ " if last else "├─ ") + _caption(registry, node)
        if not isinstance(node, Sequence):
            yield from _branches(registry, node, indent + ("   " if last else "│  "))


def _named_parts(parent: Node) -> Iterator[Sequence]:
    for node in parent.body:
        if isinstance(node, Sequence):
            yield node
        yield from _named_parts(node)


def render_lifecycle(registry: Registry) -> str:
    parts = {part.label: part for tree in registry.lifecycle for part in _named_parts(tree)}
    events = ", ".join(f"`{hook.key}`" for hook in registry.hooks if hook.event_driven)
    lines = [
        NOTICE,
        "# Lifecycle",
        "",
        "Read each diagram from the top. A hook drawn under another runs inside it, and `→` leads to the diagram of",
        f"that name. [The hook reference](hooks.md) describes each hook. With no fixed place: {events}.",
    ]
    for heading, trees in (("Entry points", registry.lifecycle), ("Parts", tuple(parts.values()))):
        lines += ["", f"## {heading}"]
        for tree in trees:
            lines += ["", f"### {tree.label}", "", "```text", tree.label, *_branches(registry, tree), "```"]
    return "\n".join(lines) + "\n"
