"""`HandlersTimeProfiler` misses the transfer, a handler that raises, and all handlers after an engine's first run."""

import contextlib

import torch
from ignite.engine import Events, create_supervised_evaluator
from ignite.handlers import HandlersTimeProfiler


def prepare_batch(batch, device, non_blocking):
    return batch.sqrt(), None


def on_start():
    pass


def on_exception(exception):
    raise exception


def profile(*runs):
    evaluator = create_supervised_evaluator(torch.nn.Identity(), prepare_batch=prepare_batch)
    evaluator.add_event_handler(Events.STARTED, on_start)
    evaluator.add_event_handler(Events.EXCEPTION_RAISED, on_exception)
    profiler = HandlersTimeProfiler()
    profiler.attach(evaluator)
    for data in runs:
        with contextlib.suppress(AttributeError):
            evaluator.run(data)
    return profiler


twice, failed = profile([torch.ones(1)], [torch.ones(1)]), profile(["a broken batch"])
rows = [row[0] for row in twice.get_results() if "prepare_batch" in row[0]]
raising = len(failed.event_handlers_times[Events.EXCEPTION_RAISED]["on_exception"])
starts = len(twice.event_handlers_times[Events.STARTED]["on_start"])
print(f"prepare_batch: expected a row, seen {rows}")
print(f"a handler that lets an exception through: expected a record, seen {raising}")
print(f"on_start, in two runs: expected 2 records, seen {starts}")
assert (rows, raising, starts) == ([], 0, 1)
