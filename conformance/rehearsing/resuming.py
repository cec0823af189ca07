"""The experiments in resuming: restarts after a kill, after SIGTERM, after a restart, and after the job's end."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import Finding
from conformance.rehearsing.directors import Keepsakes, MendedRestart, Restart
from conformance.rehearsing.endings import how_it_ended
from conformance.rehearsing.files import series_of
from conformance.rehearsing.first_run import FIRST_SEEDS, paths_in
from conformance.rehearsing.history import Kill, Run, Save
from conformance.rehearsing.judging import checkpoints
from conformance.rehearsing.judging.data import judge_data, judge_random_state, judge_rest_of_epoch
from conformance.rehearsing.judging.epochs import Epochs
from conformance.rehearsing.judging.hidden import judge_hidden_state
from conformance.rehearsing.judging.logs import Habits, judge_evaluation, judge_logs
from conformance.rehearsing.judging.repeating import have_same_batches
from conformance.rehearsing.judging.schedule import has_counter_of_the_start, judge_progress, judge_schedule
from conformance.rehearsing.judging.state import judge_state
from conformance.rehearsing.judging.trial import RestartTrial
from conformance.rehearsing.kills import Killer, choose
from conformance.rehearsing.session import Director
from conformance.rehearsing.stage import RunStarter, Seeds
from spec import Level

_FOLLOWED_TO_THE_END = 200
_LEAST_FEEDS = 40
_MOST_IN_VAIN = 2
_LENGTH = re.compile(r"(epoch|step|iter|update)[\w.-]*[= ]\d+( |$)")
"""An argument that sets how long a job trains."""


@dataclass(frozen=True)
class Setting:
    """What is known of the job before any restart."""

    uninterrupted: Run
    is_repeatable: bool
    has_repeatable_data: bool
    logs: Habits
    patience: float


@dataclass(frozen=True)
class _Unresumed:
    """A restart that has failed, or has started afresh."""

    kill: Kill
    finding: Finding


class Resuming:
    """Restarts the job on the files of its kills, and collects what the restarts show."""

    def __init__(self, stage: RunStarter, keepsakes: Keepsakes, setting: Setting) -> None:
        self.restarts: list[Run] = []
        """Those that were left to themselves."""
        self._stage = stage
        self._keepsakes = keepsakes
        self._setting = setting
        self._reference = setting.uninterrupted
        self._findings: list[Finding] = []
        self._unresumed: list[_Unresumed] = []
        self._loaded: set[str] = set()
        self._second_kills: dict[bool, Kill] = {}
        """By whether the first kill came at an epoch's end."""
        self._has_mended = False
        writes = self._reference.writes.values()
        self._named = [name for name in paths_in(stage.resume) if any(save.touches(name) for save in writes)]
        """What the restart's arguments name of the job's own files."""

    @property
    def has_resumed(self) -> bool:
        return any(finding.check is catalogue.RESTART and not finding.text for finding in self._findings)

    def findings(self) -> list[Finding]:
        """Return what the restarts have shown, with what can be judged only once all of them are known."""
        findings = list(self._findings)
        series = set(map(series_of, self._loaded))
        for unresumed in self._unresumed:
            # A kill before the first file of the kind that restarts load leaves nothing to go on from.
            written = {series_of(path) for save in unresumed.kill.saves for path in save.checkpoints}
            if not series or series & written:
                findings.append(unresumed.finding)
        for path in sorted(self._loaded):
            findings += checkpoints.judge_last_file(self._reference, path)
        if self.has_resumed:
            findings += checkpoints.note_unsaved_end(self._reference)
        return findings

    def usable(self, kill: Kill) -> bool:
        """Return whether the files that the restart's arguments name had been written by the time of a kill."""
        return all(self._stage.disk.has(kill.snapshot, name) for name in self._named)

    def after_kills(self) -> None:
        """Restart the job after a few of its kills, and then after the kills of those restarts."""
        kills = [kill for kill in self._reference.kills if self.usable(kill)]
        for kill in choose(self._reference, self._with_distinct_sources(kills))[::-1]:
            self.restart(f"Killed at update {kill.updates}", kill)
            if len(self._unresumed) >= _MOST_IN_VAIN and not self.has_resumed:
                return
        for kill in self._second_kills.values():
            self.restart(f"Killed a second time, at update {kill.updates}", kill)

    def _with_distinct_sources(self, kills: list[Kill]) -> list[Kill]:
        """Leave out the kills after which the arguments would name the same old checkpoint as after an earlier one."""

        def source(kill: Kill) -> int:
            return self._expected_source(kill).feeds

        return kills[:1] + [later for earlier, later in pairwise(kills) if source(later) != source(earlier)]

    def _expected_source(self, kill: Kill) -> Save:
        """Return the save that a restart should go on from: the latest that its arguments name, or else the latest."""
        for save in reversed(kill.saves):
            if any(map(save.touches, self._named)):
                return save
        return kill.saves[-1]

    def after_the_end(self, kill: Kill) -> None:
        """Start a job again that has finished, and has saved its last update."""
        feeds = _LEAST_FEEDS if self._is_extended else 1
        run = self._run("restarted after its end", Restart(self._reference, kill.saves[-1], feeds), kill)
        if not run.first.fed:
            self._findings.append(Finding(catalogue.FINISHED))
            return
        source = checkpoints.locate(run, kill.saves, self._reference)
        if source is None or source.updates < kill.updates:
            return  # It has cleared its checkpoints away, or does the work since an earlier one again.
        if self._is_extended:
            opening = f"{source.place}: Given more to do after its last update, {kill.updates - 1}.".removeprefix(": ")
            found = judge_rest_of_epoch(self._reference.first, run.first)
            self._findings += [finding.opened_with(opening) for finding in found]
            return
        text = "it trains on"
        if has_counter_of_the_start(self._reference.first.feeds[0].state, run.first.feeds[0].state):
            text = "it begins its loop anew, with the final weights"
        place = run.first.feeds[0].fed.place if run.first.feeds[0].fed else ""
        text = f"{place}: Started again after its last update, {kill.updates - 1}, {text}.".removeprefix(": ")
        self._findings.append(Finding(catalogue.FINISHED, text))

    def restart(self, title: str, kill: Kill, *, is_on_course: bool = True) -> None:
        """Restart the job on the files of a kill, and judge that."""
        expected = self._expected_source(kill)
        is_first_kill = kill in self._reference.kills
        killer = None
        if is_first_kill and self._is_at_epoch_end(kill) not in self._second_kills:
            killer = Killer(self._stage.disk, most=1)
        director = Restart(self._reference, expected, self._horizon(expected), killer)
        run = self._run(f"{title[0].lower()}{title[1:]} and restarted", director, kill)
        self.restarts.append(run)
        source = checkpoints.locate(run, kill.saves, self._reference) if run.first.feeds else None
        if source is None or run.has_stalled or (run.status and not run.updates):
            self._unresumed.append(_Unresumed(kill, self._not_resumed(title, kill, run)))
            return
        self._loaded.update(checkpoints.loaded_files(run, kill.saves))
        trial = RestartTrial(
            rank=0,
            save=source,
            uninterrupted=self._reference,
            restart=run,
            is_on_course=is_on_course,
            is_repeatable=self._setting.is_repeatable,
            has_repeatable_data=self._setting.has_repeatable_data,
            is_extended=self._is_extended,
        )
        trial = self._mended(trial, kill, keeps_kill=killer is not None)
        findings = [self._ending(run, source), checkpoints.judge_latest(run, source, kill.saves, self._named)]
        findings += self._confirmed(trial, kill, _judge(trial, self._setting.logs))
        place = f"{source.place}: " if source.place else ""
        opening = f"{place}{title}, and restarted from the save after {source.updates} updates."
        self._findings += [finding.opened_with(opening) for finding in findings]
        is_sound = not any(found.text and found.check.level is Level.MUST for found in findings)
        if killer is not None and is_sound:
            self._keep_second_kill(trial, kill)

    def _is_at_epoch_end(self, kill: Kill) -> bool:
        return Epochs(self._reference.first).is_boundary(self._expected_source(kill).feeds)

    @property
    def _is_extended(self) -> bool:
        """Whether the restart's arguments set how long the job trains."""
        return _LENGTH.search(" ".join(word for word in self._stage.resume if "/" not in word)) is not None

    def _run(self, title: str, director: Director, kill: Kill, seeds: Seeds | None = None) -> Run:
        director.patience = self._setting.patience
        return self._stage.run(title, director, seeds or self._stage.new_seeds(), kill.snapshot)

    def _horizon(self, save: Save) -> int:
        """Return for how many feeds a restart is followed."""
        trace = self._reference.first
        remaining = trace.fed - save.feeds
        epoch = Epochs(trace).epoch_at(save.feeds)
        if self._reference.has_finished and remaining <= _FOLLOWED_TO_THE_END:
            return remaining + max(len(epoch), save.feeds) + 1
        rest_of_epoch = sum(position >= save.feeds for position in epoch)
        return max(1, min(remaining, max(_LEAST_FEEDS, rest_of_epoch + 5)))

    def _mended(self, trial: RestartTrial, kill: Kill, *, keeps_kill: bool) -> RestartTrial:
        """Return the trial with a second restart that is put right, if the first has left the course."""
        trials = _of_each_rank(trial)
        has_lost_state = any(finding.text for of_rank in trials for finding in judge_state(of_rank))
        if not trial.is_on_course or (all(of_rank.has_same_losses for of_rank in trials) and not has_lost_state):
            return trial
        has_lost_data = any(finding.text for of_rank in trials for finding in judge_data(of_rank))
        is_inside_epoch = not Epochs(self._reference.first).is_boundary(trial.start)
        if has_lost_data and is_inside_epoch and self._has_mended and self._has_failed(catalogue.DATA):
            return trial
        self._has_mended = True
        mended = self._run_mended(trial, kill, Killer(self._stage.disk, most=1) if keeps_kill else None)
        return replace(trial, mended=mended if mended.first.fed else None)

    def _has_failed(self, check: catalogue.Check) -> bool:
        return any(finding.check is check and finding.text for finding in self._findings)

    def _run_mended(self, trial: RestartTrial, kill: Kill, killer: Killer | None) -> Run:
        first = _of_each_rank(trial)[0]
        sets_rates = any(finding.text for finding in judge_schedule(replace(first, mended=None)))
        source = replace(trial.save, feeds=first.start)
        horizon = self._horizon(source)
        director = MendedRestart(
            self._reference, source, horizon, killer, self._keepsakes, trial.restart, sets_rates=sets_rates
        )
        return self._run("restarted again, with what was lost put back", director, kill, FIRST_SEEDS)

    def _confirmed(self, trial: RestartTrial, kill: Kill, findings: list[Finding]) -> list[Finding]:
        """Leave out hidden state in a job that does not repeat, unless a further restart has just the same losses."""
        hidden = [finding for finding in findings if finding.check is catalogue.HIDDEN_STATE]
        if self._setting.is_repeatable or trial.mended is None or not any(finding.text for finding in hidden):
            return findings
        control = self._run_mended(trial, kill, None)
        losses = [[feed.fed.loss for feed in run.first.feeds if feed.fed][:3] for run in (trial.mended, control)]
        if all(abs(ours - theirs) <= 1e-4 * abs(ours) for ours, theirs in zip(*losses, strict=False)):
            return findings
        return [finding for finding in findings if finding.check is not catalogue.HIDDEN_STATE]

    def _keep_second_kill(self, trial: RestartTrial, kill: Kill) -> None:
        """Keep the kill of a sound restart for another restart, with its saves counted from the job's start."""
        run = trial.closest
        start = _of_each_rank(trial)[0].start
        if not run.kills or not have_same_batches(self._reference, run, start):
            return
        later = [
            replace(save, feeds=start + save.feeds, updates=trial.save.updates + save.updates)
            for save in run.kills[0].saves
        ]
        if later[-1].feeds < self._reference.first.fed and all(map(later[-1].touches, self._named)):
            updates = trial.save.updates + run.kills[0].updates
            second = Kill(run.kills[0].snapshot, updates, [*kill.saves, *later])
            self._second_kills[self._is_at_epoch_end(kill)] = second

    def _ending(self, run: Run, source: Save) -> Finding:
        """Judge how a restart has ended that did go on from its checkpoint."""
        has_more_to_do = source.updates + run.updates < self._reference.updates
        if run.status and (has_more_to_do or self._reference.has_finished):
            return Finding(catalogue.RESTART, f"After {run.updates} more updates, it {how_it_ended(run)}")
        return Finding(catalogue.RESTART)

    def _not_resumed(self, title: str, kill: Kill, run: Run) -> Finding:
        """Return the finding for a restart that has failed, ended at once, or started afresh."""
        save = kill.saves[-1]
        file = max(save.checkpoints, key=len, default="a checkpoint")
        opening = f"{save.place}: {title}, with {file} saved after {save.updates} updates.".removeprefix(": ")
        if run.status or run.has_stalled:
            return Finding(catalogue.RESTART, f"{opening} The restart {how_it_ended(run)}")
        if not run.first.feeds:
            left = self._reference.updates - save.updates
            text = f"{opening} The restart ends at once, with {left} or more updates to go."
            return Finding(catalogue.PROGRESS, text)
        return Finding(catalogue.RESTART, f"{opening} The restart loads none of it, and starts from step 0.")


def _of_each_rank(trial: RestartTrial) -> list[RestartTrial]:
    return [replace(trial, rank=rank) for rank, trace in sorted(trial.uninterrupted.traces.items()) if trace.feeds]


def _judge(trial: RestartTrial, logs: Habits) -> list[Finding]:
    """Return all that a restart shows, rank by rank."""
    findings = []
    for of_rank in _of_each_rank(trial):
        of_data = list(judge_data(of_rank))
        has_lost_data = any(finding.text for finding in of_data)
        found = [
            *judge_state(of_rank),
            *of_data,
            *judge_random_state(of_rank, has_lost_data=has_lost_data),
            *judge_schedule(of_rank, has_lost_data=has_lost_data),
            *judge_progress(of_rank),
            *judge_hidden_state(of_rank),
            *checkpoints.judge_best(of_rank),
        ]
        if not of_rank.rank:
            found += _judge_side_work(of_rank, logs, failed={finding.check for finding in found if finding.text})
        else:
            found = [finding.opened_with(f"On rank {of_rank.rank}:") for finding in found]
        findings += found
    return findings


def _judge_side_work(trial: RestartTrial, logs: Habits, failed: set[catalogue.Check]) -> list[Finding]:
    """Judge evaluations and logs, but not for what follows from the checks that have `failed` already."""
    keeps_count = catalogue.PROGRESS not in failed
    findings = list(judge_evaluation(trial, keeps_count=keeps_count))
    if keeps_count:
        findings += judge_logs(
            trial, logs, trains_alike=failed.isdisjoint({catalogue.SCHEDULE, catalogue.HIDDEN_STATE})
        )
    return findings
