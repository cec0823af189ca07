"""Reference trainers that resume, fail, clean up or optimize wrongly."""

from contextlib import nullcontext, suppress

from conformance.adapters.reference import ReferenceAdapter
from reference_trainer import Trainer
from reference_trainer._base.errors import EndOfData
from reference_trainer._base.eval_modes import EvalModes
from reference_trainer._base.position import Position
from reference_trainer._base.stop_requests import StopRequests
from reference_trainer._base.stopping import Stopping
from reference_trainer._data.combined import END
from reference_trainer._data.feed import Feed, StepIterator
from reference_trainer._data.loader_pass import LoaderPass
from reference_trainer._data.sources import LoaderSources
from reference_trainer._data.transfer import BatchTransfer
from reference_trainer._dispatch import states
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._loops import optimization, validation
from reference_trainer._loops.evaluation import EvaluationLoop
from reference_trainer._loops.schedulers import Schedulers
from reference_trainer._loops.validation import Validation
from reference_trainer._metrics.store import MetricStore
from reference_trainer.strategies import Strategy
from reference_trainer.trainer.entry_point import EntryPoint
from spec import Owner
from tests.mutants.mutation import Mutants

mutant = Mutants(ReferenceAdapter)


@mutant(Strategy, "load_optimizer_state_dict", fails="resume/weights.manual", spares="resume/steps.manual")
def optimizer_state_not_restored(load, strategy, saved):
    pass


@mutant(Position, "resume_point", fails="resume/steps.mid_epoch", spares="resume/steps.epoch_end")
def resume_repeats_a_batch(resume_point, position):
    point = resume_point(position)
    point.batches, point.pulled = max(0, point.batches - 1), max(0, point.pulled - 1)
    return point


@mutant(Position, "resume_point", fails="resume/validation.after_validation", spares="resume/steps.after_validation")
def resume_repeats_a_validation(resume_point, position):
    point = resume_point(position)
    point.validation_pending = True
    return point


@mutant(Position, "resume_point", fails="resume/logger_steps.logger", spares="resume/steps.after_fit")
def logger_step_not_restored(resume_point, position):
    point = resume_point(position)
    point.logger_step = 0
    return point


@mutant(Position, "resume_point", fails="resume/weights.plateau", spares="resume/weights.after_fit")
def plateau_scheduler_stepped_again_on_resume(resume_point, position):
    point = resume_point(position)
    point.plateau_pending = True
    return point


@mutant(Feed, "set_epoch", fails="resume/sampler.sampler", spares="fetch/set_epoch.train")
def sampler_counts_epochs_from_the_resume(set_epoch, feed, epoch):
    set_epoch(feed, epoch - vars(feed).setdefault("first_epoch", epoch))


@mutant(Stopping, "is_due", fails="resume/finished.steps", spares="fetch/identity.step_limit")
def step_limit_checked_only_after_a_step(is_due, stopping):
    step = stopping.position.global_step
    return step > vars(stopping).setdefault("first_step", step) and is_due(stopping)


@mutant(Strategy, "load_model_state_dict", fails="resume/evaluation.predict", spares="resume/evaluation.test")
def predict_ignores_the_saved_weights(load, strategy, *args):
    if strategy.lightning_module.trainer.state.fn != "predict":
        load(strategy, *args)


@mutant(states, "_state_key", fails="resume/callback_states", spares="arguments/callback.load_state_dict")
def callbacks_share_one_state(state_key, instance):
    return state_key(instance).rstrip("0123456789")


@mutant(Validation, "sanity_check", fails="errors/during.sanity_check", spares="errors/module.validation_step")
def sanity_check_swallows_errors(sanity_check, loop):
    with suppress(Exception):
        sanity_check(loop)


@mutant(LoaderPass, "next_or_end", fails="errors/dataset.unsized errors/dataset.validation", spares="errors/reusable")
def broken_dataset_taken_for_its_end(next_or_end, fetcher):
    with suppress(OSError):
        return next_or_end(fetcher)
    return END


@mutant(StepIterator, "feed", fails="errors/during.dataloader_iter", spares="errors/module.training_step")
def any_error_ends_a_self_fed_epoch(feed, batches, *args):
    try:
        return feed(batches, *args)
    except Exception:
        raise EndOfData from None


@mutant(BatchTransfer, "run", fails="errors/module.on_after_batch_transfer", spares="errors/module.training_step")
def transfer_errors_wrapped(run, transfer, *args):
    try:
        return run(transfer, *args)
    except Exception as error:
        raise RuntimeError("The batch could not be transferred.") from error


@mutant(Dispatcher, "call_all", fails="errors/during.last_batch", spares="arguments/callback.on_exception")
def only_the_first_callback_hears_of_a_fault(call_all, hooks, key, *args):
    if key != "on_exception":
        return call_all(hooks, key, *args)
    hooks.calls_on(key, Owner.CALLBACK)[0][1](*args)
    return []


@mutant(EntryPoint, "_recover", fails="errors/teardown", spares="errors/on_exception")
def no_teardown_after_a_fault(recover, call, error):
    call._needs_teardown = False
    return recover(call, error)


@mutant(StopRequests, "assign", fails="isolation/stop_request", spares="order/counts.stop_request")
def stop_request_is_never_cleared(assign, requests, wanted):
    assign(requests, wanted or requests.any)


@mutant(LoaderSources, "request", fails="isolation/sequel.test_twice.datamodule", spares="isolation/sequel.test_twice")
def loader_hooks_asked_once_for_each_trainer(request, sources, name, mode):
    if not sources.given and name in sources.latest.given:
        return sources.latest.given[name]
    return request(sources, name, mode)


@mutant(EvalModes, "restore", fails="isolation/frozen_part", spares="effects/modes.validation_interval")
def validation_thaws_a_frozen_part(_, modes):
    for module, _ in modes.before.values():
        module.train()


@mutant(
    validation, "isolated_randomness", fails="isolation/sanity_check_randomness", spares="effects/weights.sanity_check"
)
def sanity_check_uses_up_random_numbers(*_):
    return nullcontext()


@mutant(MetricStore, "clear", fails="isolation/sanity_check_metrics", spares="logging/epochs.val.sanity_check")
def sanity_metrics_stay_visible(*_):
    pass


@mutant(optimization, "_loss", fails="effects/weights.accumulation", spares="effects/weights.sized")
def accumulated_loss_not_scaled(loss, outputs, window):
    return loss(outputs, 1)


@mutant(EvaluationLoop, "evaluate", fails="effects/weights.validation_in_window", spares="effects/weights.validation")
def validation_erases_accumulated_gradients(evaluate, loop):
    loop.session.module.zero_grad()
    return evaluate(loop)


@mutant(Position, "open_batch", fails="effects/weights.accumulation_above_length", spares="effects/weights.sized")
def unfinished_window_dropped(open_batch, position, is_last, window):
    open_batch(position, is_last, window)
    position.closes_window = (position.batches + 1) % window == 0


@mutant(Schedulers, "_step", fails="effects/schedule.every_other_epoch", spares="effects/schedule.each_epoch")
def scheduler_frequency_off_by_one(step, schedulers, interval, elapsed, *, plateau):
    step(schedulers, interval, elapsed - 1, plateau=plateau)


@mutant(Schedulers, "_step", fails="effects/schedule.plateau_in_training", spares="effects/schedule.each_epoch")
def plateau_scheduler_stepped_twice(step, schedulers, interval, elapsed, *, plateau):
    for _ in range(1 + plateau):
        step(schedulers, interval, elapsed, plateau=plateau)


@mutant(EvaluationLoop, "_start", fails="effects/modes.test_several", spares="effects/modes.test_sized")
def second_loader_runs_in_train_mode(start, loop, feed, count, index):
    if index:
        loop.session.module.train()
    return start(loop, feed, count, index)


@mutant(Trainer, "predict", fails="effects/predictions.several_limit", spares="effects/predictions.sized")
def predictions_of_earlier_loaders_lost(predict, *args, **kwargs):
    predictions = predict(*args, **kwargs)
    return predictions[-1] if isinstance(predictions[-1], list) else predictions
