"""What `fit` does, judged without Lightning."""

import pytest
import torch

from reference_trainer import Callback, MisconfigurationException
from tests.programs import Regression, loader, traced, trainer, weights
from tests.trainer.helpers import Recorder, Sized, callback, module


def test_the_hooks_of_one_training_and_one_validation_batch():
    trace = []
    model = traced(Regression, "module", lambda owner, name, host, args: trace.append((name, host.global_step)))()
    trainer(num_sanity_val_steps=0).fit(model, Sized(1), Sized(1))
    assert trace == [
        ("configure_callbacks", 0),
        ("prepare_data", 0),
        ("setup", 0),
        ("configure_model", 0),
        ("configure_optimizers", 0),
        ("on_fit_start", 0),
        ("on_train_start", 0),
        ("on_train_epoch_start", 0),
        ("on_before_batch_transfer", 0),
        ("transfer_batch_to_device", 0),
        ("on_after_batch_transfer", 0),
        ("on_train_batch_start", 0),
        ("optimizer_step", 0),
        ("training_step", 0),
        ("on_before_zero_grad", 0),
        ("optimizer_zero_grad", 0),
        ("on_before_backward", 0),
        ("backward", 0),
        ("on_after_backward", 0),
        ("on_before_optimizer_step", 0),
        ("configure_gradient_clipping", 0),
        ("clip_gradients", 0),
        ("on_train_batch_end", 1),
        ("on_validation_model_zero_grad", 1),
        ("on_validation_model_eval", 1),
        ("on_validation_start", 1),
        ("on_validation_epoch_start", 1),
        ("on_before_batch_transfer", 1),
        ("transfer_batch_to_device", 1),
        ("on_after_batch_transfer", 1),
        ("on_validation_batch_start", 1),
        ("validation_step", 1),
        ("on_validation_batch_end", 1),
        ("on_validation_epoch_end", 1),
        ("on_validation_end", 1),
        ("on_validation_model_train", 1),
        ("on_train_epoch_end", 1),
        ("on_train_end", 1),
        ("on_fit_end", 1),
        ("teardown", 1),
    ]


def test_a_run_equals_a_plain_torch_loop():
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    plain, batches = Regression(), list(loader(5))
    (optimizer,), (scheduler,) = configure_optimizers(plain)
    for _ in range(3):
        for window in (batches[:2], batches[2:4], batches[4:]):
            optimizer.zero_grad()
            for batch in window:
                (plain.loss(batch) / 2).backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            optimizer.step()
        scheduler.step()

    model = module(configure_optimizers=configure_optimizers)
    trainer(max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=0.1).fit(model, batches)
    assert weights(model) == weights(plain) != weights(Regression())


def test_validation_inside_an_accumulation_window_keeps_the_gradients():
    interrupted, undisturbed = Recorder(), Recorder()
    trainer(accumulate_grad_batches=3, val_check_interval=1).fit(interrupted, Sized(6), Sized(1))
    trainer(accumulate_grad_batches=3).fit(undisturbed, Sized(6))
    assert interrupted.validated == [0, 0, 1, 1, 1, 2]
    assert weights(interrupted) == weights(undisturbed)


def test_a_stop_request_does_not_reach_the_next_fit():
    def stop_at_two(self, trainer, *args):
        trainer.should_stop |= trainer.global_step == 2

    fitted, model = trainer(max_epochs=2, callbacks=callback(on_train_batch_end=stop_at_two)), Regression()
    fitted.fit(model, Sized(4))
    assert fitted.global_step == 2
    fitted.fit(model, Sized(4))
    assert fitted.global_step == 6


def test_a_submodule_in_eval_mode_stays_there():
    model = Regression()
    model.net[1].eval()
    trainer().fit(model, Sized(1), Sized(1))
    assert [layer.training for layer in model.net] == [True, False, True]


def test_a_modules_callbacks_replace_only_those_of_their_type():
    class Special(Callback):
        pass

    plain, new = Callback(), Special()
    fitted = trainer(callbacks=[Special(), plain])
    with_callbacks = module(configure_callbacks=lambda self: new)
    fitted.fit(with_callbacks, Sized(1))
    fitted.validate(with_callbacks, Sized(1), verbose=False)
    assert fitted.callbacks == [plain, new]


def test_an_entry_point_cannot_be_called_from_inside_another():
    model = module(on_train_epoch_end=lambda self: self.trainer.test(self, Sized(1)))
    with pytest.raises(MisconfigurationException, match="inside this trainer's `fit`"):
        trainer().fit(model, Sized(1))


def test_a_second_trainer_can_evaluate_the_module_during_fit():
    def on_train_epoch_end(self):
        (result,) = trainer().test(self, Sized(1), verbose=False)
        self.log("borrowed", result["test_loss"])

    fitted = trainer(max_epochs=2, inference_mode=False)
    model, undisturbed = module(on_train_epoch_end=on_train_epoch_end), Regression()
    fitted.fit(model, Sized(2))
    trainer(max_epochs=2).fit(undisturbed, Sized(2))
    assert "borrowed" in fitted.callback_metrics
    assert weights(model) == weights(undisturbed)
