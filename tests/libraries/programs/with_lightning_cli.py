import sys

import line
import outcome
from lightning.pytorch.cli import LightningCLI


class Tunable(line.Line):
    def __init__(self, rate: float = 0.1):
        super().__init__(rate)


def train():
    flags = "--trainer.max_epochs=3 --trainer.accelerator=cpu --trainer.logger=CSVLogger --trainer.logger.save_dir=logs"
    flags += " --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor=val_loss"
    sys.argv[1:] = ["fit", "--seed_everything=0", "--model.rate=0.2", "--data.batch_size=8", *flags.split()]
    first = LightningCLI(Tunable, line.Points)
    sys.argv[1:] = ["fit", f"--config={first.trainer.log_dir}/config.yaml", "--trainer.max_epochs=4"]
    again = LightningCLI(Tunable, line.Points)
    again.trainer.save_checkpoint("saved.ckpt")
    return again.trainer, again.model, {}


def reopen():
    return Tunable.load_from_checkpoint("saved.ckpt")(line.POINTS).detach()


outcome.run(train, reopen)
