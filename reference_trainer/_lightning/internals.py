"""The few inner parts of Lightning's trainer and module that libraries are known to read."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

from reference_trainer._base.batches import move_to_device
from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Phase, Position
from reference_trainer.module import Module, session_of
from reference_trainer.trainer import Trainer
from reference_trainer.trainer.arguments import UNSUPPORTED

_LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps")


class _View:
    """Has the values that it is given. Anything else is refused by name, and so is an assignment."""

    def __init__(self, name: str, /, **values: Any) -> None:
        vars(self).update(values, _name=name)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`{self._describe(name)}` is not part of the reference trainer. Use `Trainer`'s own names."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise MisconfigurationException(f"`{self._describe(name)}` cannot be assigned in the reference trainer.")

    def _describe(self, name: str) -> str:
        return f"trainer.{vars(self).get('_name')}.{name}"


class _Loop(_View):
    """Its limits are the trainer's."""

    def __init__(self, name: str, trainer: Trainer, /, **values: Any) -> None:
        super().__init__(name, _trainer=trainer, **values, **{each: getattr(trainer, each) for each in _LIMITS})

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _LIMITS:
            super().__setattr__(name, value)
        setattr(vars(self)["_trainer"], name, value)
        vars(self)[name] = value


def _fit_loop(trainer: Trainer) -> _Loop:
    at = Position() if trainer.state.fn is None else session_of(trainer).position
    is_counted = at.phase is not Phase.IN_BATCH
    counts = {"batch_idx": at.batches - is_counted, "total_batch_idx": at.total_batches - is_counted}
    validation = "fit_loop.epoch_loop.val_loop"
    epoch_loop = _Loop(
        "fit_loop.epoch_loop",
        trainer,
        global_step=at.global_step,
        _batches_that_stepped=at.logger_step,
        val_loop=_View(validation, _data_source=_data_source(trainer, validation, "val")),
        **counts,
    )
    source = _data_source(trainer, "fit_loop", "train")
    return _Loop("fit_loop", trainer, epoch_loop=epoch_loop, _data_source=source, **counts)


def _data_source(trainer: Trainer, loop: str, stage: str) -> _View:
    def is_defined() -> bool:
        return trainer.state.fn is not None and session_of(trainer).loaders.has(stage)

    return _View(f"{loop}._data_source", is_defined=is_defined)


def _accelerator_connector(trainer: Trainer) -> _View:
    return _View("_accelerator_connector", is_distributed=trainer.world_size > 1, strategy=trainer.strategy)


def add_internals(lightning_module: type) -> None:
    """`lightning_module` is Lightning's own class, whose exporters need nothing of its trainer."""
    added: dict[type, dict[str, Any]] = {
        Trainer: {"fit_loop": property(_fit_loop), "_accelerator_connector": property(_accelerator_connector)},
        Module: {
            **{name: vars(lightning_module)[name] for name in ("to_onnx", "to_torchscript")},
            "_on_before_batch_transfer": _unchanged,
            "_apply_batch_transfer_handler": _on_device,
        },
    }
    for kind, members in added.items():
        for name, member in members.items():
            setattr(kind, name, member)
    _show_lightnings_arguments()


def _show_lightnings_arguments() -> None:
    """`LightningCLI` makes an option of each argument, and writes each to its YAML file, where a registry cannot go."""
    signature = inspect.signature(Trainer.__init__)
    shown = {name: each for name, each in signature.parameters.items() if name not in ("registry", "unsupported")}
    for name, default in UNSUPPORTED.items():
        kind = str | None if default is None else type(default)
        shown[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
    vars(Trainer.__init__)["__signature__"] = signature.replace(parameters=list(shown.values()))


def _unchanged(module: Module, batch: Any, dataloader_idx: int = 0) -> Any:
    return batch


def _on_device(module: Module, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
    return move_to_device(batch, device or module.device)
