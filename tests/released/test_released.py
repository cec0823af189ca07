import json
import shutil
import subprocess
import sys
import tomllib
import warnings

import fsspec
import pytest

from conformance.cli import main as conformance
from conformance.explore.features import CHOICES
from conformance.explore.rulebook import RULES
from reference_trainer.profilers import Profile
from spec import load_registry
from tests.distributed.forks import on_ranks
from tests.released import RELEASES, job, surface


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def assert_ends_as(events, weights, expected):
    """Not bit for bit, since another processor or torch may round differently."""
    assert events == [pytest.approx(event, rel=1e-4) for event in expected["events"]]
    assert weights == pytest.approx(expected["weights"], rel=1e-4)


def having(name):
    """Runs a test on the releases that wrote a file of that name."""
    folders = [folder for folder in RELEASES if (folder / name).exists()]
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name)


def test_every_release_is_kept():
    assert {"e907551", "aeff867"} <= {folder.name for folder in RELEASES}


@pytest.mark.parametrize(
    ("release", "point"),
    [
        pytest.param(folder, point, id=f"{folder.name}-{point}")
        for folder in RELEASES
        for point in read(folder / "expected.json")["checkpoints"]
        if point in job.POINTS
    ],
)
def test_a_checkpoint_goes_on_as_the_run_that_saved_it(release, point):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Resuming may not be exact")
        _, model = job.fit(job.POINTS[point][0], release / f"{point}.ckpt")
    assert_ends_as(model.events, job.weights(model), read(release / "expected.json")["checkpoints"][point])


def test_a_checkpoint_of_two_ranks_goes_on_as_on_each_of_them(release):
    def resume():
        _, model = job.fit(ckpt_path=release / "two_ranks.ckpt", strategy="ddp", devices=2)
        return model.events, job.weights(model)

    expected = read(release / "expected.json")["checkpoints"]["two_ranks"]
    for (events, weights), of_rank in zip(on_ranks(resume), expected, strict=True):
        assert_ends_as(events, weights, of_rank)


def test_nested_hyperparameters_rebuild_the_module(release):
    model = job.Model.load_from_checkpoint(release / "nested_hparams.ckpt")
    assert model.hparams == {"settings": job.NESTED}
    assert model.hparams.settings.optimizer.lr == 0.05
    assert job.weights(model) == read(release / "expected.json")["checkpoints"]["nested_hparams"]["weights"]


@having("ranked.ckpt")
def test_a_ranking_goes_on(release):
    try:
        saver = job.fit_ranked(ckpt_path=release / "ranked.ckpt")
    finally:
        fsspec.filesystem("memory").rm("/released", recursive=True)
    assert job.ranking(saver) == pytest.approx(read(release / "expected.json")["ranking"], rel=1e-4)


@having("watch_profile.json")
def test_a_watched_runs_profile_opens_with_the_same_figures(release):
    profile = Profile.load(release / "watch_profile.json")
    expected = read(release / "expected.json")["watch_profile"]
    assert profile.wall_time == pytest.approx(expected["wall_time"])
    assert {phase: profile.split()[phase] for phase in expected["split"]} == pytest.approx(expected["split"])
    assert "[Dataset]Images.__getitem__" in profile.summary()


@having("watch_report.json")
def test_a_watched_program_fails_the_checks_that_it_failed(release, tmp_path):
    def failures(report):
        return {result["id"] for result in read(report)["results"] if result["status"] == "fail"}

    shutil.copy(release / "watched.py.txt", "train.py")
    watch = [sys.executable, "-m", "conformance", "watch", "--json", "now.json", "train.py"]
    assert subprocess.run(watch, check=False).returncode == 1
    assert failures(tmp_path / "now.json") >= failures(release / "watch_report.json") != set()


@having("explore_known.toml")
def test_known_failures_of_an_exploration_are_replayed_and_excused(release, tmp_path):
    shutil.copy(release / "explore_known.toml", "known.toml")
    listed = [failure["id"] for failure in tomllib.loads((tmp_path / "known.toml").read_text())["failure"]]
    arguments = ["--trainer", "lightning", "--budget", "0", "--known-failures", "known.toml"]
    assert conformance(["explore", *arguments, "--strict", "--json", "now.json"]) == 0
    statuses = {result["id"]: result["status"] for result in read(tmp_path / "now.json")["results"]}
    assert {statuses[check_id] for check_id in listed} == {"known"}


@having("explore_report.json")
def test_the_ids_of_watch_and_explore_remain(release):
    released = read(release / "surface.json")
    assert set(released["watch_checks"]) - set(surface.check_ids("--watch")) == set()
    assert set(released["explore_rules"]) - set(RULES) == set()
    assert set(released["explore_features"]) - set(CHOICES) == set()


def test_a_profile_opens_with_the_same_figures(release):
    profile, expected = Profile.load(release / "profile.json"), read(release / "expected.json")["profile"]
    assert profile.wall_time == pytest.approx(expected["wall_time"])
    assert {phase: profile.split()[phase] for phase in expected["split"]} == pytest.approx(expected["split"])
    assert "Model.training_step" in profile.summary()


def test_a_spec_file_gives_the_same_hooks(release):
    hooks = [hook.model_dump(mode="json") for hook in load_registry(release / "hooks.toml").custom_hooks()]
    for now, then in zip(hooks, read(release / "expected.json")["hooks"], strict=True):
        assert {field: now[field] for field in then} == then


@pytest.mark.parametrize(
    "path",
    [path for folder in RELEASES for path in sorted(folder.glob("*report.json"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_report_is_read_whole(path, tmp_path, capsys):
    report = read(path)
    assert conformance(["diff", str(path), str(path)]) == 0
    passed = [each for each in report["results"] if each["status"] == "pass"]
    for each in passed:
        each["status"] = "fail"
        if each["id"].startswith("explore/"):  # The id of an exploration's failure names its features too.
            each["id"] += ".plain"
    (tmp_path / "worse.json").write_text(json.dumps(report))
    capsys.readouterr()
    assert conformance(["diff", str(path), "worse.json"]) == 1
    printed = capsys.readouterr().out
    assert passed
    assert all(each["id"] in printed for each in passed)


def test_known_failures_still_excuse_their_checks(release, tmp_path):
    shutil.copy(release / "known.toml", "known.toml")
    listed = [each["id"] for each in tomllib.loads((tmp_path / "known.toml").read_text())["failure"]]
    arguments = ["--trainer", "lightning", "-k", " or ".join(listed), "--known-failures", "known.toml"]
    assert conformance(["run", *arguments, "--strict", "--json", "now.json"]) == 0
    statuses = {each["id"]: each["status"] for each in read(tmp_path / "now.json")["results"]}
    assert {statuses[each] for each in listed} == {"known"}


def test_every_name_takes_the_calls_that_it_took(release):
    problems = {}
    for dotted, parameters in read(release / "surface.json")["names"].items():
        try:
            current = surface.describe(dotted)
        except (ImportError, AttributeError) as error:
            problems[dotted] = repr(error)
            continue
        is_an_enum = [name for name, *_ in parameters or ()][:2] == ["value", "names"]
        if is_an_enum and sys.version_info >= (3, 12):  # Its signature is Python's own, as that of 3.11.
            continue
        if parameters is not None and (found := surface.breaks(parameters, current or [])):
            problems[dotted] = found
    assert problems == {}


def test_attributes_flags_and_check_ids_remain(release):
    released, attributes = read(release / "surface.json"), surface.instance_attributes()
    for kind, names in released["attributes"].items():
        assert set(names) - set(attributes[kind]) == set(), kind
    for command, flags in released["flags"].items():
        assert set(flags) - set(surface.flags(command)) == set(), command
    assert set(released["checks"]) - set(surface.check_ids()) == set()


@pytest.mark.parametrize(
    ("current", "problem"),
    [
        ([["a", "POSITIONAL_OR_KEYWORD", None]], "b is gone"),
        ([["b", "POSITIONAL_OR_KEYWORD", "1"], ["a", "POSITIONAL_OR_KEYWORD", None]], "a has moved"),
        ([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"]], "b has moved"),
        ([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "2"]], "b has another default"),
        ([["a", "POSITIONAL_OR_KEYWORD", None], ["c", "KEYWORD_ONLY", None]], "c is new and required"),
    ],
)
def test_a_changed_signature_is_noticed(current, problem):
    released = [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]]
    assert problem in surface.breaks(released, current)
    assert surface.breaks(released, [*released, ["c", "KEYWORD_ONLY", "0"]]) == []
