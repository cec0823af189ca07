"""What a program's own names say that it sets out to do.

Some sound methods make the very calls of a mistake. Where the program names such a method, the finding is a note.
"""

import re
from dataclasses import dataclass
from enum import Enum

from conformance.watching.events import Event

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|\W")


def _as_whole_words(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({words})(?![a-z])")


class Intent(Enum):
    """Each has the words that count in any name, and those that count only in that of the function or class at work."""

    ADAPTING = r"test_time_(adapt|train)\w*|disable_dropout|dropout_off|without_dropout", r"adapt|tta|ttt|tent|memo"
    EXPORTING = r"onnx|savez|parameters_to_vector|jit", ""
    FOLDING = r"(fold|fuse)[a-z]*_(conv_)?(bn|batch_?norm)s?", ""
    NEW_SCHEDULE = r"re_?warm\w*|second_warm\w*|continued_pre_?train\w*", r"cool_?down|decay_(phase|stage|branch)"
    OVERFITTING = r"overfit(ting)?", r"sanity|smoke"
    PSEUDO_LABELS = r"pseudo\w*|self_train\w*|membership|transductive", ""
    RANDOM_LAYERS = r"reservoir|echo_state|esn|elm|rnd_(target|net\w*|model)|random_(features?|projection|prior)", "rnd"
    RANKING = r"list_?net|list_?wise|list_?mle", ""
    RESAMPLING = (
        r"bootstrap\w*|bagging|bagged|(over|re)_?sampl\w*|balanced",
        r"replacement|poisson|two_stream|weighted|imbalanced",
    )
    SEPARATE_RUNS = r"k?folds?|trials?|sweep|ensemble", ""
    SHARED_PROMPTS = r"grpo|num_generations|rollouts?", ""

    def __init__(self, anywhere: str, at_work: str) -> None:
        self._anywhere = _as_whole_words(anywhere)
        self._at_work = _as_whole_words(f"{anywhere}|{at_work}" if at_work else anywhere)

    def is_named_by(self, name: str, *, is_at_work: bool = False) -> bool:
        pattern = self._at_work if is_at_work else self._anywhere
        return pattern.search(_WORD_START.sub("_", name).lower()) is not None


@dataclass(frozen=True, slots=True)
class IntentNamed(Event):
    """The user's functions that train have this `name` for the `intent`."""

    intent: Intent
    name: str
