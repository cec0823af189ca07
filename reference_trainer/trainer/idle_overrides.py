"""Refuses a subclass that overrides a method which Lightning would call, and this trainer would not."""

import inspect
from collections.abc import Iterable
from typing import Any

from reference_trainer import callbacks, loggers, profilers, strategies
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer.accelerators import Accelerator
from reference_trainer.module import Module
from reference_trainer.trainer.view import TrainerView

# By class: the names, and what to do instead.
NEVER_CALLED: dict[type, tuple[str, str]] = {
    callbacks.DeviceStatsMonitor: ("_get_and_log_device_stats", "Override its hooks, or pass `filter_keys`"),
    callbacks.LearningRateMonitor: (
        "_add_prefix _add_suffix _check_duplicates_and_update_name _duplicate_param_group_names _extract_lr "
        "_extract_momentum _extract_stats _extract_weight_decay _find_names_from_optimizers "
        "_find_names_from_schedulers _get_optimizer_stats _remap_keys",
        "Give the scheduler or the parameter groups a `name`, or log from a `Callback` of your own",
    ),
    callbacks.ModelCheckpoint: (
        "_find_last_checkpoints _link_checkpoint",
        "Override `_save_last_checkpoint`, or pass the path as `ckpt_path`",
    ),
    callbacks.ModelSummary: ("_summary summarize", "Override `on_fit_start`"),
    callbacks.RichProgressBar: (
        "_add_task _get_train_description _init_progress _initialize_train_progress_bar_id _reset_progress_bar_ids "
        "_stop_progress _update _update_metrics configure_columns refresh",
        "Override `get_metrics` or `init_train_tqdm`, or get Lightning's own bar with `replace_lightning()`",
    ),
    callbacks.TQDMProgressBar: ("_resolve_refresh_rate", "Pass `refresh_rate`"),
    callbacks.Timer: ("_check_time_remaining", "Set `trainer.should_stop` in a hook"),
    loggers.TensorBoardLogger: ("_sanitize_params", "Override `log_hyperparams`"),
    profilers.Profiler: (
        "_make_report _make_report_extended _prepare_filename _prepare_streams _stats_to_str",
        "Override `summary` or `describe`",
    ),
    strategies.Precision: (
        "_after_closure _wrap_closure autocast_context_manager clip_grad_by_norm clip_grad_by_value convert_output "
        "main_params unscale_gradients",
        "Override `forward_context`, `optimizer_step` or `clip_gradients`",
    ),
    strategies.Strategy: (
        "_register_ddp_hooks _setup_model block_backward_sync configure_ddp determine_ddp_device_ids "
        "distributed_sampler_kwargs model_to_device process_dataloader set_world_ranks setup_distributed "
        "setup_environment setup_precision_plugin",
        "Override `setup` or one of the strategy's hooks",
    ),
    Accelerator: ("get_parallel_devices parse_devices", "Override `device`"),
    Module: (
        "_apply_batch_transfer_handler _call_batch_hook _on_before_batch_transfer",
        "Override `on_before_batch_transfer`, `transfer_batch_to_device` or `on_after_batch_transfer`",
    ),
    TrainerView: (
        "_fit_impl _predict_impl _run _run_sanity_check _run_stage _teardown _test_impl _validate_impl",
        "Override `fit` and the other entry points, or add a `Callback`",
    ),
}


def check_overrides(objects: Iterable[Any]) -> None:
    for each in objects:
        for base, (names, advice) in NEVER_CALLED.items():
            if isinstance(each, base) and (idle := _idle(each, names.split())):
                raise MisconfigurationException(
                    f"`{type(each).__name__}.{idle[0]}` overrides a method that Lightning calls and the reference "
                    f"trainer does not, so it would never run. {advice}."
                )


def _idle(instance: object, names: list[str]) -> list[str]:
    """Those that the user has defined, unless another of the user's methods calls them."""
    kinds = [kind for kind in type(instance).__mro__ if kind not in NEVER_CALLED]
    members = [item for space in (vars(instance), *map(vars, kinds)) for item in space.items()]
    defined = [name for name, value in members if name in names and (callable(value) or hasattr(value, "__get__"))]
    methods = [(name, inspect.unwrap(value)) for name, value in members if defined and inspect.isfunction(value)]
    called = {used for name, method in methods for used in method.__code__.co_names if used != name}
    return [name for name in defined if name not in called]
