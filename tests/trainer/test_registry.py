"""The trainer's behaviour follows the registry that it is given, with no other edit."""

import pytest

from reference_trainer import MisconfigurationException
from spec import REGISTRY, LoggingOptions
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, callback, calls, module

EPOCH_ONLY = LoggingOptions(
    allowed_on_step=(False,), allowed_on_epoch=(True,), default_on_step=False, default_on_epoch=True
)


def logging_the_index(**options):
    return module(on_train_batch_start=lambda self, batch, batch_idx: self.log("index", batch_idx, **options))


def metrics(model, registry=REGISTRY):
    fitted = trainer(registry=registry)
    fitted.fit(model, Sized(3))
    return fitted.callback_metrics


@pytest.mark.parametrize(
    ("key", "rows"),
    [
        ("on_after_batch_transfer", {"[Module]Regression.on_after_batch_transfer"}),
        ("clip_gradients", {"[Module]Regression.clip_gradients"}),
        ("on_fit_start", {"[Module]Regression.on_fit_start", "[Callback]Callback.on_fit_start"}),
        ("strategy.backward", {"[Strategy]SingleDeviceStrategy.backward"}),
    ],
)
def test_a_hook_that_is_not_profiled_loses_its_rows_and_no_others(key, rows):
    def profile(registry):
        fitted = trainer(profiler="simple", registry=registry, callbacks=callback())
        fitted.fit(Regression(), Sized(2))
        return calls(fitted)

    usual, changed = profile(REGISTRY), profile(REGISTRY.with_hook(key, profiled=False))
    assert rows <= usual.keys()
    assert changed == {name: count for name, count in usual.items() if name not in rows}


def test_other_logging_defaults_turn_the_latest_value_into_a_mean():
    assert metrics(logging_the_index()) == {"index": 2}
    assert metrics(logging_the_index(), REGISTRY.with_hook("on_train_batch_start", logging=EPOCH_ONLY)) == {"index": 1}


@pytest.mark.parametrize(("rule", "message"), [(None, "is not allowed"), (EPOCH_ONLY, "cannot have `on_step=True`")])
def test_narrowing_what_a_hook_may_log(rule, message):
    assert metrics(logging_the_index(on_step=True)) == {"index": 2}
    with pytest.raises(MisconfigurationException, match=message):
        metrics(logging_the_index(on_step=True), REGISTRY.with_hook("on_train_batch_start", logging=rule))


def test_allowing_a_hook_to_log():
    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.log("moved", 1.0)
        return batch

    model = module(on_after_batch_transfer=on_after_batch_transfer)
    with pytest.raises(MisconfigurationException, match="is not allowed"):
        metrics(model)
    assert metrics(model, REGISTRY.with_hook("on_after_batch_transfer", logging=EPOCH_ONLY)) == {"moved": 1}
