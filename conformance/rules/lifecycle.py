"""Hooks run in an order that the lifecycle, read as a grammar, allows."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache
from itertools import permutations

from conformance.results import Traces
from conformance.rules import KEPT, Rule, Violation
from conformance.trace import Event, Kind
from spec import REGISTRY, Calling, Site, tree
from spec.tree import Condition, Node

Facts = dict[Condition, bool]
"""Conditions whose truth holds for a whole call. One that is absent may go either way, each time."""
_Place = tuple[object, ...]
"""The path from the lifecycle's root to a node."""
_END = "the end of the call"
_hook = cache(REGISTRY.hook)


def lifecycle_of(entry_point: str) -> Node:
    """Return the lifecycle's tree for `fit`, `validate`, `test` or `predict`."""
    return next(root for root in REGISTRY.lifecycle if root.label == entry_point)


def called_sites(node: tree.HookCall, defined: Callable[[Site], bool]) -> list[Site]:
    """Return the defined hooks that run, in order, where the lifecycle places this call."""
    hook = _hook(node.hook)
    sites = list(filter(defined, (Site(owner, hook) for owner in hook.owners if node.owner in (None, owner))))
    return sites[:1] if hook.calling is Calling.PROVIDER else sites


class LifecycleOrder(Rule):
    """In one call of an entry point, the `judged` hooks are entered in order and, if `nested`, left in order too.

    The state is the set of places in the lifecycle at which the latest hook may stand, so nothing backtracks.
    """

    def __init__(
        self, entry_point: str, facts: Facts, *, defined: Callable[[Site], bool], judged: Set[str], nested: bool
    ) -> None:
        self._entry_point = entry_point
        self._facts = facts
        self._defined = defined
        self._judged = judged
        self._prefixes = {Kind.ENTER: "", Kind.EXIT: "end of "} if nested else {Kind.ENTER: ""}
        self._choices_after: dict[frozenset[_Place], dict[str, frozenset[_Place]]] = {}
        self._matched: deque[str] = deque(maxlen=KEPT)
        self._unmatched: list[str] = []
        self._choices: dict[str, frozenset[_Place]] = self._choices_at(frozenset())

    def see(self, event: Event) -> None:
        if event.kind in self._prefixes and event.name in self._judged:
            self.take(self._prefixes[event.kind] + event.name)

    def take(self, token: str) -> bool:
        """Take in a hook that is judged, as `see` does, and return whether all have come in turn so far."""
        if not self._unmatched and (places := self._choices.get(token)):
            self._matched.append(token)
            self._choices = self._choices_after.get(places) or self._choices_at(places)
        elif len(self._unmatched) < KEPT:
            self._unmatched.append(token)
        return not self._unmatched

    def may_repeat(self, token: str) -> bool:
        """Return whether this hook may now run any number of times, and leave the same choices."""
        places = self._choices.get(token)
        return places is not None and self._choices_after.get(places) is self._choices

    def violations(self) -> Iterator[Violation]:
        if self._unmatched or _END not in self._choices:
            matched = tuple(self._matched)
            choices = " or ".join(self._choices)
            after = matched[-1] if matched else f"the start of {self._entry_point}"
            observed = self._unmatched
            traces = Traces(expected=(*matched, choices), observed=(*matched, *observed), first_difference=len(matched))
            yield Violation(f"{choices} after {after}", [*observed, _END][0], traces)

    def _choices_at(self, places: frozenset[_Place]) -> dict[str, frozenset[_Place]]:
        """Work out what may come next, and where each choice would stand. No place at all is the start."""
        self._choices = self._choices_after[places] = {}
        # The places themselves, and every node on the way to them.
        self._around = {place[:length] for place in places for length in range(len(place) + 1)}
        self._token(_END, (_END,), self._node(lifecycle_of(self._entry_point), (), not places))
        return self._choices

    # Each of these is told whether its part may start now, and answers whether it may have ended by now.

    def _token(self, token: str, place: _Place, may_start: bool) -> bool:
        """Offer one entry or exit as a choice, if it may come now."""
        if may_start:
            self._choices[token] = self._choices.get(token, frozenset()) | {place}
        return place in self._around

    def _sequence(self, body: Sequence[Node], place: _Place, may_start: bool) -> bool:
        """Walk nodes that run one after another. Each may start once the one before it may have ended."""
        for index, node in enumerate(body):
            if may_start or (*place, index) in self._around:
                may_start = self._node(node, (*place, index), may_start)
        return may_start

    def _node(self, node: Node, place: _Place, may_start: bool) -> bool:
        """Walk one node of the lifecycle, and offer each of its hooks that may come now."""
        match node:
            case tree.Sequence():
                return self._sequence(node.body, place, may_start)
            case tree.Unordered():
                orders = enumerate(permutations(node.body))
                # A list, and not `any`, since every order has to offer its choices.
                return True in [self._sequence(order, (*place, index), may_start) for index, order in orders]
            case tree.When():
                holds = self._facts.get(node.condition)
                return (holds is not False and self._sequence(node.body, place, may_start)) or (may_start and not holds)
            case tree.Repeat():
                if (ended := self._sequence(node.body, place, may_start)) and not may_start:
                    # A round has ended, so another may begin.
                    self._sequence(node.body, place, True)
                return ended or may_start
        sites = [site for site in map(str, called_sites(node, self._defined)) if site in self._judged]
        for site in sites:
            may_start = self._token(site, (*place, site), may_start)
            if site is sites[-1]:
                may_start = self._sequence(node.body, place, may_start)
            if Kind.EXIT in self._prefixes:
                may_start = self._token(f"end of {site}", (*place, f"end of {site}"), may_start)
        return may_start if sites else self._sequence(node.body, place, may_start)
