"""The names that a stage gives, and hints for misspelt ones."""

import pytest

from spec import REGISTRY, Owner, Stage
from spec.spelling import closest, did_you_mean, meant_hook

KEYS = [hook.key for hook in REGISTRY.hooks]


def test_each_stage_has_one_step_and_one_loader():
    steps = [(hook.stage, hook.name, hook.owners, hook.phase) for hook in REGISTRY.hooks if hook.is_step]
    assert steps == [(stage, stage.step_name, (Owner.MODULE,), "forward") for stage in Stage]
    assert [stage.short_name for stage in Stage] == ["train", "val", "test", "predict"]


def test_hooks_of_one_name_share_a_phase():
    """A profile knows a hook by its name alone."""
    assert len({(hook.name, hook.phase) for hook in REGISTRY.hooks}) == len({hook.name for hook in REGISTRY.hooks})


@pytest.mark.parametrize("cutoff", [0.6, 0.86])
def test_a_slip_in_a_long_name_leads_back_to_it(cutoff):
    for key in (key for key in KEYS[::3] if len(key) > 15):
        for typo in (key[1:], key.replace("_", "", 1), key[:4] + key[5:]):
            assert closest(typo, KEYS, cutoff=cutoff) == [key]


def test_a_hint_is_a_sentence_or_nothing():
    assert did_you_mean("trainig_step", KEYS) == " Did you mean 'training_step'?"
    assert did_you_mean("\udc80" * 100_000, KEYS) == ""


@pytest.mark.parametrize(
    ("name", "beside", "meant"),
    [
        ("on_train_begin", [], "on_train_start"),
        ("train_step", [], "training_step"),
        ("val_step", [], "validation_step"),
        ("valid_dataloader", [], "val_dataloader"),
        ("train_step", ["training_step"], None),
        ("backward_G", [], None),
        ("shared_step", [], None),
    ],
)
def test_the_hook_that_a_method_was_meant_to_be(name, beside, meant):
    methods = dict.fromkeys([name, *beside], lambda self: None)
    assert meant_hook(name, {hook.name for hook in REGISTRY.hooks}, methods) == meant


def test_a_method_that_another_calls_is_no_misspelt_hook():
    methods = {"val_step": lambda self: None, "test_step": lambda self: self.val_step()}
    assert meant_hook("val_step", ["validation_step"], methods) is None
