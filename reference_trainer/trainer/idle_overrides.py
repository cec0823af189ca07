"""Refuses a method of the program's which Lightning would call, and this trainer would not."""

import inspect
import os
from functools import partial
from pathlib import Path
from typing import Any

from reference_trainer import callbacks, loggers, profilers, strategies
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.foreign import is_lightnings
from reference_trainer._checkpoint_io.background import AsyncCheckpointIO
from reference_trainer._dispatch.records import records_of
from reference_trainer._session import Session
from reference_trainer.accelerators import Accelerator
from reference_trainer.datamodule import DataModule
from reference_trainer.hyperparameters import HasHyperparameters
from reference_trainer.module import Module
from reference_trainer.trainer.view import TrainerView

_OWN_CODE = f"{Path(__file__).parents[1]}{os.sep}"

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
    callbacks.ModelSummary: ("_summary", "Override `summarize` or `on_fit_start`"),
    callbacks.RichProgressBar: (
        "_add_task _get_train_description _init_progress _initialize_train_progress_bar_id _reset_progress_bar_ids "
        "_stop_progress _update _update_metrics configure_columns refresh",
        "Override `get_metrics` or `init_train_tqdm`, or get Lightning's own bar with `replace_lightning()`",
    ),
    callbacks.StochasticWeightAveraging: ("_clear_schedulers _load_average_model_state", "Override `load_state_dict`"),
    callbacks.TQDMProgressBar: ("_resolve_refresh_rate", "Pass `refresh_rate`"),
    callbacks.ThroughputMonitor: ("_compute _update", "Override its hooks"),
    callbacks.Timer: ("_check_time_remaining", "Set `trainer.should_stop` in a hook"),
    loggers.TensorBoardLogger: ("_sanitize_params", "Override `log_hyperparams`"),
    profilers.Profiler: (
        "_dump_stats _make_report _make_report_extended _prepare_filename _prepare_streams _rank_zero_info "
        "_stats_to_str",
        "Override `summary` or `describe`",
    ),
    profilers.PyTorchProfiler: (
        "_cache_functions_events _create_profiler _create_profilers _default_activities _default_schedule "
        "_delete_profilers _init_kineto _should_override_schedule _total_steps",
        "Pass the arguments of torch's profiler",
    ),
    AsyncCheckpointIO: ("_ensure_setup", "Subclass `CheckpointIO`"),
    strategies.Precision: (
        "_after_closure _clip_gradients _wrap_closure",
        "Override `forward_context`, `optimizer_step` or `clip_gradients`",
    ),
    strategies.Strategy: (
        "_configure_launcher _enable_model_averaging _get_process_group_backend _register_ddp_hooks "
        "_reset_optimizers_and_schedulers _setup_model block_backward_sync configure_ddp determine_ddp_device_ids "
        "distributed_sampler_kwargs handles_gradient_accumulation launcher set_world_ranks setup_distributed "
        "setup_precision_plugin _determine_device_ids _setup_distributed",
        "Override `setup_environment`, `setup` or one of the strategy's hooks",
    ),
    Accelerator: ("set_nvidia_flags", "Override `setup`"),
    HasHyperparameters: ("_to_hparams_dict", "Pass a dict to `save_hyperparameters`"),
    Module: (
        "_apply_batch_transfer_handler _call_batch_hook _on_before_batch_transfer",
        "Override `on_before_batch_transfer`, `transfer_batch_to_device` or `on_after_batch_transfer`",
    ),
    TrainerView: (
        "_accelerator_connector _active_loop _callback_connector _checkpoint_connector _data_connector "
        "_evaluation_loop _fit_impl _logger_connector _predict_impl _results _run _run_sanity_check _run_stage "
        "_signal_connector _teardown _test_impl _validate_impl fit_loop test_loop validate_loop",
        "Override `fit` and the other entry points, or add a `Callback`",
    ),
}


def check_overrides(trainer: TrainerView, session: Session) -> None:
    strategy = trainer.strategy
    parts = (strategy, strategy.precision_plugin, strategy.accelerator, strategy.checkpoint_io, session.profiler)
    for each in (trainer, session.module, session.datamodule, *trainer.callbacks, *trainer.loggers, *parts):
        for base in filter(partial(isinstance, each), NEVER_CALLED):
            names, advice = NEVER_CALLED[base]
            if idle := _idle(each, names.split()):
                raise MisconfigurationException(
                    f"`{type(each).__name__}.{idle[0]}` overrides a method that Lightning calls and the reference "
                    f"trainer does not, so it would never run. {advice}."
                )
    hooks = records_of(session.hooks.registry).names
    for base in (Module, DataModule, callbacks.Callback):
        _check_base_is_unpatched(base, hooks)
    _check_mixins(session.module, Module, hooks)
    _check_mixins(session.datamodule, DataModule, hooks)


def _idle(instance: object, names: list[str]) -> list[str]:
    """Those that the user has defined, unless another of the user's methods calls them."""
    spaces = (vars(instance), *map(vars, type(instance).__mro__))
    defined = [name for space in spaces for name in filter(space.__contains__, names) if _is_users_code(space[name])]
    if not defined:
        return []
    members = (item for space in spaces for item in space.items())
    methods = [(name, inspect.unwrap(value)) for name, value in members if inspect.isfunction(value)]
    called = {
        used
        for name, method in methods
        if _is_users_code(method) and not method.__module__.startswith("torch.")
        for used in method.__code__.co_names
        if used != name
    }
    return [name for name in defined if name not in called]


def _is_users_code(value: Any) -> bool:
    """Told by its file, since a wrapper takes over the `__module__` of what it wraps."""
    function = value.fget if isinstance(value, property) else value
    code = getattr(function, "__code__", None)
    return (callable(value) or hasattr(value, "__get__")) and not (code and code.co_filename.startswith(_OWN_CODE))


def _check_base_is_unpatched(base: type, hooks: frozenset[str]) -> None:
    """Whatever the base class has counts as the default, and most defaults are skipped."""
    for name in filter(hooks.__contains__, vars(base)):
        if _is_users_code(vars(base)[name]):
            raise MisconfigurationException(
                f"The hook `{name}` has been assigned to the base class `{base.__name__}` itself, where it would not "
                "run. Define it in a subclass, or assign it to an instance."
            )


def _check_mixins(instance: object, base: type, hooks: frozenset[str]) -> None:
    """In Lightning, a subclass of its `ModelHooks` or `DataHooks` overrides the defaults wherever it is listed."""
    classes = type(instance).__mro__
    for kind in classes[classes.index(base) + 1 :] if base in classes else ():
        if is_lightnings(kind) or not any(map(is_lightnings, kind.__mro__)):
            continue
        if hidden := [name for name in vars(kind) if name in hooks and hasattr(base, name)]:
            raise MisconfigurationException(
                f"`{kind.__name__}.{hidden[0]}` would never run, since `{type(instance).__name__}` inherits the "
                f"default first. List `{kind.__name__}` first among its bases, and do not derive it from Lightning's."
            )
