"""Tells whether an optimizer step has moved the weights, which is what a step scheduler counts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def moves_weights(step: Callable[[], object], optimizer: Any, scaler: Any, *, is_custom: bool) -> bool:
    """Run `step`. A loss scaler skips the update after an overflow, and a custom `optimizer_step` whenever it likes."""
    scale = scaler and scaler.get_scale()
    if not is_custom:
        step()
    elif not _custom_step_updates(step, optimizer):
        return False
    return not (scaler and scaler.get_scale() < scale)


def _custom_step_updates(step: Callable[[], object], optimizer: Any) -> bool:
    """It may step any optimizer, or write the weights by hand. Only the second needs a look at them."""
    stepped: list[object] = []
    groups = optimizer.param_groups
    watched = [each for group in groups for each in group["params"] if each.requires_grad][-1:]
    before = [each.detach().clone() for each in watched]
    with register_optimizer_step_post_hook(lambda which, *_: stepped.append(which)):
        step()
    cannot_tell = not watched or not any(group.get("lr", 1) for group in groups)
    return bool(stepped) or cannot_tell or not all(map(torch.equal, watched, before))
