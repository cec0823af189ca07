"""What `on_train_epoch_start` has frozen, put in eval mode or set on the trainer.

No `state_dict` holds that, and a resumed run does not call the hook again for the epochs that have begun.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reference_trainer.trainer.entry_point import Run

Switches = dict[tuple[str, str], Any]
"""Values by attribute, and by the name of the parameter or submodule that has it."""


@contextmanager
def noted(run: Run) -> Iterator[None]:
    before = _read(run)
    yield
    run.trainer._switches.update({key: value for key, value in _read(run).items() if before.get(key, value) != value})


def gather(run: Run) -> Switches:
    """Only those that still hold: another hook may have switched them back."""
    now = _read(run) if run.trainer._switches else {}
    return {key: value for key, value in run.trainer._switches.items() if now.get(key) == value}


def restore(run: Run, saved: Switches) -> None:
    run.trainer._switches = dict(saved)
    for key, holder in _holders(run).items():
        if key in saved:
            setattr(holder, key[0], saved[key])


def _holders(run: Run) -> dict[tuple[str, str], Any]:
    return {
        ("accumulate_grad_batches", ""): run.trainer,
        **{("requires_grad", name): each for name, each in run.module.named_parameters()},
        **{("training", name): each for name, each in run.module.named_modules()},
    }


def _read(run: Run) -> Switches:
    outside_validation = {id(module): training for module, training in run.modes}
    return {key: outside_validation.get(id(each), getattr(each, key[0])) for key, each in _holders(run).items()}
