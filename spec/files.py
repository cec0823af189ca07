"""Reads users' files within stated limits, and replaces files whole or not at all."""

import codecs
import errno
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple


class FileError(ValueError):
    """A file cannot be used. The message names it, and says why."""


class Limits(NamedTuple):
    """What a file may hold. Parsed, a few bytes can take a hundred times their size, so size alone is no bound."""

    mebibytes: int = 20
    values: int = 1_000_000
    containers: int = 200_000
    """Lists and tables."""


JSON_LIMITS = Limits()
TOML_LIMITS = Limits(values=100_000, containers=25_000)
SIZE_LIMIT = JSON_LIMITS.mebibytes * 2**20
NESTING_LIMIT = 32
WORD_LIMIT = 1000
"""The characters of a number or an unquoted key in TOML."""

_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Closing quotes are optional and nothing backtracks, so damaged text is also scanned once.
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_TOML_STRING_OR_COMMENT = (
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+"
)


def read_bytes(path: Path, mebibytes: int = JSON_LIMITS.mebibytes) -> bytes:
    """The contents of a file or a pipe, unless they are larger than that."""
    try:
        with path.open("rb") as file:
            raw = file.read(mebibytes * 2**20 + 1)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > mebibytes * 2**20:
        raise FileError(f"{path} is over the limit of {mebibytes} MiB.")
    return raw


def decode(raw: bytes, path: Path) -> str:
    """Return the text of a user's file: Unicode, with or without a byte order mark, or Windows-1252."""
    from bs4.dammit import UnicodeDammit  # Here, because most programs read no file and the import is slow.

    if raw in _EMPTY:
        return ""
    text = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "windows-1252"])
    is_a_guess = not str(text.original_encoding).startswith(("utf-", "windows-1252"))
    if text.unicode_markup is None or text.contains_replacement_characters or is_a_guess:
        raise FileError(f"{path} is not text. Save it as UTF-8.")
    return text.unicode_markup


def read_text(path: Path) -> str:
    """The text of a file, with each kind of line ending as a line feed."""
    return decode(read_bytes(path), path).replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, path: Path, limits: Limits = JSON_LIMITS, *, unique_keys: bool = False) -> Any:
    """The document in the text of `path`. With `unique_keys`, a repeated key is a mistake, not a replacement."""
    if _excess(text, limits, ","):  # Counting is quick, and what is inside strings can only add to the count.
        _check_counts(_without(_JSON_STRING, text, path, limits), path, limits, ",")
    with _parsing("JSON", path):
        document = json.loads(text, object_pairs_hook=_without_repeats if unique_keys else None)
    return _shallow(document, path)


def parse_toml(text: str, path: Path, limits: Limits = TOML_LIMITS) -> dict[str, Any]:
    """The document in the text of `path`."""
    # Every TOML file is read here. tomlkit, which rewrites a file and keeps its comments, is about 50 times slower, and
    # `tomllib` refuses the TOML 1.1 escapes that tomlkit can write.
    import tomli

    bare = _without(_TOML_STRING_OR_COMMENT, text, path, limits)
    _check_counts(bare, path, limits, ",=.")
    if re.search(rf"(?<![\w+-])[\w+-]{{{WORD_LIMIT + 1}}}", bare):
        raise FileError(f"{path} has a number or a key over the limit of {WORD_LIMIT} characters.")
    brackets = (1 if each[0] in "[{" else -1 for each in islice(re.finditer(r"[][{}]", bare), 2 * limits.containers))
    dotted_key = rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{NESTING_LIMIT}}}"
    if any(depth > NESTING_LIMIT for depth in accumulate(brackets)) or re.search(dotted_key, bare):
        raise _too_deep(path)
    with _parsing("TOML", path):
        document = tomli.loads(text)
    _shallow(document, path)
    return document


def _without(pattern: str, text: str, path: Path, limits: Limits) -> str:
    """`text` with a letter in place of each string, since only what is outside them gives a file its structure."""
    bare, found = re.subn(pattern, "s", text, count=2 * limits.values + 1, flags=re.DOTALL)
    if found > 2 * limits.values:  # Each value may have a key.
        raise FileError(f"{path} is over the limit of {limits.values:,} values.")
    return bare


def _excess(text: str, limits: Limits, separators: str) -> str | None:
    if sum(map(text.count, "[{")) > limits.containers:
        return f"{limits.containers:,} lists and tables"
    return f"{limits.values:,} values" if sum(map(text.count, separators)) > limits.values else None


def _check_counts(bare: str, path: Path, limits: Limits, separators: str) -> None:
    if excess := _excess(bare, limits, separators):
        raise FileError(f"{path} is over the limit of {excess}.")


def _too_deep(path: Path) -> FileError:
    return FileError(f"{path} is nested beyond the limit of {NESTING_LIMIT} levels.")


def _shallow(document: Any, path: Path) -> Any:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(NESTING_LIMIT):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for each in members for member in each if type(member) in (dict, list)]
    if level:
        raise _too_deep(path)
    return document


@contextmanager
def _parsing(language: str, path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise FileError(f"{path} is not valid {language}: {error!s:.300}") from None
    except RecursionError:
        raise _too_deep(path) from None
    except MemoryError:
        raise FileError(f"{path} does not fit in memory.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block succeeds. A failure leaves the earlier file as it was.

    Folders are made, a symbolic link is followed, and the file keeps its mode and owner. A pipe or a device has
    nothing to lose, and is written directly. A file that can be written but not replaced, such as one that is mounted
    into a container, is copied over once its new contents are complete.
    """
    path = Path(path)
    if (path.exists() and not path.is_file()) or re.match(r"/dev/(std|fd/)|/proc/", os.path.abspath(path)):
        yield path
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    earlier = target.stat() if target.exists() else None
    if earlier and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    folder = tempfile.gettempdir() if earlier and not os.access(target.parent, os.W_OK) else target.parent
    partial = Path(folder, f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o600 if earlier else 0o666, exist_ok=False)
        yield partial
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        if earlier:
            with suppress(OSError, AttributeError):  # Not every user, system or file system can set these.
                os.chown(partial, earlier.st_uid, earlier.st_gid)
            with suppress(OSError):
                shutil.copymode(target, partial)
        try:
            partial.replace(target)
        except OSError as error:
            if not earlier or error.errno not in (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM):
                raise
            shutil.copyfile(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Replace a file with UTF-8 text, whole or not at all. A failure raises `OSError`."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
