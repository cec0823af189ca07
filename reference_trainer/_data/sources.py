"""Where a run's loaders come from: the caller's arguments, or the loader hooks."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from reference_trainer._base.randomness import global_seed
from reference_trainer._base.states import TrainerFn
from reference_trainer._data.feed import as_loader
from reference_trainer._data.worker_seeds import add_worker_seeding
from reference_trainer._resume.shuffle_state import members_of, stop_workers

if TYPE_CHECKING:
    from reference_trainer.trainer.entry_point import Run


class LoaderSources:
    """Each method takes a stage's name: `train`, `val`, `test` or `predict`."""

    def __init__(self, run: Run, passed: dict[str, Any]) -> None:
        self.run = run
        self.trainer = run.trainer
        self.given = {f"{name}_dataloader": given for name, given in passed.items() if given is not None}
        self._in_use: dict[str, Any] = {}

    def has(self, name: str) -> bool:
        key = f"{name}_dataloader"
        return key in self.given or self.run.hooks.is_overridden(key)

    def request(self, name: str, mode: str) -> Any:
        """What the caller passed, else what the loader hook returns, as one iterable. Collections use `mode`."""
        if self.run.fn is not TrainerFn.FITTING:
            return self._request(name, mode)
        is_new = self.reload_due(name) and f"{name}_dataloader" not in self.given
        return self.trainer._bookmarks.load(name, partial(self._request, name, mode), is_new=is_new)

    def _request(self, name: str, mode: str) -> Any:
        key = f"{name}_dataloader"
        if key in self.given:
            given, source = self.given[key], f"The call of `Trainer.{self.run.fn}`"
        else:
            given, source = getattr(self.run.hooks, key)(), f"`{key}`"
        if (trainer := self.trainer).world_size > 1 and trainer.use_distributed_sampler:
            from reference_trainer._distributed.samplers import shard

            given = shard(given, trainer.global_rank, trainer.world_size, name == "train", self._sampler_seed())
        trainer._loaders[name] = given
        self._in_use[name] = as_loader(given, source, mode)
        add_worker_seeding(members_of(self._in_use[name]), trainer.global_rank)
        return self._in_use[name]

    def _sampler_seed(self) -> int:
        """The first rank's. Programs often seed each rank apart, and shares of different shuffles would overlap."""
        progress = self.trainer._progress
        if progress.sampler_seed is None:
            progress.sampler_seed = self.trainer.strategy._from_first_rank("sharing out a loader", global_seed())
        return progress.sampler_seed

    def reload_due(self, name: str) -> bool:
        every, loaded_at = self.trainer.reload_dataloaders_every_n_epochs, self.trainer._progress.loaded_at.get(name)
        return every > 0 and (loaded_at is None or self.trainer.current_epoch - loaded_at >= every)

    def stop_workers(self) -> None:
        for loader in self._in_use.values():
            stop_workers(loader)
