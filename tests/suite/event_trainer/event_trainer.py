"""A function-style, step-based trainer that talks through an event bus and prefetches one batch."""

import time
from collections import defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import torch


class Bus:
    """Named events with keyword payloads, and the seconds spent on each name."""

    def __init__(self):
        self.handlers = defaultdict(list)
        self.totals = defaultdict(float)
        self.epoch = 0
        self.step = 0
        self.stopping = False

    def on(self, event, handler):
        self.handlers[event].append(handler)

    def emit(self, event, **payload):
        with self.timed(event):
            for handler in self.handlers[event]:
                handler(**payload)

    def stop(self):
        self.stopping = True

    @contextmanager
    def timed(self, name):
        started = time.perf_counter()
        try:
            yield
        finally:
            self.totals[name] += time.perf_counter() - started


@dataclass
class Config:
    epochs: int
    max_steps: int | None = None
    train_cap: int | None = None
    eval_cap: int | None = None
    accumulate: int = 1
    clip_norm: float | None = None
    schedule_every: str | None = None


def to_cpu(batch):
    return {key: value.to("cpu") for key, value in batch.items()}


def prefetch(bus, name, loader, cap, move):
    """Yield (index, batch, is_last), keeping one more batch ready on the device."""
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(bus.epoch)
    source, queue = islice(loader, cap), deque()

    def fill():
        with bus.timed(f"{name}_fetch"):
            batch = next(source, None)
        if batch is not None:
            with bus.timed("move"):
                queue.append(move(batch))

    fill()
    index = 0
    while queue:
        batch = queue.popleft()
        fill()
        yield index, batch, not queue
        index += 1


def evaluate(bus, config, model, loader, score, move=to_cpu):
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            bus.emit("eval_begin")
            for index, batch, _ in prefetch(bus, "eval", loader, config.eval_cap, move):
                bus.emit("eval_batch_begin", batch=batch, index=index)
                with bus.timed("score"):
                    result = score(batch, index)
                bus.emit("eval_batch_done", batch=batch, index=index, result=result)
            bus.emit("eval_done")
    finally:
        for module, mode in modes.items():
            module.training = mode


def update(bus, config, model, optimizer, scheduler):
    bus.emit("before_update", optimizer=optimizer)
    if config.clip_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm)
    optimizer.step()
    optimizer.zero_grad()
    bus.step += 1
    if config.schedule_every == "step":
        scheduler.step()


def train(bus, config, model, optimizer, loader, forward, *, scheduler=None, eval_loader=None, score=None, move=to_cpu):
    def finished():
        return bus.stopping or (config.max_steps is not None and bus.step >= config.max_steps)

    try:
        optimizer.zero_grad()
        bus.emit("begin")
        while bus.epoch < config.epochs and not finished():
            bus.emit("epoch_begin")
            last = True
            for index, batch, last in prefetch(bus, "train", loader, config.train_cap, move):
                bus.emit("batch_begin", batch=batch, index=index)
                with bus.timed("forward"):
                    result = forward(batch, index)
                (result["loss"] / config.accumulate).backward()
                if last or (index + 1) % config.accumulate == 0:
                    update(bus, config, model, optimizer, scheduler)
                bus.emit("batch_done", batch=batch, index=index, result=result)
                if finished():
                    break
            if last and config.schedule_every == "epoch":
                scheduler.step()
            bus.emit("epoch_done")
            if eval_loader is not None and config.eval_cap != 0:
                evaluate(bus, config, model, eval_loader, score, move)
            bus.epoch += 1
        bus.emit("done")
    except BaseException as error:
        bus.emit("error", error=error)
        raise
