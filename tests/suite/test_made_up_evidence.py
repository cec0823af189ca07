"""An adapter cannot make its trainer look better than it is by accident."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from conformance import Capabilities, Feature, Profile, ProfileRow, Unsupported
from conformance.adapters.reference import ReferenceAdapter
from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.judging.judge import Judge
from tests.conftest import ROOT

Loop = runpy.run_path(str(ROOT / "docs/examples/own_trainer/loop.py"))["Loop"]
START, BATCH_START = "callback.on_train_start", "callback.on_train_batch_start"


def verdict(adapter, check="fetch/identity.sized"):
    return Judge(Runner(adapter)).verdict(all_checks()[check])[0]


def start_by_hand(kit):
    kit.hook(START)()


class Honest:
    hooks = frozenset({"module.training_step", START, BATCH_START})
    features = frozenset()

    def describe(self):
        return Capabilities(name="loop", version="1", hooks=self.hooks, features=self.features)

    def run(self, scenario, kit):
        for call in kit.calls():
            loop = Loop(kit.network, kit.optimizer(), partial(self.loss_of, kit), None)
            kit.attempt(partial(self.fit, kit, loop, call))

    def fit(self, kit, loop, call):
        loop.fit(kit.loaders("train"), epochs=call.settings.max_epochs)

    def loss_of(self, kit, batch, index):
        return kit.hook("module.training_step")(batch)["loss"]


class CallsAHookItself(Honest):
    def fit(self, kit, loop, call):
        kit.hook(START)()
        super().fit(kit, loop, call)


class CallsAHookFromAHelper(Honest):
    def run(self, scenario, kit):
        start_by_hand(kit)
        super().run(scenario, kit)


class CallsAHookBesideTheStep(Honest):
    def loss_of(self, kit, batch, index):
        kit.hook(BATCH_START)(batch)
        return kit.hook("module.training_step")(batch)["loss"]


def moving_step(kit, batch, index):
    return kit.hook("module.training_step")(kit.hook("module.transfer_batch_to_device")(batch))["loss"]


class TransfersInAHelper(Honest):
    loss_of = staticmethod(moving_step)


class TakesTooFewArguments(Honest):
    def loss_of(self, kit, batch):
        return kit.hook("module.training_step")(batch)["loss"]


class RunsTheLoopItself(Honest):
    def fit(self, kit, loop, call):
        for batch in kit.loaders("train"):
            kit.hook("module.training_step")(batch)


class DeclinesEverything(Honest):
    def run(self, scenario, kit):
        raise Unsupported("not today")


class HasATypo(Honest):
    def loss_of(self, kit, batch, index):
        return kit.hook("module.training_step")(batch)["los"]


class PassesTheWrongArguments(Honest):
    def loss_of(self, kit, batch, index):
        return kit.hook("module.training_step")(inputs=batch)


class PassesNoBatch(Honest):
    def loss_of(self, kit, batch, index):
        return kit.hook("module.training_step")()


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (CallsAHookItself, f"called {START} itself"),
        (CallsAHookFromAHelper, f"called {START} itself"),
        (CallsAHookBesideTheStep, f"`loss_of` calls {BATCH_START} beside the step"),
        (TransfersInAHelper, "`moving_step` calls module.transfer_batch_to_device beside the step"),
        (TakesTooFewArguments, "loss_of() takes 3 positional arguments"),
        (RunsTheLoopItself, "called module.training_step itself"),
        (DeclinesEverything, "declined plain training"),
        (HasATypo, "raised KeyError: 'los'"),
        (PassesTheWrongArguments, "takes any of (batch, batch_idx), but got (inputs=...)"),
        (PassesNoBatch, "got no `batch`"),
    ],
)
def test_it_is_the_adapters_error_and_no_verdict(adapter, message):
    assert verdict(Honest()).status == "pass"
    result = verdict(adapter())
    assert result.status == "error"
    assert message in result.message


@pytest.mark.parametrize("check", ["transfer/once.sized", "transfer/default.train"])
def test_a_trainer_may_transfer_on_another_thread(check):
    class Threaded(Honest):
        hooks = frozenset({"module.training_step", "module.transfer_batch_to_device"})

        def fit(self, kit, loop, call):
            with ThreadPoolExecutor(1) as pool:
                move = kit.hook("module.transfer_batch_to_device")
                loop.to_device = lambda batch: pool.submit(move, batch).result()
                super().fit(kit, loop, call)

    assert verdict(Threaded(), check).status == "pass"


def test_a_declared_hook_that_the_trainer_never_calls_fails():
    assert verdict(Honest(), "order/counts.sized").status == "fail"


def test_a_declined_scenario_is_unsupported_with_the_adapters_reason():
    result = verdict(DeclinesEverything(), "fetch/identity.unsized")
    assert (result.status, result.message) == ("unsupported", "not today")


def test_a_declared_feature_that_is_not_wired_names_the_missing_control():
    adapter = Honest()
    adapter.features = {Feature.STOP_REQUESTS}
    result = verdict(adapter, "fetch/identity.stop_request")
    assert result.status == "error"
    assert "`kit.controls.request_stop`" in result.message


@pytest.mark.parametrize(
    ("row", "status", "message"),
    [
        ({"total_time": 0.0}, "fail", "a delay planted in it"),
        ({"total_time": 1e6}, "error", "longer than the whole run"),
        ({"subjects": ("training_step",)}, "error", "`subjects`: 'training_step' is not in the registry"),
    ],
)
def test_a_made_up_profile_does_not_pass(row, status, message):
    class MadeUp(ReferenceAdapter):
        def run(self, scenario, kit):
            return Profile(rows=[ProfileRow(**{**dict(each), **row}) for each in super().run(scenario, kit).rows])

    result = verdict(MadeUp(), "profiling/planted_delay")
    assert result.status == status
    assert message in result.message
