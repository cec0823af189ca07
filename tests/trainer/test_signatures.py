"""The ways in which a hook may be written."""

import functools
from types import MethodType

import pytest
import torch

from reference_trainer import MisconfigurationException
from tests.programs import Regression, trainer
from tests.trainer.helpers import Recorder, Sized, callback, calls, module


def handing_on(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


def with_its_own_signature(method):
    @functools.wraps(method)
    def wrapper(self, batch, batch_idx, dataloader_idx=0):
        return method(self, batch), batch_idx, dataloader_idx

    return wrapper


@pytest.mark.parametrize(
    ("step", "received"),
    [
        (lambda self, batch: (), ()),
        (lambda self, batch, batch_idx: (batch_idx,), (1,)),
        (lambda self, x, i, /: (i,), (1,)),
        (lambda self, batch, batch_idx, dataloader_idx: (batch_idx, dataloader_idx), (1, 0)),
        (lambda self, batch, dataloader_idx: (dataloader_idx,), (0,)),
        (lambda self, batch, *, batch_idx: (batch_idx,), (1,)),
        (lambda self, *, batch, batch_idx: (batch_idx,), (1,)),
        (lambda self, *args: args[1:], (1,)),
        (lambda self, batch, **kwargs: kwargs, {"batch_idx": 1}),
        (handing_on(lambda self, batch: ()), ()),
        (torch.no_grad()(lambda self, batch, batch_idx: (batch_idx,)), (1,)),
        (with_its_own_signature(lambda self, batch: "inner"), ("inner", 1, 0)),
    ],
)
def test_a_step_gets_what_it_asks_for(step, received):
    assert trainer().predict(module(predict_step=step), Sized(2))[1] == received


@pytest.mark.parametrize(
    "step",
    [
        lambda self, batch, batch_idx, dataloader_idx=0: dataloader_idx,
        lambda self, batch, dataloader_idx: dataloader_idx,
        lambda self, batch, *, dataloader_idx=0: dataloader_idx,
        lambda self, batch, **kwargs: kwargs["dataloader_idx"],
        handing_on(lambda self, batch, dataloader_idx: dataloader_idx),
    ],
)
def test_with_several_loaders(step):
    assert trainer().predict(module(predict_step=step), [Sized(2), Sized(1)]) == [[0, 0], [1]]


@pytest.mark.parametrize(
    ("model", "listener", "named"),
    [
        (module(validation_step=lambda self, batch, batch_idx: None), callback(), "Regression.validation_step"),
        (
            Regression(),
            callback(on_validation_batch_start=lambda self, trainer, module, batch, batch_idx: None),
            "Callback.on_validation_batch_start",
        ),
    ],
)
def test_several_loaders_need_dataloader_idx(model, listener, named):
    train = Sized(1)
    with pytest.raises(MisconfigurationException, match=f"`{named}`.*`dataloader_idx=0`"):
        trainer(callbacks=listener, num_sanity_val_steps=0).fit(model, train, [Sized(1), Sized(1)])
    assert train.pulled == 0


@pytest.mark.parametrize(
    ("hook", "method", "message"),
    [
        ("on_train_end", lambda self, extra: None, r"requires `extra`.*def on_train_end\(self\)"),
        ("teardown", lambda self: None, r"too few parameters to receive `stage`.*def teardown\(self, stage\)"),
        ("training_step", lambda self, batch, batch_idx, optimizer_idx: None, "requires `optimizer_idx`"),
        ("training_step", handing_on(lambda self: None), "too few parameters to receive `batch`"),
        ("on_train_end", 3, "must be a method"),
    ],
)
def test_a_wrong_signature_is_refused_before_the_first_step(hook, method, message):
    train = Sized(1)
    with pytest.raises(MisconfigurationException, match=f"Regression.{hook}.*{message}"):
        trainer().fit(module(**{hook: method}), train)
    assert train.passes == 0


def test_a_callback_hook_without_trainer_and_module():
    with pytest.raises(MisconfigurationException, match=r"def on_train_start\(self, trainer, pl_module\)"):
        trainer(callbacks=callback(on_train_start=lambda self: None)).fit(Regression(), Sized(1))


def test_a_wrong_signature_in_another_stage_does_not_stop_this_one():
    fitted = trainer()
    fitted.fit(module(test_step=lambda self: None), Sized(1))
    assert fitted.global_step == 1


def test_hooks_assigned_to_an_instance_count_as_overrides():
    seen, model, listener = [], Regression(), callback()
    model.on_train_start = lambda: seen.append("function")
    model.on_train_epoch_start = MethodType(lambda self: seen.append("method"), model)
    model.clip_gradients = clip = lambda *args: seen.append("clip")
    listener.on_train_end = functools.partial(lambda mark, trainer, module: seen.append(mark), "partial")
    fitted = trainer(callbacks=listener, profiler="simple")
    fitted.fit(model, Sized(1))
    assert seen == ["function", "method", "clip", "partial"]
    assert calls(fitted)["[Module]Regression.clip_gradients"] == 1
    assert model.clip_gradients is clip


def test_a_hook_assigned_in_setup_is_used():
    seen = []
    model = module(setup=lambda self, stage: setattr(self, "on_train_start", lambda: seen.append(stage)))
    trainer().fit(model, Sized(1))
    assert seen == ["fit"]


def test_assigning_none_takes_an_override_away():
    model = Recorder()
    model.validation_step = model.val_dataloader = model.backward = None
    with pytest.warns(UserWarning, match="no `validation_step`"):
        trainer().fit(model, Sized(2), Sized(1))
    assert (len(model.trained), model.validated) == (2, [])
    model.training_step = None
    with pytest.raises(MisconfigurationException, match="needs `training_step`"):
        trainer().fit(model, Sized(2))


def test_removed_hooks_point_to_their_replacement():
    with pytest.raises(MisconfigurationException, match=r"training_epoch_end.*Use `on_train_epoch_end`"):
        trainer().fit(module(training_epoch_end=lambda self, outputs: None), Sized(1))
    with pytest.warns(UserWarning, match=r"on_batch_end.*Use `on_train_batch_end`"):
        trainer(callbacks=callback(on_batch_end=lambda *args: None)).fit(Regression(), Sized(1))
