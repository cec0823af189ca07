"""The import and the digits example, beside Lightning: `python -m tests.benchmarks.whole_programs`.

Each run is a fresh process, and the two libraries take turns.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
LIBRARIES = ("reference_trainer", "pytorch_lightning")
IMPORT = """
import time, torch
started = time.process_time()
import reference_trainer
print(time.process_time() - started)
"""
MEASURED = """
import resource, time
print(time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, *trainer.callback_metrics.values())
"""


def last_line(program, library):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "program.py")
        script.write_text(program.replace(LIBRARIES[0], library), encoding="utf-8")
        done = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{library} failed:\n{done.stderr}")
    return done.stdout.splitlines()[-1].split()


def measure_once(library):
    seconds, peak, *metrics = last_line((ROOT / "docs/examples/digits.py").read_text("utf-8") + MEASURED, library)
    mebibytes = int(peak) / (2**20 if sys.platform == "darwin" else 2**10)
    figures = {"import above torch, s": float(last_line(IMPORT, library)[0]), "digits, CPU s": float(seconds)}
    return {**figures, "digits, peak MiB": mebibytes}, metrics


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how often each program runs (default: %(default)s)")
    for package in ("spec", "reference_trainer"):  # pip has compiled Lightning, and Python may be told not to cache.
        compileall.compile_dir(ROOT / package, quiet=1)
    rounds = [[measure_once(library) for library in LIBRARIES] for _ in range(max(1, parser.parse_args(argv).rounds))]
    if any(ours[1] != theirs[1] for ours, theirs in rounds):
        raise SystemExit("The two libraries did not reach the same test metrics.")
    print(f"{'':<24}{'reference':>10}{'lightning':>11}   ratio: median (least to most)")
    for name in rounds[0][0][0]:
        pairs = [(ours[0][name], theirs[0][name]) for ours, theirs in rounds]
        medians, ratios = map(statistics.median, zip(*pairs, strict=True)), [ours / theirs for ours, theirs in pairs]
        spread = f"{statistics.median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})"
        print("{:<24}{:>10.2f}{:>11.2f}   {}".format(name, *medians, spread))


if __name__ == "__main__":
    main()
