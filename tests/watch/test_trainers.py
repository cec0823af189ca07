"""Each mistake on each trainer where it can be made, and the rows of each trainer's hooks."""

import copy

import pytest
import pytorch_lightning
import torch
import torchmetrics
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import HandlersTimeProfiler
from ignite.metrics import MeanSquaredError
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils import data

import reference_trainer
from tests import programs
from tests.watch.helpers import (
    Overstated,
    Stream,
    assert_finds,
    batches,
    calls,
    loss_of,
    network,
    samples,
    step,
    watched,
    with_status,
)

BOTH = pytest.mark.parametrize("library", [reference_trainer, pytorch_lightning], ids=["reference", "lightning"])


def fit(library, loader=None, flags=(), callback=None, datamodule=None, **methods):
    model = programs.with_hooks(programs.regression(library), **methods)(0.2)
    model.automatic_optimization = "manual" not in getattr(methods.get("training_step"), "__name__", "")
    callbacks = [programs.with_hooks(library.Callback, **callback)()] if callback else []
    trainer = programs.trainer(library, max_epochs=2, callbacks=callbacks, **dict(flags))
    if datamodule:
        provider = programs.with_hooks(library.LightningDataModule, train_dataloader=lambda _: batches(), **datamodule)
        trainer.fit(model, datamodule=provider())
    else:
        trainer.fit(model, loader() if loader else batches(8), batches(4))
    return trainer, model


def manual(*actions):
    def manual_step(self, batch, batch_idx):
        for action in actions:
            self.manual_backward(self.loss(batch)) if action == "backward" else getattr(self.optimizers(), action)()

    return manual_step


def halve(self, batch, dataloader_idx):
    return [batch[0] / 2, batch[1]]


def moves_its_last_batch(self, batch, batch_idx):
    if (self.current_epoch, batch_idx) == (1, 3):
        self.transfer_batch_to_device(batch, self.device, 0)
    return self.loss(batch)


def scheduled(self):
    optimizer = SGD(self.parameters(), 0.1)
    return [optimizer], [lr_scheduler.StepLR(optimizer, 1)]


def stop_at_two(self, batch, batch_idx):
    return -1 if batch_idx == 2 else None


def two_pulls(self, dataloader_iter):
    first, _ = next(dataloader_iter), next(dataloader_iter)
    return self.loss(first[0] if isinstance(first, tuple) else first)


MODULES = {
    "ordinary": ({"configure_optimizers": scheduled, "on_after_batch_transfer": halve}, []),
    "limits": ({"flags": {"limit_train_batches": 3, "accumulate_grad_batches": 2, "max_steps": 3}}, []),
    "mid_epoch_validation": ({"flags": {"val_check_interval": 0.5, "check_val_every_n_epoch": 2}}, []),
    "stream": ({"loader": lambda: data.DataLoader(Stream(samples(), shards=True), 2)}, []),
    "ends_epochs_early": ({"on_train_batch_start": stop_at_two, "on_train_batch_end": lambda *_: None}, []),
    "pulls_its_own": ({"training_step": two_pulls}, []),
    "manual": ({"training_step": manual("zero_grad", "backward", "step")}, []),
    "borrows_a_step": ({"validation_step": lambda self, batch, index: self.training_step(batch, index)}, []),
    "transfers_other_data": (
        {
            "on_after_batch_transfer": halve,
            "on_train_batch_end": lambda self, *_: self.on_after_batch_transfer(samples()[:2], 0) and None,
        },
        [],
    ),
    "transfers_twice": (
        {
            "on_after_batch_transfer": halve,
            "training_step": lambda self, batch: self.loss(self.on_after_batch_transfer(batch, 0)),
        },
        ["transfer/once"],
    ),
    "transfer_is_repeated_late": (
        {"transfer_batch_to_device": lambda self, batch, *_: batch, "training_step": moves_its_last_batch},
        ["transfer/once"],
    ),
    "transfer_is_shadowed": (
        {"on_after_batch_transfer": halve, "datamodule": {"on_after_batch_transfer": halve}},
        ["transfer/once"],
    ),
    "transfer_is_bypassed": ({"on_after_batch_transfer": halve, "training_step": two_pulls}, ["transfer/once"]),
    "unsharded": (
        {"loader": lambda: data.DataLoader(Stream(samples(6), shards=False), 2, num_workers=2)},
        ["fetch/samples_once"],
    ),
    "misspelt": ({"on_train_epoch_ends": lambda self: None}, ["order/hooks_run"]),
    "misspelt_transfer": ({"on_after_batch_transfers": halve}, ["order/hooks_run"]),
    "misspelt_loader": ({"datamodule": {"valid_dataloader": lambda _: batches()}}, ["order/hooks_run"]),
    "removed": ({"callback": {"on_batch_end": lambda *_: None}}, ["order/hooks_run"]),
    "skipped_by_manual": (
        {
            "training_step": manual("zero_grad", "backward", "step"),
            "configure_gradient_clipping": lambda *_, **__: None,
        },
        ["order/hooks_run"],
    ),
    "out_of_order": (
        {
            "on_train_epoch_end": lambda self: None,
            "callback": {"on_train_batch_start": lambda self, trainer, module, *_: module.on_train_epoch_end()},
        },
        ["order/lifecycle"],
    ),
    "never_steps": (
        {"training_step": manual("zero_grad", "backward")},
        ["effects/gradients_applied", "outcome/work_done"],
    ),
    "never_clears": ({"optimizer_zero_grad": lambda *_: None}, ["effects/gradients_applied_once"]),
    "stray": ({"configure_optimizers": lambda self: SGD(self.net[0].parameters())}, ["effects/parameters_optimized"]),
    "scheduler": (
        {"training_step": manual("zero_grad", "backward", "step"), "configure_optimizers": scheduled},
        ["effects/scheduler_steps"],
    ),
    "scheduler_hook_does_nothing": (
        {"configure_optimizers": scheduled, "lr_scheduler_step": lambda self, scheduler, metric: None},
        ["effects/scheduler_steps"],
    ),
    "eval_mode": ({"on_train_epoch_start": lambda self: self.net.eval()}, ["effects/training_mode"]),
    "training_mode": ({"on_validation_start": lambda self: self.train()}, ["effects/evaluation_mode"]),
}


@BOTH
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_a_module(library, name):
    options, ids = MODULES[name]
    models = [fit(library, **options)[1]]
    assert_finds(watched(lambda: models.append(fit(library, **options)[1])), *ids)
    assert programs.weights(models[0]) == programs.weights(models[1])


@BOTH
@pytest.mark.filterwarnings("ignore")
def test_a_short_loader_costs_lightning_its_validation(library):
    watch = watched(fit, library, lambda: data.DataLoader(Overstated(samples(), shards=False), 2))
    assert_finds(watch, "fetch/length_kept", *["order/validation_runs"] * (library is pytorch_lightning))


@pytest.mark.filterwarnings("ignore")
def test_lightning_steps_a_stand_in_for_a_missing_optimizer():
    watch = watched(fit, pytorch_lightning, configure_optimizers=lambda self: None)
    assert_finds(watch, "effects/parameters_optimized")


@BOTH
def test_the_rows_are_the_reference_trainers(library):
    def program(library, **flags):
        options = {"on_after_batch_transfer": halve, "callback": {"state_dict": lambda self: {"a": 1}}}
        trainer, model = fit(library, flags=flags, **options)
        trainer.test(model, [batches(4), batches(6)], verbose=False)
        trainer.predict(model, batches(4))
        return trainer

    own = {row.name: row.calls for row in program(reference_trainer, profiler="simple").profiler.rows()}
    seen = {name: count for name, count in calls(watched(program, library)).items() if name in own}
    wanted = [
        name for name in own if name.endswith(("_next", "transfer", "Regression.backward", "Regression.test_step"))
    ]
    assert len(wanted) > 8
    assert {name: seen.get(name) for name in wanted} == {name: own[name] for name in wanted}


@BOTH
@pytest.mark.parametrize("profiler", [None, "simple"])
def test_a_span_of_the_users_has_a_row_inside_its_hook(library, profiler):
    def training_step(self, batch):
        with self.trainer.profiler.profile("augment"):
            return self.loss(batch)

    tree = watched(fit, library, flags={"profiler": profiler}, training_step=training_step).profile.tree()
    own = [(row.path[-2:], row.calls) for row in tree if not row.name.startswith("[")]
    assert own == [(("[Module]Regression.training_step", "augment"), 8)]


class Copied(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.error = network(), torchmetrics.MeanMetric()
        self.on_train_start = self.copy_itself

    def copy_itself(self):
        assert copy.deepcopy(self.on_train_start).__func__ is Copied.copy_itself

    def training_step(self, batch):
        self.error.update(loss := loss_of(self.net, batch))
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return SGD(self.parameters())


def test_assigned_hooks_and_metrics_have_rows_and_nothing_is_left_behind():
    model, before = Copied(), dict(vars(Copied))
    watch = watched(lambda: programs.trainer(pytorch_lightning).fit(model, batches()))
    assert {"[Module]Copied.on_train_start": 1, "[Metric]MeanMetric.compute": 1}.items() <= calls(watch).items()
    assert (dict(vars(Copied)), model.on_train_start) == (before, model.copy_itself)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": loss_of(self.net, (x, labels)), "logits": self.net(x)}


def train_transformers(methods=(), callback=(), dataset=None, optimizer=None, **settings):
    import transformers

    rows = [{"x": x, "labels": y} for x, y in samples()]
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    settings = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "eval_strategy": "epoch", **quiet, **settings}
    model = Regressor()
    programs.with_hooks(transformers.Trainer, **dict(methods))(
        model,
        transformers.TrainingArguments("out", **settings),
        train_dataset=dataset(rows) if dataset else rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {},
        callbacks=[programs.with_hooks(transformers.TrainerCallback, **dict(callback))()],
        optimizers=(optimizer and optimizer(model), None),
    ).train()
    return model


def cancel_evaluation(self, args, state, control, **_):
    control.should_evaluate = False


def evaluate_by_hand(self, *_, **__):
    return self.evaluation_loop(self.get_eval_dataloader(), "Evaluation").metrics


def prepare_again(self, model, inputs, return_outputs=False, **_):
    outputs = model(**self._prepare_inputs(inputs))
    return (outputs["loss"], outputs) if return_outputs else outputs["loss"]


def scheduled_in_vain(model):
    model.scheduler = lr_scheduler.StepLR(optimizer := SGD(model.parameters()), 1)
    return optimizer


TRANSFORMERS = {
    "evaluates_in_its_own_way": ({"methods": {"evaluate": evaluate_by_hand}}, []),
    "repeats_the_default_transfer": ({"methods": {"compute_loss": prepare_again}}, []),
    "scheduler_is_not_handed_over": ({"optimizer": scheduled_in_vain}, ["effects/scheduler_steps"]),
    "start_for_begin": ({"callback": {"on_epoch_start": lambda *_, **__: None}}, ["order/hooks_run"]),
    "ordinary": ({"gradient_accumulation_steps": 3, "max_steps": 5, "eval_strategy": "steps", "eval_steps": 2}, []),
    "transfers_twice": (
        {
            "methods": {
                "_prepare_inputs": lambda self, inputs: {**inputs, "x": inputs["x"] / 2},
                "compute_loss": lambda self, model, inputs, **_: model(**self._prepare_inputs(inputs))["loss"],
            },
            "eval_strategy": "no",
        },
        ["transfer/once"],
    ),
    "unsharded": (
        {"dataset": lambda rows: Stream(rows, shards=False), "max_steps": 8, "dataloader_num_workers": 2},
        ["fetch/samples_once"],
    ),
    "short": ({"dataset": lambda rows: Overstated(rows, shards=False)}, ["fetch/length_kept"]),
    "lightnings_name": ({"callback": {"on_train_epoch_end": lambda *_, **__: None}}, ["order/hooks_run"]),
    "cancelled": ({"callback": {"on_epoch_end": cancel_evaluation}}, ["order/validation_runs"]),
    "stray": ({"optimizer": lambda model: SGD(model.net[0].parameters())}, ["effects/parameters_optimized"]),
    "cleared": (
        {"callback": {"on_pre_optimizer_step": lambda *_, model, **__: model.zero_grad()}},
        ["effects/gradients_applied", "outcome/parameters_learn"],
    ),
    "eval_mode": (
        {
            "methods": {"compute_loss": lambda self, model, inputs, **_: model.eval()(**inputs)["loss"]},
            "eval_strategy": "no",
        },
        ["effects/training_mode"],
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    options, ids = TRANSFORMERS[name]
    models = [train_transformers(**options)]
    assert_finds(watched(lambda: models.append(train_transformers(**options))), *ids)
    assert programs.weights(models[0]) == programs.weights(models[1])


def test_the_clipping_of_transformers_is_seen():
    watch = watched(train_transformers, max_grad_norm=1e-9)
    assert "every step is clipped" in with_status(watch.report, "pass")["outcome/clipping"]


def test_the_rows_of_transformers():
    expected = {
        "[Callback]TrainerCallback.on_step_end": 16,
        "[Module]Trainer.training_step": 16,
        "[Module]Regressor.forward": 20,
        "[Metric]Trainer.compute_metrics": 2,
        "[TrainingEpochLoop].train_dataloader_next": 18,
        "[Trainer].evaluate": 2,
    }
    assert (
        expected.items() <= calls(watched(train_transformers, callback={"on_step_end": lambda *_, **__: None})).items()
    )


def train_ignite(change=lambda *_: None, loader=None, *, is_own_step=False):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    trainer = create_supervised_trainer(model, optimizer, nn.MSELoss())
    trainer = Engine(lambda _, batch: step(model, optimizer, batch)) if is_own_step else trainer
    evaluator, held_out = create_supervised_evaluator(model, {"error": MeanSquaredError()}), batches(4)

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        evaluator.run(held_out)

    @trainer.on(Events.ITERATION_COMPLETED(every=4))
    def report(engine):
        assert engine is trainer
        assert trainer.has_event_handler(report)

    change(trainer, optimizer)
    trainer.run(loader() if loader else batches(), max_epochs=2)
    return model


def time_handlers(trainer, _):
    HandlersTimeProfiler().attach(trainer)


IGNITE = {
    "under_its_own_profiler": ({"change": time_handlers}, []),
    "ordinary": ({}, []),
    "terminated": ({"change": lambda trainer, _: trainer.on(Events.ITERATION_STARTED(once=3))(trainer.terminate)}, []),
    "list": ({"loader": lambda: list(batches())}, []),
    "not_told": ({"loader": lambda: batches(sampler=data.DistributedSampler(range(16), 1, 0))}, ["fetch/epoch_told"]),
    "short": ({"loader": lambda: data.DataLoader(Overstated(samples(), shards=False), 2)}, ["fetch/length_kept"]),
    "eval_mode": ({"is_own_step": True}, ["effects/training_mode"]),
    "scheduler": ({"change": lambda _, optimizer: lr_scheduler.StepLR(optimizer, 1)}, ["effects/scheduler_steps"]),
    "steps_twice": (
        {"change": lambda trainer, optimizer: trainer.on(Events.ITERATION_COMPLETED)(lambda: optimizer.step())},
        ["effects/gradients_applied_once"],
    ),
    "out_of_order": (
        {"change": lambda trainer, _: trainer.on(Events.ITERATION_STARTED)(lambda: trainer.fire_event(Events.STARTED))},
        ["order/lifecycle"],
    ),
    "attached_late": (
        {
            "change": lambda trainer, _: trainer.on(Events.EPOCH_STARTED)(
                lambda: trainer.on(Events.STARTED)(lambda: None)
            )
        },
        ["order/hooks_run"],
    ),
}


@pytest.mark.parametrize("name", IGNITE)
def test_ignite(name):
    options, ids = IGNITE[name]
    models = [train_ignite(**options)]
    assert_finds(watched(lambda: models.append(train_ignite(**options))), *ids)
    assert programs.weights(models[0]) == programs.weights(models[1])


def test_an_evaluator_of_a_list_is_found_in_training_mode():
    def program():
        model, held_out = network(), list(batches(4))
        trainer = create_supervised_trainer(model, SGD(model.parameters()), nn.MSELoss())
        evaluator = Engine(torch.no_grad()(lambda _, batch: model(batch[0])))
        trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(held_out))
        trainer.run(batches(), max_epochs=2)

    assert_finds(watched(program), "effects/evaluation_mode")


def test_the_rows_of_ignite():
    expected = {
        "[Callback]validate.EPOCH_COMPLETED": 2,
        "[Callback]report.ITERATION_COMPLETED": 4,
        "[Metric]MeanSquaredError.compute": 2,
        "[Module]_prepare_batch.prepare_batch": 20,
        "[EvaluationEpochLoop].val_dataloader_idx_0_next": 4,
        "[Trainer].fit": 1,
        "[Trainer].validate": 2,
    }
    assert expected.items() <= calls(watched(train_ignite)).items()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("cap", "ids"), [(None, []), (3, ["fetch/own_epoch"]), (8, ["fetch/own_epoch"])])
def test_torchtnt_leaks_a_batch_into_the_next_epoch(cap, ids):
    from torchtnt.framework.auto_unit import AutoUnit
    from torchtnt.framework.fit import fit

    class Unit(AutoUnit):
        def configure_optimizers_and_lr_scheduler(self, module):
            return SGD(module.parameters()), None

        def compute_loss(self, state, data):
            return loss_of(self.module, data), None

    unit = Unit(module=network(), device=torch.device("cpu"))
    watch = watched(lambda: fit(unit, batches(), batches(4), max_epochs=2, max_train_steps_per_epoch=cap))
    assert_finds(watch, *ids)
    assert "[Module]Unit.move_data_to_device" in calls(watch)
