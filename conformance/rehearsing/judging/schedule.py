"""Compares the rates of a restart, and how far it goes, with those of the uninterrupted run."""

import math
from collections.abc import Iterator

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import Finding
from conformance.rehearsing.history import Run
from conformance.rehearsing.judging.trial import RestartTrial
from conformance.rehearsing.messages import State, Updated

_ROUNDING = 1e-6
_SCHEDULED = ("lr", "momentum", "betas", "weight_decay", "eps")
"""An optimizer may keep other numbers in its groups that follow the gradients."""


def judge_schedule(trial: RestartTrial, *, has_lost_data: bool = False) -> Iterator[Finding]:
    """Judge whether a restart's rates, and its optimizers' other settings, go on as in the uninterrupted run."""
    if not trial.is_on_course or not trial.restart.updates:
        return
    text = _rates(trial, trial.restart, only_first=has_lost_data) or _schedulers(trial)
    if not text and trial.mended is not None and not has_lost_data:
        text = _rates(trial, trial.mended, only_first=False)
    if text and trial.is_extended:
        yield Finding(catalogue.SCHEDULE, f"{text} The restart's arguments may ask for that.", is_note=True)
    else:
        yield Finding(catalogue.SCHEDULE, text)


def other_setting(expected: Updated, seen: Updated) -> str:
    """Return the first setting in which two updates differ."""
    if len(expected.settings) != len(seen.settings):
        return f"{len(seen.settings)} parameter groups, and not {len(expected.settings)}"
    for number, (ours, theirs) in enumerate(zip(expected.settings, seen.settings, strict=True)):
        for key in sorted(ours.keys() & theirs.keys(), key=lambda key: key != "lr"):
            if key.partition("[")[0] in _SCHEDULED and not math.isclose(
                ours[key], theirs[key], rel_tol=_ROUNDING, abs_tol=1e-15
            ):
                group = f" in group {number}" if len(expected.settings) > 1 else ""
                return f"`{key}` {theirs[key]:.6g}{group}, and not {ours[key]:.6g}"
    return ""


def _rates(trial: RestartTrial, run: Run, *, only_first: bool) -> str:
    """Return a sentence on the first update with a wrong setting, or nothing.

    With `only_first`, just the first update of each optimizer is compared.
    """
    reference = trial.reference
    expected_updates = reference.updates[trial.save.updates :]
    forecasts = trial.seen.forecasts if trial.seen else {}
    rates = {group.get("lr") for update in reference.updates for group in update.settings[:1]}
    follows_the_step = len(rates) > len(reference.updates) / 2
    stepped: set[str] = set()
    has_same_weights = True
    for offset, (expected, seen) in enumerate(zip(expected_updates, run.traces[trial.rank].updates, strict=False)):
        if expected.optimizer != seen.optimizer:
            return ""
        # A rate that follows a score may rightly be another, once the weights are.
        is_fixed = bool(forecasts.get(seen.optimizer)) or follows_the_step
        is_first = seen.optimizer not in stepped
        is_comparable = is_first or (not only_first and (has_same_weights or is_fixed))
        if is_comparable and (wrong := other_setting(expected, seen)):
            number = trial.save.updates + offset
            return f"Update {number} has {wrong}.{_shifted(reference.updates, number, seen)}"
        stepped.add(seen.optimizer)
        has_same_weights = math.isclose(expected.weight_norm, seen.weight_norm, rel_tol=1e-7)
    return ""


def _shifted(updates: list[Updated], number: int, seen: Updated) -> str:
    """Return a sentence on where the uninterrupted run has the settings that were seen, if it has."""
    alike = [index for index, other in enumerate(updates) if other.optimizer == seen.optimizer]
    alike = [index for index in alike if not other_setting(updates[index], seen)]
    if not alike:
        return ""
    nearest = min(alike, key=lambda index: abs(index - number))
    if alike[0] == 0 and number - nearest > 1:
        return " That is the schedule's start."
    return f" That is the setting of update {nearest}."


def _schedulers(trial: RestartTrial) -> str:
    """Return what is wrong with a scheduler, and would show only after the rehearsal's end."""
    expected = trial.expected
    seen = trial.seen
    if expected is None or seen is None:
        return ""
    for optimizer, ours in expected.plateaus.items():
        theirs = seen.plateaus.get(optimizer, ours)
        if ours.scores_seen != theirs.scores_seen and (ours.best, ours.bad_scores) != (theirs.best, theirs.bad_scores):
            return (
                f"ReduceLROnPlateau has seen {theirs.scores_seen} scores, and not {ours.scores_seen}. Its best is "
                f"{theirs.best:.6g} with {theirs.bad_scores} worse since, and not {ours.best:.6g} with "
                f"{ours.bad_scores}."
            )
    has_seen_the_end = trial.uninterrupted.has_finished and trial.restart.status is not None
    return "" if has_seen_the_end else _forecasts(expected, seen)


def _forecasts(expected: State, seen: State) -> str:
    """Return a sentence on the first coming rate in which the two states' schedulers differ, or nothing."""
    for optimizer, ours in expected.forecasts.items():
        for steps, (wanted, got) in enumerate(zip(ours, seen.forecasts.get(optimizer, ()), strict=False), 1):
            if not math.isclose(wanted, got, rel_tol=1e-4, abs_tol=1e-4 * max(ours)):
                return f"After {steps} more steps, the scheduler will set a rate of {got:.6g}, and not {wanted:.6g}."
    return ""


def judge_progress(trial: RestartTrial) -> Iterator[Finding]:
    """Judge whether a restart trains on as many further batches as the uninterrupted run."""
    if not trial.is_on_course:
        return
    counter = _other_counter(trial)
    run = trial.closest
    expected = trial.reference.fed - trial.start
    seen = run.traces[trial.rank].fed
    has_ended_early = run.has_finished and seen < expected
    has_gone_on = trial.uninterrupted.has_finished and seen > expected
    if trial.is_extended or not (has_ended_early or has_gone_on):
        has_same_end = run.has_finished and trial.uninterrupted.has_finished and not trial.is_extended
        yield Finding(catalogue.PROGRESS, "" if has_same_end else counter)
        return
    last = list(trial.pairs(run))[-1:]
    is_same_course = all(pair.expected.opening.weights == pair.seen.opening.weights for pair in last)
    have_both_ended = run.has_finished and trial.uninterrupted.has_finished
    # A score can end a run only at an evaluation, so it explains no smaller difference than lies between two.
    is_slight = have_both_ended and abs(seen - expected) < trial.reference.fewest_feeds_between_evaluations
    if trial.reference.evaluates and not (counter or is_same_course or is_slight):
        return  # Other scores may rightly have stopped it at another time.
    seen_words = f"{seen}" if run.has_finished else f"at least {seen}"
    expected_words = f"{expected}" if trial.uninterrupted.has_finished else f"at least {expected}"
    text = f"It trains on {seen_words} more batches, and the uninterrupted run on {expected_words}. {counter}"
    yield Finding(catalogue.PROGRESS, text.strip())


def _other_counter(trial: RestartTrial) -> str:
    """Return a sentence on the loop's counter if a restart has it wrong, or nothing."""
    feed = trial.reference.feed_at(trial.start)
    expected = feed.state.counter if feed and feed.state else None
    seen = trial.seen.counter if trial.seen else None
    if expected is None or seen is None or expected.name != seen.name:
        return ""
    if expected.remaining == seen.remaining or expected.value == seen.value:
        return ""
    if seen.may_end_otherwise and has_counter_of_the_start(trial.reference.feeds[0].state, trial.seen):
        return ""
    name = seen.name if " " in seen.name else f"`{seen.name}`"
    return f"At {seen.place}, {name} is {seen.value}, and not {expected.value}."


def has_counter_of_the_start(first: State | None, seen: State | None) -> bool:
    """Return whether the loop's counter is back at the value that the job began with."""
    if first is None or seen is None or first.counter is None or seen.counter is None:
        return False
    return first.counter.value == seen.counter.value
