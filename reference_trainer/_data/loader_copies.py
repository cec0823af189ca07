"""Changes how loaders sample, and leaves the user's own as they are."""

import copy
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from reference_trainer._base.batches import map_members
from reference_trainer._data.combined import CombinedLoader, holds_loaders


def map_loaders(given: Any, change: Callable[[Any], Any]) -> Any:
    """Return `given` with `change` applied to it if it is a loader, or else to each loader in it."""
    if isinstance(given, CombinedLoader):
        return given.with_loaders(map_loaders(given.iterables, change))
    if isinstance(given, dict) or holds_loaders(given):
        return map_members(given, map_loaders, change)
    return change(given)


def with_attributes(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Return a copy of the loader with these attributes changed.

    A copy suits every subclass, whatever its `__init__` takes. `DataLoader` guards these names against `setattr`.
    """
    changed = copy.copy(loader)
    vars(changed).update(changes, _iterator=None)
    return changed
