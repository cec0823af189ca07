"""A few batches' targets stand for all: those of the backward passes whose graphs are read."""

from collections import Counter
from collections.abc import Iterator
from math import prod

from conformance.watching.check import Check, Finding, on
from conformance.watching.checks._graph import classes_of, operands, source_of, whole_loss
from conformance.watching.checks._padding import find_padding
from conformance.watching.events import START, PassEnd, RunEnd, When
from conformance.watching.measures.graph import LossGraph, Operation
from conformance.watching.measures.parameters import Census
from conformance.watching.measures.samples import SamplesGiven

_FEWEST_BATCHES = 2
_MANY_BATCHES = 6
_FEWEST_TARGETS = 64
_OFTEN = 5
"""Once each class that has come has come so often, hardly any other is still to come."""
_MOST_CLASSES = 4096


class Targets(Check):
    id = "outcome/targets"
    holds = "The targets that count in a cross-entropy are those that carry something to learn."
    needs = "a cross-entropy with classes for targets, outside compiled code"
    fails_when = "All targets are ignored in every batch that is looked at, and the loss has no other term"
    sound = (
        "Ignored padding and prompts, a loss that is masked afterwards. Padding that counts is a note, as are targets "
        "that reach only one class, or at most half of them"
    )
    harm = "The loss is about other things than the task, so it looks better than the model is."
    fix = "Give padding, and only what is not to be learned, the loss's `ignore_index`."

    def set_up(self) -> None:
        self._batches = 0
        self._empty = 0
        self._first_empty: When | None = None
        self._has_other_terms = False
        self._padded = 0
        self._classes: Counter[int] | None = Counter()
        """`None` unless each loss was a classifier's, with the same classes."""
        self._outputs = 0
        self._head = ""
        self._is_head_trained = False
        """An attack has one class for its target, and leaves the classifier as it is."""
        self._sources: set[int] = set()
        """The first two datasets that were trained on. Each may be a task with a few of the classes."""
        self._rarest = 1.0
        """The share of the rarest label that a loader has given."""
        self._when = START
        self._is_over = False

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        losses = [operation for operation in event.operations if operation.kind.startswith("NllLoss")]
        whole = whole_loss(event)[0]
        if whole.kind.startswith("BinaryCrossEntropy") and not losses:
            self._batches += 1
            self._when = event.when
            self._count_binary(whole)
            return
        if not losses or not all(loss.rows for loss in losses):
            self._classes = None
            return
        self.observed = True
        self._batches += 1
        self._when = event.when
        if all(map(_is_all_ignored, losses)):
            self._empty += 1
            self._first_empty = self._first_empty or event.when
            self._has_other_terms |= _has_other_terms(event)
        for loss in losses:
            if loss.has_positions and loss.is_reduced and not loss.is_weighted and self._padded < _FEWEST_BATCHES:
                self._judge_padding(loss, event)
        self._count_classes(whole)

    @on(SamplesGiven)
    def _samples(self, event: SamplesGiven) -> None:
        if event.is_trained and event.labels:
            self._rarest = min(Counter(event.labels).values()) / len(event.labels)

    @on(Census)
    def _census(self, event: Census) -> None:
        if self._classes and not self._is_head_trained:
            self._is_head_trained = any(account.module == self._head for account in event.accounts)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        if event.is_trained and len(self._sources) < 2:
            self._sources.add(event.loader.source)

    @on(RunEnd)
    def _end_run(self, event: RunEnd) -> None:
        self._is_over = True

    def _judge_padding(self, loss: Operation, graph: LossGraph) -> None:
        padding = find_padding(loss.rows, loss.ignored)
        if padding is not None:
            seen = f"{padding.share:.0%} of the targets look like padding, in runs of {padding.token}"
        else:
            alike = [other for other in graph.operations if other.kind == "Embedding"]
            paddings = [find_padding(other.rows) for other in alike if other.table_shape == loss.table_shape]
            padding = next(filter(None, paddings), None)
            # A source may be padded to the length of its targets, which then go on there.
            targets = set() if padding is None else set(padding.values_in(loss.rows))
            if padding is None or len(targets) > 1 or loss.ignored in targets:
                return
            seen = f"{padding.share:.0%} of the targets are at positions where the input is padded"
        self._padded += 1
        if self._padded == _FEWEST_BATCHES:
            self.report(f"{seen}, and they count in the loss", graph.when, is_note=True)

    def _count_classes(self, loss: Operation) -> None:
        softmax = source_of(loss) if loss.rows and loss.kind == "NllLoss" and not loss.has_positions else None
        head = softmax.inputs[0] if softmax is not None and softmax.inputs else None
        outputs = classes_of(loss) or 0
        # Contrastive scores come from no layer, and may well have the right one first.
        if head is None or head.kind != "Addmm" or self._outputs not in (0, outputs) or outputs > _MOST_CLASSES:
            self._classes = None
        elif self._classes is not None:
            self._outputs = outputs
            self._head = _name_of(head)
            self._classes.update(target for (target,) in loss.rows if target != loss.ignored)

    def _count_binary(self, loss: Operation) -> None:
        """Count the class of a binary loss whose targets are all alike.

        A loss on pairs has no layer for its scores, and may well have ones for all its targets.
        """
        head = source_of(loss)
        if head is not None and head.kind == "Sigmoid":
            head = source_of(head)
        targets = loss.constant
        if head is None or head.kind != "Addmm" or targets is None or targets.lowest != targets.highest:
            self._classes = None
        elif self._classes is not None and head.shape:
            self._outputs = 2
            self._head = _name_of(head)
            self._classes[int(targets.lowest > 0.5)] += head.shape[0]

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        empty = self._empty
        # One task of several may have labels for few of the samples.
        is_often = empty == self._batches if self._has_other_terms else 2 * empty >= self._batches
        if empty >= _FEWEST_BATCHES and is_often:
            is_proven = empty == self._batches >= _MANY_BATCHES and not self._has_other_terms
            seen = f"all targets were ignored in {empty} of the {self._batches} batches that were looked at"
            fix = "See that truncation, or the mask for the prompt, leaves some targets."
            yield Finding(seen, self._first_empty or START, is_note=not is_proven, fix=fix)
        classes = Counter(dict(self._classes or {}))
        is_settled = self._is_over and classes.total() >= _FEWEST_TARGETS and min(classes.values()) >= _OFTEN
        is_settled &= self._rarest * classes.total() >= _OFTEN
        is_one_task = self._is_head_trained and len(self._sources) < 2
        if is_settled and is_one_task and self._batches > _MANY_BATCHES and 2 * len(classes) <= self._outputs:
            seen = f"the {classes.total():,} targets that were looked at have only {len(classes):,}"
            fix = "See that the labels are read and numbered rightly, and that the head has one output for each class."
            yield Finding(f"{seen} of the model's {self._outputs:,} classes", self._when, is_note=True, fix=fix)


def _name_of(head: Operation) -> str:
    return next((inner.layer for inner in operands(head) if inner.layer), "")


def _has_other_terms(graph: LossGraph) -> bool:
    """Return whether the loss reaches the model in another way than through cross-entropies of classes."""
    losses = [operation for operation in graph.operations if operation.kind.startswith("NllLoss")]
    # Smoothing goes straight to a loss's own log-softmax, which may have been reshaped for it.
    scores = [inner for loss in losses for inner in operands(loss)]
    scores += [inner for score in scores if not score.kind.startswith("LogSoftmax") for inner in operands(score)]
    waiting = [graph.operations[0]]
    for operation in waiting:
        if operation in losses or (operation in scores and operation.kind.startswith("LogSoftmax")):
            continue
        if not operands(operation):
            return True
        waiting += [inner for inner in operands(operation) if inner not in waiting]
    return False


def _is_all_ignored(loss: Operation) -> bool:
    is_whole = sum(map(len, loss.rows)) == prod(loss.table_shape)
    return is_whole and all(target == loss.ignored for row in loss.rows for target in row)
