"""Users' files are replaced whole or not at all, and oversized ones are refused within a memory cap."""

import json
from pathlib import Path

import pytest

from tests.suite.commands import conformance, statuses

resource = pytest.importorskip("resource")

ONE_CHECK = ["run", "-k", "transfer/reshaped"]
NOTES = "".join(f"# Note {number} is worth keeping.\n" for number in range(400))


def limited(kind, amount):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (amount, amount))}


def test_a_full_disk_leaves_each_earlier_file_and_writes_those_that_fit():
    earlier = {"known.toml": NOTES, "page.html": "the last page"}
    for name, text in earlier.items():
        Path(name).write_text(text)
    files = ["--known-failures", "known.toml", "--update-known-failures", "--html", "page.html"]
    run = conformance(*ONE_CHECK, *files, "--json", "report.json", **limited(resource.RLIMIT_FSIZE, 2000))
    assert run.returncode == 2
    assert all(f"Cannot write {name}" in run.stderr for name in earlier)
    assert {path.name: path.read_text() for path in Path.cwd().iterdir() if path.suffix != ".json"} == earlier
    assert statuses() == {"transfer/reshaped": "pass"}


def test_a_full_disk_leaves_no_half_of_a_new_adapter():
    assert conformance("new-adapter", "mine", **limited(resource.RLIMIT_FSIZE, 100)).returncode == 2
    assert not list(Path.cwd().iterdir())


def test_links_modes_and_standard_output_survive():
    real = Path("real.xml")
    real.touch(0o640)
    Path("link.xml").symlink_to(real)
    run = conformance(*ONE_CHECK, "--junitxml", "link.xml", "--json", "/dev/stdout")
    assert json.JSONDecoder().raw_decode(run.stdout)[0]["results"][0]["status"] == "pass"
    assert Path("link.xml").is_symlink()
    assert (real.stat().st_mode & 0o777, real.read_text()[:5]) == (0o640, "<?xml")


DIFF = ["diff", "file", "file"]
KNOWN = [*ONE_CHECK, "--known-failures", "file"]
OVERSIZED = {
    "many results": (DIFF, lambda: '{"results":[' + "{}," * 6_000_000 + "{}]}", "over the limit"),
    "many wrong results": (DIFF, lambda: '{"results":[' + "0," * 990_000 + "0]}", "not a report"),
    "many wrong details": (DIFF, lambda: json.dumps({"details": dict.fromkeys(range(900_000), 0)}), "not a report"),
    "deep report": (DIFF, lambda: "[" * 100_000, "nested beyond"),
    "long key": (KNOWN, lambda: "a" + ".a" * 30_000 + " = 1", "nested beyond"),
    "deep list": (KNOWN, lambda: "failure = " + "[" * 10_000, "nested beyond"),
    "many entries": (KNOWN, lambda: "[[failure]]\n" * 1_000_000, "over the limit"),
    "long glob": (KNOWN, lambda: f'[[failure]]\nreason = "r"\nid = "{"*a" * 4_000_000}"', "over the limit"),
    "many lines": ([*KNOWN, "--update-known-failures"], lambda: "\n" * 200_000, "limit for updating"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_input_is_refused_in_one_short_line(name):
    command, text, message = OVERSIZED[name]
    Path("file").write_text(text())
    run = conformance(*command, **limited(resource.RLIMIT_DATA, 500 * 2**20))
    assert run.returncode == 2
    assert message in run.stderr
    assert len(run.stderr) < 400
