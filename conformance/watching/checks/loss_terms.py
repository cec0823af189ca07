from collections.abc import Iterator
from math import isfinite, prod

from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._graph import operands, source_of, whole_loss
from conformance.watching.checks._one_sample import OneSample
from conformance.watching.events import START, PassStart, RunEnd, When
from conformance.watching.measures.graph import LossGraph, Operation

_FEWEST_BATCHES = 3
_MANY_BATCHES = 8
_ROUNDING = 1e-4
_SMALLEST_TERMS = 0.01
"""A loss may be near 0 only because its terms cancel, as a critic's do."""


class LossTerms(Check):
    id = "outcome/loss_terms"
    holds = "Each term and each weight of the loss has a part in the gradients."
    needs = "one of torch's losses, outside compiled code"
    fails_when = "Weights or a mask for single samples multiply a loss that is already their mean or sum"
    sound = (
        "A constant in the loss, one weight for all samples, a weight that rises from 0. A term without a graph is a "
        "note, as are a loss whose weight stays 0, a focal factor on a batch's mean, and a loss of just one sample of "
        "each batch"
    )
    harm = "The printed loss has the term or the weight in it, and the model learns as it would without."
    fix = 'Give the loss `reduction="none"`, and take the mean after weighting.'

    def set_up(self) -> None:
        self._untaught: list[float] = []
        """How much had no graph, in the first losses in which that was more than rounding."""
        self._graphs = 0
        self._muted = 0
        """How many graphs had a term with a weight of 0."""
        self._muted_term: tuple[str, When] = "", START
        self._is_over = False
        self._one_sample = OneSample()

    @on(PassStart)
    def _start_pass(self, event: PassStart) -> None:
        if event.loader.stage in (None, "train"):
            self._one_sample.batch_size = event.loader.batch_size or 0

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        self._graphs += 1
        self._one_sample.note_graph(event)
        muted = ""
        for loss in (operation for operation in event.operations if operation.is_a_reduced_loss):
            self.observed = True
            self._judge_users(loss, event.when)
            if _is_muted(loss) and not _has_a_stand_in(loss, event):
                muted = loss.kind
        if muted and whole_loss(event)[0].kind == "Add":
            self._muted += 1
            self._muted_term = muted, event.when
        self._judge_rest(event)

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        self._is_over = event.succeeded

    def _judge_users(self, loss: Operation, when: When) -> None:
        for user in loss.users:
            is_weighted = user.kind == "Mul" and len(operands(user)) == 1 and prod(user.shape or ()) > 1
            are_alike = user.constant is not None and user.constant.lowest == user.constant.highest
            if is_weighted and not are_alike and any(later.kind in ("Sum", "Mean") for later in user.users):
                seen = f"{loss.kind} had already been reduced to one number when weights for each sample were applied"
                self.report(seen, when, times=0)
            elif user.kind == "Neg" and any(later.kind == "Exp" and later.users for later in user.users):
                seen = "a focal factor is taken of the whole batch's cross-entropy, so it weighs all samples alike"
                if loss.kind.startswith(("NllLoss", "BinaryCrossEntropy")):
                    self.report(seen, when, is_note=True, times=0)

    def _judge_rest(self, graph: LossGraph) -> None:
        if graph.taught is None or len(self._untaught) >= _FEWEST_BATCHES:
            return
        rest = graph.value - graph.taught
        # A constant has no gradient to give.
        rounding = _ROUNDING * max(abs(graph.value), _SMALLEST_TERMS)
        is_new = all(abs(rest - earlier) > rounding for earlier in [0.0, *self._untaught])
        if isfinite(rest) and is_new:
            self._untaught.append(rest)
        if len(self._untaught) == _FEWEST_BATCHES:
            seen = f"{abs(rest):.3g} of a loss of {graph.value:.3g} comes from a term without a graph"
            fix = "Compute that term without `item`, `detach`, `data`, `torch.tensor`, `argmax` and NumPy."
            fix += " A derivative in it needs `create_graph=True`."
            self.report(f"{seen}, which teaches nothing", graph.when, is_note=True, fix=fix)

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        yield from filter(None, [self._one_sample.finding()])
        if self._is_over and self._muted == self._graphs >= _MANY_BATCHES:
            kind, when = self._muted_term
            seen = f"the weight of the term {kind} was 0 in every step that was looked at"
            yield Finding(seen, when, is_note=True, fix="Give it a weight, or leave it out.")


def _is_muted(loss: Operation) -> bool:
    return bool(loss.users) and all(user.kind == "Mul" and user.factor == 0 for user in loss.users)


def _has_a_stand_in(loss: Operation, graph: LossGraph) -> bool:
    """Return whether the same loss is taken of the same scores once more, as when mixup is turned off."""
    others = (other for other in graph.operations if other.kind == loss.kind and not _is_muted(other))
    return any(_scores_of(other) is _scores_of(loss) for other in others)


def _scores_of(loss: Operation) -> Operation | None:
    scores = source_of(loss)
    return source_of(scores) if scores is not None and scores.kind == "LogSoftmax" else scores
