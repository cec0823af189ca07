"""Checkpoint ranking, early stopping, precision, logging and timing, broken in one way each."""

from pathlib import Path

import pytorch_lightning as pl
import torch

from conformance.adapters.lightning import PyTorchLightningAdapter
from conformance.adapters.reference import ReferenceAdapter
from reference_trainer import Module
from reference_trainer.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from reference_trainer.profilers import SimpleProfiler
from reference_trainer.strategies import MixedPrecision, Precision
from tests.mutants.mutation import Mutants

mutant = Mutants(ReferenceAdapter)
lightning_mutant = Mutants(PyTorchLightningAdapter)


def _with(**changes):
    return lambda original, *args, **kwargs: original(*args, **kwargs | changes)


@mutant(ModelCheckpoint, "__init__", fails="checkpoints/best.highest", spares="checkpoints/best.lowest")
def mode_is_ignored(*args, **kwargs):
    _with(mode="min")(*args, **kwargs)


@mutant(ModelCheckpoint, "load_state_dict", fails="checkpoints/kept.resumed", spares="checkpoints/kept.highest")
def ranking_is_lost_on_resuming(load, saver, state):
    pass


@mutant(ModelCheckpoint, "load_state_dict", fails="checkpoints/untouched.new_folder", spares="checkpoints/last.alone")
def earlier_folder_is_cleaned(load, saver, state):
    load(saver, state)
    Path(state["best_model_path"]).unlink()


@mutant(
    ModelCheckpoint,
    "on_train_end",
    fails="checkpoints/last.link checkpoints/last.link_to_latest",
    spares="checkpoints/last.top_three",
)
def link_points_at_nothing(end, saver, *args):
    end(saver, *args)
    if saver.save_last == "link":
        last = Path(saver.last_model_path)
        last.unlink()
        last.symlink_to("gone")


@lightning_mutant(
    pl.callbacks.ModelCheckpoint,
    "_remove_checkpoint",
    fails="checkpoints/kept.lowest",
    spares="checkpoints/best.lowest",
)
def displaced_files_pile_up(*args):
    pass


@mutant(EarlyStopping, "load_state_dict", fails="stopping/resumed", spares="stopping/patience")
def patience_starts_again_on_resuming(load, stopper, state):
    load(stopper, state | {"wait_count": 0})


@mutant(EarlyStopping, "__init__", fails="stopping/patience stopping/never", spares="stopping/diverged")
def patience_is_one_short(init, stopper, patience, divergence_threshold, **options):
    init(stopper, patience=patience - (not divergence_threshold), divergence_threshold=divergence_threshold, **options)


@mutant(EarlyStopping, "__init__", fails="stopping/min_delta_highest", spares="stopping/min_delta")
def min_delta_has_one_sign(init, stopper, **options):
    init(stopper, **options)
    stopper.min_delta = -abs(stopper.min_delta)


@mutant(EarlyStopping, "__init__", fails="stopping/good_enough", spares="stopping/diverged")
def threshold_is_ignored(*args, **kwargs):
    _with(stopping_threshold=None)(*args, **kwargs)


@lightning_mutant(pl.callbacks.EarlyStopping, "load_state_dict", fails="stopping/resumed", spares="stopping/patience")
def stopper_state_is_lost(*args):
    pass


@mutant(MixedPrecision, "forward_context", fails="precision/format.autocast", spares="precision/weights.autocast")
def autocast_is_off(_, precision):
    return Precision.forward_context(precision)


@mutant(MixedPrecision, "load_state_dict", fails="precision/resumed_scale", spares="precision/weights.scaled")
def scale_is_lost_on_resuming(*args):
    pass


@mutant(
    torch.amp.GradScaler, "step", fails="precision/weights.scaled.overflow", spares="precision/weights.scaled.clipped"
)
def overflow_reaches_the_weights(_, scaler, optimizer):
    optimizer.step()


@mutant(MixedPrecision, "clip_gradients", fails="precision/weights.scaled.manual_clipped", spares="precision/gradients")
def scaled_gradients_are_clipped(_, *args):
    Precision.clip_gradients(*args)


@lightning_mutant(
    pl.plugins.MixedPrecision, "load_state_dict", fails="precision/resumed_scale", spares="precision/weights.scaled"
)
def scaler_state_is_lost(*args):
    pass


@mutant(Module, "log", fails="metrics/synced.uneven", spares="metrics/synced.even")
def ranks_count_alike(log, module, name, value, **options):
    log(module, name, value, **options | ({"batch_size": 1} if options.get("sync_dist") else {}))


@mutant(Module, "log", fails="metrics/tensors.double", spares="metrics/tensors.validation")
def values_are_rounded_to_float32(log, module, name, value, **options):
    log(module, name, torch.as_tensor(value, dtype=torch.float32), **options)


@mutant(Module, "log", fails="metrics/objects.sanity_check", spares="metrics/steps.test_several")
def metric_object_is_never_reset(log, module, name, value, **options):
    if isinstance(value, torch.nn.Module):
        value.reset = lambda: None
    log(module, name, value, **options)


@mutant(LearningRateMonitor, "on_train_batch_start", fails="metrics/rates.each_step", spares="metrics/rates.manual")
def first_rate_is_always_logged(start, monitor, trainer, *args):
    (group,) = trainer.optimizers[0].param_groups
    rate, group["lr"] = group["lr"], group["initial_lr"]
    start(monitor, trainer, *args)
    group["lr"] = rate


@lightning_mutant(pl.LightningModule, "log", fails="metrics/steps.test_several", spares="metrics/own_epoch.sized")
def sums_are_averaged(log, module, name, value, **options):
    log(module, name, value, **options | {"reduce_fx": "mean"})


@mutant(
    SimpleProfiler,
    "rows",
    fails="profiling/unmodified.validation profiling/module.setup",
    spares="profiling/fetch.train",
)
def only_a_subclass_gets_rows(rows, profiler):
    return [] if type(profiler) is SimpleProfiler else rows(profiler)


@lightning_mutant(
    pl.trainer.connectors.checkpoint_connector._CheckpointConnector,
    "restore_lr_schedulers",
    fails="resume/weights.epoch_end resume/weights.after_fit resume/weights.stateful_loader",
    spares="resume/steps.epoch_end",
)
def scheduler_state_is_lost(*args):
    pass
