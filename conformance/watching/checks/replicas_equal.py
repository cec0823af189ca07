from collections.abc import Mapping

from conformance.watching.check import RankCheck, on
from conformance.watching.checks._replicas import are_replicas, differing, started_equal
from conformance.watching.events import Aspect, Replica

_MOST_NAMED = 3


class ReplicasEqual(RankCheck[list[Replica]]):
    id = "effects/replicas_equal"
    holds = "Ranks that start from equal weights keep them equal."
    needs = "several ranks that start from equal weights"
    fails_when = "Ranks that began with equal weights, or that use `DistributedDataParallel`, differ when training ends"
    sound = "Parts of a model on different ranks; weights loaded on one rank afterwards"
    harm = "Each rank trains a model of its own, and the saved one has seen only a share of the data."
    fix = "Call the `DistributedDataParallel` wrapper, not its `.module`, and make the same updates on every rank."
    relies_on = frozenset({Aspect.WEIGHTS, Aspect.RANKS})
    share_type = list[Replica]

    def set_up(self) -> None:
        self._replicas: list[Replica] = []

    @on(Replica)
    def _keep(self, event: Replica) -> None:
        self._replicas.append(event)

    def share(self) -> list[Replica]:
        return self._replicas

    def compare(self, shares: Mapping[int, list[Replica]]) -> None:
        trained = [rank for rank in sorted(shares) if shares[rank]]
        for rank in trained[1:]:
            for first, second in zip(shares[trained[0]], shares[rank], strict=False):
                # Beside sharded weights, a whole one may well be each rank's own.
                is_whole = first.names == second.names and all(first.history[0].values)
                if started_equal(first, second) or (is_whole and are_replicas(first, second)):
                    self.observed = True
                    if self._report_drift(first, second, f"ranks {trained[0]} and {rank}"):
                        return

    def _report_drift(self, first: Replica, second: Replica, ranks: str) -> bool:
        at_the_end = differing(first.history[-1], second.history[-1])
        if not at_the_end:
            return False  # Weights that meet again were averaged on purpose.
        theirs = {weights.updates: weights for weights in second.history[1:-1]}
        apart = [ours for ours in first.history[1:-1] if differing(ours, theirs.get(ours.updates, ours))]
        if first.ends_as_trained and second.ends_as_trained:
            apart.append(first.history[-1])
        if not apart:
            return False
        listed = ", ".join(first.names[index] for index in at_the_end[:_MOST_NAMED])
        if len(at_the_end) > _MOST_NAMED:
            listed += " and more"
        if differing(first.history[0], second.history[0]):
            self.report(f"{ranks} have differed from the start in {listed}", apart[0].when)
        else:
            self.report(f"{ranks} started from equal weights, and now differ in {listed}", apart[0].when)
        return True
