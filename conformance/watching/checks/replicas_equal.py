from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from math import dist, hypot

from conformance.watching.check import Finding, RankCheck, on
from conformance.watching.checks._replicas import (
    are_averaged,
    are_replicas,
    differing,
    has_only_stopped,
    meet_again,
    share_nothing,
    started_equal,
)
from conformance.watching.events import Aspect, PassEnd, Replica
from conformance.watching.measures.graph import LossGraph
from conformance.watching.measures.intents import Intent
from conformance.watching.measures.state import Fixture, RankFixtures
from conformance.watching.words import listed

_MOST_NAMED = 3
_MANY_VALUES = 16
_APART = 1e-3
"""Of their size. Devices may round a computed table differently."""


@dataclass
class _Share:
    replicas: list[Replica] = field(default_factory=list)
    fixtures: RankFixtures = field(default_factory=RankFixtures)
    has_collectives: bool = False
    """Whether the loss adds up shares that the ranks have computed."""
    divides_samples: bool = False
    """Whether a `DistributedSampler` gives it a share, which says that the ranks are to train one model."""
    name_of_run: str = ""
    """The program's name for what each rank has of its own, such as `fold`."""


class ReplicasEqual(RankCheck[_Share]):
    id = "effects/replicas_equal"
    holds = "Ranks that start from equal weights keep them equal."
    needs = "several ranks that start from equal weights"
    fails_when = "Ranks that began with equal weights, or that use `DistributedDataParallel`, differ when training ends"
    sound = (
        "Parts of a model on different ranks; rounds of averaging; weights that the wrapper is told to ignore, or that "
        "one rank loads afterwards. Frozen parts or fixed buffers that differ are a note, as are batch statistics that "
        "each rank evaluates with its own, a head whose classes the ranks divide, a tensor for each sample, an end "
        "between two averagings, and last updates that one rank makes alone"
    )
    harm = "Each rank trains a model of its own, and the saved one has seen only a share of the data."
    fix = "Call the `DistributedDataParallel` wrapper, not its `.module`, and make the same updates on every rank."
    relies_on = frozenset({Aspect.WEIGHTS, Aspect.RANKS})
    share_type = _Share

    def set_up(self) -> None:
        self._share = _Share()

    @on(Replica)
    def _keep(self, event: Replica) -> None:
        self._share.replicas.append(event)

    @on(RankFixtures)
    def _keep_fixtures(self, event: RankFixtures) -> None:
        self._share.fixtures = event

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        self._share.has_collectives |= any(operation.is_collective for operation in event.operations)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        self._share.divides_samples |= event.is_trained and event.loader.shared_by > 1

    def share(self) -> _Share:
        return replace(self._share, name_of_run=self.name_for(Intent.SEPARATE_RUNS))

    def compare(self, shares: Mapping[int, _Share]) -> None:
        self._share.has_collectives = any(share.has_collectives for share in shares.values())
        if not any(share.divides_samples for share in shares.values()):
            self._share.name_of_run = max((share.name_of_run for share in shares.values()), default="")
        self._compare_weights({rank: share.replicas for rank, share in shares.items()})
        ranks = sorted(shares)
        for rank in ranks[1:]:
            if not any(self.findings()):
                self._compare_fixtures(shares[ranks[0]].fixtures, shares[rank].fixtures, f"ranks {ranks[0]} and {rank}")

    def _compare_fixtures(self, first: RankFixtures, second: RankFixtures, ranks: str) -> None:
        if names := _apart(first.constants, second.constants):
            seen = f"{ranks} train one model, and hold different values in {listed(names)}, which nothing updates"
            fix = "Make it from one seed on all ranks, or broadcast it from the first."
            self.report(seen, first.began, is_note=True, fix=fix)
        if first.evaluated.step == second.evaluated.step and (names := _apart(first.statistics, second.statistics)):
            seen = f"{ranks} each evaluated with batch statistics of their own, in {listed(names)}, so their joint"
            fix = "Broadcast or average the buffers before evaluating, or use `SyncBatchNorm`."
            self.report(f"{seen} score is that of no model that is saved", first.evaluated, is_note=True, fix=fix)

    def _compare_weights(self, shares: Mapping[int, list[Replica]]) -> None:
        trained = [rank for rank in sorted(shares) if shares[rank]]
        for rank in trained[1:]:
            ranks = f"ranks {trained[0]} and {rank}"
            pairs = list(zip(shares[trained[0]], shares[rank], strict=False))
            averaged = [earlier[0].names for earlier, later in combinations(pairs, 2) if are_averaged(*earlier, later)]
            for first, second in pairs:
                # Beside sharded weights, a whole one may well be each rank's own.
                is_whole = first.names == second.names and all(first.history[0].values)
                if started_equal(first, second) or (is_whole and are_replicas(first, second)):
                    self.observed = True
                    if first.names not in averaged and self._report_drift(first, second, ranks):
                        return

    def _report_drift(self, first: Replica, second: Replica, ranks: str) -> bool:
        at_the_end = [at for at in differing(first.history[-1], second.history[-1]) if at not in first.local]
        if not at_the_end:
            return False  # Weights that meet again were averaged on purpose.
        theirs = {weights.updates: weights for weights in second.history[1:-1]}
        apart = [ours for ours in first.history[1:-1] if differing(ours, theirs.get(ours.updates, ours))]
        if first.ends_as_trained and second.ends_as_trained:
            apart.append(first.history[-1])
        if not apart:
            return False
        names = ", ".join(first.names[index] for index in at_the_end[:_MOST_NAMED])
        if len(at_the_end) > _MOST_NAMED:
            names += " and more"
        if differing(first.history[0], second.history[0]):
            # Each rank may have a share of the classes, whose scores the loss brings together.
            seen = f"{ranks} have differed from the start in {names}"
            self.report(seen, apart[0].when, is_note=self._share.has_collectives)
        else:
            finding = Finding(f"{ranks} started from equal weights, and now differ in {names}", apart[0].when)
            self.keep(self._weigh(finding, first, second, at_the_end))
        return not all(finding.is_note for finding in self.findings())

    def _weigh(self, finding: Finding, first: Replica, second: Replica, positions: list[int]) -> Finding:
        """Return the finding as a note if a sound method explains why the parameters at these positions differ."""
        if meet_again(first, second):
            seen = f"{finding.seen}; they average weights now and then, and may have ended between two averagings"
            return Finding(seen, finding.when, is_note=True, fix="Average all of them once more before you save.")
        if has_only_stopped(first, second):
            seen = f"{finding.seen}, as one made its last updates alone"
            return Finding(seen, finding.when, is_note=True, fix="Train under `join()`, or end all ranks together.")
        if all(_may_be_of_samples(first, at) for at in positions):
            return finding._replace(is_note=True)
        return finding.excused_by(self._share.name_of_run if share_nothing(first, second) else "")


def _may_be_of_samples(replica: Replica, position: int) -> bool:
    """Return whether a tensor may hold a perturbation or a code for each of a rank's own samples."""
    start = replica.history[0].values[position]
    return position in replica.loose and len(start) >= _MANY_VALUES and not any(start)


def _apart(ours: list[Fixture], theirs: list[Fixture]) -> list[str]:
    """Return the names of the tensors that differ. Ranks with other tensors run other modules, and are not compared."""
    if [(one.name, len(one.values)) for one in ours] != [(one.name, len(one.values)) for one in theirs]:
        return []
    pairs = zip(ours, theirs, strict=True)
    return [one.name for one, other in pairs if dist(one.values, other.values) > _APART * hypot(*one.values)]
