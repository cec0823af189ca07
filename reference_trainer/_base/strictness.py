"""Whether a checkpoint's weights have to fit a module exactly."""

from typing import Any


def loads_strictly(module: Any) -> bool:
    """Read the module's `strict_loading`, for which `None` means the default."""
    return module.strict_loading is None or bool(module.strict_loading)
