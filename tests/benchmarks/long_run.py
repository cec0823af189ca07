"""Memory and time a step over a long run, with logging and the profiler on: `python -m tests.benchmarks.long_run`."""

import argparse
import gc
import tempfile
import time

import psutil
import torch

from reference_trainer import Callback
from reference_trainer.loggers import CSVLogger
from tests.programs import Regression, loader, trainer

STRETCHES = 10


class Logging(Regression):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        self.log("index", float(batch_idx))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Gauge(Callback):
    """Prints a row after each stretch of steps. The time is CPU time, which other processes disturb less."""

    def __init__(self, stretch):
        self.stretch = stretch

    def on_train_start(self, trainer, module):
        print(f"{'steps':>8}{'us a step':>12}{'resident MiB':>15}{'Python objects':>17}")
        self.started = time.process_time()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step % self.stretch:
            return
        micros = (time.process_time() - self.started) / self.stretch * 1e6
        gc.collect()
        resident = psutil.Process().memory_info().rss / 2**20
        print(f"{trainer.global_step:>8}{micros:>12.0f}{resident:>15.1f}{len(gc.get_objects()):>17}", flush=True)
        self.started = time.process_time()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="steps in all (default: %(default)s)")
    steps = parser.parse_args(argv).steps
    if steps < STRETCHES:
        parser.error(f"--steps must be at least {STRETCHES}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        parts = {"logger": CSVLogger(folder), "profiler": "simple", "callbacks": Gauge(steps // STRETCHES)}
        fitted = trainer(max_steps=steps, enable_checkpointing=True, default_root_dir=folder, **parts)
        fitted.fit(Logging(), loader(1000, shuffle=True), loader(10))


if __name__ == "__main__":
    main()
