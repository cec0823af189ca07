"""Runs all the experiments on one job, in order, and collects what they find."""

from dataclasses import dataclass, field
from pathlib import Path

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import CHECKS, Finding
from conformance.rehearsing.directors import Keepsakes, Repetition
from conformance.rehearsing.endings import how_it_ended
from conformance.rehearsing.first_run import FIRST_SEEDS, FirstRun
from conformance.rehearsing.history import Kill, Run
from conformance.rehearsing.isolation.disk import Protection
from conformance.rehearsing.judging.epochs import Epochs
from conformance.rehearsing.judging.logs import find_habits
from conformance.rehearsing.judging.repeating import find_parting, have_same_batches, judge_labels, judge_repetition
from conformance.rehearsing.resuming import Resuming, Setting
from conformance.rehearsing.stage import RunStarter, Seeds

_LEAST_REPEATED = 12
_MOST_REPEATED = 60
_LEAST_PATIENCE = 60.0


@dataclass
class RehearsalResult:
    """All that a rehearsal has found so far."""

    trainer: tuple[str, str] = ("no training seen", "")
    findings: list[Finding] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)
    """By a family of ids, why its experiments could not be made."""
    remarks: list[str] = field(default_factory=list)
    stopped: str | None = None
    unfinished: str | None = None
    output: str = ""
    """The end of what the job has printed, if it failed."""
    faults: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Terminated:
    """A run that was sent SIGTERM."""

    run: Run
    at: int
    kill: Kill


class Rehearsal:
    """Runs a job without interruption, repeats it, and then kills and restarts it."""

    def __init__(self, stage: RunStarter, shared: Path, limit: int, patience: float) -> None:
        self.outcome = RehearsalResult()
        """It grows with each experiment, so that an interrupted rehearsal has a report too."""
        self._stage = stage
        self._keepsakes = Keepsakes(shared / "kept")
        self._limit = limit
        self._patience = patience
        self._terminated: _Terminated | None = None

    def run(self) -> None:
        outcome = self.outcome
        first = FirstRun(self._stage, self._keepsakes, self._limit, self._patience).get()
        self._note_first(first)
        if not first.updates:
            return
        self._patience = min(self._patience, max(_LEAST_PATIENCE, 10 * first.longest_silence, first.seconds))
        end = None
        if first.has_finished and first.full_saves and first.full_saves[-1].updates == first.updates:
            end = Kill(self._stage.disk.snapshot(), first.updates, first.full_saves)

        plain = self._repeat("again", first, self._stage.new_seeds())
        seeds = Seeds(FIRST_SEEDS.generators, self._stage.new_seeds().hashing)
        seeded = self._repeat("again, for the model's experiments", first, seeds, probes=True)
        outcome.findings += [Finding(CHECKS[probe.check], probe.text, probe.is_note) for probe in seeded.probes]
        twin = None
        still_needs_signal = self._terminated is None and first.first.feeds[-1].opening.handles_sigterm
        if find_parting(first, seeded) or (find_parting(first, plain) and still_needs_signal):
            twin = self._repeat("again, with the first run's seeds", first, FIRST_SEEDS, is_last=True)
        repeats = [run for run in (plain, seeded, twin) if run is not None and run.updates]
        if plain.updates and seeded.updates:
            outcome.findings += judge_repetition(first, plain, seeded, twin)
        else:
            outcome.obstacles["repeat"] = f"A second run {how_it_ended(seeded if plain.updates else plain)}"

        by_hashing = twin is not None and have_same_batches(first, twin) and not have_same_batches(first, seeded)
        setting = Setting(
            uninterrupted=first,
            is_repeatable=any(find_parting(first, run) is None for run in repeats),
            has_repeatable_data=not by_hashing and any(have_same_batches(first, run) for run in repeats),
            logs=find_habits(first, repeats),
            patience=self._patience,
        )
        resuming = Resuming(self._stage, self._keepsakes, setting)
        try:
            self._resume(first, resuming, end)
        finally:
            outcome.findings += resuming.findings()
        outcome.findings += judge_labels(first, seeded, [plain, *resuming.restarts], depends_on_hashing=by_hashing)
        outcome.faults = [fault for run in self._stage.runs if run is not seeded for fault in run.faults]

    def _note_first(self, first: Run) -> None:
        """Note what the uninterrupted run shows by itself: its trainer, and why it ended if that was not in order."""
        outcome = self.outcome
        outcome.faults = first.faults
        if first.first.feeds:
            outcome.trainer = first.first.feeds[-1].opening.trainer
        if hidden := list(self._stage.disk.hidden):
            more = f" and {len(hidden) - 1} more" if hidden[1:] else ""
            outcome.remarks.append(f"Hidden from the job, so that it starts afresh, and unchanged: {hidden[0]}{more}.")
        if first.status or first.has_stalled:
            outcome.unfinished = f"After {first.updates} updates, the job {how_it_ended(first)}{self._advice(first)}"
            outcome.output = first.output
        elif not first.updates:
            outcome.unfinished = (
                "The job made no update that could be seen, so there was nothing to rehearse. If it has taken an "
                "earlier run's output for its own, pass `{dir}` as its output folder."
            )
            outcome.output = first.output
        elif first.status is None:
            outcome.stopped = f"The job was cut short after {first.updates} updates."

    def _advice(self, run: Run) -> str:
        """Return a sentence on an option that may help, if the rehearsal's own limits may have made the job fail."""
        disk = self._stage.disk
        if run.has_stalled:
            return " If it may be silent for longer, raise `--timeout`."
        words = run.output.lower()
        if disk.protection is Protection.FENCE and ("permission denied" in words or "cannot be opened" in words):
            return (
                " On this machine it may write only under `{dir}`. Pass `{dir}` as its output folder, or pass "
                "`--unprotected` to let it change your files."
            )
        if "read-only file system" in words:
            return " That file system cannot be shadowed. Pass `{dir}` as the job's output folder."
        signs = ("connection", "network", "name resolution", "offline", "urlopen", "name or service")
        if not disk.has_network and any(sign in words for sign in signs):
            return " It has no network here. If it needs one for its data or its model, pass `--network`."
        return ""

    def _repeat(self, title: str, first: Run, seeds: Seeds, *, probes: bool = False, is_last: bool = False) -> Run:
        """Run the job from the start again. If it handles SIGTERM, one such run is ended with that."""

        def may_terminate(run: Run) -> bool:
            is_handled = run.first.feeds[-1].opening.handles_sigterm
            return is_handled and self._terminated is None and (is_last or find_parting(first, run) is None)

        director = Repetition(_updates_to_repeat(first), probes=probes, may_terminate=may_terminate)
        director.patience = self._patience
        run = self._stage.run(title, director, seeds)
        if director.terminated_at is not None:
            kill = Kill(self._stage.disk.snapshot(), run.updates, run.full_saves)
            self._terminated = _Terminated(run, director.terminated_at, kill)
        return run

    def _resume(self, first: Run, resuming: Resuming, end: Kill | None) -> None:
        """Restart the job after kills, after SIGTERM and after its end, as far as its saves allow each."""
        terminated = self._terminated
        has_saved_on_signal = terminated is not None and any(
            save.updates >= terminated.at and save.feeds < first.first.fed for save in terminated.kill.saves[-1:]
        )
        obstacle = self._obstacle(first, [kill for kill in first.kills if resuming.usable(kill)])
        if not obstacle:
            resuming.after_kills()
        if terminated is not None:
            self.outcome.findings.append(_judge_sigterm(terminated, first))
        if terminated is not None and has_saved_on_signal and resuming.usable(terminated.kill):
            is_on_course = have_same_batches(first, terminated.run)
            resuming.restart(f"Sent SIGTERM at update {terminated.at}", terminated.kill, is_on_course=is_on_course)
        elif obstacle:
            self.outcome.obstacles["resume"] = obstacle
        if end is not None and resuming.has_resumed and resuming.usable(end):
            resuming.after_the_end(end)

    def _obstacle(self, first: Run, kills: list[Kill]) -> str:
        """Return why the job cannot be killed after a save and restarted."""
        saves = first.full_saves
        elsewhere = [path for save in saves for path in save.checkpoints if not self._stage.disk.holds(path)]
        if elsewhere:
            return (
                f"The job saves {elsewhere[0]}, which cannot be put back for a restart. Have it save under `{{dir}}`."
            )
        if any(kill.saves[-1].feeds < first.first.fed for kill in kills):
            return ""
        if first.status is None:
            what = "a checkpoint that `--resume` names" if first.kills else "a checkpoint"
            return (
                f"The job has not saved {what} in {first.updates} updates. Its saves are too far apart for "
                "`--updates`, or it makes none. Raise `--updates`, or have it save more often."
            )
        if first.status:
            return "The job has failed before it had saved and gone on."
        if first.kills:
            return "What `--resume` names is written only when training ends."
        if saves:
            return "The job saves only when training ends, so a pre-emption loses all of its work."
        return "The job never saves its weights to a file, so a pre-emption loses all of its work."


def _updates_to_repeat(first: Run) -> int:
    """Return a number of updates that reaches into the second epoch, is past a save, and is not that of one."""
    trace = first.first
    epochs = Epochs(trace).epochs
    wanted = [_LEAST_REPEATED, *(save.updates + 2 for save in first.full_saves[:1])]
    wanted += [trace.feeds[epoch[0]].updates + 2 for epoch in epochs[1:2]]
    updates = min(max(number for number in wanted if number <= _MOST_REPEATED), first.updates - 3)
    saved_at = {save.updates for save in first.saves}
    fitting = (
        number for number in (updates, updates + 1, updates - 1, updates - 2) if not {number, number + 1} & saved_at
    )
    return max(0 if first.updates == 1 else 1, next(fitting, updates))


def _judge_sigterm(terminated: _Terminated, first: Run) -> Finding:
    """Judge whether a job that handles SIGTERM has stopped, and has not reported success with its work unsaved."""
    run = terminated.run
    opening = f"Sent SIGTERM at update {terminated.at}, the job"
    if run.has_stalled:
        return Finding(catalogue.SIGTERM, f"{opening} {how_it_ended(run)}")
    has_run_through = first.has_finished and run.updates >= first.updates > terminated.at + 3
    if run.status is None or has_run_through:
        return Finding(catalogue.SIGTERM, f"{opening} trains on for {run.updates - terminated.at} updates.")
    saved = max((save.updates for save in terminated.kill.saves), default=0)
    if run.has_finished and saved < min(run.updates, terminated.at):
        return Finding(catalogue.SIGTERM, f"{opening} exits with status 0, and has not saved.")
    return Finding(catalogue.SIGTERM)
