"""The hooks of Lightning 1.x that 2.x never calls, and what replaces each."""

from spec.hooks import CALLBACK, DATA_SOURCES, LISTENERS, MODULE
from spec.model import Owner, RemovedHook, Stage

_IGNORED = (
    ("training_step_end", MODULE, "`training_step` or `on_train_batch_end`"),
    ("validation_step_end", MODULE, "`validation_step` or `on_validation_batch_end`"),
    ("test_step_end", MODULE, "`test_step` or `on_test_batch_end`"),
    ("on_epoch_start", LISTENERS, "`on_train_epoch_start`, `on_validation_epoch_start` or `on_test_epoch_start`"),
    ("on_epoch_end", LISTENERS, "`on_train_epoch_end`, `on_validation_epoch_end` or `on_test_epoch_end`"),
    ("on_batch_start", CALLBACK, "`on_train_batch_start`"),
    ("on_batch_end", CALLBACK, "`on_train_batch_end`"),
    ("on_init_start", CALLBACK, "`setup`"),
    ("on_init_end", CALLBACK, "`setup`"),
    ("on_before_accelerator_backend_setup", CALLBACK, "`setup`"),
    ("on_configure_sharded_model", CALLBACK, "`setup`"),
    ("on_pretrain_routine_start", LISTENERS, "`on_fit_start`"),
    ("on_pretrain_routine_end", LISTENERS, "`on_fit_start`"),
    ("on_keyboard_interrupt", CALLBACK, "`on_exception`"),
    ("on_post_move_to_device", MODULE, "`on_fit_start`"),
    ("on_hpc_save", MODULE, "`on_save_checkpoint`"),
    ("on_hpc_load", MODULE, "`on_load_checkpoint`"),
    ("on_train_dataloader", DATA_SOURCES, "`train_dataloader`"),
    ("on_val_dataloader", DATA_SOURCES, "`val_dataloader`"),
    ("on_test_dataloader", DATA_SOURCES, "`test_dataloader`"),
    ("on_predict_dataloader", DATA_SOURCES, "`predict_dataloader`"),
    ("on_save_checkpoint", (Owner.DATAMODULE,), "`state_dict`"),
    ("on_load_checkpoint", (Owner.DATAMODULE,), "`load_state_dict`"),
    ("get_progress_bar_dict", MODULE, "`self.log(..., prog_bar=True)`"),
    ("log_grad_norm", MODULE, "`on_before_optimizer_step`"),
    ("tbptt_split_batch", MODULE, "manual optimization, splitting the batch in `training_step`"),
)

REMOVED_HOOKS = (
    *(
        RemovedHook(
            name=stage.step_name.replace("_step", "_epoch_end"),
            owners=MODULE,
            replacement=f"`on_{stage}_epoch_end`, keeping step outputs on the module",
            refused_in=stage,
        )
        for stage in (Stage.TRAIN, Stage.VALIDATION, Stage.TEST)
    ),
    *(RemovedHook(name=name, owners=owners, replacement=replacement) for name, owners, replacement in _IGNORED),
)
