"""A program with nothing in it for SLURM. It waits in the steps that `PAUSES` names, until a signal has come."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import reference_trainer as L
from reference_trainer.loggers import CSVLogger
from reference_trainer.module import session_of
from reference_trainer.utilities import rank_zero_only
from tests.programs import Regression, loader

JOB = os.environ["SLURM_JOB_ID"]
RESTARTS = int(os.environ.get("SLURM_RESTART_COUNT", 0))
PAUSES = json.loads(os.environ.get("PAUSES", "[]"))[RESTARTS : RESTARTS + 1]


def note(name, value):
    with Path(f"{name}-{JOB}.txt").open("a") as file:
        print(json.dumps(value), file=file)


class Model(Regression):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            note("steps", self.global_step)
        self.pause_if_due(self.global_step)
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def on_test_start(self):
        self.pause_if_due("test")

    def pause_if_due(self, place):
        if self.global_rank == 0 and place in PAUSES:
            Path(f"paused-{JOB}-{RESTARTS}").touch()
            while not session_of(self.trainer).signals.caught_here:
                time.sleep(0.05)


if __name__ == "__main__":
    rank_zero_only(note)("first", RESTARTS)
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1)
    options = parser.parse_args()

    model = Model(dropout=0.3)
    torch.manual_seed(int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)))
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=os.environ.get("STRATEGY", "auto"),
        devices=options.devices,
        num_nodes=options.nodes,
        max_epochs=3,
        logger=CSVLogger("."),
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(loader(8).dataset, batch_size=2, shuffle=True, num_workers=1), loader(2))
    trainer.test(model, loader(2))
    log = Path(trainer.log_dir, "metrics.csv")
    weights = [getattr(tensor, "full_tensor", tensor.clone)().tolist() for tensor in model.state_dict().values()]
    if trainer.is_global_zero:
        note("result", [weights, log.read_text()])
