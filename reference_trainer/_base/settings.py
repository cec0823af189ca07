"""The attributes of a `Trainer` that its inner parts read."""

from datetime import timedelta
from typing import Any

from reference_trainer._base.states import TrainerState


class Settings:
    """`Trainer` is a subclass. Hooks may assign these during a run, so parts read them here and keep no copy."""

    max_epochs: int | None
    """`None` until `fit` chooses one, if none was given."""
    min_epochs: int | None
    max_steps: int
    min_steps: int | None
    limit_train_batches: int | float
    limit_val_batches: int | float
    limit_test_batches: int | float
    limit_predict_batches: int | float
    overfit_batches: int | float
    val_check_interval: int | float | timedelta
    check_val_every_n_epoch: int | None
    num_sanity_val_steps: float
    log_every_n_steps: int
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    reload_dataloaders_every_n_epochs: int
    prefetch_batches: int | None
    overlap_transfer: bool
    replay_on_resume: bool
    indexed_dataloader_iter: bool
    use_distributed_sampler: bool
    sync_batchnorm: bool
    inference_mode: bool
    draws_as_lightning = False
    """Set by `replace_lightning`: also do what only changes the random numbers, so that a library gets Lightning's."""
    state: TrainerState
    strategy: Any
    loggers: list[Any]
    optimizers: list[Any]
    lr_scheduler_configs: list[Any]

    @property
    def epoch_limit(self) -> int:
        """`max_epochs`, or -1 for no limit."""
        return -1 if self.max_epochs is None else self.max_epochs

    @property
    def progress_bar_callback(self) -> Any:
        raise NotImplementedError
