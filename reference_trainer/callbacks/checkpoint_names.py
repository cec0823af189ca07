"""Fills in the file-name templates of `ModelCheckpoint`."""

import re
from collections.abc import Mapping
from typing import Any

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._base.paths import as_file_name

# Not `str.format`, to which the dots and brackets in metric names mean attributes and items.
_FIELD = re.compile(r"\{([^{}:]*)(?::([^{}]*))?\}")


def fill_template(template: str, metrics: Mapping[str, Any], equals: str | None) -> str:
    """Replace each `{name}` or `{name:format}`; with `equals`, by the name too. An unknown name counts as 0."""

    def fill(field: re.Match[str]) -> str:
        name, value = field[1], metrics.get(field[1], 0)
        try:
            text = format(value, field[2] or "")
        except ValueError as error:
            raise MisconfigurationException(f"`filename={template!r}` cannot format {name!r}: {error}.") from None
        return text if equals is None else _kept_inside(name) + equals + text

    return _FIELD.sub(fill, template)


def _kept_inside(name: str) -> str:
    """`val/loss` makes a subfolder, as it does in Lightning, but no name leads out of the checkpoint folder."""
    parts = re.split(r"[/\\]", name)
    return as_file_name(name) if any(not part.strip(". ") for part in parts) else name
