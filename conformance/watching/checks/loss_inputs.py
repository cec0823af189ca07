from math import copysign

from conformance.watching.check import Check, on
from conformance.watching.checks._bounds import bounds_of
from conformance.watching.checks._graph import (
    classes_of,
    is_built_in_cross_entropy,
    layer_of,
    operands,
    scores_of,
    source_of,
    takes_probabilities,
    whole_loss,
)
from conformance.watching.checks._ranges import is_overlap, lacks_signs, unreachable_targets
from conformance.watching.events import START
from conformance.watching.measures.course import Pulse
from conformance.watching.measures.graph import LossGraph, Operation

_RAW = ("Addmm", "Mm", "Bmm", "Convolution", "Relu", "Linear")
"""Operations whose results are scores of any size."""
_NARROW = 2
"""Scores within such a range cannot make one class much likelier than another."""
_REPEATS = {"Softmax": "Softmax", "LogSoftmax": "Softmax", "Logsumexp": "Softmax", "Sigmoid": "Sigmoid"}
"""By an operation that takes scores, the one whose result it is not to be given."""
_LOGARITHMS = ("LogSoftmax", "Log", "Logsumexp", "Sum")
_SINGLE_CLASS = "a cross-entropy chooses among a single class, so it is always 0"
_NEARLY_ALL = 0.9
_FEWEST_STEPS = 4
_SLACK = 0.1
_NOISE = 0.3
"""Resizing, and noise on the labels, take targets a little out of their range."""


class LossInputs(Check):
    id = "outcome/loss_inputs"
    holds = "A loss is given the kind of values that it is defined for."
    needs = "one of torch's classification losses, outside compiled code"
    fails_when = (
        "`nll_loss` or `ctc_loss` gets no log-probabilities; a cross-entropy gets probabilities for scores, a single "
        "class, swapped arguments, or targets outside 0 to 1"
    )
    sound = (
        "`log_softmax` twice, smoothed or masked targets. Scores in a narrow range are a note, as are targets that the "
        "predictions cannot reach, 0 for -1 in a margin loss, and tokens that are shifted twice or not at all"
    )
    harm = "The loss measures something else, so the model learns slowly, wrongly or not at all."
    fix = (
        "Give raw scores to `cross_entropy` and `binary_cross_entropy_with_logits`, and `log_softmax` to `nll_loss` "
        "and `kl_div`. Keep their targets between 0 and 1."
    )

    def set_up(self) -> None:
        self._when = START
        self._factors: set[float | None] = set()
        """Of the graphs so far: the sign of a loss that is only a negative log-likelihood."""

    @on(LossGraph)
    def _judge(self, event: LossGraph) -> None:
        self._when = event.when
        whole, factor = whole_loss(event)
        is_likelihood = whole.kind.startswith("NllLoss") and factor is not None
        sign = copysign(1, factor or 0) if is_likelihood else None
        source = scores_of(whole) if sign == 1 else None
        # After true log-probabilities, a loss below 0 is that of a later stage. A density may be above 1.
        self._factors.add(None if source is not None and source.kind in _LOGARITHMS else sign)
        for operation in event.operations:
            if operation.kind.startswith("NllLoss"):
                self._judge_likelihood(operation, is_whole=operation is whole)
            elif operation.kind == "BinaryCrossEntropyWithLogits":
                self._judge_binary(operation)
            elif operation.kind == "BinaryCrossEntropy":
                self._judge_probabilities(operation)
            elif operation.kind.endswith("CtcLoss"):
                self._judge_transcript(operation)
            elif operation.takes_signs:
                self._judge_margin(operation)
            elif operation.kind == "Mul" and operation.constant is not None:
                self._judge_soft_targets(operation)
            elif seen := unreachable_targets(operation):
                fix = "Scale the targets to that range, or leave the last activation out."
                self.report(seen, event.when, is_note=True, times=0, fix=fix)
        for operation in event.operations:
            if operation.kind in _REPEATS:
                self._judge_repeat(operation)
        self._judge_alignment([operation.matches for operation in event.operations if operation.matches])

    @on(Pulse)
    def _judge_sign(self, event: Pulse) -> None:
        if event.loss is None or event.loss >= -_SLACK or event.steps < _FEWEST_STEPS or any(self.findings()):
            return
        if self._factors == {1}:
            self._tell("the result of `nll_loss` is below 0, which no log-probabilities give")
        elif self._factors == {-1}:
            seen = "the loss is a cross-entropy with its sign turned, so training makes it worse"
            self.report(seen, self._when, is_note=True, fix="Minimize the cross-entropy itself.")

    def _judge_repeat(self, operation: Operation) -> None:
        """Find a second softmax or sigmoid where no loss of torch's shows it, as in a loss by hand or in a policy."""
        source = source_of(operation)
        if source is not None and source.kind == _REPEATS[operation.kind] and not any(self.findings()):
            name = source.kind.lower()
            self._tell(f"the result of a {name}{layer_of(source)} is taken for scores by another {name}", is_note=True)

    def _judge_transcript(self, loss: Operation) -> None:
        self.observed = True
        source = source_of(loss)
        if source is not None and source.kind == "LogSoftmax":
            self._judge_scores(source)
        elif source is not None and source.kind in (*_RAW, "Softmax"):
            self._tell("`ctc_loss` was given no log-probabilities")

    def _judge_margin(self, operation: Operation) -> None:
        self.observed = True
        if lacks_signs(operation):
            seen = "a margin loss takes targets of 1 and -1, and was given 0, which does not count as a negative"
            self.report(seen, self._when, is_note=True, times=0, fix="Give it `2 * targets - 1`.")

    def _judge_probabilities(self, loss: Operation) -> None:
        self.observed = True
        last = source_of(loss)
        before = None if last is None or last.kind != "Sigmoid" else source_of(last)
        if before is not None and before.kind in ("Sigmoid", "Softmax"):
            self._tell(
                f"a binary cross-entropy was given a sigmoid of a {before.kind.lower()}, which is never below 0.5"
            )

    def _judge_alignment(self, losses: list[tuple[float, ...]]) -> None:
        """Judge a language model's targets. Beside a loss on the next token, others are further tasks."""
        if any(matches[1] >= _NEARLY_ALL for matches in losses):
            return
        if any(matches[0] >= _NEARLY_ALL for matches in losses):
            seen = "each target is the very token that the model is given there, so it can copy"
        elif any(matches[2] >= _NEARLY_ALL for matches in losses):
            seen = "each target is the token after the next, so the labels were shifted twice"
        else:
            return
        self.report(seen, self._when, is_note=True, times=0, fix="Shift the labels once: in the data or in the model.")

    def _tell(self, seen: str, *, is_note: bool = False) -> None:
        self.report(seen, self._when, is_note=is_note, times=0)

    def _judge_likelihood(self, loss: Operation, *, is_whole: bool) -> None:
        source = scores_of(loss)
        if source is None:
            return
        self.observed = True
        if source.kind == "LogSoftmax":
            self._judge_scores(source)
            shape = operands(loss)[0].shape or ()
            if classes_of(loss) == 1 and len(shape) > 1 and shape[0] > 1:
                self._tell(_SINGLE_CLASS, is_note=not is_whole)
        elif loss.is_reduced and (source.kind == "Softmax" or takes_probabilities(loss)):
            self._tell("`nll_loss` was given probabilities, and not their logarithms", is_note=not is_whole)
        elif loss.is_reduced and source.kind in _RAW and len(source.users) == 1:
            self._tell("`nll_loss` was given raw scores, so the loss can fall without bound", is_note=not is_whole)

    def _judge_scores(self, log_softmax: Operation) -> None:
        scores = scores_of(log_softmax)
        if scores is not None and scores.kind == "Softmax":
            self._tell("a cross-entropy was given the result of a softmax, and takes another softmax of it")
        elif takes_probabilities(log_softmax):
            self._tell("a cross-entropy was given probabilities that add up to 1, and takes a softmax of them")
        elif (
            scores is not None and (bounds := bounds_of(scores)) and (bounds.width <= _NARROW or scores.kind == "Relu")
        ):
            self._tell(f"a cross-entropy was given the result of {bounds.maker} for scores", is_note=True)

    def _judge_binary(self, loss: Operation) -> None:
        self.observed = True
        source = source_of(loss)
        if (bounds := bounds_of(source)) is not None and bounds.width <= _NARROW:
            seen = f"`binary_cross_entropy_with_logits` was given the result of {bounds.maker} for logits"
            self._tell(seen, is_note=bounds.lowest < 0)
        elif source is not None and source.kind == "Relu":
            self._tell("the logits of a binary cross-entropy come from a ReLU, so none is below 0", is_note=True)
        targets = loss.constant
        if loss.is_reduced and targets is not None and (targets.lowest < -_NOISE or targets.highest > 1 + _NOISE):
            self._tell("a binary cross-entropy has targets outside 0 to 1, so it can fall without bound")

    def _judge_soft_targets(self, product: Operation) -> None:
        """Judge the product of scores and targets that `kl_div`, or `cross_entropy` with floats, comes down to."""
        targets = product.constant
        source = source_of(product, product.inputs.index(operands(product)[0])) if operands(product) else None
        if targets is None or source is None:
            return
        is_in_range = targets.lowest >= 0 and targets.highest <= 1 + _SLACK
        if source.kind == "LogSoftmax" and is_built_in_cross_entropy(product):
            self.observed = True
            self._judge_scores(source)
            if source.shape is not None and source.shape[1:] == (1,) and source.axis == 1:
                self._tell(_SINGLE_CLASS, is_note=True)
            elif not is_in_range:
                self._tell(
                    "`cross_entropy` takes float targets for probabilities, and these are outside 0 to 1", is_note=True
                )
            elif abs(targets.mean_sum - 1) > _SLACK and len(product.shape or ()) == 2:
                self._tell("`cross_entropy` has float targets that do not add up to 1 for each sample", is_note=True)
        elif source.kind in _RAW and product.inputs[0] is None and is_built_in_cross_entropy(product):
            self._tell("`cross_entropy` was given the scores as its second argument, where the targets belong")
        elif source.kind in _RAW and source.kind != "Relu" and is_in_range and is_overlap(product, source):
            seen = "a Dice or Jaccard loss was given raw scores, and no probabilities"
            self.report(seen, self._when, is_note=True, times=0, fix="Take their sigmoid or softmax first.")
        elif source.kind == "LogSoftmax" and _is_divergence(product) and not is_in_range:
            self._tell("`kl_div` takes its targets for probabilities, and these are outside 0 to 1", is_note=True)
        elif _takes_logarithms(source) and targets.lowest > 0 and not is_in_range:
            self._tell("`kl_div` has `log_target=True`, and targets that are no log-probabilities", is_note=True)
        elif _is_divergence(product) and is_in_range and abs(targets.mean_sum - 1) < _SLACK / 10:
            self.observed = True
            if source.kind == "Softmax":
                self._tell("`kl_div` was given probabilities, and not their logarithms", is_note=True)
            elif source.kind in _RAW:
                self._tell("`kl_div` was given raw scores, and no log-probabilities", is_note=True)


def _takes_logarithms(difference: Operation) -> bool:
    """Return whether log-probabilities are taken from a constant, as in `kl_div` with `log_target`."""
    taken = source_of(difference, 1)
    return (
        difference.kind == "Sub" and difference.inputs[0] is None and taken is not None and taken.kind == "LogSoftmax"
    )


def _is_divergence(product: Operation) -> bool:
    """Return whether the product is taken from a constant of its shape, and the difference summed."""
    differences = [user for user in product.users if user.kind == "Sub" and user.inputs == [None, product]]
    return any(later.kind in ("Sum", "Mean") for difference in differences for later in difference.users)
