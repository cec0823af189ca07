"""`hparams.yaml`: plain YAML, which any reader can load without running code."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from reference_trainer.errors import MisconfigurationException
from reference_trainer.paths import replacing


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

    with replacing(path) as partial:
        partial.write_text(yaml.safe_dump(plain(hparams), allow_unicode=True), encoding="utf-8")


def read_hparams(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """Also reads the tuples in Lightning's files."""

        def construct_tuple(self, node: Any) -> tuple[Any, ...]:
            return tuple(self.construct_sequence(node))

    Loader.add_constructor("tag:yaml.org,2002:python/tuple", Loader.construct_tuple)
    try:
        hparams = yaml.load(path.read_bytes(), Loader)
    except yaml.YAMLError as error:
        raise MisconfigurationException(f"`hparams_file` {path} is not plain YAML: {error}") from error
    if not isinstance(hparams, dict):
        raise MisconfigurationException(f"`hparams_file` {path} must be YAML that maps names to values.")
    return hparams
