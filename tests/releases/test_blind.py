"""The manual's figures are those of the blind measurement."""

import tomllib
from collections import Counter

from conformance.checks import all_checks
from tests.conftest import ROOT

FIXES = tomllib.loads((ROOT / "tests" / "releases" / "blind.toml").read_text(encoding="utf-8"))["fix"]


def test_the_manual_gives_the_counts_of_the_verdicts():
    counts = Counter((fix["draw"], fix["verdict"]) for fix in FIXES)
    first, second = (counts[draw, "caught"] + counts[draw, "missed"] for draw in (1, 2))
    manual = (ROOT / "docs" / "suite.md").read_text(encoding="utf-8")
    assert f"The first {first} shaped the checks, which catch {counts[1, 'caught']} of them" in manual
    assert (
        f"Of {second} fixes drawn blind from Lightning's changelog, **`run` catches {counts[2, 'caught']}**" in manual
    )


def test_no_place_in_the_order_is_skipped_and_each_catch_names_a_check():
    assert [fix["place"] for fix in FIXES] == list(range(1, len(FIXES) + 1))
    assert {fix["check"] for fix in FIXES if fix["verdict"] == "caught"} <= all_checks().keys()
