"""The rarer ways in which a Lightning program is written and set up."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Idioms:
    """With this, the adapter also reads the console, and after each call all that a user can look up."""

    trainer: dict[str, Any] | None = field(default=None, hash=False)
    """Further arguments of the trainer."""
    attributes: dict[str, Any] | None = field(default=None, hash=False)
    """Set on the module, and on the datamodule."""
    step_returns: Literal["tensor", "dict", "nothing", "no loss", "text"] | None = None
    """What the training step returns. The first two hold its loss."""
    logs: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    """Each training step logs its `batch_idx` as `extra`, with the next of these options."""
    optimizers: Literal["two", "named groups", "same names", "no momentum"] | None = None
    """A second one of the first's class; groups that are named `head` and `body`, or both `head`; or Adagrad."""
    schedule: dict[str, Any] | None = field(default=None, hash=False)
    """Further entries of the scheduler's dict."""
    makes_folder: bool = False
    """The program makes the folder for its checkpoints before the trainer can."""
    second_logger: bool = False
    takes_two: bool = False
    """A step takes a second batch from its `dataloader_iter`, if there is one."""
    first_step_seconds: float = 0.0
    without_index: str | None = None
    """This hook of the module takes no `dataloader_idx`."""
    writes_by: str = "batch_and_epoch"
    """The interval of the prediction writer."""
