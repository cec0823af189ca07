import sys

import line
import outcome
import torch
from lightning.pytorch.cli import LightningCLI


class Tunable(line.Line):
    def __init__(self, activation: torch.nn.Module, rate: float = 0.1):
        super().__init__(rate)
        self.activation = activation

    def forward(self, points):
        return self.activation(super().forward(points))


def command(words):
    sys.argv[1:] = words.split()
    return LightningCLI(Tunable, line.Points, save_config_kwargs={"overwrite": True})


def train():
    flags = "--trainer.max_epochs=3 --trainer.accelerator=cpu --trainer.logger=CSVLogger --trainer.logger.save_dir=logs"
    flags += " --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor=val_loss"
    flags += " --model.activation=torch.nn.LeakyReLU --model.activation.negative_slope=0.5"
    first = command(f"fit --seed_everything=0 --model.rate=0.2 --data.batch_size=8 {flags}")
    again = command(f"fit --config={first.trainer.log_dir}/config.yaml --trainer.max_epochs=4")
    again.trainer.save_checkpoint("saved.ckpt")
    return again.trainer, again.model, {"hyperparameters": dict(again.model.hparams)}


def reopen():
    """Neither is told of the activation, which the checkpoint describes."""
    tested = command("validate --ckpt_path=saved.ckpt --model.activation=torch.nn.Identity --trainer.logger=false")
    return [each(line.POINTS).detach() for each in (Tunable.load_from_checkpoint("saved.ckpt"), tested.model)]


outcome.run(train, reopen)
