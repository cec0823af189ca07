"""Calls the checkpoint hooks of one kind of owner."""

import copy
from typing import Any

from reference_trainer._dispatch.dispatcher import Dispatcher
from spec import Owner

Checkpoint = dict[str, Any]


def announce(hooks: Dispatcher, key: str, owner: Owner, checkpoint: Checkpoint) -> None:
    """Hand the checkpoint to each owner's `on_save_checkpoint` or `on_load_checkpoint`, as `key` says."""
    for _, call in hooks.calls_on(key, owner):
        call(checkpoint)


def gather_states(hooks: Dispatcher, owner: Owner) -> Checkpoint:
    """Return each owner's `state_dict` under its key in a checkpoint. Empty ones are left out."""
    states = {}
    for instance, state_dict in hooks.calls_on("state_dict", owner):
        if state := state_dict():
            states[_state_key(instance)] = state
    return states


def load_states(hooks: Dispatcher, owner: Owner, states: Checkpoint) -> None:
    """Give each owner a copy of its saved state, if there is any."""
    for instance, load_state_dict in hooks.calls_on("load_state_dict", owner):
        if state := states.get(_state_key(instance)):
            load_state_dict(copy.deepcopy(state))


def _state_key(instance: Any) -> str:
    return getattr(instance, "state_key", type(instance).__qualname__)
