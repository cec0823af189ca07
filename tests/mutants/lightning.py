"""Lightning, broken in one way each."""

from contextlib import suppress

from pytorch_lightning.callbacks import device_stats_monitor
from pytorch_lightning.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from pytorch_lightning.strategies import DDPStrategy, Strategy
from pytorch_lightning.trainer import call
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector
from pytorch_lightning.trainer.connectors.data_connector import _DataConnector
from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultCollection

from conformance.adapters.lightning import PyTorchLightningAdapter
from tests.mutants.mutation import Mutants

mutant = Mutants(PyTorchLightningAdapter)


@mutant(call, "_call_lightning_datamodule_hook", fails="profiling/datamodule.setup", spares="profiling/module.setup")
def datamodule_called_through_a_side_door(_, trainer, name, *args):
    return getattr(trainer.datamodule, name)(*args)


@mutant(_PredictionLoop, "_on_before_fetch", fails="profiling/fetch.predict", spares="profiling/fetch.test")
def predict_fetch_counted_twice(before, loop):
    before(loop)
    loop._on_after_fetch()
    before(loop)


@mutant(call, "_call_strategy_hook", fails="transfer/once.sized", spares="transfer/once.test_sized")
def last_batch_transferred_twice(call_hook, trainer, name, *args, **kwargs):
    if name == "batch_to_device" and trainer.training and trainer.is_last_batch:
        call_hook(trainer, name, *args, **kwargs)
    return call_hook(trainer, name, *args, **kwargs)


@mutant(Strategy, "batch_to_device", fails="transfer/results.predict", spares="transfer/results.test")
def predict_drops_the_transferred_batch(to_device, strategy, batch, *args, **kwargs):
    moved = to_device(strategy, batch, *args, **kwargs)
    return batch if strategy.lightning_module.trainer.predicting else moved


@mutant(_EvaluationLoop, "reset", fails="fetch/starts.validation", spares="fetch/starts.sized")
def evaluation_loader_started_twice(reset, loop):
    reset(loop)
    reset(loop)


@mutant(_FitLoop, "advance", fails="fetch/count.limit_below", spares="fetch/identity.limit_below")
def one_more_pull_after_an_epoch(advance, loop):
    advance(loop)
    next(loop._combined_loader._iterator.iterators[0], None)


@mutant(_EvaluationLoop, "_on_evaluation_epoch_start", fails="order/core.sanity_check", spares="order/core.validation")
def sanity_check_has_no_epoch_start(epoch_start, loop):
    if not loop.trainer.sanity_checking:
        epoch_start(loop)


@mutant(_TrainingEpochLoop, "_should_check_val_epoch", fails="order/counts.validation", spares="order/counts.sized")
def only_the_first_epoch_is_validated(should_check, loop):
    return loop.trainer.current_epoch == 0 and should_check(loop)


@mutant(_EvaluationLoop, "_build_kwargs", fails="arguments/positions.test_several", spares="arguments/module.test_step")
def dataloader_idx_always_zero(build, loop, batch, batch_idx, dataloader_idx):
    return build(loop, batch, batch_idx, dataloader_idx and 0)


@mutant(_ResultCollection, "reset", fails="logging/epochs.train", spares="logging/steps.every_step")
def epoch_metrics_never_reset(*args, **kwargs):
    pass


@mutant(_CheckpointConnector, "restore_lr_schedulers", fails="resume/weights.plateau", spares="resume/steps.after_fit")
def scheduler_state_not_restored(*_):
    pass


@mutant(_EvaluationLoop, "_on_evaluation_end", fails="errors/module.on_test_end", spares="errors/module.on_test_start")
def errors_at_the_end_of_evaluation_swallowed(end, loop):
    with suppress(Exception):
        end(loop)


@mutant(_EvaluationLoop, "_on_evaluation_model_train", fails="isolation/mode.test", spares="effects/modes.test_sized")
def module_left_in_eval_mode(*_):
    pass


@mutant(
    _TrainingEpochLoop,
    "_num_ready_batches_reached",
    fails="effects/weights.accumulation",
    spares="effects/weights.sized",
)
def unfinished_window_dropped(*_):
    return False


@mutant(
    _DataConnector, "_requires_distributed_sampler", fails="fetch/ranks.train fetch/ranks.val", spares="effects/ranks"
)
def every_rank_gets_all_data(*_):
    return False


@mutant(DDPStrategy, "configure_ddp", fails="effects/ranks", spares="fetch/ranks.train")
def gradients_not_averaged(configure, strategy):
    configure(strategy)
    strategy.model.require_backward_grad_sync = False


@mutant(DDPStrategy, "batch_to_device", fails="transfer/ranks.fit transfer/ranks.test", spares="transfer/once.sized")
def second_rank_transfers_twice(transfer, strategy, batch, *args, **kwargs):
    return transfer(
        strategy, transfer(strategy, batch, *args, **kwargs) if strategy.global_rank else batch, *args, **kwargs
    )


@mutant(call, "_call_lightning_module_hook", fails="profiling/ranks", spares="profiling/counts.unsized")
def only_the_first_rank_is_profiled(call_hook, trainer, name, *args, **kwargs):
    if trainer.global_rank and name == "on_train_batch_end":
        return getattr(trainer.lightning_module, name)(*args)
    return call_hook(trainer, name, *args, **kwargs)


@mutant(device_stats_monitor, "_prefix_metric_keys", fails="devices/values.train", spares="devices/weights")
def a_device_stat_dropped(prefix, stats, *args):
    return prefix(dict(list(stats.items())[1:]), *args)
