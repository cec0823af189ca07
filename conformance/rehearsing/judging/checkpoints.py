"""Works out from which save a restart has gone on, and judges which files a job writes and picks."""

import math
import os
from collections.abc import Collection, Iterator
from itertools import pairwise

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import Finding
from conformance.rehearsing.files import is_named_best, is_named_last, series_of
from conformance.rehearsing.history import Run, Save
from conformance.rehearsing.judging.trial import RestartTrial


def loaded_files(restart: Run, saves: list[Save]) -> list[str]:
    """Return the job's own checkpoints that a restart has read. Those that went into a model come alone, if any did."""
    written = {path for save in saves for path in save.checkpoints}
    real = {os.path.realpath(path): path for path in written}
    reads = [read for read in restart.reads if read.path in written or read.target in real]
    reads = [read for read in reads if read.is_loaded] or reads
    return list(dict.fromkeys(real.get(read.target, read.path) for read in reads))


def locate(restart: Run, saves: list[Save], uninterrupted: Run) -> Save | None:
    """Return the save that a restart has gone on from, or `None` if it has started afresh."""
    reference = uninterrupted.first
    weights = restart.first.feeds[0].opening.weights

    def has_these_weights(save: Save) -> bool:
        feed = reference.feed_at(save.feeds)
        is_as_saved = any(state.weights == weights for state in save.states.values())
        return is_as_saved or (feed is not None and feed.opening.weights == weights)

    files = loaded_files(restart, saves)
    sources = [_writer_of(path, saves) for path in files]
    matching = [save for save in sources if has_these_weights(save)]
    if sources and not any(save.is_in_background for save in sources):
        # A file may hold all of an earlier state, as a copy of the checkpoint before does.
        earlier = [save for save in saves if has_these_weights(save) and _has_counter_of(restart, save, uninterrupted)]
        return max(matching or earlier or sources, key=lambda save: save.feeds)
    if matching := [save for save in saves if has_these_weights(save)]:
        return matching[-1]
    # A warm-up from a rate of 0 still has the initial weights after an update, so those tell of no save.
    has_initial_weights = weights == reference.feeds[0].opening.weights
    for position, feed in enumerate(reference.feeds):  # Another thread has written an earlier state.
        if feed.opening.weights == weights and not has_initial_weights:
            return Save(position, feed.updates, saves[-1].place, is_in_background=True)
    has_loaded = bool(sources) or (not saves[-1].is_listed and bool(restart.reads))
    return saves[-1] if has_loaded or _has_any_of(restart, saves[-1], uninterrupted) else None


def _writer_of(path: str, saves: list[Save]) -> Save:
    """Return the latest save that has written this checkpoint."""
    return next(save for save in reversed(saves) if path in save.checkpoints)


def _has_counter_of(restart: Run, save: Save, uninterrupted: Run) -> bool:
    """Return whether a restart begins with the loop's counter as it was after this save."""
    feed = uninterrupted.first.feed_at(save.feeds)
    states = [None if feed is None else feed.state, restart.first.feeds[0].state]
    counters = [state.counter.value for state in states if state is not None and state.counter is not None]
    return len(counters) == 2 and counters[0] == counters[1]


def _has_any_of(restart: Run, save: Save, uninterrupted: Run) -> bool:
    """Return whether some weights are as they were saved, by a way of loading that was not seen."""
    seen = restart.first.feeds[0].state
    initial = uninterrupted.first.feeds[0].state
    if seen is None or initial is None:
        return False
    return any(
        value.is_used
        and seen.values.get(name, initial.values[name]).digest == value.digest != initial.values[name].digest
        for state in save.states.values()
        for name, value in state.values.items()
        if name in initial.values
    )


def judge_latest(restart: Run, source: Save, saves: list[Save], named: Collection[str]) -> Finding:
    """Judge whether a restart has passed over a later checkpoint. `named` has the paths in its arguments."""
    writers = {path: _writer_of(path, saves) for path in loaded_files(restart, saves)}
    is_outdated = all(save.feeds > source.feeds and not save.is_in_background for save in writers.values())
    for path, written in writers.items():
        if is_outdated:
            return Finding(catalogue.LATEST, f"{path} holds that state, but was written after {written.updates}.")
        if path not in source.checkpoints or any(_stands_for(name, path, saves) for name in named):
            continue
        for save in reversed([save for save in saves if save.feeds > source.feeds and not save.is_in_background]):
            later = [other for other in save.checkpoints if series_of(other) == series_of(path) or is_named_best(path)]
            if later and (save.has_optimizer or not source.has_optimizer):
                text = f"It loads {path}, and not {later[0]}, which was saved after {save.updates} updates."
                return Finding(catalogue.LATEST, text)
    return Finding(catalogue.LATEST)


def _stands_for(name: str, path: str, saves: list[Save]) -> bool:
    """Return whether a name stands for just this checkpoint, and not for the folder of all."""
    inside = {other for save in saves for other in save.checkpoints if other.startswith(name + os.sep)}
    return name == path or [other for other in inside if series_of(other) == series_of(path)] == [path]


def judge_last_file(run: Run, path: str) -> Iterator[Finding]:
    """Judge whether a checkpoint that is named as the last one is still written while the job goes on."""
    if not is_named_last(path):
        return
    series = series_of(path)
    writes = [save for save in run.saves if series in map(series_of, save.checkpoints)]
    if not writes or any(save.is_in_background for save in writes):
        return
    times = [save.updates for save in writes]
    stops = [due for due in run.saves_due if times[0] < due < run.updates and due not in times][:1]
    for count, (before, after) in enumerate(pairwise([*times, run.updates]), 1):
        gaps = {later - earlier for earlier, later in pairwise([0, *times[:count]])}
        if count > 1 and len(gaps) == 1 and after - before > 2 * (gap := gaps.pop()):
            stops.append(before + gap)
    companions = set(map(series_of, writes[0].checkpoints)) - {series}
    passed_over = [save.updates for save in run.saves if companions & set(map(series_of, save.checkpoints))]
    passed_over = [time for time in passed_over if time > times[0]]
    if len(writes) == 1 and len(passed_over) > 1 and run.updates > 2 * times[0]:
        stops.append(passed_over[0])
    if stops:
        held = max(time for time in times if time < min(stops))
        renewed = min((time for time in times if time > held), default=run.updates)
        text = f"{path} is not written when a save is due after {min(stops)} updates. It keeps the state after {held}"
        place = f"{writes[0].place}: " if writes[0].place else ""
        yield Finding(catalogue.LATEST, f"{place}{text} until update {renewed - 1}.", cause="not written")


def note_unsaved_end(run: Run) -> Iterator[Finding]:
    """Say so if a job that saves on its way ends without saving, and keeps no best model either."""
    saves = run.saves
    keeps_best = any(is_named_best(path) for save in saves for path in save.checkpoints)
    if run.has_finished and saves and saves[-1].updates < run.updates and not keeps_best:
        text = f"The job ends after {run.updates} updates, and last saves after {saves[-1].updates}."
        yield Finding(catalogue.LATEST, f"{text} No file has its final weights.", is_note=True)


def judge_best(trial: RestartTrial) -> Iterator[Finding]:
    """Judge whether a restart writes a best checkpoint where the uninterrupted run, with the same weights, does not."""
    earlier = {path for save in trial.uninterrupted.saves if save.feeds <= trial.start for path in save.checkpoints}
    best = {path for path in earlier if is_named_best(path)}
    run = trial.closest
    updates = run.traces[trial.rank].updates
    expected_updates = trial.reference.updates[trial.save.updates :]
    if not best or not trial.is_on_course:
        return
    for feeds, seen in run.writes.items():
        position = trial.start + feeds
        last = seen.updates - 1
        is_reached = position < trial.reference.fed or (
            position == trial.reference.fed and trial.uninterrupted.has_finished
        )
        if not (is_reached and 0 <= last < min(len(updates), len(expected_updates))):
            continue
        if not math.isclose(updates[last].weight_norm, expected_updates[last].weight_norm, rel_tol=1e-7):
            continue
        expected = trial.uninterrupted.writes.get(position, Save(0, 0))
        overwritten = sorted(best.intersection(seen.checkpoints).difference(expected.checkpoints))
        text = ""
        if overwritten:
            when = trial.save.updates + seen.updates
            text = f"It writes over {overwritten[0]} after {when} updates, where the uninterrupted run keeps that file."
        yield Finding(catalogue.BEST, text)
