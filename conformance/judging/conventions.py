"""Sees which way a trainer goes where sound trainers differ.

Each convention is read from one simple run, and every other check then holds the trainer to it. A run that fits none
of the sound ways says nothing, so the default stands and the checks fail.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from conformance.contract import Feature, Unsupported
from conformance.ledger import Ledger
from conformance.scenario import TRANSFER_HOOKS, Call, Loader, Moment, Scenario, arithmetic
from conformance.scenario.matrix import MATRIX, SAVE, SIZED, VAL, again, fit, scenario
from conformance.trace import Event, Kind

Run = Callable[[Scenario], Ledger]
"""Raises `Unsupported` unless the trainer gets through the scenario."""
_Seen = Iterator[tuple[str, Any]]

COSTLY = frozenset(
    {"sized_lookahead", "unsized_lookahead", "transfers_lookahead", "resumes_within_epoch", "evaluates_with_gradients"}
)
"""These cost data or memory, and are as often a slip as a choice. They are suggested, and never assumed."""
FIT_HOOKS = tuple(f".on_{name}_{side}" for name in ("fit", "train", "train_epoch") for side in ("start", "end"))


def observe(run: Run) -> dict[str, Any]:
    """The value of each convention that the trainer shows, by its name in `Capabilities`."""
    seen: dict[str, Any] = {}
    for observer in _OBSERVERS:
        with suppress(Unsupported):
            for name, value in observer(run):
                seen.setdefault(name, value)
    return seen


def _entries(ledger: Ledger, *endings: str) -> list[Event]:
    return [each for each in ledger.select(Kind.ENTER) if each.name.endswith(endings)]


def _training(ledger: Ledger, call: int | None = None) -> list[Event]:
    if not (steps := ledger.select(Kind.STEP, "train", call)):
        raise Unsupported
    return steps


def _numbers(steps: list[Event]) -> list[int]:
    return [batch.number for step in steps for batch in step["batches"]]


def _either(name: str, seen: Any, if_true: Any, if_false: Any) -> _Seen:
    if seen in (if_true, if_false):
        yield name, seen == if_true


def _lookahead(kind: str) -> Callable[[Run], _Seen]:
    def observer(run: Run) -> _Seen:
        ledger = run(MATRIX[kind])
        first = _training(ledger)[0].at
        yield f"{kind}_lookahead", max(0, sum(pull.at < first for pull in ledger.select(Kind.PULL)) - 1)

    return observer


def _transfers(run: Run) -> _Seen:
    ledger = run(MATRIX["sized"])
    first = _training(ledger)[0].at
    moves = [each for each in _entries(ledger, *TRANSFER_HOOKS) if each.at < first]
    if moves:
        yield "transfers_lookahead", len({each["arguments"].get("batch") for each in moves}) > 1
        if starts := _entries(ledger, ".on_train_batch_start"):
            yield "transfers_before_batch_start", moves[0].at < starts[0].at


def _validation(run: Run) -> _Seen:
    ledger = run(MATRIX["validation"])
    if steps := ledger.select(Kind.STEP, "val"):
        yield "evaluates_with_gradients", steps[0]["modes"]["grad"]
        if ends := _entries(ledger, ".on_train_epoch_end"):
            yield "validates_before_epoch_end", steps[0].at < ends[0].at


def _final_validation(each: Scenario) -> Callable[[Run], _Seen]:
    def observer(run: Run) -> _Seen:
        stages = [step.name for step in run(each).select(Kind.STEP)]
        yield from _either("validates_at_fit_end", stages[-1:], ["val"], ["train"])

    return observer


def _announces_end(ledger: Ledger, name: str) -> _Seen:
    if any(hook.endswith(".on_train_epoch_end") for hook in ledger.capabilities.hooks):
        last = _training(ledger)[-1].at
        yield name, any(end.at > last for end in _entries(ledger, ".on_train_epoch_end"))


def _step_limit(run: Run) -> _Seen:
    yield from _announces_end(run(MATRIX["step_limit"]), "ends_epoch_at_step_limit")
    steps = len(_training(run(MATRIX["accumulation_step_limit"])))
    yield "step_limit_counts_batches", steps == MATRIX["accumulation_step_limit"].calls[0].settings.max_steps


def _stop(run: Run) -> _Seen:
    ledger = run(MATRIX["stop_request"])
    yield from _either("stops_at_epoch_end", _numbers(_training(ledger)), [0, 1, 2], [0, 1])
    yield from _announces_end(ledger, "ends_epoch_at_stop")


def _cut_short(each: Scenario) -> Callable[[Run], _Seen]:
    def observer(run: Run) -> _Seen:
        ledger = run(each)
        if _numbers(_training(ledger))[-1] != SIZED.batches - 1:
            yield "validates_cut_short_epoch", ledger.select(Kind.STEP)[-1].name == "val"

    return observer


def _limit(run: Run) -> _Seen:
    numbers = _numbers(_training(run(MATRIX["limit_below"])))
    yield from _either("restarts_limited_loader", numbers, [0, 1, 0, 1], [0, 1, 2, 3])
    if numbers == [0, 1, 2, 3]:
        numbers = _numbers(_training(run(scenario("limit_past_the_end", fit(SIZED, limit_train_batches=2)))))
        yield from _either("fills_limited_epoch", numbers, [0, 1, 2, 0], [0, 1, 2])


def _windows(run: Run) -> _Seen:
    ledger = run(scenario("short_windows", fit(SIZED, max_epochs=3, accumulate_grad_batches=2)))
    steps = _training(ledger)
    after = [sum(step.at < update.at for step in steps) for update in ledger.select(Kind.UPDATE)]
    if after in ([2, 4, 6, 8], [2, 4, 6, 8, 9]):
        yield "closes_window_at_epoch_end", False
        yield "closes_window_at_fit_end", after[-1] == len(steps)
    elif after == [2, 3, 5, 6, 8, 9]:
        yield "closes_window_at_epoch_end", True
    if after[-2:] == [8, 9]:
        # The last window is one batch. What momentum does not explain of its update is that batch's gradient.
        earlier, before, end = steps[-2]["weights"], steps[-1]["weights"], ledger.outcomes[0].weights
        moved = [
            now - new - arithmetic.MOMENTUM * (old - now) for old, now, new in zip(earlier, before, end, strict=True)
        ]
        whole = arithmetic.LEARNING_RATE * math.hypot(*arithmetic.gradient(before, SIZED.batches - 1))
        yield from _either("averages_short_window", round(math.hypot(*moved) / whole, 2), 1.0, 0.5)


def _samplers(run: Run) -> _Seen:
    for name, distributed in (("always", False), ("distributed", True)):
        loader = Loader(3, epoch_sampler=True, distributed=distributed)
        ledger = run(scenario("distributed_sampler" if distributed else "train_sampler", fit(loader, max_epochs=3)))
        if told := ledger.select(Kind.SET_EPOCH):
            yield "sets_sampler_epoch", name
            early = [each["epoch"] for each in told if each.at < _training(ledger)[0].at]
            yield "first_sampler_epoch", int(early[-1:] == [1])
            return
    yield "sets_sampler_epoch", "never"


def _step_counter(run: Run) -> _Seen:
    steps = _training(run(replace(MATRIX["accumulation"], uses_counters=True)))
    yield "counts_batches", [step["counters"][1] for step in steps] == list(range(len(steps)))


def _epoch_counter(run: Run) -> _Seen:
    ledger = run(replace(MATRIX["validation"], uses_counters=True))
    if hooks := _entries(ledger, ".on_train_epoch_end", ".on_validation_start", ".on_validation_end"):
        firsts = {each.name: each["counters"][0] for each in reversed(hooks)}
        yield "advances_epoch_early", 1 in firsts.values()


def _restart(run: Run) -> _Seen:
    """On resuming, a lost counter looks the same. So a trainer that can fit twice has to restart it then too."""
    once, longer, features = fit(SIZED, max_epochs=1), fit(SIZED), run(MATRIX["sized"]).capabilities.features

    def restarts(*calls: Call) -> bool:
        ledger = run(scenario("counters_in_a_second_fit", *calls, uses_counters=True))
        return bool(_training(ledger, ledger.call)[0]["counters"][1] == 0)

    seen = []
    if Feature.REPEATED_CALLS in features:
        try:
            seen.append(restarts(once, again(once)))
        except Unsupported:  # It does not train a finished run.
            seen.append(restarts(replace(longer, stop_at=Moment("module.training_step", 2)), again(longer)))
    if Feature.CHECKPOINTS in features:
        seen.append(restarts(once, SAVE, replace(longer, resume=True)))
    if seen:
        yield "restarts_counters", all(seen)


def _around_evaluation(name: str) -> Callable[[Run], _Seen]:
    def observer(run: Run) -> _Seen:
        yield "fit_hooks_around_evaluation", bool(_entries(run(MATRIX[name]), *FIT_HOOKS))

    return observer


def _resuming(run: Run) -> _Seen:
    whole = fit(SIZED, max_epochs=1)
    saving = replace(whole, save_at=Moment("callback.on_train_batch_end", 2))
    ledger = run(scenario("resume_inside_an_epoch", saving, replace(whole, resume=True)))
    yield from _either("resumes_within_epoch", _numbers(_training(ledger, 1)), [2], [0, 1, 2])


_OBSERVERS: tuple[Callable[[Run], _Seen], ...] = (
    _lookahead("sized"),
    _lookahead("unsized"),
    _transfers,
    _validation,
    _final_validation(scenario("odd_epochs", fit(VAL, val=(VAL,), max_epochs=3, check_val_every_n_epoch=2))),
    _final_validation(MATRIX["validation_interval"]),
    _final_validation(MATRIX["validation_across_epochs"]),
    _step_limit,
    _stop,
    _cut_short(MATRIX["step_limit_before_validation"]),
    _cut_short(scenario("validated_stop", replace(MATRIX["stop_request"].calls[0], val=(VAL,)))),
    _limit,
    _windows,
    _samplers,
    _step_counter,
    _epoch_counter,
    _restart,
    *map(_around_evaluation, ("validate_sized", "test_sized", "predict_sized")),
    _resuming,
)
