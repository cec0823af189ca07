"""The same run, written for a bare torch loop, Ignite, Lightning and the reference trainer."""

import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from typing import NamedTuple

import pytorch_lightning
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import HandlersTimeProfiler
from ignite.metrics import Average

import reference_trainer
from tests.programs import trainer

LOGGED = ("first", "second", "third")


class Work(NamedTuple):
    title: str
    callbacks: int = 0
    logs: bool = False
    profiles: bool = False
    defaults: bool = False
    """The progress bar, the logger and checkpoints stay on."""
    entry_point: str = "fit"
    epoch_length: int | None = None
    """Make the same number of steps in epochs of this many."""
    whole: bool = False
    """Time all of the call, with the making of the trainer and the optimizer."""
    steps: int | None = None
    """In place of the number that the command line asks for."""

    def split(self, batches):
        """One epoch's batches, and the number of epochs."""
        batches = batches[: self.steps]
        epoch = batches[: self.epoch_length]
        return epoch, len(batches) // len(epoch)


class Result(NamedTuple):
    seconds: float
    reached: list
    """The weights, and the last output of an evaluation."""


class Stopwatch:
    """CPU time from before the first epoch to after the last or, for `whole` work, from its making to `result`."""

    def __init__(self, work):
        self._whole = work.whole
        self._started = time.process_time()

    def start(self, *_):
        if not self._whole:
            self._started = time.process_time()

    def stop(self, *_):
        self.seconds = time.process_time() - self._started

    def result(self, layer, output=None):
        if self._whole:
            self.stop()
        return Result(self.seconds, [each.tolist() for each in (*layer.parameters(), output) if each is not None])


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


def bare_loop(batches, work):
    layer, watch, (epoch, epochs) = _layer(), Stopwatch(work), work.split(batches)
    optimizer, outputs = _optimizer(layer), [None]
    watch.start()
    if work.entry_point == "fit":
        for _ in range(epochs):
            for batch in epoch:
                loss = _loss(layer, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    else:
        with torch.inference_mode():
            outputs = [_loss(layer, batch) for batch in epoch]
    watch.stop()
    return watch.result(layer, outputs[-1])


def ignite(batches, work, supervised=False):
    """Ignite has no callbacks, so idle ones attach nothing; and it has no bar, logger or checkpoints by default."""
    if work.defaults or (supervised and (work.logs or work.entry_point != "fit")):
        return None
    layer, watch, (epoch, epochs) = _layer(), Stopwatch(work), work.split(batches)
    optimizer, trains = _optimizer(layer), work.entry_point == "fit"

    def step(engine, batch):
        loss = _loss(layer, batch)
        if trains:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss

    mse = torch.nn.functional.mse_loss
    engine = create_supervised_trainer(layer, optimizer, mse, device="cpu") if supervised else Engine(step)
    engine.add_event_handler(Events.STARTED, watch.start)
    engine.add_event_handler(Events.COMPLETED, watch.stop)
    for name in LOGGED if work.logs else ():
        Average().attach(engine, name)
    if work.profiles:
        HandlersTimeProfiler().attach(engine)
    with torch.inference_mode(not trains):
        state = engine.run(epoch, max_epochs=epochs)
    return watch.result(layer, None if trains else state.output)


def _run_with(library):
    class Model(library.LightningModule):
        def __init__(self, names):
            super().__init__()
            self.layer, self.names, self.outputs = _layer(), names, [None]

        def training_step(self, batch, batch_idx):
            loss = _loss(self.layer, batch)
            for name in self.names:
                self.log(name, loss, on_step=True, on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.outputs.append(_loss(self.layer, batch))

        def predict_step(self, batch, batch_idx):
            return _loss(self.layer, batch)

        def configure_optimizers(self):
            return _optimizer(self.layer)

        def on_train_start(self):
            self.watch.start()

        def on_train_end(self):
            self.watch.stop()

        on_validation_start = on_predict_start = on_train_start
        on_validation_end = on_predict_end = on_train_end

    def run(batches, work):
        model, (epoch, epochs) = Model(LOGGED if work.logs else ()), work.split(batches)
        flags = {"max_epochs": epochs, "profiler": "simple" if work.profiles else None}
        flags["callbacks"] = [library.Callback() for _ in range(work.callbacks)]
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            model.watch = Stopwatch(work)
            if work.defaults:
                built = library.Trainer(accelerator="cpu", default_root_dir=folder, **flags)
            else:
                built = trainer(library, **flags)
            returned = getattr(built, work.entry_point)(model, _Loader(epoch))
            return model.watch.result(model.layer, (returned if work.entry_point == "predict" else model.outputs)[-1])

    return run


class _Loader:
    """A list of batches that Lightning does not mistake for a list of loaders."""

    def __init__(self, batches):
        self._batches = batches

    def __len__(self):
        return len(self._batches)

    def __iter__(self):
        return iter(self._batches)


CONTENDERS: dict[str, Callable[[list, Work], Result | None]] = {
    "reference": _run_with(reference_trainer),
    "ignite": ignite,
    "ignite, supervised": partial(ignite, supervised=True),
    "lightning": _run_with(pytorch_lightning),
}
