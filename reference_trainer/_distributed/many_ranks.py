"""What the loops ask of the job's processes, answered by meetings of all of them."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from reference_trainer._base.ranks import Fetch, OneRank
from reference_trainer._base.signals import Signals
from reference_trainer._base.stop_requests import StopRequests
from reference_trainer._data.combined import END
from reference_trainer._data.loader_pass import LoaderPass
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.layout import Layout
from reference_trainer._distributed.metrics import SharedMetrics
from reference_trainer._distributed.parallelism import Parallelism
from reference_trainer._distributed.samplers import shard
from reference_trainer._metrics.store import MetricStore
from reference_trainer.profilers import PassThroughProfiler, Profiler, SimpleProfiler

_Value = TypeVar("_Value")

# What a rank says about the batch that it has tried to fetch. The lowest answer counts.
_ENDED = 0
_LAST = 1
_MORE = 2
_ANSWERS = 4
"""Every answer is below this, so one number can carry both an answer and a signal's number."""
_UNEQUAL = (
    "The ranks' training loaders differ in length, so the epoch ends with the shortest, and batches are left out."
)


class RankParts(NamedTuple):
    """The parts of an entry point that the ranks have to agree on, or report to."""

    signals: Signals
    stop_requests: StopRequests
    metrics: MetricStore
    hooks: Dispatcher
    profiler: Profiler


class ManyRanks(OneRank):
    """One of several ranks.

    `join` makes the ranks meet, and gives their group. `call` names the entry point.
    """

    _group: HostGroup

    def __init__(
        self, layout: Layout, join: Callable[[], HostGroup], parallelism: Parallelism, call: str, parts: RankParts
    ) -> None:
        super().__init__(parts.signals)
        self.rank = layout.rank
        self.size = layout.size
        self._local_rank = layout.local_rank
        self.data_rank = layout.rank // parallelism.peers
        self.data_size = layout.size // parallelism.peers
        self._join = join
        self._parallelism = parallelism
        self._call = call
        self._stop_requests = parts.stop_requests
        self._metrics = parts.metrics
        self._registry = parts.hooks.registry
        self._profiler = parts.profiler

    @contextmanager
    def joined(self) -> Iterator[None]:
        group = self._group = self._join()
        profiler = self._profiler
        has_gloo = "gloo" in torch.distributed.get_backend()  # Its threads write to tensors.
        self.allows_inference_mode = self._parallelism.allows_inference_mode and not has_gloo
        self._metrics.share_through(SharedMetrics(group, self._metrics, self._parallelism, self._registry))
        with group.watched():
            profiler.join_ranks(self.rank, self._local_rank)
            # Only if every rank has a profiler may they meet for its sake.
            is_profiled = all(group.meet(self._call, type(profiler) is not PassThroughProfiler))
            with self._parallelism.in_group(group, profiler, is_profiled=is_profiled), group.timed_by(profiler):
                try:
                    yield
                except SystemExit as stop:
                    # The first to exit has the launcher end the others.
                    if self._is_orderly(stop) and not group.failed:
                        group.meet("a barrier (exiting)")
                    raise
            is_compared = isinstance(profiler, SimpleProfiler) and self.size > 1
            occasion = f"the end of {self._call}"
            if all(group.meet(occasion, is_compared)):
                assert isinstance(profiler, SimpleProfiler)
                profiler.describe_ranks(group.gather(occasion, profiler.snapshot()))

    def _is_orderly(self, error: BaseException) -> bool:
        """Whether this is the exit that all ranks take for a signal. If so, the group learns that it is no failure."""
        if is_orderly := error is self._signals.orderly_exit:
            self._group.expect_exit(error)
        return is_orderly

    def fail(self, error: BaseException) -> None:
        if not self._is_orderly(error):
            self._group.fail(error)

    def together(self, occasion: str) -> AbstractContextManager[None]:
        return nullcontext() if self._group.failed else self._group.together(occasion)

    def from_first(self, occasion: str, value: _Value) -> _Value:
        return value if self._group.failed else self._group.broadcast(occasion, value)

    def on_any(self, occasion: str, flag: bool) -> bool:
        return any(self._group.meet(occasion, flag))

    def agree_on_stopping(self) -> None:
        self._stop_requests.count_votes(self._vote("the end of a step", self._stop_requests.vote()))

    def stop_if_signalled(self) -> None:
        self.agree_on_stopping()
        super().stop_if_signalled()

    def shard(self, loader: Any, shuffles: bool, seed: Callable[[], int]) -> Any:
        return shard(loader, self.data_rank, self.data_size, shuffles, seed())

    def common_count(self, count: float) -> float:
        counts = self._group.meet("a training loader", -1 if count == math.inf else int(count))
        if len(set(counts)) > 1:
            warnings.warn(_UNEQUAL, stacklevel=1)
        return min((length for length in counts if length >= 0), default=math.inf)

    def fetching_alone(self, fetch: Fetch) -> Fetch:
        return partial(self._fetch_despite_signal, fetch)

    def fetching_together(self, batches: LoaderPass) -> Fetch:
        return partial(self._fetch_together, batches)

    def _fetch_together(self, batches: LoaderPass) -> Any:
        """Return the next training batch, or `END` as soon as any rank has none."""
        batch = self._fetch_despite_signal(batches.next_or_end)
        if batch is END:
            state = _ENDED
        elif batches.done:
            state = _LAST
        else:
            state = _MORE
        states = self._vote("a training batch", state)
        if self._signals.received:
            batches.put_back(batch)  # To a checkpoint, it is then one that was looked ahead to.
            self._signals.stop()
        if len(set(states)) > 1:
            warnings.warn(_UNEQUAL, stacklevel=1)
        batches.set_done(min(states) != _MORE)
        return END if min(states) == _ENDED else batch

    def _fetch_despite_signal(self, fetch: Fetch) -> Any:
        """Fetch a batch, and take the death of the loader's workers by a signal for the end of the data.

        `torchrun` signals a rank's loader workers too. The rank must still get to the vote that follows.
        """
        try:
            return fetch()
        except Exception as error:
            if self._signals.killed_workers(error):
                return END
            raise

    def before_late_update(self) -> None:
        self._parallelism.exchange_pending()

    def before_evaluation(self) -> None:
        self._parallelism.share_buffers()

    def before_evaluation_step(self) -> None:
        """Ranks evaluate in step until one of them runs out of batches, and the others then go on alone."""
        if not self._group.uneven:
            self._group.set_uneven(not all(self._vote_in_evaluation("an evaluation batch", True)))

    def after_evaluation_loader(self) -> None:
        group = self._group
        if not group.uneven:
            group.set_uneven(any(self._vote_in_evaluation("an evaluation batch", False)))
        self._parallelism.end_evaluation_loader()
        if group.uneven:
            self._vote_in_evaluation("the end of an evaluation loader", False)
            group.set_uneven(False)

    def gather_state(self, own: dict[str, Any]) -> dict[str, Any]:
        sizes = {"world_size": self.size, "data_size": self.data_size}
        if self._group.failed:  # The others cannot be asked for theirs.
            return sizes
        part = self._parallelism.without_shared_state(own) if self.rank else {}
        others = self._group.gather_on_first("`save_checkpoint`", part)[1:]
        return {**sizes, "other_ranks": others, **self._parallelism.state_dict()}

    def restore_state(self, saved: dict[str, Any]) -> None:
        self._parallelism.load_state_dict(saved)

    def gradient_state(self, parameters: list[Tensor]) -> dict[str, Any]:
        return self._parallelism.gradient_state(parameters) or super().gradient_state(parameters)

    def load_gradient_state(self, parameters: list[Tensor], saved: dict[str, Any]) -> bool:
        were_there = self._parallelism.load_gradient_state(parameters, saved)
        return super().load_gradient_state(parameters, saved) if were_there is None else were_there

    def _vote_in_evaluation(self, occasion: str, has_batch: bool) -> list[int]:
        """Return which ranks have a batch, or stop if any has had a signal."""
        answers = self._vote(occasion, has_batch)
        if self._signals.received:
            self._group.set_uneven(False)
            self._signals.stop()
        return answers

    def _vote(self, occasion: str, answer: int) -> list[int]:
        """Return every rank's answer. Each vote also passes on a signal that any rank has had."""
        votes = self._group.meet(occasion, _ANSWERS * self._signals.caught_here + answer)
        self._signals.count_votes([vote // _ANSWERS for vote in votes])
        return [vote % _ANSWERS for vote in votes]
