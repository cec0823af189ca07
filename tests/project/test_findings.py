"""The findings page lists what Lightning 2.6.6 fails, and each script shows its finding without the suite."""

import ast
import fnmatch
import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from conformance.checks import all_checks

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "findings.md"
SCRIPTS = sorted((ROOT / "docs" / "examples" / "findings").glob("*.py"))
RESULTS = ROOT / "tests" / "releases" / "results" / "2.6.6.json"

LAST_LINES = {
    "callback_state_unprofiled": "expected rows for ['state_dict', 'load_state_dict'], which ran, seen []",
    "clip_gradients_unprofiled": "clip_gradients: expected 3 records, seen 0",
    "component_hooks_unprofiled": "Precision: expected rows for the 14 hooks that ran, seen 0",
    "data_position_lost": "expected [(2, 2), (3, 3)], seen [(2, 0), (3, 1)]",
    "empty_cycled_loader": "lengths 0 and 3: expected 3 steps or an error, seen 0 steps",
    "eval_mode_after_error": "expected training mode, seen eval mode",
    "first_fetch_unprofiled": "expected [True, True, True] as with a length, seen [False, True, True]",
    "loader_count_changes": "expected loader_0 and loader_1, seen MisconfigurationException",
    "loader_state_lost": "with the estimate: expected batches [2, 3], seen [0, 1]",
    "log_after_exception": "a datamodule's on_exception: expected refused, seen accepted",
    "manual_backward_unprofiled": "manual: expected 3 records of backward, seen 0",
    "pending_validation_lost": "expected validation at the steps [2, 4, 6, 8], seen [4, 6, 8]",
    "reload_missed_on_resume": "expected loaders built in the epochs [3, 3, 3, 3], seen [2, 2, 2, 2]",
    "reloaded_loader_started_twice": "expected 5 iter() calls in 5 epochs, seen 9",
    "stop_iteration_swallowed": "training_step: expected an exception, seen a normal return after 0 of 6 steps",
    "teardown_skipped": "expected setup and teardown, seen ['setup']",
    "validation_skipped": "a limit of 5: expected 2 validations, seen 0",
}

each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)


def rows():
    """The level, the check ids and the script link of each row of the page's table."""
    lines = [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    for line in lines[2:]:
        _, level, checks, link = (cell.strip() for cell in line.strip("|").split("|"))
        ids = []
        for pattern in re.findall(r"`([^`]+)`", checks):
            matches = fnmatch.filter(all_checks(), pattern)
            assert matches, f"{pattern} names no check"
            ids += matches
        yield level, ids, re.fullmatch(r"\[.+\]\((.+)\)", link)[1]


@each_script
def test_script_shows_its_finding_and_leaves_no_file(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert LAST_LINES[script.stem] in capsys.readouterr().out.splitlines()[-1]
    assert not list(Path.cwd().iterdir())


@each_script
def test_script_imports_only_torch_lightning_and_the_standard_library(script):
    modules = []
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append("." * node.level + (node.module or ""))
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names <= {"torch", "pytorch_lightning"}


def test_page_names_each_failing_check_once():
    failing = json.loads(RESULTS.read_text(encoding="utf-8"))["fail"]
    assert sorted(check_id for _, ids, _ in rows() for check_id in ids) == sorted(failing)


def test_page_gives_each_check_its_level():
    for level, ids, link in rows():
        assert {all_checks()[check_id].level.value for check_id in ids} == {level}, link


def test_page_links_every_script():
    assert sorted(PAGE.parent / link for _, _, link in rows()) == SCRIPTS
    assert {script.stem for script in SCRIPTS} == set(LAST_LINES)
