"""Time that no row accounts for is time that nobody can find."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.contract import ProfileRow, Unsupported
from conformance.judging.coverage import USER_SITES, runs_of
from conformance.judging.judge import Check, Failure, Judge, expect, expect_none
from conformance.ledger import Ledger
from conformance.rules.spans import SpanBalance, SpanCover
from conformance.scenario import STAGES, Loader, Moment, Scenario
from conformance.scenario.matrix import (
    COVERAGE,
    ENTRY_POINTS,
    MATRIX,
    RANKS_FIT,
    SIZED,
    again,
    evaluate,
    fit,
    from_matrix,
    scenario,
)
from conformance.trace import Kind
from spec import REGISTRY, Hook, Level, Owner, Site, tree

FETCH_SPANS = "Every fetch happens inside a span of its stage's fetch row, or a slow loader goes unnoticed."
COVERED = "A hook that has a row is counted and enclosed by it whatever the flags, or the profile misleads."
BALANCED = "Every span that starts also stops, inside the span around it, or times are wrong."
# The stage whose fetches are judged, and the scenario's name in the matrix.
_FETCHES = {
    "train": ("train", "sized"),
    "train.unsized": ("train", "unsized"),
    "train.limit": ("train", "limit_below"),
    "train.dataloader_iter": ("train", "dataloader_iter"),
    "train.validation_interval": ("train", "validation_interval"),
    "train.accumulation": ("train", "accumulation"),
    "train.combined": ("train", "combined_limit"),
    "train.datamodule": ("train", "datamodule_several"),
    "val": ("val", "validation"),
    "val.interval": ("val", "validation_interval"),
    "val.datamodule": ("val", "datamodule_several"),
    "val.dataloader_iter": ("val", "validate_dataloader_iter"),
    "val.sanity_check": ("val", "sanity_check"),
    "val.several": ("val", "several_validation_loaders"),
    "val.validate": ("val", "validate_sized"),
    "val.unsized": ("val", "validate_unsized"),
    **{stage: (stage, f"{stage}_sized") for stage in ("test", "predict")},
    **{
        f"{stage}.{kind}": (stage, f"{stage}_{kind}")
        for stage in ("test", "predict")
        for kind in ("unsized", "several")
    },
}
_VARIED = {
    **from_matrix("unsized accumulation step_limit manual skipped_step stop_request dataloader_iter test_several"),
    **from_matrix("predict_unsized validation_interval datamodule_several combined_limit predict_several"),
    **from_matrix("validate_unsized limit_below"),
    "reload": scenario("reload", fit(SIZED, val=(SIZED,), reload_dataloaders_every_n_epochs=1), provider="module"),
    "resume": scenario(
        "resume",
        replace(fit(SIZED), save_at=Moment("callback.on_train_batch_end", 2)),
        replace(fit(SIZED), resume=True),
    ),
    "full_fit": COVERAGE["full_fit"],
    "several_callbacks": scenario("several_callbacks", fit(SIZED), callbacks=3),
    "every_entry_point": scenario(
        "every_entry_point", fit(SIZED), *(again(evaluate(stage, SIZED)) for stage in ENTRY_POINTS)
    ),
}
# The steps, and the hooks that the lifecycle runs one inside.
_AROUND_STEPS = {
    node.hook
    for entry_point in REGISTRY.lifecycle
    for call, path in tree.calls(entry_point)
    for node in (*path, call)
    if REGISTRY.hook(call.hook).is_step and isinstance(node, tree.HookCall)
}


def _check_of(site: Site) -> Check:
    """Return the check that this hook has a profiler row."""
    reason = "A hook has a profiler row that counts and encloses each of its calls, or its time is hidden."
    if site.owner.is_component:
        reason = "A strategy's or precision's hook has a profiler row, which splits a step's time further."
    level = site.hook.level_for(site.owner)
    if str(site) == "module.clip_gradients":
        level = Level.SHOULD
        reason = "A helper that another hook calls has a row too, which splits that hook's time."
    return Check(f"profiling/{site}", level, reason, partial(_hook_has_a_row, site))


def checks() -> Iterator[Check]:
    yield from (_check_of(site) for site in REGISTRY.sites() if site.hook.profiled)
    reason = "A delay planted in a hook shows in its row, or the profile does not measure what it names."
    yield Check("profiling/planted_delay", Level.MUST, reason, _planted_delay)
    reason = "A backward pass that the module starts itself is profiled too, or it is counted as the step's own time."
    yield Check("profiling/module.backward.manual", Level.SHOULD, reason, _manual_backward)
    for name in ("validation", "test_sized", "predict_sized"):
        reason = "The move to the device is profiled even where no hook is overridden, or a slow copy goes unnoticed."
        check_id = f"profiling/default_transfer.{name.removesuffix('_sized')}"
        yield Check(check_id, Level.MUST, reason, partial(_default_transfer, MATRIX[name]))
    for name, (stage, scenario_name) in _FETCHES.items():
        yield Check(
            f"profiling/fetch.{name}",
            Level.MUST,
            FETCH_SPANS,
            partial(expect_profiled_fetches, stage, MATRIX[scenario_name]),
        )
    for name, varied in _VARIED.items():
        yield Check(f"profiling/counts.{name}", Level.MUST, COVERED, partial(expect_profiled_counts, varied))
        yield Check(f"profiling/balance.{name}", Level.MUST, BALANCED, partial(expect_balanced_spans, varied))
        reason = (
            "A hook's or a fetch's span holds no step that is not part of it, or time is put down to the wrong row."
        )
        yield Check(f"profiling/tight.{name}", Level.MUST, reason, partial(_tight, varied))
    for name in ("validation", "test_sized", "predict_sized"):
        reason = "The profiler, as users get it, counts each call and includes its time, or real profiles are wrong."
        check_id = f"profiling/unmodified.{name.removesuffix('_sized')}"
        yield Check(check_id, Level.MUST, reason, partial(_unmodified, MATRIX[name]))
    reason = "Every rank's profile counts and encloses that rank's hooks, or a slow rank cannot be found."
    yield Check("profiling/ranks", Level.MUST, reason, _ranks)


def custom_checks(hook: Hook) -> Iterator[Check]:
    return (_check_of(Site(owner, hook)) for owner in hook.owners if hook.profiled)


def _rows(ledger: Ledger, subject: str) -> list[ProfileRow]:
    """Return the profile's rows that time a subject, such as `module.training_step` or `fetch.train`."""
    assert ledger.profile is not None
    return [row for row in ledger.profile.rows if subject in row.subjects]


def _hook_rows(ledger: Ledger, site: Site) -> list[ProfileRow]:
    """Return the rows that time a hook. For a step, the strategy's row around it will do."""
    own = _rows(ledger, str(site))
    if own or not site.hook.via_strategy:
        return own
    return _rows(ledger, f"{Owner.STRATEGY}.{site.hook.name}")


def _timed_sites(ledger: Ledger) -> list[Site]:
    """Return the hooks that ran and have a row. Fail if there are none."""
    sites = [site for site in USER_SITES if ledger.entries(site) and _hook_rows(ledger, site)]
    expect(sites, "profiler rows for the hooks that ran", "none", ledger)
    return sites


def _expect_covered(judge: Judge, ledger: Ledger, site: Site) -> None:
    """Expect the hook to have rows that count each of its calls, and enclose it or include its time."""
    entries = ledger.entries(site)
    rows = _hook_rows(ledger, site)
    expect(entries, f"{site} to run", "it never did", ledger)
    how_often = "once" if len(entries) == 1 else f"{len(entries)} times"
    expect(rows, f"a profiler row for {site}, which ran {how_often}", "no such row", ledger)
    if (calls := _calls(rows)) is not None:
        # One row may time several hooks, or all the callbacks at once.
        others = {subject for row in rows for subject in row.subjects if subject.partition(".")[2] != site.hook.name}
        ran = len(entries) + sum(len(ledger.entries(subject)) for subject in others)
        shared = len(rows) == 1 and site.owner is Owner.CALLBACK and calls * ledger.scenario.callbacks == ran
        expect(calls == ran or shared, f"{ran} calls of {site} in the profile", calls, ledger)
    if judge.capabilities.profile_detail == "spans":
        expect_none(SpanCover({row.name for row in rows}, Kind.ENTER, str(site))(ledger), ledger)
    else:
        _expect_delay(ledger, site)


def _calls(rows: list[ProfileRow]) -> int | None:
    """Return how many calls the rows count together, or `None` if any of them keeps no count."""
    counts = [row.calls for row in rows if row.calls is not None]
    return sum(counts) if len(counts) == len(rows) else None


def _expect_delay(ledger: Ledger, site: Site) -> None:
    """Expect the hook's rows to hold at least the time that was spent inside it."""
    inside = sum(entry["seconds"] for entry in ledger.entries(site))
    recorded = sum(row.total_time for row in _hook_rows(ledger, site))
    expect(recorded >= inside, f"the row of {site} to include a delay planted in it", "less time than that", ledger)


def _planted_delay(judge: Judge) -> None:
    """Expect the rows of hooks that take a moment to include that time."""
    ledger = judge.run(scenario("delayed", fit(Loader(2), max_epochs=1), profiled=True, delayed=True))
    for site in _timed_sites(ledger):
        _expect_delay(ledger, site)


def _hook_has_a_row(site: Site, judge: Judge) -> None:
    """Expect the hook to be covered in each run that reaches it, and counted alike when spans are not watched."""
    for ledger in runs_of(judge, site, profiled=True):
        _expect_covered(judge, ledger, site)
        plain = _unwatched(ledger, judge)
        expected, seen = (_calls(_hook_rows(run, site)) for run in (ledger, plain))
        expect(expected == seen, f"{expected} calls of {site} in the unmodified profiler too", seen, plain)


def _manual_backward(judge: Judge) -> None:
    """Expect a backward pass that the step starts itself to be covered by the row of `backward`."""
    site = Site(Owner.MODULE, REGISTRY.hook("backward"))
    judge.require(site)
    _expect_covered(judge, judge.run(replace(MATRIX["manual"], profiled=True)), site)


def _default_transfer(unprofiled: Scenario, judge: Judge) -> None:
    """Expect a row around each move to the device, where no transfer hook is overridden."""
    judge.require("module.transfer_batch_to_device")
    ledger = judge.run(replace(unprofiled, profiled=True, transfer="default"))
    moves = ledger.select(Kind.MOVE)
    expect(moves, "batches to be moved", "none was", ledger)
    rows = _rows(ledger, "module.transfer_batch_to_device") + _rows(ledger, "strategy.batch_to_device")
    expect(rows, "a profiler row for the transfer", "no such row", ledger)
    if judge.capabilities.profile_detail == "spans":
        expect_none(SpanCover({row.name for row in rows}, Kind.MOVE)(ledger), ledger)


def expect_profiled_fetches(stage: str, unprofiled: Scenario, judge: Judge) -> None:
    """Expect the stage's fetch row to enclose each pull, or include its time, and to count the fetches."""
    ledger = judge.run(replace(unprofiled, profiled=True))
    pulls = ledger.select(Kind.PULL, stage)
    rows = _rows(ledger, f"fetch.{stage}")
    expect(pulls, f"the {stage} loader to be used", "no batch was pulled", ledger)
    expect(rows, f"a profiler row for the {len(pulls)} {stage} fetches", "no row for that stage", ledger)
    if judge.capabilities.profile_detail == "spans":
        expect_none(SpanCover({row.name for row in rows}, Kind.PULL, stage)(ledger), ledger)
    else:
        inside = sum(pull["seconds"] for pull in pulls)
        recorded = sum(row.total_time for row in rows)
        expect(recorded >= inside, "the fetch row to include a delay planted in the dataset", "less time", ledger)
    # Finding that a loader has ended takes a fetch too.
    calls = _calls(rows)
    passes = len(ledger.select(Kind.ITER, stage))
    fetches = len(pulls) // (len(unprofiled.calls[0].train) if unprofiled.combine else 1)
    is_counted = calls is None or fetches <= calls <= len(pulls) + passes
    expect(is_counted, f"{fetches} {stage} fetches in the profile", calls, ledger)


def expect_profiled_counts(unprofiled: Scenario, judge: Judge) -> None:
    """Run the scenario under the profiler, and expect its hooks to be covered."""
    _expect_counts(judge, judge.run(replace(unprofiled, profiled=True)))


def _expect_counts(judge: Judge, ledger: Ledger) -> None:
    """Expect each hook that ran to be covered, unless another check reports that it has no row."""
    ran = [site for site in USER_SITES if ledger.entries(site)]
    expect(any(_hook_rows(ledger, site) for site in ran), "profiler rows for the hooks that ran", "none", ledger)
    for site in ran:
        has_own_check = ledger.scenario.manual and site.hook.name == "backward"
        if _hook_rows(ledger, site) or (not has_own_check and _usually_has_a_row(judge, site)):
            _expect_covered(judge, ledger, site)


def expect_rows_are_right(case: Scenario, judge: Judge) -> None:
    """Expect each hook that has a row to be covered by it. One without any is left to its own check."""
    ledger = judge.run(case)
    for site in _timed_sites(ledger):
        _expect_covered(judge, ledger, site)


def _unwatched(ledger: Ledger, judge: Judge, **options: Any) -> Ledger:
    """Return the same run with the profiler as users get it.

    Watching a profiler's spans can turn off the code that users' runs are timed by.
    """
    if judge.capabilities.profile_detail != "spans":
        return ledger
    return judge.run(replace(ledger.scenario, unwatched_profiler=True, **options))


def _unmodified(case: Scenario, judge: Judge) -> None:
    """Expect the profiler, when its spans are not watched, to include planted delays and to count the same."""
    watched = judge.run(replace(case, profiled=True))
    ledger = _unwatched(watched, judge, delayed=True)
    with_rows = _timed_sites(watched)
    for site in with_rows:
        _expect_delay(ledger, site)
    for subject in (*map(str, with_rows), *(f"fetch.{stage}" for stage in STAGES)):
        expected, seen = (_calls(_rows(run, subject)) for run in (watched, ledger))
        expect(expected == seen, f"{expected} calls of {subject}, as when the profiler is watched", seen, ledger)


def _usually_has_a_row(judge: Judge, site: Site) -> bool:
    """Return whether the hook has a row in the plain runs. If not, the hook's own check reports that."""
    try:
        return all(_hook_rows(ledger, site) for ledger in runs_of(judge, site, profiled=True))
    except (Failure, Unsupported):
        return False


def _tight(unprofiled: Scenario, judge: Judge) -> None:
    """Expect no step inside the span of a fetch, or of a hook that does not run one."""
    ledger = judge.run(replace(unprofiled, profiled=True))
    judge.require_spans()
    steps = ledger.select(Kind.STEP)
    spans = list(ledger.spans())
    expect(steps and spans, "steps and spans", f"{len(steps)} steps and {len(spans)} spans", ledger)
    beside_steps = [str(site) for site in USER_SITES if site.hook.key not in _AROUND_STEPS]
    subjects = [*beside_steps, *(f"fetch.{stage}" for stage in STAGES)]
    names = {row.name for subject in subjects for row in _rows(ledger, subject)}
    closed = [(name, start, stop) for name, start, stop in spans if name in names and stop is not None]
    if not closed:
        raise Unsupported("No fetch, and no hook beside the steps, has a whole span. Their own checks judge that.")
    for name, start, stop in closed:
        inside = sum(start < step.at < stop for step in steps)
        expect(not inside, f"no step inside a span of {name}", inside, ledger)


def expect_balanced_spans(unprofiled: Scenario, judge: Judge) -> None:
    """Expect every span to stop, inside the span around it."""
    ledger = judge.run(replace(unprofiled, profiled=True))
    judge.require_spans()
    expect(ledger.select(Kind.SPAN_START), "spans", "none", ledger)
    expect_none(SpanBalance()(ledger), ledger)


def _ranks(judge: Judge) -> None:
    """Expect each rank's own profile to cover that rank's hooks."""
    for rank in judge.run(replace(RANKS_FIT, profiled=True)).ranks():
        _expect_counts(judge, rank)
