"""A sharded step on two ranks beside a hand-written FSDP2 loop's and Lightning's, and each rank's memory beside DDP's.

Run it as `python -m tests.benchmarks.sharding`. Ranks wait for each other, so steps are timed by the wall clock. Each
run is compared with the loops just before and after it. Memory is read from Linux's `/proc`.
"""

import argparse
import logging
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reference_trainer as L
from tests.benchmarks.ddp import WARM_UP, network
from tests.distributed.forks import ddp, on_ranks, rank
from tests.sharding.programs import Batches

MEBIBYTE = 2**20


def shard(net, mesh):
    for layer in net[::2]:
        fully_shard(layer, mesh=mesh)
    fully_shard(net, mesh=mesh)


def by_hand(mesh, batches, net, stamp):
    shard(net, mesh)
    optimizer = torch.optim.AdamW(net.parameters())
    for x, y in batches:
        stamp()
        loss = nn.functional.mse_loss(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def module_of(library, net, stamp=lambda: None):
    class Model(library.LightningModule):
        def configure_model(self):
            if self.device_mesh is not None:
                shard(self.net, self.device_mesh["data_parallel"])

        def training_step(self, batch):
            stamp()
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model = Model()
    model.net = net
    return model


def by_trainer(library, batches, net, stamp):
    strategy = library.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    ddp(library, strategy=strategy).fit(module_of(library, net, stamp), Batches(batches))


def by_fsdp_strategy(batches, net, stamp):
    ddp(strategy=L.strategies.FSDPStrategy(auto_wrap_policy={nn.Linear})).fit(
        module_of(L, net, stamp), Batches(batches)
    )


CONTENDERS = {
    "ModelParallelStrategy": partial(by_trainer, L),
    "FSDPStrategy": by_fsdp_strategy,
    "Lightning's ModelParallelStrategy": partial(by_trainer, pl),
}


def time_steps(rounds, steps, width):
    """Each contender's ratios, and the loop's seconds a step."""
    logging.disable(logging.INFO)
    torch.manual_seed(rank())
    batches = [(torch.randn(64, width), torch.randn(64, width)) for _ in range(WARM_UP + steps + 1)]

    def run(contender):
        net, stamps = network(width), []
        contender(batches, net, lambda: stamps.append(time.perf_counter()))
        weights = torch.cat([parameter.to_local().flatten() for parameter in net.parameters()])
        return (stamps[-1] - stamps[WARM_UP]) / steps, weights

    run(by_fsdp_strategy)  # Warms up, and makes the process group.
    loop = partial(by_hand, init_device_mesh("cpu", (2,)))
    ratios, seconds = {name: [] for name in CONTENDERS}, [run(loop)[0]]
    for _ in range(rounds):
        for name, contender in CONTENDERS.items():
            (own, own_weights), (theirs, their_weights) = run(contender), run(loop)
            assert torch.equal(own_weights, their_weights), f"{name} did not reach the loop's weights."
            ratios[name].append(2 * own / (seconds[-1] + theirs))
            seconds.append(theirs)
    return ratios, seconds


def memory(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def peak_growth(is_sharded, layers, width, folder, resumes):
    """How far this rank's memory rises while it makes the model, trains it for two steps, and saves it."""
    batches = [(torch.randn(8, width), torch.randn(8, width))] * 2
    strategy = L.strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type="sharded")
    running = ddp(strategy=strategy if is_sharded else "ddp", max_epochs=1 + resumes)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = memory("VmRSS")
    with running.init_module(empty_init=is_sharded):
        net = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    path = Path(folder, f"{is_sharded}.ckpt")
    running.fit(module_of(L, net), batches, ckpt_path=path if resumes else None)
    running.save_checkpoint(path)
    return memory("VmHWM") - before


def report_memory(layers, width):
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for resumes in (False, True):
            for is_sharded in (False, True):
                work = partial(peak_growth, is_sharded, layers, width, folder, resumes)
                peaks[resumes, is_sharded] = on_ranks(work, patience=None)
    print(f"Peak memory of each rank with {layers * (width + 1) * width:,} parameters, in MiB:")
    for resumes, name in ((False, "from the start"), (True, "resumed")):
        copied, sharded = ([round(peak / MEBIBYTE) for peak in peaks[resumes, kind]] for kind in (False, True))
        ratio = max(peaks[resumes, True]) / max(peaks[resumes, False])
        print(f"  {name}: DDP {copied}, sharded {sharded}, ratio {ratio:.2f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="how often each contender runs (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=10, help="timed steps in each run (default: %(default)s)")
    parser.add_argument("--width", type=int, default=1024, help="of the layers (default: %(default)s)")
    parser.add_argument("--layers", type=int, nargs="*", default=[24, 96], help="of each model whose memory is taken")
    options = parser.parse_args(argv)
    if options.rounds < 2 or options.steps < 1 or options.width < 1:
        parser.error("a spread needs at least 2 rounds of at least 1 step, on layers at least 1 wide")
    work = partial(time_steps, options.rounds, options.steps, options.width)
    ratios, seconds = on_ranks(work, patience=None)[0]
    parameters = sum(parameter.numel() for parameter in network(options.width).parameters())
    print(f"Hand-written FSDP2 loop: {statistics.median(seconds) * 1e3:.1f} ms a step, with {parameters:,} parameters.")
    for name, found in ratios.items():
        low, median, high = statistics.quantiles(found, method="inclusive")
        print(f"{name} over it, median (lower to upper quartile): {median:.3f} ({low:.3f}-{high:.3f})")
    for layers in options.layers:
        report_memory(layers, options.width)


if __name__ == "__main__":
    main()
