"""Attributes, the console, warnings that are due and rarer kinds of programs, broken in one way each."""

import warnings
from contextlib import suppress

import pytorch_lightning as pl
from pytorch_lightning.callbacks.prediction_writer import WriteInterval
from pytorch_lightning.core import saving
from pytorch_lightning.loops import _EvaluationLoop, _PredictionLoop, _TrainingEpochLoop, fetchers
from pytorch_lightning.loops.optimization.automatic import ClosureResult
from pytorch_lightning.loops.optimization.manual import ManualResult
from pytorch_lightning.trainer.connectors import data_connector
from pytorch_lightning.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from pytorch_lightning.utilities.combined_loader import _MaxSize

from conformance.adapters.lightning import PyTorchLightningAdapter
from conformance.adapters.reference import ReferenceAdapter
from reference_trainer import Module, Trainer
from reference_trainer._resume import checkpoint
from reference_trainer.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    ModelSummary,
    Timer,
    lr_monitor,
)
from tests.mutants.mutation import Mutants

mutant = Mutants(ReferenceAdapter)
lightning_mutant = Mutants(PyTorchLightningAdapter)


@mutant(
    EarlyStopping,
    "on_train_end",
    fails="attributes/stopping.patience_exhausted attributes/stopping.non_finite_metric",
    spares="attributes/stopping.not_stopped stopping/patience",
)
def stop_is_forgotten_at_the_end(_, stopper, *args):
    stopper.stopped_epoch = 0


@mutant(lr_monitor, "_named_groups", fails="attributes/rates.two_optimizers", spares="attributes/rates.named_groups")
def optimizers_of_one_class_share_a_name(find, trainer):
    return [(name.removesuffix("-1"), *rest) for name, *rest in find(trainer)]


@mutant(checkpoint, "to_lightning", fails="attributes/counts.manual", spares="attributes/counts.fit")
def manual_steps_are_saved_as_automatic(translate, progress, automatic):
    return translate(progress, automatic=True)


@mutant(Trainer, "predict", fails="attributes/predictions.one", spares="effects/predictions.sized")
def one_loaders_predictions_are_nested(predict, *args, **kwargs):
    return [predict(*args, **kwargs)]


@lightning_mutant(
    pl.callbacks.ModelCheckpoint, "on_train_end", fails="attributes/ranking.min", spares="checkpoints/best.lowest"
)
def worst_kept_score_is_the_best_one(_, saver, *args):
    saver.kth_value = saver.best_model_score


@lightning_mutant(_LoggerConnector, "teardown", fails="attributes/metrics.test", spares="metrics/results.unsent")
def bar_metrics_end_as_all_metrics(_, connector):
    connector._progress_bar_metrics = dict(connector._callback_metrics)


@lightning_mutant(
    pl.callbacks.StochasticWeightAveraging,
    "reset_momenta",
    fails="attributes/after_averaging",
    spares="weights/stochastic_average.running_mean",
)
def normalisation_keeps_no_momentum(*args):
    pass


@lightning_mutant(
    pl.callbacks.StochasticWeightAveraging,
    "reset_batch_norm_and_save_state",
    fails="weights/stochastic_average.running_mean",
    spares="weights/stochastic_average.from_epoch",
)
def statistics_go_on_from_training(*args):
    pass


@mutant(EarlyStopping, "_log_info", fails="console/verbose.stopping", spares="console/verbose.timer")
def early_stopping_says_nothing(*args):
    pass


@mutant(Timer, "__init__", fails="console/verbose.timer", spares="console/verbose.stopping")
def timer_is_always_verbose(build, timer, **options):
    build(timer, **options | {"verbose": True})


@mutant(ModelCheckpoint, "__init__", fails="console/verbose.checkpoints", spares="checkpoints/best.verbose")
def checkpointing_is_never_verbose(build, saver, **options):
    build(saver, **options | {"verbose": False})


@mutant(ModelSummary, "__init__", fails="console/layers.text", spares="monitors/summary.text")
def summary_ignores_its_depth(build, summary, max_depth=1):
    build(summary)


@lightning_mutant(_EvaluationLoop, "_print_results", fails="console/results.test", spares="console/results.validate")
def loaders_are_printed_in_reverse(show, loop, results, stage):
    show(results[::-1], stage)


@mutant(
    warnings,
    "warn",
    fails="warnings/due.eval_mode warnings/due.missing_weights warnings/due.schedule_monitor",
    spares="warnings/logging warnings/due.data_position",
)
def nothing_draws_a_warning(*args, **kwargs):
    pass


@mutant(Trainer, "test", fails="warnings/due.several_best", spares="warnings/due.skipped_step")
def one_checkpoint_callback_counts_as_several(test, *args, **kwargs):
    warnings.warn("There are several `ModelCheckpoint`s.", stacklevel=1)
    return test(*args, **kwargs)


@lightning_mutant(
    pl.loops.training_epoch_loop, "rank_zero_warn", fails="warnings/due.data_position", spares="warnings/due.eval_mode"
)
def lost_position_goes_unmentioned(*args, **kwargs):
    pass


@lightning_mutant(
    ClosureResult, "asdict", fails="arguments/outputs.tensor arguments/outputs.dict", spares="effects/weights.sized"
)
def hooks_get_the_loss_with_its_graph(as_dict, result):
    return as_dict(result) | {"loss": result.closure_loss}


@lightning_mutant(
    ManualResult, "asdict", fails="arguments/outputs.manual.dict", spares="arguments/outputs.manual.tensor"
)
def manual_steps_lose_their_other_outputs(as_dict, result):
    return {name: value for name, value in as_dict(result).items() if name == "loss"}


@lightning_mutant(
    fetchers._DataFetcherWrapper,
    "__next__",
    fails="arguments/dataloader_iter.test_several",
    spares="arguments/dataloader_iter.predict",
)
def iterator_always_names_the_first_loader(fetch, wrapper):
    fetched = fetch(wrapper)
    wrapper.data_fetcher._dataloader_idx = 0
    return fetched


@lightning_mutant(
    fetchers._DataLoaderIterDataFetcher,
    "__next__",
    fails="arguments/dataloader_iter.two_batches",
    spares="arguments/outputs.tensor",
)
def iterator_skips_a_batch_between_steps(fetch, fetcher):
    iterator = fetch(fetcher)
    if fetcher.fetched:
        next(iterator)
    return iterator


@lightning_mutant(
    _LoggerConnector,
    "configure_logger",
    fails="metrics/loggers.same_rows metrics/loggers.checkpoints metrics/loggers.default",
    spares="metrics/loggers.epoch",
)
def only_a_first_given_logger_is_used(configure, connector, logger):
    configure(connector, logger[0] if isinstance(logger, list) else logger is not True and logger)


@lightning_mutant(_LoggerConnector, "log_metrics", fails="metrics/loggers.epoch", spares="metrics/loggers.same_rows")
def rows_lack_the_epoch(log, connector, metrics, step=None):
    log(connector, metrics, connector.trainer.global_step if step is None else step)


@mutant(Module, "log", fails="metrics/reduction.capitals refusals/log.reduction", spares="metrics/reduction.avg")
def unknown_reductions_are_means(log, module, *args, reduce_fx="mean", **options):
    log(module, *args, reduce_fx=reduce_fx if reduce_fx in ("sum", "min", "max") else "mean", **options)


@lightning_mutant(
    _TrainingEpochLoop,
    "_should_check_val_fx",
    fails="checkpoints/spaced.validating",
    spares="checkpoints/spaced.saving",
)
def validation_by_time_never_comes(*args):
    return False


@lightning_mutant(
    pl.callbacks.ModelCheckpoint,
    "_save_last_checkpoint",
    fails="checkpoints/untouched.another_runs_last",
    spares="checkpoints/last.manual_steps",
)
def another_runs_last_file_is_replaced(save, saver, *args):
    saver._enable_version_counter = False
    save(saver, *args)


@lightning_mutant(
    _TrainingEpochLoop, "on_advance_end", fails="errors/terminated.mid_epoch", spares="errors/terminated.epoch_end"
)
def sigterm_waits_for_the_epochs_end(end, *args):
    with suppress(SystemExit):
        end(*args)


@mutant(
    GradientAccumulationScheduler, "__init__", fails="effects/weights.scheduled_windows", spares="effects/weights.sized"
)
def first_epoch_never_accumulates(build, scheduler, scheduling):
    build(scheduler, scheduling | {0: 1})


@lightning_mutant(
    pl.callbacks.BasePredictionWriter, "setup", fails="loaders/written.by_epoch", spares="loaders/written.one"
)
def writer_gets_every_interval(_, writer, *args, **kwargs):
    writer.interval = WriteInterval.BATCH_AND_EPOCH


@lightning_mutant(
    data_connector, "_update_dataloader", fails="loaders/own_class.array.argument", spares="loaders/written.one"
)
def rebuilt_loader_loses_its_label(rebuild, *args, **kwargs):
    loader = rebuild(*args, **kwargs)
    loader.label = None
    return loader


@lightning_mutant(
    _PredictionLoop,
    "_verify_dataloader_idx_requirement",
    fails="refusals/signature.predict_hook_without_index",
    spares="refusals/signature.step_without_index",
)
def prediction_hooks_are_not_looked_at(*args):
    pass


@lightning_mutant(
    ClosureResult, "from_training_step_output", fails="refusals/step.text", spares="refusals/step.no_loss"
)
def text_counts_as_a_skipped_step(convert, output, normalize):
    return convert(None if isinstance(output, str) else output, normalize)


@mutant(Trainer, "__init__", fails="refusals/accepted.no_steps", spares="refusals/accepted.no_epochs")
def no_steps_means_no_limit(build, trainer, **options):
    build(trainer, **options | {"max_steps": options["max_steps"] or -1})


@lightning_mutant(saving, "load_hparams_from_tags_csv", fails="state/rebuilt.edited_table", spares="state/rebuilt.dict")
def table_is_read_as_text(load, path):
    return {name: str(value) for name, value in load(path).items()}


@lightning_mutant(
    pl.callbacks.ModelPruning,
    "apply_lottery_ticket_hypothesis",
    fails="weights/pruned.lottery_ticket.first weights/pruned.resampled",
    spares="weights/pruned.share",
)
def pruning_keeps_the_trained_weights(*args):
    pass


@lightning_mutant(
    pl.callbacks.BatchSizeFinder,
    "on_test_start",
    fails="weights/after_search.test",
    spares="weights/after_search.predict",
)
def no_search_before_a_test(*args):
    pass


@lightning_mutant(
    pl.callbacks.SpikeDetection,
    "_is_spike",
    fails="monitors/spike.tensor monitors/spike.dict",
    spares="monitors/functions",
)
def no_loss_is_a_spike(*args):
    return False


@lightning_mutant(pl.callbacks.LambdaCallback, "setup", fails="monitors/functions", spares="monitors/spike.dict")
def one_function_is_forgotten(_, callback, *args, **kwargs):
    del callback.on_validation_end


@lightning_mutant(
    pl.callbacks.ThroughputMonitor, "setup", fails="monitors/throughput.rates", spares="monitors/throughput.predict"
)
def operations_are_not_counted(set_up, monitor, *args, **kwargs):
    set_up(monitor, *args, **kwargs)
    monitor._module_has_flops = False


@lightning_mutant(_MaxSize, "__next__", fails="loaders/numbered.val.max_size", spares="loaders/combined.val.max_size")
def longest_loader_is_never_counted(fetch, combined):
    batch, _, loader = fetch(combined)
    return batch, 0, loader


@lightning_mutant(
    pl.callbacks.ModelCheckpoint,
    "_ModelCheckpoint__warn_if_dir_not_empty",
    fails="warnings/empty_folder",
    spares="warnings/one_batch",
)
def every_folder_is_said_to_have_files(_, saver, folder):
    warnings.warn("The folder is not empty.", stacklevel=1)
