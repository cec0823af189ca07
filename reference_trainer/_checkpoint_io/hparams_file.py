"""`hparams.yaml`: plain YAML, which any reader can load without running code."""

import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from reference_trainer._base.errors import MisconfigurationException
from spec.files import FileError, decode, read_bytes, write_text

_MEBIBYTES = 64
_MOST_VALUES = 1_000_000
_MOST_LEVELS = 100
_LONG_NUMBER = r"[-+]?\d[\d:_.]{5000,}+"


def plain(value: Any) -> Any:
    """`value` as dicts, lists, numbers and text."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, Mapping | Namespace):
        items = (vars(value) if isinstance(value, Namespace) else value).items()
        return {key if type(key) is int else str(key): plain(member) for key, member in items}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(member) for member in value]
    return str(getattr(value, "__name__", value))


def write_hparams(hparams: Mapping[str, Any], path: Path) -> None:
    import yaml  # Here, to keep it out of the package's import time.

    write_text(path, yaml.safe_dump(plain(hparams), allow_unicode=True))


def read_hparams(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """Also reads the tuples in Lightning's files."""

        def construct_tuple(self, node: Any) -> tuple[Any, ...]:
            return tuple(self.construct_sequence(node))

    Loader.add_constructor("tag:yaml.org,2002:python/tuple", Loader.construct_tuple)
    path.stat()  # A file that is missing is an `OSError`.
    try:
        text = decode(read_bytes(path, _MEBIBYTES), path)
        # The quick parser refuses the escapes of surrogates, which make no difference to the size.
        events = yaml.parse(re.sub(r"\\u[dD]", r"\\u0", text), getattr(yaml, "CSafeLoader", Loader))
        _check_size(events, path)
        hparams = yaml.load(text, Loader)
    except FileError as error:
        raise MisconfigurationException(f"`hparams_file`: {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise MisconfigurationException(f"`hparams_file` {path} is not plain YAML: {error}") from error
    if not isinstance(hparams, dict):
        raise MisconfigurationException(f"`hparams_file` {path} must be YAML that maps names to values.")
    return hparams


def _check_size(events: Iterable[Any], path: Path) -> None:
    """An alias counts as all that it stands for, since a few lines of them can stand for billions of values."""
    import yaml

    values = 0
    sizes: dict[str | None, int] = {}
    enclosing: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = enclosing.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent) and not event.style and re.fullmatch(_LONG_NUMBER, event.value):
            raise FileError(f"{path} has a number over the limit of 5,000 digits.")
        values += (
            sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else isinstance(event, yaml.NodeEvent)
        )
        if values > _MOST_VALUES or len(enclosing) > _MOST_LEVELS:
            raise FileError(f"{path} is over the limit of {_MOST_VALUES:,} values or {_MOST_LEVELS} levels of nesting.")
