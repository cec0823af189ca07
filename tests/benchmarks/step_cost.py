"""The cost of one training step, as a multiple of a bare torch loop's: `python -m tests.benchmarks.step_cost`.

A machine's speed drifts within seconds. So the runs are short and many, and each is compared in CPU time with the
mean of the bare loops just before and just after it.
"""

import argparse
import gc
import logging
import statistics
import warnings
from collections import defaultdict

import torch

from tests.benchmarks.contenders import CONTENDERS, Work, bare_loop, make_batches

WORK = (
    Work("everything off"),
    Work("ten idle callbacks", callbacks=10),
    Work("three self.log a step", logs=True),
    Work('profiler="simple"', profiles=True),
)


def measure(rounds, steps):
    """The ratios of each pair of work and contender, and the bare loop's seconds a step."""
    batches = make_batches(steps)
    ratios, bare_seconds = defaultdict(list), []
    for round_number in range(rounds + 1):
        before = bare_loop(batches)
        for work in WORK:
            for name, contender in CONTENDERS.items():
                gc.collect(1)
                result, after = contender(batches, work), bare_loop(batches)
                if result.weights != after.weights:
                    raise SystemExit(f"{name} with {work.title} did not reach the bare loop's weights.")
                if round_number:  # The first round only warms up.
                    ratios[work, name].append(2 * result.seconds / (before.seconds + after.seconds))
                    bare_seconds.append(after.seconds / steps)
                before = after
    return ratios, bare_seconds


def report(ratios, bare_seconds):
    print(f"Bare loop: {statistics.median(bare_seconds) * 1e6:.0f} microseconds a step, torch {torch.__version__}.")
    print("Step time over the bare loop's: median (lower to upper quartile).\n")
    print(f"{'':<24}" + "".join(f"{name:<22}" for name in CONTENDERS) + "our overhead / Lightning's")
    for work in WORK:
        spread = {name: statistics.quantiles(ratios[work, name], method="inclusive") for name in CONTENDERS}
        cells = [f"{median:.2f} ({low:.2f}-{high:.2f})" for low, median, high in spread.values()]
        share = (spread["reference"][1] - 1) / (spread["lightning"][1] - 1)
        print(f"{work.title:<24}" + "".join(f"{cell:<22}" for cell in cells) + f"{share:.3f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="how often each contender runs (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=200, help="steps in each run (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.rounds < 2 or options.steps < 1:
        parser.error("a spread needs at least 2 rounds of at least 1 step")
    torch.set_num_threads(1)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report(*measure(options.rounds, options.steps))


if __name__ == "__main__":
    main()
