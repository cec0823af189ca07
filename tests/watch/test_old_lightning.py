"""Lightning's oldest supported release, where `tox -e release -- 1.6.5` has installed it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.report.files import read_report
from spec.profiling.profile import Profile
from tests.conftest import ROOT
from tests.watch.helpers import with_status

RELEASES = Path(sys.prefix).parent / ".releases"
PROGRAM = """
import pytorch_lightning as pl, torch
from torch.utils.data import DataLoader

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
    def training_step(self, batch, batch_idx, optimizer_idx):
        return self.layer(batch).sum()
    def training_epoch_end(self, outputs): pass
    def validation_step(self, batch, batch_idx, dataloader_idx): pass
    def forward(self, batch):
        return self.layer(batch)
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch / 2
    def configure_optimizers(self):
        return [torch.optim.SGD([each], 0.1) for each in self.parameters()]

def notice(self, *args, **kwargs): pass
names = [name for name in vars(pl.Callback) if name.endswith(("_start", "_end"))]
Listener = type("Listener", (pl.Callback,), {name: notice for name in names if "init" not in name})
loader = lambda: DataLoader(torch.randn(6, 3), 2)
trainer = pl.Trainer(max_epochs=2, callbacks=[Listener()], logger=False, enable_progress_bar=False)
trainer.fit(Model(), loader(), [loader(), loader()])
trainer.predict(Model(), loader())
"""


@pytest.mark.parametrize("release", ["1.6.5"])
def test_fetches_and_transfers_have_rows_and_nothing_is_found(release):
    if not (RELEASES / release).is_dir():
        pytest.skip(f"Run `tox -e release -- {release}` first, which installs that release.")
    Path("train.py").write_text(PROGRAM)
    path = os.pathsep.join(map(str, (ROOT, *(RELEASES / each for each in (release, "legacy", "setuptools")))))
    command = [sys.executable, "-m", "conformance", "watch", "--json=report.json", "--profile=profile.json", "train.py"]
    ran = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    report, calls = (
        read_report(Path("report.json")),
        {row.name: row.calls for row in Profile.load("profile.json").rows()},
    )
    assert report.trainer.version == release
    assert {"transfer/once", "order/lifecycle", "order/validation_runs"} <= with_status(report, "pass").keys()
    assert calls["[Module]Model.on_after_batch_transfer"] == calls["[Module]Model.transfer_batch_to_device"] == 25
    assert calls["[TrainingEpochLoop].train_dataloader_next"] >= 6
    assert calls["[EvaluationEpochLoop].val_dataloader_idx_1_next"] >= 6
    assert calls["[PredictionEpochLoop].predict_dataloader_idx_0_next"] >= 3
    assert calls["[Module]Model.training_epoch_end"] == 2
