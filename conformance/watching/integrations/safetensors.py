"""The `safetensors` files that a program reads or writes whole."""

from pathlib import PosixPath, WindowsPath
from types import ModuleType
from typing import Any

from conformance.watching.gauges.states import PROBES
from conformance.watching.integration import Integration
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.static import is_one_of
from conformance.watching.runtime.values import unseen

_FLATTENING = ("_flatten_as_ptr", "_flatten")
"""The function that each save hands its tensors to, under its new name and its old one."""
_FLOATS = ("F16", "BF16", "F32", "F64")
_MOST_FILES = 8


class Safetensors(Integration):
    modules = ("safetensors.torch",)

    def attach(self, module: ModuleType) -> None:
        self._open = module.safe_open
        self._files_left = _MOST_FILES
        patcher = self.context.patcher
        # `load_file` calls nothing else of Python's. The class keeps its public place, `safetensors.safe_open`.
        patcher.wrap(module, "safe_open", _path_of, self._after_opening)
        if name := next((name for name in _FLATTENING if name in vars(module)), None):
            patcher.wrap(module, name, lambda args, _: self.sensors.modules.listener.before_saving(args[0]))

    def _after_opening(self, path: Any, _: object, error: BaseException | None) -> None:
        """Map the file once more, since the tensors that the program gets pass through no function of Python's."""
        if error is not None or not self._files_left:
            return
        self._files_left -= 1
        with unseen(), self._open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys() if name.endswith("weight")}  # noqa: SIM118
            names = [name for name, part in slices.items() if len(part.get_shape()) > 1 and part.get_dtype() in _FLOATS]
            matrices = {name: file.get_tensor(name) for name in names[:: len(names) // PROBES + 1]}
            self.sensors.modules.listener.file_sampled(matrices)


def _path_of(args: Arguments, kwargs: Keywords) -> Any:
    """Return the file's path, unless reading it would run code of the user's."""
    path = argument(args, kwargs, 0, "filename")
    return path if is_one_of(type(path), str, PosixPath, WindowsPath) else None
