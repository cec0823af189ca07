"""Makes and recognises the file names of `ModelCheckpoint`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.paths import as_file_name

# Not `str.format`, to which the dots and brackets in metric names mean attributes and items.
_FIELD = re.compile(r"\{([^{}:]*)(?::([^{}]*))?\}")
_NUMBER = r"\s*[-+]?(?:[\d.,_]+(?:[eE][-+]?\d+)?%?|nan|inf)"


def fill_template(template: str, metrics: Mapping[str, Any], equals: str | None) -> str:
    """Replace each `{name}` or `{name:format}`; with `equals`, by the name too. An unknown name counts as 0."""

    def fill(field: re.Match[str]) -> str:
        name = field[1]
        value = metrics.get(field[1], 0)
        try:
            text = format(value, field[2] or "")
        except ValueError as error:
            raise MisconfigurationException(f"`filename={template!r}` cannot format {name!r}: {error}.") from None
        return text if equals is None else _kept_inside(name) + equals + text

    return _FIELD.sub(fill, template)


def template_pattern(template: str, equals: str | None) -> str:
    """Return a regular expression for what `fill_template` makes of it. `epoch` and `step` are named groups."""
    pattern = ""
    position = 0
    for field in _FIELD.finditer(template):
        name = field[1]
        label = "" if equals is None else _kept_inside(name) + equals
        is_new_counter = name in ("epoch", "step") and f"(?P<{name}>" not in pattern
        pattern += re.escape(template[position : field.start()] + label)
        pattern += rf"\s*(?P<{name}>\d+)(?:\.0*)?" if is_new_counter else _NUMBER
        position = field.end()
    return pattern + re.escape(template[position:])


def _kept_inside(name: str) -> str:
    """Return a metric's name as it goes into a path.

    `val/loss` makes a subfolder, as it does in Lightning, but no name leads out of the checkpoint folder.
    """
    parts = re.split(r"[/\\]", name)
    return as_file_name(name) if any(not part.strip(". ") for part in parts) else name


def moved_to(folder: str, earlier: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `ModelCheckpoint`'s state with each path below `earlier` at the same place below `folder`."""

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {move(path): score for path, score in value.items()}
        if isinstance(value, str) and value.startswith((f"{earlier}/", f"{earlier}\\")):
            return os.path.join(folder, value[len(earlier) + 1 :])
        return value

    return {name: move(value) for name, value in state.items()}
