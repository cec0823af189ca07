"""The callbacks, logger, profiler and plugins that a scenario asks of a trainer with Lightning's API."""

import copy
import inspect
import threading
import time
from collections.abc import Iterator, Mapping, Set
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from conformance.contract import Unsupported
from conformance.kit import Kit
from conformance.scenario import Call
from conformance.scenario.builtins import BuiltIn
from conformance.scenario.idioms import Idioms

_WRITING_SECONDS = 0.03
_LONGEST_WRITE_SECONDS = 2
"""Long enough for several steps. A sound trainer passes whatever it is."""


def built_in_callbacks(callbacks: Any, kit: Kit, call: Call) -> Iterator[Any]:
    """Yield the trainer's own callbacks that the scenario's fields ask for. `callbacks` is their module."""
    scenario = kit.scenario
    if saving := scenario.checkpointing:
        folder = f"~/kept/{call.subfolder}" if saving.in_home else kit.folder / "kept" / call.subfolder
        if saving.last_apart:
            yield callbacks.ModelCheckpoint(folder, save_top_k=0, save_last=True)
        options = saving.as_arguments() | ({} if saving.default_folder else {"dirpath": folder})
        yield construct(callbacks, BuiltIn("ModelCheckpoint", options), kit)
    if scenario.early_stop:
        yield callbacks.EarlyStopping(**asdict(scenario.early_stop))
    if scenario.rate_monitor:
        yield callbacks.LearningRateMonitor("step")
    if scenario.later_window:
        yield callbacks.GradientAccumulationScheduler({1: scenario.later_window})
    if scenario.prediction_writer:
        yield _forwarding_writer(callbacks.BasePredictionWriter, kit)


def construct(callbacks: Any, wanted: BuiltIn, kit: Kit) -> Any:
    """Build the trainer's own callback, or decline if the trainer lacks that class or one of its arguments."""
    if wanted.name not in callbacks.__all__:
        raise Unsupported(f"The trainer has no {wanted.name}.")
    kind = getattr(callbacks, wanted.name)
    options = copy.deepcopy(wanted.options)
    parameters = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any and (lacking := sorted(options.keys() - parameters.keys())):
        raise Unsupported(f"The trainer's {wanted.name} has no `{lacking[0]}`.")
    if wanted.name == "OnExceptionCheckpoint":
        options |= {"dirpath": kit.folder, "filename": kit.checkpoint_path.stem}
    if wanted.name == "LambdaCallback":
        options = {hook: partial(_note_call, hook, kit) for hook in options}
    if isinstance(name := options.get("parameters_to_prune"), str):  # A scenario cannot hold the layer itself.
        options["parameters_to_prune"] = [(kit.network.backbone.linear, name)]
    try:
        return kind(**options)
    except Exception as error:  # Releases differ in what they raise for a missing or old package.
        if "pip install" not in str(error) and "upgrade" not in str(error):
            raise
        raise Unsupported(f"The trainer's {wanted.name} needs a package that is not installed.") from error


def _note_call(hook: str, kit: Kit, *arguments: Any) -> None:
    kit.read("function for a hook", hook)


def read_timer(timer: Any, kit: Kit) -> None:
    elapsed = {stage: timer.time_elapsed(stage) for stage in ("train", "validate", "test")}
    kit.read("timer", elapsed | {"remaining": timer.time_remaining()})


def read_exported_ranking(saver: Any, kit: Kit) -> None:
    saver.to_yaml()
    kit.read("exported ranking", Path(saver.dirpath, "best_k_models.yaml").read_text(encoding="utf-8"))


def _forwarding_writer(base: Any, kit: Kit) -> Any:
    """Return a prediction writer that passes what it gets to the kit."""

    class Writer(base):  # type: ignore[misc]
        def write_on_batch_end(self, trainer: Any, module: Any, prediction: Any, indices: Any, *rest: Any) -> None:
            kit.predictions_written("batch", prediction, indices)

        def write_on_epoch_end(self, trainer: Any, module: Any, predictions: Any, indices: Any) -> None:
            kit.predictions_written("epoch", predictions, indices)

    return Writer((kit.scenario.idioms or Idioms()).writes_by)


def slow_background_saving(checkpoint_io: Any, *, removes_files: bool) -> Any:
    """Return a plugin that writes in the background, to a slow disk.

    The first write lasts until a file is removed, so that a removal which overtakes it does so on any machine.
    """
    may_write = threading.Event()

    class SlowDisk(checkpoint_io.TorchCheckpointIO):  # type: ignore[misc]
        def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
            may_write.wait(_LONGEST_WRITE_SECONDS if removes_files else 0)
            may_write.set()
            time.sleep(_WRITING_SECONDS)
            super().save_checkpoint(*args, **kwargs)

        def remove_checkpoint(self, *args: Any, **kwargs: Any) -> None:
            super().remove_checkpoint(*args, **kwargs)
            may_write.set()

    return checkpoint_io.AsyncCheckpointIO(SlowDisk())


def failing_background_saving(checkpoint_io: Any) -> Any:
    """Return a plugin that writes in the background, to a full disk."""

    class FullDisk(checkpoint_io.TorchCheckpointIO):  # type: ignore[misc]
        def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
            raise OSError("planted: no space left")

    return checkpoint_io.AsyncCheckpointIO(FullDisk())


def watched_profiler(base: Any, kit: Kit) -> Any:
    """Return a profiler that tells the kit when each span starts and stops."""

    class Watched(base):  # type: ignore[misc]
        def start(self, action_name: str) -> None:
            super().start(action_name)
            kit.span_started(action_name)

        def stop(self, action_name: str) -> None:
            kit.span_stopped(action_name)
            super().stop(action_name)

    return Watched()


def watch_measurements(accelerator: Any, kit: Kit) -> None:
    """Have the accelerator tell the kit each time that it measures its device."""
    measure = accelerator.get_device_stats

    def watched(device: Any) -> Any:
        stats = measure(device)
        kit.device_measured(stats)
        return stats

    accelerator.get_device_stats = watched


def forwarding_logger(base: Any, kit: Kit, reports: Set[str]) -> Any:
    """Return a logger that passes all that it gets to the kit."""

    class Forwarding(base):  # type: ignore[misc]
        name = "conformance"
        version = 0
        experiment = None

        def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
            kit.logger_received(metrics, step)
            for name in reports & metrics.keys() if kit.scenario.reports else ():
                kit.reported(name, metrics[name], step)

        def finalize(self, status: str) -> None:
            kit.logger_closed(status)

        def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
            if kit.scenario.hyperparameters:
                kit.read("logged hyperparameters", dict(params))

    return Forwarding()
