"""What watching costs a Lightning step, beside TraceML: `python -m tests.benchmarks.watch [--traceml FOLDER]`.

Each tool runs this file as its program. A machine's speed drifts within seconds, so each short epoch is compared, in
the training process's CPU time, with a fixed piece of work just before it that no tool observes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = {"tiny": (8, 50, 30), "20 ms": (640, 5, 30)}
"""The layers' width, the steps of an epoch, and the epochs."""


def train(size, results):
    import pytorch_lightning as pl
    import torch

    width, steps, epochs = SIZES[size]
    square, measured = torch.randn(width, width), []

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(3)))

        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

        def on_train_epoch_start(self):
            began = time.process_time()
            for _ in range(2000 if size == "tiny" else 6):
                (square @ square).relu().sum()
            self.began = time.process_time()
            self.fixed = self.began - began

        def on_train_epoch_end(self):
            measured.append(((time.process_time() - self.began) / steps, self.fixed))

    rows = 4 if size == "tiny" else 128
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(steps * rows, width)), rows)
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    pl.Trainer(accelerator="cpu", max_epochs=epochs, **off).fit(Model(), loader)
    Path(results).write_text(json.dumps(measured[2:]))


def measure(tool, size, traceml):
    root = Path(__file__).parents[2]
    with tempfile.TemporaryDirectory() as folder:
        results, environment = Path(folder, "results.json"), {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(root)}
        arguments = ["--train", size, str(results)]
        command = [*["-m", "conformance", "watch"] * (tool == "watch"), __file__, *arguments]
        if tool == "TraceML":
            environment["PYTHONPATH"] = traceml
            loopback = ["--aggregator-bind-host=127.0.0.1", "--aggregator-host=127.0.0.1", "--master-addr=127.0.0.1"]
            launch = "from traceml_ai.launcher.cli import main; main()"
            command = ["-c", launch, "run", __file__, *loopback, "--args", *arguments]
        ran = subprocess.run([sys.executable, *command], cwd=folder, env=os.environ | environment, capture_output=True)
        if ran.returncode:
            raise SystemExit(f"{tool} failed:\n{ran.stdout.decode()}{ran.stderr.decode()}")
        return json.loads(results.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traceml", metavar="FOLDER", help="where `pip install --target` has put traceml-ai")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(*options.train)
    tools = ["alone", "watch", *["TraceML"] * bool(options.traceml)]
    for size in options.sizes:
        epochs = {tool: [] for tool in tools}
        for tool in tools * options.rounds:
            epochs[tool] += measure(tool, size, options.traceml and os.path.abspath(options.traceml))
        cost = {tool: statistics.median(step / fixed for step, fixed in each) for tool, each in epochs.items()}
        alone = statistics.median(step for step, _ in epochs["alone"])
        ratios = ", ".join(f"{tool} {cost[tool] / cost['alone']:.3f}" for tool in tools[1:])
        print(f"{size}: a step alone takes {alone * 1e6:.0f} us; as a multiple of that: {ratios}", flush=True)
    return None


if __name__ == "__main__":
    main()
