"""The persistent workers of a `DataLoader`, which torch has no public way to ask about or stop."""

from typing import Any

from torch.utils.data import DataLoader

from reference_trainer._data.combined import is_stateful, members_of


def has_live_workers(loader: Any) -> bool:
    """Whether its persistent workers are up. Only the `iter` that starts them draws a seed for them."""
    return bool(getattr(loader, "persistent_workers", False)) and getattr(loader, "_iterator", None) is not None


def stop_workers(loader: Any) -> None:
    """Stop the loader's persistent workers now.

    Left to the garbage collector, each takes five seconds to stop. A loader with state keeps it in its iterator.
    """
    for member in members_of(loader):
        if isinstance(member, DataLoader) and has_live_workers(member) and not is_stateful(member):
            member._iterator = None  # noqa: SLF001
