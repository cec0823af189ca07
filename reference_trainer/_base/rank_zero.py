"""Work that only the first process of a job should do."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _RankZeroOnly:
    """A decorator: on every other process, the function does nothing and returns `default`."""

    rank = int(os.environ.get("RANK") or 0)

    def __call__(
        self, fn: Callable[_Parameters, _Result], default: _Result | None = None
    ) -> Callable[_Parameters, _Result | None]:
        @functools.wraps(fn)
        def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result | None:
            return default if self.rank else fn(*args, **kwargs)

        return guarded


rank_zero_only = _RankZeroOnly()


@rank_zero_only
def rank_zero_info(message: Any, *args: Any) -> None:
    """Print `message`, filled in with `args` as the `logging` module would."""
    print(str(message) % args if args else message)


@rank_zero_only
def rank_zero_warn(message: str | Warning, category: type[Warning] | None = None, stacklevel: int = 3) -> None:
    warnings.warn(message, category, stacklevel=stacklevel)
