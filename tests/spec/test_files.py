"""Reading users' files within limits, and replacing files."""

import codecs
import errno
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from spec.files import FileError, Limits, parse_json, parse_toml, read_text, replacing, write_text
from tests.suite.commands import ENVIRONMENT

FILE = Path("file")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and limits")


@pytest.mark.parametrize("text", ["", "é", "€ß", "a = 'Größe “x” … œ'\n", '<?xml version="1.0" encoding="koi8-r"?>é'])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "cp1252"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_even_the_shortest_text_reads_the_same_in_each_encoding(text, mark, encoding, caplog):
    FILE.write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
    assert read_text(FILE) == text
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_byte_order_mark(encoding):
    FILE.write_text("a = 'Größe 名前'\n", encoding=encoding)
    assert read_text(FILE) == "a = 'Größe 名前'\n"


def test_bytes_of_no_supported_encoding_are_refused_not_guessed_at():
    FILE.write_bytes("、これは日本語の文章です。".encode("shift_jis") * 20)
    with pytest.raises(FileError, match="file is not text"):
        read_text(FILE)


HOSTILE = {
    "dotted key": ("'a' + '.a' * 30_000 + '=1'", "32 levels"),
    "quoted dotted header": ("""'[a' + ' . "a"' * 30_000 + ']'""", "32 levels"),
    "nested arrays": ("'a=' + '[' * 9_000 + ']' * 9_000", "32 levels"),
    "depth in parts": ("'[a' + '.a' * 20 + ']\\nb' + '.b' * 20 + '=1'", "32 levels"),
    "tiny items": ("'a=[' + '1,' * 9_000_000 + ']'", "100,000 values"),
    "comments": ("'#\\n' * 9_000_000", "100,000 values"),
    "tables": ("'[[a]]\\n' * 3_000_000", "25,000 lists and tables"),
    "huge number": ("'a=0x' + 'f' * 19_000_000", "1000 characters"),
    "open string": ("""'a="' + '\\\\"' * 900_000""", "not valid TOML"),
    "size": ("' ' * 21 * 2**20", "20 MiB"),
    "json tables": ("'{\"a\":[' + '{},' * 6_000_000 + '{}]}'", "lists and tables"),
    "json strings": ("""'{"a":[' + '"ab",' * 4_000_000 + '1]}'""", "values"),
    "json depth": ("'{\"a\":' * 40 + '1' + '}' * 40", "32 levels"),
    "json number": ("'{\"a\":' + '9' * 19_000_000 + '}'", "not valid JSON"),
}


@posix_only
@pytest.mark.parametrize("kind", HOSTILE)
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(kind):
    text, cause = HOSTILE[kind]
    program = f"""
import resource, spec
resource.setrlimit(resource.RLIMIT_AS, (500_000_000,) * 2)
with open("file", "w") as file:
    file.write({text})
spec.load_registry("file")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=ENVIRONMENT)
    assert done.stderr.splitlines()[-1].startswith("spec.files.FileError: file ")
    assert cause in done.stderr.splitlines()[-1]


def test_what_is_inside_strings_and_comments_is_not_structure():
    noise = "[{a.a," * 500 + "9" * 2000
    toml = f"a = \"\\\"{noise}\" # {noise}\nb = '{noise}\\'\nc = '''\n'{noise}''''\nd = \"\"\"\n\"{noise}\"\"\""
    limits = Limits(values=10, containers=2)
    assert parse_toml(toml, FILE, limits) == {"a": f'"{noise}', "b": f"{noise}\\", "c": f"'{noise}'", "d": f'"{noise}'}
    assert parse_json(json.dumps([f'"{noise}\\', noise]), FILE, limits) == [f'"{noise}\\', noise]


def test_the_escape_that_some_releases_of_tomlkit_write_is_read():
    assert parse_toml(r'reason = "\e[31m"', FILE) == {"reason": "\x1b[31m"}


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else():
    def fill_the_disk():
        with replacing(FILE) as partial:
            partial.write_text("ha")
            raise OSError(errno.ENOSPC, "No space left")

    FILE.write_text("earlier")
    with pytest.raises(OSError, match="No space"):
        fill_the_disk()
    assert (FILE.read_text(), os.listdir()) == ("earlier", ["file"])


@posix_only
def test_a_replaced_file_keeps_its_mode_and_its_links():
    FILE.write_text("earlier")
    ordinary = FILE.stat().st_mode
    FILE.chmod(0o640)
    Path("link").symlink_to(FILE)
    write_text("link", "later")
    write_text("folder/new", "")
    assert (FILE.read_text(), stat.S_IMODE(FILE.stat().st_mode), Path("link").is_symlink()) == ("later", 0o640, True)
    assert Path("folder/new").stat().st_mode == ordinary


def test_a_mounted_file_is_copied_over(monkeypatch):
    def busy(*paths):
        raise OSError(errno.EBUSY, "Device or resource busy")

    FILE.write_text("earlier")
    monkeypatch.setattr(Path, "replace", busy)
    write_text(FILE, "later")
    assert (FILE.read_text(), os.listdir()) == ("later", ["file"])


@posix_only
def test_pipes_and_standard_output_are_written_directly():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        write_text("pipe", "through")
        assert pipe.read() == "through"
    program = "from spec.files import write_text; write_text('/dev/stdout', 'out')"
    with FILE.open("w+") as redirected:
        subprocess.run([sys.executable, "-c", program], stdout=redirected, env=ENVIRONMENT, check=True)
        assert redirected.read() == "out"
