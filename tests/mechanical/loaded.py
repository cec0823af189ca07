"""Imports Lightning once, in the process of which each mutant is a fork."""

import gc
import signal
from collections import defaultdict
from pathlib import Path
from types import FunctionType

import pytorch_lightning
import torch
import torch._dynamo

from conformance.adapters.lightning import PyTorchLightningAdapter
from conformance.execution.runner import Runner
from conformance.scenario.matrix import MATRIX
from tests.mechanical.mutations import apply

PACKAGE = Path(pytorch_lightning.__file__).parent
CPU_SECONDS = 8
"""For one scenario, of which the slowest needs under one. By the clock, a busy machine would look like a hang."""


class Mutant(PyTorchLightningAdapter):
    def __init__(self, mutation):
        super().__init__()
        path = PACKAGE / mutation.path
        apply(mutation, path, _FUNCTIONS[str(path)])

    def run(self, scenario, kit):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process.
        try:
            return super().run(scenario, kit)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def _functions_by_file():
    found = defaultdict(list)
    for each in gc.get_objects():
        if type(each) is FunctionType:
            found[each.__code__.co_filename].append(each)
    return found


_FUNCTIONS = _functions_by_file()
torch.set_num_threads(1)
if not torch.cuda.device_count():  # With a device, a fork cannot train after a backward pass.
    Runner(PyTorchLightningAdapter).run(MATRIX["validation"])  # A first fit imports much more.
gc.freeze()
