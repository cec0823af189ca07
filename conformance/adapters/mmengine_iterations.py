"""The adapter for MMEngine's `Runner`, with its iteration-based loop. An epoch is a loader's length of iterations."""

from __future__ import annotations

from typing import Any
from unittest.mock import patch

from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop

from conformance.adapters.mmengine import Controls, MMEngineAdapter
from conformance.adapters.shared import BATCH_END, interval_across_epochs
from conformance.contract import Capabilities, Feature
from conformance.kit import Kit
from conformance.scenario import Call, Scenario


class IterationAdapter(MMEngineAdapter):
    saves_at = (BATCH_END,)

    def describe(self) -> Capabilities:
        by_epoch = super().describe()
        without = {Feature.EPOCH_SCHEDULERS, Feature.EARLY_STOPPING, Feature.RANKED_CHECKPOINTS}
        added = {Feature.STEP_LIMIT, Feature.VALIDATION_WITHIN_EPOCHS, Feature.VALIDATION_ACROSS_EPOCHS}
        return Capabilities(
            name="mmengine-iterations",
            version=by_epoch.version,
            # Its epoch hooks run once, around the whole run.
            hooks=frozenset(hook for hook in by_epoch.hooks if ".on_train_epoch_" not in hook),
            features=by_epoch.features - without | added,
            reports=by_epoch.reports,
            restarts_limited_loader=False,
            validates_at_fit_end=True,
            overrides=(*by_epoch.overrides, "the loop does not sleep for two seconds as it starts a loader again"),
            bridges=by_epoch.bridges,
            reasons={Feature.PROFILER: by_epoch.reasons[Feature.PROFILER]},
        )

    def build(self, kit: Kit, call: Call) -> Controls:
        return _IterationControls(kit, call)

    def run(self, scenario: Scenario, kit: Kit) -> None:
        for call in filter(lambda call: call.train, scenario.calls):
            interval_across_epochs(call)  # It declines an interval that the loop would count otherwise.
        with patch("mmengine.runner.loops.time"):
            super().run(scenario, kit)


class _IterationControls(Controls):
    _length = 1

    def _training_loop(self, runner: Any, call: Call) -> Any:
        settings = call.settings
        loader = self._loader("train")
        self._length = len(loader)
        limits = [settings.max_epochs * self._length, *[settings.max_steps] * (settings.max_steps >= 0)]
        every = interval_across_epochs(call) or self._length * (settings.check_val_every_n_epoch or 1)
        return IterBasedTrainLoop(runner, loader, min(limits), val_interval=every)

    def _callback(self, index: int) -> Any:
        callback = super()._callback(index)

        def counted_in_its_pass(method: Any) -> Any:
            """The loop's own `batch_idx` counts through the whole run."""
            return lambda runner, batch_idx, **others: method(runner, batch_idx % self._length, **others)

        for name in ("before_train_iter", "after_train_iter"):
            setattr(callback, name, counted_in_its_pass(getattr(callback, name)))
        for name in ("before_train_epoch", "after_train_epoch"):
            setattr(type(callback), name, getattr(Hook, name))
        return callback

    def _checkpoint_hook(self, call: Call) -> dict[str, Any] | None:
        saves = call.save_at or self._kit.saves_after_call
        return {"type": "CheckpointHook", "by_epoch": False, "interval": 1} if saves else None

    def counters(self) -> tuple[int, int]:
        _, iterations = super().counters()
        return iterations // max(1, self._length), iterations

    def save_checkpoint(self) -> None:
        self._kit.checkpoint_path = self._kit.folder / f"iter_{self._runner.iter + 1}.pth"

    def _use_latest_checkpoint(self) -> None:
        self._kit.checkpoint_path = self._kit.folder / f"iter_{self._runner.iter}.pth"
