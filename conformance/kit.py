"""What the suite hands to an adapter for one scenario."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from conformance.adapter import AdapterError, Capabilities, Controls
from conformance.ledger import Kind, Ledger, Outcome
from conformance.probes.batches import MoveWatcher, identify
from conformance.probes.bodies import Bodies
from conformance.probes.grafting import graft
from conformance.probes.loaders import build_loader
from conformance.probes.network import Network
from conformance.scenario import Call, Scenario
from spec import Owner

_PLANTED_DELAY = 0.002


class Kit:
    """The model, the loaders and the hook bodies of a scenario.

    Attributes:
        network: The `torch.nn.Module` to train. It is a new one for each call with `new_module`.
        controls: Set this before the first call, for the hook bodies to reach the trainer through.
        folder: An empty folder for whatever the trainer writes.
    """

    controls: Controls

    def __init__(self, scenario: Scenario, capabilities: Capabilities, folder: Path) -> None:
        self.scenario = scenario
        self.folder = folder
        self.checkpoint_path = folder / "saved.ckpt"
        self._capabilities = capabilities
        needs_delay = scenario.profiled and capabilities.profile_detail == "totals"
        self._ledger = Ledger(scenario, planted_delay=_PLANTED_DELAY if needs_delay else 0.0)
        self._call = scenario.calls[0]
        self._bodies = Bodies(self)
        self.network = Network(self._ledger)

    def calls(self) -> Iterator[Call]:
        """The calls to make, in order. They end early if the trainer raises."""
        ledger = self._ledger
        for index, call in enumerate(self.scenario.calls):
            if call.despite_error or not any(outcome.error for outcome in ledger.outcomes.values()):
                ledger.call, self._call = index, call
                if call.new_module:
                    self.network = Network(ledger)
                    torch.manual_seed(0)
                if call.entry_point == "save_checkpoint":
                    ledger.add(Kind.SAVE)
                yield call
                if index not in ledger.outcomes:
                    raise AdapterError(f"`run` did not make its {call.entry_point} call. Make it in `kit.attempt`.")

    def graft(self, owner: Owner | str, base: type, index: int = 0) -> type:
        """A subclass of `base` whose hooks are the suite's. `index` tells several callbacks apart."""
        return graft(self._bodies, Owner(owner), base, index)

    def loaders(self, stage: str) -> Any:
        """The loader or loaders to pass for `train`, `val`, `test` or `predict`; `None` if there are none to pass."""
        return self._build_loaders(stage) if self.scenario.provider == "argument" else None

    def attempt(self, trainer_call: Callable[[], Any]) -> None:
        """Run the current call. What it raises is held against the trainer; anything else, against the adapter."""
        if not hasattr(self, "controls"):
            raise AdapterError("`run` did not set `kit.controls`. Set it before the first `kit.attempt`.")
        returned, error = None, None
        try:
            with MoveWatcher(self._ledger) if self.scenario.transfer == "default" else nullcontext():
                returned = trainer_call()
        except (Exception, SystemExit) as raised:
            error = raised
        if self.scenario.logs:
            self._ledger.add(Kind.METRICS, values={name: float(each) for name, each in self.controls.metrics().items()})
        self._ledger.outcomes[self._ledger.call] = Outcome(
            error=None if error is None else self._describe(error),
            raised_the_fault=error is not None and error is self._bodies.fault,
            returned=identify(returned),
            results=_as_results(returned),
            weights=self.network.weight.tolist(),
            modes=self.network.modes(),
        )

    def span_started(self, name: str) -> None:
        """Call this as the trainer's profiler starts a span."""
        self._ledger.add(Kind.SPAN_START, name)

    def span_stopped(self, name: str) -> None:
        self._ledger.add(Kind.SPAN_STOP, name)

    def logger_received(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Call this from a logger that the trainer has, if `scenario.logger`."""
        self._ledger.add(Kind.ROW, metrics={name: float(value) for name, value in metrics.items()}, step=step)

    def _build_loaders(self, stage: str) -> Any:
        made_at = self.controls.counters()[0] if self._call.settings.reload_dataloaders_every_n_epochs else 0
        wanted = enumerate(self._call.loaders(stage))
        loaders = [build_loader(self._ledger, loader, stage, position, made_at) for position, loader in wanted]
        if stage == "train" and self.scenario.combine:
            return self.controls.combine(loaders, self.scenario.combine)
        return loaders[0] if len(loaders) == 1 else loaders or None

    def _describe(self, error: BaseException) -> str:
        """The error in one line that is the same from run to run."""
        text = " ".join(f"{type(error).__name__}: {error}".replace(str(self.folder), "<folder>").split())
        return re.sub(r"0x[0-9a-fA-F]{6,}", "0x...", text)[:300]


def _as_results(returned: Any) -> list[dict[str, float]] | None:
    try:
        return [{str(name): float(value) for name, value in each.items()} for each in returned]
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
