"""`metrics.csv` and `hparams.yaml`, as crashes, editors and spreadsheets leave them."""

import csv
import errno
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reference_trainer import MisconfigurationException
from reference_trainer._checkpoint_io.hparams_file import read_hparams, write_hparams
from reference_trainer.loggers import CSVLogger, csv_file

FILE = Path("run/metrics.csv")
CLEAN = "größe,step\r\n0.5,0\r\n0.25,1\r\n"


def log(logger=None, **metrics):
    logger = logger or CSVLogger(".", name="", version="run")
    logger.log_metrics(metrics, 2)
    logger.save()
    return logger


def leave(contents):
    FILE.parent.mkdir(exist_ok=True)
    FILE.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def cells():
    with FILE.open(newline="", encoding="utf-8-sig") as file:
        return [row for row in csv.reader(file) if any(row)]


SAVED_AS = {
    "no last newline": CLEAN[:-2],
    "half a line ending": CLEAN[:-1],
    "zeros after a crash": CLEAN + "\0" * 9,
    "half a character": CLEAN.encode() + "ö".encode()[:1],
    "open quote": CLEAN.replace(",1\r\n", ',"1'),
    "LF": CLEAN.replace("\r", ""),
    "CR": CLEAN.replace("\n", ""),
    "BOM": CLEAN.encode("utf-8-sig"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "sep line": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "blank lines": "\r\n" + CLEAN.replace("\n", "\n\r\n,\r\n"),
    "padded names": CLEAN.replace("größe,step", "größe , step"),
    "moved columns": '"step","größe"\n"0","0.5"\n"1","0.25"\n',
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("new", [{}, {"loss": "7"}])
@pytest.mark.parametrize("during_the_run", [False, True])
def test_rows_are_added_to_the_file_however_it_was_left(form, new, during_the_run):
    logger = log(größe=0) if during_the_run else None
    leave(SAVED_AS[form])
    log(logger, größe=1.5, **new)
    header, *rows = cells()
    earlier = [{"größe": size, "step": step} | dict.fromkeys(new, "") for size, step in (("0.5", "0"), ("0.25", "1"))]
    assert [dict(zip(header, row, strict=True)) for row in rows] == [*earlier, {"größe": "1.5", "step": "2", **new}]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ("", [["b", "step"], ["1", "2"]]),
        ("\ufeff\r\n", [["b", "step"], ["1", "2"]]),
        ("a,st", [["a", "b", "st", "step"], ["", "1", "", "2"]]),
        ("a,step\n0.2", [["a", "b", "step"], ["0.2", "", ""], ["", "1", "2"]]),
        ("a,step\n5,06,1\n", [["a", "b", "step"], ["5", "", "06", "1"], ["", "1", "2"]]),
        ("a,step,a,\n5,0,6,note\n", [["a", "a", "b", "step", ""], ["5", "6", "", "0", "note"], ["", "", "1", "2", ""]]),
        ("My run\nstep\n0\n", [["My run"], ["b", "step"], ["", "0"], ["1", "2"]]),
    ],
    ids=range(7),
)
def test_no_cell_of_an_odd_file_is_lost(contents, expected):
    leave(contents)
    log(b=1)
    assert cells() == expected


NAMES = st.sampled_from(["a", "b", "größe", "t", "z", "zz", "x,y"])
VALUES = st.sampled_from([0, 1.5, 2, 3, "", "ö", 'a "b"', "c\r\nd"])


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=3), min_size=1, max_size=6))
def test_each_value_stays_under_its_name_as_columns_are_added(rows):
    with tempfile.TemporaryDirectory() as folder:
        logger = CSVLogger(folder, name="", version="run")
        for row in rows:
            log(logger, **row)
        with Path(folder, FILE).open(newline="", encoding="utf-8") as file:
            header, *written = csv.reader(file)
    assert header == sorted({"step"}.union(*rows))
    assert written == [[str({**row, "step": 2}.get(name, "")) for name in header] for row in rows]


def test_a_new_column_in_the_loggers_own_file_parses_no_row(monkeypatch):
    logger = log(b=1)
    monkeypatch.delattr(csv, "reader")
    log(log(logger, a=2, z=3), c=4)
    assert FILE.read_bytes() == b"a,b,c,step,z\r\n,1,,2,\r\n2,,,2,3\r\n,,4,2,\r\n"


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_column_is_added_later_to_a_file_that_was_taken_over(form):
    leave(SAVED_AS[form])
    log(log(größe=1.5), loss=7)
    assert cells() == [["größe", "loss", "step"], ["0.5", "", "0"], ["0.25", "", "1"], ["1.5", "", "2"], ["", "7", "2"]]


def test_a_cell_may_be_longer_than_the_csv_module_expects():
    log(log(a="x" * 200_000), b=1)
    assert FILE.read_text().splitlines() == ["a,b,step", "x" * 200_000 + ",,2", ",1,2"]


def test_a_file_that_is_not_text_is_kept_under_another_name():
    leave(bytes(range(256)))
    with pytest.warns(UserWarning, match="kept as metrics-unreadable-1.csv"):
        log(b=1)
    assert FILE.with_name("metrics-unreadable-1.csv").read_bytes() == bytes(range(256))
    assert cells() == [["b", "step"], ["1", "2"]]


@pytest.mark.parametrize(
    ("number", "outcome"), [(errno.ENOSPC, pytest.raises(OSError, match="Full")), (errno.EACCES, None)]
)
def test_a_rewrite_that_fails_loses_neither_the_file_nor_the_new_rows(number, outcome, monkeypatch):
    def failing(*arguments):
        yield ["half"]
        raise OSError(number, "Full or locked")

    leave(CLEAN)
    logger = CSVLogger(".", name="", version="run")
    with monkeypatch.context() as patch, outcome or pytest.warns(UserWarning, match="is locked"):
        patch.setattr(csv_file, "_rearranged", failing)
        log(logger, loss=7)
    assert (FILE.read_bytes(), os.listdir("run")) == (CLEAN.encode(), ["metrics.csv"])
    logger.save()
    assert cells()[-1] == ["", "7", "2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_hyperparameters_read_back_however_an_editor_saved_them(encoding):
    path, hparams = Path("hparams.yaml"), {"größe": [1, 2.5], "file": "\udc80 \\ud", "digits": "1" * 6000}
    write_hparams(hparams, path)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert read_hparams(path) == hparams


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 500 + "]" * 500,
        "a: 1" + ":1" * 100_000,
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    ],
    ids=["nesting", "number", "aliases"],
)
def test_hyperparameters_past_a_limit_are_refused(text):
    Path("hparams.yaml").write_text(text)
    with pytest.raises(MisconfigurationException, match="over the limit"):
        read_hparams(Path("hparams.yaml"))
