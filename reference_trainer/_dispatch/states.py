"""Calls the checkpoint hooks of one kind of owner."""

import copy
from typing import Any

from reference_trainer._dispatch.dispatcher import Dispatcher
from spec import Owner

Checkpoint = dict[str, Any]


def announce(hooks: Dispatcher, key: str, owner: Owner, checkpoint: Checkpoint) -> None:
    for _, call in hooks.each(key, owner):
        call(checkpoint)


def gather_states(hooks: Dispatcher, owner: Owner) -> Checkpoint:
    return {_state_key(each): state for each, state_dict in hooks.each("state_dict", owner) if (state := state_dict())}


def load_states(hooks: Dispatcher, owner: Owner, states: Checkpoint) -> None:
    for instance, load_state_dict in hooks.each("load_state_dict", owner):
        if state := states.get(_state_key(instance)):
            load_state_dict(copy.deepcopy(state))


def _state_key(instance: Any) -> str:
    return getattr(instance, "state_key", type(instance).__qualname__)
