"""A step on two ranks, as a multiple of a hand-written DDP loop's: `python -m tests.benchmarks.ddp`.

Ranks wait for each other, so this takes wall time. Each run is compared with the loops just before and after it.
"""

import argparse
import statistics
import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import reference_trainer as L
from tests.distributed.forks import ddp, on_ranks, rank

WARM_UP = 2
"""Steps that are not timed: torch lays out its buckets in them."""


def network(width):
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())))


def by_hand(batches, net, stamp):
    wrapped, optimizer = DistributedDataParallel(net), torch.optim.AdamW(net.parameters())
    for x, y in batches:
        stamp()
        loss = nn.functional.mse_loss(wrapped(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def by_trainer(batches, net, stamp):
    class Model(L.Module):
        def training_step(self, batch):
            stamp()
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model = Model()
    model.net = net
    ddp().fit(model, batches)


def measure(rounds, steps, width):
    """The trainer's ratios, and the loop's seconds a step."""
    torch.manual_seed(rank())
    batches = [(torch.randn(64, width), torch.randn(64, width)) for _ in range(WARM_UP + steps + 1)]

    def run(contender):
        net, stamps = network(width), []
        contender(batches, net, lambda: stamps.append(time.perf_counter()))
        return (stamps[-1] - stamps[WARM_UP]) / steps, nn.utils.parameters_to_vector(net.parameters())

    run(by_trainer)  # Warms up, and makes the process group.
    ratios, seconds = [], [run(by_hand)[0]]
    for _ in range(rounds):
        (ours, our_weights), (theirs, their_weights) = run(by_trainer), run(by_hand)
        assert torch.equal(our_weights, their_weights), "The trainer did not reach the loop's weights."
        ratios.append(2 * ours / (seconds[-1] + theirs))
        seconds.append(theirs)
    return ratios, seconds


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="how often each contender runs (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=10, help="timed steps in each run (default: %(default)s)")
    parser.add_argument("--width", type=int, default=1024, help="of the four layers (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.rounds < 2 or options.steps < 1 or options.width < 1:
        parser.error("a spread needs at least 2 rounds of at least 1 step, on layers at least 1 wide")
    torch.set_num_threads(1)
    ratios, seconds = on_ranks(lambda: measure(options.rounds, options.steps, options.width), patience=None)[0]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    parameters = sum(each.numel() for each in network(options.width).parameters())
    print(f"Hand-written loop: {statistics.median(seconds) * 1e3:.1f} ms a step, with {parameters:,} parameters.")
    print(f"The trainer's step over it, median (lower to upper quartile): {median:.3f} ({low:.3f}-{high:.3f})")


if __name__ == "__main__":
    main()
