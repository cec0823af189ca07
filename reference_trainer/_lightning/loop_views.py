"""The few parts of Lightning's loops and connectors that libraries are known to use, as views of our trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.position import Phase, Position
from reference_trainer.module import session_of
from reference_trainer.trainer import Trainer

_LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps")


class _Value(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None


class _View:
    """Gives a dict's entries as attributes: a `_Value` is read each time, and a dict gives another view.

    Any other name is refused, and so is an assignment to anything but a `_Value` with a `write`.
    """

    def __init__(self, name: str, entries: Mapping[str, Any]) -> None:
        vars(self).update(_name=name, _entries=entries)

    def __getattr__(self, name: str) -> Any:
        path, entry = f"{vars(self).get('_name')}.{name}", vars(self).get("_entries", {}).get(name)
        if entry is None:
            raise AttributeError(f"`{path}` is not part of the reference trainer. Use `Trainer`'s own names.")
        if isinstance(entry, Mapping):
            return _View(path, entry)
        return entry.read() if isinstance(entry, _Value) else entry

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(entry := self._entries.get(name), _Value) or entry.write is None:
            _refuse_assignment(f"{self._name}.{name}")
        entry.write(value)


def _refuse_assignment(path: str) -> NoReturn:
    raise MisconfigurationException(
        f"`{path}` cannot be given that value in the reference trainer. To go on from a step, pass `ckpt_path`."
    )


def _fit_loop(trainer: Trainer) -> _View:
    def at() -> Position:
        return Position() if trainer.state.fn is None else session_of(trainer).position

    def begun(batches: int) -> int:
        return batches + (at().phase is Phase.IN_BATCH)

    def begun_epochs() -> int:
        return at().epoch + (at().phase not in (Phase.BEFORE_EPOCH, Phase.EPOCH_ENDED))

    def manual_steps() -> int:
        return 0 if getattr(trainer.lightning_module, "automatic_optimization", True) else trainer.global_step

    def count_manual_steps(total: int) -> None:
        """Programs that step the raw optimizers move `global_step` on in this way."""
        if total < manual_steps() or getattr(trainer.lightning_module, "automatic_optimization", True):
            _refuse_assignment("trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed")
        for _ in range(total - manual_steps()):
            at().count_manual_step()

    in_both = {
        **{name: _Value(partial(getattr, trainer, name), partial(setattr, trainer, name)) for name in _LIMITS},
        "batch_idx": _Value(lambda: begun(at().batches) - 1),
        "total_batch_idx": _Value(lambda: begun(at().total_batches) - 1),
        "_should_accumulate": lambda: not at().closes_window,
    }
    epoch_loop = {
        "global_step": _Value(lambda: trainer.global_step),
        "_batches_that_stepped": _Value(lambda: at().logger_step),
        "batch_progress": {
            "current": {"ready": _Value(lambda: begun(at().batches)), "processed": _Value(lambda: at().batches)},
            "total": {
                "ready": _Value(lambda: begun(at().total_batches)),
                "processed": _Value(lambda: at().total_batches),
            },
            "is_last_batch": _Value(lambda: trainer.is_last_batch),
        },
        "manual_optimization": {
            "optim_step_progress": {"total": {"completed": _Value(manual_steps, count_manual_steps)}}
        },
        "val_loop": {"_data_source": _data_source(trainer, "val")},
    }
    epochs = {"ready": _Value(begun_epochs), **dict.fromkeys(("processed", "completed"), _Value(lambda: at().epoch))}
    fit_loop = {
        "epoch_loop": in_both | epoch_loop,
        "epoch_progress": {"current": epochs, "total": epochs},
        "setup_data": trainer._load_training_data,  # noqa: SLF001
        "_data_source": _data_source(trainer, "train"),
    }
    return _View("trainer.fit_loop", in_both | fit_loop)


def _data_source(trainer: Trainer, stage: str) -> dict[str, Any]:
    def is_defined() -> bool:
        return trainer.state.fn is not None and session_of(trainer).loaders.has(stage)

    def dataloader() -> Any:
        given, hook = session_of(trainer).loaders.given, f"{stage}_dataloader"
        return given[hook] if hook in given else getattr(trainer.hooks, hook)()

    return {"is_defined": is_defined, "dataloader": dataloader}


def _accelerator_connector(trainer: Trainer) -> _View:
    entries = {
        "is_distributed": trainer.world_size > 1,
        "strategy": trainer.strategy,
        "_parallel_devices": trainer.strategy.parallel_devices,
    }
    return _View("trainer._accelerator_connector", entries)


def add_loop_views() -> None:
    for name, read in {"fit_loop": _fit_loop, "_accelerator_connector": _accelerator_connector}.items():
        setattr(Trainer, name, getattr(Trainer, name).getter(read))  # An assignment is still refused by name.
