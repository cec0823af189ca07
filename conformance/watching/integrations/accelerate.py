"""Accelerate's loaders. Its optimizers and schedulers hand each call on to torch's, where the sensors see it."""

from conformance.watching.integration import Integration
from conformance.watching.runtime.places import programs_frames
from conformance.watching.runtime.static import module_of


class Accelerate(Integration):
    modules = ("accelerate.data_loader",)
    packages = ("accelerate",)

    def is_sound_sampler(self, kind: type) -> bool:
        return module_of(kind).startswith("accelerate.")

    def is_fetching_for_all_ranks(self) -> bool:
        return any(frame.f_code.co_qualname == "DataLoaderDispatcher.__iter__" for frame in programs_frames())
