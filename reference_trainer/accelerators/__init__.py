"""The kinds of device that a trainer can run on."""

from reference_trainer.accelerators.accelerator import Accelerator
from reference_trainer.accelerators.cpu import CPUAccelerator
from reference_trainer.accelerators.cuda import CUDAAccelerator
from reference_trainer.accelerators.mps import MPSAccelerator
from reference_trainer.accelerators.xla import XLAAccelerator

__all__ = ["Accelerator", "CPUAccelerator", "CUDAAccelerator", "MPSAccelerator", "XLAAccelerator"]
