"""A loader gives the trainer what it would give a plain loop, however the trainer wraps, shards or rebuilds it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from conformance.checks.fetch import expect_planned_batches
from conformance.contract import Feature, Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.plan import plan
from conformance.judging.samplers import require_told_samplers, told_epoch
from conformance.ledger import Ledger
from conformance.scenario import Loader, Scenario
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import SAVE, SIZED, VAL, again, evaluate, fit, scenario
from conformance.trace import BatchId, Kind
from spec import Level

_SHUFFLED = Loader(8, order="shuffled")
_DESCENDING = Loader(6, order="descending")
_CLASSES = {
    "own_names": Loader(6, subclass=True),
    "mixin": Loader(6, subclass="mixin"),
    "array": Loader(6, subclass="array"),
    "own_default": Loader(6, subclass="fixed"),
    "nested": Loader(6, subclass="nested"),
    "attribute": Loader(6, subclass="attribute"),
    "batch_sampler": replace(_DESCENDING, batch_sampler="with arguments"),
    "sampler": _DESCENDING,
}
_SHUFFLING = (
    scenario("plain", fit(_SHUFFLED, max_epochs=3)),
    scenario("weighted", fit(replace(_SHUFFLED, order="weighted"), max_epochs=3)),
    scenario("validated", fit(_SHUFFLED, val=(VAL,), max_epochs=3, num_sanity_val_steps=1)),
    scenario("reloaded", fit(_SHUFFLED, max_epochs=3, reload_dataloaders_every_n_epochs=1), provider="module"),
    scenario("ranks", fit(_SHUFFLED, max_epochs=3), ranks=2),
    scenario("ranks_weighted", fit(replace(_SHUFFLED, order="weighted"), max_epochs=3), ranks=2),
    scenario("ranks_apart", fit(_SHUFFLED, max_epochs=3), ranks=2, ranks_start_apart=True),
    scenario("ranks_apart_weighted", fit(replace(_SHUFFLED, order="weighted")), ranks=2, ranks_start_apart=True),
    scenario("ranks_combined", fit(_SHUFFLED, _SHUFFLED, max_epochs=3), ranks=2, combine="min_size"),
    scenario("ranks_resumed", fit(_SHUFFLED, max_epochs=1), SAVE, replace(fit(_SHUFFLED), resume=True), ranks=2),
)
_OVERFITTING = (
    scenario("shuffled", fit(_SHUFFLED, max_epochs=3, overfit_batches=2)),
    scenario("weighted", fit(replace(_SHUFFLED, order="weighted"), max_epochs=3, overfit_batches=2)),
    scenario("one_batch", fit(_SHUFFLED, max_epochs=3, overfit_batches=1)),
    scenario("combined", fit(_SHUFFLED, _SHUFFLED, max_epochs=3, overfit_batches=2), combine="min_size"),
    scenario("ranks", fit(_SHUFFLED, max_epochs=3, overfit_batches=2), ranks=2),
)
_WITH_WORKERS = Loader(2, epoch_sampler=True, workers=1)
_TOLD = (
    scenario("workers", fit(_WITH_WORKERS)),
    scenario("workers_resumed", fit(_WITH_WORKERS, max_epochs=1), SAVE, replace(fit(_WITH_WORKERS), resume=True)),
    scenario("workers_reloaded", fit(_WITH_WORKERS, reload_dataloaders_every_n_epochs=1), provider="module"),
)
SHUFFLED = "A shuffling loader gives each sample once in an epoch, in a new order each time, or training is biased."
OVERFIT = "A run that is to overfit trains on the same few batches in each epoch, or it tests nothing."
WRITTEN = "A prediction writer gets each prediction once, with its samples' indices, or results are mislabelled."


def checks() -> Iterator[Check]:
    reason = "A loader or sampler of the user's own class keeps its arguments, or other data is used than was meant."
    for name, loader in _CLASSES.items():
        predicting = scenario(f"predict_{name}", evaluate("predict", loader), provider="module")
        sharded = scenario(f"ranks_{name}", fit(loader, max_epochs=1), provider="datamodule", ranks=2)
        for where, case in (("predict", predicting), ("ranks", sharded)):
            yield Check(f"loaders/own_class.{name}.{where}", Level.MUST, reason, partial(_own_class, case))
    for name in ("own_names", "array", "nested", "sampler"):
        case = scenario(f"given_{name}", evaluate("predict", _CLASSES[name]))
        yield Check(f"loaders/own_class.{name}.argument", Level.MUST, reason, partial(_given_class, case))
    reason = "Sharding keeps the order that a loader's own sampler gives, or a curriculum or a bucketing is undone."
    for stage in ("train", "val"):
        yield Check(f"loaders/order.{stage}", Level.SHOULD, reason, partial(_order_on_ranks, stage))
    for case in _SHUFFLING:
        yield Check(f"loaders/shuffled.{case.name}", Level.MUST, SHUFFLED, partial(expect_shuffled, case))
    for case in _OVERFITTING:
        yield Check(f"loaders/overfit.{case.name}", Level.MUST, OVERFIT, partial(expect_same_batches, case))
    reason = "A sampler is told the epoch before workers draw from it, or an epoch repeats another's order."
    for case in _TOLD:
        yield Check(f"loaders/epoch.{case.name}", Level.MUST, reason, partial(_epochs, case))
    reason = "Combined loaders give the batches that their mode calls for, or data is left out or counted twice."
    for case in _combinations():
        yield Check(f"loaders/combined.{case.name}", Level.MUST, reason, partial(expect_planned_batches, case))
    reason = "The steps over combined loaders are numbered as over one, or hooks take one batch for another."
    for case in _combinations():
        yield Check(f"loaders/numbered.{case.name}", Level.MUST, reason, partial(_numbered, case))
    reason = "Evaluation loaders are started one after another, or all their workers hold memory at once."
    yield Check("loaders/in_turn", Level.SHOULD, reason, _started_in_turn)
    for case in (
        scenario("one", evaluate("predict", SIZED)),
        scenario("several", evaluate("predict", VAL, _DESCENDING)),
        scenario("limit", evaluate("predict", Loader(5), limit_predict_batches=2)),
        scenario("workers", evaluate("predict", Loader(5, workers=1), limit_predict_batches=2)),
        scenario("twice", evaluate("predict", SIZED), again(evaluate("predict", VAL))),
        scenario("batch_sampler", evaluate("predict", _CLASSES["batch_sampler"]), provider="module"),
        scenario("not_returned", replace(evaluate("predict", VAL, SIZED), keeps_predictions=False)),
        scenario("ranks", evaluate("predict", Loader(5)), ranks=2),
    ):
        writing = replace(case, prediction_writer=True)
        yield Check(f"loaders/written.{case.name}", Level.MUST, WRITTEN, partial(expect_written, writing))
    reason = "A prediction writer is called at the interval that it asks for, and no other, or its files are wrong."
    for interval in ("batch", "epoch"):
        yield Check(f"loaders/written.by_{interval}", Level.MUST, reason, partial(_written_by, interval))
    reason = "The ranks together predict each sample once, or predictions are repeated or missing."
    yield Check("loaders/ranks_predict", Level.MUST, reason, _predicted_once)


def _combinations() -> Iterator[Scenario]:
    """Yield a scenario for each way to combine loaders that the matrix leaves out."""
    yield scenario("train.max_size", fit(VAL, Loader(4)), combine="max_size")
    yield scenario("predict.sequential", evaluate("predict", VAL, SIZED), combine_evaluation="sequential")
    for mode in ("min_size", "max_size_cycle", "max_size", "sequential"):
        validating = fit(VAL, val=(VAL, Loader(4)), num_sanity_val_steps=1)
        testing = evaluate("test", Loader(2, sized=False), Loader(4), limit_test_batches=3)
        yield scenario(f"val.{mode}", validating, combine_evaluation=mode)
        yield scenario(f"test.{mode}", testing, combine_evaluation=mode)


def _sample_numbers(rank: Ledger, stage: str | None = None) -> list[int]:
    """Return the number of each step's sample, from the first loader where there are several."""
    return [step["batches"][0].number for step in steps_of(rank, stage)]


def _numbered(case: Scenario, judge: Judge) -> None:
    """Expect each step to get the planned `batch_idx`."""
    ledger = judge.run(case)
    seen = [step["batch_idx"] for step in steps_of(ledger)]
    expect_sequence("steps with the `batch_idx`", [step.batch_idx for step in plan(ledger).steps], seen, ledger)


def _own_class(case: Scenario, judge: Judge) -> None:
    """Expect each sample once from a loader of the user's own class, and any copy of it to keep its argument."""
    ledger = judge.run(case)
    (loader,) = case.calls[0].train or case.calls[0].predict
    used = [number for rank in ledger.ranks() for number in _sample_numbers(rank)]
    expect_sequence("steps on the samples", range(loader.batches), sorted(used), ledger)
    if case.ranks == 1:
        expect_planned_batches(case, judge)
    if not loader.subclass:
        return
    for rank in ledger.ranks():
        starts = rank.select(Kind.ITER)
        expect(starts, "the batches to come from the user's loader", "it was never iterated over", ledger)
        for start in starts:
            expect(start["label"] == "given", "a loader with the argument that it was given", start["label"], ledger)


def _given_class(case: Scenario, judge: Judge) -> None:
    """Expect the same as `_own_class`, of a loader that is passed as an argument."""
    judge.require_feature(Feature.OWN_LOADERS)  # Another trainer may take just the dataset.
    _own_class(case, judge)


def _order_on_ranks(stage: str, judge: Judge) -> None:
    """Expect the first rank's shard to be in the descending order of the loader's own sampler."""
    ledger = judge.run(scenario("ranks_order", fit(_DESCENDING, val=(_DESCENDING,), max_epochs=1), ranks=2))
    seen = _sample_numbers(ledger, stage)
    expect_sequence(f"the first rank's {stage} samples", sorted(seen, reverse=True), seen, ledger)


def _by_epoch(ledger: Ledger) -> list[list[int]]:
    """Return the first loader's samples in each epoch, rank after rank."""
    epochs: dict[int, list[int]] = {}
    for rank in ledger.ranks():
        for step in steps_of(rank, "train"):
            epochs.setdefault(step["counters"][0], []).append(step["batches"][0].number)
    return list(epochs.values())


def expect_shuffled(case: Scenario, judge: Judge) -> None:
    """Expect each epoch to have every sample once, in an order that no other epoch has."""
    ledger = judge.run(replace(case, uses_counters=True))
    epochs = _by_epoch(ledger)
    call = case.calls[-1]
    expect(len(epochs) == call.settings.max_epochs, f"{call.settings.max_epochs} epochs", len(epochs), ledger)
    for numbers in epochs:
        expect_sequence("an epoch with the samples", range(call.train[0].batches), sorted(numbers), ledger)
    expect(len(set(map(tuple, epochs))) == len(epochs), "another order in each epoch", epochs, ledger)


def expect_same_batches(case: Scenario, judge: Judge) -> None:
    """Expect each epoch to train on the same few batches, in any order."""
    ledger = judge.run(replace(case, uses_counters=True))
    epochs = [sorted(numbers) for numbers in _by_epoch(ledger)]
    settings = case.calls[0].settings
    count = (settings.overfit_batches or 0) * case.ranks
    expect(len(set(epochs[0])) == count, f"{count} different batches in an epoch", epochs[0], ledger)
    expect_sequence("epochs with the samples", epochs[:1] * settings.max_epochs, epochs, ledger)


def _epochs(case: Scenario, judge: Judge) -> None:
    """Expect each training batch to be drawn while the sampler is at that batch's epoch."""
    ledger = judge.run(require_told_samplers(case, judge))
    first = judge.capabilities.first_sampler_epoch
    expected = [first + step.epoch for step in plan(ledger, case.calls[-1]).of("train")]
    seen = [told_epoch(ledger, step) for step in steps_of(ledger, "train")]
    # A sampler is at its first epoch from the start.
    seen = [first if epoch is None else epoch for epoch in seen]
    expect_sequence("batches drawn with the sampler at the epochs", expected, seen, ledger)


def _started_in_turn(judge: Judge) -> None:
    """Expect the second loader not to be started before the first step."""
    ledger = judge.run(scenario("test_in_turn", evaluate("test", SIZED, VAL)))
    first_step = steps_of(ledger)[0]
    early = [start["loader"] for start in ledger.select(Kind.ITER) if start.at < first_step.at]
    expect(set(early) == {0}, "only the first loader to be started before the first step", early, ledger)


def expect_written(case: Scenario, judge: Judge) -> None:
    """Expect each rank's writer to get that rank's predictions and their indices, by batch and by epoch."""
    last = len(case.calls) - 1
    if case.transfer == "default":
        raise Unsupported("The predictions do not say which batches they are for.")
    for rank in judge.run(case).ranks():
        steps = [step["batches"][0] for step in steps_of(rank) if step.call == last]
        for interval in ("batch", "epoch"):
            written = rank.select(Kind.WRITTEN, interval, last)
            seen: list[Any] = [batch for write in written for batch in write["batches"]]
            expect_sequence(f"the writer to get, by {interval}, predictions for", steps, seen, rank)
            if all(loader.is_indexed for loader in case.calls[last].predict):
                seen = [index for write in written for index in write["indices"]]
                expected = [batch.number for batch in steps]
                expect_sequence(f"the writer to get, by {interval}, the indices", expected, seen, rank)


def _written_by(interval: str, judge: Judge) -> None:
    """Expect the writer to get each prediction once, at the interval that it asked for."""
    call = replace(evaluate("predict", SIZED), keeps_predictions=False)
    ledger = judge.run(scenario(interval, call, prediction_writer=True, idioms=Idioms(writes_by=interval)))
    expected = [(interval, number, number) for number in _sample_numbers(ledger)]
    seen = [
        (write.name, batch.number, index)
        for write in ledger.select(Kind.WRITTEN)
        for batch, index in zip_longest(write["batches"], write["indices"], fillvalue=BatchId("", 0, -1))
    ]
    expect_sequence("the intervals, batches and indices", expected, seen, ledger)


def _predicted_once(judge: Judge) -> None:
    """Expect the ranks together to predict each sample once.

    Each has a writer, since a trainer that gathers the predictions itself may pad, and drop the padding.
    """
    ledger = judge.run(scenario("ranks", evaluate("predict", Loader(5)), ranks=2, prediction_writer=True))
    used = sorted(number for rank in ledger.ranks() for number in _sample_numbers(rank))
    expect_sequence("predictions for the samples", range(5), used, ledger)
