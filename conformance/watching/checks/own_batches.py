from collections import Counter
from collections.abc import Iterator

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.checks._figures import mistake_in, mistake_in_window
from conformance.watching.checks._graph import whole_loss
from conformance.watching.events import Pass, PassEnd
from conformance.watching.measures.graph import LossGraph
from conformance.watching.measures.loops import LoopRead, Total
from conformance.watching.measures.scores import ListKept, MetricByBatch, MetricComputed, MetricEmptied

_OF_ONE_PASS = (
    "torchmetrics.classification",
    "torchmetrics.regression",
    "torchmetrics.segmentation",
    "torchmetrics.text",
)
"""Only a metric from one of these can fail."""
_AGGREGATES = "torchmetrics.aggregation"
_LASTING = ("MaxMetric", "MinMetric", "SumMetric", "CatMetric", "Distance", "Running", "Tracker", "Best", "Count")
"""Parts of the names of those that are meant to last: the best score so far, a count, the features of real images."""
_NO_MEANS = (
    "AUROC",
    "AveragePrecision",
    "F1Score",
    "FBetaScore",
    "R2Score",
    "BLEUScore",
    "Precision",
    "Recall",
    "JaccardIndex",
    "CorrCoef",
    "CohenKappa",
)
"""The endings of metrics whose value for a set is not the mean of their values for its batches."""
_FEWEST_BATCHES = 3


class OwnBatches(Check):
    id = "scores/own_batches"
    holds = "A figure for a pass is made of all of that pass's batches, and of no others."
    needs = "a torchmetrics object that is computed, or a `for` loop over a loader that adds up a figure"
    fails_when = "A torchmetrics object mixes training and evaluation, or still holds an evaluation of earlier weights"
    sound = (
        "The best score so far, a mean over folds or seeds. A metric with one batch or none, or with decisions for "
        "scores, is a note, as are logits that are cut at 0.5, and a total by hand that is never reset, is "
        "overwritten, or is divided by the wrong count"
    )
    harm = "The figure is not the model's, so neither is the best checkpoint or the moment to stop."
    fix = "Give each stage a metric of its own, and `reset()` it after each `compute()`."

    def set_up(self) -> None:
        self._told: set[str] = set()
        """The lines that have a finding."""
        self._loops: dict[Pass, LoopRead] = {}
        self._passes: Counter[tuple[str, Total, int]] = Counter()
        """By a file, a total and a source."""
        self._loss_functions: set[str] = set()
        self._are_means: set[bool] = set()
        self._scorers: set[str] = set()
        self._are_logits: set[bool] = set()

    def _tell(self, seen: str, event: MetricComputed | MetricEmptied | MetricByBatch | ListKept, fix: str = "") -> None:
        if event.when.place not in self._told:
            self._told.add(event.when.place)
            self.report(seen, event.when, is_note=True, fix=fix)

    @on(MetricComputed)
    def _computed(self, event: MetricComputed) -> None:
        if any(word in event.name for word in _LASTING) or event.module.startswith("torchmetrics.wrappers"):
            return
        if event.module == _AGGREGATES and not any(feed.is_by_batch for feed in event.feeds):
            return  # It is a mean of whole passes' scores.
        self.observed = True
        seen, is_proven = _mixture(event)
        if is_proven and event.module.startswith(_OF_ONE_PASS):
            self._told.add(event.when.place)
            self.report(f"{event.name} {seen}", event.when, times=0)
        elif seen:
            self._tell(f"{event.name} {seen}", event)
        elif _has_one_batch(event):
            seen = f"{event.name} was computed on {event.samples} samples, after a pass of {event.batches} batches"
            self._tell(seen, event, "Update it with every batch, and reset it only between passes.")
        elif event.has_only_decisions:
            seen = f"{event.name} ranks scores, and was given only zeros and ones"
            self._tell(seen, event, "Give it the probabilities or the logits, before any threshold or `argmax`.")

    @on(MetricEmptied)
    def _emptied(self, event: MetricEmptied) -> None:
        seen = f"{event.name} was computed again after its reset, when it held nothing"
        self._tell(seen, event, "Reset it last. If the object itself is logged, leave that to the trainer.")

    @on(MetricByBatch)
    def _by_batch(self, event: MetricByBatch) -> None:
        is_a_mean = event.name.startswith("Retrieval") or (event.is_micro and event.name.startswith("Multiclass"))
        if event.name.endswith(_NO_MEANS) and not is_a_mean:
            seen = f"{event.name} was only computed for single batches, whose mean is not its value for the whole set"
            self._tell(seen, event, "Call `compute()` after the pass, or log the metric object itself.")

    @on(ListKept)
    def _list_kept(self, event: ListKept) -> None:
        seen = f"{event.name} is read at the end of each epoch, and still has the batches of earlier ones"
        self._tell(seen, event, "Clear it once it has been read.")

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        loss, factor = whole_loss(event)
        self._are_means.add(loss.is_mean and factor == 1)
        self._are_logits.add(loss.kind == "BinaryCrossEntropyWithLogits")

    @on(LoopRead)
    def _loop(self, event: LoopRead) -> None:
        self._loops[event.loader] = event
        forget_oldest(self._loops)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        loop = self._loops.pop(event.loader, None)
        if loop is None or not event.is_complete or event.pulled < 2:
            return
        if event.is_trained and loop.loss_function:
            self._loss_functions.add(loop.loss_function)
            self._scorers.add(loop.scorer)
        for line, (seen, fix) in self._mistakes_in(loop, event):
            self.report(seen, event.when.at(f"{loop.file}:{line}"), is_note=True, times=0, fix=fix)

    def _mistakes_in(self, loop: LoopRead, event: PassEnd) -> Iterator[tuple[int, tuple[str, str]]]:
        for total in loop.totals:
            self.observed = True
            key = loop.file, total, event.loader.source
            self._passes[key] += 1
            is_mean = self._are_means == {True} and total.function in self._loss_functions
            if mistake := mistake_in(total, event.loader, is_repeated=self._passes[key] > 1, is_mean=is_mean):
                yield total.line, mistake
        for window in loop.windows:
            if mistake := mistake_in_window(window, event.loader):
                yield window.line, mistake
        if not event.is_trained:
            for name, line in loop.leftovers:
                seen = f"this evaluation uses `{name}`, which is left over from the last training batch"
                yield line, (seen, "Take it from this loop's own batch.")
        for scorer, line in loop.thresholds:
            if scorer in self._scorers and self._are_logits == {True}:
                seen = f"the logits from `{scorer}` are compared with 0.5, as if they were probabilities"
                yield line, (seen, "Compare them with 0, or take their sigmoid first.")


def _mixture(event: MetricComputed) -> tuple[str, bool]:
    """Return what a metric holds besides one pass, and whether that is proven to be a mistake."""
    feeds = event.feeds
    trained = [feed for feed in feeds if feed.is_trained]
    evaluated = [feed for feed in feeds if not feed.is_trained]
    is_counted = all(feed.is_counted for feed in feeds)
    if trained and evaluated and is_counted:
        return "holds both training and evaluation batches", all(feed.is_by_batch for feed in feeds)
    latest = feeds[-1]
    earlier = [feed for feed in feeds[:-1] if feed.loader.source == latest.loader.source]
    outdated = [feed for feed in earlier if feed.updates < latest.updates and not feed.loader.sampler]
    # A new optimizer stands for a new model, and a score may well be pooled over folds or seeds.
    of_this_model = [feed for feed in feeds[:-1] if feed.optimizers == latest.optimizers or not feed.optimizers]
    if not trained and (stale := [feed for feed in outdated if feed in of_this_model]):
        # A stream may go on where it was left, as for a prequential score.
        is_proven = is_counted and any(feed.was_computed for feed in stale) and not latest.loader.is_stream
        return "was not reset, and still holds an evaluation of earlier weights", is_proven
    if not trained and any(feed.was_computed for feed in outdated):
        return "was not reset, and still holds the evaluation of another model, or of earlier weights", False
    if not trained and any(feed.was_computed and not feed.was_shown and feed not in earlier for feed in of_this_model):
        return "was not reset, and still holds the evaluation of another set", False
    # A window of steps may well reach over the end of an epoch, and is not computed just there.
    if not evaluated and any(feed.was_computed for feed in earlier) and event.is_after_pass:
        return "was not reset, and still holds earlier epochs", False
    return "", False


def _has_one_batch(event: MetricComputed) -> bool:
    loader = event.feeds[-1].loader
    if not event.is_after_pass or event.batches < _FEWEST_BATCHES or not loader.batch_size or not loader.size:
        return False
    return not event.feeds[-1].is_trained and event.samples in (
        loader.batch_size,
        loader.size % loader.batch_size or -1,
    )
