"""What the suite hands to an adapter for one scenario."""

import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch

from conformance.contract import AdapterError, Controls, Unsupported
from conformance.ledger import Ledger, Outcome
from conformance.probes import faults
from conformance.probes.batches import MoveWatcher, identify
from conformance.probes.bodies import Bodies
from conformance.probes.callers import Callers
from conformance.probes.functions import as_function, find_site
from conformance.probes.grafting import graft
from conformance.probes.loaders import watching_other_loaders
from conformance.probes.network import Network
from conformance.probes.saved_files import note_saved_files
from conformance.probes.updates import UpdateWatcher
from conformance.scenario import STAGES, Call, arithmetic
from conformance.trace import Kind
from spec import Owner, Registry


class Kit:
    """The model, the loaders and the hook bodies of a scenario.

    Attributes:
        controls: Set this to an object with the `Controls` methods that the declared features need.
        registry: The registry, with any custom hooks.
        folder: An empty folder for whatever the trainer writes. All ranks have the same one.
        checkpoint_path: The file or folder to save to and resume from. Set it if the trainer chooses the place.
        learning_rate, momentum: Those of the SGD that a trainer with its own optimizer has to use.
        decay: What each step of a trainer's own scheduler has to multiply the rate by.
    """

    controls: Any = None
    learning_rate = arithmetic.LEARNING_RATE
    momentum = arithmetic.MOMENTUM
    decay = arithmetic.DECAY

    def __init__(self, ledger: Ledger, registry: Registry, callers: Callers, folder: Path) -> None:
        self.scenario = ledger.scenario
        self.registry = registry
        self.folder = folder
        self.checkpoint_path = folder / "saved.ckpt"
        self._ledger = ledger
        self._controls = cast(Controls, _RequiredControls(self, ledger))
        self._bodies = Bodies(ledger, self._controls, callers)

    @property
    def network(self) -> Network:
        """The `torch.nn.Module` to train. It is a new one for each call with `new_module`."""
        return self._bodies.network

    @network.setter
    def network(self, network: Network) -> None:
        self._bodies.network = network

    @property
    def saves_after_call(self) -> bool:
        """Whether the next call is `save_checkpoint`, for a trainer that can save only while it runs."""
        return any(call.entry_point == "save_checkpoint" for call in self.scenario.calls[self._ledger.call + 1 :][:1])

    def calls(self) -> Iterator[Call]:
        """Yield the calls to make, in order. They end early if the trainer raises."""
        ledger = self._ledger
        for index, call in enumerate(self.scenario.calls):
            if not call.despite_error and any(outcome.error for outcome in ledger.outcomes.values()):
                continue
            ledger.call = index
            self._prepare(call)
            yield call
            if index not in ledger.outcomes:
                raise AdapterError(f"`run` did not make its {call.entry_point} call. Make it in `kit.attempt`.")

    def graft(self, owner: Owner | str, base: type, index: int = 0) -> type:
        """Return a subclass of `base` whose hooks are the suite's. `index` tells several callbacks apart."""
        return graft(self._bodies, Owner(owner), base, index)

    def hook(self, site: str, *, index: int = 0, default: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """Return the suite's body for `<owner>.<hook>`, as a function for the trainer to call.

        It takes the hook's parameters, by position or by name; leave out those that the trainer does not give.
        `default` is the trainer's own implementation, which it calls with the same arguments.
        """
        return as_function(self._bodies, find_site(self.registry, site), index, default)

    def optimizer(self) -> torch.optim.Optimizer:
        """Return a new optimizer for `network`, where the trainer has no `configure_optimizers` hook."""
        configured = self._bodies.configure_optimizers()
        return cast(torch.optim.Optimizer, configured["optimizer"] if isinstance(configured, dict) else configured)

    def scheduler(self) -> Any:
        """Return the scheduler of the latest `optimizer()`, or `None` unless `scenario.scheduler` is set."""
        return self._bodies.scheduler

    def loaders(self, stage: str) -> Any:
        """Return the loader or loaders to pass for `train`, `val`, `test` or `predict`, or `None` if there are none."""
        if stage not in STAGES:
            raise AdapterError(f"There is no stage {stage!r}. Use one of {', '.join(STAGES)}.")
        return self._bodies.build_loaders(stage) if self.scenario.provider == "argument" else None

    def dataset(self, stage: str) -> Any:
        """Return the dataset for a trainer that builds its own loader. Keep its order, and `scenario.batch_size`."""
        loader = self.loaders(stage)
        if any(wanted.epoch_sampler or wanted.order for wanted in self._ledger.current_call.loaders(stage)):
            raise Unsupported("The trainer builds its own loaders, so it takes no sampler.")
        return None if loader is None else loader.dataset

    def attempt(self, trainer_call: Callable[[], Any]) -> None:
        """Run the current call. What it raises is held against the trainer; anything else, against the adapter."""
        returned = None
        error = None
        self._bodies.sigterm.remember()
        try:
            with ExitStack() as watchers:
                watchers.enter_context(watching_other_loaders())
                if "module.configure_optimizers" not in self._ledger.capabilities.hooks:
                    watchers.enter_context(UpdateWatcher(self._ledger, lambda: self.network))
                if self.scenario.transfer == "default":
                    watchers.enter_context(MoveWatcher(self._ledger))
                watchers.enter_context(warnings.catch_warnings(action="always"))
                warnings.showwarning = lambda text, *_, **__: self._ledger.add(Kind.NOTICE, str(text))  # type: ignore[assignment]
                if self._ledger.current_call.save_fails:
                    watchers.enter_context(faults.hearing_output(lambda text: self._ledger.add(Kind.NOTICE, text)))
                if self.scenario.reads_console:
                    watchers.enter_context(patch.dict(os.environ, COLUMNS="160", LINES="50"))
                    watchers.enter_context(faults.hearing_output(partial(self.read, "console")))
                returned = trainer_call()
        except BaseException as raised:  # Some libraries' errors, such as torch's for checkpoints, are no `Exception`.
            if isinstance(raised, KeyboardInterrupt) and not faults.is_same(raised, self._bodies.fault):
                raise
            if isinstance(raised, AdapterError | Unsupported) or self._bodies.callers.is_adapters_typo(raised):
                raise
            error = raised
        if self.scenario.logs:
            metrics = self._controls.metrics()
            self._ledger.add(Kind.METRICS, values={name: float(value) for name, value in metrics.items()})
        if self.scenario.backbone:
            self._ledger.add(Kind.STATE, state=self._bodies.state())
        if self.scenario.checkpointing:
            note_saved_files(self._ledger, self._controls, self.folder / "kept")
        self._ledger.outcomes[self._ledger.call] = Outcome(
            traceback=None if error is None else self._traceback(error),
            error=None if error is None else self._describe(error),
            raised_the_fault=faults.is_same(error, self._bodies.fault),
            fails_process=bool(error.code if isinstance(error, SystemExit) else error),
            restored_handler=self._bodies.sigterm.is_unchanged(),
            returned=identify(returned),
            results=_as_results(returned),
            weights=self.network.weight.tolist(),
            modes=self.network.modes(),
        )

    def span_started(self, name: str) -> None:
        """Call this as the trainer's profiler starts a span."""
        self._ledger.add(Kind.SPAN_START, name)

    def span_stopped(self, name: str) -> None:
        """Call this as the trainer's profiler stops a span."""
        self._ledger.add(Kind.SPAN_STOP, name)

    def logger_received(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Call this from a logger that the trainer has, if `scenario.logger`."""
        self._ledger.add(Kind.ROW, metrics={name: float(value) for name, value in metrics.items()}, step=step)

    def logger_closed(self, status: str) -> None:
        """Call this as the trainer tells that logger that a call is over, with `success` or any other status."""
        self._ledger.add(Kind.LOGGER_CLOSED, status)

    def predictions_written(self, interval: str, predictions: Any, indices: Any) -> None:
        """Call this with what a prediction writer gets for a `batch` or an `epoch`, if `scenario.prediction_writer`."""
        self._ledger.add(Kind.WRITTEN, interval, batches=identify(predictions), indices=list(_flat(indices)))

    def reported(self, name: str, value: Any, step: int | None = None) -> None:
        """Call this with each value of `Capabilities.reports`, as the trainer hands it to a logger or a history."""
        if name not in self._ledger.capabilities.reports:
            raise AdapterError(f"`kit.reported` got {name!r}, which is not in the adapter's `reports`. Declare it.")
        if self.scenario.reports:
            self._ledger.add(Kind.REPORT, name, value=float(value), step=None if step is None else int(step))

    def read(self, name: str, value: Any) -> None:
        """Call this with plain data that a scenario asks of the trainer, such as a module's hyperparameters."""
        self._ledger.add(Kind.READING, name, value=value)

    def device_measured(self, stats: Mapping[str, float]) -> None:
        """Call this each time that the trainer measures its device, if `scenario.device_stats`."""
        self._ledger.add(Kind.SAMPLE, stats={name: float(value) for name, value in stats.items()})

    def _prepare(self, call: Call) -> None:
        """Put the network and the checkpoint into the state that the call starts from."""
        ledger = self._ledger
        if call.new_module:
            self.network = Network(ledger)
            if self.scenario.backbone:  # The state that is read has to be of this network alone.
                self._bodies.forget_optimizer()
            rank = int(os.environ["RANK"]) if self.scenario.ranks_start_apart else 0
            self.network.weight.data += rank
            torch.manual_seed(rank)
        if call.resets_weights:
            self.network.reset_weights()
        if call.damage:
            file = faults.damage(Path(self.checkpoint_path), call.damage, ledger.outcomes[ledger.call - 1].weights)
            ledger.add(Kind.FAULT, "damage", names=(file.name, Path(self.checkpoint_path).name))
        if call.entry_point == "save_checkpoint":
            ledger.add(Kind.SAVE)

    def _traceback(self, error: BaseException) -> str:
        """Return the end of the error's traceback, without what differs from run to run."""
        text = "".join(traceback.format_exception(error, limit=-30)).replace(str(self.folder), "<folder>")
        return re.sub(r"0x[0-9a-fA-F]{6,}", "0x...", text)[-10_000:]

    def _describe(self, error: BaseException) -> str:
        """Return the error in one line that is the same from run to run."""
        text = " ".join(f"{type(error).__name__}: {error}".replace(str(self.folder), "<folder>").split())
        return re.sub(r"0x[0-9a-fA-F]{6,}", "0x...", text)[:300]


class _RequiredControls:
    """`kit.controls`, where a missing method is the adapter's mistake and not the trainer's."""

    def __init__(self, kit: Kit, ledger: Ledger) -> None:
        self._kit = kit
        self._ledger = ledger

    def save_checkpoint(self) -> None:
        self._required("save_checkpoint")()
        self._ledger.select(Kind.SAVE)[-1].data["deferred"] = not Path(self._kit.checkpoint_path).exists()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Copying and pickling ask for such names.
            raise AttributeError(name)
        return self._required(name)

    def _required(self, name: str) -> Any:
        if not hasattr(self._kit.controls, name):
            raise AdapterError(
                f"A feature that the adapter declares needs `kit.controls.{name}`. "
                "Set `kit.controls` to an object with that method, or take the feature out of `features`."
            )
        return getattr(self._kit.controls, name)


def _flat(nested: Any) -> Iterator[int]:
    """Yield the numbers in nested lists."""
    for member in nested or ():
        if isinstance(member, list | tuple):
            yield from _flat(member)
        else:
            yield int(member)


def _as_results(returned: Any) -> list[dict[str, float]] | None:
    """Return what a call returned as the metrics of each loader, or `None` if it is something else."""
    try:
        return [{str(name): float(value) for name, value in result.items()} for result in returned]
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
