"""Runs one call of a trainer in new processes, one for each rank, and brings its results back.

This is `"ddp_spawn"` and `"ddp_fork"`. The process that makes the call is no rank: it hosts the store, and waits.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, start_processes

from reference_trainer._base import randomness
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.signals import STOP_STATUSES
from reference_trainer._base.states import TrainerState, TrainerStatus
from reference_trainer._distributed import job, watch
from reference_trainer._distributed.launch import describe_job
from reference_trainer._distributed.layout import find_layout
from reference_trainer._distributed.stores import LOOPBACK, store_on_free_port
from reference_trainer.module import Module
from reference_trainer.trainer.spawned_results import Results

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

_HOST = torch.device("cpu")


@dataclass
class _Call:
    """All that a rank needs."""

    trainer: Trainer
    entry_point: Callable[..., Any]
    arguments: tuple[Any, ...]
    random_state: dict[str, Any]
    torch_settings: list[Callable[[], object]]


def run_spawned(trainer: Trainer, entry_point: Callable[..., Any], module: Module, arguments: tuple[Any, ...]) -> Any:
    """Return what `entry_point(trainer, *arguments)` returns on rank 0. `module` gets that rank's weights."""
    method, size = trainer.strategy.start_method, trainer.world_size
    if method == "fork" and torch.cuda.is_initialized():
        raise MisconfigurationException(
            "This process has used CUDA, which its forks then cannot. Restart it, and put nothing on a GPU before "
            'the trainer runs; or use `strategy="ddp"` in a script.'
        )
    trainer.strategy.connect(module)
    call = _Call(trainer, entry_point, arguments, randomness.capture(_HOST), _torch_settings())
    with tempfile.TemporaryDirectory(prefix="ranks-") as name:
        folder = Path(name)
        handed = call if method == "fork" else _pickled(call, folder / "call")
        try:
            _run_ranks(handed, folder, method, size)
            results: Results = pickle.loads((folder / "results").read_bytes())
            results.apply_to(trainer, module)
            if results.stopped_by is not None:
                raise results.stopped_by
        except BaseException:
            trainer.state = TrainerState(TrainerStatus.INTERRUPTED)
            raise
    trainer.state = TrainerState(TrainerStatus.FINISHED)
    return results.returned


def _torch_settings() -> list[Callable[[], object]]:
    """Return calls that give a new interpreter those of torch's global settings that change results."""
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return [
        partial(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=only_warns),
        partial(torch.set_default_dtype, torch.get_default_dtype()),
        partial(_set_benchmark, torch.backends.cudnn.benchmark),
        partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()),
    ]


def _set_benchmark(is_on: bool) -> None:
    torch.backends.cudnn.benchmark = is_on


def _pickled(call: _Call, path: Path) -> Path:
    """Plain pickle makes copies. That of `multiprocessing` would have all ranks train the same memory."""
    try:
        with path.open("wb") as file:
            pickle.dump(call, file)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise MisconfigurationException(
            f'Under "ddp_spawn", each rank gets a pickle of the trainer, the module and the data, which fails: {error}'
            '. Define their classes and functions at the top level of a file, or use `strategy="ddp"`.'
        ) from error
    return path


def _run_ranks(call: _Call | Path, folder: Path, method: str, size: int) -> None:
    store, port = store_on_free_port(LOOPBACK)
    ranks = start_processes(
        _run_rank, (call, folder, size, port, dict(os.environ)), size, join=False, start_method=method
    )
    try:
        with _passing_signals_to(ranks.pids()[0]):
            while not ranks.join(grace_period=watch.GRACE):
                pass
    except ProcessExitedException as error:
        reports = [path.read_text(encoding="utf-8") for path in sorted(folder.glob("error-*"))]
        if not reports or error.exit_code < 0:
            raise
        raise ProcessRaisedException("\n\n" + "\n".join(reports), error.error_index, error.error_pid) from None
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()
        del store


@contextmanager
def _passing_signals_to(pid: int) -> Iterator[None]:
    """Rank 0 then stops the job in order. Only the signals that would have ended this process are passed on."""

    def pass_on(number: int, frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    numbers = (
        [status - 128 for status in STOP_STATUSES] if threading.current_thread() is threading.main_thread() else []
    )
    with ExitStack() as undo:
        for number in numbers:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                undo.callback(signal.signal, number, signal.signal(number, pass_on))
        yield


def _run_rank(rank: int, handed: _Call | Path, folder: Path, size: int, port: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # A fork server has that of the time at which it started.
    try:
        if isinstance(handed, _Call):
            os.environ["OMP_NUM_THREADS"] = "1"  # A fork can hang in the thread pool that its parent has used.
            torch.set_num_threads(1)
        describe_job(size, port, rank)
        call = handed if isinstance(handed, _Call) else pickle.loads(handed.read_bytes())
        results = _run_call(call, size)
        if rank == 0:
            (folder / "results").write_bytes(pickle.dumps(results))
    except Exception:
        (folder / f"error-{rank}").write_text(f"On rank {rank}:\n{traceback.format_exc()}", encoding="utf-8")
        sys.exit(1)
    finally:
        job.leave()


def _run_call(call: _Call, size: int) -> Results | None:
    trainer = call.trainer
    for setting in call.torch_settings:
        setting()
    trainer.strategy.place(find_layout(size, 1, trainer.strategy.cluster_environment))
    randomness.restore(call.random_state, _HOST)
    returned = stopped_by = None
    try:
        returned = call.entry_point(trainer, *call.arguments)
    except (SystemExit, KeyboardInterrupt) as stop:
        stopped_by = stop
    return Results.of(trainer, returned, stopped_by) if trainer.is_global_zero else None
