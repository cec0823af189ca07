"""The accelerators that `Trainer(accelerator=...)` knows by name."""

from reference_trainer.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator

_CANDIDATES: dict[str, tuple[type[Accelerator], ...]] = {
    "auto": (MPSAccelerator, CUDAAccelerator, CPUAccelerator),
    "gpu": (MPSAccelerator, CUDAAccelerator),
    "cpu": (CPUAccelerator,),
    "cuda": (CUDAAccelerator,),
    "mps": (MPSAccelerator,),
}


def accelerator_named(name: object) -> Accelerator | None:
    """The name's first candidate that is available, else its last. `None` if it is not a name."""
    if not isinstance(name, str) or name not in _CANDIDATES:
        return None
    kinds = _CANDIDATES[name]
    return next((kind for kind in kinds if kind.is_available()), kinds[-1])()
