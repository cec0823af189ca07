"""Reads the lifecycle as a grammar, narrowed to one call of one scenario, and matches traces against it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

from conformance.contract import Capabilities
from conformance.judging.plan import validation_follows_epoch
from conformance.scenario import Call, Scenario
from spec import REGISTRY, Calling, Site, tree
from spec.tree import Condition, Node

Facts = dict[Condition, bool]
"""Conditions whose truth holds for a whole call. One that is absent may go either way, each time."""

END_OF_CALL = "the end of the call"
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
    if not (call.val and follows):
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
    if call.settings.accumulate_grad_batches == 1:
        facts |= {Condition.WINDOW_OPENS: True, Condition.WINDOW_CLOSES: True, Condition.WINDOW_CONTINUES: False}
    return facts


def lifecycle_of(call: Call) -> Node:
    return next(each for each in REGISTRY.lifecycle if each.label == call.entry_point)


def called_sites(node: tree.Call, scenario: Scenario) -> list[Site]:
    """The suite's hook bodies that run, in order, where the lifecycle places this call."""
    hook = REGISTRY.hook(node.hook)
    sites = [Site(owner, hook) for owner in hook.owners if node.owner in (None, owner)]
    sites = [site for site in sites if scenario.defines(site)]
    return sites[:1] if hook.calling is Calling.PROVIDER else sites


def reachable_sites(scenario: Scenario) -> Iterator[str]:
    for call in scenario.calls:
        facts = facts_of(scenario, call)
        for node, path in tree.calls(lifecycle_of(call)):
            if all(facts.get(each.condition, True) for each in path if isinstance(each, tree.When)):
                yield from map(str, called_sites(node, scenario))


class Matcher:
    """Matches a trace of `<site>` for each entry and, if `nested`, `end of <site>` for each exit."""

    def __init__(self, scenario: Scenario, facts: Facts, judged: Callable[[Site], bool], *, nested: bool) -> None:
        self._scenario = scenario
        self._facts = facts
        self._judged = judged
        self._nested = nested
        self._sites: dict[int, list[str]] = {}

    def mismatch(self, lifecycle: Node, trace: Sequence[str]) -> tuple[int, list[str]] | None:
        """The furthest position that any reading reaches, with what could stand there; `None` for a match."""
        self._trace = [*trace, END_OF_CALL]
        self._furthest = 0
        self._wanted: dict[str, None] = {}
        if self._token(END_OF_CALL, self._node(lifecycle, {0})):
            return None
        return self._furthest, list(self._wanted)

    # Each of these takes the positions at which something may start, and gives those at which it may end.

    def _token(self, token: str, starts: set[int]) -> set[int]:
        for start in starts:
            if start > self._furthest:
                self._furthest, self._wanted = start, {}
            if start == self._furthest:
                self._wanted[token] = None
        return {start + 1 for start in starts if self._trace[start] == token}

    def _sequence(self, body: Sequence[Node], positions: set[int]) -> set[int]:
        for node in body:
            if positions:
                positions = self._node(node, positions)
        return positions

    def _node(self, node: Node, starts: set[int]) -> set[int]:
        match node:
            case tree.Call():
                return self._call(node, starts)
            case tree.Sequence():
                return self._sequence(node.body, starts)
            case tree.Unordered():
                return set().union(*(self._sequence(order, starts) for order in permutations(node.body)))
            case tree.When():
                holds = self._facts.get(node.condition)
                taken = set() if holds is False else self._sequence(node.body, starts)
                return taken if holds else taken | starts
            case tree.Repeat():
                reached = frontier = starts
                while frontier := self._sequence(node.body, frontier) - reached:
                    reached = reached | frontier
                return reached

    def _call(self, node: tree.Call, positions: set[int]) -> set[int]:
        if id(node) not in self._sites:
            self._sites[id(node)] = [str(site) for site in called_sites(node, self._scenario) if self._judged(site)]
        sites = self._sites[id(node)]
        if not sites:
            return self._sequence(node.body, positions)
        for site in sites:
            positions = self._token(site, positions)
            if site is sites[-1]:
                positions = self._sequence(node.body, positions)
            if self._nested:
                positions = self._token(f"end of {site}", positions)
        return positions
