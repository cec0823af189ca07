"""What `self.log` accepts, and what comes of it."""

import pytest
import torch
import torchmetrics

from reference_trainer import MisconfigurationException
from tests.programs import Regression, loader, trainer
from tests.trainer.helpers import Sized, callback, module


def logging_in(hook, **options):
    def method(self, *args, **kwargs):
        self.log("value", 1.0, **options)
        return getattr(Regression, hook)(self, *args, **kwargs)

    return module(**{hook: method})


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"])
def test_forbidden_in_the_transfer_hooks(hook):
    with pytest.raises(MisconfigurationException, match=f"in `{hook}` is not allowed"):
        trainer().fit(logging_in(hook), Sized(1))


@pytest.mark.parametrize("hook", ["on_save_checkpoint", "on_load_checkpoint"])
@pytest.mark.parametrize("owner", ["module", "callback"])
def test_forbidden_in_the_checkpoint_hooks_even_under_a_hook_that_may_log(hook, owner):
    def save_and_load():
        saver = callback(on_train_batch_end=lambda self, trainer, *args: trainer.save_checkpoint("saved.ckpt"))
        logs = callback(**{hook: lambda self, *args: self.log("value", 1.0)} if owner == "callback" else {})
        model = logging_in(hook) if owner == "module" else Regression()
        fitted = trainer(callbacks=[saver, logs], profiler="simple")
        fitted.fit(model, Sized(1))
        fitted.validate(model, Sized(1), ckpt_path="saved.ckpt")

    with pytest.raises(MisconfigurationException, match=f"in `{hook}` is not allowed"):
        save_and_load()


@pytest.mark.parametrize("hook", ["configure_gradient_clipping", "clip_gradients", "optimizer_step"])
def test_the_clipping_hooks_log_as_optimizer_step_does(hook):
    fitted = trainer()
    fitted.fit(logging_in(hook, on_epoch=True), Sized(1))
    assert fitted.callback_metrics == {"value": 1, "value_step": 1, "value_epoch": 1}


def test_an_option_that_the_hook_does_not_allow():
    with pytest.raises(MisconfigurationException, match="`on_train_epoch_end` cannot have `on_step=True`"):
        trainer().fit(logging_in("on_train_epoch_end", on_step=True), Sized(1))


def test_a_closure_logs_as_the_step_that_passed_it():
    def training_step(self, batch):
        def closure():
            self.log("in_closure", 2.0)
            self.manual_backward(self.loss(batch))

        self.optimizers().step(closure=closure)

    fitted = trainer()
    fitted.fit(module(automatic_optimization=False, training_step=training_step), Sized(1))
    assert fitted.callback_metrics == {"in_closure": 2}


def test_a_name_may_be_logged_again_only_with_options_that_mean_the_same():
    def validating_with(*options):
        model = module(validation_step=lambda self, batch, batch_idx: self.log("i", batch_idx, **options[batch_idx]))
        return trainer().validate(model, Sized(2), verbose=False)

    assert validating_with({}, {"on_epoch": True, "reduce_fx": torch.mean}) == [{"i": 0.5}]
    with pytest.raises(MisconfigurationException, match="different options"):
        validating_with({}, {"reduce_fx": "sum"})


def test_an_epoch_mean_is_weighted_by_batch_size():
    model = module(validation_step=lambda self, batch, batch_idx: self.log("index", batch_idx))
    assert trainer().validate(model, loader(2, short_last=True), verbose=False) == [{"index": pytest.approx(1 / 3)}]


def test_a_metric_object_publishes_no_graph():
    def training_step(self, batch):
        self.mean(loss := self.loss(batch))
        self.log("mean", self.mean, on_epoch=True)
        return loss

    model, fitted = module(training_step=training_step), trainer()
    model.mean = torchmetrics.MeanMetric()
    fitted.fit(model, Sized(1))
    assert [value.requires_grad for value in fitted.callback_metrics.values()] == [False] * 3


def test_the_number_of_loaders_may_change_between_validations():
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("index", dataloader_idx, add_dataloader_idx=False)

    seen = []
    model = module(
        validation_step=validation_step,
        val_dataloader=lambda self: [Sized(1)] * (self.current_epoch + 1),
        on_train_epoch_end=lambda self: seen.append(self.trainer.callback_metrics["index"]),
    )
    trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(model, Sized(1))
    assert seen == [0, 0.5]


def test_what_the_sanity_check_logs_is_discarded():
    seen = []
    model = module(on_train_start=lambda self: seen.append(dict(self.trainer.callback_metrics)))
    trainer().fit(model, Sized(1), Sized(1))
    assert seen == [{}]


@pytest.mark.parametrize(("value", "message"), [("text", "got a str"), ({}, "log_dict"), (torch.ones(2), r"\(2,\)")])
def test_a_value_that_is_not_one_number(value, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer().validate(module(validation_step=lambda self, batch: self.log("value", value)), Sized(1))


def test_logged_tensors_stay_on_their_device_until_a_logger_needs_them():
    """A meta tensor raises wherever one on a GPU would make the host wait."""

    def training_step(self, batch):
        for reduction in ("mean", "sum", "max"):
            self.log(reduction, torch.ones((), device="meta"), on_step=True, on_epoch=True, reduce_fx=reduction)
        return self.loss(batch)

    (silent := trainer(max_epochs=2)).fit(module(training_step=training_step), Sized(4))
    assert silent.callback_metrics["mean_epoch"].is_meta
    with pytest.raises(RuntimeError, match="meta tensors"):
        (logging := trainer(logger=True, log_every_n_steps=3)).fit(module(training_step=training_step), Sized(4))
    assert logging.global_step == 3
