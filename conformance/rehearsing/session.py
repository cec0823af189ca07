"""Runs the job once. Its ranks wait at each feed until a director has said what they are to do."""

import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import monotonic
from typing import Any

from conformance.rehearsing.history import Run
from conformance.rehearsing.isolation.keeper import Keeper
from conformance.rehearsing.messages import SOCKET, Drawing, Envelope, Opening, Order

_TICK_SECONDS = 0.2
_WAIT_FOR_RANKS = 30.0
_MOST_VAIN_WAITS = 2
"""After so many in a row, the ranks are taken not to move in step, as those of a pipeline do not."""
_LINGER_SECONDS = 5.0
"""For the other processes of a job whose first has failed."""
_OUTPUT_BYTES = 6000


class Director:
    """Decides the course of one run. This one lets the job do as it likes."""

    patience: float = float("inf")
    """For how many seconds the job may be silent."""

    def goes_on(self, run: Run) -> bool:
        """Return whether the job is to live. All its ranks stand at the opening of a feed."""
        return True

    def at_opening(self, run: Run, rank: int) -> Order:
        return Order()

    def at_drawing(self, run: Run, rank: int, moment: str) -> Order:
        return Order()


class Supervisor:
    """Starts one run, takes in its processes' messages, and answers them with the director's orders."""

    def __init__(self, director: Director, shared: Path, show_progress: Callable[[Run], None]) -> None:
        self._director = director
        self._shared = shared
        self._show_progress = show_progress
        self._run = Run()
        self._connections: list[Connection[Any, Any]] = []
        self._trainers: dict[int, Connection[Any, Any]] = {}
        """For each rank, the process that trains. Any other of that rank is left to itself."""
        self._waiting: list[int] = []
        self._world_size = 1
        self._waiting_since = 0.0
        self._vain_waits = 0
        self._has_lost_a_rank = False
        self._heard_at = monotonic()

    def run(self, command: list[str], environment: Mapping[str, str], isolate: Callable[[], None]) -> Run:
        address = self._shared / SOCKET
        log = self._shared / "output.log"
        began = monotonic()
        address.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(address))
            listener.listen(128)
            try:
                with Keeper(command, environment, log, isolate) as keeper:
                    self._serve(listener, keeper)
            finally:
                for connection in self._connections:
                    connection.close()
        self._run.seconds = monotonic() - began
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _OUTPUT_BYTES))
            self._run.output = file.read().decode(errors="replace")
        return self._run

    def _serve(self, listener: socket.socket, keeper: Keeper) -> None:
        """Listen until the job ends, the director ends it, or it has been silent for too long."""
        run = self._run
        while True:
            sources: list[Any] = [listener, *self._connections]
            ready: list[Any] = wait(sources if run.status is not None else [*sources, keeper.connection], _TICK_SECONDS)
            for source in ready:
                if source is listener:
                    self._connections.append(Connection(listener.accept()[0].detach()))
                elif source is keeper.connection:
                    run.status = keeper.status()
                else:
                    self._receive(source)
            self._show_progress(run)
            if self._are_all_waiting():
                if not self._director.goes_on(run):
                    run.status = None
                    return
                self._release()
            silence = monotonic() - self._heard_at
            if run.status is not None and not ready:
                if not self._trainers or silence > _LINGER_SECONDS:
                    return
            elif silence > self._director.patience:
                run.has_stalled = True
                return

    def _receive(self, connection: "Connection[Any, Any]") -> None:
        """Take one message. A rank that opens a new feed gets no answer until all ranks are waiting."""
        try:
            envelope = Envelope.model_validate_json(connection.recv_bytes())
        except (EOFError, OSError):
            self._forget(connection)
            return
        run = self._run
        run.longest_silence = max(run.longest_silence, monotonic() - self._heard_at)
        self._heard_at = monotonic()
        rank = envelope.rank
        message = envelope.message
        if isinstance(message, Opening) and rank not in self._trainers:
            self._trainers[rank] = connection
            self._has_lost_a_rank = False
        if self._trainers.get(rank, connection) is not connection:
            if isinstance(message, Opening | Drawing):
                _answer(connection, Order())
            return
        run.add(rank, message)
        if isinstance(message, Drawing):
            _answer(connection, self._director.at_drawing(run, rank, message.moment))
        elif isinstance(message, Opening) and message.is_again:
            _answer(connection, self._director.at_opening(run, rank))
        elif isinstance(message, Opening):
            self._world_size = envelope.world_size
            self._waiting_since = monotonic()
            self._waiting.append(rank)

    def _forget(self, connection: "Connection[Any, Any]") -> None:
        connection.close()
        self._connections.remove(connection)
        self._has_lost_a_rank |= connection in self._trainers.values()
        self._trainers = {rank: other for rank, other in self._trainers.items() if other is not connection}
        self._waiting = [rank for rank in self._waiting if rank in self._trainers]

    def _are_all_waiting(self) -> bool:
        """Return whether to answer the ranks that wait: all have come, or the others are not going to."""
        if not self._waiting:
            return False
        if len(self._waiting) >= self._world_size:
            self._vain_waits = 0
            return True
        if self._has_lost_a_rank or self._vain_waits >= _MOST_VAIN_WAITS:
            return True
        has_waited_in_vain = monotonic() - self._waiting_since > _WAIT_FOR_RANKS
        self._vain_waits += has_waited_in_vain
        return has_waited_in_vain

    def _release(self) -> None:
        for rank in sorted(self._waiting):
            _answer(self._trainers[rank], self._director.at_opening(self._run, rank))
        self._waiting.clear()
        self._heard_at = monotonic()


def _answer(connection: "Connection[Any, Any]", order: Order) -> None:
    with suppress(OSError):  # The process has died, and the next read will show that.
        connection.send_bytes(order.model_dump_json().encode())
