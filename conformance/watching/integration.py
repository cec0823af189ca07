"""The base class of the trainers and engines in `integrations/`."""

from types import ModuleType
from typing import ClassVar

from conformance.watching.runtime.context import Context
from conformance.watching.sensors.bundle import Sensors
from conformance.watching.sensors.engines import Engine


class Integration(Engine):
    """What the watcher knows of one library. It imports nothing of that library: the program does, or does not."""

    modules: ClassVar[tuple[str, ...]]
    """`attach` is called with each of these, once the program has imported it."""
    packages: ClassVar[tuple[str, ...]] = ()
    """Top-level packages whose lines are never the user's, wherever they are installed."""

    def __init__(self, context: Context, sensors: Sensors) -> None:
        self.context = context
        self.sensors = sensors

    def attach(self, module: ModuleType) -> None:
        """Wrap the library's calls with `context.patcher`, which takes the wrappers away when watching ends."""
