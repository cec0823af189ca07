"""Uses the parts of Lightning that libraries reach for, one in each function, and saves what each gives."""

import copy
import io
import itertools
import os
import pickle
import sys
from contextlib import chdir, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.fabric.utilities.device_dtype_mixin import _DeviceDtypeModuleMixin
from lightning.pytorch import callbacks, loggers, plugins, strategies
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.core import saving
from lightning.pytorch.utilities.model_summary import ModelSummary
from line import POINTS, Line, Points
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def trainer(*listeners, **flags):
    return L.Trainer(callbacks=list(listeners), **{"max_epochs": 3, **QUIET, **flags})


def trained(*listeners, model=None, data=None, **flags):
    (fitting := trainer(*listeners, **flags)).fit(model := model or Line(), data or Points())
    return fitting.global_step, {name: each.tolist() for name, each in model.state_dict().items()}


class Deep(Line):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Linear(8, 1))
        self.example_input_array = POINTS

    def forward(self, points):
        return self.layer(self.backbone(points))

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.01)


def case_fine_tuning():
    return trained(callbacks.BackboneFinetuning(1), model=Deep())


def case_pruning():
    return trained(callbacks.ModelPruning("l1_unstructured", amount=0.2), model=Deep())


def case_spike_detection():
    return trained(callbacks.SpikeDetection(atol=1e9))


def case_rich_bar():
    return trained(callbacks.RichProgressBar(), enable_progress_bar=True)


def printed(run):
    with redirect_stdout(io.StringIO()) as output:
        run()
    return output.getvalue()


def case_rich_summary():
    summary = callbacks.RichModelSummary(header_style="bold")
    return "Trainable params: 27" in printed(lambda: trained(summary, model=Deep(), enable_model_summary=True))


def case_text_is_printed_while_no_bar_is_drawn():
    class Printing(Line):
        def on_fit_start(self):
            self.trainer.print("early")

        def on_train_start(self):
            self.print("hidden bar")

    bars = callbacks.TQDMProgressBar(), callbacks.TQDMProgressBar(refresh_rate=0)
    shown, hidden = (printed(partial(trained, bar, model=Printing(), enable_progress_bar=True)) for bar in bars)
    return "early" in shown, hidden


def case_a_registered_strategy():
    class Own(strategies.SingleDeviceStrategy):
        pass

    strategies.StrategyRegistry.register("own", Own)
    return type(trainer(strategy="own").strategy).__name__


def case_batch_norm_as_a_plugin():
    built = trainer(plugins=plugins.TorchSyncBatchNorm(), strategy="ddp")
    return getattr(built, "sync_batchnorm", None) or built.strategy._layer_sync is not None


def case_a_precision_under_its_old_name():
    return trained(plugins=[plugins.DoublePrecisionPlugin()])


def case_a_strategy_from_the_command_line():
    options = ["--trainer.strategy=DDPStrategy", "--trainer.strategy.find_unused_parameters=true"]
    return type(LightningCLI(Deep, args=options, run=False).trainer.strategy).__name__


def case_parts_by_their_short_names():
    options = [
        "--trainer.logger=WandbLogger",
        "--trainer.strategy=ddp",
        "--trainer.callbacks+=TQDMProgressBar",
        "--trainer.plugins+=lightning.fabric.plugins.environments.LightningEnvironment",
    ]
    built = LightningCLI(Deep, args=options, run=False).trainer
    return [type(part).__name__ for part in (built.logger, built.callbacks[0], built.strategy.cluster_environment)]


class Open(Line):
    def __init__(self, **options):
        super().__init__()
        self.save_hyperparameters()


def case_a_configured_module_that_takes_any_argument():
    options = ["--model=Open", "--model.dict_kwargs.depth=3", "--trainer.logger=false"]
    built = LightningCLI(Line, args=options, run=False, subclass_mode_model=True, auto_configure_optimizers=False)
    built.trainer.strategy.connect(built.model)
    built.trainer.save_checkpoint("open.ckpt")
    return Open.load_from_checkpoint("open.ckpt").hparams.depth


def case_a_step_that_pulls_its_batches():
    class Pulling(Line):
        def training_step(self, dataloader_iter):
            pulled = list(itertools.islice(dataloader_iter, 2))
            seen.append([position for _, *position in pulled])
            return super().training_step(pulled[0][0])

    seen = []
    return trained(model=Pulling(), limit_val_batches=0), seen


def case_hyperparameters_as_yaml():
    (model := Deep()).hparams.rate = 0.5
    saving.save_hparams_to_yaml("saved.yaml", model.hparams)
    return Path("saved.yaml").read_text()


def case_a_bar_that_has_run_is_pickled():
    trained(bar := callbacks.RichProgressBar(), enable_progress_bar=True)
    return pickle.loads(pickle.dumps(bar)).refresh_rate


def case_summary():
    summary = ModelSummary(Deep(), max_depth=-1)
    return summary.layer_names, summary.param_nums, summary.out_sizes, str(summary)


def case_a_random_example_input():
    class Sampling(Line):
        example_input_array = property(lambda self: torch.randn(2, 1))

    return trained(model=Sampling(), enable_model_summary=True, logger=True)


def case_the_file_from_an_exception_stays_until_a_fit_has_gone_on_from_it():
    def fail(trainer, model):
        if trainer.current_epoch == 1:
            raise OverflowError

    with suppress(OverflowError):
        trained(callbacks.OnExceptionCheckpoint("."), callbacks.LambdaCallback(on_train_epoch_start=fail))
    left, steps = os.listdir(), []
    note = callbacks.LambdaCallback(on_train_start=lambda trainer, model: steps.append(trainer.global_step))
    trained(callbacks.OnExceptionCheckpoint("."), note)
    assert (left, steps) == (["on_exception.ckpt"], [4])
    return os.listdir()


def case_a_saver_of_its_own_kind():
    class Saver(callbacks.Checkpoint):
        best_model_path = "first.ckpt"

        def on_train_epoch_end(self, trainer, model):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint(self.best_model_path)

    (fitting := trainer(saver := Saver())).fit(Line(), Points())
    return fitting.checkpoint_callback is saver, fitting.validate(datamodule=Points(), ckpt_path="best")


def case_a_strategy_with_a_setup():
    class Halving(strategies.SingleDeviceStrategy):
        def setup(self, trainer):
            super().setup(trainer)
            trainer.lightning_module.layer.weight.data /= 2

    return trained(strategy=Halving())


def case_arguments_from_the_environment():
    os.environ["PL_TRAINER_LIMIT_TRAIN_BATCHES"] = "1"
    try:
        return trained()
    finally:
        del os.environ["PL_TRAINER_LIMIT_TRAIN_BATCHES"]


def stopper():
    return callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, model: setattr(trainer, "should_stop", True))


def case_a_callback_from_an_installed_package():
    (package := Path("plugin-1.dist-info")).mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[lightning.pytorch.callbacks_factory]\nstopper = __main__:stopper\n")
    sys.path.append(os.getcwd())
    try:
        return trained()
    finally:
        sys.path.pop()


def case_the_loops_counters():
    seen = []

    def note(trainer, *_):
        loop = trainer.fit_loop
        epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
        seen.append([epochs.ready, epochs.completed, batches.current.ready, batches.total.processed])
        seen.append([loop.batch_idx, loop.total_batch_idx, loop.epoch_loop._should_accumulate()])
        seen.append([batches.is_last_batch, trainer.received_sigterm, trainer.state.stage.evaluating])

    hooks = dict.fromkeys(("on_train_batch_start", "on_train_batch_end"), note)
    (fitting := trainer(callbacks.LambdaCallback(**hooks), accumulate_grad_batches=3)).fit(Line(), Points())
    return seen, fitting.fit_loop.epoch_progress.current.ready, fitting.state.stopped


def case_the_training_data_ahead_of_the_loop():
    class Counting(Line):
        def configure_optimizers(self):
            seen.append(len(self.trainer.fit_loop._data_source.dataloader()))
            self.trainer.fit_loop.setup_data()
            seen.append(len(self.trainer.train_dataloader))
            return super().configure_optimizers()

    seen = []
    return trained(model=Counting()), seen


def case_private_names_of_settings():
    class Manual(Line):
        def training_step(self, points):
            self.manual_backward(super().training_step(points))
            self.optimizers(use_pl_optimizer=False).step()
            self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed += 2

    model, fitting = Manual(), trainer()
    model._automatic_optimization, fitting._default_root_dir = False, "elsewhere"
    fitting.fit(model, Points().train_dataloader())
    return os.listdir("elsewhere/checkpoints"), model.layer.weight.item(), str(model._device)


def case_a_layer_that_follows_the_dtype():
    model = Line()
    model.part = _DeviceDtypeModuleMixin()
    trained(model=model, precision="64-true")
    return str(model.part.dtype)


def case_no_step_rows():
    class Logging(Line):
        def training_step(self, points):
            self.log("loss", loss := super().training_step(points))
            return loss

    trained(model=Logging(), logger=loggers.CSVLogger(".", version="only"), log_every_n_steps=0)
    return Path("lightning_logs/only/metrics.csv").read_text()


class Shuffling:
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(POINTS[torch.randperm(16)].split(4))


def case_a_plain_iterable_that_shuffles():
    return trained(data=Shuffling())


def case_reloaded_loaders():
    return trained(reload_dataloaders_every_n_epochs=1)


def case_a_second_fit():
    (fitting := trainer()).fit(model := Line(), Points())
    fitting.fit_loop.max_epochs += 2
    fitting.fit(model, Points())
    return model.layer.weight.item()


def resumes_exactly(data, **flags):
    """Lightning does not, so there this says only that it runs."""
    saver = callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=2)
    whole = trained(saver, data=data(), **flags)
    for step in (4, 6):
        again, model = trainer(enable_checkpointing=False, **flags), Line()
        again.fit(model, data(), ckpt_path=f"step={step}.ckpt")
        assert model.layer.weight.tolist() == whole[1]["layer.weight"] or not hasattr(again, "call_hook")
    return whole


def case_resuming_a_plain_iterable():
    return resumes_exactly(Shuffling)


def case_resuming_reloaded_loaders():
    return resumes_exactly(Points, reload_dataloaders_every_n_epochs=1)


def case_an_empty_loader_only_restores():
    (first := trainer()).fit(Line(), Points())
    first.save_checkpoint("saved.ckpt")
    (again := trainer(max_epochs=5)).fit(model := Line(), DataLoader([]), ckpt_path="saved.ckpt")
    restored = again.global_step, again.current_epoch, model.layer.weight.item()
    L.seed_everything(1)
    again.fit(model, Points())
    return restored, again.global_step, model.layer.weight.item()


class ByHand(Line):
    automatic_optimization = strict_loading = False


def case_a_copy_keeps_the_settings_of_its_class():
    model = copy.deepcopy(ByHand().double())
    return model.automatic_optimization, model.strict_loading, str(model.dtype), str(model.float()._dtype)


class Configured(Line):
    def __init__(self, config):
        super(Line, self).__init__()
        self.save_hyperparameters(config)
        self.optimizer, self.layer = torch.optim.SGD, torch.nn.Linear(config.sizes.inputs, 1)


def pickle_a_run():
    (fitting := trainer()).fit(Configured(OmegaConf.create({"rate": 0.1, "sizes": {"inputs": 1}})), Points())
    fitting.save_checkpoint("configured.ckpt")
    listeners = [callbacks.ModelCheckpoint(), callbacks.LearningRateMonitor(), callbacks.ModelSummary()]
    writers = [loggers.CSVLogger("logs", "csv"), loggers.TensorBoardLogger("logs", "board", sub_dir="inner")]
    model, data = Line(), Points()
    model.example_input_array = POINTS
    trained(*listeners, callbacks.EarlyStopping("val_loss"), model=model, data=data, logger=writers)
    data.trainer = model._trainer = None
    Path("run.pkl").write_bytes(pickle.dumps((model.double(), data, listeners, writers)))


def go_on_from_the_pickle():
    assert Configured.load_from_checkpoint("configured.ckpt", weights_only=False).hparams.sizes.inputs == 1
    model, data, listeners, writers = pickle.loads(Path("run.pkl").read_bytes())
    before = str(model.dtype), len(model.example_input_array), [each.log_dir for each in writers]
    after = trained(*listeners, model=model.float(), data=data, logger=writers)
    return before, after, len(Path(writers[0].log_dir, "metrics.csv").read_text().splitlines())


if __name__ == "__main__":
    if sys.argv[1] == "open":
        if "reference_trainer" not in sys.modules:
            sys.modules["reference_trainer"] = None  # Importing it now fails, as where it is not installed.
        L.seed_everything(0)
        torch.save(go_on_from_the_pickle(), "opened.pt")
        sys.exit()
    results = {}
    for name, case in [item for item in globals().items() if item[0].startswith("case_")]:
        os.mkdir(name)
        with chdir(name):
            L.seed_everything(0)
            try:
                results[name] = {"gave": case()}
            except Exception as error:
                results[name] = {"raised": repr(error)}
    pickle_a_run()
    torch.save(results, "parts.pt")
