"""The gain of `overlap_transfer=True`, with a transfer as heavy as the step: `python -m tests.benchmarks.overlap`.

The weight is a kernel that spins on one thread, which leaves the card room for the other stream. Work that fills the
card gains less.
"""

import argparse
import statistics
import time

import torch

from tests.programs import Regression, loader, trainer

CYCLES = 10**7
BATCHES = 50
ROUNDS = 5


class Heavy(Regression):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        torch.cuda._sleep(CYCLES)
        return batch

    def training_step(self, batch):
        torch.cuda._sleep(CYCLES)
        return self.loss(batch)


def seconds(batches, overlap):
    fitted, started = trainer(accelerator="cuda", overlap_transfer=overlap), time.perf_counter()
    fitted.fit(Heavy(), iter(batches))
    torch.cuda.synchronize()
    if fitted.global_step != BATCHES:
        raise SystemExit(f"With overlap_transfer={overlap}, {fitted.global_step} of {BATCHES} steps ran.")
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description="Measure the gain of `overlap_transfer=True`.")
    parser.add_argument("--more-than", type=float, default=0, metavar="RATIO", help="exit with 1 on a smaller gain")
    wanted = parser.parse_args().more_than
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device, and torch finds none.")
    batches = [tuple(each.pin_memory() for each in batch) for batch in loader(BATCHES)]
    _, *ratios = (seconds(batches, False) / seconds(batches, True) for _ in range(ROUNDS + 1))  # The first warms up.
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: {statistics.median(ratios):.2f} times as fast "
        f"with overlap ({min(ratios):.2f} to {max(ratios):.2f})."
    )
    return int(statistics.median(ratios) <= wanted)


if __name__ == "__main__":
    raise SystemExit(main())
