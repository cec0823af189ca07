"""Builds the parts of one call, and points the user's objects at them."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from reference_trainer._base.foreign import lightning_modules_in
from reference_trainer._base.ranks import OneRank
from reference_trainer._base.signals import Signals
from reference_trainer._base.states import STAGES, TrainerFn
from reference_trainer._base.stopping import Stopping
from reference_trainer._data.sources import LoaderSources
from reference_trainer._data.training import TrainingData
from reference_trainer._data.transfer import BatchTransfer
from reference_trainer._data.validation_schedule import ValidationSchedule
from reference_trainer._dispatch import patches
from reference_trainer._dispatch.closing import ClosingHooks
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._dispatch.hosts import remember_defaults
from reference_trainer._dispatch.records import records_of
from reference_trainer._dispatch.signatures import takes_dataloader_iter
from reference_trainer._distributed.many_ranks import RankParts
from reference_trainer._metrics.logger_set import LoggerSet
from reference_trainer._metrics.store import Collection
from reference_trainer._optim.tracked import TrackedOptimizers
from reference_trainer._session import Session
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.callbacks.callback import Callback, Checkpoint, attach_callback, reads_epoch_metrics
from reference_trainer.callbacks.monitoring import is_real_fit
from reference_trainer.datamodule import DataModule
from reference_trainer.module import Module
from reference_trainer.strategies import Precision, Strategy
from reference_trainer.trainer.shortcuts import take_shortcuts
from reference_trainer.trainer.trials import trial_in
from reference_trainer.trainer.view import AcrossCalls
from spec import Hook, Owner, Work

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_BASES = {
    Owner.MODULE: Module,
    Owner.DATAMODULE: DataModule,
    Owner.CALLBACK: Callback,
    Owner.STRATEGY: Strategy,
    Owner.PRECISION: Precision,
}
remember_defaults(Strategy)
remember_defaults(Precision)


def new_session(
    trainer: Trainer,
    across_calls: AcrossCalls,
    fn: TrainerFn,
    module: Module,
    datamodule: DataModule | None,
    passed: dict[str, Any],
    *,
    joins_ranks: bool = True,
    outer: Session | None = None,
) -> Session:
    """`passed` are the caller's loaders, under `train`, `val`, `test` or `predict`. A trial has an `outer` session."""
    strategy, profiler, position, requests = (
        trainer.strategy,
        trainer.profiler,
        across_calls.position,
        across_calls.stop_requests,
    )
    instances = partial(_instances, trainer, module, datamodule)
    hooks = Dispatcher(trainer.registry, instances, _BASES, profiler, STAGES[fn], (trainer, module))
    signals = Signals(partial(_save_for_resuming, trainer), needs_agreement=strategy.world_size > 1)
    ranks = OneRank(signals)
    if outer is not None:
        signals = outer.signals
        ranks = outer.ranks
    elif joins_ranks:
        parts = RankParts(signals, requests, across_calls.metrics, hooks, profiler)
        ranks = strategy.many_ranks(f"`Trainer.{fn}`", module, trainer, position, **parts._asdict()) or ranks
    stopping = Stopping(trainer, position, requests, ranks, counts_epochs=outer is None)
    transfer = BatchTransfer(hooks, strategy.root_device)
    loaders = LoaderSources(passed, across_calls.loaders, hooks, transfer, trainer, position, ranks, profiler)
    training_data = TrainingData(loaders, trainer, position, ranks, lambda: takes_dataloader_iter(module.training_step))
    another = partial(new_session, trainer, across_calls, fn, module, datamodule, passed)
    session: Session = Session(
        fn=fn,
        device=strategy.root_device,
        module=module,
        datamodule=datamodule,
        precision=strategy.precision_plugin,
        settings=trainer,
        profiler=profiler,
        position=position,
        stop_requests=requests,
        metrics=across_calls.metrics,
        eval_modes=across_calls.eval_modes,
        hooks=hooks,
        closing=ClosingHooks(),
        signals=signals,
        ranks=ranks,
        stopping=stopping,
        loaders=loaders,
        training_data=training_data,
        transfer=transfer,
        training_log=Collection(training=True),
        loggers=LoggerSet(trainer, position, requests, profiler, ranks.rank),
        optimizers=TrackedOptimizers(hooks, position, module),
        validation_schedule=ValidationSchedule(training_data, stopping),
        attach=lambda: _attach(trainer, session),
        trial=lambda: trial_in(trainer, session, partial(another, outer=session)),
    )
    return session


def _instances(trainer: Trainer, module: Module, datamodule: DataModule | None) -> list[tuple[Owner, Any]]:
    return [
        (Owner.MODULE, module),
        *([] if datamodule is None else [(Owner.DATAMODULE, datamodule)]),
        *((Owner.CALLBACK, callback) for callback in trainer.callbacks),
        (Owner.STRATEGY, trainer.strategy),
        (Owner.PRECISION, trainer.precision_plugin),
    ]


def _attach(trainer: Trainer, session: Session) -> None:
    hooks, module = session.hooks, session.module
    trainer.strategy.connect(module, hooks)
    module.trainer = trainer
    for nested in lightning_modules_in(module):  # Its own `log` would look for the inner parts of Lightning's trainer.
        patches.unpatch(vars(nested), "dispatch")
        patches.patch(nested, "dispatch", "log", module.log)
    if session.datamodule is not None:
        session.datamodule.trainer, trainer.datamodule = trainer, session.datamodule
    for callback in trainer.callbacks:
        attach_callback(callback, module)
    hooks.bind()
    take_shortcuts(session)
    if session.fn is TrainerFn.FITTING:
        for hook in records_of(hooks.registry).closing:
            if hooks.is_replaced(hook.key):
                _bind_closing_hook(session, hook)
        hooks.settle("on_train_batch_end")  # A step asks `hooks.replaced` about it before its first call.


def _bind_closing_hook(session: Session, hook: Hook) -> None:
    """Callbacks go before the module, except those that save and those that read the module's epoch metrics."""
    owners, readers, savers = [], [], []
    for instance, call in session.hooks.busy_calls(hook.key):
        if isinstance(instance, Checkpoint):
            savers.append(call)
        elif hook.closes is Work.EPOCH and isinstance(instance, Callback) and reads_epoch_metrics(instance):
            readers.append(call)
        else:
            owners.append(call)
    session.hooks.rebind(hook.key, session.closing.combine(hook, owners + readers, savers))


def saver_for_resuming(trainer: Trainer) -> ModelCheckpoint | None:
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    return min(savers, key=lambda each: not each.save_last) if savers and is_real_fit(trainer) else None


def _save_for_resuming(trainer: Trainer) -> None:
    if (saver := saver_for_resuming(trainer)) is not None:
        path = saver.save_for_resuming(trainer)
        with suppress(OSError, ValueError):  # The program may have closed `sys.stdout`, or put in a stream of its own.
            trainer.print(f"Saved {path}. Pass it as `ckpt_path` to go on.")
