"""Renders the hook reference."""

from spec.generate.interfaces import parameter_list
from spec.model import Calling, Hook, LoggingOptions, Site
from spec.registry import Registry
from spec.tree import HookCall, Node, Sequence, When, calls

NOTICE = "<!-- Generated from the registry of trainer-hookspec: do not edit. -->"
_CALLING = {
    Calling.BROADCAST: "{}, in that order",
    Calling.PROVIDER: "the first of {} that overrides it",
    Calling.EACH: "{}, each on its own",
}


def _anchor(hook: Hook) -> str:
    return f"[`{hook.key}`](#{hook.key.replace('.', '')})"


def _option(name: str, allowed: tuple[bool, ...], default: bool) -> str:
    return f"`{name}` defaults to `{default}`" if len(allowed) > 1 else f"`{name}` is always `{default}`"


def _logging(options: LoggingOptions | None) -> str:
    if options is None:
        return "forbidden"
    on_step = _option("on_step", options.allowed_on_step, options.default_on_step)
    return f"{on_step}; {_option('on_epoch', options.allowed_on_epoch, options.default_on_epoch)}"


def _place(path: tuple[Node, ...]) -> str:
    """The innermost named part of the lifecycle around a call, and what narrows it down from there."""
    words: list[str] = []
    for node in path:
        if isinstance(node, Sequence):
            words = [node.label]
        elif isinstance(node, HookCall):
            words.append(f"inside `{node.hook}`")
        elif isinstance(node, When):
            words.append(f"if {node.condition}")
        elif node.kind == "repeat":
            words.append(f"each {node.each}")
    return ", ".join(words)


def _when(registry: Registry, hook: Hook) -> str:
    if hook in registry.custom_hooks():
        return f"wherever it is called by name, in {f'a run with the {hook.stage} stage' if hook.stage else 'any run'}"
    entry_points: dict[str, dict[str, None]] = {}
    for tree in registry.lifecycle:
        for call, path in calls(tree):
            if call.hook == hook.key:
                entry_points.setdefault(_place(path).removeprefix(tree.label + ", "), {})[tree.label] = None
    places = [
        ", ".join(f"`{label}`" for label in labels) + ("" if place in labels else f": {place}")
        for place, labels in entry_points.items()
    ]
    return "<br>".join(places) or "on its event, at any point"


def _section(registry: Registry, hook: Hook) -> str:
    sites = [Site(owner, hook) for owner in hook.owners]
    signatures = [
        f"def {hook.name}({', '.join(parameter_list(site))}) -> {hook.returns}  # {site.owner}" for site in sites
    ]
    owners = ", ".join(hook.owners)
    rows = [f"`[{owner.label}]<class>.{hook.name}`" for owner in hook.owners]
    facts = {
        "Owners": _CALLING[hook.calling].format(owners) if len(sites) > 1 else owners,
        "Runs in": _when(registry, hook),
        "Profiler row": ", ".join(rows) if hook.profiled else "none",
        "`self.log`": _logging(hook.logging),
        "Level": ", ".join(dict.fromkeys(hook.level_for(owner) for owner in hook.owners))
        if len({hook.level_for(owner) for owner in hook.owners}) == 1
        else ", ".join(f"{hook.level_for(owner)} ({owner})" for owner in hook.owners),
    }
    if hook.phase:
        facts["Phase"] = hook.phase
    if omittable := [f"`{parameter.name}`" for parameter in hook.parameters if parameter.omittable]:
        facts["May leave out"] = ", ".join(omittable)
    if hook.by_name:
        facts["Passed by name"] = ", ".join(f"`{name}`" for name in hook.by_name)
    table = ["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())]
    doc = hook.doc.replace("<", "&lt;")  # A user's own text must not become markup.
    return "\n".join([f"### {hook.key}", "", doc, "", "```python", *signatures, "```", "", *table, ""])


def render_reference(registry: Registry) -> str:
    removed = [
        f"| `{hook.name}` | {', '.join(hook.owners)} | {hook.replacement} | "
        + ("error |" if hook.refused_in else "warning |")
        for hook in registry.removed
    ]
    return "\n".join(
        [
            NOTICE,
            "# Hook reference",
            "",
            f"Version {registry.version} of the contract. [The lifecycle](lifecycle.md) shows the order of the hooks;",
            "[registry.json](registry.json) holds the same facts as data, with a [schema](registry.schema.json).",
            "A hook may leave out `dataloader_idx` only while its stage has one loader.",
            "",
            " · ".join(_anchor(hook) for hook in registry.hooks),
            "",
            "## Hooks",
            "",
            *(_section(registry, hook) for hook in registry.hooks),
            "## Removed hooks",
            "",
            "Lightning 1.x called these; 2.x does not. The last column is how the reference trainer reacts to one.",
            "",
            "| Hook | Owners | Use instead | Reaction |",
            "|---|---|---|---|",
            *removed,
            "",
        ]
    )
