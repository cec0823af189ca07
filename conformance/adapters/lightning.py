"""The adapter for Lightning, from 1.5.0 on. It looks at what a release has, never at its version number."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any

from conformance.adapters.lightning_bridges import Bridges
from conformance.adapters.lightning_like import OVERRIDES, REPORTS, Classes, LightningLikeAdapter
from conformance.contract import AdapterError, Capabilities, Feature, Profile, Unsupported
from conformance.kit import Kit
from conformance.probes.loader_classes import restored_loader_classes
from conformance.scenario import STAGES, Scenario
from conformance.scenario.idioms import Idioms
from spec import REGISTRY, Owner

# The earliest releases name rows after the hook alone, or in words of their own.
_PLAIN_ROWS = {
    "fetch_next_train_batch": ("fetch.train",),
    "fetch_next_validate_batch": ("fetch.val",),
    "fetch_next_sanity_check_batch": ("fetch.val",),
    "fetch_next_test_batch": ("fetch.test",),
    "zero_grad": ("module.optimizer_zero_grad",),
    "optimizer_step_with_closure_0": ("strategy.optimizer_step",),
}


class LightningAdapter(LightningLikeAdapter):
    packages: tuple[str, ...] = ("lightning.pytorch", "pytorch_lightning")

    def __init__(self) -> None:
        self._package = next(filter(_is_installed, self.packages), "")
        if not self._package:
            raise AdapterError(
                "Lightning is not installed here. Run `pip install pytorch-lightning`; "
                "under tox, add `-x testenv:conformance.deps+=pytorch-lightning` before the `--`."
            )
        self._library = importlib.import_module(self._package)
        logging.getLogger(self._package).setLevel(logging.ERROR)
        owners = {
            Owner.MODULE: self._library.LightningModule,
            Owner.DATAMODULE: self._library.LightningDataModule,
            Owner.CALLBACK: self._library.Callback,
        }
        if strategy := self._find("strategies:SingleDeviceStrategy"):
            owners[Owner.STRATEGY] = strategy
            owners[Owner.PRECISION] = self._find("plugins:Precision", "plugins:PrecisionPlugin")
        self.classes = Classes(
            trainer=self._library.Trainer,
            owners=owners,
            combined_loader=self._find("utilities:CombinedLoader", "trainer.supporters:CombinedLoader"),
            profiler=self._find("profilers:SimpleProfiler", "profiler:SimpleProfiler"),
            logger=self._find("loggers:Logger", "loggers:LightningLoggerBase"),
            device_monitor=self._find("callbacks:DeviceStatsMonitor"),
            callbacks=self._library.callbacks,
            mixed_precision=self._find("plugins:MixedPrecision", "plugins:MixedPrecisionPlugin"),
            checkpoint_io=self._library.plugins,
            file_logger=self._find("loggers:CSVLogger"),
            saving=self._find("core:saving"),
        )
        self._bridges = Bridges(self._library)
        # Precisions got their present names in the release that renamed this argument.
        self._names_precisions = "use_distributed_sampler" in inspect.signature(self.classes.trainer).parameters
        # Earlier releases let only a training step leave out `batch_idx`.
        self._evaluates_without_index = hasattr(
            self._find("loops:_EvaluationLoop"), "_build_step_args_from_hook_kwargs"
        )

    def describe(self) -> Capabilities:
        arguments = inspect.signature(self.classes.trainer.__init__).parameters
        every_n_epochs = arguments["check_val_every_n_epoch"]
        saver = self.classes.callbacks.ModelCheckpoint
        present = {
            Feature.CUSTOM_HOOKS: False,
            Feature.ENDS_WITH_BEST: False,
            Feature.FOUND_CHECKPOINTS: self._find("callbacks:Checkpoint") is not None,
            Feature.NUMBERED_CHECKPOINTS: self._names_precisions,  # "hpc" got its meaning in the same release.
            Feature.LOSS_SCALING: self._names_precisions,
            Feature.LINKED_CHECKPOINTS: "link" in str(inspect.signature(saver)),
            Feature.EXCEPTION_CHECKPOINTS: "save_on_exception" in inspect.signature(saver).parameters,
            Feature.BACKGROUND_CHECKPOINTS: hasattr(self.classes.checkpoint_io, "AsyncCheckpointIO"),
            Feature.INFERENCE_SWITCH: "inference_mode" in arguments,
            Feature.COMBINED_EVALUATION: hasattr(self.classes.combined_loader, "limits"),
            Feature.DEVICE_STATS: "cpu_stats" in inspect.signature(self.classes.device_monitor).parameters,
            Feature.VALIDATION_ACROSS_EPOCHS: every_n_epochs.annotation not in (int, "int"),
            Feature.COMPONENTS: Owner.STRATEGY in self.classes.owners,
            Feature.LOADER_STATE: hasattr(self.classes.combined_loader, "_load_state_dicts"),
            Feature.STEP_ESTIMATE: hasattr(self.classes.trainer, "estimated_stepping_batches"),
        }
        return Capabilities(
            name="lightning" if self._package == "lightning.pytorch" else "pytorch-lightning",
            version=self._library.__version__,
            hooks=self.classes.hooks(),
            features=frozenset(feature for feature in Feature if present.get(feature, True)),
            profile_detail="spans",
            reports=REPORTS,
            works_out_conventions=False,
            unsized_lookahead=1,
            validates_at_stop=True,
            overrides=OVERRIDES,
            bridges=self._bridges.descriptions(),
        )

    def run(self, scenario: Scenario, kit: Kit) -> Profile | None:
        self._decline_own_samplers(scenario)
        self._decline_evaluation_steps(scenario)
        self._decline_idioms(scenario)
        self._forget_warnings()
        logging.getLogger(self._package).setLevel(logging.INFO if scenario.reads_console else logging.ERROR)
        with self._bridges.applied(kit.folder), restored_loader_classes():
            profile = super().run(scenario, kit)
        return profile and _without_shared_claims(profile)

    def _decline_own_samplers(self, scenario: Scenario) -> None:
        """Decline a sampler of the user's own on several ranks, where the release cannot share one out."""
        loaders = [loader for call in scenario.calls for stage in STAGES for loader in call.loaders(stage)]
        has_own = any(loader.order in ("weighted", "descending") and not loader.batch_sampler for loader in loaders)
        wrapper = "overrides.distributed:UnrepeatedDistributedSamplerWrapper"
        if scenario.ranks > 1 and has_own and not self._find(wrapper):
            raise Unsupported("This release says that it cannot share out a sampler of the user's own.")

    def _decline_evaluation_steps(self, scenario: Scenario) -> None:
        """Decline the signatures of evaluation steps that earlier releases do not take."""
        if self._evaluates_without_index:
            return
        if scenario.steps == "shortened" and any(call.val or call.test or call.predict for call in scenario.calls):
            raise Unsupported("In this release, an evaluation step has to take `batch_idx`.")
        if scenario.steps == "dataloader_iter" and scenario.calls[0].predict:
            raise Unsupported("In this release, the adapter hands `dataloader_iter` to no prediction step.")
        takes_iterator = scenario.steps == "dataloader_iter" and not scenario.calls[0].train
        if takes_iterator and not self._find("loops.utilities:_select_data_fetcher"):
            raise Unsupported("Before release 2.0, the adapter hands `dataloader_iter` to training steps only.")

    def _decline_idioms(self, scenario: Scenario) -> None:
        """Decline validation by time, and a search before an evaluation, where the release cannot do them."""
        arguments = (scenario.idioms or Idioms()).trainer or {}
        takes = inspect.signature(self.classes.trainer).parameters["val_check_interval"].annotation
        if isinstance(arguments.get("val_check_interval"), timedelta) and "timedelta" not in str(takes):
            raise Unsupported("This release does not validate by time.")
        searches = any(callback.name == "BatchSizeFinder" for callback in scenario.built_ins)
        if searches and not scenario.calls[0].train and not self._names_precisions:
            raise Unsupported("This release's search before an evaluation needs a Python before 3.11.")

    def _forget_warnings(self) -> None:
        """Have each warning given again.

        Lightning gives some warnings once in a process, so a verdict would depend on the scenarios before.
        """
        for given in _warning_caches(self._package, len(sys.modules)):
            given.clear()

    def precision_arguments(self, kit: Kit) -> dict[str, Any]:
        if self._names_precisions or not kit.scenario.precision:
            return super().precision_arguments(kit)
        return {"precision": 64 if kit.scenario.precision == "64-true" else "bf16"}

    def build(self, kit: Kit, owner: Owner, index: int = 0) -> Any:
        probe = kit.graft(owner, self.classes.owners[owner], index)
        if owner is Owner.CALLBACK and "callback_state" in inspect.signature(probe.on_load_checkpoint).parameters:  # type: ignore[attr-defined]
            probe = _with_returned_state(probe)
        if owner is Owner.MODULE and kit.scenario.steps == "dataloader_iter" and not self._evaluates_without_index:
            probe = _with_indexed_evaluation(probe)
        return probe("cpu") if owner is Owner.STRATEGY else probe()

    def profile_rows(self, profiler: Any) -> Iterable[tuple[str, int, float]]:
        return [(name, len(durations), sum(durations)) for name, durations in profiler.recorded_durations.items()]

    def subjects(self, row_name: str) -> tuple[str, ...]:
        same_name = [
            str(site) for site in REGISTRY.sites() if site.hook.name == row_name and not site.owner.is_component
        ]
        return super().subjects(row_name) or _PLAIN_ROWS.get(row_name, tuple(same_name))

    def _find(self, *places: str) -> Any:
        """Return the first of `module:name` that this release has, or `None`."""
        for module, _, name in (place.partition(":") for place in places):
            with suppress(ImportError, AttributeError):
                return getattr(importlib.import_module(f"{self._package}.{module}"), name)
        return None


class PyTorchLightningAdapter(LightningAdapter):
    packages = ("pytorch_lightning",)


@lru_cache(maxsize=1)
def _warning_caches(package: str, imported: int) -> list[set[str]]:
    """Return the sets in which Lightning remembers the warnings that it has given.

    The search takes as long as a short scenario, so it is repeated only when the number of modules has changed.
    """
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(package)]
    owners = [*modules, *(vars(module)["Closure"] for module in modules if "Closure" in vars(module))]
    return [given for owner in owners if isinstance(given := vars(owner).get("warning_cache"), set)]


def _without_shared_claims(profile: Profile) -> Profile:
    """Return the profile, in which a row that is named after a hook alone stands only for owners without a row."""
    owned = {subject for row in profile.rows if row.name.startswith("[") for subject in row.subjects}
    return Profile(
        rows=tuple(
            row if row.name.startswith("[") else row.model_copy(update={"subjects": tuple(set(row.subjects) - owned)})
            for row in profile.rows
        )
    )


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:
        return False


def _with_indexed_evaluation(probe: Any) -> type:
    """Return a subclass whose evaluation steps take `batch_idx` too, and ignore it.

    Some releases hand an evaluation step `batch_idx` beside `dataloader_iter`, whether or not it asks for that.
    """

    def indexed(step: Any) -> Any:
        return lambda self, dataloader_iter, batch_idx: step(self, dataloader_iter)

    steps = {name: getattr(probe, name) for name in ("validation_step", "test_step")}
    wanted = {name: step for name, step in steps.items() if "dataloader_iter" in inspect.signature(step).parameters}
    return type(probe.__name__, (probe,), {name: indexed(step) for name, step in wanted.items()})


def _with_returned_state(probe: Any) -> type:
    """Return a subclass whose `on_save_checkpoint` returns a state.

    Some releases call a callback's `on_load_checkpoint` only if its `on_save_checkpoint` returned state.
    """

    def on_save_checkpoint(self: Any, trainer: Any, pl_module: Any, checkpoint: Any) -> Any:
        probe.on_save_checkpoint(self, trainer, pl_module, checkpoint)
        return None if hasattr(probe, "state_dict") else {"saved": True}

    return type(probe.__name__, (probe,), {"on_save_checkpoint": on_save_checkpoint})
