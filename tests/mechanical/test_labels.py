"""The manual's figures are those of the labelled draws."""

import tomllib
from collections import Counter

import pytest

from tests.conftest import ROOT

DRAWS = tomllib.loads((ROOT / "tests" / "mechanical" / "labels.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("blind", "Of {changing} mechanical mutants that change Lightning's behaviour, **`run` caught {caught}"),
        ("mended", "they catch {caught} of the {changing} that change behaviour"),
    ],
)
def test_the_manual_gives_the_counts_of_the_labels(name, sentence):
    draw = DRAWS[name]
    labels = Counter(label for _, _, label, _ in draw["left"])
    assert labels.keys() == {"missed", "unchanged"}
    counts = {"changing": draw["count"] - labels["unchanged"], "caught": draw["count"] - labels.total()}
    assert sentence.format(**counts) in " ".join((ROOT / "docs" / "suite.md").read_text(encoding="utf-8").split())
