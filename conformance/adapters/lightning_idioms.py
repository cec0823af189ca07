"""Carries out a scenario's `Idioms` on a trainer with Lightning's API."""

import inspect
import time
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch

from conformance.kit import Kit
from conformance.probes.batches import identify
from conformance.scenario.idioms import Idioms

_Method = Callable[..., Any]


def adapt_module(module: Any, idioms: Idioms, kit: Kit) -> None:
    """Change the module, whose class no other has."""
    probe = type(module)
    set_attributes(module, idioms)
    if idioms.makes_folder:
        (kit.folder / "kept" / kit.scenario.calls[0].subfolder).mkdir(parents=True, exist_ok=True)
    probe.training_step = _training_step(probe.training_step, idioms, kit)
    probe.configure_optimizers = _configure_optimizers(probe.configure_optimizers, idioms, kit)
    if idioms.step_returns:
        probe.on_train_batch_end = _reading_outputs(probe.on_train_batch_end, kit)
    if idioms.without_index:
        setattr(probe, idioms.without_index, _without_index(getattr(probe, idioms.without_index)))


def set_attributes(owner: Any, idioms: Idioms) -> None:
    for name, value in (idioms.attributes or {}).items():
        setattr(owner, name, value)


def _training_step(step: _Method, idioms: Idioms, kit: Kit) -> _Method:
    """Wrap the step so that it waits, logs, takes a second batch and returns as the idioms say."""
    taken = 0

    @wraps(step)
    def changed(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal taken
        outputs = step(self, batch, *args, **kwargs)
        if idioms.first_step_seconds:
            kit.read("clock", time.monotonic())
            time.sleep(0 if taken else idioms.first_step_seconds)
        if idioms.logs:
            self.log("extra", float(args[0]), batch_size=1, **idioms.logs[taken % len(idioms.logs)])
        if idioms.takes_two:
            kit.read("second batch", identify(next(batch, None)))
        taken += 1
        if not idioms.step_returns:
            return outputs
        loss = outputs.get("loss", kit.network.weight.sum())
        kit.read("returned loss", loss.item())
        kinds = {"tensor": loss, "dict": {"loss": loss, "note": 7}, "no loss": {"note": 7}, "text": "done"}
        return kinds.get(idioms.step_returns)

    return changed


def _reading_outputs(hook: _Method, kit: Kit) -> _Method:
    """Wrap `on_train_batch_end` so that it notes the outputs that it gets."""

    @wraps(hook)
    def reading(self: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        named = outputs if isinstance(outputs, Mapping) else {"loss": outputs}
        kit.read("outputs", {name: float(value) for name, value in named.items() if value not in (None, [])})
        kit.read("outputs have a graph", any(getattr(value, "requires_grad", False) for value in named.values()))
        return hook(self, outputs, *args, **kwargs)

    return reading


def _configure_optimizers(configure: _Method, idioms: Idioms, kit: Kit) -> _Method:
    """Wrap the hook so that it returns the optimizers and the schedule that the idioms say."""

    @wraps(configure)
    def changed(self: Any) -> Any:
        configured = configure(self)
        if idioms.schedule:
            configured["lr_scheduler"] |= idioms.schedule
        if idioms.optimizers == "two":
            return [configured, torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=kit.learning_rate / 4)]
        if idioms.optimizers == "no momentum":
            return torch.optim.Adagrad(self.parameters(), lr=kit.learning_rate)
        if idioms.optimizers:
            head, body = configured.param_groups
            head["name"] = "head"
            body["name"] = "head" if idioms.optimizers == "same names" else "body"
        return configured

    return changed


def _without_index(hook: _Method) -> _Method:
    """Return the hook with a signature that has no `dataloader_idx`."""
    parameters = inspect.signature(hook).parameters.values()
    signature = inspect.Signature([parameter for parameter in parameters if parameter.name != "dataloader_idx"])

    def changed(*args: Any, **kwargs: Any) -> Any:
        signature.bind(*args, **kwargs)
        return hook(*args, **kwargs)

    changed.__signature__ = signature  # type: ignore[attr-defined]
    return changed


def second_logger(base: Any, kit: Kit) -> Any:
    """Return a logger whose rows and checkpoints become readings, apart from the first logger's."""

    class Second(base):  # type: ignore[misc]
        name = "second"
        version = 0
        experiment = None

        def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
            kit.read("second logger's row", (step, {name: float(value) for name, value in metrics.items()}))

        def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
            pass

        def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
            kit.read("checkpoint that the second logger is told of", str(checkpoint_callback.best_model_path))

    return Second()
