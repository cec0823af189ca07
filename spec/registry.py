"""The registry: every record, validated against the others and the lifecycle."""

from __future__ import annotations

import difflib
from collections import Counter
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from spec.component_hooks import COMPONENT_HOOKS
from spec.hooks import USER_HOOKS
from spec.lifecycle import LIFECYCLE
from spec.model import Hook, Owner, Record, RemovedHook, Site
from spec.removed import REMOVED_HOOKS
from spec.tree import Sequence, calls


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
                placed.update((owner, call.hook) for owner in ([call.owner] if call.owner else owners))
        for site in self.sites():
            if not site.hook.event_driven and (site.owner, site.hook.key) not in placed:
                raise ValueError(f"{site} has no place in the lifecycle: give it one, or set event_driven")
        return self

    def hook(self, key: str) -> Hook:
        """The record with this key, such as `training_step` or `strategy.backward`."""
        for hook in self.hooks:
            if hook.key == key:
                return hook
        close = difflib.get_close_matches(key, [hook.key for hook in self.hooks], n=1)
        raise KeyError(f"No hook {key!r} is declared." + (f" Did you mean {close[0]!r}?" if close else ""))

    def sites(self, owner: Owner | None = None) -> list[Site]:
        """Every hook on every owner that has it, or on one owner."""
        return [Site(each, hook) for hook in self.hooks for each in hook.owners if owner in (None, each)]

    def with_hook(self, key: str, /, **changes: Any) -> Registry:
        """A validated copy in which one record has other field values."""
        old = self.hook(key)
        new = Hook(**{**dict(old), **changes})
        return Registry(**{**dict(self), "hooks": tuple(new if hook is old else hook for hook in self.hooks)})


REGISTRY = Registry(version="1.0", hooks=(*USER_HOOKS, *COMPONENT_HOOKS), removed=REMOVED_HOOKS, lifecycle=LIFECYCLE)
