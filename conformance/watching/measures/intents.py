"""What a program's own names say that it sets out to do.

Some sound methods make the very calls of a mistake. Where the program names such a method, the finding is a note.
"""

from dataclasses import dataclass
from enum import Enum, auto

from conformance.watching.events import Event


class Intent(Enum):
    ADAPTING = auto()
    """To test samples."""
    BOOTSTRAP = auto()
    EXPORTING = auto()
    """The weights leave the program in a form that is no state dict."""
    FOLDING = auto()
    """Batch statistics move into the weights."""
    NEW_SCHEDULE = auto()
    OVERFITTING = auto()
    PSEUDO_LABELS = auto()
    RANKING = auto()
    SEPARATE_RUNS = auto()
    """Each rank has a fold, a trial or a setting of its own."""
    SHARED_PROMPTS = auto()


@dataclass(frozen=True, slots=True)
class IntentNamed(Event):
    """The user's functions that train have this `name` for the `intent`."""

    intent: Intent
    name: str
