"""Each mutant fails the checks that it names, for no other reason than its fault."""

from collections import Counter

import pytest

from conformance.checks import all_checks
from tests.mutants import (
    builtins,
    idioms,
    lightning,
    loaders_and_limits,
    reference_data,
    reference_devices,
    reference_hooks,
    reference_retries,
    reference_state,
    whole_states,
)
from tests.mutants.mutation import other_than, sound_judge

REFERENCE = [*reference_data.mutant, *reference_devices.mutant, *reference_hooks.mutant, *reference_state.mutant]
REFERENCE += [*builtins.mutant, *reference_retries.mutant, *loaders_and_limits.mutant, *whole_states.mutant]
LIGHTNING = [*lightning.mutant, *builtins.lightning_mutant, *loaders_and_limits.lightning_mutant]
REFERENCE += idioms.mutant
LIGHTNING += [*whole_states.lightning_mutant, *idioms.lightning_mutant]
MUTANTS = [
    *(pytest.param(each, id=f"reference-{each.name}") for each in REFERENCE),
    *(pytest.param(each, id=f"lightning-{each.name}") for each in LIGHTNING),
]


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_mutant_fails_the_checks_that_it_names_and_not_the_others(mutant):
    original = getattr(mutant.owner, mutant.attribute)
    with mutant.applied():
        judge = mutant.judge()
        assert other_than("fail", judge, mutant.fails) == {}
        assert other_than("pass", judge, mutant.spares) == {}
    assert getattr(mutant.owner, mutant.attribute) == original
    assert other_than("pass", sound_judge(mutant.adapter), mutant.fails) == {}


def _by_family(mutants):
    return Counter(family for each in mutants for family in {check.partition("/")[0] for check in each.fails})


@pytest.mark.parametrize("family", sorted({check.partition("/")[0] for check in all_checks()}))
def test_every_family_has_several_mutants_and_one_of_lightning(family):
    assert _by_family(REFERENCE)[family] >= 4
    assert _by_family(LIGHTNING)[family] >= 1
