"""Runs scenarios in a child process, so that a trainer that hangs or dies takes only its scenario with it."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from operator import methodcaller
from pathlib import Path
from typing import Any

import psutil

from conformance.contract import AdapterError, Capabilities, TrainerDied, Unsupported
from conformance.execution.ranks import forks_can_train
from conformance.execution.reach import Measurement
from conformance.ledger import Ledger
from conformance.scenario import Scenario
from spec import REGISTRY, Registry

_IMPORT_TIMEOUT = 300.0


class Sandbox:
    """Runs scenarios in child processes.

    One child runs scenario after scenario. The other never trains: ranks and fresh processes are its forks, which
    start fast, and without what earlier scenarios have left.
    """

    def __init__(
        self, target: str, timeout: float, registry: Registry = REGISTRY, measurement: Measurement | None = None
    ) -> None:
        self._children = [_Child(target, timeout, registry, measurement) for _ in range(2)]
        self._serving: dict[bool, _Child] = {}
        self._forks_are_sound: bool | None = None
        self.capabilities = self._children[0].start()

    def run(self, scenario: Scenario) -> Ledger:
        return self._child(trains=scenario.ranks == 1).run(scenario)

    def run_fresh(self, scenario: Scenario) -> Ledger:
        """Run the scenario in a process that has run no other."""
        child = self._child(trains=False)
        if scenario.ranks > 1:
            return child.run(scenario)
        if self._forks_are_sound is None:
            self._forks_are_sound = child.ask(_forks_are_sound)
        if not self._forks_are_sound:
            with closing(child):
                return child.run(scenario)
        ledger: Ledger = child.ask(partial(_run_in_fork, scenario))
        return ledger

    def restart(self) -> None:
        """Give the coming scenarios a new process."""
        self._child(trains=True).close()

    def _child(self, *, trains: bool) -> "_Child":
        """Return the child that trains in its own process, or the one that only forks."""
        if trains not in self._serving:  # The first kind to come gets the child that is up already.
            self._serving[trains] = self._children[len(self._serving)]
        return self._serving[trains]

    def find_source(self, name: str) -> Path:
        """As `Runner.find_source`."""
        try:
            source: Path = self._children[0].ask(methodcaller("find_source", name))
        except TrainerDied as death:
            raise AdapterError(f"In a plain fit, {death}. Name the trainer's package: --coverage PACKAGE.") from None
        return source

    def close(self) -> None:
        for child in self._children:
            child.close()


class _Child:
    """A process that serves scenario after scenario, and is replaced when it is lost."""

    def __init__(self, target: str, timeout: float, registry: Registry, measurement: Measurement | None) -> None:
        self._target = target
        self._measurement = measurement
        self._registry = registry
        self._timeout = timeout
        self._process: Any = None
        self._load_time = 0.0

    def run(self, scenario: Scenario) -> Ledger:
        # Ranks that cannot be forks load the adapter again, which is not the trainer's time.
        ledger: Ledger = self.ask(methodcaller("run", scenario), loads=scenario.ranks * (scenario.ranks > 1))
        return ledger

    def ask(self, request: Callable[[Any], object], loads: int = 0) -> Any:
        """Return what `request` makes of the child's `Runner`, which gets time to load the adapter so many times."""
        if self._process is None:
            self.start()
        self._connection.send(request)
        return self._receive(self._timeout, grace=self._load_time * loads)

    def close(self) -> None:
        if self._process is None:
            return
        _end(self._process)
        self._connection.close()
        self._process = None

    def start(self) -> Capabilities:
        """Start the process, and return what its adapter declares."""
        context: Any = multiprocessing.get_context("spawn")
        if "forkserver" in multiprocessing.get_all_start_methods():
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch", "torch._dynamo"])  # A replacement then skips the slow imports.
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._target, self._registry, self._measurement, far_end))
        started = time.monotonic()
        self._process.start()
        far_end.close()
        try:
            capabilities: Capabilities = self._receive(_IMPORT_TIMEOUT)
        except TrainerDied as death:
            raise AdapterError(f"While the adapter was loading, {death}. Check that it imports on its own.") from None
        except BaseException:
            self.close()
            raise
        self._load_time = max(self._load_time, time.monotonic() - started)
        return capabilities

    def _receive(self, timeout: float, grace: float = 0.0) -> Any:
        """Return the child's reply. If it dies or hangs, end it and raise `TrainerDied`."""
        child = self._process
        ready = wait([self._connection, child.sentinel], timeout + grace)
        if self._connection in ready:
            with suppress(EOFError, OSError):
                reply = self._connection.recv()
                if isinstance(reply, Exception):
                    raise reply
                return reply
        if ready:
            child.join(5)
        self.close()
        if ready:
            raise TrainerDied(f"its process ended with exit code {child.exitcode}")
        raise TrainerDied(f"it was still running after {timeout:g} s")


def _serve(target: str, registry: Registry, measurement: Measurement | None, connection: Connection) -> None:
    """In the child, load the adapter and then answer requests until the process is killed."""
    from conformance.execution.runner import Runner  # Only the child imports torch.

    _detach()
    try:
        runner = Runner(target, registry, measurement)
    except (AdapterError, Unsupported) as error:
        connection.send(AdapterError(str(error)))
        return
    gc.freeze()  # Or each full collection walks all that torch and the trainer have imported.
    connection.send(runner.capabilities)
    while True:
        _answer(partial(connection.recv(), runner), connection)


def _answer(request: Callable[[], object], connection: Connection) -> None:
    """Send back what the request returns, or the refusal that it raises."""
    try:
        connection.send(request())
    except (AdapterError, Unsupported, TrainerDied) as problem:
        connection.send(problem)


def _end(process: Any) -> None:
    """Kill a process, and the loader workers or ranks that it has started."""
    with suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ():
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
    process.kill()
    process.join()


def _forks_are_sound(runner: object) -> bool:
    """Return whether a fork of this process can do all that a new one can. It cannot once a GPU has been touched."""
    import torch

    if "fork" not in multiprocessing.get_all_start_methods() or not forks_can_train():
        return False
    if not (child := os.fork()):
        try:
            os._exit(torch.cuda._is_in_bad_fork())  # noqa: SLF001 - The public way is to start CUDA, which is slow.
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _run_in_fork(scenario: Scenario, runner: Any) -> Ledger:
    """In the child that never trains, run the scenario in a fork, and return its ledger."""

    def serve() -> None:
        _detach()
        _answer(partial(runner.run, scenario), far_end)

    context = multiprocessing.get_context("fork")
    connection, far_end = context.Pipe()
    fork = context.Process(target=serve)
    with connection:
        with far_end:
            fork.start()
        try:
            # The parent keeps the time. It polls, since a loader's worker holds the pipe open after the fork has died.
            while not connection.poll(0.5) and fork.is_alive():
                pass
            if not connection.poll():
                raise EOFError
            reply: Ledger | Exception = connection.recv()
        except (EOFError, OSError):
            fork.join(5)
            raise TrainerDied(f"its process ended with exit code {fork.exitcode}") from None
        finally:
            _end(fork)
    if isinstance(reply, Exception):
        raise reply
    return reply


def _detach() -> None:
    """Keep the trainer's output and Ctrl-C out of the parent's way, and never outlive the parent."""
    import torch

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would in a user's script.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
