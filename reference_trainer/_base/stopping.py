"""When `fit` has trained enough."""

import math
from dataclasses import dataclass

from reference_trainer._base.position import Position
from reference_trainer._base.ranks import OneRank
from reference_trainer._base.settings import Settings
from reference_trainer._base.stop_requests import StopRequests


@dataclass
class Stopping:
    """Holds the position against the trainer's limits and the requests to stop."""

    settings: Settings
    position: Position
    requests: StopRequests
    ranks: OneRank
    counts_epochs: bool = True
    """A trial takes as many epochs as its steps need, while the module still sees the run's `max_epochs`."""
    is_finished: bool = False
    """Set for a `fit` that had ended, for whatever reason, before its SLURM job was requeued."""

    def is_granted(self) -> bool:
        """Whether a stop has been asked for, and `min_epochs` and `min_steps` allow it."""
        settings = self.settings
        position = self.position
        return (
            self.requests.agreed
            and position.epoch >= (settings.min_epochs or 0)
            and position.global_step >= (settings.min_steps or 0)
        )

    def is_due(self) -> bool:
        """Whether to train on no further batch: `max_steps` is reached, or a stop is granted."""
        return 0 <= self.settings.max_steps <= self.position.global_step or (self.requests.any and self.is_granted())

    def fit_is_over(self) -> bool:
        """Whether to run no further epoch. The ranks meet here, so all of them have to ask."""
        self.ranks.agree_on_stopping()
        has_all_epochs = self.counts_epochs and 0 <= self.settings.epoch_limit <= self.position.epoch
        # A checkpoint from the last step leaves its validation and the end of its epoch to the resumed run.
        return self.is_finished or has_all_epochs or (self.is_due() and not self.position.is_inside_epoch)

    def last_reachable_batch(self) -> float:
        """Return how many batches into this epoch `max_steps` lets automatic optimization come."""
        if self.settings.max_steps < 0:
            return math.inf
        window = self.settings.accumulate_grad_batches
        steps_in_epoch = self.position.batches // window
        steps_left = self.settings.max_steps - self.position.global_step
        return (steps_in_epoch + steps_left) * window
