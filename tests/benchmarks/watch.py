"""What watching costs a Lightning step, beside TraceML: `python -m tests.benchmarks.watch`.

Each tool runs this file as its program, and so does Python alone. A machine's speed drifts within seconds, so they all
run at once and take short turns on one core. A step costs the CPU time of all the tool's threads and processes, from
the third epoch to the last. That includes what a tool does by the clock while it waits, which overstates its cost. So
the training process's time in its own turns is printed too, which understates it.

The long step is the tiny one with products of matrices in it, which push the rest out of the processor's caches. No
tool observes those, and their speed depends on where in memory a process has them. So they count for every tool as
they took alone.

Two things blur the step with 2,000 tensors. A program with one thread is spared the C library's locks, which one with
a progress bar, a GPU or torch's default threads never is. And a full garbage collection takes as long as eight steps,
while it is chance how many fall in a run. So that size runs twice, and the second time each program has an idle thread
and calls `gc.freeze()` after its warm-up.
"""

import argparse
import gc
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

STEPS = 50
WARM_UP_EPOCHS = 2
ROWS = 32
WIDTH = 1024
TOOLS = ("watch", "TraceML", "thread", "alone")
"""A "thread" only sleeps. With a second thread, the C library takes its locks in earnest. "alone" shows the noise."""
PATIENCE = 180
"""In seconds, for a program to start, to take its turn or to end."""


class Size(NamedTuple):
    epochs: int
    steps_per_turn: int
    rounds: int
    layers: int = 3
    """Each has two parameter tensors."""
    seconds_of_products: float = 0.0
    is_steadied: bool = False


SIZES = {
    "tiny": Size(epochs=100, steps_per_turn=STEPS, rounds=3),
    "20 ms": Size(epochs=28, steps_per_turn=2, rounds=1, seconds_of_products=0.0185),
    "2,000 tensors": Size(epochs=12, steps_per_turn=1, rounds=2, layers=1000),
    "2,000 tensors, steadied": Size(epochs=12, steps_per_turn=1, rounds=3, layers=1000, is_steadied=True),
}


class Cost(NamedTuple):
    """The CPU seconds of a step."""

    whole: float
    in_turns: float
    products: float
    """These are no part of the other two."""


# The program.


def make_product():
    import torch

    inputs = torch.randn(ROWS, WIDTH)
    square = torch.randn(WIDTH, WIDTH)
    return lambda: (inputs @ square).relu_().sum()


class Turns:
    """Makes the program wait for its turns, and adds up its CPU time."""

    def __init__(self, folder):
        self.in_turns = 0.0
        self.in_products = 0.0
        self._began = time.process_time()
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(str(folder / "turns"))
        self._launcher = psutil.Process(int((folder / "launcher").read_text()))

    def wait(self):
        self.in_turns += time.process_time() - self._began
        self._connection.send(b".")
        if not self._connection.recv(1):
            raise SystemExit("The benchmark has ended.")
        self._began = time.process_time()

    def read_clocks(self):
        """Return the seconds so far. Call it at the start of a turn."""
        processes = [self._launcher, *self._launcher.children(recursive=True)]
        others = sum(sum(process.cpu_times()[:2]) for process in processes if process.pid != os.getpid())
        return Cost(time.process_time() + others - self.in_products, self.in_turns - self.in_products, self.in_products)

    def leave(self):
        self.wait()  # Ending a run is hard work, which must not fall in another's last turn.
        self._connection.close()


def train(tool, size, products, folder):
    import pytorch_lightning as pl
    import torch

    if tool == "thread" or size.is_steadied:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    product = make_product()
    first_step = STEPS * WARM_UP_EPOCHS
    last_step = STEPS * size.epochs
    steps = iter(range(last_step + 1))
    readings = []

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(size.layers)))
            for layer in self.net:
                torch.nn.init.orthogonal_(layer.weight)  # Gradients then reach the first of any number of layers.

        def training_step(self, batch):
            step = next(steps)
            if step == first_step and size.is_steadied:
                gc.freeze()
            if not step % size.steps_per_turn:
                turns.wait()
            if step in (first_step, last_step):
                readings.append(turns.read_clocks())
            if products:
                began = time.thread_time()
                for _ in range(products):
                    product()
                turns.in_products += time.thread_time() - began
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=3e-3 / size.layers**2)

    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(STEPS * 4, 8)), 4)
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=last_step + 1, **off)
    model = Model()
    if hasattr(os, "sched_setaffinity"):  # Two cores need not be equally fast.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    turns = Turns(folder)
    turns.wait()
    trainer.fit(model, loader)
    cost = [(last - first) / (last_step - first_step) for first, last in zip(*readings, strict=True)]
    (folder / "cost.json").write_text(json.dumps(cost))
    turns.leave()


# The benchmark.


def count_products(seconds):
    """Return how many products take that long on this machine."""
    if not seconds:
        return 0
    import torch

    torch.set_num_threads(1)
    return round(seconds / statistics.median(timeit.repeat(make_product(), number=1, repeat=300)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command_of(tool, arguments):
    if tool == "watch":
        return ["-m", "conformance", "watch", "--profile=profile.json", __file__, *arguments]
    if tool == "TraceML":
        hosts = [f"--{name}=127.0.0.1" for name in ("aggregator-bind-host", "aggregator-host", "master-addr")]
        ports = [f"--{name}-port={free_port()}" for name in ("aggregator", "master")]
        launch = "from traceml_ai.launcher.cli import main; main()"
        return ["-c", launch, "run", __file__, *hosts, *ports, "--args", *arguments]
    return [__file__, *arguments]


class Run:
    """One tool, running the program. `cleanup` ends it."""

    def __init__(self, tool, size, products, cleanup):
        self._tool = tool
        self._steps = STEPS * size.epochs + 1
        self._folder = folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._server = cleanup.enter_context(socket.create_server(str(folder / "turns"), family=socket.AF_UNIX))
        self._connection = None
        path = os.pathsep.join(filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, "PYTHONHASHSEED": "0"}
        command = [sys.executable, *command_of(tool, ["--train", tool, json.dumps(size), str(products), str(folder)])]
        with (folder / "output").open("w") as output:
            self._process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        cleanup.callback(self._end)
        (folder / "launcher").write_text(str(self._process.pid))

    def wait_until_ready(self):
        self._server.settimeout(1)
        for _ in range(PATIENCE):
            with suppress(TimeoutError):
                self._connection, _ = self._server.accept()
            if self._connection is not None or self._process.poll() is not None:
                break
        if self._connection is None:
            self._fail()
        self._connection.settimeout(PATIENCE)
        self._connection.recv(1)

    def take_turn(self):
        """Let the program run until it waits again. Return False if it has ended instead."""
        self._connection.send(b".")
        return bool(self._connection.recv(1))

    def cost(self):
        if self._process.wait(PATIENCE):
            self._fail()
        recorded = self._recorded_steps()
        if recorded != self._steps:
            # TraceML now and then loses some steps, which can only lower its figure.
            if self._tool == "watch" or recorded < 0.75 * self._steps:
                raise SystemExit(f"{self._tool} recorded {recorded} of {self._steps} steps.")
            print(f"  {self._tool} recorded {recorded} of {self._steps} steps in one round.")
        return Cost(*json.loads((self._folder / "cost.json").read_text()))

    def _recorded_steps(self):
        if self._tool == "TraceML":
            (summary,) = self._folder.glob("logs/*/final_summary.json")
            return json.loads(summary.read_text())["step_time"]["metadata"]["training_total_steps"]
        if self._tool == "watch":
            tree = json.loads((self._folder / "profile.json").read_text())["tree"]
            return sum(row["calls"] for row in tree if row["path"][-1].endswith("training_step"))
        return self._steps

    def _fail(self):
        raise SystemExit(f"{self._tool} failed:\n{(self._folder / 'output').read_text()}")

    def _end(self):
        if self._connection is not None:
            self._connection.close()
        self._process.terminate()
        self._process.wait()


def measure(tools, size, products):
    """Return the cost of a step under each tool, in one round."""
    with ExitStack() as cleanup:
        runs = [Run(tool, size, products, cleanup) for tool in tools]
        for run in runs:
            run.wait_until_ready()
        running = runs
        while running:
            running = [run for run in running if run.take_turn()]
        return [run.cost() for run in runs]


def report(title, tools, rounds):
    """Print the medians. In each round, the first cost is that of the step alone."""
    seconds = statistics.median(costs[0].whole + costs[0].products for costs in rounds)
    print(f"{title}: a step alone takes {seconds * 1e3:.2f} ms")
    for position, tool in enumerate(tools, start=1):
        pairs = [(costs[position], costs[0]) for costs in rounds]
        whole = [(own.whole + base.products) / (base.whole + base.products) for own, base in pairs]
        in_turns = [(own.in_turns + base.products) / (base.in_turns + base.products) for own, base in pairs]
        spread = f"{statistics.median(whole):.3f} times that ({min(whole):.3f} to {max(whole):.3f})"
        print(f"  {tool:8}{spread}; the training process in its turns, {statistics.median(in_turns):.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="by default, each size has a number of its own")
    parser.add_argument("--epochs", type=int, help="likewise")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS[:2])
    parser.add_argument("--train", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        tool, size, products, folder = options.train
        train(tool, Size(*json.loads(size)), int(products), Path(folder))
        return
    if "TraceML" in options.tools and not find_spec("traceml_ai"):
        raise SystemExit("TraceML is not installed. Run `tox -e benchmark`, or `pip install traceml-ai==0.5.0`.")
    for title in options.sizes:
        size = SIZES[title]._replace(epochs=options.epochs or SIZES[title].epochs)
        products = count_products(size.seconds_of_products)
        rounds = [measure(["alone", *options.tools], size, products) for _ in range(options.rounds or size.rounds)]
        report(title, options.tools, rounds)


if __name__ == "__main__":
    main()
