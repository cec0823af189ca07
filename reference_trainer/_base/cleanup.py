"""Cleans up after an error without hiding it."""

import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def on_leaving(stack: ExitStack, action: Callable[..., Any], *args: Any) -> None:
    """`stack.callback`, except that a failure does not replace an error that is already on its way out."""

    def leave(kind: object, error: BaseException | None, trace: object) -> None:
        try:
            action(*args)
        except Exception as failure:
            if error is None:
                raise
            noting(error, [failure])

    stack.push(leave)


def noting(error: BaseException, later: list[Exception]) -> BaseException:
    """Return `error`, with the failures from cleaning up in its notes. As the cause, it is the one to raise."""
    for failure in later:
        if failure is not error:
            note = "Cleaning up failed too:\n" + "".join(traceback.format_exception(failure, chain=False))
            error.add_note(note)
            if isinstance(error, SystemExit):  # Python prints nothing of it.
                print(note, file=sys.stderr)
    return error
