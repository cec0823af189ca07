"""An unchanged program starts a second rank, which is on the reference trainer too."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.libraries.processes import BRIDGE, PROGRAMS, outcome

PROGRAM = """
import json, pathlib
import lightning as L, torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
    def forward(self, numbers):
        return numbers * self.weight
    def training_step(self, numbers):
        self.seen.append(numbers.tolist())
        return self(numbers).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, model, predictions, indices):
        found = [hasattr(trainer, "call_hook"), rank_zero_only.rank, model.seen, indices]
        found += [trainer.distributed_sampler_kwargs, trainer.strategy.reduce_boolean_decision(trainer.is_global_zero)]
        pathlib.Path(f"{trainer.global_rank}.json").write_text(json.dumps(found))

trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=2, overfit_batches=1, callbacks=Writer("epoch"))
trainer.fit(model := Model(), DataLoader(range(12), 2, shuffle=True))
trainer.predict(model, DataLoader(range(5), 2))
"""


def test_each_rank_overfits_and_writes_its_own_share():
    Path("train.py").write_text(PROGRAM)
    subprocess.run([sys.executable, "-m", "reference_trainer", "train.py"], check=True, timeout=600)
    assert [json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1)] == [
        [True, 0, [[0, 2]] * 2, [[[0, 2], [4]]], {"num_replicas": 2, "rank": 0}, False],
        [True, 1, [[1, 3]] * 2, [[[1, 3]]], {"num_replicas": 2, "rank": 1}, False],
    ]


def test_two_ranks_with_spawned_workers_reach_lightnings_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS), prepend=os.pathsep)
    theirs = outcome(tmp_path / "theirs", "trained.pt", "-m", "ranks")
    assert theirs["bridged"] == [0, 0]
    assert outcome(tmp_path / "ours", "trained.pt", *BRIDGE, "-m", "ranks") == theirs | {"bridged": [1, 1]}
