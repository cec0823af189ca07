"""A method that is meant as a hook, and is none, is pointed out before training."""

import warnings

import pytest

from reference_trainer import MisconfigurationException
from spec import REGISTRY, Owner
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, callback, datamodule, module


def never(self, *args):
    raise AssertionError


def fit_with(owner, name):
    """Stops at the first warning, and shows that no batch came before it."""
    train = Sized(1)
    builders = {Owner.MODULE: module, Owner.CALLBACK: callback}
    parts = {
        Owner.DATAMODULE: datamodule(
            train_dataloader=lambda self: train, **{name: never} if owner is Owner.DATAMODULE else {}
        )
    }
    parts |= {each: build(**{name: never} if each is owner else {}) for each, build in builders.items()}
    with warnings.catch_warnings(action="error"), pytest.raises((UserWarning, MisconfigurationException)) as raised:
        trainer(callbacks=parts[Owner.CALLBACK]).fit(parts[Owner.MODULE], parts[Owner.DATAMODULE])
    assert train.pulled == 0
    return raised.value


@pytest.mark.parametrize(
    ("owner", "name", "advice"),
    [
        (Owner.MODULE, "on_trian_start", "Did you mean `on_train_start`?"),
        (Owner.MODULE, "on_training_epoch_end", "Did you mean `on_train_epoch_end`?"),
        (Owner.CALLBACK, "on_val_epoch_end", "Did you mean `on_validation_epoch_end`?"),
        (Owner.CALLBACK, "tear_down", "Did you mean `teardown`?"),
        (Owner.DATAMODULE, "prepare_date", "Did you mean `prepare_data`?"),
        (Owner.DATAMODULE, "on_train_start", "Move it to a callback or a module."),
    ],
)
def test_a_misspelt_or_misplaced_hook(owner, name, advice):
    warning = fit_with(owner, name)
    assert isinstance(warning, UserWarning)
    assert f".{name}`" in str(warning)
    assert str(warning).endswith(advice)


@pytest.mark.parametrize(
    ("owner", "removed"),
    [pytest.param(owner, each, id=f"{owner}.{each.name}") for each in REGISTRY.removed for owner in each.owners],
)
def test_a_removed_hook_names_its_replacement(owner, removed):
    complaint = fit_with(owner, removed.name)
    assert isinstance(complaint, MisconfigurationException) == (removed.refused_in in ("train", "validation"))
    assert removed.replacement in str(complaint)


@pytest.mark.filterwarnings("error")
def test_ordinary_helpers_draw_no_warning():
    names = ["shared_step", "_on_train_start", "train_step", "predict", "prepare_datasets", "on_message", "evaluate"]
    fitted = trainer()
    fitted.fit(module(**dict.fromkeys(names, never), test_steps=property(never)), Sized(1))
    assert fitted.global_step == 1


@pytest.mark.filterwarnings("error")
def test_neither_does_one_that_the_class_calls_or_that_extends_a_hooks_name():
    helpers = {"get_dataloader": lambda self: Sized(1), "_train_data": lambda self: self.get_dataloader()}
    fitted = trainer()
    fitted.fit(module(**helpers, train_dataloader=lambda self: self._train_data(), backward_G=never))
    assert fitted.global_step == 1


def test_beside_the_real_hook_a_typo_is_pointed_out_and_a_helper_is_not():
    model = module(on_train_start=lambda self: None, on_trian_start=never, on_train_start_log=never)
    with pytest.warns(UserWarning, match="on_trian_start") as caught:
        trainer().fit(model, Sized(1))
    assert not any("on_train_start_log" in str(each.message) for each in caught)


def test_one_that_is_assigned():
    model = Regression()
    model.on_fit_strat = lambda: None
    with pytest.warns(UserWarning, match="on_fit_strat.*Did you mean `on_fit_start`"):
        trainer().fit(model, Sized(1))
