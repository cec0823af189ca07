"""Holds back passes in training mode that may prepare a model, until it shows what they were for."""

from conformance.watching.bounds import forget_oldest
from conformance.watching.checks._evaluation import Evaluation
from conformance.watching.events import PassEnd

_MOST_BEFORE_TRAINING = 3


class PreparingPasses:
    """Each method that returns passes gives up those that have turned out to be evaluations."""

    def __init__(self) -> None:
        self._trained_sources: dict[int, None] = {}
        self._held_out_sources: dict[int, None] = {}
        self._before_training: list[Evaluation] = []
        """These calibrate or fill a memory bank, if their samples turn out to be the training set."""
        self._measuring: Evaluation | None = None
        """A pass that may have measured batch statistics, for an evaluation in eval mode."""

    @property
    def waiting(self) -> list[Evaluation]:
        return [*self._before_training, *filter(None, [self._measuring])]

    def note_training(self, source: int) -> None:
        self._trained_sources[source] = None
        forget_oldest(self._trained_sources)

    def note_held_out(self, source: int) -> None:
        self._held_out_sources[source] = None
        forget_oldest(self._held_out_sources)

    def note_call_in_eval_mode(self, source: int | None) -> list[Evaluation]:
        """Excuse a pass that has measured statistics, unless it took them from another held-out set than this."""
        measuring = self._measuring
        self._measuring = None
        if measuring is None or source in (None, measuring.source) or measuring.source in self._trained_sources:
            return []
        return [measuring] if measuring.source in self._held_out_sources else []

    def offer(self, suspect: Evaluation, end: PassEnd, *, has_trained: bool) -> list[Evaluation]:
        if not has_trained and end.loader.stage is None and len(self._before_training) < _MOST_BEFORE_TRAINING:
            self._before_training.append(suspect)
            return []
        is_of_training_set = suspect.source in self._trained_sources
        if not (suspect.gathers_statistics and (is_of_training_set or suspect.was_asked_for)):
            return [suspect]
        # Statistics that no evaluation uses may be meant for a file. And nobody scores just a part of the training set.
        suspect.may_be_meant |= is_of_training_set and (suspect.was_asked_for or not end.is_complete)
        earlier = self._measuring
        self._measuring = suspect
        return [] if earlier is None or earlier.source in self._trained_sources else [earlier]

    def release(self, trained_source: int | None) -> list[Evaluation]:
        """Give up all, since an update on a batch of this source has come, or the run's end."""
        due = [suspect for suspect in self._before_training if suspect.source != trained_source]
        due += filter(None, [self._measuring])
        self._before_training = []
        self._measuring = None
        return due
