"""Where a call's loaders come from: the caller's arguments, or the loader hooks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from reference_trainer._base.position import Position
from reference_trainer._base.randomness import global_seed
from reference_trainer._base.ranks import OneRank
from reference_trainer._base.settings import Settings
from reference_trainer._data.combined import CombinedLoader, is_stateful, members_of
from reference_trainer._data.feed import Feed, as_loader
from reference_trainer._data.fetch_chain import FetchChain, build_fetch_chain
from reference_trainer._data.fetcher import DataFetcher, TrainersFetcher
from reference_trainer._data.overfitting import unshuffled
from reference_trainer._data.transfer import BatchTransfer
from reference_trainer._data.worker_seeds import add_worker_seeding
from reference_trainer._data.workers import stop_workers
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer.profilers import Profiler

Request = Callable[[str, str], Any]
"""`LoaderSources.request`, or something that wraps it."""


@dataclass
class LatestLoaders:
    """What `trainer.train_dataloader`, `num_val_batches` and their like show. `LoaderSources` keeps it current."""

    given: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, list[float]] = field(default_factory=dict)
    """For each pass."""
    member_counts: dict[str, list[float]] = field(default_factory=dict)
    """For each evaluation loader, also where one pass draws from several."""
    fetcher: DataFetcher | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "fetcher": None}


class LoaderSources:
    """Gets, starts and stops the loaders of one call. A `name` is a stage's: `train`, `val`, `test` or `predict`."""

    def __init__(
        self,
        passed: dict[str, Any],
        latest: LatestLoaders,
        hooks: Dispatcher,
        transfer: BatchTransfer,
        settings: Settings,
        position: Position,
        ranks: OneRank,
        profiler: Profiler,
    ) -> None:
        self.given = {f"{name}_dataloader": given for name, given in passed.items() if given is not None}
        self.latest = latest
        self._hooks = hooks
        self._settings = settings
        self._position = position
        self._ranks = ranks
        self._build = partial(build_fetch_chain, settings=settings, profiler=profiler, ranks=ranks, transfer=transfer)
        self._in_use: dict[str, Any] = {}
        self._open: list[FetchChain] = []
        self._loaded_at: dict[str, int] = {}
        """The epoch from which the next reload of the `train` and of the `val` loaders is counted."""
        self._sampler_seed: int | None = None
        self._outdated: set[str] = set()

    def has(self, name: str) -> bool:
        """Whether the caller has passed a loader for this stage, or its loader hook is overridden."""
        key = f"{name}_dataloader"
        return key in self.given or self._hooks.is_overridden(key)

    def can_validate(self) -> bool:
        return (
            self._settings.limit_val_batches != 0 and self.has("val") and self._hooks.is_overridden("validation_step")
        )

    def request(self, name: str, mode: str) -> Any:
        """Return what the caller passed, or else what the loader hook gives, as one iterable.

        A collection of loaders is combined in `mode`.
        """
        key = f"{name}_dataloader"
        self._outdated.discard(name)
        if key in self.given:
            given = self.given[key]
            source = f"The call of `Trainer.{self._settings.state.fn}`"
        else:
            given = getattr(self._hooks, key)()
            source = f"`{key}`"
        overfits = self._settings.overfit_batches and self._settings.state.fn == "fit"
        if overfits:
            given = unshuffled(given)
        if self._settings.use_distributed_sampler:
            given = self._ranks.shard(given, name == "train", self._shared_seed)
        if overfits and self._ranks.size > 1:  # Sharing out a training loader shuffles it.
            given = unshuffled(given)
        self.latest.given[name] = given
        self._in_use[name] = _processed(as_loader(given, source, mode), self._settings.strategy.process_dataloader)
        add_worker_seeding(members_of(self._in_use[name]), self._ranks.data_rank)
        if self._settings.draws_as_lightning:
            self._start_in_vain(name)
        return self._in_use[name]

    def _start_in_vain(self, name: str) -> None:
        """Start passes that nobody uses, only to draw the random numbers that Lightning does.

        Lightning calls `iter` to try out a plain iterable, and twice on a training loader that replaces one.
        """
        reloads = self._settings.reload_dataloaders_every_n_epochs
        if reloads and f"{name}_dataloader" in self.given:
            return  # A resumed run could not tell these calls from the first.
        loaders = [member for member in members_of(self._in_use[name]) if not is_stateful(member)]
        for loader in loaders:
            if not isinstance(loader, DataLoader):
                iter(loader)
        if name == "train" and self._position.epoch and (reloads or name in self.latest.counts):
            for loader in loaders:
                iter(loader)

    def _shared_seed(self) -> int:
        """Return the first rank's seed.

        Programs often seed each rank apart, and shares of different shuffles would overlap.
        """
        if self._sampler_seed is None:
            self._sampler_seed = self._ranks.from_first("sharing out a loader", global_seed())
        return self._sampler_seed

    def outdate(self) -> None:
        """Have each loader that is in use asked for again before its next pass, since its batch size has changed."""
        self._outdated = set(self._in_use)

    def is_outdated(self, name: str) -> bool:
        return name in self._outdated

    def reload_due(self, name: str) -> bool:
        every = self._settings.reload_dataloaders_every_n_epochs
        loaded_at = self._loaded_at.get(name)
        return every > 0 and (loaded_at is None or self._position.epoch - loaded_at >= every)

    def note_reload(self, name: str) -> None:
        self._loaded_at[name] = self._position.epoch

    def undo_reload(self, name: str, progress: dict[str, Any]) -> None:
        """Have the next reload be due when it was by this earlier `state_dict`."""
        self._loaded_at.pop(name, None)
        loaded_at = progress.get("loaded_at", {})
        if name in loaded_at:
            self._loaded_at[name] = loaded_at[name]

    def note_counts(self, name: str, counts: list[float]) -> None:
        self.latest.counts[name] = counts

    def note_feeds(self, name: str, feeds: list[Feed]) -> list[float]:
        """Note and return the number of batches in each pass of an evaluation."""
        counts = [feed.count() for feed in feeds]
        self.latest.counts[name] = counts
        self.latest.member_counts[name] = [count for feed in feeds for count in feed.member_counts()]
        return counts

    def start(self, feed: Feed, count: float, rows: tuple[str, str], **links: Any) -> FetchChain:
        """Begin a pass, as `build_fetch_chain` does, and show it as `trainer.data_fetcher`."""
        chain = self._build(feed, count, rows, **links)
        self._open.append(chain)
        self.latest.fetcher = TrainersFetcher(chain.batches)
        return chain

    def stop(self, chain: FetchChain) -> None:
        chain.close()
        self._open.remove(chain)

    def show_fetcher(self, fetcher: DataFetcher | None) -> None:
        self.latest.fetcher = fetcher

    def close(self) -> None:
        while self._open:
            self._open.pop().close()
        for loader in self._in_use.values():
            stop_workers(loader)

    def state_dict(self) -> dict[str, Any]:
        return {"loaded_at": dict(self._loaded_at), "sampler_seed": self._sampler_seed}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._loaded_at = dict(saved.get("loaded_at", {}))
        self._sampler_seed = saved.get("sampler_seed")


def _processed(loader: Any, process: Callable[[Any], Any]) -> Any:
    """Return the loader with what `process` makes of each member. One that it leaves alone stays the same object."""
    if not isinstance(loader, CombinedLoader):
        return process(loader)
    members = list(map(process, loader.flattened))
    if all(new is old for new, old in zip(members, loader.flattened, strict=True)):
        return loader
    return loader.with_loaders(loader.assemble(members))
