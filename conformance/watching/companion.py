"""The base class of what uses a watched process for a purpose other than the checks."""

from pathlib import Path

from conformance.watching.runtime.context import Context
from conformance.watching.sensors.bundle import Sensors


class Companion:
    """Makes another use of the watcher's sensors.

    It is made with the watcher, if `Settings.companions` names it. `folder` is shared by all the processes.
    """

    def __init__(self, context: Context, sensors: Sensors, folder: Path) -> None:
        self.context = context
        self.sensors = sensors
        self.folder = folder

    def attach(self) -> None:
        """Begin, once the sensors are in place."""

    def finish(self) -> None:
        """Leave the results in `folder`. It is called only in a process that has done some work."""
