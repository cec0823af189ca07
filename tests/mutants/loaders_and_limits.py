"""Loaders that the trainer builds again, limits, progress and warnings, broken in one way each."""

import copy
import warnings

import pytorch_lightning as pl
import torch
from torch.utils.data import DistributedSampler

from conformance.adapters.lightning import PyTorchLightningAdapter
from conformance.adapters.reference import ReferenceAdapter
from reference_trainer import CombinedLoader, Module, Trainer
from reference_trainer._checkpoint_io import background
from reference_trainer._data import sources
from reference_trainer._distributed import many_ranks
from reference_trainer.callbacks import (
    BasePredictionWriter,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    Timer,
    TQDMProgressBar,
)
from tests.mutants.mutation import Mutants

mutant = Mutants(ReferenceAdapter)
lightning_mutant = Mutants(PyTorchLightningAdapter)


def _without(name):
    def call(original, *args, **kwargs):
        return original(*args, **{key: value for key, value in kwargs.items() if key != name})

    return call


@mutant(many_ranks, "shard", fails="loaders/own_class.mixin.ranks", spares="loaders/own_class.sampler.ranks")
def own_argument_is_lost_in_sharding(shard, *args):
    loader = shard(*args)
    loader.label = "default"
    return loader


@mutant(DistributedSampler, "set_epoch", fails="loaders/shuffled.ranks", spares="loaders/shuffled.plain")
def shards_are_never_reshuffled(*args):
    pass


@mutant(sources, "unshuffled", fails="loaders/overfit.shuffled loaders/overfit.weighted", spares="loaders/order.val")
def overfitting_goes_on_shuffling(_, given):
    return given


@mutant(CombinedLoader, "__init__", fails="loaders/combined.val.max_size", spares="loaders/combined.val.min_size")
def spent_loader_is_cycled(init, combined, loaders, mode="min_size"):
    init(combined, loaders, "max_size_cycle" if mode == "max_size" else mode)


@mutant(BasePredictionWriter, "on_predict_batch_end", fails="loaders/written.several", spares="loaders/written.one")
def writer_gets_the_batch_index(_, writer, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
    writer.write_on_batch_end(trainer, module, outputs, [batch_idx], batch, batch_idx, dataloader_idx)


@lightning_mutant(
    pl.loops.fit_loop, "_set_sampler_epoch", fails="loaders/epoch.workers", spares="loaders/shuffled.plain"
)
def sampler_is_not_told(*args):
    pass


@mutant(Trainer, "__getattribute__", fails="progress/stage.sanity_check_several", spares="progress/stage.limit_one")
def sanity_check_calls_itself_validation(get, trainer, name):
    if name == "validating":
        return get(trainer, name) or get(trainer, "sanity_checking")
    return False if name == "sanity_checking" else get(trainer, name)


@mutant(Trainer, "__getattribute__", fails="progress/last_batch.limit_below", spares="progress/stage.limit_below")
def no_batch_is_the_last(get, trainer, name):
    return False if name == "is_last_batch" else get(trainer, name)


@mutant(
    Trainer, "__getattribute__", fails="progress/batches.limit_below", spares="progress/batches.validation_interval"
)
def announced_batches_ignore_the_limit(get, trainer, name):
    return len(trainer.train_dataloader or ()) if name == "num_training_batches" else get(trainer, name)


@mutant(
    TQDMProgressBar,
    "on_train_epoch_start",
    fails="progress/console.unsized_validation",
    spares="progress/console.limit_one",
)
def bar_needs_a_length(start, bar, trainer, module):
    int(trainer.num_training_batches)
    start(bar, trainer, module)


@lightning_mutant(
    pl.Trainer, "__getattribute__", fails="progress/batches.test_several_limit", spares="progress/batches.limit_one"
)
def one_count_is_announced_for_all_loaders(get, trainer, name):
    return get(trainer, name)[:1] if name == "num_test_batches" else get(trainer, name)


@mutant(Trainer, "fit", fails="warnings/step_limit warnings/debug_run", spares="warnings/logging")
def any_other_limit_counts_as_none(fit, trainer, *args, **kwargs):
    if trainer.max_steps > 0:
        warnings.warn("`max_epochs` was not set.", stacklevel=1)
    fit(trainer, *args, **kwargs)


@mutant(Module, "log", fails="warnings/ranks_metric_objects warnings/logging", spares="warnings/ranks_synced")
def every_value_needs_syncing(log, module, name, value, **options):
    if not options.get("sync_dist"):
        warnings.warn("Use `sync_dist=True`.", stacklevel=1)
    log(module, name, value, **options)


@mutant(Trainer, "fit", fails="warnings/resumed_after_fit warnings/resumed_from_last", spares="warnings/logging")
def every_checkpoint_is_from_within_an_epoch(fit, trainer, *args, **kwargs):
    if kwargs["ckpt_path"]:
        warnings.warn("The checkpoint was saved mid-epoch.", stacklevel=1)
    fit(trainer, *args, **kwargs)


@mutant(Module, "on_train_start", fails="warnings/accumulation", spares="warnings/logging")
def schedule_steps_before_the_optimizer(start, module):
    for config in module.trainer.lr_scheduler_configs:
        config.scheduler.step()


@lightning_mutant(pl.LightningModule, "log", fails="warnings/logging", spares="warnings/datamodule")
def given_batch_size_is_guessed_again(log, module, *args, **options):
    warnings.warn("Trying to infer the `batch_size`.", stacklevel=1)
    log(module, *args, **options)


@mutant(background, "copy_to_host", fails="checkpoints/kept.background_steps", spares="checkpoints/kept.steps")
def weights_change_while_they_are_written(_, checkpoint):
    return copy.copy(checkpoint)


@mutant(ModelCheckpoint, "__init__", fails="checkpoints/on_exception.training", spares="checkpoints/by_time")
def nothing_is_saved_on_an_exception(*args, **kwargs):
    _without("save_on_exception")(*args, **kwargs)


@mutant(ModelCheckpoint, "__init__", fails="checkpoints/by_time", spares="checkpoints/kept.steps")
def time_interval_is_ignored(*args, **kwargs):
    _without("train_time_interval")(*args, **kwargs)


@mutant(Module, "log", fails="checkpoints/best.nan_first stopping/nan", spares="checkpoints/best.lowest")
def nan_counts_as_zero(log, module, name, value, **options):
    log(module, name, torch.tensor(value).nan_to_num(), **options)


@mutant(EarlyStopping, "on_train_epoch_end", fails="stopping/unsized", spares="stopping/validation_fraction")
def epochs_end_unchecked(*args):
    pass


@mutant(Timer, "on_train_batch_end", fails="stopping/time.resumed", spares="stopping/limit.time_to_spare")
def time_limit_overrules_the_minimum(end, timer, trainer, *args):
    trainer.min_steps = None
    end(timer, trainer, *args)


@mutant(Trainer, "__init__", fails="stopping/limit.debug_test checkpoints/debug_run", spares="stopping/never")
def debug_run_is_a_whole_one(*args, **kwargs):
    _without("fast_dev_run")(*args, **kwargs)


@mutant(Trainer, "__init__", fails="effects/modes.no_inference.test_sized", spares="effects/modes.test_sized")
def inference_mode_stays_on(*args, **kwargs):
    _without("inference_mode")(*args, **kwargs)


@mutant(
    GradientAccumulationScheduler,
    "on_train_epoch_start",
    fails="effects/weights.later_window",
    spares="effects/weights.accumulation",
)
def window_never_changes(*args):
    pass


@mutant(Module, "optimizer_zero_grad", fails="effects/closure.plain", spares="effects/weights.sized")
def closure_clears_gradients_once(zero, module, epoch, batch_idx, optimizer):
    if vars(module).get("cleared") != (epoch, batch_idx):
        module.cleared = (epoch, batch_idx)
        zero(module, epoch, batch_idx, optimizer)


@mutant(Module, "log", fails="metrics/synced.steps", spares="metrics/synced.even")
def syncing_changes_the_tensor(log, module, name, value, **options):
    log(module, name, value, **options)
    if torch.is_tensor(value):
        torch.distributed.all_reduce(value)


@mutant(Module, "log", fails="metrics/unsent.validation", spares="metrics/steps.test_several")
def everything_reaches_the_logger(*args, **kwargs):
    _without("logger")(*args, **kwargs)


@lightning_mutant(pl.trainer.call, "_interrupt", fails="metrics/closed.fault", spares="metrics/closed.fit")
def logger_is_left_open_after_a_fault(*args):
    pass


@lightning_mutant(
    pl.LightningModule,
    "transfer_batch_to_device",
    fails="transfer/container.named_tuple",
    spares="transfer/container.dataclass",
)
def named_tuple_becomes_a_tuple(transfer, module, batch, *args):
    batch = transfer(module, batch, *args)
    return tuple(batch) if isinstance(batch, tuple) else batch
