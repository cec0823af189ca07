"""Work that only the first process of a job should do."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from reference_trainer._base import slurm
from reference_trainer._base.after_import import after_import

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_UTILITIES = "lightning_utilities.core.rank_zero"


def _launchers_rank() -> int:
    """Return the rank that the launcher's variables give this process.

    Under `srun torchrun`, a task is a node. Under `srun` alone, `RANK` is at most what the batch script has set.
    """
    if slurm.is_task() and "LOCAL_WORLD_SIZE" not in os.environ:
        return slurm.number("SLURM_PROCID")
    return int(os.environ.get("RANK") or 0)


class _RankZeroOnly:
    """A decorator: on every other process, the function does nothing and returns `default`."""

    rank = _launchers_rank()

    def __call__(
        self, fn: Callable[_Parameters, _Result], default: _Result | None = None
    ) -> Callable[_Parameters, _Result | None]:
        @functools.wraps(fn)
        def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result | None:
            return default if self.rank else fn(*args, **kwargs)

        return guarded


rank_zero_only = _RankZeroOnly()


def set_rank(rank: int) -> None:
    rank_zero_only.rank = rank
    if _UTILITIES in sys.modules:
        sys.modules[_UTILITIES].rank_zero_only.rank = rank


def _give_first_rank(utilities: ModuleType) -> None:
    """Tell `lightning_utilities` the rank.

    `lightning_utilities` has a decorator of its own, which fails until a trainer's package has told it the rank.
    """
    vars(utilities.rank_zero_only).setdefault("rank", rank_zero_only.rank)


after_import(_UTILITIES, _give_first_rank)


@rank_zero_only
def rank_zero_info(message: Any, *args: Any) -> None:
    """Print `message`, filled in with `args` as the `logging` module would."""
    print(str(message) % args if args else message)


@rank_zero_only
def rank_zero_warn(message: str | Warning, category: type[Warning] | None = None, stacklevel: int = 3) -> None:
    warnings.warn(message, category, stacklevel=stacklevel)
