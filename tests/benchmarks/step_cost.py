"""The cost of one step, as a multiple of a bare torch loop's: `python -m tests.benchmarks.step_cost`.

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
    Work("a whole fit", whole=True),
    Work("a whole fit, profiled", whole=True, profiles=True),
    Work("a whole fit of one step", whole=True, steps=1),
    Work("everything off"),
    Work("ten idle callbacks", callbacks=10),
    Work("three self.log a step", logs=True),
    Work('profiler="simple"', profiles=True),
    Work("default settings", defaults=True),
    Work("epochs of two steps", epoch_length=2),
    Work("validation", entry_point="validate"),
    Work("prediction", entry_point="predict"),
)


def measure(rounds, steps):
    """The quartiles of the ratio for each pair of work and contender, and the bare loop's seconds a step."""
    batches = make_batches(steps)
    ratios, bare_seconds = defaultdict(list), defaultdict(list)
    for round_number in range(rounds + 1):
        for work in WORK:
            before = bare_loop(batches, work)
            for name, contender in CONTENDERS.items():
                gc.collect(1)
                if (result := contender(batches, work)) is None:
                    continue
                after = bare_loop(batches, work)
                if result.reached != after.reached:
                    raise SystemExit(f"{name} with {work.title} did not reach the bare loop's weights and output.")
                if round_number:  # The first round only warms up.
                    ratios[work, name].append(2 * result.seconds / (before.seconds + after.seconds))
                    bare_seconds[work].append(after.seconds / (work.steps or steps))
                before = after
    quartiles = {key: statistics.quantiles(values, method="inclusive") for key, values in ratios.items()}
    return quartiles, {work: statistics.median(values) for work, values in bare_seconds.items()}


def report(quartiles, bare_seconds):
    print(f"Step time over the bare loop's: median (lower to upper quartile). torch {torch.__version__}.\n")
    print(f"{'':<24}{'bare':<8}" + "".join(f"{name:<22}" for name in CONTENDERS) + "our overhead / Lightning's")
    for work in WORK:
        spreads = [quartiles.get((work, name)) for name in CONTENDERS]
        cells = ["{1:.2f} ({0:.2f}-{2:.2f})".format(*spread) if spread else "-" for spread in spreads]
        share = (quartiles[work, "reference"][1] - 1) / (quartiles[work, "lightning"][1] - 1)
        bare = f"{bare_seconds[work] * 1e6:.0f} us"
        print(f"{work.title:<24}{bare:<8}" + "".join(f"{cell:<22}" for cell in cells) + f"{share:.3f}")


def draw(quartiles, path):
    from matplotlib.figure import Figure  # Only the chart needs it.

    figure = Figure(figsize=(8, 8), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(CONTENDERS):
        medians = {row: quartiles[work, name][1] for row, work in enumerate(WORK) if (work, name) in quartiles}
        bars = axes.barh([row + (place - 1.5) * 0.22 for row in medians], medians.values(), height=0.22, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(WORK)), [work.title for work in WORK])
    axes.set_xlabel("Step time over a bare torch loop's (lower is better)")
    axes.axvline(1, color="black", linewidth=0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="how often each contender runs (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=400, help="steps in each run (default: %(default)s)")
    parser.add_argument("--chart", metavar="FILE", help="also draw the medians, as PNG or SVG")
    options = parser.parse_args(argv)
    if options.rounds < 2 or options.steps < 1:
        parser.error("a spread needs at least 2 rounds of at least 1 step")
    torch.set_num_threads(1)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quartiles, bare_seconds = measure(options.rounds, options.steps)
    report(quartiles, bare_seconds)
    if options.chart:
        draw(quartiles, options.chart)


if __name__ == "__main__":
    main()
