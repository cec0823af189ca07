"""Watches one process, from the first patch to the record that it leaves."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import Any

import torch

from conformance.rules.samples import SamplesOnce
from conformance.trace import Kind
from conformance.watching.loaders import Loaders
from conformance.watching.modules import Modules
from conformance.watching.optimizers import Optimizers
from conformance.watching.records import Record
from conformance.watching.session import Session
from conformance.watching.trainers import ignite, lightning, torchtnt, transformers
from conformance.watching.trainers.hooks import Parts
from spec.profiling.metrics import time_metrics
from spec.profiling.saved import as_json

_TRAINERS = {
    "pytorch_lightning": lightning.attach,
    "lightning.pytorch": lightning.attach,
    "reference_trainer": lightning.attach,
    "transformers.trainer": transformers.attach,
    "ignite.engine.engine": ignite.attach,
    "torchtnt.framework": torchtnt.attach,
}
_PHASES = {"forward": "forward", "clip_grad_norm_": "optimizer", "clip_grad_value_": "optimizer", "save": "checkpoints"}
_watchers: list["Watcher"] = []


class Watcher:
    """Saves its record in `folder` when it is closed, and now and then before, in case the process is killed."""

    def __init__(self, folder: str, stall_seconds: float, *, is_late: bool) -> None:
        self._folder, self._is_late = Path(folder), is_late
        self._session = session = Session(stall_seconds)
        self._loaders = Loaders(session)
        self._optimizers = Optimizers(session, self._loaders)
        self._parts = Parts(session, self._loaders, self._optimizers)
        self._attached: set[int] = set()
        self._started, self._save_at = monotonic(), 0.0
        self._inherited, self._ranks_at_fork = 0, 1
        self._saving = Lock()
        _watchers.append(self)

    def attach(self, library: str) -> None:
        session, module = self._session, sys.modules.get(library)
        identity = id(getattr(module, "Trainer", module))  # One trainer may go by several names.
        if module is None or identity in self._attached or session.thread is None:
            return
        self._attached.add(identity)
        try:
            if library == "torch":
                self._attach_to_torch()
            elif library == "torchmetrics":
                time_metrics(session.patches, session.span)
            else:
                _TRAINERS[library](self._parts, module)
        except Exception:
            session.fault()

    def _attach_to_torch(self) -> None:
        session = self._session
        session.recorder.phases |= _PHASES
        session.recorder.sampler.start(self._save_when_due)
        session.on_first_steps = self._save
        self._loaders.attach()
        self._optimizers.attach(is_late=self._is_late)
        Modules(session, self._loaders, self._optimizers).attach()
        for owner, name in ((torch.nn.utils, "clip_grad_norm_"), (torch.nn.utils, "clip_grad_value_"), (torch, "save")):
            session.patches.set(owner, name, session.timed(getattr(owner, name), f"[Torch].{name}"))
        leave = os._exit

        def exit_at_once(status: int) -> Any:  # As a forked rank does.
            try:
                self.close(finished=not status)
            finally:
                leave(status)

        session.patches.set(os, "_exit", exit_at_once)

    def close(self, *, finished: bool) -> None:
        session = self._session
        if session.thread is None:
            return
        session.recorder.sampler.stop()
        try:
            if self._has_news():
                self._optimizers.finish()
                self._loaders.end_all()
                session.emit(Kind.END, finished=finished, when=session.when())
        except Exception:
            session.fault()
        self._save(is_final=True)
        session.thread = None
        session.patches.undo()
        self._optimizers.detach()
        self._loaders.detach()
        _watchers.remove(self)

    def _work(self) -> int:
        return self._session.batches + self._session.backward_passes + self._session.updates

    def _has_news(self) -> bool:
        session = self._session
        if self._inherited:  # A fork counts only if it goes on to train, as a rank does.
            return (
                session.backward_passes + session.updates >= self._inherited or session.world_size > self._ranks_at_fork
            )
        return bool(self._work() or session.faults or session.recorder.tree.root.children)

    def after_fork(self) -> None:
        session = self._session
        self._inherited, self._ranks_at_fork = session.backward_passes + session.updates + 1, session.world_size
        self._saving = Lock()
        session.on_first_steps = lambda: session.recorder.sampler.start(self._save_when_due)

    def _save_when_due(self) -> None:
        if (now := monotonic()) >= self._save_at and not self._is_late and self._has_news():
            self._save()
            self._save_at = now + min(30, max(0.5, (now - self._started) / 3, 200 * (monotonic() - now)))

    def _save(self, *, is_final: bool = False) -> None:
        if not self._has_news() or torch.utils.data.get_worker_info() is not None or (self._is_late and not is_final):
            return
        session = self._session
        record = Record(rank=session.rank, world_size=session.world_size, trainer=session.trainer, is_final=is_final)
        record.work = self._work()
        try:
            record.profile = as_json(session.profile(is_over=is_final))
            record.findings = session.judgement.findings()
            if is_final and session.world_size > 1:
                samples = session.judgement.rules["fetch/samples_once"]
                assert isinstance(samples, SamplesOnce)
                record.shares, record.replicas = list(samples.shares.values()), self._optimizers.replicas.read()
        except Exception:
            if not is_final:
                return  # The run has moved on meanwhile. The next try will do.
            session.fault()
        record.faults = session.faults
        with self._saving, suppress(OSError):  # The folder goes when the command ends, and a daemon may outlive that.
            partial = self._folder / f"{os.getpid()}.partial"
            partial.write_text(record.as_json(), encoding="utf-8")
            partial.replace(partial.with_suffix(".json"))


def watch_until_exit(folder: str, stall_seconds: float) -> Watcher:
    watcher = Watcher(folder, stall_seconds, is_late=False)
    atexit.register(lambda: watcher.close(finished=not hasattr(sys, "last_value")))
    return watcher


def _after_fork() -> None:
    for watcher in _watchers:
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
