"""The right batches reach the steps, and no others are taken from a loader."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.checks.reported import expect_right_mean_on_ranks
from conformance.contract import Unsupported
from conformance.judging.judge import Check, Failure, Judge, expect, expect_sequence
from conformance.judging.plan import PlannedStep, plan
from conformance.judging.samplers import require_told_samplers
from conformance.ledger import Ledger
from conformance.scenario import Loader, Scenario
from conformance.scenario.matrix import MATRIX, RANKS_FIT, RANKS_TEST, SIZED, VAL, evaluate, fit, scenario
from conformance.trace import BatchId, Kind
from spec import Level

STEPS = "Steps get exactly the batches that the loaders and flags call for, in order, or data is lost."
STARTS = "A loader is started once for each pass, since each start forks workers and draws a seed."
PULLS = "No more is pulled than is used, plus the declared lookahead, since a stream loses the rest."
SAMPLER_EPOCH = "A sampler is told the epoch before its first batch is drawn, or every epoch has the same order."
RELOADS = "Loaders are rebuilt in just the epochs that the reload setting names, or data goes stale."
_NOTHING_TO_TRAIN_ON = (
    scenario("empty", fit(Loader(0))),
    scenario("empty_unsized", fit(Loader(0, sized=False))),
    scenario("spent_stream", fit(Loader(3, sized=False, stream=True))),
)
_SAMPLED = Loader(3, epoch_sampler=True)
_SET_EPOCH = {
    "train": ("train", scenario("train_sampler", fit(_SAMPLED, max_epochs=3))),
    "distributed": ("train", scenario("distributed_sampler", fit(replace(_SAMPLED, distributed=True), max_epochs=3))),
    "batch_sampler": ("train", scenario("batch_sampler", fit(Loader(3, batch_sampler="own"), max_epochs=3))),
    "in_batch_sampler": ("train", scenario("in_batch_sampler", fit(Loader(3, batch_sampler="torch"), max_epochs=3))),
    "val.in_batch_sampler": (
        "val",
        scenario("val_in_batch_sampler", fit(SIZED, val=(Loader(3, batch_sampler="torch"),), max_epochs=3)),
    ),
    "val": ("val", scenario("val_sampler", fit(SIZED, val=(_SAMPLED,), max_epochs=3))),
    "val.several": ("val", scenario("val_samplers", fit(VAL, val=(_SAMPLED, _SAMPLED), max_epochs=3))),
    "reload": (
        "train",
        scenario(
            "reloaded_sampler", fit(_SAMPLED, max_epochs=3, reload_dataloaders_every_n_epochs=1), provider="module"
        ),
    ),
    "combined": ("train", scenario("combined_samplers", fit(_SAMPLED, _SAMPLED, max_epochs=3), combine="min_size")),
}


def _with_reloads(name: str, every: int, provider: str = "module", **settings: Any) -> Scenario:
    """Build a fit of four epochs that builds its loaders again after `every` of them."""
    call = fit(VAL, val=(Loader(1),), max_epochs=4, reload_dataloaders_every_n_epochs=every, **settings)
    return scenario(f"reload_{name}", call, provider=provider, uses_counters=True)


# The stage, the scenario, and the epoch in which each step's loader was built.
_RELOADS = {
    "train.datamodule": ("train", _with_reloads("datamodule", 2, "datamodule"), [0, 0, 0, 0, 2, 2, 2, 2]),
    "val.datamodule": ("val", _with_reloads("datamodule", 2, "datamodule"), [0, 0, 2, 2]),
    "val.interval": ("val", _with_reloads("interval", 2, val_check_interval=1), [0, 0, 0, 0, 2, 2, 2, 2]),
    "val.every_other_epoch": ("val", _with_reloads("every_other_epoch", 1, check_val_every_n_epoch=2), [1, 3]),
    "val.sanity_check": (
        "val",
        _with_reloads("sanity_check", 2, check_val_every_n_epoch=2, num_sanity_val_steps=1),
        [0, 1, 3],
    ),
}
# Errors that say nothing about the data: the trainer tripped over it.
_UNCLEAR_ERRORS = (
    *("AssertionError", "AttributeError", "IndexError", "KeyError"),
    *("StopIteration", "TypeError", "UnboundLocalError", "ZeroDivisionError"),
)


def checks() -> Iterator[Check]:
    for name, case in MATRIX.items():
        yield Check(f"fetch/identity.{name}", Level.MUST, STEPS, partial(expect_planned_batches, case))
        # A cycled loader has passes of its own.
        if case.combine != "max_size_cycle":
            yield Check(f"fetch/starts.{name}", Level.MUST, STARTS, partial(expect_fetch_starts, case))
        # A combination finds its end by pulling from its other loaders too, and workers pull in another process.
        ends_itself = case.combine and case.calls[0].settings.limit_train_batches == 1.0
        if not (ends_itself or any(loader.workers for loader in case.calls[0].train + case.calls[0].val)):
            yield Check(f"fetch/count.{name}", Level.MUST, PULLS, partial(expect_fetch_count, case))
    for kind in ("sized", "unsized"):
        reason = "The trainer looks ahead by what its adapter declares, which bounds memory and what a stop loses."
        yield Check(f"fetch/lookahead.{kind}", Level.MUST, reason, partial(_lookahead, kind))
    for case in _NOTHING_TO_TRAIN_ON:
        reason = "With nothing to train on, the trainer finishes or says why not, and invents no batch."
        yield Check(f"fetch/nothing.{case.name}", Level.MUST, reason, partial(_nothing, case))
        reason = "Having nothing to train on is an error, or a run with missing steps passes for a finished one."
        yield Check(f"fetch/refused.{case.name}", Level.SHOULD, reason, partial(_refused, case))
    reason = "An empty loader among cycled ones is skipped or refused, or the others' data is silently dropped."
    yield Check("fetch/nothing.among_cycled", Level.MUST, reason, _empty_among_cycled)
    reason = "An empty evaluation loader does not cost the others their batches or their index."
    among = scenario("empty_among_several", evaluate("test", VAL, Loader(0, sized=False), SIZED))
    yield Check("fetch/nothing.among_several", Level.MUST, reason, partial(_nothing, among))
    for name, (stage, case) in _SET_EPOCH.items():
        level = Level.MUST if stage == "train" else Level.SHOULD
        yield Check(f"fetch/set_epoch.{name}", level, SAMPLER_EPOCH, partial(_set_epoch, stage, case))
    for every in (0, 1, 2):
        for stage in ("train", "val"):
            yield Check(f"fetch/reload.{stage}.every_{every}", Level.MUST, RELOADS, partial(_reload, stage, every))
    for name, (stage, case, epochs) in _RELOADS.items():
        yield Check(f"fetch/reload.{name}", Level.MUST, RELOADS, partial(_reloaded_in, stage, case, epochs))
    for stage in ("test", "predict"):
        reason = "An evaluation loader's sampler is told the epoch too, or a distributed one may refuse to start."
        yield Check(f"fetch/set_epoch.{stage}", Level.SHOULD, reason, partial(_told_the_epoch, stage))
    reason = "A reloaded loader is started once, since each start forks workers and draws a seed."
    yield Check("fetch/starts.reload", Level.MUST, reason, partial(expect_fetch_starts, _reloading(1)))
    reason = "The ranks' shards are disjoint and complete in every epoch, or samples are repeated or lost."
    for stage in ("train", "val"):
        yield Check(f"fetch/ranks.{stage}", Level.MUST, reason, partial(_shards, stage, RANKS_FIT))
    for name, loader in (("batch_sampler", Loader(6, batch_sampler="own")), ("subclass", Loader(6, subclass=True))):
        case = scenario(f"ranks_{name}", fit(loader, val=(loader,)), ranks=2, provider="module")
        yield Check(f"fetch/ranks.{name}", Level.MUST, reason, partial(_shards, "train", case))
    reason = "Evaluation does not pad uneven shards, or drops the padding again, or repeated samples skew its results."
    yield Check("fetch/ranks.uneven", Level.MUST, reason, _uneven_shards)


def stepped_batches(ledger: Ledger, call: int | None = None) -> list[BatchId]:
    """Return the batches that steps got, in order."""
    return [batch for step in ledger.select(Kind.STEP, call=call) for batch in step["batches"]]


def expect_planned_batches(case: Scenario, judge: Judge) -> None:
    """Expect the steps to get just the batches of the plan, in its order."""
    ledger = judge.run(case)
    planned = [batch for step in plan(ledger).steps for batch in step.batches]
    expect_sequence("steps on", planned, stepped_batches(ledger), ledger)


def expect_steps(what: str, planned: list[PlannedStep], ledger: Ledger, call: int | None = None) -> None:
    """Compare each step's batches and, where the trainer gives one, its `batch_idx`."""
    seen = [(step["batch_idx"], step["batches"]) for step in ledger.select(Kind.STEP, call=call)]
    indexed = any(batch_idx is not None for batch_idx, _ in seen)
    expect_sequence(what, [(step.batch_idx if indexed else None, step.batches) for step in planned], seen, ledger)


def expect_fetch_starts(case: Scenario, judge: Judge) -> None:
    """Expect each loader that a step used to be started at most once for each planned pass."""
    ledger = judge.run(case)
    starts = Counter((event.name, event["loader"]) for event in ledger.select(Kind.ITER))
    # Passes are counted as they were seen, so that a missed validation is not reported here as well.
    batches = stepped_batches(ledger)
    expect(batches, "steps", "none", ledger)
    planned = Counter((planned_pass.stage, planned_pass.position) for planned_pass in plan(ledger).passes)
    if not ledger.capabilities.restarts_limited_loader:  # Then it starts the loader again wherever that ends.
        planned["train", 0] = max(planned["train", 0], batches.count(BatchId("train", 0, 0)))
    for stage, loader in dict.fromkeys(batch[:2] for batch in batches):
        seen = starts[stage, loader]
        passes = planned[stage, loader]
        expect(0 < seen <= passes, f"{passes} `iter()` calls on {stage} loader {loader}", seen, ledger)


def expect_fetch_count(case: Scenario, judge: Judge) -> None:
    """Expect no more batches to be pulled from a loader than its passes use, plus their lookahead."""
    ledger = judge.run(case)
    capabilities = judge.capabilities
    pulled = Counter(event["batch"][:2] for event in ledger.select(Kind.PULL))
    expect(pulled, "batches to be pulled", "none", ledger)
    allowed: Counter[tuple[str, int]] = Counter()
    for planned_pass in plan(ledger).passes:
        lookahead = capabilities.sized_lookahead if planned_pass.loader.sized else capabilities.unsized_lookahead
        allowed[planned_pass.stage, planned_pass.position] += min(
            planned_pass.used + lookahead, max(planned_pass.used, planned_pass.loader.batches)
        )
    for (stage, loader), count in pulled.items():
        most = allowed[stage, loader]
        expect(count <= most, f"at most {most} batches pulled from {stage} loader {loader}", count, ledger)


def _lookahead(kind: str, judge: Judge) -> None:
    """Expect the trainer to be, at each step, just as many batches ahead as its adapter declares."""
    ledger = judge.run(scenario(f"long_{kind}", fit(Loader(8, sized=kind == "sized"), max_epochs=1)))
    declared = getattr(judge.capabilities, f"{kind}_lookahead")
    pulls = ledger.select(Kind.PULL)
    pulled = [sum(pull.at < step.at for pull in pulls) for step in ledger.select(Kind.STEP)]
    expect_sequence("batches pulled by each step", [min(8, step + declared) for step in range(1, 9)], pulled, ledger)


def expect_clear(error: str, ledger: Ledger) -> None:
    """Expect an error that the trainer raised on purpose, with a message."""
    is_clear = not error.startswith(_UNCLEAR_ERRORS) and error.partition(":")[2].strip()
    expect(is_clear, "a clean finish, or an error about the data", error, ledger)


def _nothing(case: Scenario, judge: Judge) -> None:
    """Expect steps on just the batches that there are, or on the first of them and then a clear error."""
    ledger = judge.attempt(case)
    call = case.calls[0]
    error = ledger.outcomes[0].error
    expect(ledger.events or error, "the trainer to start", "no hook ran, and no loader was touched", ledger)
    stage = "train" if call.train else "test"
    available = [
        (stage, index, number) for index, loader in enumerate(call.loaders(stage)) for number in range(loader.batches)
    ]
    stepped = stepped_batches(ledger)
    if error:
        expect_clear(error, ledger)
        available = available[: len(stepped)]
    is_exact = stepped == available and len(ledger.select(Kind.STEP)) == len(stepped)
    expect(is_exact, f"steps on just the {len(available)} batches there are", stepped, ledger)


def _refused(case: Scenario, judge: Judge) -> None:
    """Expect the call to raise."""
    ledger = judge.attempt(case)
    expect(ledger.outcomes[0].error, "an error", "a normal return", ledger)


def _empty_among_cycled(judge: Judge) -> None:
    """Expect a clear error, or a step for each batch of the loader that is not empty."""
    ledger = judge.attempt(
        scenario("empty_among_cycled", fit(Loader(0), SIZED, max_epochs=1), combine="max_size_cycle")
    )
    if error := ledger.outcomes[0].error:
        expect_clear(error, ledger)
    else:
        steps = len(ledger.select(Kind.STEP))
        expect(steps == SIZED.batches, f"{SIZED.batches} steps, or an error", f"{steps} steps and no error", ledger)


def _set_epoch(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect each sampler of the stage to know its epoch when the first batch of a pass is pulled."""
    if case.calls[0].loaders(stage)[0].batch_sampler and judge.capabilities.sets_sampler_epoch != "always":
        raise Unsupported("The trainer leaves `set_epoch` of such a sampler to its user.")
    ledger = judge.run(require_told_samplers(case, judge))
    first = judge.capabilities.first_sampler_epoch
    for loader in range(len(case.calls[0].loaders(stage))):
        told = None
        at_first_pulls = []
        for event in ledger.events:
            if (event.kind, event.name) == (Kind.SET_EPOCH, stage) and event["loader"] == loader:
                told = event["epoch"]
            elif event.kind is Kind.PULL and event["batch"] == (stage, loader, 0):
                at_first_pulls.append(told)
        expected = [first, first + 1, first + 2]
        if stage == "val" and None not in at_first_pulls and len(set(at_first_pulls)) == len(expected):
            expected = sorted(epoch or 0 for epoch in at_first_pulls)  # An evaluation may count passes of its own.
        expect_sequence(f"the sampler of {stage} loader {loader} to be at epochs", expected, at_first_pulls, ledger)


def _reloading(every: int) -> Scenario:
    """Build a fit of five epochs that builds its loaders again after `every` of them, or never with 0."""
    call = fit(VAL, val=(Loader(1),), max_epochs=5, reload_dataloaders_every_n_epochs=every)
    return scenario(f"reload_every_{every}", call, provider="module", uses_counters=True)


def _reload(stage: str, every: int, judge: Judge) -> None:
    """Expect each step's loader to be from the latest epoch in which a reload was due."""
    case = _reloading(every)
    epochs = [step.epoch - step.epoch % every if every else 0 for step in plan(judge.run(case)).of(stage)]
    _reloaded_in(stage, case, epochs, judge)


def _reloaded_in(stage: str, case: Scenario, epochs: list[int], judge: Judge) -> None:
    """Expect the stage's steps to use loaders that were built in these epochs, and no others to be built."""
    ledger = judge.run(case)
    seen = [epoch for step in ledger.select(Kind.STEP, stage) for epoch in step["made_at"]]
    expect_sequence(f"{stage} batches from loaders built in the epochs", epochs, seen, ledger)
    built = len(ledger.entries(f"{case.provider}.{stage}_dataloader"))
    expect(built == len(set(epochs)), f"{len(set(epochs))} calls of {stage}_dataloader", built, ledger)


def _told_the_epoch(stage: str, judge: Judge) -> None:
    """Expect an evaluation's sampler to be told an epoch before the first batch is pulled."""
    ledger = judge.run(require_told_samplers(scenario(f"{stage}_sampler", evaluate(stage, _SAMPLED)), judge))
    kinds = [event.kind for event in ledger.events if event.kind in (Kind.SET_EPOCH, Kind.PULL)]
    expect(Kind.PULL in kinds, "batches to be pulled", "none", ledger)
    expect(kinds[0] is Kind.SET_EPOCH, "`set_epoch` before the first batch is drawn", "no such call", ledger)


def _uneven_shards(judge: Judge) -> None:
    """Expect uneven shards not to be padded, or else the reported mean to leave the padding out."""
    try:
        _shards("test", RANKS_TEST, judge)
    except Failure as padded:
        try:
            expect_right_mean_on_ranks(judge)
        except (Failure, Unsupported):
            raise padded from None


def _shards(stage: str, case: Scenario, judge: Judge) -> None:
    """Expect the ranks together to step on each sample once in each pass, and none of them to be idle."""
    ledger = judge.run(case)
    call = case.calls[0]
    samples = [BatchId(stage, 0, number) for number in range(call.loaders(stage)[0].batches)]
    shards = [[step["batches"][0] for step in rank.select(Kind.STEP, stage)] for rank in ledger.ranks()]
    passes = call.settings.max_epochs
    for index in range(passes):
        used = [batch for shard in shards for batch in shard[index * len(shard) // passes :][: len(shard) // passes]]
        expect_sequence(f"the ranks together to step, in pass {index + 1}, on", samples, sorted(used), ledger)
    expect(all(shards), "steps on every rank", [len(shard) for shard in shards], ledger)
    expect(sum(map(len, shards)) == passes * len(samples), "no other steps", shards, ledger)
