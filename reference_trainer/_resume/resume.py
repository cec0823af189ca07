"""The part of a checkpoint that belongs to one process: its random state, its data and its unfinished sums."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from reference_trainer._base.errors import warn_inexact
from reference_trainer._resume import epoch_start_changes as switches
from reference_trainer._resume import partial_metrics as unfinished
from reference_trainer._resume.loader_state import LoaderState

if TYPE_CHECKING:
    from reference_trainer._base.position import Progress
    from reference_trainer.trainer.entry_point import Run


def gather_process_state(run: Run, point: Progress) -> dict[str, Any]:
    """`point` is where a resumed run will go on."""
    trainer = run.trainer
    own = {
        "train_loader_state": trainer._loader_state.snapshot(),
        "bookmarks": trainer._bookmarks.snapshot(point),
        "switches": switches.gather(run),
        "gradients": [each.grad for each in _parameters(run)] if _gradients_matter(run, point) else [],
        **((trainer._metrics.cut_short or unfinished.gather(run)) if point.batches else {}),
    }
    if trainer.world_size == 1:
        return own
    from reference_trainer._distributed import wrapping as checkpoints

    return own | checkpoints.gather(run, own)


def restore_process_state(run: Run, saved: dict[str, Any]) -> None:
    """Call this once the trainer has the checkpoint's progress."""
    trainer, progress = run.trainer, run.trainer._progress
    switched = {"switches": saved.get("switches", {})}
    if saved and saved.get("world_size", 1) != trainer.world_size:
        _restore_module_state(run, switched)
        _change_world_size(run, saved.get("world_size", 1))
        return
    is_missing = "world_size" in saved and "other_ranks" not in saved
    if is_missing:
        warn_inexact("the checkpoint was saved after a failure, when only rank 0's state could be had")
    if trainer.global_rank and saved:
        shared = switched | {"gradients": saved["gradients"]}
        saved = shared if is_missing else saved | saved["other_ranks"][trainer.global_rank - 1]
    trainer._loader_state = LoaderState(progress, saved.get("train_loader_state"))
    _restore_module_state(run, saved)
    for parameter, gradient in zip(_parameters(run), saved.get("gradients", ()), strict=False):
        parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)
    if trainer.world_size > 1:
        from reference_trainer._distributed import wrapping as checkpoints

        checkpoints.restore(run, saved)
    if "bookmarks" in saved:
        trainer._bookmarks.resume(saved["bookmarks"])
    elif not is_missing:
        warn_inexact("the checkpoint has no random state, so shuffling and dropout will differ")
    if _window_is_open(run, progress) and not saved.get("gradients"):
        warn_inexact("the checkpoint lacks the gradients of the accumulation window that it is in")
    if progress.batch_open:
        progress.batch_open = False
        warn_inexact(
            "the checkpoint was saved in the middle of a batch. That batch is trained again, and what it had drawn, "
            "logged or added to the gradients is not undone"
        )


def _restore_module_state(run: Run, saved: dict[str, Any]) -> None:
    """Now, for the hooks that look, and once more after `on_train_start`, which may take this for a fresh run."""
    optimizers = list(run.trainer.optimizers)

    def restore() -> None:
        switches.restore(run, saved.get("switches", {}))
        unfinished.restore(run, saved)
        if run.trainer.optimizers != optimizers:
            warn_inexact("`on_train_start` has replaced an optimizer that held the checkpoint's state")

    restore()
    run.restore_again = restore


def _change_world_size(run: Run, earlier: int) -> None:
    """No rank's state fits another's shard. Go on after as many samples, from the start of a window."""
    trainer, progress = run.trainer, run.trainer._progress
    warn_inexact(
        f"the checkpoint's world size is {earlier}, and this run's is {trainer.world_size}. The random state, the "
        "loaders' state and an unfinished epoch's metrics are left out, and it goes on after about as many samples"
    )
    trainer._loader_state, progress.batch_open = LoaderState(progress), False
    if not progress.last_batch:
        window, batches = trainer.accumulate_grad_batches, progress.batches
        applied = batches - batches % window
        progress.batches = applied * earlier // trainer.world_size // window * window
        progress.pulled = progress.pulled * progress.batches // max(batches, 1)


def _parameters(run: Run) -> list[Tensor]:
    groups = (group for optimizer in run.trainer.optimizers for group in optimizer.param_groups)
    return [parameter for group in groups for parameter in group["params"]]


def _window_is_open(run: Run, point: Progress) -> bool:
    return not point.last_batch and point.batches % run.trainer.accumulate_grad_batches != 0


def _gradients_matter(run: Run, point: Progress) -> bool:
    """Only the module knows whether a manual step is accumulating."""
    return _window_is_open(run, point) or not run.module.automatic_optimization
