"""A check's id tells you its file."""

import pkgutil
from importlib import import_module

import pytest

from conformance import checks
from spec import Hook, Parameter

HOOK = Hook(name="on_thing", doc="Runs.", owners=("module", "callback"), parameters=(Parameter(name="loss"),))
PARTS = ("reported", "second_fit", "due_warnings")  # Of `logging`, `resume` and `warnings`.


def test_every_file_is_a_family_that_runs():
    assert sorted(each.name for each in pkgutil.iter_modules(checks.__path__)) == sorted([*checks.FAMILIES, *PARTS])


@pytest.mark.parametrize("family", checks.FAMILIES)
def test_a_file_gives_just_the_checks_of_its_family(family):
    file = import_module(f"conformance.checks.{family}")
    given = [*file.checks(), *(file.custom_checks(HOOK) if hasattr(file, "custom_checks") else ())]
    assert [check.id for check in given] == [id for id in checks.all_checks((HOOK,)) if id.startswith(f"{family}/")]
