"""Notes a call once for all the rows that it counts in.

A training step counts in some thirty rows, and most of them share a timing with others or take no time. So a call only
leaves a note with its `Group`, and the rows get the notes when someone is about to read them.
"""

from collections import deque
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from spec.profiling.node import FOLDED_AT_ONCE, Node
from spec.profiling.rows import RowPath

DURATIONS_KEPT = 1000


class GroupRows(NamedTuple):
    """The rows that one call counts in, as paths from the span that is open around it."""

    rows: tuple[RowPath, ...]
    working: RowPath
    """The row that gets the call's time, as do those around it. The others are idle."""


class Group:
    """The nodes of some rows under one parent, and the calls that they have not been given yet."""

    __slots__ = ("durations", "idle", "innermost", "names", "open", "parent", "room", "untimed", "untimed_settled")

    def __init__(self, parent: Node, paths: GroupRows) -> None:
        self.parent = parent
        nodes = [reduce(Node.child, path, parent) for path in paths.rows]
        self.open = list(accumulate(paths.working, Node.child, initial=parent))[1:]
        """The nodes that are open during a call, the outermost first."""
        self.innermost = self.open[-1] if self.open else parent
        self.idle = [node for node in nodes if node not in self.open]
        self.names = {node.name for node in nodes}
        self.durations: list[float] = []
        """One for each call. It counts in the idle rows too."""
        self.untimed = 0
        """How many calls there have been that count in the idle rows alone."""
        self.untimed_settled = 0
        self.room = 0
        """How many durations may wait. At 0, no note may: the caller has to ask `Groups.make_room` at once."""


NO_GROUP = Group(Node("", None), GroupRows((), ()))
"""Stands in before a function's first call. No tree has its parent."""


class Groups:
    """The groups of one tree. The followed thread leaves its notes without a lock, and all else needs the recorder's.

    Only one group at a time may have notes for a span name, so that `recent` gets each name's durations in order.
    """

    def __init__(self, recent: Mapping[str, deque[float]]) -> None:
        self._recent = recent
        self._known: dict[tuple[Node, GroupRows], Group] = {}
        self._holders: dict[str, Group] = {}
        """For each name, the group that may have notes for it."""
        self._holding: set[Group] = set()

    def under(self, parent: Node, paths: GroupRows) -> Group:
        group = self._known.get((parent, paths))
        if group is None:
            group = self._known[parent, paths] = Group(parent, paths)
        return group

    def make_room(self, group: Group) -> None:
        """Hand on the group's notes, after any earlier ones for its names, and let it take more."""
        for name in group.names:
            self.release(name)
        if group.open and group.open[0].is_new and group.innermost.children:
            self.settle()  # A first call's self time is worked out at once, from the totals of the spans inside.
        self._hand_on(group)
        self._holders.update(dict.fromkeys(group.names, group))
        self._holding.add(group)
        group.room = FOLDED_AT_ONCE

    def release(self, name: str) -> None:
        """Hand on any notes for this name, because a later call is about to be recorded under it."""
        group = self._holders.get(name)
        if group is not None:
            group.room = 0  # First, or the followed thread could leave a note that nobody comes for.
            self._hand_on(group)
            self._holding.discard(group)
            for held in group.names:
                self._holders.pop(held, None)

    def settle(self) -> None:
        """Hand on all notes, so that the nodes and `recent` are up to date."""
        for group in tuple(self._holding):
            self._hand_on(group)

    def _hand_on(self, group: Group) -> None:
        durations = group.durations.copy()
        if durations:
            del group.durations[: len(durations)]  # The followed thread may have added another.
            for node in reversed(group.open):
                node.add(durations)
                self._recent[node.name].extend(durations)
        untimed = group.untimed - group.untimed_settled
        if calls := untimed + len(durations):
            group.untimed_settled += untimed
            zeros = [0.0] * min(calls, DURATIONS_KEPT)
            for node in group.idle:
                node.count_idle(calls)
                self._recent[node.name].extend(zeros)
