import subprocess
import sys
from pathlib import Path

import torch

PROGRAMS = Path(__file__).with_name("programs")
BRIDGE = ("-m", "reference_trainer")


def outcome(folder, file, *command):
    """What Python, run in `folder` with those arguments, saves in `file`."""
    folder.mkdir(exist_ok=True)
    ran = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stderr[-4000:]
    return as_lists(torch.load(folder / file))


def as_lists(value):
    if isinstance(value, dict):
        return {name: as_lists(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_lists(each) for each in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value
