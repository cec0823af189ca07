"""Keeps the batches of the uninterrupted run, and hands them to a restart in place of its own.

Wrong batches are noted as they leave the loader. With the right ones put in their place, they hide no other loss.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from conformance.rehearsing.job.replay import changed
from conformance.watching.recording.digests import contents_of, tensors_in
from conformance.watching.recording.pulls import Pulled, Pulls
from conformance.watching.runtime.patching import Patcher
from spec.profiling.loaders import iterator_class
from spec.profiling.patches import hidden_from_warnings, looking_like

_MOST_BYTES = 2**28
_MOST_COPIES = 64


class Batches:
    """Stands between the job and its loaders, to copy batches or to replace them."""

    def __init__(self, pulls: Pulls, load: Callable[[str], Any]) -> None:
        self.is_copying = False
        self.replacements: dict[int, str] = {}
        """By a batch's number, the file that has the one to be given instead."""
        self._pulls = pulls
        self._load = load
        self._copies: dict[int, Any] = {}
        """The latest batches as they were, since the program may change one in place."""

    def attach(self, patcher: Patcher) -> None:
        pull = iterator_class().__next__

        def __next__(iterator: Any) -> Any:
            before = self._pulls.latest
            batch = pull(iterator)
            latest = self._pulls.latest
            return batch if latest is None or latest is before else self._pass_on(latest, batch)

        patcher.set(iterator_class(), "__next__", looking_like(pull, hidden_from_warnings(__next__)))

    def keep(self, pulled: Pulled, path: Path) -> None:
        if pulled.number not in self._copies:
            return
        try:
            torch.save(self._copies.pop(pulled.number), path)
        except Exception:  # A batch can be anything. The restart then keeps its own.
            path.unlink(missing_ok=True)

    def _pass_on(self, pulled: Pulled, batch: Any) -> Any:
        if not pulled.had_grad:
            return batch
        if pulled.number in self.replacements:
            batch = self._load(self.replacements[pulled.number])
            pulled.given = contents_of(batch)
        elif self.is_copying and (size := sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))):
            self._copies[pulled.number] = changed(batch, lambda tensor: tensor.detach().clone())
            while len(self._copies) > max(2, min(_MOST_COPIES, _MOST_BYTES // size)):
                del self._copies[next(iter(self._copies))]
        return batch
