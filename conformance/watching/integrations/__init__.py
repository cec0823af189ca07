"""One class for each trainer or engine. A file whose name starts with `_` holds their helpers."""

from collections.abc import Callable
from importlib.metadata import entry_points

from conformance.watching.discovery import classes_in
from conformance.watching.integration import Integration

ENTRY_POINT_GROUP = "hook_conformance.integrations"


def all_integrations(fault: Callable[[], None]) -> list[type[Integration]]:
    """Return those of this folder, and those that installed packages name. `fault` is told of one that is broken."""
    found = classes_in(__name__, Integration)
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            integration = entry_point.load()
            if not (isinstance(integration, type) and issubclass(integration, Integration) and integration.modules):
                raise TypeError(f"{entry_point.value} is no subclass of Integration that names its `modules`.")
            found.append(integration)
        except Exception:
            fault()
    return found
