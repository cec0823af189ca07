"""The registry: every record, validated against the others and the lifecycle."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from spec.component_hooks import COMPONENT_HOOKS
from spec.hooks import USER_HOOKS
from spec.lifecycle import LIFECYCLE
from spec.model import Calling, Default, Hook, Owner, Record, RemovedHook, Site
from spec.removed import REMOVED_HOOKS
from spec.spelling import did_you_mean
from spec.tree import Sequence, calls

CUSTOM_FIELDS = (
    *("name", "doc", "owners", "parameters", "returns"),
    *("calling", "default", "profiled", "phase", "logging", "level", "stage"),
)
_CONTEXT_PARAMETERS = ("self", "trainer", "pl_module")


class Registry(Record):
    """The contract between a trainer and the code that hooks into it."""

    format: Literal[1] = Field(default=1, description="The version of this layout.")
    version: str = Field(description="The version of the contract.")
    hooks: tuple[Hook, ...]
    removed: tuple[RemovedHook, ...] = ()
    lifecycle: tuple[Sequence, ...] = Field(description="One tree for each entry point, labelled with its name.")

    @model_validator(mode="after")
    def _has_no_duplicates(self) -> Self:
        removed = [f"{owner}.{hook.name}" for hook in self.removed for owner in hook.owners]
        for names in ([hook.attribute for hook in self.hooks], [*map(str, self.sites()), *removed]):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"declared more than once: {', '.join(repeated)}")
        return self

    @model_validator(mode="after")
    def _references_resolve(self) -> Self:
        keys = {hook.key for hook in self.hooks}
        for hook in self.hooks:
            if hook.replaced_by and hook.replaced_by not in keys:
                raise ValueError(f"{hook.key} is replaced by {hook.replaced_by}, which is not declared")
            if hook.via_strategy and f"strategy.{hook.name}" not in keys:
                raise ValueError(f"{hook.key} runs via strategy.{hook.name}, which is not declared")
        return self

    @model_validator(mode="after")
    def _lifecycle_places_every_hook(self) -> Self:
        by_key = {hook.key: hook for hook in self.hooks}
        placed: set[tuple[Owner, str]] = set()
        for tree in self.lifecycle:
            for call, _ in calls(tree):
                if call.hook not in by_key:
                    raise ValueError(f"the lifecycle of {tree.label} places {call.hook}, which is not declared")
                owners = by_key[call.hook].owners
                if call.owner and call.owner not in owners:
                    raise ValueError(f"the lifecycle calls {call.hook} on the {call.owner}, which does not own it")
                placed.update((owner, call.hook) for owner in owners if call.owner in (None, owner))
        for site in self.sites():
            if not site.hook.event_driven and (site.owner, site.hook.key) not in placed:
                raise ValueError(f"{site} has no place in the lifecycle: give it one, or set event_driven")
        return self

    def hook(self, key: str) -> Hook:
        """Return the record with this key, such as `training_step` or `strategy.backward`."""
        for hook in self.hooks:
            if hook.key == key:
                return hook
        raise KeyError(f"No hook {key!r} is declared.{did_you_mean(key, (hook.key for hook in self.hooks))}")

    def sites(self, owner: Owner | None = None) -> list[Site]:
        """Return every hook on every owner that has it, or on one owner."""
        every_site = (Site(its_owner, hook) for hook in self.hooks for its_owner in hook.owners)
        return [site for site in every_site if owner in (None, site.owner)]

    def with_hook(self, key: str, /, **changes: Any) -> Registry:
        """Return a validated copy in which one record has other field values."""
        old = self.hook(key)
        new = Hook(**{**dict(old), **changes})
        return Registry(**{**dict(self), "hooks": tuple(new if hook is old else hook for hook in self.hooks)})

    def extended(self, *hooks: Hook) -> Registry:
        """Return a validated copy with more hooks. Users' code calls those by name, outside the lifecycle."""
        for hook in hooks:
            try:
                self.check_custom(hook)
            except ValueError as error:
                raise ValueError(f"{hook.name} cannot be added. {error}.") from None
        added = (hook.model_copy(update={"event_driven": True}) for hook in hooks)
        return Registry(**{**dict(self), "hooks": (*self.hooks, *added)})

    def custom_hooks(self) -> tuple[Hook, ...]:
        """Return the hooks that the standard registry does not have."""
        return tuple(hook for hook in self.hooks if hook.key not in STANDARD_KEYS)

    def check_custom(self, hook: Hook) -> None:
        """Raise a `ValueError` that names the field, if the hook could not be added."""
        if any(hook.name in (known.name, known.attribute) for known in self.hooks):
            raise ValueError("`name`: the registry has that hook already")
        if any(hook.name == removed.name for removed in self.removed):
            raise ValueError("`name`: that was a hook in Lightning 1.x; choose another")
        _check_owners_and_calling(hook)
        _check_signature(hook)
        if hook.logging and hook.stage == "predict":
            raise ValueError("`logging`: nothing can be logged in the predict stage")
        reserved = [name for name in Hook.model_fields if name not in (*CUSTOM_FIELDS, "event_driven")]
        if changed := [name for name in reserved if getattr(hook, name) != Hook.model_fields[name].default]:
            raise ValueError(f"`{'`, `'.join(changed)}`: only the standard hooks can set that")


def _check_owners_and_calling(hook: Hook) -> None:
    is_provider = hook.calling is Calling.PROVIDER
    if any(owner.is_component for owner in hook.owners):
        raise ValueError("`owners`: choose from module, datamodule and callback")
    if is_provider and Owner.CALLBACK in hook.owners:
        raise ValueError("`owners`: only a module or a datamodule can be a provider")
    if hook.calling is Calling.EACH:
        raise ValueError("`calling`: choose broadcast or provider")
    passes_through = is_provider and hook.default is Default.PASS_THROUGH
    if hook.default is not Default.NOTHING and not passes_through:
        raise ValueError("`default`: choose nothing, or pass_through for a provider")


def _check_signature(hook: Hook) -> None:
    if any(parameter.name in _CONTEXT_PARAMETERS for parameter in hook.parameters):
        raise ValueError(f"`parameters`: leave out {', '.join(_CONTEXT_PARAMETERS)}, which owners get anyway")
    types = "".join([hook.returns, *(parameter.annotation for parameter in hook.parameters)])
    if len(f"{types} ".splitlines()) > 1:  # The space makes a line break at the very end count too.
        raise ValueError("`returns` or `annotation`: write a type on one line")


STANDARD_KEYS = frozenset(hook.key for hook in (*USER_HOOKS, *COMPONENT_HOOKS))
REGISTRY = Registry(version="1.0", hooks=(*USER_HOOKS, *COMPONENT_HOOKS), removed=REMOVED_HOOKS, lifecycle=LIFECYCLE)
