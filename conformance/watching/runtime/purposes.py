"""Tells what a model's call without gradients is for.

Evaluation, a rollout and a teacher's pass make the same calls of torch. Where no loader shows which it is, only the
program's own words do: the names of the running functions, and those in the statement that calls the model.
"""

import os
import re
from enum import Enum, auto
from functools import lru_cache

from spec.profiling.stacks import StackEntry, own_calls
from spec.profiling.statements import Statements, statements_of

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z](?![A-Za-z])")
_EVALUATING = re.compile(r"eval\w*|val|valid\w*|test|testing|estimate|accuracy|perplexity|inference")
_ACTING = re.compile(
    r"act|actions?|actor|agent|critic|policy|obs|observations?|states?|env|envs|episodes?|rollouts?|rewards?"
    r"|generate|generation|completions?|teacher|pseudo"
)
_HELD_OUT = re.compile(r"val|valid|validation|test|eval")
_DATA = re.compile(r"[xy]s?|data|inputs?|features?|images?|batch|pred\w*|out|outputs?|logits|scores|loss")
_SELECTION = re.compile(r"masks?|idxs?|index|indices|nodes|nids?")
_UNPADDED = re.compile(r"(?i)valid_?(\w+_)?masks?$")
_GUIDING = re.compile(r"teacher|ref|reference|oracle")


class Purpose(Enum):
    EVALUATION = auto()
    TRAINING = auto()
    """A rollout, generation, or the making of targets."""
    UNKNOWN = auto()


def stated_purpose() -> Purpose:
    """Return what the names on this thread's stack say of the model's call that is about to begin."""
    calls = [call for call in own_calls() if call.is_users]
    if not calls:
        return Purpose.UNKNOWN
    functions = []
    for call in calls:
        if _is_around_training(call):
            break
        functions.append(call.code.co_name)
    if any(_says(_EVALUATING, name) for name in functions):
        return Purpose.EVALUATION
    names = list(functions)
    for call in calls[: max(1, len(functions))]:
        if statement := statements_of(call.code).at(call.offset):
            names += [*statement.uses, *statement.assigns]
    if any(_says(_ACTING, name) for name in names):
        return Purpose.TRAINING
    return Purpose.UNKNOWN


def is_named_evaluation() -> bool:
    """Return whether the names around a model's call speak of evaluation.

    They are those of the running functions, one such as `x_test` in the statement, or one such as `test_mask` that the
    result goes on to meet.
    """
    names, _ = _names_at_call()
    if any(_says(_ACTING, name) for name in names):
        return False  # A policy's `evaluate` scores the actions that it is trained on.
    if any(_says(_HELD_OUT, name) and _says(_DATA, name) for name in names):
        return True
    call = _users_call()
    if call is not None and _meets_a_held_out_selection(statements_of(call.code), call.offset):
        return True
    return stated_purpose() is Purpose.EVALUATION


@lru_cache(maxsize=64)
def _meets_a_held_out_selection(statements: Statements, offset: int) -> bool:
    """Return whether a call's result, or what is made from it, is used with a name such as `idx_val`.

    That is how a network over a whole graph is scored. A result that goes on to a `backward` does not count.
    """
    derived: set[str] = set()
    beside: set[str] = set()
    for statement in statements.all:
        if offset in statement.offsets or not derived.isdisjoint(statement.uses):
            derived |= statement.assigns
            beside |= statement.uses
        else:
            derived -= statement.assigns
    return ".backward" not in beside and any(map(_names_a_held_out_selection, beside))


def _names_a_held_out_selection(name: str) -> bool:
    """Return whether a name is like `test_mask`. A `valid_mask` mostly tells real entries from padding."""
    return _says(_HELD_OUT, name) and _says(_SELECTION, name) and not _UNPADDED.search(name)


def is_named_teacher() -> bool:
    """Return whether the model that is being called, or its result, has a teacher's name."""
    names, arguments = _names_at_call()
    return any(map(names_a_teacher, names - arguments))


def names_a_teacher(name: str) -> bool:
    return _says(_GUIDING, name)


def _names_at_call() -> tuple[frozenset[str], frozenset[str]]:
    """Return the names in the user's running statement, and those of them in the running call's arguments."""
    call = _users_call()
    if call is None or (statement := statements_of(call.code).at(call.offset)) is None:
        return frozenset(), frozenset()
    return statement.uses | statement.assigns, statements_of(call.code).arguments_at(call.offset)


def _users_call() -> StackEntry | None:
    return next((call for call in own_calls() if call.is_users), None)


def _is_around_training(call: StackEntry) -> bool:
    """Return whether a function holds the training too, so that its name says nothing of this call."""
    code = call.code
    is_a_test = code.co_name.startswith("test_") and os.path.basename(code.co_filename).startswith("test_")
    return is_a_test or code.co_name == "<module>" or "train" in code.co_name or "backward" in code.co_names


@lru_cache(maxsize=1024)
def _says(vocabulary: re.Pattern[str], name: str) -> bool:
    return any(vocabulary.fullmatch(word.lower()) for word in _WORD.findall(name))
