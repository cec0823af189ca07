"""Reference trainers that call hooks in the wrong order or with the wrong values, or log wrongly."""

from dataclasses import replace

from conformance.adapters.reference import ReferenceAdapter
from reference_trainer._base.stopping import Stopping
from reference_trainer._data.transfer import BatchTransfer
from reference_trainer._data.validation_schedule import ValidationSchedule
from reference_trainer._dispatch import dispatcher
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._loops.batch_sources import FetchedBatches
from reference_trainer._loops.evaluation import EvaluationLoop
from reference_trainer._loops.fit import FitLoop
from reference_trainer._loops.optimization import AutomaticOptimization
from reference_trainer._loops.validation import Validation
from reference_trainer._metrics.logger_set import LoggerSet
from reference_trainer._metrics.series import Series
from reference_trainer._metrics.store import Collection, MetricStore
from spec import Owner
from tests.mutants.mutation import Mutants

mutant = Mutants(ReferenceAdapter)


@mutant(
    Dispatcher,
    "_bind_one",
    fails="profiling/callback.on_test_epoch_end logging/callback.on_test_epoch_end errors/callback.on_test_epoch_end "
    "order/core.test_sized",
    spares="profiling/module.on_test_epoch_end",
)
def declared_hook_never_fires(bind, hooks, host, hook):
    is_lost = (host.owner, hook.name) == (Owner.CALLBACK, "on_test_epoch_end")
    return (lambda: None) if is_lost else bind(hooks, host, hook)


@mutant(Dispatcher, "hosts", fails="order/callbacks.validate", spares="order/callbacks.fit order/core.validate_sized")
def callbacks_reversed_in_validate(hosts, hooks, *owners):
    order = -1 if hooks._context[0].state.fn == "validate" else 1
    return [host for owner in owners for host in hosts(hooks, owner)[::order]]


@mutant(EvaluationLoop, "__init__", fails="order/core.predict_sized", spares="order/counts.predict_sized")
def end_comes_before_epoch_end(init, loop, *args):
    init(loop, *args)
    loop._hooks = loop._hooks._replace(end=loop._hooks.epoch_end, epoch_end=loop._hooks.end)


@mutant(Dispatcher, "_bind_one", fails="order/counts.skipped_step", spares="order/counts.sized")
def no_batch_end_after_a_skipped_step(bind, hooks, host, hook):
    call = bind(hooks, host, hook)
    return (lambda outputs, *rest: outputs and call(outputs, *rest)) if hook.name == "on_train_batch_end" else call


@mutant(Stopping, "is_granted", fails="order/counts.stop_before_min_steps", spares="order/counts.stop_request")
def min_steps_ignored(_, stopping):
    return stopping.requests.any and stopping.position.epoch >= (stopping.settings.min_epochs or 0)


@mutant(
    ValidationSchedule,
    "is_due",
    fails="order/counts.stop_before_min_epochs_validated",
    spares="order/counts.stop_before_min_epochs order/counts.validation",
)
def refused_stop_validates_after_every_batch(due, schedule):
    return schedule._stopping.requests.any or due(schedule)


@mutant(
    ValidationSchedule, "is_due", fails="order/counts.step_limit_before_validation", spares="order/counts.validation"
)
def stray_validation_at_a_step_limit(due, schedule):
    return schedule._stopping.is_due() or due(schedule)


@mutant(FitLoop, "_run_batches", fails="order/early_epoch_end.mid_epoch", spares="order/counts.sized")
def minus_one_ends_the_whole_fit(run_batches, loop, source):
    run_batches(loop, source)
    loop.session.settings.should_stop |= loop.session.position.batches < loop.session.training_data.count


@mutant(BatchTransfer, "run", fails="arguments/positions.predict_several", spares="arguments/module.predict_step")
def transfer_hooks_always_told_loader_zero(run, transfer, batch, index):
    return run(transfer, batch, 0)


@mutant(
    FetchedBatches, "train_on", fails="arguments/module.on_train_batch_end", spares="arguments/module.training_step"
)
def batch_idx_runs_on_into_the_second_epoch(train_on, source, batch):
    outputs, source.index = train_on(source, batch), source._position.total_batches
    return outputs


@mutant(
    AutomaticOptimization, "run_batch", fails="arguments/positions.accumulation", spares="arguments/positions.unsized"
)
def batch_idx_counts_windows(run_batch, optimization, step, source, batch_idx):
    return run_batch(optimization, step, source, batch_idx // optimization._settings.accumulate_grad_batches)


@mutant(Dispatcher, "call_all", fails="arguments/module.teardown", spares="arguments/module.setup")
def teardown_always_told_fit(call_all, hooks, key, *args):
    return call_all(hooks, key, *(("fit",) if key == "teardown" else args))


@mutant(dispatcher, "fit_signature", fails="arguments/shortened.test", spares="arguments/decorated.test")
def shortened_steps_get_every_argument(fit_signature, *args):
    fit = fit_signature(*args)
    return replace(fit, positional=list(range(fit.declared)))


@mutant(dispatcher, "fit_signature", fails="arguments/decorated.several", spares="arguments/positions.test_several")
def decorated_steps_lose_dataloader_idx(fit_signature, method, *args):
    fit = fit_signature(method, *args)
    return replace(fit, positional=fit.positional[:2]) if hasattr(method, "__wrapped__") else fit


@mutant(Series, "_resolve", fails="logging/module.validation_step", spares="logging/module.test_step")
def validation_step_logs_each_step_by_default(resolve, series, hook, on_step, on_epoch):
    return resolve(series, hook, True if on_step is None and hook.name == "validation_step" else on_step, on_epoch)


@mutant(Series, "_resolve", fails="logging/callback.on_train_epoch_end", spares="logging/module.training_step")
def epoch_hook_accepts_on_step(resolve, series, hook, on_step, on_epoch):
    return resolve(series, hook, None if hook.name == "on_train_epoch_end" else on_step, on_epoch)


@mutant(Series, "add", fails="logging/epochs.val", spares="logging/steps.every_step")
def mean_ignores_batch_size(add, series, value, batch_size):
    add(series, value, 1)


@mutant(Series, "add", fails="logging/extremes.test", spares="logging/epochs.test")
def maximum_starts_from_zero(add, series, value, batch_size):
    if series._reduction == "max":
        add(series, 0.0, batch_size)
    add(series, value, batch_size)


@mutant(Series, "step_value", fails="logging/forked.train", spares="logging/steps.every_step")
def forked_step_value_is_the_running_mean(step_value, series):
    return series.epoch_value() if series.on_epoch else step_value(series)


@mutant(Series, "__init__", fails="logging/withheld", spares="logging/epochs.val")
def logger_false_ignored(init, series, *args):
    init(series, *args)
    series.to_logger = True


@mutant(Collection, "reset", fails="logging/hook_values.train", spares="logging/epochs.train")
def epoch_end_values_never_reset(reset, collection):
    kept = {key: series for key, series in collection.series.items() if key[0].endswith("epoch_end")}
    reset(collection)
    collection.series.update(kept)


@mutant(Collection, "epoch_row", fails="logging/returned.test.several", spares="logging/epochs.test.several")
def every_loader_returns_all_results(epoch_row, collection, dataloader_idx=None):
    return epoch_row(collection)


@mutant(EvaluationLoop, "evaluate", fails="logging/evaluation_steps.val", spares="logging/evaluation_steps.test")
def each_validation_logs_from_step_zero(evaluate, loop):
    loop.session.loggers.load_state_dict({})
    return evaluate(loop)


@mutant(LoggerSet, "send", fails="logging/steps.accumulation", spares="logging/steps.every_step")
def logger_step_counts_batches(send, loggers, values, **_):
    send(loggers, values, default_step=loggers._position.total_batches - 1)


@mutant(LoggerSet, "send", fails="logging/epoch_steps.train", spares="logging/steps.every_step")
def epoch_values_logged_one_step_late(send, loggers, values, **_):
    send(loggers, values, default_step=loggers._position.logger_step)


@mutant(MetricStore, "end_epoch", fails="logging/monitored.train", spares="logging/epochs.train")
def epoch_values_hidden_from_callbacks(end_epoch, store):
    end_epoch(store)
    store._unpublished.clear()


@mutant(ValidationSchedule, "is_due", fails="order/counts.validation_across_epochs", spares="order/counts.validation")
def interval_across_epochs_restarts_with_each(due, schedule):
    schedule._position.total_batches = schedule._position.batches
    return due(schedule)


@mutant(Collection, "batch_size", fails="logging/batch_size.test", spares="logging/epochs.test")
def first_batch_size_used_throughout(batch_size, collection, name):
    return vars(collection).setdefault("first_size", batch_size(collection, name))


@mutant(Validation, "run_if_due", fails="order/stop.mid_epoch_validation", spares="order/stop.epoch_end")
def stop_request_from_validation_forgotten(run_if_due, validation):
    before = validation.session.settings.should_stop
    run_if_due(validation)
    validation.session.settings.should_stop = before
