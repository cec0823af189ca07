"""The script that the launch tests run: `job.py DEVICES NODES ENDING`. Each rank reports in a file of its own."""

import atexit
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import torch.distributed as dist

import reference_trainer as L
from tests.programs import Regression, loader, trainer, weights

devices, nodes, ending = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
report, folder = {"pid": os.getpid(), "prepared": []}, Path.cwd()


@atexit.register  # Before the trainer's own, so it runs after them.
def write_report():
    report["group_at_exit"] = dist.is_initialized()
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(report))


class Data(L.DataModule):
    prepare_data_per_node = False

    def prepare_data(self):
        report["prepared"].append("once")
        Path("prepared").touch()

    def train_dataloader(self):
        assert Path("prepared").exists()
        return loader(8)


class Model(Regression):
    def prepare_data(self):
        report["prepared"].append("on each node")

    def on_train_batch_start(self, batch, batch_idx):
        if (self.global_rank, self.global_step) == (1, 2) and ending == "raise":
            raise ValueError("planted in rank 1")
        if (self.global_rank, self.global_step) == (1, 2) and ending.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, ending))


os.makedirs("elsewhere", exist_ok=True)
os.chdir("elsewhere")
model = Model()
fitted = trainer(strategy="ddp", devices=devices, num_nodes=nodes, max_epochs=2, enable_checkpointing=True)
try:
    fitted.fit(model, Data())
finally:
    report["steps"] = fitted.global_step
report["weights"], report["node"] = weights(model), fitted.node_rank
report["gathered"] = model.all_gather(fitted.global_rank).tolist()
report["addresses"] = sorted({each.laddr.ip for each in psutil.Process().net_connections()})
