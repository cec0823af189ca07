"""Watches one process, from the first patch to the record that it leaves."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from threading import Lock
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.spawn import ProcessContext

from conformance.watching.alarms import announce
from conformance.watching.companion import Companion
from conformance.watching.events import RunEnd
from conformance.watching.gauges.bundle import Gauges
from conformance.watching.integration import Integration
from conformance.watching.integrations import all_integrations
from conformance.watching.judgement import Judgement
from conformance.watching.records import ProcessRecord
from conformance.watching.runtime.brake import Brake
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Guard
from conformance.watching.runtime.patching import Patcher
from conformance.watching.runtime.position import Position
from conformance.watching.runtime.spans import Spans
from conformance.watching.runtime.torch_private import is_capturing
from conformance.watching.sampling import Sampling
from conformance.watching.sensors.bundle import Sensors
from conformance.watching.sensors.engines import Engine
from conformance.watching.settings import Settings
from spec.profiling.patches import looking_like
from spec.profiling.places import add_libraries
from spec.profiling.saved import as_json

_LONGEST_BETWEEN_SAVES = 30.0
_INTERRUPTED = "A signal handler raised an exception inside the watcher, so the rest of the run was not watched."
_watchers: list["Watcher"] = []


class _Inherited(NamedTuple):
    """What a forked process has from its parent."""

    training: int
    """Backward passes and updates."""
    world_size: int
    is_idle: bool
    """Whether the parent had nothing to report."""


class Watcher:
    """Saves its record in `folder` when it is closed. Outside a block it also does now and then, in case of a kill.

    Make it inside `startup.imports.OwnImports`, since it imports all that it will ever need.
    """

    def __init__(self, folder: str, settings: Settings, *, is_block: bool) -> None:
        self._folder = Path(folder)
        self._is_block = is_block
        self._settings = settings
        self._is_closing = False
        guard = Guard()
        position = Position()
        self._judgement = Judgement(position.now, guard.fault, self._alarm)
        sampling = Sampling(self._judgement.doubts, is_capturing)
        spans = Spans(settings.stall_seconds)
        brake = Brake(settings, position, self._folder, may_exit=not is_block)
        self._context = Context(guard, Patcher(guard), position, spans, sampling, brake, self._judgement.emit)
        self._engines: list[Engine] = []
        self._sensors = Sensors(self._context, self._engines)
        self._gauges = Gauges(self._context, self._sensors, self._judgement.review)
        self._integrations = [kind(self._context, self._sensors) for kind in all_integrations(guard.fault)]
        self._companions: list[Companion] = [
            resolve_name(name)(self._context, self._sensors, self._folder) for name in settings.companions
        ]
        self._attached: set[tuple[Integration, str]] = set()
        self._between_saves = 1.0
        self._next_save = 0.0
        self._saving = Lock()
        self._at_fork: _Inherited | None = None
        add_libraries(package for integration in self._integrations for package in integration.packages)

    @property
    def libraries(self) -> set[str]:
        """The modules that `attach` wants to be told of."""
        return {module for integration in self._integrations for module in integration.modules}

    def start(self) -> None:
        _watchers.append(self)
        try:
            self._sensors.attach()
            self._gauges.attach()
            if self._is_block:
                self._sensors.find_existing()
            for companion in self._companions:
                companion.attach()
            self._sensors.optimizers.after_next_update(self._save)
            self._wrap_exit()
            if self._context.brake.is_armed:
                self._context.patcher.wrap(ProcessContext, "join", lambda args, _: args, self._after_join)
            self._start_sampler()
        except Exception:
            self._context.guard.fault()

    def attach(self, library: str) -> None:
        """Bring in the integrations of a module that has been imported."""
        module = sys.modules.get(library)
        if module is None or self._context.guard.thread is None:
            return
        for integration in self._integrations:
            if library not in integration.modules or (integration, library) in self._attached:
                continue
            self._attached.add((integration, library))
            try:
                integration.attach(module)
            except Exception:
                self._context.guard.fault()
                continue
            attached = {integration, *self._engines}
            self._engines[:] = [known for known in self._integrations if known in attached]

    def _alarm(self, check_id: str, text: str) -> None:
        if self._is_closing or check_id in self._settings.excused:
            return  # At the end, the summary follows at once.
        if self._settings.announces:
            rank = self._context.position.rank
            announce(check_id, f"Rank {rank}: {text}" if rank else text, self._folder, is_block=self._is_block)
        self._context.brake.note_failure(check_id)

    def _after_join(self, _: object, have_all_ended: object, error: BaseException | None) -> None:
        if have_all_ended is True:
            self._context.brake.follow_children()

    def _start_sampler(self) -> None:
        self._context.spans.recorder.sampler.start(self._save_when_due)

    def _wrap_exit(self) -> None:
        """Save the record before `os._exit`, with which a forked rank ends."""
        leave = os._exit

        def exit_at_once(status: int) -> Any:
            try:
                self.close(succeeded=status == 0)
            finally:
                leave(status)

        looking_like(leave, exit_at_once)
        for module in (os, sys.modules[os.name]):  # A pickle finds it in the second.
            self._context.patcher.set(module, "_exit", exit_at_once)

    def close(self, *, succeeded: bool) -> None:
        context = self._context
        if self not in _watchers:
            return
        self._is_closing = True
        context.spans.recorder.sampler.stop()
        try:
            if self._has_news() and not context.guard.was_interrupted:
                self._sensors.finish()
                self._gauges.finish()
                context.emit(RunEnd(succeeded and not context.brake.reason, context.position.when()))
                for companion in self._companions:
                    companion.finish()
        except Exception:
            context.guard.fault()
        self._save(is_final=True)
        context.guard.end()
        context.patcher.undo()
        _watchers.remove(self)

    def after_fork(self) -> None:
        position = self._context.position
        is_idle = not self._has_news()
        self._at_fork = _Inherited(position.backward_passes + position.updates, position.world_size, is_idle)
        self._saving = Lock()
        self._gauges.after_fork()
        self._sensors.optimizers.after_next_update(self._start_sampler)

    def _work(self) -> int:
        position = self._context.position
        return position.batches + position.backward_passes + position.updates

    def _has_news(self) -> bool:
        context = self._context
        if self._at_fork is not None and self._is_stand_in():
            # Models may run only in forks, as under evolution strategies. One record is enough to show that.
            return self._at_fork.is_idle and self._sensors.modules.calls > 0 and not any(self._folder.glob("*.json"))
        has_optimizer = self._sensors.optimizers.first_made is not None
        return bool(self._work() or has_optimizer or context.guard.faults or context.spans.recorder.tree.root.children)

    def _is_stand_in(self) -> bool:
        """Return whether this is a fork that has not gone on to train, as a rank does."""
        position = self._context.position
        inherited = self._at_fork
        if inherited is None or position.world_size > inherited.world_size:
            return False
        return position.backward_passes + position.updates <= inherited.training

    def _save_when_due(self) -> None:
        now = monotonic()
        if now >= self._next_save and not self._is_block and self._has_news():
            self._save()
            self._next_save = now + self._between_saves
            self._between_saves = min(_LONGEST_BETWEEN_SAVES, 2 * self._between_saves)

    def _save(self, *, is_final: bool = False) -> None:
        if not self._has_news() or torch.utils.data.get_worker_info() is not None or (self._is_block and not is_final):
            return
        context = self._context
        position = context.position
        record = ProcessRecord(
            rank=position.rank,
            world_size=position.world_size,
            ranks_on_machine=_ranks_on_machine(),
            trainer=position.trainer,
            work=self._work(),
            is_final=is_final,
            is_stand_in=self._is_stand_in(),
            stopped=context.brake.reason,
        )
        try:
            record.profile = as_json(context.spans.profile(is_over=is_final))
            record.story = self._gauges.story()
            record.verdicts = self._judgement.verdicts(_INTERRUPTED if context.guard.was_interrupted else "")
            if is_final and position.world_size > 1:
                record.shares = self._judgement.shares()
        except Exception:
            if not is_final:
                return  # The run has moved on meanwhile. The next try will do.
            context.guard.fault()
        record.faults = context.guard.faults
        with self._saving, suppress(OSError):  # The folder goes when the command ends, and a daemon may outlive that.
            partial = self._folder / f"{os.getpid()}.partial"
            partial.write_text(record.as_json(), encoding="utf-8")
            partial.replace(partial.with_suffix(".json"))


def watch_until_exit(folder: str, settings: str) -> Watcher:
    watcher = Watcher(folder, Settings.from_json(settings), is_block=False)
    watcher.start()
    atexit.register(lambda: watcher.close(succeeded=not hasattr(sys, "last_value")))
    return watcher


def _ranks_on_machine() -> int:
    """Return how many ranks `torchrun` has started here, or 0. Under `srun`, programs set the same variable."""
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(stated) if stated.isdecimal() and "TORCHELASTIC_RUN_ID" in os.environ else 0


def _after_fork() -> None:
    for watcher in _watchers:
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
