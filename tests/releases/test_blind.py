"""The manual's figures are those of the blind measurement."""

import tomllib
from collections import Counter

from conformance.checks import all_checks
from conformance.explore.explorer import parse_id
from tests.conftest import ROOT

FIXES = tomllib.loads((ROOT / "tests" / "releases" / "blind.toml").read_text(encoding="utf-8"))["fix"]


def test_the_manual_gives_the_counts_of_the_verdicts():
    counts = Counter((fix["draw"], fix["verdict"]) for fix in FIXES)
    judged = counts[3, "caught"] + counts[3, "missed"]
    manual = " ".join((ROOT / "docs" / "suite.md").read_text(encoding="utf-8").split())
    assert (
        f"Of {judged} fixes drawn blind from Lightning's changelog, **the suite caught {counts[3, 'caught']}**"
        in manual
    )


def test_no_place_in_the_order_is_skipped_and_each_catch_names_a_check():
    assert [fix["place"] for fix in FIXES] == list(range(1, len(FIXES) + 1))
    caught = {fix["check"] for fix in FIXES if fix["verdict"] == "caught"}
    assert [each for each in caught if each not in all_checks() and not parse_id(each)] == []
