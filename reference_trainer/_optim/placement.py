"""Moves an optimizer's state after its parameters, which `Module.to` does not."""

from typing import Any

import torch
from torch import Tensor

from reference_trainer._base.batches import map_members


def move_state_to_parameters(optimizer: Any) -> None:
    states = getattr(optimizer, "state", None) or {}
    for group in optimizer.param_groups if states else ():
        # Unless a kernel reads it, torch keeps `step` on the host, where reading it does not wait for the device.
        on_host = () if group.get("capturable") or group.get("fused") else ("step",)
        for parameter in group["params"]:
            if isinstance(state := states.get(parameter), dict):
                for name, value in state.items():
                    state[name] = _moved(value, torch.device("cpu") if name in on_host else parameter.device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    return map_members(value, _moved, device) if type(value) in (list, tuple, dict) else value
