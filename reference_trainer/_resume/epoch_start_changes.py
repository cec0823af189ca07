"""What `on_train_epoch_start` has frozen, put in eval mode or set on the trainer.

No `state_dict` holds that, and a resumed run does not call the hook again for the epochs that have begun.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from reference_trainer._base.eval_modes import EvalModes
from reference_trainer._base.settings import Settings

Values = dict[tuple[str, str], Any]
"""By attribute, and by the name of the parameter or submodule that has it."""


class EpochStartChanges:
    def __init__(self, module: nn.Module, settings: Settings, eval_modes: EvalModes, earlier: Values) -> None:
        """`earlier` are those from the same trainer's previous `fit`."""
        self.values = earlier
        self._module = module
        self._settings = settings
        self._eval_modes = eval_modes

    @contextmanager
    def noted(self) -> Iterator[None]:
        before = self._read()
        yield
        self.values |= {key: value for key, value in self._read().items() if before.get(key, value) != value}

    def state_dict(self) -> dict[str, Any]:
        """Only those that still hold: another hook may have changed them back."""
        now = self._read() if self.values else {}
        return {"switches": {key: value for key, value in self.values.items() if now.get(key) == value}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.values = dict(saved.get("switches", {}))
        for key, holder in self._holders().items():
            if key in self.values:
                setattr(holder, key[0], self.values[key])

    def _holders(self) -> dict[tuple[str, str], Any]:
        return {
            ("accumulate_grad_batches", ""): self._settings,
            **{("requires_grad", name): each for name, each in self._module.named_parameters()},
            **{("training", name): each for name, each in self._module.named_modules()},
        }

    def _read(self) -> Values:
        evaluating = self._eval_modes.before
        return {
            key: evaluating[id(each)][1] if id(each) in evaluating else getattr(each, key[0])
            for key, each in self._holders().items()
        }
