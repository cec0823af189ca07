"""The trainer: its settings and its entry points."""

from __future__ import annotations

import inspect
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from reference_trainer._base.durations import Duration
from reference_trainer._base.errors import MisconfigurationException, PossibleUserWarning
from reference_trainer._base.foreign import advice_for
from reference_trainer._base.paths import Location, PathLike, location
from reference_trainer._base.states import STAGES, TrainerFn, TrainerState, TrainerStatus
from reference_trainer._base.stop_requests import StopRequests
from reference_trainer._checkpoint_io.background import finish_writes, stamp_of_saved
from reference_trainer._checkpoint_io.plugins import CheckpointIO
from reference_trainer._data.combined import length_of
from reference_trainer._data.predictions import Predictions
from reference_trainer._data.side_stream import check_overlap
from reference_trainer._distributed.environments import ClusterEnvironment
from reference_trainer._loops.evaluation import EvaluationLoop
from reference_trainer._loops.fit import FitLoop
from reference_trainer._optim.configuration import SchedulerConfig
from reference_trainer._resume import checkpoint as checkpoints
from reference_trainer._resume.early_saves import EarlySave
from reference_trainer._resume.resume import Resume
from reference_trainer.accelerators import Accelerator
from reference_trainer.callbacks import BasePredictionWriter, Callback, Timer
from reference_trainer.datamodule import DataModule
from reference_trainer.loggers import Logger
from reference_trainer.module import Module
from reference_trainer.profilers import Profiler
from reference_trainer.strategies import Precision, Strategy
from reference_trainer.trainer import arguments, components
from reference_trainer.trainer.arguments import batch_amount, whole_number, whole_number_or_none
from reference_trainer.trainer.checkpoint_choice import CheckpointPath
from reference_trainer.trainer.entry_point import EntryPoint
from reference_trainer.trainer.sessions import new_session
from reference_trainer.trainer.spawning import run_spawned
from reference_trainer.trainer.start_methods import has_to_spawn, read_start_method, sparing_cuda
from reference_trainer.trainer.view import AcrossCalls, TrainerView
from spec import REGISTRY, Registry, Stage


class Trainer(TrainerView):
    """Trains and evaluates a `Module`. Arguments that Lightning's `Trainer` has mean the same here.

    Args:
        prefetch_batches: How many batches to look ahead. By default 0 for a sized loader, and 1 for an unsized one.
        overlap_transfer: On CUDA, transfer the next batch on a side stream while the current one is in use.
        indexed_dataloader_iter: Make `dataloader_iter` give `(batch, batch_idx, dataloader_idx)`, not bare batches.
        replay_on_resume: `False` gives up an exact resume, with a warning, where it would load batches to drop them.
        registry: The contract to dispatch from.
        unsupported: Lightning's remaining arguments. A value that asks for a missing feature is refused by name.
    """

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: int | str | list[int] = "auto",
        num_nodes: int = 1,
        precision: int | str | None = None,
        plugins: Precision
        | CheckpointIO
        | ClusterEnvironment
        | list[Precision | CheckpointIO | ClusterEnvironment]
        | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        profiler: Profiler | str | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: Duration | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | Duration | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        enable_autolog_hparams: bool = True,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        reload_dataloaders_every_n_epochs: int = 0,
        inference_mode: bool = True,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        sync_batchnorm: bool = False,
        use_distributed_sampler: bool = True,
        default_root_dir: PathLike | None = None,
        prefetch_batches: int | None = None,
        overlap_transfer: bool = False,
        indexed_dataloader_iter: bool = False,
        replay_on_resume: bool = True,
        registry: Registry = REGISTRY,
        **unsupported: Any,
    ) -> None:
        if unsupported:
            arguments.check_unsupported(unsupported, inspect.signature(Trainer).parameters)
        self.barebones = barebones
        if barebones:
            arguments.check_barebones(
                logger=logger,
                profiler=profiler,
                fast_dev_run=fast_dev_run,
                detect_anomaly=detect_anomaly,
                log_every_n_steps=log_every_n_steps,
                num_sanity_val_steps=num_sanity_val_steps,
                enable_checkpointing=enable_checkpointing,
                enable_progress_bar=enable_progress_bar,
                enable_model_summary=enable_model_summary,
            )
            logger = enable_checkpointing = enable_progress_bar = enable_model_summary = False
            log_every_n_steps = num_sanity_val_steps = 0
        self.overfit_batches = batch_amount("overfit_batches", overfit_batches or 0)
        if self.overfit_batches:
            limit_train_batches = self.overfit_batches
            limit_val_batches = 0 if limit_val_batches == 0 else self.overfit_batches
        self.fast_dev_run = True if fast_dev_run == 1 else fast_dev_run
        if fast_dev_run is not False and (batches := whole_number("fast_dev_run", _as_count(fast_dev_run), 0)):
            limit_train_batches = limit_val_batches = limit_test_batches = limit_predict_batches = batches
            max_epochs, max_steps, num_sanity_val_steps, max_time = 1, batches, 0, None
            val_check_interval, check_val_every_n_epoch = 1.0, 1

        self.max_steps = whole_number("max_steps", max_steps, -1)
        self.max_epochs = whole_number_or_none("max_epochs", max_epochs, -1)
        self.min_epochs = whole_number_or_none("min_epochs", min_epochs, 0)
        self.min_steps = whole_number_or_none("min_steps", min_steps, 0)
        self.limit_train_batches = batch_amount("limit_train_batches", limit_train_batches)
        self.limit_val_batches = batch_amount("limit_val_batches", limit_val_batches)
        self.limit_test_batches = batch_amount("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = batch_amount("limit_predict_batches", limit_predict_batches)
        self.check_val_every_n_epoch = whole_number_or_none("check_val_every_n_epoch", check_val_every_n_epoch, 1)
        self.val_check_interval = arguments.validation_interval(val_check_interval, check_val_every_n_epoch)
        sanity_steps = whole_number_or_none("num_sanity_val_steps", num_sanity_val_steps, -1)
        self.num_sanity_val_steps = 2 if sanity_steps is None else math.inf if sanity_steps == -1 else sanity_steps
        self.log_every_n_steps = whole_number(
            "log_every_n_steps", 50 if log_every_n_steps is None else log_every_n_steps, 0
        )
        self.accumulate_grad_batches = whole_number("accumulate_grad_batches", accumulate_grad_batches, 1)
        self.gradient_clip_val, self.gradient_clip_algorithm = arguments.clipping(
            gradient_clip_val, gradient_clip_algorithm
        )
        self.reload_dataloaders_every_n_epochs = whole_number(
            "reload_dataloaders_every_n_epochs", reload_dataloaders_every_n_epochs, 0
        )
        self.prefetch_batches = whole_number_or_none("prefetch_batches", prefetch_batches, 0)
        self.indexed_dataloader_iter = indexed_dataloader_iter
        self.replay_on_resume = replay_on_resume
        self.inference_mode = inference_mode
        self.default_root_dir = arguments.root_folder(default_root_dir)

        if not isinstance(registry, Registry):
            raise arguments.bad_argument("registry", registry, "a `spec.Registry`")
        self.registry = registry
        strategy, start_method = read_start_method(strategy)
        layer_sync, sync_batchnorm, plugins = components.take_layer_sync(plugins, bool(sync_batchnorm))
        with sparing_cuda(start_method):
            self.strategy = components.build_strategy(strategy, accelerator, devices, num_nodes, precision, plugins)
        if layer_sync is not None and self.strategy.is_sharded:
            raise arguments.bad_argument("plugins", layer_sync, "no `LayerSync` of your own with a sharded module")
        self.strategy.start_method = start_method
        self.strategy.layer_sync = layer_sync
        self.sync_batchnorm, self.use_distributed_sampler = sync_batchnorm, use_distributed_sampler
        self.overlap_transfer = check_overlap(overlap_transfer, self.strategy.root_device, self.prefetch_batches)
        callbacks = components.with_built_ins(
            components.read_callbacks(callbacks, "`Trainer(callbacks=...)`"),
            None if max_time is None else arguments.duration("max_time", max_time),
            enable_checkpointing,
            enable_progress_bar,
            enable_model_summary,
        )
        self._across_calls = AcrossCalls(StopRequests(needs_agreement=self.strategy.world_size > 1), detect_anomaly)
        self.callbacks = self._across_calls.savers.arrange(callbacks)
        self.loggers = components.read_loggers(logger, self.default_root_dir, dry_run=bool(fast_dev_run))
        self.enable_autolog_hparams = enable_autolog_hparams
        self.profiler = components.read_profiler(profiler)
        _choose_algorithms(deterministic, benchmark)

        self.state = TrainerState()
        self.predict_loop = Predictions()
        self.optimizers = []
        self.lr_scheduler_configs: list[SchedulerConfig] = []
        self.datamodule: DataModule | None = None
        """The latest that an entry point was given."""
        self._resume: Resume | None = None
        """That of the latest `fit`, which a checkpoint that is saved afterwards still describes."""

    def fit(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: CheckpointPath = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train, with validation if there is a loader for it.

        With `ckpt_path`, which is a path, `"last"` or `"best"`, go on from that checkpoint.
        """
        if has_to_spawn(self.strategy):
            data = (train_dataloaders, val_dataloaders, datamodule)
            self._in_children(TrainerFn.FITTING, model, *data, ckpt_path, weights_only)
            return
        if isinstance(train_dataloaders, DataModule) and datamodule is None:
            train_dataloaders, datamodule = None, train_dataloaders
        call = self._new_call(TrainerFn.FITTING, model, datamodule, train=train_dataloaders, val=val_dataloaders)
        if self.max_epochs is None and self._planned_epochs() != -1:
            message = "Neither `max_epochs` nor `max_steps` is set, so `fit` runs 1000 epochs."
            warnings.warn(message, PossibleUserWarning, stacklevel=2)
        self.max_epochs = self._planned_epochs()
        self.should_stop = False
        self._across_calls.position.begin_fit()

        def train() -> None:
            if self.ckpt_path is not None and ckpt_path != "last" and length_of(train_dataloaders) == 0:
                # Libraries restore a trainer in this way.
                warnings.warn("The training loader is empty, so `fit` has only loaded the checkpoint.", stacklevel=4)
            else:
                FitLoop(call.session, call.resume).run()

        call.execute(train, ckpt_path, weights_only)

    def validate(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: CheckpointPath = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run validation once, and return each loader's epoch metrics. `verbose` prints them too."""
        if has_to_spawn(self.strategy):
            return self._in_children(
                TrainerFn.VALIDATING, model, dataloaders, ckpt_path, verbose, datamodule, weights_only
            )
        call = self._new_evaluation(TrainerFn.VALIDATING, model, datamodule, "val", dataloaders)
        ckpt_path = self._best_unless_given(model, ckpt_path)
        return self._evaluate(call, ckpt_path, weights_only, verbose)

    def test(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: CheckpointPath = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run the test once, and return each loader's epoch metrics. `verbose` prints them too."""
        if has_to_spawn(self.strategy):
            return self._in_children(
                TrainerFn.TESTING, model, dataloaders, ckpt_path, verbose, datamodule, weights_only
            )
        call = self._new_evaluation(TrainerFn.TESTING, model, datamodule, "test", dataloaders)
        ckpt_path = self._best_unless_given(model, ckpt_path)
        return self._evaluate(call, ckpt_path, weights_only, verbose)

    def predict(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: CheckpointPath = None,
        weights_only: bool | None = None,
    ) -> list[Any] | None:
        """Return the result of `predict_step` for each batch; with several loaders, a list of them for each."""
        if has_to_spawn(self.strategy):
            if return_predictions:
                raise MisconfigurationException(
                    "Spawned ranks keep their shares of the predictions. Leave `return_predictions` out, and write "
                    "them with a `BasePredictionWriter`."
                )
            self._in_children(TrainerFn.PREDICTING, model, dataloaders, datamodule, False, ckpt_path, weights_only)
            return None
        call = self._new_evaluation(TrainerFn.PREDICTING, model, datamodule, "predict", dataloaders)
        ckpt_path = self._best_unless_given(model, ckpt_path)

        def predict() -> list[Any] | None:
            writers = [each for each in self.callbacks if isinstance(each, BasePredictionWriter)]
            self.predict_loop = Predictions(
                return_predictions=return_predictions is not False,
                keeps_epoch=any(each.interval.on_epoch for each in writers),
                notes_indices=bool(writers),
            )
            return EvaluationLoop(call.session, Stage.PREDICT).predict(self.predict_loop)

        return call.execute(predict, ckpt_path, weights_only)

    def save_checkpoint(
        self, filepath: PathLike, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Save everything that `fit(ckpt_path=...)` needs or, with `weights_only`, just the module.

        `storage_options` are for a `CheckpointIO` of your own.
        """
        if self.state.fn is None:
            self._attach_for_saving()
        path = location(filepath, "filepath")
        save = partial(self._save, path, bool(weights_only), storage_options)
        save()
        if self.state.status is not TrainerStatus.RUNNING:
            finish_writes(self.strategy.checkpoint_io)
        elif self._session.closing.has_owners_to_come and not weights_only:
            assert self._resume is not None
            stamp = partial(stamp_of_saved, self.strategy.checkpoint_io, path)
            self._session.closing.note_save(EarlySave(self._resume, save, stamp))

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Have the block make its tensors on the trainer's device, and in the dtype of a "true" precision.

        With `empty_init`, layers leave their weights unfilled, for a checkpoint to be loaded into.
        """
        with self.strategy.tensor_init_context(empty_init=empty_init):
            yield

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, without breaking up the progress bar."""
        bar = self.progress_bar_callback
        if self.is_global_zero:
            (bar.print if bar is not None and bar.is_enabled else print)(*args, **kwargs)

    def call_hook(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a hook that was added to the registry on each of its owners, and return the module's result."""
        if self.state.fn is None:
            raise MisconfigurationException(
                f"`{name}` has no owners to call yet. Call it during `fit`, `validate`, `test` or `predict`."
            )
        return self.hooks.call_custom(name, args, kwargs)

    @property
    def estimated_stepping_batches(self) -> float:
        """How many optimizer steps `fit` will take, for schedulers that need to know. It may load the training data."""
        epochs = self._planned_epochs()
        if epochs == -1:
            return math.inf if self.max_steps == -1 else self.max_steps
        if (
            self.state.fn is TrainerFn.FITTING
            and self.state.status is TrainerStatus.RUNNING
            and self.limit_train_batches != 0
        ):
            self._load_training_data()
        if self.num_training_batches == math.inf:
            return self.max_steps
        steps = math.ceil(self.num_training_batches / self.accumulate_grad_batches) * max(epochs, 1)
        return steps if self.max_steps == -1 else min(steps, self.max_steps)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, the parts, the counts and the metrics. It is not in any call."""
        kept = {name: value for name, value in vars(self).items() if name != "_session"}
        status = TrainerStatus.INITIALIZING if self.state.status is TrainerStatus.RUNNING else self.state.status
        return kept | {"state": TrainerState(status), "_resume": None}

    def _planned_epochs(self) -> int:
        """Return `max_epochs`, or what `fit` makes of its absence."""
        if self.max_epochs is not None:
            return self.max_epochs
        is_timed = any(isinstance(each, Timer) and each.time_remaining() is not None for each in self.callbacks)
        return -1 if is_timed or self.max_steps != -1 else 1000

    def _save(self, path: Location, weights_only: bool, storage_options: Any) -> None:
        session, resume = self._session, self._resume
        assert resume is not None
        with self.profiler.profile("[Trainer].save_checkpoint"), session.ranks.together("`save_checkpoint`"):
            options = {} if storage_options is None else {"storage_options": storage_options}
            checkpoint = checkpoints.gather(session, resume, weights_only=weights_only)
            self.hooks.strategy_save_checkpoint(checkpoint, path, **options)

    def _attach_for_saving(self) -> None:
        if not hasattr(self.strategy, "lightning_module"):
            raise MisconfigurationException(
                "There is no module to save yet. Call `fit` or another entry point, or `strategy.connect(model)`."
            )
        session = self._new_call(TrainerFn.FITTING, self.strategy.lightning_module, None, joins_ranks=False).session
        session.attach()
        session.hooks.release()

    def _load_training_data(self) -> None:
        session = self._session
        if (session.training_data.feed is None or session.loaders.is_outdated("train")) and self._resume is not None:
            session.training_data.load(self._resume.request_loader)

    def _best_unless_given(self, model: Module | None, ckpt_path: CheckpointPath) -> CheckpointPath:
        if model is not None or ckpt_path is not None or not getattr(self.checkpoint_callback, "best_model_path", ""):
            return ckpt_path
        warnings.warn(
            'With neither a module nor `ckpt_path`, the best checkpoint of `fit` is loaded. Pass `ckpt_path="best"` '
            "to say so, or the module to use its weights as they are.",
            stacklevel=3,
        )
        return "best"

    def _in_children(self, fn: TrainerFn, model: Any, *arguments: Any) -> list[dict[str, float]]:
        """Have new processes make the call. `arguments` are those after the module, in order."""
        module = getattr(model, "_orig_mod", self._given_or_latest(fn, model))
        _check_classes(fn, module, None)
        self.datamodule = next((each for each in arguments if isinstance(each, DataModule)), self.datamodule)
        results: list[dict[str, float]] = run_spawned(self, getattr(Trainer, fn), module, (model, *arguments))
        return results

    def _given_or_latest(self, fn: TrainerFn, model: Any) -> Any:
        if model is None and (model := self.lightning_module) is None:
            raise MisconfigurationException(f"This trainer has run no module yet. Pass one: `trainer.{fn}(model)`.")
        return model

    def _new_evaluation(self, fn: TrainerFn, model: Any, datamodule: Any, name: str, loaders: Any) -> EntryPoint:
        if isinstance(loaders, DataModule) and datamodule is None:
            loaders, datamodule = None, loaders
        return self._new_call(fn, self._given_or_latest(fn, model), datamodule, **{name: loaders})

    def _new_call(
        self, fn: TrainerFn, model: Any, datamodule: Any, joins_ranks: bool = True, **loaders: Any
    ) -> EntryPoint:
        if self.state.status is TrainerStatus.RUNNING:
            raise MisconfigurationException(
                f"`Trainer.{fn}` was called from inside this trainer's `{self.state.fn}`. Call it afterwards."
            )
        if joins_ranks and has_to_spawn(self.strategy):
            raise MisconfigurationException(
                "A `Tuner` cannot search in spawned ranks. Give it a trainer for one device."
            )
        compiler = None
        if isinstance(model, torch.nn.Module) and type(model).__name__ == "OptimizedModule":  # From `torch.compile`.
            model, compiler = model._orig_mod, model.dynamo_ctx  # noqa: SLF001
        _check_classes(fn, model, datamodule)
        if datamodule is not None and any(given is not None for given in loaders.values()):
            raise MisconfigurationException(f"`Trainer.{fn}` got both loaders and a datamodule. Pass only one of them.")
        self._session = new_session(self, self._across_calls, fn, model, datamodule, loaders, joins_ranks=joins_ranks)
        earlier = self._resume if self._resume and self._resume.session.module is model else None
        self._resume = Resume(self._session, earlier) if fn is TrainerFn.FITTING or earlier is None else earlier
        return EntryPoint(self, self._across_calls, self._session, self._resume, compiler)

    def _evaluate(
        self, call: EntryPoint, ckpt_path: CheckpointPath, weights_only: bool | None, verbose: bool
    ) -> list[dict[str, float]]:
        fn = call.session.fn
        results = call.execute(lambda: EvaluationLoop(call.session, STAGES[fn][0]).evaluate(), ckpt_path, weights_only)
        values = {name: value for result in results for name, value in result.items()}
        if verbose and values and self.is_global_zero:
            width = max(map(len, values))
            print(f"Results of {fn}", *(f"  {name:<{width}}  {values[name]:.6g}" for name in sorted(values)), sep="\n")
        return results


def _check_classes(fn: TrainerFn, model: Any, datamodule: Any) -> None:
    for given, kind in ((model, Module), (datamodule, DataModule)):
        if not isinstance(given, kind) and (given is not None or kind is Module):
            raise TypeError(
                f"`Trainer.{fn}` needs a `reference_trainer.{kind.__name__}`, not {type(given).__name__}."
                + advice_for(given)
            )


def _as_count(fast_dev_run: int | bool) -> int:
    return 1 if fast_dev_run is True else fast_dev_run


def _choose_algorithms(deterministic: bool | str | None, benchmark: bool | None) -> None:
    if deterministic not in (None, True, False, "warn"):
        raise arguments.bad_argument("deterministic", deterministic, '`True`, `False`, "warn" or `None`')
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Without it, cuBLAS refuses to be deterministic.
    if benchmark is not None or deterministic:
        torch.backends.cudnn.benchmark = bool(benchmark)
