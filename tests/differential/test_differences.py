"""Where the reference trainer differs from Lightning on purpose: each program's outcome on both."""

import signal
from argparse import Namespace
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from torchmetrics import MeanMetric, SumMetric

import reference_trainer
from tests.programs import regression, trainer, weights, with_hooks
from tests.trainer.helpers import Sized, Unsized, batch, number_of

pytestmark = pytest.mark.filterwarnings("ignore")
REFUSED = "MisconfigurationException"
CASES = []


def differs(*, ours, lightning):
    """Registers a program. An outcome is what it returns, or the name of what it raises."""

    def register(program):
        CASES.append(pytest.param(program, ours, lightning, id=program.__name__))
        return program

    return register


def module(library, **methods):
    return with_hooks(regression(library), **methods)()


def callback(library, **methods):
    return with_hooks(library.Callback, **methods)()


def steps(library, train=None, val=None, flags=None, **methods):
    fitted = trainer(library, **(flags or {}))
    fitted.fit(module(library, **methods), Sized(4) if train is None else train, val)
    return fitted.global_step


def raising(kind):
    def hook(self, *args):
        raise kind

    return hook


def pulling(self, dataloader_iter):
    pulled = next(dataloader_iter)
    return self.loss(pulled[0] if len(pulled) == 3 else pulled)


@differs(ours=(True, True), lightning=(False, False))
def teardown_and_train_mode_after_a_failed_validation(library):
    torn_down = []
    model = module(library, validation_step=raising(KeyError), teardown=lambda self, stage: torn_down.append(stage))
    with pytest.raises(KeyError):
        trainer(library).fit(model, Sized(1), Sized(1))
    return bool(torn_down), model.training


@differs(ours=2, lightning=0)
def a_step_schedulers_frequency_spans_epochs(library):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return [optimizer], [{"scheduler": self.schedule, "interval": "step", "frequency": 5}]

    trainer(library, max_epochs=3).fit(model := module(library, configure_optimizers=configure_optimizers), Sized(4))
    return model.schedule.last_epoch


def scored(library, scores):
    def validation_step(self, batch):
        self.log("score", float(scores[self.global_step]))

    return module(library, validation_step=validation_step)


@differs(ours="step=2", lightning="step=3")
def the_best_of_checkpoints_every_few_steps(library):
    saver = library.callbacks.ModelCheckpoint(".", "{step}", monitor="score", every_n_train_steps=1)
    fitted = trainer(library, callbacks=[saver], enable_checkpointing=True, val_check_interval=1)
    fitted.fit(scored(library, [9, 3, 1, 2, 4]), Sized(4), Sized(1))
    return Path(saver.best_model_path).stem.removesuffix("-v1")


@differs(ours=5, lightning=3)
def an_improvement_before_min_epochs_takes_a_stop_back(library):
    stopper = library.callbacks.EarlyStopping("score", patience=1)
    fitted = trainer(library, callbacks=[stopper], min_epochs=3, max_epochs=6)
    fitted.fit(scored(library, [9, 5, 6, 4, 3, 9, 1]), Sized(1), Sized(1))
    return fitted.current_epoch


@differs(ours=2, lightning=4)
def a_job_that_stopped_early_is_started_again(library):
    for _ in range(2):
        callbacks = [
            library.callbacks.ModelCheckpoint("saved", save_last=True),
            library.callbacks.EarlyStopping("score", patience=1),
        ]
        fitted = trainer(library, callbacks=callbacks, enable_checkpointing=True, max_epochs=6)
        fitted.fit(scored(library, [1] * 7), Sized(1), Sized(1), ckpt_path="last")
    return fitted.global_step


@differs(ours="StopIteration", lightning=0)
def stop_iteration_from_a_hook(library):
    return steps(library, on_train_batch_start=raising(StopIteration))


@differs(ours="KeyboardInterrupt", lightning="SystemExit")
def keyboard_interrupt(library):
    handler = signal.getsignal(signal.SIGINT)
    try:
        return steps(library, on_train_start=raising(KeyboardInterrupt))
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning leaves Ctrl-C ignored.


@differs(ours=(143, True), lightning=(None, False))
def the_exit_status_after_sigterm_and_whether_a_checkpoint_is_left(library):
    saver = library.callbacks.ModelCheckpoint(library.__name__)
    flags = {"callbacks": [saver], "enable_checkpointing": True}
    with pytest.raises(SystemExit) as raised:
        steps(library, flags=flags, on_after_backward=lambda self: signal.raise_signal(signal.SIGTERM))
    return raised.value.code, Path(library.__name__, "last.ckpt").exists()


@differs(ours="CheckpointError", lightning=4)
def a_flipped_bit_in_a_checkpoint(library):
    first, model, path = trainer(library), module(library), Path("saved.ckpt")
    first.fit(model, Sized(4))
    first.save_checkpoint(path)
    content = bytearray(path.read_bytes())
    content[content.index(model.net[0].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    (second := trainer(library)).fit(module(library), Sized(4), ckpt_path=path)
    return second.global_step


@differs(ours=True, lightning=False)
def a_resume_inside_an_accumulation_window_reaches_the_same_weights(library):
    saver = callback(library, on_train_batch_end=lambda _, trainer, *args: trainer.save_checkpoint(f"{args[-1]}.ckpt"))
    whole, resumed = module(library), module(library)
    trainer(library, accumulate_grad_batches=2, callbacks=[saver]).fit(whole, Sized(4))
    trainer(library, accumulate_grad_batches=2).fit(resumed, Sized(4), ckpt_path="0.ckpt")
    return weights(resumed) == weights(whole)


@differs(ours="KeyError", lightning="ValueError")
def a_second_error_in_on_exception(library):
    listener = callback(library, on_exception=raising(ValueError))
    return steps(library, flags={"callbacks": [listener]}, on_train_start=raising(KeyError))


@differs(ours=(REFUSED, 0), lightning=("TypeError", 4))
def a_wrong_signature_and_the_steps_before_its_error(library):
    fitted = trainer(library)
    model = module(library, on_train_end=lambda self, extra: None)
    return outcome(lambda _: fitted.fit(model, Sized(4)), library), fitted.global_step


@differs(ours=[0], lightning="RuntimeError")
def dataloader_idx_without_a_default_for_one_loader(library):
    model = module(library, predict_step=lambda self, batch, batch_idx, dataloader_idx: dataloader_idx)
    return trainer(library).predict(model, Sized(1))


@differs(ours=3, lightning=2)
def a_list_of_three_batches_of_two_samples(library):
    return steps(library, [batch(number) for number in range(3)], training_step=lambda self, batch: None)


@differs(ours=REFUSED, lightning=0)
def an_empty_training_loader(library):
    return steps(library, Sized(0))


@differs(ours=REFUSED, lightning=2)
def a_spent_generator(library):
    return steps(library, iter(Unsized(2)), flags={"max_epochs": 2})


@differs(ours=REFUSED, lightning=[])
def cycling_an_empty_loader(library):
    combined = library.utilities.CombinedLoader([[], range(3)], "max_size_cycle")
    return [each for each in combined]  # noqa: C416 (avoids `len`)


@differs(ours=(True, 2), lightning=(False, 1))
def validation_and_the_open_window_when_a_loader_overstates_its_length(library):
    fitted = trainer(library, accumulate_grad_batches=2)
    fitted.fit(module(library), Sized(3, claims=4), Sized(1))
    return "val_loss" in fitted.callback_metrics, fitted.global_step


@differs(ours=2, lightning=3)
def pulls_from_an_unsized_loader_under_a_step_limit(library):
    loader = Unsized(9)
    steps(library, loader, flags={"max_steps": 2})
    return loader.pulled


@differs(ours=False, lightning=True)
def validation_when_a_step_limit_falls_on_an_unsized_loaders_last_batch(library):
    fitted = trainer(library, max_steps=2)
    fitted.fit(module(library), Unsized(2), Sized(1))
    return "val_loss" in fitted.callback_metrics


@differs(ours=1, lightning=2)
def calls_of_iter_on_a_plain_iterable(library):
    loader = Sized(2)
    steps(library, loader)
    return loader.passes


@differs(ours=[0, 1], lightning=[])
def set_epoch_on_a_batch_sampler(library):
    told = []
    sampler = with_hooks(torch.utils.data.BatchSampler, set_epoch=lambda self, epoch: told.append(epoch))
    dataset = torch.utils.data.TensorDataset(*batch(0))
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler(range(2), 2, False))
    steps(library, loader, flags={"max_epochs": 2})
    return told


@differs(ours=REFUSED, lightning=0)
def a_transfer_hook_that_returns_none(library):
    return steps(library, on_after_batch_transfer=lambda self, batch, dataloader_idx: None)


@differs(ours=2, lightning=3)
def the_length_of_what_dataloader_iter_gives(library):
    seen = []
    steps(library, training_step=lambda self, dataloader_iter: seen.append(next(dataloader_iter)))
    return len(seen[0])


@differs(ours=4, lightning="TypeError")
def batch_idx_beside_dataloader_iter(library):
    return steps(library, training_step=lambda self, dataloader_iter, batch_idx: pulling(self, dataloader_iter))


@differs(ours=REFUSED, lightning=4)
def a_batch_hook_beside_dataloader_iter(library):
    return steps(library, training_step=pulling, on_train_batch_end=lambda self, *args: None)


@differs(ours=REFUSED, lightning=4)
def truncated_bptt_steps(library):
    return steps(library, truncated_bptt_steps=2)


@differs(ours=4, lightning=REFUSED)
def logging_in_the_validation_batch_hooks_as_the_loader_count_changes(library):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("value", 1.0, add_dataloader_idx=False)

    return steps(
        library,
        Sized(2),
        flags={"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1},
        validation_step=validation_step,
        val_dataloader=lambda self: [Sized(1)] * (self.current_epoch + 1),
    )


def resumed_after_two_steps(library, new_loader):
    def save(self, trainer, *args):
        if trainer.global_step == 2:
            trainer.save_checkpoint("saved.ckpt")

    seen = []
    steps(library, new_loader(), flags={"callbacks": [callback(library, on_train_batch_end=save)]})
    model = module(library, on_train_batch_start=lambda self, batch, batch_idx: seen.append(number_of(batch)))
    trainer(library).fit(model, new_loader(), ckpt_path="saved.ckpt")
    return seen


@differs(ours=[2, 3], lightning=[0, 1])
def the_batches_after_resuming_inside_an_epoch(library):
    return resumed_after_two_steps(library, lambda: Sized(4))


@differs(ours=[(0, 2), (0, 3), (1, 0)], lightning=[(1, 2), (1, 3), (2, 0)])
def the_positions_after_resuming_a_fit_that_a_step_limit_ended(library):
    first, seen = trainer(library, max_steps=2), []
    first.fit(module(library), Sized(4))
    first.save_checkpoint("saved.ckpt")
    model = module(library, on_train_batch_start=lambda self, batch, index: seen.append((self.current_epoch, index)))
    trainer(library, max_steps=5).fit(model, Sized(4), ckpt_path="saved.ckpt")
    return seen


@differs(ours=[4, 6], lightning=[4, 7])
def the_epochs_that_reload_after_a_resume(library):
    loaded = []
    model = module(library, train_dataloader=lambda self: loaded.append(self.current_epoch) or Sized(1))
    first = trainer(library, max_epochs=4, reload_dataloaders_every_n_epochs=3)
    first.fit(model)
    first.save_checkpoint("saved.ckpt")
    loaded.clear()
    trainer(library, max_epochs=8, reload_dataloaders_every_n_epochs=3).fit(model, ckpt_path="saved.ckpt")
    return loaded


@differs(ours=[2, 3], lightning=[3])
def the_batches_of_an_unsized_loader_with_state_after_a_resume(library):
    class Stream:
        position = 0

        def __iter__(self):
            while self.position < 4:
                self.position += 1
                yield batch(self.position - 1)

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    return resumed_after_two_steps(library, Stream)


@differs(ours=1.5, lightning=2.5)
def an_epoch_mean_after_resuming_inside_the_epoch(library):
    def on_train_batch_start(self, batch, batch_idx):
        self.log("index", float(batch_idx), on_step=False, on_epoch=True)

    saver = callback(
        library, on_train_batch_end=lambda self, trainer, *args: trainer.save_checkpoint(f"{args[-1]}.ckpt")
    )
    steps(library, flags={"callbacks": [saver]}, on_train_batch_start=on_train_batch_start)
    resumed = trainer(library)
    resumed.fit(module(library, on_train_batch_start=on_train_batch_start), Sized(4), ckpt_path="1.ckpt")
    return resumed.callback_metrics["index"].item()


@differs(ours=REFUSED, lightning=[{"value": 1.0}])
def logging_without_a_batch_size_in_an_evaluation_step_that_takes_dataloader_iter(library):
    def validation_step(self, dataloader_iter):
        next(dataloader_iter)
        self.log("value", 1.0)

    return trainer(library).validate(module(library, validation_step=validation_step), Sized(2), verbose=False)


@differs(ours=REFUSED, lightning="RuntimeError")
def a_loss_without_a_gradient(library):
    return steps(library, training_step=lambda self, batch: self.loss(batch).detach())


@differs(ours=REFUSED, lightning="ValueError")
def logging_text(library):
    return steps(library, on_train_start=lambda self: self.log("value", "text"))


@differs(ours=REFUSED, lightning=4)
def an_entry_point_inside_another(library):
    return steps(library, on_fit_end=lambda self: self.trainer.test(self, Sized(1), verbose=False))


def csv_header(library, name, **settings):
    logger = library.loggers.CSVLogger(library.__name__, **settings)
    logger.log_metrics({name: 1.0}, 0)
    logger.save()
    return Path(logger.log_dir, "metrics.csv").read_text().splitlines()[0]


@differs(ours="'=1+1,step", lightning="=1+1,step")
def a_metric_name_that_is_a_formula(library):
    return csv_header(library, "=1+1")


@differs(ours="first,second,step", lightning="second,step")
def a_csv_version_that_exists(library):
    csv_header(library, "first", version=0)
    return csv_header(library, "second", version=0)


@differs(ours="a/.._up=0.ckpt", lightning="up=0.ckpt")
def a_metric_name_that_leads_out_of_the_checkpoint_folder(library):
    path = library.callbacks.ModelCheckpoint("a", "{../up}").format_checkpoint_name({})
    return str(Path(path).resolve().relative_to(Path.cwd()))


@differs(ours=False, lightning=True)
def python_objects_in_the_hparams_file(library):
    logger = library.loggers.TensorBoardLogger(library.__name__)
    logger.log_hyperparams({"folder": Path("data")})
    logger.finalize("success")
    return "!!python" in Path(logger.log_dir, "hparams.yaml").read_text()


def configured(library):
    class Configured(regression(library)):
        def __init__(self, setting, inner=False):
            super().__init__()
            self.save_hyperparameters("setting")
            self.inner = Configured("inner") if inner else None

    return Configured


@differs(ours=Path("data"), lightning="UnpicklingError")
def loading_a_path_among_the_hyperparameters(library):
    fitted = trainer(library)
    fitted.fit(configured(library)(Path("data")), Sized(1))
    fitted.save_checkpoint("saved.ckpt")
    return configured(library).load_from_checkpoint("saved.ckpt", weights_only=True).hparams.setting


@differs(ours="inner", lightning="outer")
def the_hyperparameters_of_a_module_built_inside_another(library):
    return configured(library)("outer", inner=True).inner.hparams.setting


@differs(ours=1, lightning="ValueError")
def evaluating_without_a_module_or_a_checkpoint(library):
    fitted = trainer(library)
    fitted.fit(module(library), Sized(1))
    return len(fitted.test(dataloaders=Sized(1), verbose=False))


@differs(ours=["fit"], lightning=["fit", "test"])
def the_hooks_of_an_earlier_calls_datamodule(library):
    stages, fitted = [], trainer(library)
    hooks = {"train_dataloader": lambda self: Sized(1), "setup": lambda self, stage: stages.append(stage)}
    fitted.fit(model := module(library), data := with_hooks(library.LightningDataModule, **hooks)())
    fitted.test(model, Sized(1), verbose=False)
    assert fitted.datamodule is data
    return stages


@differs(ours=1, lightning=2)
def transfers_of_one_batch_beside_an_example_input(library):
    seen = []
    hooks = {"on_after_batch_transfer": lambda self, batch, index: seen.append(batch) or batch}
    steps(library, Sized(1), flags={"enable_model_summary": True}, example_input_array=torch.ones(1, 3), **hooks)
    return len(seen)


@differs(ours=True, lightning=False)
def manual_clipping_under_a_scaler_is_as_in_float32(library):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.clip_gradients(self.optimizers(), 0.01, "value")
        self.optimizers().step()

    def bias(plugins):
        model = module(library, automatic_optimization=False, training_step=training_step)
        trainer(library, plugins=plugins).fit(model, Sized(1))
        return weights(model)[-1]

    scaled = library.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))
    return bias([scaled]) == pytest.approx(bias(None), abs=1e-5)


@differs(ours=False, lightning=True)
def a_compiled_module_stays_compiled_after_the_run(library):
    trainer(library, max_epochs=0).fit(torch.compile(model := module(library), backend="eager"), Sized(1))
    return "forward" in vars(model)


@differs(ours=3, lightning=2)
def steps_of_a_plateau_scheduler_in_three_epochs_with_a_resume(library):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    path = None
    for epochs in (1, 3):
        fitted = trainer(library, max_epochs=epochs, enable_checkpointing=True, default_root_dir=library.__name__)
        fitted.fit(module(library, configure_optimizers=configure_optimizers), Sized(1), Sized(1), ckpt_path=path)
        path = fitted.checkpoint_callback.best_model_path
    return fitted.lr_scheduler_configs[0].scheduler.last_epoch


@differs(ours=4, lightning="RuntimeError")
def an_example_input_that_forward_fails_on(library):
    return steps(library, flags={"enable_model_summary": True}, example_input_array=torch.ones(1, 9))


@differs(ours=REFUSED, lightning=4)
def max_time_beside_a_timer(library):
    return steps(library, flags={"max_time": {"days": 1}, "callbacks": [library.callbacks.Timer({"days": 2})]})


@differs(ours=(Namespace, ["size", "function"]), lightning=(dict, ["size"]))
def a_namespace_argument_and_a_hyperparameter_that_cannot_be_pickled(library):
    class Configured(regression(library)):
        def __init__(self, args: Namespace):
            super().__init__()
            self.save_hyperparameters(args)
            self.given = type(args)

    fitted = trainer(library)
    fitted.fit(model := Configured(Namespace(size=1, function=lambda: 0)), Sized(1))
    fitted.save_checkpoint("saved.ckpt")
    return Configured.load_from_checkpoint("saved.ckpt").given, list(model.hparams)


@differs(ours=2, lightning="RuntimeError")
def a_metric_object_in_a_fit_that_follows_a_validation(library):
    def validation_step(self, batch):
        self.total.update(1.0)
        self.log("total", self.total)

    model, fitted = module(library, validation_step=validation_step), trainer(library)
    model.total = SumMetric()
    fitted.validate(model, Sized(1))
    fitted.fit(model, Sized(1), Sized(2))
    return fitted.callback_metrics["total"].item()


@differs(ours=["score", None], lightning=[None, "score"])
def the_order_of_a_saver_to_resume_from_and_one_that_ranks(library):
    savers = [library.callbacks.ModelCheckpoint(save_last=True), library.callbacks.ModelCheckpoint(monitor="score")]
    return [each.monitor for each in trainer(library, callbacks=savers, enable_checkpointing=True).callbacks]


@differs(ours=[0.0, 1.0], lightning=[0.0, 0.5])
def one_metric_object_for_two_loaders(library):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.mean(float(dataloader_idx))
        self.log("mean", self.mean)

    model = module(library, validation_step=validation_step)
    model.mean = MeanMetric()
    results = trainer(library).validate(model, [Sized(1), Sized(1)], verbose=False)
    return [value for result in results for value in result.values()]


@differs(ours=3, lightning=1)
def the_step_of_the_last_checkpoint_when_the_first_score_is_the_best(library):
    saver = library.callbacks.ModelCheckpoint("saved", monitor="step", save_last=True, enable_version_counter=False)
    steps(library, Sized(1), flags={"callbacks": [saver], "enable_checkpointing": True, "max_epochs": 3})
    return torch.load(saver.last_model_path)["global_step"]


@differs(ours=[0, 1], lightning=[0, 0])
def what_a_step_checkpoint_has_of_the_modules_batch_end(library):
    saver = library.callbacks.ModelCheckpoint(library.__name__, every_n_train_steps=1)
    model = module(library, on_train_batch_end=lambda self, *_: self.counts[1:].add_(1))
    model.register_buffer("counts", torch.zeros(2, dtype=torch.int))
    trainer(library, callbacks=[saver], enable_checkpointing=True).fit(model, Sized(1))
    return torch.load(saver.best_model_path)["state_dict"]["counts"].tolist()


def outcome(program, library):
    try:
        return program(library)
    except BaseException as error:
        return type(error).__name__


@pytest.mark.parametrize(("program", "ours", "lightning"), CASES)
def test_a_deliberate_difference(program, ours, lightning):
    assert (outcome(program, reference_trainer), outcome(program, pytorch_lightning)) == (ours, lightning)
