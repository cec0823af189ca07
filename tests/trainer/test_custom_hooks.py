"""A hook that was added to the registry is dispatched, profiled and ruled like any other."""

import runpy

import pytest
import torch

import reference_trainer as L
from spec import REGISTRY, Hook, Parameter
from tests.conftest import ROOT

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
PARAMETERS = (Parameter(name="first"), Parameter(name="second"))


def fit(step, *, callbacks=(), methods=None, **facts):
    """Train for one batch, in which `step(module)` runs, and return the trainer."""

    class Model(L.Module):
        def training_step(self, batch):
            step(self)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    hook = Hook(**{"name": "on_thing", "doc": "Runs.", "owners": ("callback", "module"), **facts})
    trainer = L.Trainer(
        registry=REGISTRY.extended(hook), callbacks=list(callbacks), max_epochs=1, profiler="simple", **QUIET
    )
    trainer.fit(type("Model", (Model,), methods or {})(), [0])
    return trainer


def test_the_example_logs_from_its_hook_and_has_a_row_for_it():
    trainer = runpy.run_path(str(ROOT / "docs/examples/custom_hook/train.py"))["trainer"]
    assert trainer.callback_metrics["hard_batches"] == 2
    assert [row.calls for row in trainer.profiler.rows() if row.name.endswith("Batches.on_hard_batch")] == [2]


def test_owners_are_called_in_order_with_arguments_given_by_name_or_place():
    seen = []

    class Listener(L.Callback):
        def on_thing(self, trainer, pl_module, first, second):
            seen.append(("callback", first, second))

    fit(
        lambda module: seen.append(module.trainer.call_hook("on_thing", 1, second=2)),
        callbacks=[Listener()],
        methods={"on_thing": lambda self, first, second: ("module", first, second)},
        parameters=PARAMETERS,
    )
    assert seen == [("callback", 1, 2), ("module", 1, 2)]


def test_a_provider_that_nobody_overrides_passes_its_value_through():
    seen = []
    facts = {"owners": ("module",), "calling": "provider", "default": "pass_through", "parameters": PARAMETERS}
    fit(lambda module: seen.append(module.trainer.call_hook("on_thing", "kept", 2)), **facts)
    assert seen == ["kept"]


def test_an_unprofiled_hook_has_no_row():
    trainer = fit(lambda module: module.trainer.call_hook("on_thing"), profiled=False)
    assert not [row for row in trainer.profiler.rows() if "on_thing" in row.name]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("on_thing", (), "on_thing"),  # Its record forbids `self.log`.
        ("on_thing", (1,), "on_thing"),
        ("on_think", (), "Did you mean 'on_thing'"),
        ("on_train_start", (), "called by the trainer itself"),
    ],
)
def test_a_wrong_call_is_refused(name, arguments, message):
    with pytest.raises(L.MisconfigurationException, match=message):
        fit(
            lambda module: module.trainer.call_hook(name, *arguments),
            methods={"on_thing": lambda self: self.log("value", 1.0)},
        )
