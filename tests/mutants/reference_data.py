"""Reference trainers that profile, transfer or fetch wrongly."""

from dataclasses import replace

from conformance.adapters.reference import ReferenceAdapter
from reference_trainer._data.combined import END, CombinedLoader, CombinedPass
from reference_trainer._data.feed import Feed, StepIterator
from reference_trainer._data.loader_pass import LoaderPass
from reference_trainer._data.sources import LoaderSources
from reference_trainer._data.transfer import BatchTransfer
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._loops.batch_sources import FetchedBatches
from reference_trainer._loops.evaluation import EvaluationLoop
from reference_trainer._loops.fit import FitLoop
from reference_trainer.profilers import Profiler, SimpleProfiler
from reference_trainer.strategies import Strategy
from spec import Owner
from tests.mutants.mutation import Mutants

mutant = Mutants(ReferenceAdapter)


@mutant(Profiler, "timed", fails="profiling/datamodule.setup", spares="profiling/module.setup")
def datamodule_hooks_unprofiled(timed, profiler, name, function):
    return function if name.startswith("[DataModule]") else timed(profiler, name, function)


@mutant(Profiler, "timed", fails="profiling/module.on_train_batch_end", spares="profiling/module.on_train_batch_start")
def span_stops_before_its_call(timed, profiler, name, function):
    if not name.endswith(".on_train_batch_end"):
        return timed(profiler, name, function)

    def call(*args):
        timed(profiler, name, lambda: None)()
        return function(*args)

    return call


@mutant(SimpleProfiler, "rows", fails="profiling/module.training_step", spares="profiling/module.backward")
def row_drops_its_first_call(rows, profiler):
    return [replace(row, calls=row.calls - row.name.endswith(".training_step")) for row in rows(profiler)]


@mutant(Profiler, "timed", fails="profiling/counts.several_callbacks", spares="profiling/callback.on_train_start")
def last_of_three_callbacks_unprofiled(timed, profiler, name, function):
    return function if "Callback2." in name else timed(profiler, name, function)


@mutant(Profiler, "timed", fails="profiling/fetch.test.several", spares="profiling/fetch.test")
def second_loader_unprofiled(timed, profiler, name, function):
    return function if "idx_1" in name else timed(profiler, name, function)


@mutant(Profiler, "timed", fails="profiling/fetch.val.sanity_check", spares="profiling/fetch.val")
def sanity_fetches_unprofiled(timed, profiler, name, function):
    return function if ".sanity_" in name else timed(profiler, name, function)


@mutant(Dispatcher, "_bind_one", fails="profiling/counts.accumulation", spares="profiling/module.on_after_backward")
def hook_unprofiled_with_accumulation(bind, hooks, host, hook):
    if hook.name == "on_after_backward" and hooks._context[0].accumulate_grad_batches > 1:
        hook = hook.model_copy(update={"profiled": False})
    return bind(hooks, host, hook)


@mutant(
    FitLoop, "_finish_unannounced_end", fails="profiling/balance.dataloader_iter", spares="profiling/balance.manual"
)
def span_left_open_at_the_end_of_data(end, loop):
    loop.session.profiler.start("[TrainingEpochLoop].train_dataloader_next")
    end(loop)


@mutant(EvaluationLoop, "_run_loader", fails="profiling/tight.predict_several", spares="profiling/fetch.predict")
def fetch_span_holds_the_steps(run_loader, loop, chain, count, index, which):
    with loop.session.profiler.profile(f"[EvaluationEpochLoop].{loop.stage.short_name}_dataloader_idx_{index}_next"):
        run_loader(loop, chain, count, index, which)


@mutant(FitLoop, "_run_batches", fails="transfer/once.sized transfer/default.train", spares="transfer/once.test_sized")
def last_batch_transferred_twice(run_batches, loop, source):
    run_batches(loop, source)
    if loop.session.position.last_batch:
        loop.session.transfer.run(source.batch, 0)


@mutant(BatchTransfer, "run", fails="transfer/once.sanity_check", spares="transfer/once.validation")
def sanity_batches_not_transferred(run, transfer, batch, index):
    return batch if transfer._hooks._context[0].sanity_checking else run(transfer, batch, index)


@mutant(BatchTransfer, "run", fails="transfer/results.test_several_unsized", spares="transfer/results.test")
def second_loader_loses_the_transferred_batch(run, transfer, batch, index):
    moved = run(transfer, batch, index)
    return batch if index else moved


@mutant(Strategy, "batch_to_device", fails="transfer/results.train", spares="transfer/once.sized")
def after_transfer_runs_before_the_move(_, strategy, batch, device, index):
    return strategy.hooks.transfer_batch_to_device(strategy.hooks.on_after_batch_transfer(batch, index), device, index)


@mutant(Dispatcher, "_bind_hook", fails="transfer/precedence.split", spares="transfer/precedence")
def datamodule_takes_hooks_that_it_lacks(bind, hooks, hook):
    bind(hooks, hook)
    if hook.name == "on_after_batch_transfer":
        for host in hooks.hosts(Owner.DATAMODULE):
            hooks.on_after_batch_transfer = hooks._bind_one(host, hook)


@mutant(FetchedBatches, "train_on", fails="transfer/around.train", spares="transfer/results.train")
def batch_end_gets_the_untransferred_batch(train_on, source, batch):
    outputs, source.batch = train_on(source, batch), batch
    return outputs


@mutant(LoaderPass, "close", fails="fetch/count.limit_below fetch/identity.stream", spares="fetch/count.sized")
def one_more_pull_at_a_limit(close, batches):
    if batches.iterator is not None:
        next(batches.iterator, None)
    close(batches)


@mutant(
    LoaderSources, "start", fails="fetch/starts.workers fetch/starts.validation_workers", spares="fetch/starts.sized"
)
def worker_loaders_started_twice(start, sources, feed, *args, **links):
    if getattr(feed.loader, "num_workers", 0):
        iter(feed.loader)
    return start(sources, feed, *args, **links)


@mutant(LoaderPass, "next_or_end", fails="fetch/identity.unsized", spares="fetch/identity.sized")
def looked_ahead_batch_dropped_at_the_end(next_or_end, batches):
    batch = next_or_end(batches)
    return END if batches.lookahead and batches.done else batch


@mutant(Feed, "count", fails="fetch/identity.limit_one", spares="fetch/identity.limit_below")
def limit_of_one_taken_for_all(count, feed):
    return len(feed.loader) if getattr(feed._settings, feed._limit_name) == 1 else count(feed)


@mutant(Feed, "set_epoch", fails="fetch/set_epoch.combined", spares="fetch/set_epoch.train")
def combined_samplers_not_told_the_epoch(set_epoch, feed, epoch):
    if not isinstance(feed.loader, CombinedLoader):
        set_epoch(feed, epoch)


@mutant(Feed, "set_epoch", fails="fetch/set_epoch.predict", spares="fetch/set_epoch.test")
def predict_sampler_not_told_the_epoch(set_epoch, feed, epoch):
    if feed._limit_name != "limit_predict_batches":
        set_epoch(feed, epoch)


@mutant(LoaderSources, "reload_due", fails="fetch/reload.train.datamodule", spares="fetch/reload.train.every_2")
def datamodule_never_reloaded(reload_due, sources, name):
    return not sources._hooks.hosts(Owner.DATAMODULE) and reload_due(sources, name)


@mutant(EvaluationLoop, "load", fails="fetch/reload.val.sanity_check", spares="fetch/reload.val.every_2")
def sanity_check_puts_off_the_reload(load, loop):
    feeds = load(loop)
    if loop._is_sanity_check:
        loop.session.loaders.note_reload("val")
    return feeds


@mutant(CombinedPass, "_next_from", fails="fetch/identity.combined_cycled", spares="fetch/identity.combined_shortest")
def cycled_loader_skips_its_first_batch(next_from, batches, index):
    had_ended = index in batches.ended
    batch = next_from(batches, index)
    return next_from(batches, index) if index in batches.ended and not had_ended else batch


@mutant(EvaluationLoop, "_evaluate", fails="fetch/identity.sanity_check_several", spares="fetch/identity.sanity_check")
def sanity_limit_holds_for_the_first_loader_only(evaluate, loop, feeds, counts, logged):
    return evaluate(loop, feeds, [counts[0], *(feed.count() for feed in feeds[1:])], logged)


@mutant(EvaluationLoop, "_run_loader", fails="fetch/identity.test_dataloader_iter", spares="fetch/identity.test_limit")
def evaluation_iterator_ignores_the_limit(run_loader, loop, fetcher, count, *which):
    run_loader(loop, fetcher, count + loop._takes_iterator, *which)


@mutant(StepIterator, "feed", fails="fetch/identity.dataloader_iter", spares="fetch/identity.sized")
def trainer_pulls_ahead_of_a_self_fed_step(feed, batches, step, *position):
    next(batches, None)
    return feed(batches, step, *position)


@mutant(
    Dispatcher, "_bind_one", fails="profiling/default_transfer.test", spares="profiling/module.transfer_batch_to_device"
)
def only_overridden_hooks_profiled(bind, hooks, host, hook):
    return bind(hooks, host, hook if host.overrides(hook) else hook.model_copy(update={"profiled": False}))
