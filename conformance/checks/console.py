"""What a trainer prints when it is asked to is there, and is true."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial

from conformance.judging.judge import Check, Judge, expect, steps_of
from conformance.judging.readings import console
from conformance.judging.states import states_of
from conformance.scenario import Loader, Scenario
from conformance.scenario.builtins import BuiltIn, Checkpointing, built_in, score
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import SIZED, VAL, evaluate, fit, scenario
from conformance.scenario.models import Backbone
from spec import Level

_ONE = Loader(1)
_EVALUATIONS = {
    "validate": evaluate("val", SIZED),
    "test": evaluate("test", VAL, SIZED),
    "many_loaders": evaluate("test", *[_ONE] * 7),
}
_SCORES = [str(int(score(updates))) for updates in (2, 4)]
_PRUNING = {"pruning_fn": "l1_unstructured", "parameters_to_prune": "weight", "amount": 2}
# Each with what only a verbose run may print, and has to.
_VERBOSE = {
    "stopping": (built_in("EarlyStopping", monitor="score", mode="max"), [rf"score.*\b{shown}" for shown in _SCORES]),
    "checkpoints": (built_in("ModelCheckpoint", monitor="score", mode="max"), [rf"\b{shown}\b" for shown in _SCORES]),
    "timer": (built_in("Timer", duration=timedelta(microseconds=1), interval="epoch"), [r"(?i)\btime\b"]),
    "pruning": (built_in("ModelPruning", **_PRUNING), [r"(?i)l1.*\b0/.*\b2/", r"\b2/.*\b4/"]),
    "fine_tuning": (built_in("BackboneFinetuning", unfreeze_backbone_at_epoch=1), [r"\b0\.005\b", r"\b0\.01\b"]),
}


def checks() -> Iterator[Check]:
    reason = "An evaluation prints each result beside its name, loader after loader, or its reader is misled."
    for name, call in _EVALUATIONS.items():
        case = scenario(name, call, logs="in steps", idioms=Idioms())
        yield Check(f"console/results.{name}", Level.SHOULD, reason, partial(_results, case))
    reason = "A callback says what it does if it is verbose, and only then, or people miss it or drown in it."
    for name, (callback, patterns) in _VERBOSE.items():
        yield Check(f"console/verbose.{name}", Level.SHOULD, reason, partial(_verbose, callback, patterns))
    reason = "The summary has a row for each layer, with its number of parameters, or a wrong size goes unnoticed."
    for kind, name in (("text", "ModelSummary"), ("rich", "RichModelSummary")):
        yield Check(f"console/layers.{kind}", Level.SHOULD, reason, partial(_layers, summarizing(name)))


def summarizing(callback: str) -> Scenario:
    """Build a fit in which the named callback prints a summary of a model with a frozen part."""
    summary = built_in(callback, max_depth=-1)
    call = fit(_ONE, max_epochs=1)
    return scenario("summary", call, built_ins=(summary,), console=True, backbone=Backbone(frozen=True))


def _results(case: Scenario, judge: Judge) -> None:
    """Expect each result's values to be printed on the rows that have its name, in the loaders' order."""
    ledger = judge.run(case)
    by_name: dict[str, list[float]] = {}
    for result in ledger.outcomes[0].results or ():
        for name, value in result.items():
            by_name.setdefault(name.partition("/")[0], []).append(value)
    expect(by_name, "results", "none", ledger)
    text = re.sub(r"/dataloader_idx_\d+", "", console(ledger))
    for name, values in by_name.items():
        rows = " ".join(re.findall(rf"\b{name}\b(.*)", text))
        # Digits in a word or after a bracket belong to a label.
        seen = [float(number) for number in re.findall(r"(?<![\w(])-?\d+(?:\.\d+)?", rows)]
        is_same = len(seen) == len(values) and all(map(partial(math.isclose, rel_tol=1e-2), seen, values))
        expect(is_same, f"`{name}` to be printed with {[round(value, 3) for value in values]}", seen, ledger)


def _verbose(callback: BuiltIn, patterns: list[str], judge: Judge) -> None:
    """Expect the patterns to be printed when the callback is verbose, and none of them when it is not."""
    call = fit(VAL, val=(_ONE,), max_epochs=3)
    plain = scenario("verbose", call, idioms=Idioms(), backbone=Backbone(trainable_only=True))
    if callback.name == "ModelCheckpoint":
        plain = replace(plain, checkpointing=Checkpointing(mode="max"))
    elif callback.name == "EarlyStopping":
        plain = replace(plain, checkpointing=Checkpointing(save_top_k=0))  # It has the score logged.
    for verbose in (True, False):
        if plain.checkpointing and callback.name == "ModelCheckpoint":
            case = replace(plain, checkpointing=replace(plain.checkpointing, verbose=verbose))
        else:
            case = replace(plain, built_ins=(built_in(callback.name, **callback.options, verbose=verbose),))
        ledger = judge.run(case)
        steps_of(ledger, "train")
        for pattern in patterns:
            found = re.search(pattern, console(ledger))
            expected = f"{'a' if verbose else 'no'} line that matches `{pattern}`"
            expect(bool(found) == verbose, expected, found[0] if found else "none", ledger)


def _layers(case: Scenario, judge: Judge) -> None:
    """Expect the summary to have its headings, each layer's class and size, and no wrong total."""
    ledger = judge.run(case)
    weights = states_of(ledger)[0]["weights"]
    text = console(ledger)
    for layer, kind in (("backbone.linear", "Linear"), ("backbone.norm", "BatchNorm1d")):
        count = sum(len(values) for name, values in weights.items() if name.startswith(layer))
        row = re.search(rf"{layer}\W+{kind}\W+(\d+)", text)
        expect(row and int(row[1]) == count, f"{layer}, a {kind} with {count} parameters", row and row[1], ledger)
    headings = re.search(r"(?i)name\W+type\W+param", text)
    expect(headings, "columns that are headed by the name, the type and the parameters", "others", ledger)
    total = sum(map(len, weights.values()))
    found = re.search(r"(?i)(\d+) +total param|total params: *(\d+)", text)
    expect(not found or str(total) in found.groups(), f"{total} parameters in all", found and found[0], ledger)
