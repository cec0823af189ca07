"""Programs that could get a wrong value without a word get the right one, or are refused."""

import functools
import sys
import textwrap
from argparse import Namespace
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torchmetrics import MeanMetric, SumMetric

from reference_trainer import CheckpointError, MisconfigurationException, Module
from reference_trainer._base import urls
from tests.programs import Regression, loader, trainer, weights
from tests.trainer.helpers import Sized, batch, callback, datamodule, module


@pytest.mark.parametrize("call", ["fit", "test"])
def test_gradients_from_before_the_call_enter_no_update(call):
    def step(self, batch):
        with torch.enable_grad():
            (self.loss(batch) * self.outside[0]).backward()
        torch.optim.SGD([*self.parameters(), *self.outside[: call == "fit"]], 0.1).step()

    def updated(after_a_dry_run):
        model = module(
            automatic_optimization=False,
            training_step=step,
            test_step=step,
            configure_optimizers=lambda self: torch.optim.SGD([*self.parameters(), *self.outside], 0.1),
        )
        model.outside = [torch.ones((), requires_grad=True)]
        if after_a_dry_run:
            (model.loss(batch(1)) * model.outside[0]).backward()
        getattr(trainer(inference_mode=False), call)(model, Sized(1))
        return weights(model), model.outside[0].item()

    assert updated(True) == updated(False)


def test_another_trainers_evaluation_leaves_an_open_windows_gradients():
    def evaluate(self, fitting, model, *_):
        trainer(inference_mode=False).test(model, Sized(1), verbose=False)

    plain, lent = Regression(), Regression()
    trainer(accumulate_grad_batches=2).fit(plain, Sized(2))
    trainer(accumulate_grad_batches=2, callbacks=callback(on_train_batch_end=evaluate)).fit(lent, Sized(2))
    assert weights(lent) == weights(plain)


def filled(value):
    (mean := MeanMetric()).update(value)
    return mean


@pytest.mark.parametrize(
    "values",
    [lambda self, at: filled(at), lambda self, at: self.mean if at else 1.0, lambda self, at: 1.0 if at else self.mean],
    ids=["new objects", "a number, then an object", "an object, then a number"],
)
def test_values_that_do_not_add_up_to_one_mean_are_refused_in_the_sanity_check(values):
    model = module(validation_step=lambda self, batch, batch_idx: self.log("mean", values(self, batch_idx)))
    model.mean = filled(1.0)
    with pytest.raises(MisconfigurationException, match="another torchmetrics object than before"):
        (fitted := trainer()).fit(model, Sized(2), Sized(2))
    assert fitted.global_step == 0


def test_a_new_expression_over_the_same_objects_is_no_new_object():
    def validation_step(self, batch, batch_idx):
        self.total.update(batch_idx)
        self.log("twice", self.total * 2)

    model = module(validation_step=validation_step)
    model.total = SumMetric()
    assert trainer().validate(model, Sized(3), verbose=False) == [{"twice": 6}]


def tracing(method, calls):
    @functools.wraps(method)
    def traced(*args, **kwargs):
        calls.append(method.__name__)
        return method(*args, **kwargs)

    return traced


WRAPPERS = {
    "wraps": tracing,
    "twice": lambda method, calls: tracing(tracing(method, calls), calls),
    "partial": lambda method, calls: functools.partial(method),
    "mock": lambda method, calls: mock.Mock(wraps=method),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_default_hides_no_override(wrapper):
    seen, data = [], datamodule()
    model = module(on_before_batch_transfer=lambda self, batch, dataloader_idx: seen.append(1) or batch)
    data.on_before_batch_transfer = WRAPPERS[wrapper](data.on_before_batch_transfer, [])
    trainer(limit_val_batches=0).fit(model, datamodule=data)
    assert seen == [1, 1]


def test_a_wrapped_default_is_still_called():
    calls, model = [], Regression()
    for name in ("on_train_start", "on_after_batch_transfer", "optimizer_step", "val_dataloader"):
        setattr(model, name, tracing(getattr(model, name), calls))
    trainer().fit(model, Sized(1))
    assert calls == ["on_train_start", "on_after_batch_transfer", "optimizer_step"]


def test_an_override_that_only_borrows_the_defaults_docstring_is_one():
    @functools.wraps(Module.validation_step)
    def validation_step(self, batch, batch_idx):
        self.log("seen", 1.0)

    assert trainer().validate(module(validation_step=validation_step), Sized(1), verbose=False) == [{"seen": 1}]


@pytest.mark.parametrize(
    "setup",
    [
        lambda self, root="data", stage=None: self.seen.append((root, stage)),
        lambda self, root="data", *, stage: self.seen.append((root, stage)),
        lambda self, root="data", **options: self.seen.append((root, options["stage"])),
        lambda self, *args, **options: self.seen.append(("data", *args, options["stage"])),
        lambda self, step=None: self.seen.append(("data", step)),
    ],
)
def test_an_argument_goes_to_the_parameter_that_is_meant(setup):
    model = module(setup=setup, seen=[])
    trainer().fit(model, Sized(1))
    assert model.seen == [("data", "fit")]


def test_a_decorator_that_hides_the_signature_is_given_what_the_hook_inside_takes():
    def setup(self, mode):
        self.seen.append(mode)

    model = module(setup=lambda *args, **kwargs: setup(*args, **kwargs), seen=[])
    trainer().fit(model, Sized(1))
    assert model.seen == ["fit"]


def test_a_steps_argument_goes_to_the_parameter_of_its_name():
    def training_step(self, batch, mode="train", batch_idx=None):
        self.seen.append((mode, batch_idx))
        return self.loss(batch)

    trainer().fit(model := module(training_step=training_step, seen=[]), Sized(2))
    assert model.seen == [("train", 0), ("train", 1)]


def test_strict_loading_of_none_is_strict():
    class Larger(Regression):
        strict_loading = None

        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(1, 1)

    (first := trainer()).fit(Regression(), Sized(1))
    first.save_checkpoint("small.ckpt")
    with pytest.raises(RuntimeError, match="Missing key"):
        Larger.load_from_checkpoint("small.ckpt")
    with pytest.raises(CheckpointError, match="Missing key"):
        trainer().test(Larger(), Sized(1), ckpt_path="small.ckpt")


@pytest.mark.parametrize("scheme", ["hf", "oci"])
def test_a_store_that_publishes_parts_never_gets_one_under_the_checkpoints_name(scheme, monkeypatch, tmp_path):
    class Publishing(MemoryFileSystem):
        protocol = scheme

        def put_file(self, source, target, **_):
            self.pipe_file(target, Path(source).read_bytes()[:2])
            raise KeyboardInterrupt

    monkeypatch.setattr(urls, "file_system", lambda url: (Publishing(), url.partition(":/")[2]))
    fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/last.ckpt", b"earlier")
    Path("later").write_bytes(b"later")
    with pytest.raises(KeyboardInterrupt):
        urls.upload(Path("later"), f"{scheme}://{tmp_path.name}/last.ckpt")
    assert fsspec.filesystem("memory").cat(f"/{tmp_path.name}/last.ckpt") == b"earlier"
    assert len(fsspec.filesystem("memory").ls(f"/{tmp_path.name}")) == 1


@pytest.mark.skipif(
    sys.version_info < (3, 14), reason="Earlier Pythons evaluate annotations when a function is defined."
)
def test_annotations_that_are_imported_only_for_type_checking():
    source = """
        import reference_trainer as L
        from tests.programs import Regression
        from tests.trainer.helpers import Sized

        class Model(Regression):
            def __init__(self, settings: Namespace):
                super().__init__()
                self.save_hyperparameters(settings)

            def training_step(self, batch: Absent, batch_idx: Absent) -> Absent:
                return self.loss(batch)

        class Data(L.DataModule):
            def __init__(self, batch_size: Absent = 1):
                super().__init__()

        class Strategy(L.strategies.SingleDeviceStrategy):
            def setup(self, trainer: Absent):
                super().setup(trainer)
    """
    made = {"__name__": __name__}
    exec(textwrap.dedent(source), made)
    fitted = trainer(strategy=made["Strategy"]())
    fitted.fit(
        made["Model"](Namespace(depth=2)), datamodule=made["Data"].from_datasets(loader(2).dataset, batch_size=2)
    )
    fitted.save_checkpoint("saved.ckpt")
    assert made["Model"].load_from_checkpoint("saved.ckpt").hparams.depth == 2
