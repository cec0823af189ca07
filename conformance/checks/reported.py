"""The part of the `logging` family that needs no `self.log`: the losses and metrics that a trainer reports itself."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from conformance.contract import Feature, Unsupported
from conformance.judging.judge import Check, Judge, expect, expect_sequence, steps_of
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.scenario import Call, Loader, Moment, Scenario, arithmetic
from conformance.scenario.matrix import SIZED, VAL, again, evaluate, fit, scenario
from conformance.trace import Event, Kind
from spec import Level

_FIVE = Loader(5)


def _reporting(name: str, *calls: Call, **options: Any) -> Scenario:
    """Build a scenario in which the adapter passes on what the trainer reports."""
    return scenario(f"reported_{name}", *calls, reports=True, **options)


def _resumed(call: Call) -> tuple[Call, Call]:
    """Return the call as it saves after its first epoch, and as it resumes from there."""
    return replace(call, save_at=Moment("callback.on_train_epoch_end")), replace(call, resume=True)


_TRAINING = {
    "plain": _reporting("plain", fit(SIZED)),
    "validated": _reporting("validated", fit(SIZED, val=(VAL,))),
    "accumulation": _reporting("accumulation", fit(Loader(4), accumulate_grad_batches=2)),
    "resumed": _reporting("resumed", *_resumed(fit(SIZED, max_epochs=3))),
}
_SPARSE = _reporting("sparse", fit(Loader(4), log_every_n_steps=2))
_SHORT_BATCH = _reporting("short_batch", fit(_FIVE, val=(_FIVE,)), batch_size=2)
_EVALUATION = {
    "in_fit": _TRAINING["validated"],
    "short_batch": _SHORT_BATCH,
    "twice": _reporting("twice", evaluate("val", SIZED), again(evaluate("val", SIZED))),
    "ranks": _reporting("ranks", evaluate("val", _FIVE), ranks=2),
}


def checks() -> Iterator[Check]:
    for name, case in {**_TRAINING, "sparse": _SPARSE}.items():
        reason = "A reported training loss is that of the latest batches, unscaled, or the curve is wrong."
        yield Check(f"logging/reported.train_loss.{name}", Level.MUST, reason, partial(_train_loss, case))
        reason = "A training loss is reported at the step that it belongs to, or curves shift and overwrite each other."
        yield Check(f"logging/reported.steps.{name}", Level.MUST, reason, partial(_steps, case))
    for name, case in {**_TRAINING, "short_batch": _SHORT_BATCH}.items():
        reason = "An epoch's loss is the mean over that epoch's samples alone, or the curve is wrong."
        # While the weights change, the mean of the batches' means says as much.
        level = Level.SHOULD if name == "short_batch" else Level.MUST
        yield Check(f"logging/reported.epoch_loss.{name}", level, reason, partial(_epoch_loss, case))
    for value in ("val_loss", "val_metric"):
        for name, case in _EVALUATION.items():
            reason = "An evaluation's value is the mean over its own samples, each once, or models are misjudged."
            yield Check(f"logging/reported.{value}.{name}", Level.MUST, reason, partial(_evaluation, value, case))
        reason = "A failed evaluation's samples do not count towards the next one's value, or a retry is wrong."
        yield Check(f"logging/reported.{value}.after_a_fault", Level.SHOULD, reason, partial(_retried, value))


def expect_right_mean_on_ranks(judge: Judge) -> None:
    """Expect the mean that an evaluation on uneven shards reports to count each sample once."""
    _evaluation("val_metric" if "val_metric" in judge.capabilities.reports else "val_loss", _EVALUATION["ranks"], judge)


def _run(name: str, case: Scenario, judge: Judge) -> Ledger:
    """Run the scenario, and expect steps and at least one report of the named value."""
    if name not in judge.capabilities.reports:
        raise Unsupported(f"The adapter does not declare `{name}` in `reports`.")
    ledger = judge.run(case)
    steps_of(ledger)
    expect(ledger.select(Kind.REPORT, name), f"`{name}` to be reported", "it never was", ledger)
    return ledger


def _loss(step: Event) -> float:
    """Work out a step's loss from its weights. A batch's loss is that of its first sample."""
    inputs, target = arithmetic.example(step["batches"][0].number)
    return float(sum(weight * value for weight, value in zip(step["weights"], inputs, strict=True)) - target) ** 2


def _mean(steps: Sequence[Event], ledger: Ledger) -> float:
    """Return the steps' mean loss, weighted by their numbers of samples, or NaN if there are none."""

    def samples(step: Event) -> int:
        loader = ledger.scenario.calls[step.call].loaders(step.name)[0]
        return min(ledger.scenario.batch_size, loader.batches - int(step["batches"][0].number))

    if not steps:
        return math.nan
    return sum(_loss(step) * samples(step) for step in steps) / sum(map(samples, steps))


def _passes(steps: list[Event]) -> list[list[Event]]:
    """Split the steps into passes over their loader."""
    passes: list[list[Event]] = []
    for step in steps:
        if not passes or step["batches"][0].number == 0:
            passes.append([])
        passes[-1].append(step)
    return passes


def _agrees(expected: float, seen: float) -> bool:
    """Return whether two losses are the same. Some trainers round what they report to four places."""
    return math.isclose(expected, seen, rel_tol=1e-3, abs_tol=1e-4)


def _expect_values(what: str, expected: list[float], reports: list[Event], ledger: Ledger) -> None:
    """Expect the reports to have these values, to within rounding."""
    seen = [value["value"] for value in reports]
    seen[: len(expected)] = [ours if _agrees(ours, one) else one for ours, one in zip(expected, seen, strict=False)]
    expect_sequence(what, [round(value, 4) for value in expected], [round(value, 4) for value in seen], ledger)


def _train_loss(case: Scenario, judge: Judge) -> None:
    """Expect each reported training loss to be a mean of the latest batches.

    A trainer may report any of four means, but always the same one.
    """
    ledger = _run("train_loss", case, judge)
    reports = ledger.select(Kind.REPORT, "train_loss")
    window = case.calls[0].settings.accumulate_grad_batches

    def since_last_report(steps: list[Event], report: Event) -> list[Event]:
        last = max((other.at for other in reports if other.at < report.at), default=-1)
        return [step for step in steps if step.at > last]

    meanings: dict[str, Callable[[list[Event], Event], list[Event]]] = {
        "the latest batch": lambda steps, report: steps[-1:],
        "the latest accumulation window": lambda steps, report: steps[-window:],
        "the batches since the last report": since_last_report,
        "the epoch so far": lambda steps, report: _passes(steps)[-1] if steps else [],
    }
    so_far = [
        [step for step in ledger.select(Kind.STEP, "train", report.call) if step.at < report.at] for report in reports
    ]
    means = {
        name: [_mean(choose(steps, report), ledger) for steps, report in zip(so_far, reports, strict=True)]
        for name, choose in meanings.items()
    }
    # The meaning that explains most of the reports has to explain them all.
    nearest = max(means, key=lambda name: sum(map(_agrees, means[name], (report["value"] for report in reports))))
    _expect_values(f"the mean loss of {nearest}:", means[nearest], reports, ledger)


def _steps(case: Scenario, judge: Judge) -> None:
    """Expect each training loss to be reported at its own step, often enough, and after resuming too.

    Steps may count updates or batches, from 0 or from 1.
    """
    ledger = _run("train_loss", case, judge)
    whole, *resumed = (ledger.select(Kind.REPORT, "train_loss", call) for call in range(len(case.calls)))
    if all(report["step"] is None for report in whole):
        raise Unsupported("The trainer gives no step with its training loss.")
    planned = plan(ledger).of("train")
    batches = [sum(step.at < report.at for step in ledger.select(Kind.STEP, "train")) for report in whole]
    updates = [sum(step.updates for step in planned[:count]) for count in batches]
    seen = [report["step"] for report in whole]
    sound = [[count - first for count in counts] for counts in (updates, batches) for first in (0, 1)]
    nearest = max(sound, key=lambda steps: sum(ours == theirs for ours, theirs in zip(steps, seen, strict=True)))
    expect_sequence("training losses at the steps", nearest, seen, ledger)
    every = case.calls[0].settings.log_every_n_steps
    due = updates[-1:] and sum(step.updates for step in planned) // every
    expect(len(seen) >= (due or 1), f"{due} training losses or more", len(seen), ledger)
    if resumed and not judge.capabilities.restarts_counters:
        later = [step for step, count in zip(seen, batches, strict=True) if count > case.calls[0].train[0].batches]
        expect_sequence(
            "the resumed run's losses at the steps", later, [report["step"] for report in resumed[0]], ledger
        )


def _epoch_loss(case: Scenario, judge: Judge) -> None:
    """Expect each epoch's reported loss to be the mean over its samples."""
    ledger = _run("epoch_loss", case, judge)
    expected = [_mean(epoch, ledger) for epoch in _passes(steps_of(ledger, "train"))]
    _expect_values("the epochs' mean losses", expected, ledger.select(Kind.REPORT, "epoch_loss"), ledger)


def _evaluation(name: str, case: Scenario, judge: Judge) -> None:
    """Expect each evaluation to report the mean over its samples, each counted once."""
    if case.ranks > 1 and Feature.VALIDATE not in judge.capabilities.features:
        case = replace(case, calls=(fit(VAL, val=(_FIVE,), max_epochs=1),))
    ledger = _run(name, case, judge)
    passes = _passes(steps_of(ledger, "val"))
    if case.ranks > 1:
        steps = sorted(
            (step for rank in ledger.ranks() for step in steps_of(rank, "val")), key=lambda step: step["batches"]
        )
        # A sample that pads a shard counts once.
        passes = [[next(same) for _, same in groupby(steps, key=lambda step: step["batches"])]]
    expected = [_mean(steps, ledger) for steps in passes]
    _expect_values("the evaluations' means", expected, ledger.select(Kind.REPORT, name), ledger)


def _retried(name: str, judge: Judge) -> None:
    """Expect the evaluation after a failed one to report the mean over its own samples alone."""
    sound = evaluate("val", SIZED)
    calls = (replace(sound, fault_at=Moment("module.validation_step", 2)), replace(again(sound), despite_error=True))
    ledger = _run(name, _reporting("after_a_fault", *calls), judge)
    expected = [_mean(ledger.select(Kind.STEP, "val", 1), ledger)]
    _expect_values("the second evaluation's mean", expected, ledger.select(Kind.REPORT, name, 1), ledger)
