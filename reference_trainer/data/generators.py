"""The randomness that a `DataLoader` keeps for itself."""

from typing import Any

import torch

from reference_trainer.data.combined import CombinedLoader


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
