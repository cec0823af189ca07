"""The smaller parts of Lightning's API, and the parts that are refused."""

import copy
import importlib
import subprocess
import sys

import pytest
import torch
from torch.utils.data import TensorDataset

import reference_trainer as L
from reference_trainer import MisconfigurationException
from reference_trainer.plugins import MixedPrecision
from tests.conftest import ROOT
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Recorder, Sized, batch, callback, module


def imported(path):
    module_name, _, name = f"reference_trainer.{path}".rpartition(".")
    return getattr(importlib.import_module(module_name), name)


@pytest.mark.parametrize(
    "path",
    [
        "callbacks.early_stopping.EarlyStopping",
        "callbacks.model_checkpoint.ModelCheckpoint",
        "loggers.csv_logs.CSVLogger",
        "loggers.tensorboard.TensorBoardLogger",
        "strategies.ddp.DDPStrategy",
        "trainer.states.TrainerFn",
        "utilities.combined_loader.CombinedLoader",
        "utilities.exceptions.MisconfigurationException",
        "utilities.model_summary.ModelSummary",
        "utilities.types.OptimizerLRSchedulerConfig",
    ],
)
def test_deep_imports(path):
    assert imported(path).__name__ == path.rpartition(".")[2]


@pytest.mark.parametrize(
    "path",
    [
        "callbacks.ModelPruning",
        "cli.LightningCLI",
        "loggers.CometLogger",
        "plugins.XLACheckpointIO",
        "strategies.DeepSpeedStrategy",
    ],
)
def test_what_is_missing_imports_and_is_refused_at_construction(path):
    stand_in = imported(path)
    assert not isinstance(L.loggers.CSVLogger("."), stand_in)
    for kind in (stand_in, type("Subclass", (stand_in,), {})):
        with pytest.raises(MisconfigurationException, match=f"`{stand_in.__name__}` is not part of"):
            kind("anything", key=1)


def test_other_names_are_still_missing():
    assert not hasattr(L.pytorch.loggers, "Absent")
    with pytest.raises(AttributeError, match=r"`Trainer\._logger_connector` is not part of"):
        _ = trainer()._logger_connector


def test_importing_leaves_the_optional_libraries_alone():
    code = "import sys, torch; before = set(sys.modules); import reference_trainer; print(*set(sys.modules) - before)"
    added = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "reference_trainer.loggers.tensorboard" in added.split()
    assert not {"tensorboard", "torch._dynamo", "torchmetrics", "tqdm", "yaml"}.intersection(added.split())


@pytest.mark.parametrize(("strategy", "shape"), [("auto", (2,)), ("ddp", (1, 2))])
def test_code_for_several_processes_runs_on_one(strategy, shape):
    def on_train_end(self):
        strategy = self.trainer.strategy
        strategy.barrier()
        announce = L.utilities.rank_zero_only(strategy.broadcast)
        self.seen = self.all_gather([torch.ones(2)])[0].shape, announce(strategy.reduce(5)), self.global_rank

    fitted = trainer(strategy=strategy, devices=1, sync_batchnorm=True, use_distributed_sampler=False)
    fitted.fit(model := module(on_train_end=on_train_end), Sized(1))
    assert (model.seen, fitted.world_size) == ((shape, 5, 0), 1)


def test_ddp_refuses_a_job_that_is_half_described_and_a_setting_that_it_lacks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(MisconfigurationException, match="Start the job with `torchrun`"):
        trainer(strategy=L.strategies.DDPStrategy(find_unused_parameters=True))
    with pytest.raises(MisconfigurationException, match="model_averaging_period"):
        L.strategies.DDPStrategy(model_averaging_period=4)


def test_the_metrics_of_fit_outlive_a_test():
    fitted = trainer(max_steps=1e0)
    fitted.fit(model := Regression(), Sized(1), Sized(1))
    kept = fitted.callback_metrics
    fitted.test(model, Sized(1), verbose=False)
    assert (list(kept), list(fitted.callback_metrics)) == (["val_loss"], ["test_loss"])


def test_the_batch_size_of_an_object_that_iterates_its_fields():
    class Graph:
        def __init__(self, size):
            self.x = torch.ones(size)

        def to(self, device):
            return self

        def __iter__(self):
            yield "x", self.x

    model = module(validation_step=lambda self, batch: self.log("size", len(batch.x)))
    assert trainer().validate(model, [Graph(1), Graph(3)], verbose=False) == [{"size": 2.5}]


def test_low_precision_values_are_summed_in_float32():
    model = module(validation_step=lambda self, batch: self.log("count", torch.ones(()).bfloat16(), reduce_fx="sum"))
    assert trainer(precision="bf16-true").validate(model, Sized(301), verbose=False) == [{"count": 301}]


def test_freezing():
    model = Regression()
    for change, expected in ((model.freeze, False), (model.unfreeze, True)):
        change()
        assert {model.training, *(each.requires_grad for each in model.parameters())} == {expected}


def test_a_datamodule_from_datasets():
    dataset = TensorDataset(*batch(1))
    data = L.DataModule.from_datasets(dataset, test_dataset=[dataset, dataset], batch_size=1)
    fitted = trainer()
    fitted.fit(model := Regression(), data)
    assert (fitted.global_step, fitted.enable_validation, len(fitted.test(model, data, verbose=False))) == (2, False, 2)


def test_a_compiled_module_is_compiled_for_the_run_only():
    graphs, copies, model, eager = [], [], Recorder(), Recorder()
    copier = callback(on_train_start=lambda self, trainer, module: copies.append(copy.deepcopy(module)))
    fitted = trainer(callbacks=copier)
    fitted.fit(torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph), Sized(1), Sized(1))
    trainer().fit(eager, Sized(1))
    assert graphs
    assert (weights(model), fitted.lightning_module) == (weights(eager), model)
    assert not {"forward", "training_step", "log"} & {*vars(model), *vars(copies[0])}


def test_a_compiled_step_that_optimizes_manually():
    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        optimizer.step()
        self.log("loss", loss, on_epoch=True)
        self.used.append(optimizer)

    def fit(wrap):
        model, fitted = module(automatic_optimization=False, training_step=training_step, used=[]), trainer()
        fitted.fit(wrap(model), Sized(3))
        return weights(model), fitted.global_step, fitted.callback_metrics, len(set(map(id, model.used)))

    compiled, eager = fit(lambda model: torch.compile(model, backend="eager")), fit(lambda model: model)
    assert (compiled, compiled[-1]) == (eager, 1)


def test_hyperparameters_and_the_device_break_no_graph():
    model = module(forward=lambda self, x: self.net(x.to(self.device)) * self.hparams.gain)
    model.save_hyperparameters({"gain": 2})
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(batch(1)[0]), model(batch(1)[0]))


def test_a_module_whose_trainer_was_deleted_runs_again():
    trainer().fit(model := Regression(), Sized(1))
    del model._trainer
    assert len(trainer().predict(model, Sized(2))) == 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_trained_module_can_be_scripted():
    trainer().fit(model := Regression(), Sized(1))
    assert torch.equal(torch.jit.script(model)(batch(1)[0]), model(batch(1)[0]))


def test_manual_clipping_sees_unscaled_gradients_with_two_optimizers():
    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), lr=1) for index in (0, 2)]

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 1e-3)
        for optimizer in self.optimizers():
            optimizer.step()

    model = module(automatic_optimization=False, configure_optimizers=configure_optimizers, training_step=training_step)
    trainer(plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))).fit(model, Sized(1))
    for index in (0, 2):
        after, before = (
            torch.nn.utils.parameters_to_vector(each.net[index].parameters()) for each in (model, Regression())
        )
        assert (after - before).norm().item() == pytest.approx(1e-3, rel=1e-2)


def test_float16_on_the_cpu_and_with_lbfgs():
    with pytest.warns(UserWarning, match='runs as "bf16-mixed"'):
        assert trainer(precision=16).precision == "bf16-mixed"
    model = module(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters()))
    with pytest.raises(MisconfigurationException, match="LBFGS"):
        trainer(plugins=MixedPrecision("16-mixed", "cpu")).fit(model, Sized(1))
