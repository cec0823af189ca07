"""A trainer warns of the mistakes that a program makes, and of no others. People stop reading false warnings."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from conformance.checks import due_warnings
from conformance.judging.judge import Check, Judge, expect, steps_of
from conformance.scenario import STAGES, Loader, Moment, Scenario
from conformance.scenario.builtins import Checkpointing, EarlyStop
from conformance.scenario.calls import differs
from conformance.scenario.idioms import Idioms
from conformance.scenario.matrix import MATRIX, RANKS_FIT, SAVE, SIZED, VAL, again, evaluate, fit, scenario
from conformance.trace import Kind
from spec import Level


class _Claim(NamedTuple):
    """Something that a warning may blame the program for."""

    what: str
    words: str
    """A pattern that shows a warning to make this claim."""
    has_cause: Callable[[Scenario], object]
    """Whether the scenario gives any cause for it."""


def _loaders(case: Scenario) -> list[Loader]:
    return [loader for call in case.calls for stage in STAGES for loader in call.loaders(stage)]


def _may_save_within_epoch(case: Scenario) -> bool:
    """Return whether anything in the scenario could lead to a checkpoint before an epoch's end."""
    at_hooks = any(call.save_at and "on_train_epoch_end" not in call.save_at.site for call in case.calls)
    is_cut = any(call.settings.max_steps >= 0 or call.settings.max_time or call.stop_at for call in case.calls)
    is_early = any(differs(call.settings.val_check_interval, 1.0) for call in case.calls)
    saving = case.checkpointing
    return bool(at_hooks or is_cut or (saving and (is_early or saving != Checkpointing(save_last=True))))


def _may_lack_score(case: Scenario) -> bool:
    """Return whether the monitored score could be looked for before a validation has logged it."""
    settings = case.calls[-1].settings
    is_cut = settings.max_steps >= 0 or settings.max_time or case.calls[-1].stop_at
    is_sparse = settings.check_val_every_n_epoch != 1 or isinstance(settings.val_check_interval, int)
    return bool(is_cut or is_sparse or (case.checkpointing and case.checkpointing.every_n_train_steps))


def _may_give_other_batches(case: Scenario) -> bool:
    """Return whether a loader could give other batches a second time.

    A batch says in which epoch its loader was built, which a resumed run may do in a later one.
    """
    is_rebuilt = any(call.resume and call.settings.reload_dataloaders_every_n_epochs > 1 for call in case.calls)
    return is_rebuilt or any(loader.shuffles for loader in _loaders(case))


def _skips_updates(case: Scenario) -> bool:
    """Return whether some batch leaves no gradient to apply."""
    return case.skipped_batch is not None or case.overflowing_batch is not None


_CLAIMS = (
    _Claim("no limit is set", r"max_epochs\W* (was|is) not set", lambda case: False),
    _Claim("the callbacks are not those that saved", r"callbacks used to create the checkpoint", lambda case: False),
    _Claim(
        "a value is not synced",
        r"sync_dist",
        lambda case: case.ranks > 1 and case.logs not in ("synced", "metric objects"),
    ),
    _Claim("a loader shuffles", r"shuffl", _may_give_other_batches),
    _Claim("the program copies a tensor wrongly", r"copy construct from a tensor", lambda case: False),
    _Claim("a batch size is guessed", r"infer the .?batch.size", lambda case: case.logs == "no batch size"),
    _Claim("a checkpoint is from within an epoch", r"mid-epoch|before the epoch ended", _may_save_within_epoch),
    _Claim(
        "a part is in eval mode",
        r"in eval mode",
        lambda case: case.frozen_part or any(call.fault_at for call in case.calls),
    ),
    _Claim("a step returned nothing", r"returned .?None", _skips_updates),
    _Claim("a schedule ran ahead of its optimizer", r"lr_scheduler.step\(\)\W* before", _skips_updates),
    _Claim("a monitored value is missing", r"could not find the monitored|which is not available", _may_lack_score),
    _Claim("a folder has files", r"is not empty", lambda case: len(case.calls) > 1 or case.ranks > 1),
    _Claim(
        "a stream has a length",
        r"has .?__len__",
        lambda case: any(loader.sized and not loader.is_indexed for loader in _loaders(case)),
    ),
    _Claim(
        "two owners have a transfer hook",
        r"overridden .* in (both|.\w+Module)",
        lambda case: case.provider == "datamodule" and case.transfer != "default",
    ),
    _Claim(
        "an epoch is too short to log",
        r"logging interval",
        lambda case: case.calls[0].settings.in_effect().log_every_n_steps > 1,
    ),
    _Claim("ranks may repeat samples", r"replicates some samples|multi-device", lambda case: case.ranks > 1),
)
_VALIDATED = fit(SIZED, val=(VAL,))
_RESUMED = replace(_VALIDATED, resume=True)
_FIRST_EPOCH = fit(SIZED, val=(VAL,), max_epochs=1)
_SCENARIOS = (
    scenario("logging", fit(SIZED, val=(VAL,), num_sanity_val_steps=1), logs="in steps", logger=True),
    scenario("one_batch", fit(Loader(1)), logger=True),
    scenario("empty_folder", _FIRST_EPOCH, checkpointing=Checkpointing(), idioms=Idioms(makes_folder=True)),
    scenario("datamodule", _VALIDATED, provider="datamodule", transfer="default"),
    scenario("step_limit", fit(SIZED, max_epochs=-1, max_steps=2)),
    scenario("debug_run", fit(SIZED, val=(VAL,), max_epochs=-1, fast_dev_run=2, log_every_n_steps=9), logger=True),
    replace(MATRIX["accumulation"], scheduler="step"),
    scenario("scaled_schedule", fit(SIZED), scheduler="step", precision="16-mixed"),
    replace(MATRIX["manual"], scheduler="step"),
    scenario("own_sampler", fit(SIZED, val=(Loader(2, epoch_sampler=True, distributed=True),))),
    scenario("ordered_sampler", fit(SIZED, val=(Loader(2, order="descending"),))),
    scenario("tensors", _VALIDATED, logs="shapes", logger=True),
    scenario("fit_after_test", evaluate("test", VAL), replace(_VALIDATED, new_module=False)),
    scenario("resumed_after_fit", _FIRST_EPOCH, SAVE, _RESUMED),
    scenario("resumed_at_epoch_end", replace(_VALIDATED, save_at=Moment("callback.on_train_epoch_end")), _RESUMED),
    scenario(
        "resumed_from_last",
        _FIRST_EPOCH,
        replace(_VALIDATED, resume_from="last"),
        checkpointing=Checkpointing(save_last=True),
        early_stop=EarlyStop(patience=3),
    ),
    scenario(
        "best_tested",
        _VALIDATED,
        replace(again(evaluate("test", VAL)), resume_from="best"),
        checkpointing=Checkpointing(),
    ),
    replace(RANKS_FIT, name="ranks_metric_objects", logs="metric objects"),
    replace(RANKS_FIT, name="ranks_synced", logs="synced"),
)
FALSE_WARNING = "No warning blames the program for what it has not done, or people learn to ignore the true ones."


def checks() -> Iterator[Check]:
    for case in _SCENARIOS:
        yield Check(f"warnings/{case.name}", Level.SHOULD, FALSE_WARNING, partial(expect_true_warnings, case))
    yield from due_warnings.checks()


def expect_true_warnings(case: Scenario, judge: Judge) -> None:
    """Expect no warning to make a claim for which the scenario gives no cause."""
    ledger = judge.run(case)
    steps_of(ledger)
    for warning in ledger.select(Kind.NOTICE):
        for claim in _CLAIMS:
            is_false = re.search(claim.words, warning.name) and not claim.has_cause(case)
            expect(not is_false, f"no warning that {claim.what}", repr(" ".join(warning.name.split())[:160]), ledger)
