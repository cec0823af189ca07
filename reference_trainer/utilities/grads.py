"""Measures gradients."""

import torch
from torch import Tensor


def grad_norm(module: torch.nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, Tensor]:
    """The norm of each parameter's gradient and of all of them together, named for `log_dict`."""
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f'`norm_type` must be a positive number or "inf", not {norm_type!r}.')
    label = f"grad_{order}_norm"
    norms = {
        label + group_separator + name: parameter.grad.detach().norm(order)
        for name, parameter in module.named_parameters()
        if parameter.grad is not None
    }
    return norms and {**norms, f"{label}_total": torch.stack(list(norms.values())).norm(order)}
