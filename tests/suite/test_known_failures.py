import tomllib
from pathlib import Path

import pytest

from conformance.report.files import UsageError
from conformance.report.known_failures import KnownFailures
from spec.files import SIZE_LIMIT, FileError
from tests.suite.commands import report_of

PATH = Path("known.toml")
RESULTS = {"a/one": "fail", "a/two": "fail", "b/fine": "pass", "b/bad": "fail", "c/absent": "unsupported"}


def entries(*patterns):
    return "".join(f'[[failure]]\nid = "{pattern}"\nreason = "déjà vu"\n\n' for pattern in patterns)


def load(text, encoding="utf-8", **options):
    PATH.write_bytes(text.encode(encoding))
    return KnownFailures(PATH, RESULTS, **options)


def by_id(report):
    return {result.id: result.status for result in report.results}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_listed_failures_are_known_however_the_file_was_saved(encoding, newline):
    report = load(entries("a/*", " b/bad ").replace("\n", newline), encoding).apply(report_of(RESULTS))
    assert by_id(report) == {**RESULTS, "a/one": "known", "a/two": "known", "b/bad": "known"}
    assert report.results[0].message == "Known: déjà vu\nwhat went wrong"
    assert report.exit_status(strict=True) == 0


def test_an_unlisted_failure_still_fails_the_run():
    assert load(entries("a/*")).apply(report_of(RESULTS)).exit_status(strict=False) == 1


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [
        ("b/fine", "unexpected pass of b/fine"),
        ("b/*", "unexpected pass of b/fine"),
        ("b/finee", "stale, since no check has this id. Did you mean b/fine?"),
        ("c/*", "stale, since the trainer is not judged"),
    ],
)
def test_an_entry_that_no_longer_holds_fails_the_run(pattern, problem):
    report = load(entries("a/*", "b/bad", pattern)).apply(report_of(RESULTS))
    (found,) = report.known_failure_problems
    assert found.startswith(f"known.toml, entry 3 ({pattern}): {problem}")
    assert report.exit_status(strict=False) == 1


def test_each_of_many_stale_entries_gets_its_suggestion():
    problems = load(entries(*["b/finee"] * 500)).apply(report_of(RESULTS)).known_failure_problems
    assert ["Did you mean" in problem for problem in problems] == [True] * 500


def test_an_update_that_would_pass_the_limit_of_entries_leaves_the_file():
    results = {f"a/{number}": "fail" for number in range(5001)}
    PATH.write_text("# Ours.")
    with pytest.raises(UsageError, match="5001 entries"):
        KnownFailures(PATH, results, updating=True).update(report_of(results))
    assert PATH.read_text() == "# Ours."


def test_a_filtered_run_says_nothing_about_checks_that_it_left_out():
    report = load(entries("a/*", "b/bad")).apply(report_of({"a/one": "fail"}, complete=False))
    assert report.exit_status(strict=True) == 0


def test_an_error_is_never_excused():
    report = load(entries("a/one")).apply(report_of({"a/one": "error"}))
    assert (by_id(report), report.exit_status(strict=False)) == ({"a/one": "error"}, 2)


def test_updating_keeps_what_still_holds_with_its_comments():
    known = load("# Reviewed in March.\n" + entries("a/one", "b/*", "gone/check"), updating=True)
    known.update(report_of(RESULTS))
    assert PATH.read_text(encoding="utf-8").startswith("# Reviewed in March.\n")
    assert tomllib.loads(PATH.read_text(encoding="utf-8"))["failure"] == [
        {"id": "a/one", "reason": "déjà vu"},
        {"id": "a/two", "reason": "the cause"},
        {"id": "b/bad", "reason": "déjà vu"},
    ]
    assert known.apply(report_of(RESULTS)).exit_status(strict=True) == 0


def test_updating_from_a_filtered_run_loses_no_entry():
    load(entries("a/*", "b/*"), updating=True).update(report_of({"b/fine": "pass"}, complete=False))
    assert [entry["id"] for entry in tomllib.loads(PATH.read_text(encoding="utf-8"))["failure"]] == ["a/*", "b/bad"]


@pytest.mark.parametrize("text", ["", "failure = []", 'failure = [{id = "b/fine", reason = "in line"}]'])
def test_updating_a_file_without_tables(text):
    load(text, updating=True).update(report_of(RESULTS))
    assert KnownFailures(PATH, RESULTS).excused() == {"a/one", "a/two", "b/bad"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (entries("a/one") + '[[failure]]\nid = "a/two"', r"known.toml, entry 2 \(a/two\) has no text for `reason`"),
        ('[[failure]]\nid = "a/two"\nreason = " "', "no text for `reason`"),
        ('[[failure]]\nid = 3\nreason = "x"', "entry 1 .* has no text for `id`"),
        ('[[failure]]\nid = "a/two"\nresaon = "x"', r"entry 1 \(a/two\) has the unknown key 'resaon'"),
        ('[failure]\nid = "a/two"\nreason = "x"', "not a list of entries"),
        ('"a/one" = "x"', "known.toml has the unknown key 'a/one'"),
        ("[[failure]]\nid = a/two", "known.toml is not valid TOML.*line 2"),
        ("format = 2", "known.toml has format 2"),
        ("#" * (SIZE_LIMIT + 1), "over the limit"),
    ],
    ids=range(9),
)
def test_a_mistake_names_the_file_and_the_entry(text, message):
    with pytest.raises((UsageError, FileError), match=message):
        load(text)
