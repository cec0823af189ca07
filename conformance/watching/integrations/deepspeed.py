"""DeepSpeed's engine. It replaces the optimizer's parameters with flat shards, and clears the gradients itself."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from conformance.watching.integration import Integration
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.static import attributes_of, is_a
from conformance.watching.sensors.engines import EngineLayout
from conformance.watching.sensors.models import all_parameters, children_of
from conformance.watching.sensors.updaters import Step, Tracked

_REASON = "DeepSpeed moves gradients and parameters into buffers of its own, and clears the gradients itself."


class DeepSpeed(Integration):
    modules = ("deepspeed.runtime.engine",)
    packages = ("deepspeed",)

    def attach(self, module: ModuleType) -> None:
        self._engine_class: type = module.DeepSpeedEngine
        self.context.patcher.wrap(self._engine_class, "__init__", lambda args, _: args, self._engine_made)
        self.context.patcher.wrap(self._engine_class, "_take_model_step", self._before_step, self._after_step)

    def unwrap(self, module: torch.nn.Module) -> torch.nn.Module | None:
        return dict(children_of(module)).get("module") if is_a(module, self._engine_class) else None

    def describe(self, modules: Iterable[torch.nn.Module], layout: EngineLayout) -> None:
        for module in modules:
            if is_a(module, self._engine_class):
                self._claim(module)
                settings = attributes_of(module)
                layout.is_sharded |= settings.get("optimizer") is not settings.get("basic_optimizer")
                layout.is_data_parallel |= settings.get("dp_world_size") == torch.distributed.get_world_size()

    def _engine_made(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None:
            self._claim(args[0])

    def _claim(self, engine: Any) -> Tracked | None:
        """Return the record of the engine's optimizer, which from now on stands for the engine's updates."""
        optimizer = attributes_of(engine).get("basic_optimizer")
        if optimizer is None:
            return None
        tracked = self.sensors.optimizers.add(optimizer)
        if not tracked.is_engines:
            parameters = all_parameters(engine)
            self.sensors.optimizers.give_to_engine(optimizer, parameters, _REASON)
        return tracked

    def _before_step(self, args: Arguments, _: object) -> Step | None:
        optimizers = self.sensors.optimizers
        tracked = self._claim(args[0])
        return None if tracked is None or optimizers.is_stepping else optimizers.begin_step(tracked)

    def _after_step(self, step: Step, _: object, error: BaseException | None) -> None:
        # One update may be several steps of the optimizer, on one shard each. After an overflow it is none.
        if error is None and step.has_inner_step:
            self.sensors.optimizers.end_step()
        else:
            self.sensors.optimizers.skip_step()
