"""What a scenario says about the lifecycle's conditions, and so which hooks it can reach."""

from collections.abc import Iterator

from conformance.contract import Capabilities
from conformance.judging.plan import validation_follows_epoch
from conformance.rules.lifecycle import Facts, called_sites, lifecycle_of
from conformance.scenario import Call, Scenario
from spec import tree
from spec.tree import Condition

_USUAL = Capabilities(name="any", version="", hooks=frozenset({"module.training_step"}))


def facts_of(scenario: Scenario, call: Call, declared: Capabilities = _USUAL) -> Facts:
    facts = {
        Condition.RESUMING: call.resume,
        Condition.SANITY_CHECK: bool(call.val and call.settings.num_sanity_val_steps),
        Condition.AUTOMATIC: not scenario.manual,
        Condition.MANUAL: scenario.manual,
        Condition.TRAINING_LEFT: True,
        Condition.HAS_STATE: True,
        Condition.FULL_CHECKPOINT: True,
        Condition.OVERRIDDEN: True,
    }
    follows = validation_follows_epoch(call, declared)
    if not call.val or follows:
        facts[Condition.VALIDATION_DUE] = False
    if not (call.val and (follows or declared.validates_at_fit_end)):
        facts[Condition.VALIDATION_FOLLOWS] = False
    if not call.resume:
        facts[Condition.EPOCH_IS_NEW] = True
    unannounced_limit = call.settings.max_steps >= 0 and not declared.ends_epoch_at_step_limit
    if not (unannounced_limit or (call.stop_at and not declared.ends_epoch_at_stop)):
        facts[Condition.EPOCH_END_ANNOUNCED] = True
    if scenario.skipped_batch is None:
        facts[Condition.LOSS_RETURNED] = True
    if scenario.steps != "dataloader_iter":
        facts[Condition.TRAINER_FETCHES] = True
    if call.settings.accumulate_grad_batches == 1 and not scenario.later_window:
        facts |= {Condition.WINDOW_OPENS: True, Condition.WINDOW_CLOSES: True, Condition.WINDOW_CONTINUES: False}
    return facts


def reachable_sites(scenario: Scenario) -> Iterator[str]:
    for call in scenario.calls:
        facts = facts_of(scenario, call)
        for node, path in tree.calls(lifecycle_of(call.entry_point)):
            if all(facts.get(each.condition, True) for each in path if isinstance(each, tree.When)):
                yield from map(str, called_sites(node, scenario.defines))
