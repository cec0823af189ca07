"""Brings each rank's part of a checkpoint to the first rank, and hands the parts out again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from reference_trainer._distributed.replica import touch
from reference_trainer.strategies import DDPStrategy

if TYPE_CHECKING:
    from reference_trainer._distributed.replica import Replica
    from reference_trainer.trainer.entry_point import Run

State = dict[str, Any]


def gather(run: Run, own: State) -> State:
    """What to add to the first rank's state. After a failure, the others cannot be asked for theirs."""
    ranks, replica = run.trainer.strategy._ranks, _replica(run)
    assert ranks is not None
    if ranks.failed:
        return {"world_size": ranks.size}
    part = dict(own) if ranks.rank else {}
    if ranks.rank and replica is not None:
        gradients = part.pop("gradients")
        if replica.has_own_gradients:
            part["gradients"] = [None if each is None else each.to("cpu", copy=True) for each in gradients]
        if not replica.buffers_are_due():
            part["buffers"] = {name: each.to("cpu", copy=True) for name, each in replica.replicated_buffers()}
    added = {"world_size": ranks.size, "other_ranks": ranks.gather_on_first("`save_checkpoint`", part)[1:]}
    if replica is not None:
        added |= {"gradient_order": replica.gradient_order(), "buffers_due": replica.require_forward_param_sync}
    return added


def restore(run: Run, saved: State) -> None:
    """Put the wrapper where it was, once the parameters have their gradients back."""
    strategy = run.trainer.strategy
    if isinstance(strategy, DDPStrategy) and strategy._needs_wrapping():  # The checkpoint has unfrozen parameters.
        strategy._wrap()
    if (replica := _replica(run)) is None:
        return
    if run.trainer.world_size > 2:
        replica.rehearse(saved.get("gradient_order", []))
    if replica.find_unused_parameters:  # It exchanges only the gradients that it has seen arrive.
        touch(each for each in run.module.parameters() if each.requires_grad and each.grad is not None)
    replica.require_forward_param_sync = saved.get("buffers_due", True)
    replica.has_own_gradients = bool(saved.get("gradients"))
    with torch.no_grad():
        for name, buffer in replica.replicated_buffers():
            if name in saved.get("buffers", ()):
                buffer.copy_(saved["buffers"][name])


def _replica(run: Run) -> Replica | None:
    replica: Replica | None = getattr(run.trainer.strategy, "_latest_replica", None)
    return replica if replica is not None and replica.module is run.module else None
