"""On two ranks, `auto_dataloader` repeats a sample to even out the shards, and metrics count it twice."""

import multiprocessing
import tempfile

import ignite.distributed as idist
import torch
from ignite.engine import Engine
from ignite.metrics import Average


def evaluate(rank, folder, results):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    idist.set_local_rank(rank)
    evaluator = Engine(lambda engine, batch: batch.item())
    Average().attach(evaluator, "mean")
    loader = idist.auto_dataloader([0.0, 1.0, 2.0, 3.0, 4.0], shuffle=False)
    results.put(float(evaluator.run(loader).metrics["mean"]))


context = multiprocessing.get_context("fork")
results = context.Queue()
with tempfile.TemporaryDirectory() as folder:
    ranks = [context.Process(target=evaluate, args=(rank, folder, results), daemon=True) for rank in range(2)]
    for each in ranks:
        each.start()
    mean = results.get(timeout=60)
    for each in ranks:
        each.join()

print(f"the mean of 0 to 4 on two ranks: expected 2.0, seen {mean:.3f}")
assert round(mean, 3) == 1.667
