"""How costs grow, each as a ratio within one run: `python -m tests.benchmarks.scaling`."""

import contextlib
import random
import statistics
import tempfile
import time
import warnings

import torch
from torch.utils.data import DataLoader, Dataset

import reference_trainer as L
from tests.programs import Regression, trainer, with_hooks
from tests.trainer.helpers import Sized

ROUNDS = 5


def seconds(work, *args, clock=time.process_time):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        started = clock()
        work(*args)
        return clock() - started


def ranked_checkpoints(count):
    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch))
        return loss

    saver = L.callbacks.ModelCheckpoint(".", monitor="loss", save_top_k=-1, every_n_train_steps=1)
    model = with_hooks(Regression, training_step=training_step)()
    trainer(callbacks=saver, enable_checkpointing=True).fit(model, Sized(count))


def csv_rows(columns, each_row_adds_one):
    logger = L.loggers.CSVLogger(".")
    for step in range(columns if each_row_adds_one else 200):
        logger.log_metrics(dict.fromkeys(map(str, [step] if each_row_adds_one else range(columns)), 0.5), step=step)
        logger.save()
    logger.finalize("success")


def samples_loaded_by_a_resume():
    class Counted(Dataset):
        loaded = 0

        def __len__(self):
            return 2000

        def __getitem__(self, index):
            self.loaded += 1
            return torch.ones(3), torch.ones(1)

    (first := trainer(max_steps=450)).fit(Regression(), DataLoader(Counted(), 4, shuffle=True))
    first.save_checkpoint("450.ckpt")
    trainer(max_steps=451).fit(Regression(), DataLoader(data := Counted(), 4, shuffle=True), ckpt_path="450.ckpt")
    print(f"Resuming at batch 450 to train on 4 samples loads {data.loaded}.")


class Reshuffled(Dataset):
    """A million file names, whose samples cost nothing to load: the worst case for following their order."""

    def __init__(self):
        self.names = [f"{number}.png" for number in range(1_000_000)]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return len(self.names[index])


def reshuffled_epochs(with_trainer):
    data = DataLoader(Reshuffled(), 64)

    def loss(model, lengths):
        return model.net(lengths.float().reshape(-1, 1).expand(-1, 3)).mean() * 0

    model = with_hooks(
        Regression, training_step=loss, on_train_epoch_start=lambda self: random.shuffle(data.dataset.names)
    )()
    if with_trainer:
        trainer(max_epochs=2, enable_checkpointing=True).fit(model, data)
        return
    optimizer = model.configure_optimizers()
    for _ in range(2):
        model.on_train_epoch_start()
        for lengths in data:
            optimizer.zero_grad()
            loss(model, lengths).backward()
            optimizer.step()


def stall(storage, mebibytes):
    def on_train_batch_end(self, *_):
        started = time.perf_counter()
        self.trainer.save_checkpoint("large.ckpt")
        self.stalled = time.perf_counter() - started

    model = with_hooks(Regression, on_train_batch_end=on_train_batch_end)()
    model.register_buffer("large", torch.ones(mebibytes * 2**18))
    seconds(lambda: trainer(plugins=storage).fit(model, Sized(1)))
    return model.stalled


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    seconds(samples_loaded_by_a_resume)
    for title, work, small, *more in (
        ("ranked checkpoints", ranked_checkpoints, 50),
        ("CSV columns, all from the first row", csv_rows, 50, False),
        ("CSV columns, a new one in each row", csv_rows, 50, True),
    ):
        ratio = statistics.median(seconds(work, 10 * small, *more) / seconds(work, small, *more) for _ in range(ROUNDS))
        print(f"{10 * small} {title}: {ratio:.1f} times the CPU time of {small}.")
    ratio = statistics.median(
        seconds(reshuffled_epochs, True) / seconds(reshuffled_epochs, False) for _ in range(ROUNDS)
    )
    print(f"Two epochs over a million reshuffled names, with checkpoints: {ratio:.2f} times a bare loop's CPU time.")
    ratios = sorted(stall(L.plugins.AsyncCheckpointIO(), 512) / stall(None, 512) for _ in range(ROUNDS))
    share = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"Saving 512 MiB in the background stalls training for {share} of the time that it otherwise does.")


if __name__ == "__main__":
    main()
