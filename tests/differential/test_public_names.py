"""Lightning's public names are here or are listed as missing, and the less common ones behave as Lightning's do."""

import copy
import functools
import importlib
from unittest.mock import Mock, patch

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

import reference_trainer as L
from tests.differential.harness import Observer, on_both
from tests.programs import Regression, loader, regression, trainer, weights, with_hooks


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize("part", ["accelerators", "callbacks", "loggers", "plugins", "strategies", "utilities"])
def test_each_exported_name_can_be_imported(part):
    theirs, ours = (importlib.import_module(f"{package}.{part}") for package in ("pytorch_lightning", L.__name__))
    assert [name for name in theirs.__all__ if not hasattr(ours, name)] == []


@pytest.mark.parametrize(
    ("path", "arguments", "missing"),
    [
        ("Trainer", (), ""),
        ("LightningModule", (), "to_onnx to_tensorrt to_torchscript"),
        ("LightningDataModule", (), ""),
        ("utilities.CombinedLoader", ([[1], [2]],), ""),
        ("loggers.CSVLogger", ("logs",), ""),
        ("loggers.TensorBoardLogger", ("logs",), ""),
        ("callbacks.BatchSizeFinder", (), ""),
        ("callbacks.EarlyStopping", ("loss",), ""),
        ("callbacks.LearningRateFinder", (), ""),
        ("callbacks.LearningRateMonitor", (), ""),
        ("callbacks.ModelCheckpoint", (), ""),
        ("callbacks.ModelSummary", (), ""),
        ("callbacks.StochasticWeightAveraging", (0.1,), ""),
        ("callbacks.TQDMProgressBar", (), ""),
        ("callbacks.Timer", (), ""),
        ("callbacks.WeightAveraging", (), ""),
    ],
)
def test_an_object_has_each_public_member(path, arguments, missing):
    theirs, ours = (functools.reduce(getattr, path.split("."), library)(*arguments) for library in (pl, L))
    assert public(theirs) - public(ours) == set(missing.split())


@pytest.mark.parametrize(
    ("mode", "batches"), [("min_size", 2), ("max_size", 3), ("max_size_cycle", 3), ("sequential", 5)]
)
def test_the_limits_of_combined_loaders_hold(mode, batches):
    combined = L.CombinedLoader({"a": DataLoader(range(9)), "b": DataLoader(range(2))}, mode)
    combined.limits = [3, 7]
    seen = []
    model = with_hooks(Regression, test_step=lambda self, batch, batch_idx, dataloader_idx=0: seen.append(batch))()
    trainer().test(model, combined, verbose=False)
    assert len(combined) == len(list(combined)) == len(seen) == batches
    assert combined.sampler["b"] is combined.flattened[1].sampler


def test_attributes_around_an_evaluation():
    def program(library):
        running = trainer(library, max_epochs=None)
        model = with_hooks(regression(library), validation_step=lambda *_: None)()
        running.validate(model, library.utilities.CombinedLoader([loader(2), loader(3)], "min_size"), verbose=False)
        counts = (running.num_val_batches, running.num_sanity_val_batches)
        running.predict(model, loader(2))
        running.testing = True
        running.loggers = None
        assert running.loggers == []
        return counts, len(running.predict_loop.predictions), running.max_epochs, running.state.stage

    assert on_both(program) == (([2, 3], []), 2, None, "test")


def test_a_timer_lifts_the_default_limit_on_epochs():
    timer = L.callbacks.Timer({"seconds": 0}, verbose=False)
    fitting = trainer(max_epochs=None, callbacks=timer)
    fitting.fit(Regression(), loader())
    fitting.test(Regression(), loader(), verbose=False)
    assert fitting.max_epochs == -1
    assert timer.end_time("test") - timer.start_time("test") == timer.time_elapsed("test") > 0


def test_a_module_that_fabric_has_set_up_trains_and_logs_through_it():
    def program(library):
        logger = Mock()
        fabric, model = Fabric(accelerator="cpu", loggers=[logger]), regression(library)()
        fabric.setup(model, model.configure_optimizers())
        model.manual_backward(loss := model.loss(next(iter(loader()))))
        model.clip_gradients(model.optimizers(), 0.1, "norm")
        model.optimizers().step()
        model.log_dict({"loss": loss, "two": 2})
        assert (model.logger, model.trainer.global_rank) == (logger, 0)
        return weights(model), logger.log_metrics.call_args_list

    assert len(on_both(program)[1]) == 1


def test_whichever_of_fabric_and_a_trainer_came_last_has_the_module():
    model, fabric = Regression(), Fabric(accelerator="cpu")
    trainer().fit(model, loader())
    fabric.setup(model)
    assert (model.fabric, copy.deepcopy(model).fabric) == (fabric, None)
    assert list(trainer().validate(model, loader(), verbose=False)[0]) == ["val_loss"]


def test_an_optimizer_can_be_wrapped_by_hand():
    parameter = torch.nn.Parameter(torch.ones(()))
    wrapped = L.core.optimizer.LightningOptimizer(torch.optim.SGD([parameter], lr=0.5))
    wrapped.step(parameter.backward)
    assert isinstance(wrapped, torch.optim.SGD)
    assert parameter.item() == 0.5


def test_training_in_eval_mode_is_warned_of():
    model = Regression()
    model.net[1].eval()
    with pytest.warns(L.utilities.warnings.PossibleUserWarning, match="1 module.* in eval mode, such as 'net.1'"):
        trainer().fit(model, loader())


def test_a_datamodule_gets_its_arguments_and_prints_its_sizes():
    def program(library):
        class Data(library.LightningDataModule):
            def __init__(self, **options):
                super().__init__()
                self.options = options

        data = Data.from_datasets(loader(3).dataset, [loader(1).dataset, loader(2).dataset], batch_size=4)
        return data.options, str(data)

    assert "{Validation dataloader: 1. size=2 ; 2. size=4}" in on_both(program)[1]


def test_a_groups_rates_stay_together_when_another_group_is_added():
    def program(library):
        def on_train_epoch_end(self):
            self.trainer.optimizers[0].add_param_group({"params": [torch.ones(1, requires_grad=True)]})

        monitor = library.callbacks.LearningRateMonitor(log_momentum=True)
        model = with_hooks(regression(library), on_train_epoch_end=on_train_epoch_end)()
        trainer(library, max_epochs=2, callbacks=monitor, logger=Observer(library).logger()).fit(model, loader())
        return monitor.lrs, monitor.last_momentum_values["lr-SGD/pg2-momentum"]

    assert on_both(program) == ({"lr-SGD/pg1": [0.1, 0.1], "lr-SGD/pg2": [0.1]}, 0.9)


def test_mocks_serve_as_a_logger_and_a_callback():
    logger, callback = Mock(), Mock(spec=L.Callback)
    trainer(logger=logger, callbacks=[callback]).fit(Regression(), loader(), loader())
    assert list(logger.log_metrics.call_args.kwargs["metrics"]) == ["val_loss", "epoch"]
    assert callback.on_train_batch_end.call_count == 4


def test_defaults_that_a_tracer_has_put_in_partials_are_no_overrides():
    def traced(method, *args):
        called.append(method.__name__)
        return method(*args)

    called, model = [], Regression()
    for name in ("configure_sharded_model", "configure_model"):
        method = getattr(model, name)
        setattr(model, name, functools.update_wrapper(functools.partial(traced, method), method))
    trainer().fit(model, loader())
    assert "configure_model" in called


def test_a_hook_that_is_patched_into_the_strategys_class_runs():
    fitting = trainer()
    with patch.object(L.strategies.Strategy, "backward", wraps=fitting.strategy.backward) as backward:
        fitting.fit(Regression(), loader())
    assert backward.call_count == 4


def test_a_strategy_brings_its_device_and_plugins():
    precision = L.strategies.TruePrecision(torch.float64)
    strategy = L.strategies.SingleDeviceStrategy("cpu", precision_plugin=precision)
    assert trainer(accelerator="auto", strategy=strategy).precision == "64-true"
    with pytest.raises(L.MisconfigurationException, match="one for cpu, which the other arguments choose, not cuda"):
        trainer(strategy=L.strategies.SingleDeviceStrategy("cuda"))


def test_a_schedule_that_manual_optimization_cannot_follow_is_warned_of():
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]

    model = with_hooks(Regression, automatic_optimization=False, configure_optimizers=configure_optimizers)()
    with pytest.warns(RuntimeWarning, match="steps no scheduler"):
        trainer(max_epochs=0).fit(model, loader())


def test_hyperparameters_under_an_early_key_are_loaded():
    torch.save({"state_dict": Regression().state_dict(), "hparams": {"dropout": 0.4}}, "old.ckpt")
    assert Regression.load_from_checkpoint("old.ckpt").freeze().net[1].p == 0.4


def test_tensorboard_fills_in_variables_and_traces_a_module_that_has_no_trainer(monkeypatch, tmp_path):
    monkeypatch.setenv("RUNS", "elsewhere")
    logger = L.loggers.TensorBoardLogger("$RUNS/logs", log_graph=True)
    logger.log_graph(Regression(), torch.ones(1, 3))
    with pytest.warns(UserWarning, match="that is a dict"):
        logger.log_graph(Regression(), {"x": torch.ones(1, 3)})
    logger.finalize("success")
    (events,) = tmp_path.glob("elsewhere/logs/*/version_0/events.*")
    assert b"Linear" in events.read_bytes()


def test_an_indexed_iterator_tells_its_step_the_loader():
    seen = []
    model = with_hooks(Regression, test_step=lambda self, dataloader_iter: seen.append(next(dataloader_iter)[2]))()
    trainer(indexed_dataloader_iter=True).test(model, [loader(1), loader(1)], verbose=False)
    assert seen == [0, 1]


def test_an_epoch_that_a_limit_cut_short_is_not_started_again():
    first = trainer(max_steps=1)
    first.fit(Regression(), loader())
    first.save_checkpoint("cut.ckpt")
    started = []
    model = with_hooks(Regression, on_train_epoch_start=lambda self: started.append(self.global_step))()
    trainer(max_steps=6).fit(model, loader(), ckpt_path="cut.ckpt")
    assert started == [4]
