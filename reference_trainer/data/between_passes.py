"""What a `DataLoader` keeps from one pass to the next: its generators and its persistent workers."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from reference_trainer.data.combined import CombinedLoader
from reference_trainer.data.loader_state import is_stateful


def members_of(loader: Any) -> list[Any]:
    return loader.flattened if isinstance(loader, CombinedLoader) else [loader]


def own_generators(members: list[Any]) -> list[torch.Generator]:
    """Those given as `generator=` to the loaders or their samplers."""
    found = []
    for loader in members:
        batch_sampler = getattr(loader, "batch_sampler", None)
        holders = (loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
        found += [getattr(holder, "generator", None) for holder in holders]
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def has_live_workers(loader: Any) -> bool:
    """Whether its persistent workers are up. Only the `iter` that starts them draws a seed for them."""
    return bool(getattr(loader, "persistent_workers", False)) and getattr(loader, "_iterator", None) is not None


def stop_workers(loader: Any) -> None:
    """Left to the garbage collector, each takes five seconds to stop. A loader with state keeps it in its iterator."""
    for member in members_of(loader):
        if isinstance(member, DataLoader) and has_live_workers(member) and not is_stateful(member):
            member._iterator = None
