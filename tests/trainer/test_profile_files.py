"""Saving, loading and comparing profiles."""

import io
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reference_trainer.profilers import Profile, SimpleProfiler, simple
from reference_trainer.profilers.__main__ import main
from tests.conftest import ROOT

FETCH, STEP = "[TrainingEpochLoop].train_dataloader_next", "[Module]M.training_step"


@pytest.fixture
def record(monkeypatch):
    def run(path, spans):
        now = [0.0]
        monkeypatch.setattr(simple, "perf_counter", lambda: now[0])
        profiler = SimpleProfiler()
        with profiler.profile("[Trainer].fit"):
            for name, seconds in spans:
                with profiler.profile(name):
                    now[0] += seconds
        profiler.export_json(path)
        return profiler.snapshot()

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_saved_profile_reads_back_however_an_editor_saved_it(record, encoding):
    profile = record("new/run.json", [(FETCH, 1), (FETCH, 0.25), (FETCH, 0.5), ("naïve/名前 \udc80", 2)])
    path = Path("new/run.json")
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    loaded = Profile.load(path)
    assert (loaded.tree(), loaded.summary()) == (profile.tree(), profile.summary())


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


def row_changed(**fields):
    return lambda text: changed(tree=[json.loads(text)["tree"][0] | fields])(text)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:200], "cut short"),
        (lambda text: "Profile of 3s", "not a saved profile"),
        (lambda text: "[" * 100_000, "not a saved profile"),
        (lambda text: '{"format": 1, "results": []}', "not a saved profile"),
        (lambda text: '{"traceEvents": []}', "is a trace"),
        (changed(format=2), "format 2.*Upgrade"),
        (changed(format="1"), "not a version number"),
        (lambda text: text.replace('"tree": [', '"tree": [' + "{}," * 4_000_000), "4,000,000 lists and tables"),
        (changed(tree=[{}] * 500_000), "damaged at `tree.0.path`"),
        (row_changed(histogram=dict.fromkeys(range(9000), "x")), "over 2,501 entries"),
        (changed(phases={"on_thing": "lunch"}), "damaged at `phases.on_thing`"),
        (changed(tree=None), "damaged at `tree`"),
        (row_changed(self_time=float("nan")), "tree.0.self_time"),
        (row_changed(calls=-1), "tree.0.calls"),
        (row_changed(histogram={"999999": 1}), "tree.0.histogram"),
        (row_changed(path=[["a"]]), "tree.0.path"),
        (row_changed(path=["absent", "a"]), "lacks the one around it"),
    ],
)
def test_a_file_that_is_not_a_sound_profile_is_refused_with_the_cause(record, damage, message):
    record("run.json", [(FETCH, 1)])
    Path("run.json").write_text(damage(Path("run.json").read_text()))
    with pytest.raises(ValueError, match=f"run.json.*{message}"):
        Profile.load("run.json")


def test_a_file_past_the_size_limit_is_refused():
    with open("large.json", "wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(ValueError, match="larger than 256 MiB"):
        Profile.load("large.json")


def test_the_command_compares_two_saved_profiles(record):
    record("before.json", [(FETCH, 4), (FETCH, 4), (STEP, 2), ("gone", 0.25)])
    record("after.json", [(FETCH, 1), (STEP, 2.5)])
    paths = [Path(name).resolve() for name in ("before.json", "after.json")]
    command = [sys.executable, "-W", "error::RuntimeWarning", "-m", "reference_trainer.profilers", *paths]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=120).stdout
    assert [line.split() for line in printed.splitlines()[1:11]] == [
        ["whole", "run", "10.2s", "3.50s", "-6.75s"],
        ["fetch", "8.00s", "1.00s", "-7.00s"],
        ["forward", "2.00s", "2.50s", "+500ms"],
        ["trainer", "250ms", "0.00us", "-250ms"],
        [],
        ["Self", "time", "Before", "After", "Change", "Calls"],
        [FETCH, "8.00s", "1.00s", "-7.00s", "2", "->", "1"],
        [STEP, "2.00s", "2.50s", "+500ms", "1"],
        ["gone", "250ms", "0.00us", "-250ms", "1", "->", "0"],
        ["[Trainer].fit", "0.00us", "0.00us", "+0.00us", "1"],
    ]


def test_the_command_prints_one_profile_on_a_console_of_any_encoding(record, monkeypatch):
    record("run.json", [("名前", 1)])
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main(["run.json"])
    assert b"\\u540d\\u524d" in console.buffer.getvalue()


def test_the_command_names_a_missing_file(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["absent.json"])
    assert "absent.json" in capsys.readouterr().err


class Clock:
    """Seconds since the machine started. The class holds them, so a pickle does not."""

    now = 0.0

    def __call__(self):
        return Clock.now


@pytest.mark.parametrize("uptime", [5.0, 1e6], ids=["just started", "up for days"])
def test_a_profiler_that_the_first_release_pickled_into_a_checkpoint_still_works(monkeypatch, uptime):
    monkeypatch.setattr(simple, "perf_counter", Clock())
    Clock.now = uptime
    profiler = pickle.loads((ROOT / "tests/trainer/released_profiler.pickle").read_bytes())
    assert profiler.rank_profiles[0].split()["forward"] > 0
    Clock.now += 2
    profiler.stop("mine")
    profiler.stop("[Trainer].fit")
    profiler.describe()
    rows = {row.name: row for row in Profile.load("run.json").rows()}
    assert {name: row.calls for name, row in rows.items()} == {"[Trainer].fit": 1, STEP: 1, "mine": 1}
    assert rows["mine"].total_time == pytest.approx(2, abs=1e-3)
    assert 2 + rows[STEP].total_time < rows["[Trainer].fit"].total_time < 2.001


@pytest.mark.parametrize("uptime", [5.0, 1e6], ids=["just started", "up for days"])
def test_no_time_passes_for_a_profiler_while_it_is_pickled(monkeypatch, uptime):
    monkeypatch.setattr(simple, "perf_counter", Clock())
    Clock.now, profiler = 1000.0, SimpleProfiler(trace_window=10)
    profiler.start("[Trainer].fit")
    profiler.start("stopped in a hook")
    with profiler.profile(FETCH):
        profiler.start("outlives its hook")
        Clock.now += 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(profiler.start, "another thread's").result()
    profiler.start(STEP)
    Clock.now += 2
    profiler.stop("stopped in a hook")
    Clock.now += 4
    saved, saved_at = pickle.dumps(profiler), Clock.now

    def finish(each, now):
        Clock.now = now + 8
        for name in (STEP, "outlives its hook", "another thread's", "[Trainer].fit"):
            each.stop(name)
        each.export_chrome_trace("trace.json")
        return each.rows(), json.loads(Path("trace.json").read_text())

    Clock.now = uptime
    rows, trace = finish(pickle.loads(saved), uptime)
    assert {row.name: row.total_time for row in rows} == {
        **{"[Trainer].fit": 15, FETCH: 1, STEP: 14},
        **{"stopped in a hook": 3, "outlives its hook": 15, "another thread's": 14},
    }
    assert (rows, trace) == finish(profiler, saved_at)
