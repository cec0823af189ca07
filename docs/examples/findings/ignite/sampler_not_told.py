"""An engine does not call `set_epoch`, so a `DistributedSampler` shuffles every epoch the same way."""

from ignite.engine import Engine
from torch.utils.data import DataLoader, DistributedSampler

data, samples = range(20), []
loader = DataLoader(data, batch_size=20, sampler=DistributedSampler(data, num_replicas=1, rank=0))
Engine(lambda engine, batch: samples.append(tuple(batch.tolist()))).run(loader, max_epochs=3)
print(f"3 epochs: expected 3 orders, seen {len(set(samples))}")
assert (len(samples), len(set(samples))) == (3, 1)
