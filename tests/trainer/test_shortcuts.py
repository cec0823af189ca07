"""Hooks that nobody overrides cost few Python calls, and skipping them changes nothing."""

import sys
from collections import Counter

import pytest
import torch

import reference_trainer as L
from reference_trainer._dispatch.default_calls import called_by
from reference_trainer.trainer.sessions import _BASES
from spec import REGISTRY, Owner
from spec.profiling.garbage import GARBAGE_ROW
from tests.benchmarks.contenders import CONTENDERS, Work, make_batches
from tests.programs import trainer


def with_what_they_call(*keys):
    """Those hooks, and all that their defaults say they call."""
    for key in keys:
        yield key
        hook = REGISTRY.hook(key)
        yield from with_what_they_call(*called_by(getattr(_BASES[hook.owners[-1]], hook.name)))


class SeesEverySpan(L.profilers.SimpleProfiler):
    """A profiler with a `start` of its own turns the shortcuts off."""

    def start(self, action_name):
        super().start(action_name)


STEPS = [hook.name for hook in REGISTRY.hooks if hook.is_step]
SKIPPABLE = {
    *with_what_they_call("precision.convert_input", "on_before_batch_transfer", "strategy.batch_to_device"),
    *with_what_they_call("strategy.backward", "optimizer_step", "optimizer_zero_grad"),
    *("on_before_zero_grad", "strategy.post_training_step", "on_train_batch_end"),
    *with_what_they_call(*(f"strategy.{step}" for step in STEPS)),
} - {*STEPS}
DATA = torch.utils.data.DataLoader(torch.arange(8.0).reshape(4, 2) / 8)


class Model(L.Module):
    optimizer_class = torch.optim.SGD

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def training_step(self, batch):
        return (batch @ self.weight).square().sum()

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=0.1)


OURS = ("reference_trainer.", "spec.profiling.recorder")


def calls_a_step(work):
    def count(steps):
        calls, batches = Counter(), make_batches(steps)

        def note(frame, event, argument):
            calls[steps] += event == "call" and frame.f_globals.get("__name__", "").startswith(OURS)

        sys.setprofile(note)
        try:
            CONTENDERS["reference"](batches, work)
        finally:
            sys.setprofile(None)
        return calls[steps]

    count(1)
    # A list of up to 64 batches would be searched for state, and the summary's calls vary a little.
    return round((count(270) - count(70)) / 200)


@pytest.mark.parametrize(
    ("work", "most"),
    [
        (Work("off"), 19),
        (Work("idle", callbacks=10), 19),
        (Work("logs", logs=True), 37),
        (Work("", profiles=True), 25),
        (Work("epochs", epoch_length=2), 90),
    ],
    ids=["off", "idle callbacks", "three logs", "profiler", "epochs of two steps"],
)
def test_a_step_makes_no_more_python_calls_than_it_did(work, most):
    assert 5 < calls_a_step(work) <= most


@pytest.mark.parametrize("site", [site for site in REGISTRY.sites() if site.hook.key in SKIPPABLE], ids=str)
def test_a_lone_override_is_called_and_profiled_as_when_nothing_is_skipped(site):
    bases = {
        Owner.MODULE: Model,
        Owner.DATAMODULE: L.DataModule,
        Owner.CALLBACK: L.Callback,
        Owner.STRATEGY: L.strategies.SingleDeviceStrategy,
        Owner.PRECISION: L.strategies.Precision,
    }

    def run(profiler):
        calls, parts = [], {owner: base() for owner, base in bases.items()}
        default = getattr(parts[site.owner], site.hook.name)
        setattr(parts[site.owner], site.hook.name, lambda *args: calls.append(1) or default(*args))
        for stage in ("train", "val", "test", "predict"):
            setattr(parts[Owner.DATAMODULE], f"{stage}_dataloader", lambda: DATA)
        components = {"strategy": parts[Owner.STRATEGY], "plugins": [parts[Owner.PRECISION]]}
        built = trainer(L, profiler=profiler, callbacks=[parts[Owner.CALLBACK]], **components)
        for entry_point in (built.fit, built.test, built.predict):
            entry_point(parts[Owner.MODULE], datamodule=parts[Owner.DATAMODULE])
        rows = built.profiler.snapshot().tree() if profiler else ()
        tree = profiler and {row.path: row.calls for row in rows if row.name != GARBAGE_ROW}
        return len(calls), parts[Owner.MODULE].weight.tolist(), tree

    calls, weights, tree = run(SeesEverySpan())
    assert calls
    assert run(None) == (calls, weights, None)
    assert run("simple") == (calls, weights, tree)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW, torch.optim.LBFGS])
@pytest.mark.parametrize("change", ["none", "clipping", "pre_hook"])
def test_what_is_changed_during_a_run_still_takes_effect(optimizer_class, change):
    class Changing(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (change, batch_idx) == ("clipping", 1):
                self.trainer.gradient_clip_val = 0.01
            if (change, batch_idx) == ("pre_hook", 1):
                self.trainer.optimizers[0].register_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad())

    def weights(profiler):
        model = Changing()
        model.optimizer_class = optimizer_class
        trainer(L, profiler=profiler, limit_val_batches=0).fit(model, DATA)
        return model.weight.tolist()

    assert weights(None) == weights("simple") == weights(SeesEverySpan())


def test_a_hook_that_is_added_after_an_epoch_gets_the_loss():
    losses = []

    class Adding(Model):
        def on_train_epoch_end(self):
            self.on_train_batch_end = lambda outputs, batch, batch_idx: losses.append(outputs["loss"])

    trainer(L, limit_val_batches=0, max_epochs=2).fit(Adding(), DATA)
    assert len(losses) == len(DATA)
    assert all(loss > 0 and not loss.requires_grad for loss in losses)


def test_a_hook_of_autograd_may_log():
    class Watching(Model):
        def on_fit_start(self):
            self.weight.register_hook(lambda gradient: self.log("gradient", gradient.norm()))

    built = trainer(L, limit_val_batches=0)
    built.fit(Watching(), DATA)
    assert built.callback_metrics["gradient"] > 0
