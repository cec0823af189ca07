"""The TOML or JSON file in which users declare hooks of their own."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from spec.files import TOML_LIMITS, FileError, parse_json, parse_toml, read_text
from spec.model import Hook
from spec.registry import CUSTOM_FIELDS, REGISTRY, Registry
from spec.spelling import closest

FORMAT = 1
HOOK_LIMIT = 500
_MOST_ITEMS = 100
_LONGEST_DOC = 100_000
_LONGEST_TEXT = 1000
_SHAPE = "It takes `format` and `hook`, a list of entries: in TOML, write each under [[hook]]."


def load_registry(path: str | os.PathLike[str]) -> Registry:
    """The standard registry, extended by the hooks that a `.toml` or `.json` file declares.

    Raises:
        FileError: The file cannot be read or has a mistake. The message names the entry and the field.
    """
    registry, path = REGISTRY, Path(path)
    hooks: dict[str, Hook] = {}
    for number, entry in enumerate(_entries(path), start=1):
        name = entry.get("name") if isinstance(entry, dict) else None
        where = f"{path}, hook {number}" + (f" ({name:.100})" if isinstance(name, str) else "")
        try:
            hook = _read_hook(entry)
            if hook.name in hooks:
                raise ValueError("`name`: an earlier entry has it too")
            registry.check_custom(hook)
        except ValidationError as error:
            raise FileError(f"{where}: {_first_problem(error)}.") from None
        except ValueError as error:
            raise FileError(f"{where}: {error}.") from None
        hooks[hook.name] = hook
    return registry.extended(*hooks.values())


def _entries(path: Path) -> list[Any]:
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    document = parse_json(text, path, TOML_LIMITS, unique_keys=True) if is_json else parse_toml(text, path)
    if not isinstance(document, dict):
        raise FileError(f"{path} is not a table of keys. {_SHAPE}")
    if document.get("format", FORMAT) != FORMAT:
        raise FileError(f"{path} has format {document['format']!r:.100}, and this release reads format {FORMAT}.")
    if unknown := sorted(document.keys() - {"format", "hook"}):
        raise FileError(f"{path} has the unknown key {unknown[0]!r:.100}. {_SHAPE}")
    entries = document.get("hook")
    if not (isinstance(entries, list) and entries):
        raise FileError(f"{path} declares no hook. {_SHAPE}")
    if len(entries) > HOOK_LIMIT:
        raise FileError(f"{path} has {len(entries)} hooks, and the limit is {HOOK_LIMIT}.")
    return entries


def _read_hook(entry: Any) -> Hook:
    if not isinstance(entry, dict):
        raise ValueError("an entry is a table with `name`, `doc` and `owners`")
    if unknown := sorted(entry.keys() - set(CUSTOM_FIELDS)):
        close = closest(unknown[0], CUSTOM_FIELDS)
        hint = f"Use `{close[0]}`" if close else f"The fields are {', '.join(CUSTOM_FIELDS)}"
        raise ValueError(f"`{unknown[0]:.100}`: there is no such field. {hint}")
    for field, value in entry.items():
        _check_size(field, value)
    if isinstance(entry.get("parameters"), list):
        entry["parameters"] = [{"name": each} if isinstance(each, str) else each for each in entry["parameters"]]
    return Hook(**entry)


def _check_size(field: str, value: Any) -> None:
    """Names and signatures go into every check, row and page of a hook."""
    longest = _LONGEST_DOC if field == "doc" else _LONGEST_TEXT
    if isinstance(value, str) and len(value) > longest:
        raise ValueError(f"`{field}`: a text is over the limit of {longest:,} characters")
    if isinstance(value, list | dict):
        if len(value) > _MOST_ITEMS:
            raise ValueError(f"`{field}`: it is over the limit of {_MOST_ITEMS} items")
        for member in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_size(field, member)


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    field = ".".join(part for part in problem["loc"] if isinstance(part, str))
    message = problem["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
    return f"`{field}`: {message}" if field else message
