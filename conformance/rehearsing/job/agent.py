"""The command's agent in each process of a rehearsed job."""

import os
import signal
from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection
from pathlib import Path
from threading import RLock
from typing import Any

import torch
from torch import nn

from conformance.rehearsing.job.batches import Batches
from conformance.rehearsing.job.forwards import Forwards
from conformance.rehearsing.job.holdings import Holdings
from conformance.rehearsing.job.logs import Logs
from conformance.rehearsing.job.loops import find_counter
from conformance.rehearsing.job.probes import probe
from conformance.rehearsing.job.replay import ModelCall
from conformance.rehearsing.job.saves import Saves
from conformance.rehearsing.job.targets import targets_of
from conformance.rehearsing.messages import (
    SOCKET,
    BatchDigest,
    Counter,
    Described,
    Drawing,
    Envelope,
    Fault,
    Fed,
    Message,
    Opening,
    Order,
    State,
    Updated,
)
from conformance.watching.recording.digests import combine, contents_of, summarize, tensors_in
from conformance.watching.recording.follower import Follower, OpenFeed, Stepped
from conformance.watching.recording.pulls import Pulled
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import code_of, module_of
from conformance.watching.sensors.bundle import Sensors
from conformance.watching.sensors.models import modules_of, own_parameters

_MOST_EVALUATED = 2048
_MOST_PROBED = 8


@dataclass
class _Flags:
    """How the modules that were called for one batch were set, by their names."""

    latest_pull: Pulled | None = None
    learns: dict[str, bool] = field(default_factory=dict)
    trains: dict[str, bool] = field(default_factory=dict)


class Agent(Follower):
    """Tells the command of each feed, update, save and logged value, and carries out its orders."""

    def __init__(self, context: Context, sensors: Sensors, folder: Path) -> None:
        super().__init__(context, sensors, folder)
        self._saves = Saves(context, self, str(folder))
        self._batches = Batches(self.pulls, self._load)
        self._logs = Logs(context, self.send)
        self._forwards = Forwards(context.patcher)
        self._connection: Connection[Any, Any] | None = None
        self._lock = RLock()
        self._holdings: Holdings | None = None
        self._stepped: dict[int, Any] = {}
        self._feeds = 0
        self._called: set[int] = set()
        self._calls: Tally[int] = Tally()
        """For each module's id, in how many feeds it was called."""
        self._flags = _Flags()
        self._evaluated: set[int] = set()
        self._has_evaluated_since_saving = False
        self._places: dict[str, str] = {}
        """For each loader, the line at which its latest pass began."""
        self._order = Order()
        """That for the open feed."""
        self._to_probe: list[ModelCall] | None = None
        self._faults_sent = 0

    def attach(self) -> None:
        super().attach()
        self._saves.attach()
        self._logs.attach()
        self._batches.attach(self.context.patcher)
        os.register_at_fork(after_in_child=self._after_fork)

    def finish(self) -> None:
        self._saves.flush()
        self._send_faults()

    # What `Saves` needs.

    def send(self, message: Message) -> None:
        position = self.context.position
        position.ask_process_group()
        envelope = Envelope(rank=position.rank, world_size=position.world_size, message=message)
        with self._lock, _ending_without_the_command():
            self._connection = self._connection or Client(str(self.folder / SOCKET), "AF_UNIX")
            self._connection.send_bytes(envelope.model_dump_json().encode())

    def trained(self) -> list[torch.Tensor]:
        return self._holdings.trained() if self._holdings is not None and self._feeds else []

    def describe_save(self) -> State:
        self.outdate_feed()
        with self._aside():
            return self._look().describe(None)

    def note_saving(self) -> None:
        self._has_evaluated_since_saving = False

    def outdate_feed(self) -> None:
        """Have an open feed begin again at the next call. What comes before a save or a load was no training."""
        if self.feed is not None:
            self.feed.is_outdated = True

    # The run's course.

    def count_samples(self, dataset: Any) -> int | None:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            return None
        try:
            return len(dataset)
        except Exception:  # It has no length, or the user's method fails.
            return None

    def on_drawing(self, moment: str) -> None:
        if not self.context.guard.is_watched_thread() or self.is_aside:
            return
        self._places[moment.rpartition(" ")[0]] = here()
        with self._aside():
            random = {} if self._holdings is None else self._holdings.generators.digests()
        order = self._ask(Drawing(moment=moment, random=random))
        self._batches.is_copying = order.copy_batches
        self._batches.replacements = order.replace_batches
        if order.keep_random or order.restore_random:
            with self._aside():
                self._set_random(order, self._look())

    def on_opening(self, model: nn.Module | None, *, is_again: bool) -> None:
        """Tell of a feed that begins, wait for the command's order, and carry that out."""
        self._saves.flush()
        self._send_faults()
        self._logs.find_loggers()
        with self._aside():
            holdings = self._holdings if self._holdings and self._feeds else self._look()
            opening = Opening(
                weights=holdings.digest_of_weights(),
                random=holdings.generators.digests(),
                is_again=is_again,
                handles_sigterm=signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL,
                trainer=self.context.position.trainer,
            )
            order = self._ask(opening)
            if order.describe:
                holdings = self._look() if self._feeds else holdings
                self.send(Described(state=holdings.describe(self._counter(), forecast=order.forecast)))
            if order.keep_state:
                holdings.keep(Path(order.keep_state))
            if order.restore_state:
                holdings.restore(Path(order.restore_state))
            self._set_random(order, holdings)
        self._order = order
        self._to_probe = [] if order.probe else None
        if order.follow_forwards:
            self._forwards.follow(holdings.modules.values())
        if order.terminate:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_call(self, model: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        """Note a model's call: what it evaluates, a copy for the experiments, and how its layers are set."""
        self._called.add(id(model))
        if self.feed is None:
            self._has_evaluated_since_saving |= not model.training
            if len(self._evaluated) < _MOST_EVALUATED and not model.training:
                self._evaluated.update(contents_of(tensors_in([args, kwargs])[:1]).rows)
        elif self._to_probe is not None and len(self._to_probe) < _MOST_PROBED and torch.is_grad_enabled():
            call = self._forwards.running or ModelCall.of(model, args, kwargs)
            if not self._to_probe or self._to_probe[-1] is not call:
                self._to_probe.append(call)
        if self.feed is None and self._flags.latest_pull is not self.pulls.latest:
            self._flags = _Flags(self.pulls.latest)
        elif self.feed is not None and self._flags.latest_pull is not self.feed.latest_pull:
            self._flags = _Flags(self.feed.latest_pull)
        names = self._holdings.names if self._holdings else {}
        for _, module in modules_of(model):
            if id(module) in names and _depends_on_mode(module):
                self._flags.trains[names[id(module)]] = module.training
            if torch.is_grad_enabled():
                for _, tensor in own_parameters(module):
                    if id(tensor) in names:
                        self._flags.learns[names[id(tensor)]] = tensor.requires_grad

    def on_fed(self, feed: OpenFeed, loss: float, roots: list[torch.Tensor]) -> None:
        """Tell of a feed that has reached its backward pass, after any experiments on its model."""
        targets = targets_of(roots)
        if self._to_probe is not None:
            with self._aside():
                for result in probe(self._to_probe, feed.batches, targets):
                    self.send(result)
        if self._order.keep_batch and feed.batches:
            with self._aside():
                self._batches.keep(feed.batches[0], Path(self._order.keep_batch))
        flags = self._flags
        fed = Fed(
            batch=self._batch(feed, targets),
            other_batches=sum(pulled.contents.digest for pulled in feed.batches[1:]),
            inputs=feed.inputs.digest,
            loss=loss,
            frozen=frozenset(name for name, learns in flags.learns.items() if not learns),
            learning=frozenset(name for name, learns in flags.learns.items() if learns),
            in_eval_mode=frozenset(name for name, trains in flags.trains.items() if not trains),
            in_training_mode=frozenset(name for name, trains in flags.trains.items() if trains),
            evaluated=frozenset(self._evaluated),
            has_evaluated_since_saving=self._has_evaluated_since_saving and bool(self._evaluated),
            place=here(),
        )
        self.send(fed)
        self._feeds += 1
        self._calls.update(self._called)
        self._called.clear()
        self._evaluated.clear()
        self._has_evaluated_since_saving = False
        self._flags = _Flags()
        for title, settings in self._order.set_settings.items():
            if self._holdings is not None and title in self._holdings.optimizers:
                _apply(settings, self._holdings.optimizers[title])

    def on_update(self, stepped: Stepped) -> None:
        holdings = self._holdings
        optimizer = stepped.optimizer
        if optimizer is not None:
            self._stepped[id(optimizer)] = optimizer
        with self._aside():
            if holdings is None or (optimizer is not None and not holdings.knows(optimizer)):
                holdings = self._look()
            gradients = combine(summarize(parameter.grad) for parameter in stepped.parameters)
            weights = combine(map(summarize, stepped.parameters))
        updated = Updated(
            optimizer=stepped.name if optimizer is None else holdings.name_of(optimizer),
            settings=stepped.settings(),
            gradients=gradients.digest,
            gradient_norm=gradients.norm,
            weights=weights.digest,
            weight_norm=weights.norm,
            place=here(),
        )
        self.send(updated)

    def _batch(self, feed: OpenFeed, targets: list[torch.Tensor]) -> BatchDigest | None:
        """Describe a feed's batch: the first that a loader gave, or else the model's input."""
        if feed.batches:
            pulled = feed.batches[0]
            source = pulled.source
            return BatchDigest(
                digest=pulled.contents.digest,
                rows=pulled.contents.rows,
                labels=pulled.contents.labels,
                indices=pulled.indices,
                loader=source.loader,
                pass_number=source.number,
                number=pulled.number,
                replaced_by=None if pulled.given is pulled.contents else pulled.given.digest,
                has_workers=source.has_workers,
                has_lasting_workers=source.has_lasting_workers,
                place=self._places.get(source.loader, ""),
            )
        if not feed.inputs.rows:
            return None
        labels: tuple[int, ...] = ()
        if targets and targets[0].shape == (len(feed.inputs.rows),) and not targets[0].is_floating_point():
            labels = tuple(targets[0].tolist())
        return BatchDigest(digest=feed.inputs.digest, rows=feed.inputs.rows, labels=labels, place=here())

    def _load(self, path: str) -> Any:
        with self._aside():
            return torch.load(path, weights_only=False)

    def _counter(self) -> Counter | None:
        """Return the trainer's step if one is running, or else the counter of the user's own loop."""
        call = self.context.position.call
        counters = None if call is None else call.counters()
        if call is None or counters is None:
            return find_counter()
        return Counter(name="the trainer's step", value=counters[1], remaining=-counters[1], place=call.called_at)

    def _look(self) -> Holdings:
        """Take the inventory anew. A module is in use if it was called in at least half of the feeds."""
        used = {module for module, feeds in self._calls.items() if 2 * feeds >= self._feeds}
        self._holdings = Holdings(self.sensors.models, list(self._stepped.values()), used)
        return self._holdings

    def _set_random(self, order: Order, holdings: Holdings) -> None:
        if order.keep_random:
            holdings.generators.keep(Path(order.keep_random))
        if order.restore_random:
            holdings.generators.restore(Path(order.restore_random))

    def _ask(self, message: Opening | Drawing) -> Order:
        self.send(message)
        assert self._connection is not None
        with _ending_without_the_command():
            return Order.model_validate_json(self._connection.recv_bytes())

    def _send_faults(self) -> None:
        faults = self.context.guard.faults
        for text in faults[self._faults_sent :]:
            self.send(Fault(text=text))
        self._faults_sent = len(faults)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Keep the agent's own calls, saves and loads from being taken for the job's."""
        was_aside = self.is_aside
        self.is_aside = True
        try:
            yield
        finally:
            self.is_aside = was_aside

    def _after_fork(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None
        self._lock = RLock()


@contextmanager
def _ending_without_the_command() -> Iterator[None]:
    """Kill this process if the command has gone, since nothing else would end it."""
    try:
        yield
    except (ConnectionError, EOFError, FileNotFoundError):
        os.kill(os.getpid(), signal.SIGKILL)


def _depends_on_mode(module: nn.Module) -> bool:
    """Return whether the module computes something else in eval mode."""
    kind = type(module)
    if not module_of(kind).startswith("torch.nn."):
        code = code_of(getattr(kind, "forward", None))
        if code is not None and "training" in code.co_names:
            return True
    settings = vars(module)
    rate = settings.get("p") if "Dropout" in kind.__name__ else settings.get("dropout")
    return bool(settings.get("track_running_stats")) or (isinstance(rate, float) and rate > 0)


def _apply(settings: list[dict[str, float]], optimizer: Any) -> None:
    """Give an optimizer's groups these plain numbers."""
    for group, numbers in zip(optimizer.param_groups, settings, strict=False):
        group.update({key: number for key, number in numbers.items() if type(group.get(key)) is float})
