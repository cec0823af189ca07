"""What hooks have frozen, thawed, put in eval mode or set on the trainer since training began.

No `state_dict` holds that, and a resumed run does not go through those hooks again. Only the changes are saved, so a
program that sets its module up otherwise for the resumed run keeps what it has chosen.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reference_trainer._resume.owned_modules import owned_modules
from reference_trainer._session import Session
from reference_trainer.module import toggled_parameters

Key = tuple[str, str]
"""An attribute, and the name of the parameter or submodule that has it. The trainer and the module have no name."""
Values = dict[Key, Any]

_SETTINGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "limit_val_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "log_every_n_steps"),
)


class HookChanges:
    """Finds the changes by comparing with a baseline, and applies them again in a resumed run."""

    def __init__(self, session: Session, earlier: Values) -> None:
        """`earlier` are the changes of the same trainer's previous `fit`."""
        self._session = session
        self._changes = dict(earlier)
        """Those that are known from before `_baseline` was read."""
        self._at_train_start: Values = {}
        """What `on_train_start` has changed. A resumed run calls that hook again, and it may then choose otherwise."""
        self._baseline: Values = {}
        self._before_validation: Values | None = None
        self._at_end: Values | None = None
        self._is_resumed = False

    def begin(self) -> None:
        """Count changes from here on. The hooks so far run alike in a resumed run."""
        self._baseline = self.read()

    @contextmanager
    def train_start(self) -> Iterator[None]:
        """Surround `on_train_start`, which may take a resumed run for a fresh one and undo what has been restored."""
        before = self.read()
        self._changes = self._as_of(before)
        yield
        # A hook that does less than it did may act only at step 0. One that does something else has been changed.
        after = self.read()
        now = _differences(before, after)
        if not now.items() <= self._at_train_start.items():
            self._at_train_start = now
        if to_apply := self._at_train_start | (self._changes if self._is_resumed else {}):
            self._apply(to_apply)
            after = self.read()
        self._baseline = after

    @contextmanager
    def validating(self) -> Iterator[None]:
        self._before_validation = self.read()
        yield
        self._before_validation = None

    def freeze(self) -> None:
        """Keep the current values for later checkpoints.

        Training has ended. A module that is frozen now, to be used or saved, is not frozen for a resumed run.
        """
        self._at_end = self.read()

    def current(self) -> Values:
        """Return the changes for a checkpoint that is saved now."""
        if not self._baseline:
            return self._changes
        if self._at_end:
            return self._as_of(self._at_end)
        if self._session.position.validation_pending and self._before_validation:  # A resumed run validates again.
            return self._as_of(self._before_validation)
        return self._as_of(self.read())

    def state_dict(self) -> dict[str, Any]:
        return {"switches": self.current(), "switches_at_train_start": self._at_train_start}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._changes = dict(saved.get("switches", {}))
        self._at_train_start = dict(saved.get("switches_at_train_start", {}))
        self._is_resumed = True
        self._apply(self._changes)
        self._baseline = self.read()

    def read(self) -> Values:
        """Return every value as training has it, also during an evaluation or while an optimizer is toggled."""
        values = {key: getattr(holder, key[0]) for key, holder in self._holders()}
        before_evaluation = self._session.eval_modes.before
        toggled = set(map(id, toggled_parameters(self._session.module)))
        if not before_evaluation and not toggled:
            return values
        for key, holder in self._holders():
            if key[0] == "training" and id(holder) in before_evaluation:
                values[key] = before_evaluation[id(holder)][1]
            elif id(holder) in toggled:
                values[key] = True
        return values

    def _as_of(self, now: Values) -> Values:
        """Return the changes that hold `now`. Something other than a hook may have taken an earlier one back."""
        still_holding = {key: value for key, value in self._changes.items() if now.get(key) == value}
        return still_holding | _differences(self._baseline, now)

    def _apply(self, values: Values) -> None:
        if not values:
            return
        for key, holder in self._holders():
            if key in values and getattr(holder, key[0]) != values[key]:
                setattr(holder, key[0], values[key])

    def _holders(self) -> Iterator[tuple[Key, Any]]:
        """Yield each value's key, and the object that has it as an attribute."""
        for setting in _SETTINGS:
            yield (setting, ""), self._session.settings
        yield ("automatic_optimization", ""), self._session.module
        for name, module in owned_modules(self._session):
            yield ("training", name), module
            for parameter_name, parameter in module.named_parameters(name, recurse=False):
                yield ("requires_grad", parameter_name), parameter


def _differences(before: Values, after: Values) -> Values:
    """Return the values that have changed. Types count too: `1` batch and `1.0` of an epoch are different limits."""
    return {
        key: value
        for key, value in after.items()
        if key in before and (before[key] != value or type(before[key]) is not type(value))
    }
