"""The trainer's states, at the path where Lightning keeps them."""

from reference_trainer._base.states import RunningStage, TrainerFn, TrainerState, TrainerStatus

__all__ = ["RunningStage", "TrainerFn", "TrainerState", "TrainerStatus"]
