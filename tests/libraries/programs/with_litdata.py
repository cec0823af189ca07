import lightning as L
import line
import litdata
import outcome
from litdata.streaming import Cache


def train():
    cache = Cache("chunks", chunk_size=4)
    for index, point in enumerate(line.POINTS):
        cache[index] = point.repeat(1, 1)
    cache.done()
    cache.merge()
    L.seed_everything(0)
    model, trainer = line.Line(), L.Trainer(max_epochs=3, logger=False, **outcome.QUIET)
    training = litdata.StreamingDataLoader(litdata.StreamingDataset("chunks", shuffle=True), batch_size=4)
    trainer.fit(model, training, litdata.StreamingDataLoader(litdata.StreamingDataset("chunks"), batch_size=4))
    trainer.save_checkpoint("saved.ckpt")
    return trainer, model, {}


outcome.run(train, line.reopen)
