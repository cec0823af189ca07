"""The same training run, written for a bare torch loop, Ignite, Lightning and the reference trainer."""

import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from typing import NamedTuple

import pytorch_lightning
import torch
from ignite.engine import Engine, Events
from ignite.handlers import HandlersTimeProfiler
from ignite.metrics import Average

import reference_trainer
from tests.programs import trainer

LOGGED = ("first", "second", "third")


class Work(NamedTuple):
    """What a run does besides training."""

    title: str
    callbacks: int = 0
    logs: bool = False
    profiles: bool = False


class Result(NamedTuple):
    seconds: float
    weights: list


class Stopwatch:
    """CPU time from the start of an epoch to its end, which leaves out a trainer's set-up."""

    def start(self, *_):
        self._started = time.process_time()

    def stop(self, *_):
        self.seconds = time.process_time() - self._started

    def result(self, layer):
        return Result(self.seconds, [parameter.tolist() for parameter in layer.parameters()])


def make_batches(count):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(8, 32, generator=generator), torch.randn(8, 2, generator=generator)) for _ in range(count)]


def _layer():
    torch.manual_seed(0)
    return torch.nn.Linear(32, 2)


def _optimizer(layer):
    return torch.optim.SGD(layer.parameters(), lr=0.01)


def _loss(layer, batch):
    return torch.nn.functional.mse_loss(layer(batch[0]), batch[1])


def bare_loop(batches):
    layer, watch = _layer(), Stopwatch()
    optimizer = _optimizer(layer)
    watch.start()
    for batch in batches:
        loss = _loss(layer, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    watch.stop()
    return watch.result(layer)


def ignite(batches, work):
    """Ignite has no callbacks: a listener that overrides nothing is one that attaches no handler."""
    layer, watch = _layer(), Stopwatch()
    optimizer = _optimizer(layer)

    def step(engine, batch):
        loss = _loss(layer, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    engine = Engine(step)
    engine.add_event_handler(Events.EPOCH_STARTED, watch.start)
    engine.add_event_handler(Events.EPOCH_COMPLETED, watch.stop)
    for name in LOGGED if work.logs else ():
        Average().attach(engine, name)
    if work.profiles:
        HandlersTimeProfiler().attach(engine)
    engine.run(batches)
    return watch.result(layer)


def _fit_with(library):
    class Model(library.LightningModule):
        def __init__(self, names):
            super().__init__()
            self.layer, self.watch, self.names = _layer(), Stopwatch(), names

        def training_step(self, batch, batch_idx):
            loss = _loss(self.layer, batch)
            for name in self.names:
                self.log(name, loss, on_step=True, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return _optimizer(self.layer)

        def on_train_epoch_start(self):
            self.watch.start()

        def on_train_epoch_end(self):
            self.watch.stop()

    def fit(batches, work):
        model = Model(LOGGED if work.logs else ())
        callbacks = [library.Callback() for _ in range(work.callbacks)]
        with redirect_stdout(StringIO()):
            trainer(library, callbacks=callbacks, profiler="simple" if work.profiles else None).fit(
                model, _Loader(batches)
            )
        return model.watch.result(model.layer)

    return fit


class _Loader:
    """A list of batches that Lightning does not mistake for a list of loaders."""

    def __init__(self, batches):
        self._batches = batches

    def __len__(self):
        return len(self._batches)

    def __iter__(self):
        return iter(self._batches)


CONTENDERS: dict[str, Callable[[list, Work], Result]] = {
    "reference": _fit_with(reference_trainer),
    "ignite": ignite,
    "lightning": _fit_with(pytorch_lightning),
}
