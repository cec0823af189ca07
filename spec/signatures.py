"""Reads the signature of a user's function without evaluating its annotations."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

# From Python 3.14 on, `inspect.signature` evaluates annotations, and fails on a name that is imported only for type
# checking. In this format such a name stays a `ForwardRef`.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _OPTIONS: dict[str, Any] = {}


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return `inspect.signature(function)`, also where its annotations name something that does not exist."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_OPTIONS)
