"""Every rule that `explore` applies. Their names are in ids, and so in users' files: keep them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from conformance.checks import (
    arguments,
    checkpoints,
    effects,
    errors,
    fetch,
    isolation,
    loaders,
    metrics,
    order,
    precision,
    profiling,
    progress,
    stopping,
    transfer,
    warnings,
)
from conformance.explore import oracles, ranks, relations, scenarios
from conformance.explore.features import Case
from conformance.judging.judge import Judge
from conformance.scenario import Scenario
from spec import Level

_Judging = Callable[[Case, Judge], object]


@dataclass(frozen=True)
class CaseRule:
    """Something that has to hold of every case to which it applies."""

    name: str
    reason: str
    judge: _Judging
    """Returns for a pass; raises `Failure` or `Unsupported` otherwise."""
    after: str = "steps"
    """The rules that have to hold first. What breaks one of them would break this one too, and is one cause."""
    needs: str = ""
    """The features that it is about. `a|b` is either of them."""
    unless: str = ""
    """The features under which it has no one right outcome, or cannot see. `a+b` is both of them."""
    level: Level = Level.MUST

    def level_of(self, case: Case) -> Level:
        """Return the rule's level for a case. What a failed call leaves behind is a `should`, as in `run`."""
        return Level.SHOULD if "earlier_fault" in case else self.level

    def applies(self, case: Case) -> bool:
        """Return whether the case has all that the rule needs, and nothing that rules it out."""
        has_all = all(not case.isdisjoint(term.split("|")) for term in self.needs.split())
        return has_all and not any(case.issuperset(term.split("+")) for term in self.unless.split())


def _alone(judging: Callable[[Scenario, Judge], object]) -> _Judging:
    """Make a rule of a function that judges a scenario, by giving it the case's own call."""
    return lambda case, judge: judging(scenarios.alone(case), judge)


def _finishes(scenario: Callable[[Case], Scenario]) -> _Judging:
    """Make a rule that the case's scenario of this kind raises nothing."""
    return lambda case, judge: judge.run(scenario(case))


def _paired(scenario: Callable[[Case, Judge], Scenario]) -> _Judging:
    """Make a rule that each start hook has its end in the case's scenario of this kind."""
    return lambda case, judge: relations.starts_have_ends(judge.run(scenario(case, judge)))


_EVALUATIONS = "validate test predict"
_NO_UPDATE = "skipped_step overflow"
_SAMPLERS = "sampler|batch_sampler|wrapped_sampler"
_SCHEDULERS = "scheduler|epoch_scheduler|plateau"
# Such a step finds the end of the data by itself, in a call that has no batch.
_SPARE_STEP = "dataloader_iter+unsized dataloader_iter+unsized_evaluation"
# The hook before such a step has no batch to be given.
_NO_BATCH = "dataloader_iter+validate dataloader_iter+test"
_EARLY = "early_end|stop_in_validation"
_RULES = (
    CaseRule("finishes", "A valid call runs to its end.", _finishes(scenarios.alone), after=""),
    CaseRule(
        "steps",
        fetch.STEPS,
        _alone(oracles.planned_steps),
        after="finishes",
    ),
    CaseRule(
        "starts",
        fetch.STARTS,
        _alone(fetch.expect_fetch_starts),
        unless="cycled",
    ),
    CaseRule(
        "pulls",
        fetch.PULLS,
        _alone(fetch.expect_fetch_count),
        unless="combined workers",
    ),
    CaseRule(
        "sampler",
        fetch.SAMPLER_EPOCH,
        _alone(oracles.sampler_epochs),
        needs=_SAMPLERS,
    ),
    CaseRule(
        "reloads",
        fetch.RELOADS,
        _alone(oracles.reloads),
        needs="reloads",
    ),
    CaseRule(
        "order",
        "Start hooks, steps and end hooks come in the lifecycle's order, which hooks that keep state rely on.",
        _alone(order.expect_core_order),
        unless=f"checkpoints several_callbacks overstated_length {_SPARE_STEP}",
    ),
    CaseRule(
        "pairs",
        "Every start hook has its end, or what it opened is never closed.",
        _paired(lambda case, _: scenarios.alone(case)),
        after="finishes",
        unless="dataloader_iter+unsized_evaluation",
    ),
    CaseRule(
        "counts",
        order.COUNTS,
        _alone(oracles.hook_counts),
        unless=f"scaler several_callbacks {_SPARE_STEP}",
    ),
    CaseRule(
        "arguments",
        "The batch, `batch_idx` and `dataloader_idx` agree in every hook, or it acts on the wrong thing.",
        _alone(arguments.expect_positions),
        after="steps weights",
        unless=f"skipped_step default_transfer several_callbacks {_SPARE_STEP} {_NO_BATCH}",
    ),
    CaseRule(
        "transfer",
        transfer.ONCE,
        _alone(transfer.expect_transferred_once),
        unless="dataloader_iter default_transfer few_hooks frozen_part",
    ),
    CaseRule(
        "transferred",
        "A step gets what the transfer hooks made of its batch, or it trains on the wrong data.",
        _alone(partial(transfer.expect_transfer_results, None)),
        unless="dataloader_iter default_transfer few_hooks frozen_part",
    ),
    CaseRule(
        "rates",
        "The learning rate at every step is the one that the scheduler's settings give.",
        _alone(oracles.rates),
        needs=_SCHEDULERS,
        unless=_NO_UPDATE,
    ),
    CaseRule(
        "weights",
        effects.WEIGHTS,
        _alone(effects.expect_weights_by_hand),
    ),
    CaseRule(
        "gradients",
        "The hook before an update sees the window's true gradient, or norms that it logs or clips by are wrong.",
        _alone(effects.expect_gradients),
        after="weights",
        unless=f"{_EVALUATIONS} {_NO_UPDATE} manual few_hooks",
    ),
    CaseRule(
        "counters",
        effects.COUNTERS,
        _alone(oracles.counters),
        after="steps weights",
        unless=_EVALUATIONS,
    ),
    CaseRule(
        "estimate",
        effects.ESTIMATE,
        _alone(effects.expect_estimate),
        needs="estimate",
    ),
    CaseRule(
        "modes",
        effects.MODES,
        _alone(effects.expect_modes),
        after="finishes",
    ),
    CaseRule(
        "frozen",
        "A submodule that was put in eval mode stays there, or a frozen part starts to train.",
        _alone(oracles.frozen_part),
        needs="frozen_part",
        level=Level.SHOULD,
    ),
    CaseRule(
        "format", precision.FORMAT, _alone(precision.expect_format), after="finishes", needs="double|autocast|scaler"
    ),
    CaseRule(
        "predictions",
        effects.PREDICTIONS,
        _alone(oracles.predictions),
        needs="predict",
    ),
    CaseRule("written", loaders.WRITTEN, _alone(loaders.expect_written), needs="writer"),
    CaseRule(
        "inference",
        effects.NO_INFERENCE,
        _alone(effects.expect_no_inference),
        after="steps modes",
        needs="no_inference_mode",
    ),
    CaseRule("stage", progress.STAGE, _alone(progress.expect_stage), needs="progress"),
    CaseRule(
        "last_batch",
        progress.LAST_BATCH,
        _alone(progress.expect_last_batch),
        needs="progress",
        unless=f"{_EVALUATIONS} overstated_length dataloader_iter unsized+step_limit",
        level=Level.SHOULD,
    ),
    CaseRule(
        "announced",
        progress.BATCHES,
        _alone(progress.expect_batches),
        needs="progress",
        unless="unsized unsized_evaluation overstated_length no_epoch_limit",
    ),
    CaseRule("warnings", warnings.FALSE_WARNING, _alone(warnings.expect_true_warnings), level=Level.SHOULD),
    CaseRule("closed", metrics.CLOSED, _alone(metrics.expect_closed_logger), needs="logger"),
    CaseRule("logged", metrics.ARRIVALS, _alone(metrics.expect_arrivals), after="steps weights", needs="logs"),
    CaseRule("labels", metrics.LABELS, _alone(metrics.expect_labels), after="logged counters", needs="logs"),
    CaseRule("results", metrics.RESULTS, _alone(metrics.expect_results), after="logged", needs="logs"),
    CaseRule(
        "logged_rates",
        metrics.RATES,
        _alone(metrics.expect_logged_rates),
        after="weights",
        needs="rate_monitor",
        unless=_SPARE_STEP,
    ),
    CaseRule("best", checkpoints.BEST, _alone(oracles.best_checkpoint), after="weights", needs="ranked"),
    CaseRule("kept", checkpoints.KEPT, _alone(oracles.kept_checkpoints), after="weights best", needs="checkpoints"),
    CaseRule(
        "stopping",
        stopping.STOP,
        lambda case, judge: stopping.expect_stop(scenarios.whole(case), judge),
        after="weights",
        needs="early_stopping",
    ),
    CaseRule(
        "profiled_hooks",
        profiling.COVERED,
        _alone(profiling.expect_rows_are_right),
        after="finishes",
        needs="profiler",
    ),
    CaseRule(
        "profiled_fetches",
        profiling.FETCH_SPANS,
        _alone(oracles.profiled_fetches),
        needs="profiler",
        unless="workers cycled",
    ),
    CaseRule(
        "spans",
        profiling.BALANCED,
        _alone(profiling.expect_balanced_spans),
        after="finishes",
        needs="profiler",
    ),
    CaseRule(
        "neutral",
        "A signature's form, the provider, workers, a profiler and unused hooks change nothing about a run.",
        relations.unchanged_by_neutral_features,
    ),
    CaseRule(
        "early_end",
        "A run that a hook cuts short still finishes in order, with an end for each start hook.",
        _paired(lambda case, _: scenarios.ended_early(case)),
        after="steps pairs",
        needs=_EARLY,
    ),
    CaseRule(
        "later_epochs",
        "Returning -1 from `on_train_batch_start` ends that epoch alone, or epochs are lost.",
        oracles.early_end_spares_other_epochs,
        after="early_end",
        needs="early_end",
        unless="step_limit stop_request stream stateful",
    ),
    CaseRule(
        "fault",
        "An exception from a hook or a dataset ends the run and reaches the caller, or a failure is hidden.",
        oracles.fault_is_raised,
        needs="fault",
    ),
    CaseRule(
        "fault_told",
        errors.HEARD_ONCE,
        oracles.fault_is_told,
        after="fault",
        needs="fault",
    ),
    CaseRule(
        "fault_spans",
        errors.NO_OPEN_SPAN,
        oracles.fault_closes_spans,
        after="fault",
        needs="fault profiler",
        level=Level.SHOULD,
    ),
    CaseRule("state", isolation.RESTORED, oracles.state_restored, after="finishes", level=Level.SHOULD),
    CaseRule("resumes", "A run can be saved and resumed.", relations.resumed_finishes, needs="resume"),
    CaseRule(
        "resumed_steps",
        "A resumed run goes on at the next batch with the same counters, or steps are repeated or lost.",
        relations.resumed_steps,
        after="resumes",
        needs="resume",
    ),
    CaseRule(
        "resumed_batches",
        "A resumed run trains on the batches that were still to come, or data is repeated and skipped.",
        relations.resumed_batches,
        after="resumed_steps",
        needs="resume",
    ),
    CaseRule(
        "resumed_rates",
        "A resumed run goes on with its schedule, or it trains at other rates than the uninterrupted run.",
        relations.resumed_rates,
        after="resumed_steps",
        needs=f"resume {_SCHEDULERS}",
    ),
    CaseRule(
        "resumed_weights",
        "A resumed run ends with the weights of the uninterrupted one, or some state was lost.",
        partial(relations.resumed_weights, inside_window=False),
        after="resumed_batches resumed_rates",
        needs="resume",
    ),
    CaseRule(
        "resumed_gradients",
        "A resumed run keeps the gradients of an open accumulation window, or its batches are lost.",
        partial(relations.resumed_weights, inside_window=True),
        after="resumed_batches resumed_rates",
        needs="resume accumulation",
        level=Level.SHOULD,
    ),
    CaseRule(
        "resumed_randomness",
        "A resumed run goes on with the random generator, or shuffling and dropout make it another run.",
        relations.resumed_randomness,
        after="resumed_steps",
        needs="resume",
        level=Level.SHOULD,
    ),
    CaseRule(
        "resumed_validation",
        "A resumed run validates where the uninterrupted one would, or monitors see extra or missing results.",
        relations.resumed_validation,
        after="resumed_steps",
        needs="resume validation",
    ),
    CaseRule(
        "resumed_logging",
        "A resumed run logs on from its step, or it overwrites or shifts its own curves.",
        relations.resumed_logging,
        after="resumed_steps resumed_validation",
        needs="resume logs",
    ),
    CaseRule(
        "resumed_epochs",
        "A resumed run starts and ends just the epochs that are left, or epoch hooks act twice or not at all.",
        relations.resumed_epoch_ends,
        after="resumed_steps",
        needs="resume",
    ),
    CaseRule(
        "resumed_sampler",
        "A resumed run tells the sampler its epoch, or it repeats another epoch's order.",
        relations.resumed_sampler,
        after="resumed_steps sampler",
        needs=f"resume {_SAMPLERS}",
    ),
    CaseRule(
        "resumed_loaders",
        "A resumed run reloads where the uninterrupted one would, or an epoch trains on stale data.",
        relations.resumed_loaders,
        after="resumed_steps",
        needs="resume reloads",
    ),
    CaseRule(
        "resumed_pairs",
        "A resumed run has an end for each start hook, or what that opened is never closed.",
        _paired(relations.resumed_scenario),
        after="resumes pairs",
        needs="resume",
    ),
    CaseRule(
        "resumed_files",
        "A job that is restarted from its last checkpoint ends with the files of an uninterrupted one.",
        relations.resumed_files,
        after="resumed_steps resumed_validation kept",
        needs="after_crash|from_last",
    ),
    CaseRule(
        "resumed_warnings",
        warnings.FALSE_WARNING,
        lambda case, judge: warnings.expect_true_warnings(relations.resumed_scenario(case, judge), judge),
        after="resumed_steps warnings",
        needs="resume",
        level=Level.SHOULD,
    ),
    CaseRule(
        "resumed_whole",
        "From its first step on, a resumed run does all that the uninterrupted one does, or hooks see another run.",
        relations.resumed_whole,
        after="resumed_steps resumed_batches resumed_rates resumed_weights resumed_gradients resumed_validation "
        "resumed_logging resumed_epochs resumed_sampler resumed_loaders resumed_pairs resumed_files resumed_warnings",
        needs="resume",
        level=Level.SHOULD,
    ),
    CaseRule("ranks_finish", "A call that finishes in one process finishes on two.", ranks.finishes, needs="ranks"),
    CaseRule(
        "ranks_steps",
        "Each rank takes the steps that one process would, or ranks wait for each other in vain.",
        ranks.same_steps,
        after="ranks_finish",
        needs="ranks",
    ),
    CaseRule(
        "ranks_batches",
        "The ranks' shards are disjoint, or samples count twice.",
        ranks.disjoint_batches,
        after="ranks_steps",
        needs="ranks",
        unless="short_signature dataloader_iter",
    ),
    CaseRule(
        "ranks_weights",
        "Each update uses the mean gradient of all ranks, or the replicas drift apart.",
        ranks.mean_gradients,
        after="ranks_steps weights",
        needs="ranks",
        unless=_EVALUATIONS,
    ),
    CaseRule(
        "ranks_resumed",
        "A resumed run on several ranks goes on as the uninterrupted one, or some rank's state was lost.",
        ranks.resumed,
        after="ranks_steps resumed_steps resumed_batches resumed_weights resumed_gradients",
        needs="ranks resume",
    ),
    CaseRule(
        "ranks_whole",
        "Each rank does all that one process does, or hooks see another run there.",
        ranks.whole,
        after="ranks_steps ranks_batches ranks_weights",
        needs="ranks",
        level=Level.SHOULD,
    ),
    CaseRule(
        "later_call",
        "A module or a trainer that has been used can be used again.",
        _finishes(relations.later_scenario),
        needs="earlier_call",
    ),
    *(
        CaseRule(
            f"later_{name}",
            f"A later call {what} as the same call on new objects, or it depends on what ran before.",
            judge,
            after=after,
            needs="earlier_call",
            level=Level.SHOULD if name == "modes" else Level.MUST,
        )
        for name, what, judge, after in (
            ("steps", "takes the same steps", relations.later_steps, "later_call"),
            ("modes", "runs in the same modes", relations.later_modes, "later_steps"),
            ("hooks", "calls the same hooks", relations.later_hooks, "later_steps"),
            ("values", "logs and returns the same values", relations.later_values, "later_steps"),
        )
    ),
    CaseRule(
        "later_whole",
        "A later call does all that the same call does on new objects, or it depends on what ran before.",
        relations.later_whole,
        after="later_steps later_modes later_hooks later_values",
        needs="earlier_call",
        level=Level.SHOULD,
    ),
)
RULES = {rule.name: rule for rule in _RULES}
