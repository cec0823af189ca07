"""Puts back the classes of loaders and batch samplers, which a trainer may have left patched."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils.data import BatchSampler, DataLoader


@contextmanager
def restored_loader_classes() -> Iterator[None]:
    """Undo, after the block, whatever it did to the attributes of loader and batch sampler classes.

    After a fault in a loader hook, Lightning keeps its patches, which hide from later scenarios what it loses.
    """
    before = {kind: dict(vars(kind)) for base in (DataLoader, BatchSampler) for kind in _family(base)}
    try:
        yield
    finally:
        for kind, attributes in before.items():
            for name, value in list(vars(kind).items()):
                if name not in attributes and callable(value):
                    delattr(kind, name)
                elif value is not attributes.get(name, value):
                    setattr(kind, name, attributes[name])


def _family(kind: type) -> Iterator[type]:
    """Yield the class and all that derive from it."""
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _family(subclass)
