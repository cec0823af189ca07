"""Lists the fixes of Lightning's changelog in a seeded order, for the blind measurement in `blind.toml`."""

import argparse
import random
import re
from pathlib import Path

from packaging.version import Version

SEED = 14
FIRST, LAST = Version("1.6.0"), Version("2.6.6")
TOPICS = re.compile(
    r"hook|on_[a-z]+_|loop|epoch|batch|_step|dataloader|datamodule|sampler|fetch|\blog|metric|resum|restart|restor"
    r"|checkpoint|schedul|validat|sanity|stopping|accumul|profil",
    re.IGNORECASE,
)
# What needs other hardware, another package or a tool around the trainer.
ELSEWHERE = re.compile(
    r"deepspeed|fsdp|sharded|xla|tpu|ipu|hpu|\bmps|cuda|gpu|horovod|bagua|colossal|hivemind|apex|slurm|spawn|wandb"
    r"|mlflow|comet|neptune|tensorboard|csvlogger|rich|tqdm|progress ?bar|cli\b|tuner|lr_?find|batchsizefinder|lite\b"
    r"|fabric|summary|pruning|quantiz|swa\b|weightaverag|finetun|torchscript|onnx|fault.toleran|fsspec|hparams|hyperparam",
    re.IGNORECASE,
)


def fixes(changelog):
    """Each entry under a "Fixed" heading, with its release."""
    release, heading = None, ""
    for line in changelog.splitlines():
        if line.startswith("## "):
            number = re.match(r"## \[(\d[\d.]*)\]", line)
            release = number and Version(number[1])
        elif line.startswith("### "):
            heading = line[4:].strip()
        elif line.startswith("- ") and heading == "Fixed" and release and FIRST <= release <= LAST:
            yield str(release), re.sub(r"\]\(http[^)]*\)", "]", line[2:])


def drawn(changelog):
    pool = [fix for fix in fixes(changelog) if TOPICS.search(fix[1]) and not ELSEWHERE.search(fix[1])]
    random.Random(SEED).shuffle(pool)
    return pool


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("changelog", type=Path, help="pytorch_lightning/CHANGELOG.md of release 2.6.6")
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    arguments = parser.parse_args()
    order = drawn(arguments.changelog.read_text(encoding="utf-8"))
    print(f"{len(order)} fixes")
    for place in range(arguments.first, arguments.last + 1):
        print(place, *order[place - 1])
