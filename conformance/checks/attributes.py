"""What a user can look up on the trainer, its callbacks and its checkpoint is true of the run."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from conformance.contract import Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.plan import plan
from conformance.judging.readings import reading
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Moment, Scenario
from conformance.scenario.builtins import BuiltIn, Checkpointing, EarlyStop, built_in, score
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import SAVE, SIZED, VAL, again, evaluate, fit, scenario
from conformance.scenario.models import Backbone
from conformance.trace import Kind
from spec import Level

_ONE = Loader(1)
_SCORED = fit(VAL, val=(_ONE,), max_epochs=8)


def _read(name: str, *calls: Call, **options: Any) -> Scenario:
    """Build a scenario after whose calls the adapter reads all that a user can look up."""
    return scenario(name, *calls, **{"idioms": Idioms(), **options})


def _rates(name: str, idioms: Idioms, *callbacks: BuiltIn, **options: Any) -> Scenario:
    """Build a fit whose rate monitor logs each group's rate and momentum once an epoch."""
    monitor = built_in("LearningRateMonitor", logging_interval="epoch", log_momentum=True)
    return _read(name, fit(_ONE), built_ins=(*callbacks, monitor), logger=True, idioms=idioms, **options)


# Each is named after the reason that it has to give.
_STOPS = (
    _read("patience_exhausted", _SCORED, early_stop=EarlyStop(patience=2)),
    _read("stopping_threshold", _SCORED, early_stop=EarlyStop(patience=9, stopping_threshold=35.0)),
    _read("divergence_threshold", _SCORED, early_stop=EarlyStop(patience=9, divergence_threshold=60.0)),
    _read("non_finite_metric", _SCORED, early_stop=EarlyStop(patience=9), diverges_at=4),
    _read("not_stopped", fit(VAL, val=(_ONE,), max_epochs=3), early_stop=EarlyStop(patience=9)),
)
_THAWING = built_in("BackboneFinetuning", unfreeze_backbone_at_epoch=1)
# Each with the names that the last epoch's rates have.
_RATES = (
    (_rates("one", Idioms()), ["lr-SGD"]),
    (_rates("named_schedule", Idioms(schedule={"name": "lr-own"}), scheduler="epoch"), ["lr-own"]),
    (_rates("groups", Idioms(), backbone=Backbone("groups"), scheduler="epoch"), ["lr-SGD/pg1", "lr-SGD/pg2"]),
    (
        _rates("named_groups", Idioms(optimizers="named groups"), backbone=Backbone("groups")),
        ["lr-SGD/body", "lr-SGD/head"],
    ),
    (_rates("two_optimizers", Idioms(optimizers="two"), manual=True, raw_optimizer=True), ["lr-SGD", "lr-SGD-1"]),
    (_rates("added_group", Idioms(), _THAWING, backbone=Backbone(trainable_only=True)), ["lr-SGD/pg1", "lr-SGD/pg2"]),
)
_VALIDATED = fit(Loader(4), val=(VAL,), accumulate_grad_batches=2)
_COUNTED = (
    _read("fit", _VALIDATED, SAVE, scheduler="step"),
    _read("evaluations", fit(VAL), again(evaluate("test", VAL)), again(evaluate("predict", VAL)), SAVE),
    _read("manual", fit(SIZED), SAVE, manual=True),
    *(
        _read(f"resumed.{name}", replace(_VALIDATED, save_at=moment), replace(_VALIDATED, resume=True), SAVE)
        for name, moment in (
            ("mid_epoch", Moment("callback.on_train_batch_end", 2)),
            ("mid_validation", Moment("callback.on_validation_batch_end")),
            ("last_batch", Moment("callback.on_train_batch_end", 4)),
            ("validation_end", Moment("callback.on_validation_end")),
            ("epoch_end", Moment("callback.on_train_epoch_end")),
        )
    ),
)


def checks() -> Iterator[Check]:
    reason = "Early stopping says when and why it has stopped, or a script takes a diverged run for a finished one."
    for case in _STOPS:
        yield Check(f"attributes/stopping.{case.name}", Level.MUST, reason, partial(_stopping, case))
    reason = "The checkpoint callback's ranking holds the kept files with their scores, or a script picks wrong ones."
    for mode in ("min", "max"):
        yield Check(f"attributes/ranking.{mode}", Level.MUST, reason, partial(_ranking, mode))
    reason = "Each group's rate is logged and kept under a name of its own, or one curve overwrites another."
    for case, names in _RATES:
        yield Check(f"attributes/rates.{case.name}", Level.SHOULD, reason, partial(_named_rates, case, names))
    reason = "The trainer's metrics for loggers and for the bar are the latest that were logged for each, or they lie."
    for name, call in (("fit", fit(VAL, val=(VAL,))), ("test", evaluate("test", VAL, SIZED))):
        case = _read(name, call, logs="unsent", logger=True)
        yield Check(f"attributes/metrics.{name}", Level.MUST, reason, partial(_metrics, case))
    reason = "The batches, epochs and updates that a checkpoint counts are those of the run, or limits and tools err."
    for case in _COUNTED:
        yield Check(f"attributes/counts.{case.name}", Level.SHOULD, reason, partial(_counts, case))
    reason = "`predict` returns one list of batches, or one such list for each loader, or code that reads it breaks."
    for name, loaders in (("one", (SIZED,)), ("several", (VAL, SIZED))):
        case = _read(name, evaluate("predict", *loaders))
        yield Check(f"attributes/predictions.{name}", Level.MUST, reason, partial(_predictions, case))
    reason = "Stochastic averaging puts back what it changes to take statistics, or a later fit trains in another way."
    yield Check("attributes/after_averaging", Level.MUST, reason, _after_averaging)


def _expect_attributes(owner: str, expected: dict[str, Any], ledger: Ledger) -> None:
    """Expect an object's attributes to have these values. A release may lack some of them, but not all."""
    seen = reading(ledger, owner)
    names = [name for name in expected if name in seen]
    expect(names, f"{owner} to have any of {list(expected)}", "none", ledger)
    for name in names:
        expect(seen[name] == expected[name], f"{owner}.{name} to be {expected[name]!r}", repr(seen[name]), ledger)


def _stopping(case: Scenario, judge: Judge) -> None:
    """Expect early stopping to tell why and in which epoch it stopped, or that it did not."""
    ledger = judge.run(case)
    scores = [score(step["updates"]) for step in steps_of(ledger, "val")]
    has_stopped = case.name != "not_stopped"
    expected = {"stopping_reason": case.name.upper(), "stopped_epoch": (len(scores) - 1) * has_stopped}
    if case.name in ("patience_exhausted", "not_stopped"):
        expected |= {"best_score": min(scores), "wait_count": scores[::-1].index(min(scores))}
    _expect_attributes("EarlyStopping", expected, ledger)
    attributes = reading(ledger, "EarlyStopping")
    if "stopping_reason_message" not in attributes:
        raise Unsupported("The trainer's early stopping keeps no message on why it has stopped.")
    message = attributes["stopping_reason_message"]
    expect(("score" in (message or "")) == has_stopped, "a message on the monitor just after a stop", message, ledger)


def _ranking(mode: Literal["min", "max"], judge: Judge) -> None:
    """Expect the checkpoint callback's attributes to hold the two kept files, with their true scores."""
    saving = Checkpointing(mode=mode, save_top_k=2)
    ledger = judge.run(_read(mode, fit(VAL, val=(_ONE,), max_epochs=4), checkpointing=saving))
    updates = ledger.select(Kind.FILES)[-1]["updates"]
    expect(len(updates) == 2, "2 checkpoints", len(updates), ledger)
    scores = {name: score(count) for name, count in updates.items()}
    worst = sorted(scores, key=scores.__getitem__, reverse=mode == "max")[-1]
    expected = {"best_k_models": scores, "kth_best_model_path": worst, "kth_value": scores[worst]}
    _expect_attributes("ModelCheckpoint", expected | {"current_score": score(max(updates.values()))}, ledger)


def _named_rates(case: Scenario, names: list[str], judge: Judge) -> None:
    """Expect the rate monitor to log under these names, and to keep the values that it logged."""
    ledger = judge.run(case)
    rows = [row["metrics"] for row in ledger.select(Kind.ROW) if any(name.startswith("lr") for name in row["metrics"])]
    expect(len(rows) == 2, "a row of rates for each of 2 epochs", len(rows), ledger)
    momenta = [f"{name}-momentum" for name in names]
    expect_sequence("the names", sorted(names + momenta), sorted(rows[-1].keys() - {"epoch"}), ledger)
    history = {name: [row[name] for row in rows if name in row] for name in names}
    if names[0] not in rows[0]:  # The first group had no number while it was the only one.
        history[names[0]].insert(0, rows[0]["lr-SGD"])
    _expect_attributes("LearningRateMonitor", {"lrs": history}, ledger)
    kept = reading(ledger, "LearningRateMonitor")["last_momentum_values"]
    expect_sequence("the latest momenta", [rows[-1][name] for name in momenta], list(map(kept.get, momenta)), ledger)


def _metrics(case: Scenario, judge: Judge) -> None:
    """Expect `logged_metrics` and `progress_bar_metrics` each to hold the latest values that were meant for it."""
    ledger = judge.run(case)
    sent = {name: value for row in ledger.select(Kind.ROW) for name, value in row["metrics"].items() if "_sent" in name}
    expect(sent, "rows at the logger", "none", ledger)
    # The scenario logs the same values as `shown`, for the bar alone, and as `sent`, for both.
    shown = sent | {name.replace("_sent", "_shown"): value for name, value in sent.items()}
    for attribute, expected in (("logged_metrics", sent), ("progress_bar_metrics", shown)):
        seen = reading(ledger, "trainer")[attribute]
        expect_sequence(f"`{attribute}` to hold", _epoch_values(expected), _epoch_values(seen), ledger)
    if case.calls[0].test:
        mixed = [name for name in ledger.select(Kind.METRICS)[-1]["values"] if "dataloader_idx" not in name]
        expect(not mixed, "each value that is left for callbacks to name its loader", sorted(mixed), ledger)


def _epoch_values(metrics: dict[str, float]) -> list[tuple[str, float]]:
    """Return the metrics that stand for a whole epoch, rounded and sorted for comparing."""
    return sorted((name, round(value, 3)) for name, value in metrics.items() if "_epoch" in name or "unsent" in name)


def _counts(case: Scenario, judge: Judge) -> None:
    """Expect the checkpoint's counts of epochs, batches and updates to be those of the plan.

    Only totals are judged, of work that was begun and has ended. A trainer need not keep all of them.
    """
    ledger = judge.run(case)
    steps = plan(ledger).of("train")
    updates = sum(step.updates for step in steps)
    totals = {
        r"global_step": updates,
        r".*fit_loop\.epoch_progress\.total\.(ready|started|processed)": len({step.epoch for step in steps}),
        r".*fit_loop\.epoch_loop\.batch_progress\.total\.\w+": len(steps),
        r".*optim_progress\.optimizer\.\w+\.total\.\w+": 0 if case.manual else updates,
        r".*optim_step_progress\.total\.\w+": updates if case.manual else 0,
    }
    counts = reading(ledger, "counts in the checkpoint", len(case.calls) - 1)
    judged = [(name, total) for pattern, total in totals.items() for name in counts if re.fullmatch(pattern, name)]
    expect(judged, "counts in the checkpoint", "none", ledger)
    for name, total in judged:
        expect(counts[name] == [total], f"`{name}` to be {total}", f"{counts[name][0]:g}", ledger)
    # Nothing is in progress at the save, so whatever was ready has also been completed.
    for name, count in counts.items():
        if name.endswith(".total.ready") and "epoch_progress" not in name:
            for later in (name.replace("ready", phase) for phase in ("started", "processed", "completed")):
                seen = counts.get(later, count)
                expect(seen == count, f"`{later}` to be {count[0]:g}, as many as were ready", f"{seen[0]:g}", ledger)


def _predictions(case: Scenario, judge: Judge) -> None:
    """Expect `predict` to return a list of batches for one loader, and a list of such lists for several."""
    ledger = judge.run(case)
    steps = plan(ledger).steps
    loaders = range(len(case.calls[0].predict))
    by_loader = [[step.batches for step in steps if step.batches[0].loader == loader] for loader in loaders]
    expected = by_loader if len(by_loader) > 1 else by_loader[0]
    expect_sequence("predictions for", expected, reading(ledger, "predictions"), ledger)


def _after_averaging(judge: Judge) -> None:
    """Expect the epoch limit, the window and the momentum to be back once the statistics have been taken."""
    callback = built_in("StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2)
    ledger = judge.run(_read("averaging", fit(VAL, max_epochs=3), built_ins=(callback,), backbone=Backbone()))
    steps_of(ledger, "train")
    _expect_attributes("trainer", {"max_epochs": 3, "accumulate_grad_batches": 1}, ledger)
    _expect_attributes("module", {"momenta": [0.1]}, ledger)
