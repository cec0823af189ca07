"""On two ranks, `evaluate` never returns on one of them if the batches do not divide evenly."""

import multiprocessing
import os
import tempfile

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, number):
        return torch.ones(1, 1), torch.ones(1, 1)


def evaluate(rank, folder, outcomes, both_ended):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.evaluate(Batches(), verbose=0)
    outcomes.put(rank)
    both_ended.wait()


context = multiprocessing.get_context("fork")
outcomes, both_ended = context.Queue(), context.Barrier(2)
with tempfile.TemporaryDirectory() as folder:
    ranks = [context.Process(target=evaluate, args=(rank, folder, outcomes, both_ended)) for rank in range(2)]
    for each in ranks:
        each.start()
    try:
        returned = [outcomes.get(timeout=60)]
        ranks[1 - returned[0]].join(timeout=5)
        returned += [] if outcomes.empty() else [outcomes.get()]
    finally:
        for each in ranks:
            each.kill()
            each.join()

print(f"expected both ranks to return, seen the ranks {returned}")
assert returned == [1]
