"""What popular loaders need, beyond `state_dict` and `load_state_dict`, to be exact after a resume.

The libraries are known by their module's name, so that none has to be installed or imported.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from reference_trainer._base.randomness import isolated_randomness
from reference_trainer._data.combined import is_stateful
from reference_trainer._resume.loader_parts import parts_of, users_samplers


def _is_from(library: str, instance: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(instance).__mro__)


def starts_each_pass_afresh(loader: Any) -> bool:
    """Whether `iter` begins at the loader's start.

    Other loaders with state may go on from where their previous pass was left.
    """
    return isinstance(loader, DataLoader) or _is_from("datasets", loader)


def keeps_only_state_of_parts(loader: Any) -> bool:
    """Whether this is torchdata's loader, whose state has nothing of a stream that has no `state_dict` itself."""
    return _is_from("torchdata", loader) and isinstance(loader, DataLoader)


def is_only_a_count(loader: Any, state: Any) -> bool:
    """Whether this is torchdata's state of a stream or a sampler that has none of its own.

    torchdata would pass over that many batches, as a replay does, but from the wrong random state. It also counts a
    stream's twice, so that the state after a resume is wrong.
    """
    if not (keeps_only_state_of_parts(loader) and isinstance(state, dict)):
        return False
    if (samplers := users_samplers(loader)) and not any(map(is_stateful, [loader.dataset, *samplers])):
        return True
    processes = state["_snapshot"]["_worker_snapshots"].values() if "_snapshot" in state else [state]
    fetchers = [(process.get("dataset_state"), process.get("fetcher_state")) for process in processes]
    return all(fetcher and dataset is None and fetcher["dataset_iter_state"] is None for dataset, fetcher in fetchers)


def late_start(loader: Any) -> AbstractContextManager[None]:
    """Return the context for a resumed pass's first pull.

    Call this with the random state of the original pass's first pull. A `DataLoader` whose `__iter__` is a generator,
    as litdata's is, draws its workers' seed only then.
    """
    if not (isinstance(loader, DataLoader) and inspect.isgeneratorfunction(type(loader).__iter__)):
        return nullcontext()
    return _drawing_from(loader, torch.Generator().set_state((loader.generator or torch.default_generator).get_state()))


@contextmanager
def _drawing_from(loader: DataLoader[Any], generator: torch.Generator) -> Iterator[None]:
    own = loader.generator
    loader.generator = generator
    try:
        yield
    finally:
        loader.generator = own


def forget_loaded_state(loader: Any) -> None:
    """Have the next pass start at the beginning, and not where `load_state_dict` put the previous one."""
    parts = [part for _, part in parts_of(loader)]
    # Hugging Face streams start from the loaded state for as long as their epoch stays the same.
    streams = [part for part in parts if _is_from("datasets", part) and hasattr(part, "load_state_dict")]
    for stream in streams:
        stream.load_state_dict({})
    if streams and _is_from("torchdata", loader) and getattr(loader, "persistent_workers", False):
        with isolated_randomness(torch.device("cpu")):  # The workers have copies of their own, so start new ones.
            loader.load_state_dict({})
            iter(loader)
    # litdata notices the end of a restored pass only if it is asked for a batch past the last.
    for part in parts:
        if _is_from("litdata", part) and isinstance(part, DataLoader):
            part.restore = False
