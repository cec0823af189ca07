"""Saves a checkpoint once more if the rest of the hook in which it was saved changes what it should hold."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from reference_trainer._metrics.objects import metric_objects
from reference_trainer._resume.resume import Resume
from spec import Owner


class EarlySave:
    """A callback's `trainer.save_checkpoint` in `on_train_batch_end`, say, comes before the module's own hook.

    Args:
        save: Writes the file again.
        stamp_file: Gives something that changes if anyone moves, edits or deletes the file.
    """

    def __init__(self, resume: Resume, save: Callable[[], None], stamp_file: Callable[[], object]) -> None:
        self._resume = resume
        self._session = resume.session
        self._save = save
        self._stamp_file = stamp_file
        self._file_stamp = stamp_file()
        self._weights = self._weight_sums()
        self._state_after_owner: list[Any] = []
        self._is_deliberate = False

    def after_owner(self) -> None:
        """Note how the owner that saved has left things, before the hook's other owners run."""
        # An owner that swaps other weights in, saves, and swaps them out again wants the file as it is.
        self._is_deliberate = self._weight_sums() != self._weights
        self._state_after_owner = self._other_state()

    def complete(self) -> None:
        """Save again if the later owners have changed anything, unless someone has taken the file for their own."""
        ranks = self._session.ranks
        has_changed = self._weight_sums() != self._weights or self._other_state() != self._state_after_owner
        is_claimed = self._is_deliberate or (ranks.rank == 0 and self._stamp_file() != self._file_stamp)
        if ranks.on_any("completing a checkpoint", has_changed) and not ranks.on_any("a saved file", is_claimed):
            self._save()

    def _weight_sums(self) -> str:
        """Return each tensor's sum, to tell whether the weights have changed.

        Version counters would miss a change through `.data`. As text, a NaN equals itself.
        """
        module = self._session.module
        tensors = [tensor.detach() for tensor in chain(module.parameters(), module.buffers()) if _has_values(tensor)]
        return repr([tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).item() for tensor in tensors])

    def _other_state(self) -> list[Any]:
        """Return a cheap summary of the rest of what a checkpoint holds, to tell whether that has changed."""
        session = self._session
        saving_hooks = [session.hooks.record(key) for key in ("state_dict", "on_save_checkpoint")]
        stateful = [
            host.instance
            for host in session.hooks.hosts(Owner.MODULE, Owner.DATAMODULE, Owner.CALLBACK)
            if any(host.owner in hook.owners and host.overrides(hook) for hook in saving_hooks)
        ]
        return [
            self._resume.changes.read(),
            self._resume.random_state(),
            session.training_log.values_logged,
            repr([group.get("lr") for optimizer in session.settings.optimizers for group in optimizer.param_groups]),
            [metric.update_count for metric in metric_objects(session.module).values()],
            repr([[value for value in vars(owner).values() if isinstance(value, int | float)] for owner in stateful]),
        ]


def _has_values(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return False
    return not (tensor.is_floating_point() and tensor.element_size() == 1)  # torch cannot add up float8.
