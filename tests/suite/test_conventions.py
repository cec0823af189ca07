"""Sound habits fail no `must` check although the adapter declares none of them, and faults beside them still do."""

from functools import partial
from types import SimpleNamespace

import pytest

from conformance import Capabilities, Feature
from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.judging.judge import Judge
from tests.suite.small_trainer import Trainer

HOOKS = {"train": "module.training_step", "val": "module.validation_step", "epoch_end": "callback.on_train_epoch_end"}
FEATURES = {
    *(Feature.VALIDATION, Feature.VALIDATION_EVERY_N_EPOCHS, Feature.ACCUMULATION),
    *(Feature.STOP_REQUESTS, Feature.COUNTERS, Feature.CHECKPOINTS),
}


class SmallAdapter:
    def __init__(self, habits, declared):
        self.habits = habits.split()
        self.declared = {"features": FEATURES, "batches": "tuple", "reports": {"train_loss", "val_loss"}, **declared}

    def describe(self):
        return Capabilities(name="small", version="1", hooks=set(HOOKS.values()), **self.declared)

    def run(self, scenario, kit):
        for call in kit.calls():
            settings, folder = (
                call.settings,
                kit.folder / "other" if "elsewhere" in self.habits else kit.checkpoint_path,
            )
            if call.new_trainer:
                optimizer = None if "own_optimizer" in self.habits else kit.optimizer()
                hooks = {name: kit.hook(site) for name, site in HOOKS.items()}
                trainer = Trainer(
                    self.habits, kit.network, optimizer, hooks, kit.reported, settings.accumulate_grad_batches
                )
                stop, save = partial(setattr, trainer, "stopping", True), partial(trainer.save, folder)
                kit.controls = SimpleNamespace(request_stop=stop, save_checkpoint=save, counters=trainer.counters)
            length = (settings.max_epochs, settings.check_val_every_n_epoch)
            fit = partial(trainer.fit, kit.loaders("train"), kit.loaders("val"), *length, call.resume and folder)
            kit.attempt(fit if call.train else save)


def judge_of(habits, **declared):
    return Judge(Runner(SmallAdapter(habits, declared)))


def result(judge, check):
    return judge.verdict(all_checks()[check])[0]


@pytest.mark.parametrize(
    ("habits", "conventions"),
    [
        (
            "from_one counts_batches flushes final_validation late_stop refuses own_optimizer",
            "first_sampler_epoch=1 counts_batches=True closes_window_at_fit_end=True validates_at_fit_end=True "
            "stops_at_epoch_end=True",
        ),
        ("distributed_only", "sets_sampler_epoch='distributed'"),
    ],
)
def test_sound_habits_are_worked_out_and_fail_no_must_check(habits, conventions):
    judge = judge_of(habits)
    results = [result(judge, check) for check in all_checks()]
    assert {each.id: each.message for each in results if each.status == "error"} == {}
    assert {each.id: each.message for each in results if each.failed and each.level == "must"} == {}
    assert set(conventions.split()) <= set(judge.conventions())
    assert sum(each.status == "pass" for each in results) > 80


@pytest.mark.parametrize(
    ("habits", "check", "status"),
    [
        ("same_order", "fetch/set_epoch.train", "fail"),
        ("no_sampler", "fetch/set_epoch.train", "unsupported"),
        ("loses_momentum", "resume/weights.epoch_end", "fail"),
        ("scaled_loss", "logging/reported.train_loss.accumulation", "fail"),
        ("never_resets", "logging/reported.val_loss.in_fit", "fail"),
        ("unweighted", "logging/reported.val_loss.short_batch", "fail"),
        ("adds_context", "errors/module.training_step", "pass"),
        ("adds_context", "errors/kind.structured", "fail"),
        ("elsewhere", "resume/damaged.flipped", "unsupported"),
        ("", "resume/damaged.flipped", "fail"),
    ],
)
def test_a_fault_is_not_taken_for_a_convention(habits, check, status):
    assert result(judge_of(habits), check).status == status


def test_resuming_needs_no_other_feature():
    judge = judge_of("", features={Feature.CHECKPOINTS})
    assert sum(result(judge, check).status == "pass" for check in all_checks() if check.startswith("resume/")) >= 10


def test_a_declared_convention_is_held_and_the_message_names_the_other_value():
    failure = result(judge_of("late_stop", stops_at_epoch_end=False), "fetch/identity.stop_request")
    assert failure.status == "fail"
    assert "declare `stops_at_epoch_end=True`" in failure.message
