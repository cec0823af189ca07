"""Hyperparameters are the same on both libraries, and each opens the other's checkpoints."""

import dataclasses
from argparse import Namespace

import pytest
import pytorch_lightning
import torch

import reference_trainer
from tests.differential.scripts import assert_same_outcome, plain, trainer
from tests.differential.test_flags import configure_optimizers
from tests.programs import loader, regression, weights, with_hooks

pytestmark = pytest.mark.filterwarnings("ignore")
both_ways = pytest.mark.parametrize(
    ("writer", "reader"),
    [(pytorch_lightning, reference_trainer), (reference_trainer, pytorch_lightning)],
    ids=["from Lightning", "to Lightning"],
)


def everything(base):
    class Model(base):
        def __init__(self, size, *, shape=(1, 2), **extra):
            super().__init__()
            size += 1
            self.save_hyperparameters()
            self.hparams.later = "changed"

    return Model(3, depth={"inner": [1.5, None]}), {}


def inherited(base):
    class Parent(base):
        def __init__(self, size, rate, secret):
            super().__init__()
            self.save_hyperparameters()

    class Child(Parent):
        def __init__(self, size, name="child"):
            super().__init__(size * 2, 0.1, "hidden")
            self.save_hyperparameters(ignore="secret", logger=False)

    return Child(3), {"name": "renamed"}


def chosen(base):
    class Model(base):
        def __init__(self, size, rate, encoder):
            super().__init__()
            self.remember()

        def remember(self):
            self.save_hyperparameters("size", "rate")

    return Model(3, 0.1, object()), {"encoder": None}


def one_dict(base):
    class Model(base):
        def __init__(self, config, other=1):
            super().__init__()
            self.save_hyperparameters(config)

    return Model({"size": 3, "nested": {"rate": 0.1}}), {}


def one_namespace(base):
    class Model(base):
        def __init__(self, args):
            super().__init__()
            self.save_hyperparameters(args)

    return Model(Namespace(size=3)), {}


def a_dataclass(base):
    @dataclasses.dataclass(eq=False)
    class Model(base):
        size: int
        rate: float = 0.1

        def __post_init__(self):
            super().__init__()
            self.save_hyperparameters()

    return Model(3), {"rate": 0.2}


STYLES = [everything, inherited, chosen, one_dict, one_namespace, a_dataclass]


def fitted(library, style):
    model, overrides = style(regression(library))
    run = trainer(library, max_epochs=1)
    run.fit(model, loader(1), loader(1))
    return model, run.checkpoint_callback.best_model_path, overrides


@pytest.mark.parametrize("style", STYLES)
def test_each_way_of_saving_hyperparameters(style):
    def script(library):
        model, path, overrides = fitted(library, style)
        loaded = type(model).load_from_checkpoint(path, **overrides)
        return model.hparams, model.hparams_initial, loaded.hparams, loaded, loaded.training

    assert_same_outcome(script, names_only="hparams.yaml" if style is everything else "no file")


@both_ways
@pytest.mark.parametrize("style", STYLES)
def test_weights_and_hyperparameters_load_in_the_other_library(writer, reader, style):
    model, path, overrides = fitted(writer, style)
    at_home = type(model).load_from_checkpoint(path, **overrides)
    abroad = type(style(regression(reader))[0]).load_from_checkpoint(path, **overrides)
    assert weights(abroad) == weights(model) != weights(regression(reader)())
    assert dict(abroad.hparams) == dict(at_home.hparams) != {}


@both_ways
def test_a_datamodule_and_an_evaluation_load_in_the_other_library(writer, reader):
    def data(library):
        class Data(library.LightningDataModule):
            def __init__(self, batches):
                super().__init__()
                self.save_hyperparameters()

            def train_dataloader(self):
                return loader(self.hparams.batches)

            test_dataloader = train_dataloader

            def state_dict(self):
                return {"seen": 1}

            def load_state_dict(self, state):
                self.state = state

        return Data

    run = trainer(writer)
    run.fit(regression(writer)(), data(writer)(3))
    path = run.checkpoint_callback.best_model_path
    loaded = data(reader).load_from_checkpoint(path)
    assert (loaded.hparams, loaded.state) == ({"batches": 3}, {"seen": 1})
    tested = trainer(reader).test(regression(reader)(), loaded, ckpt_path=path)
    assert tested == run.test(run.lightning_module, data(writer)(3))


@both_ways
@pytest.mark.parametrize(
    ("flags", "saver"),
    [
        ({}, {}),
        ({"accumulate_grad_batches": 3}, {}),
        ({"check_val_every_n_epoch": 2}, {}),
        ({"limit_train_batches": 2}, {}),
        ({}, {"every_n_train_steps": 4}),
        ({}, None),
    ],
    ids=str,
)
def test_fit_goes_on_from_the_other_librarys_epoch_as_if_uninterrupted(writer, reader, flags, saver):
    def fit(library, epochs, ckpt_path=None):
        callbacks = [
            library.callbacks.ModelCheckpoint(**saver or {}),
            library.callbacks.EarlyStopping("val_loss", 9, 9, strict=False),
        ]
        run = trainer(library, callbacks, max_epochs=epochs, **flags)
        model = with_hooks(regression(library), configure_optimizers=configure_optimizers)()
        run.fit(model, loader(4), loader(2), ckpt_path=ckpt_path)
        return run

    def outcome(run):
        schedulers = [config.scheduler.state_dict() for config in run.lr_scheduler_configs]
        return plain([run.model, run.optimizers[0].state_dict(), schedulers, run.global_step, run.current_epoch])

    first = fit(writer, 2)
    first.save_checkpoint("after.ckpt")
    resumed, whole = (
        fit(reader, 4, "after.ckpt" if saver is None else first.checkpoint_callback.best_model_path),
        fit(reader, 4),
    )
    assert outcome(resumed) == outcome(whole) != outcome(first)
    assert resumed.early_stopping_callback.wait_count > 0


def test_fit_goes_on_from_inside_lightnings_epoch():
    def fit(library, ckpt_path=None, **flags):
        run = trainer(
            library,
            [library.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)],
            **flags,
        )
        run.fit(
            with_hooks(regression(library), configure_optimizers=configure_optimizers)(), loader(4), ckpt_path=ckpt_path
        )
        return run

    fit(pytorch_lightning, max_steps=6).save_checkpoint("cut short.ckpt")
    resumed = [fit(reference_trainer, path).model for path in ("saved/step=6.ckpt", "cut short.ckpt")]
    assert weights(resumed[0]) == weights(resumed[1]) == weights(fit(pytorch_lightning).model)


def test_lightnings_hparams_file_is_read():
    model, path, _ = fitted(pytorch_lightning, everything)
    torch.save({**torch.load(path), "hyper_parameters": {}}, path)
    ours = type(everything(regression())[0])
    loaded = ours.load_from_checkpoint(path, hparams_file="logs/lightning_logs/version_0/hparams.yaml")
    assert (loaded.hparams.shape, loaded.hparams.depth) == ((1, 2), model.hparams.depth)
