"""Chooses cases that cover every pair of features, and then as many triples as fit.

A covering-array library gives each dimension a value in every row. Here a case has about a dozen features out of fifty
dimensions, since in a fuller one the features would cancel each other and a failure would be slow to shrink.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations

from conformance.explore.features import COSTLY, Case, completed, is_consistent

_FEATURES_IN_A_CASE = 18
_Group = tuple[str, ...]


def groups(case: Case, size: int) -> Iterator[_Group]:
    """Yield each pair or triple of the case's features, sorted."""
    return combinations(sorted(case), size)


class Covering:
    """Draws cases from the features that a trainer can run, and remembers which pairs and triples they have had."""

    def __init__(self, names: Iterable[str], is_possible: Callable[[Case], bool], seed: int) -> None:
        self._is_possible = is_possible
        self._random = random.Random(seed)
        self.names = [name for name in sorted(names) if self._allows(completed([name]))]
        self.pairs = [pair for pair in combinations(self.names, 2) if self._allows(completed(pair))]
        self._partners: dict[str, set[str]] = {name: set() for name in self.names}
        for one, other in self.pairs:
            self._partners[one].add(other)
            self._partners[other].add(one)
        self._covered: set[_Group] = set()

    def cases(self) -> Iterator[Case]:
        """Yield cases until every pair has been in one, and then until the triples run out."""
        cheap = [name for name in self.names if name not in COSTLY]
        pairs = self._random.sample(self.pairs, len(self.pairs))
        # Pairs with a costly feature come last, and no case gains one that it did not start with.
        for pair in sorted(pairs, key=lambda pair: not COSTLY.isdisjoint(pair)):
            if pair not in self._covered:
                yield self._grown(completed(pair), 2, cheap)
        triples = [triple for triple in self.triples() if COSTLY.isdisjoint(triple)]
        for triple in self._random.sample(triples, len(triples)):
            if triple not in self._covered and self._allows(completed(triple)):
                yield self._grown(completed(triple), 3, cheap)

    def triples(self) -> Iterator[_Group]:
        """Yield the triples whose pairs are all possible."""
        for one, other in self.pairs:
            for third in sorted(self._partners[one] & self._partners[other]):
                if third > other:
                    yield (one, other, third)

    def _allows(self, case: Case) -> bool:
        return is_consistent(case) and self._is_possible(case)

    def _grown(self, case: Case, size: int, names: Sequence[str]) -> Case:
        """Fill the case up, each time with the feature that makes the most groups which no case has had."""
        candidates = self._random.sample(names, len(names))
        while len(case) < _FEATURES_IN_A_CASE:
            candidates = [name for name in candidates if name not in case and case <= self._partners[name]]
            if not candidates:
                break
            rests = list(groups(case, size - 1))
            best = max(candidates, key=lambda name: sum(_joined(rest, name) not in self._covered for rest in rests))
            candidates.remove(best)
            if self._allows(grown := completed(case | {best})):
                case = grown
        self._covered.update(groups(case, 2), groups(case, 3))
        return case


def _joined(group: _Group, name: str) -> _Group:
    return tuple(sorted((*group, name)))
