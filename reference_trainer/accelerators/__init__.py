"""The kinds of device that a trainer can run on."""

from reference_trainer.accelerators.accelerator import Accelerator, CPUAccelerator, CUDAAccelerator

__all__ = ["Accelerator", "CPUAccelerator", "CUDAAccelerator"]
