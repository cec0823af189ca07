"""The node types of the lifecycle tree."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from spec.model import Owner, Record


class Condition(StrEnum):
    """Why a part of the lifecycle may be left out."""

    RESUMING = "a checkpoint is given"
    SANITY_CHECK = "the sanity check is on"
    VALIDATION_DUE = "validation is due"
    VALIDATION_FOLLOWS = "validation is due, and the trainer is one that validates after the epoch's end hooks"
    LOADER_NEEDED = "the loader is not loaded yet, or is due a reload"
    TRAINING_LEFT = "there is training left to do"
    EPOCH_IS_NEW = "the epoch is not being resumed"
    EPOCH_END_ANNOUNCED = "the epoch is complete, or the trainer also ends one that a limit or a stop cuts short"
    AUTOMATIC = "optimization is automatic"
    MANUAL = "optimization is manual"
    WINDOW_OPENS = "the batch opens an accumulation window"
    WINDOW_CLOSES = "the batch closes an accumulation window"
    WINDOW_CONTINUES = "the batch does not close an accumulation window"
    LOSS_RETURNED = "the step returned a loss"
    TRAINER_FETCHES = "the step does not take dataloader_iter"
    MODULE_ASKS = "the module asks for it"
    OVERRIDDEN = "the hook is overridden"
    HAS_STATE = "the owner has saved state"
    FULL_CHECKPOINT = "the checkpoint is not weights-only"


class HookCall(Record):
    """A hook, called on its owners in the record's order. `body` runs inside the last of them."""

    kind: Literal["call"] = "call"
    hook: str = Field(description="The hook's key.")
    owner: Owner | None = Field(default=None, description="Set where only this owner is called here.")
    body: tuple[Node, ...] = ()


class Sequence(Record):
    """Its body, in order."""

    kind: Literal["sequence"] = "sequence"
    label: str
    body: tuple[Node, ...]


class Repeat(Record):
    """Its body, any number of times."""

    kind: Literal["repeat"] = "repeat"
    each: str
    body: tuple[Node, ...]


class When(Record):
    """Its body, only under a condition."""

    kind: Literal["when"] = "when"
    condition: Condition
    body: tuple[Node, ...]


class Unordered(Record):
    """Each member of its body once, in any order."""

    kind: Literal["unordered"] = "unordered"
    body: tuple[Node, ...]


Node = Annotated[HookCall | Sequence | Repeat | When | Unordered, Field(discriminator="kind")]


def calls(node: Node, path: tuple[Node, ...] = ()) -> Iterator[tuple[HookCall, tuple[Node, ...]]]:
    """Every call at or under `node`, each with the nodes that enclose it, outermost first."""
    if isinstance(node, HookCall):
        yield node, path
    for child in node.body:
        yield from calls(child, (*path, node))
