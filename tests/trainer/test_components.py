"""Subclasses of `Strategy` and `Precision` take part in every step and checkpoint."""

import pytest
import torch

from reference_trainer import MisconfigurationException
from reference_trainer.strategies import Precision, Strategy
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Sized, calls, module


def test_a_strategy_surrounds_the_step_and_is_profiled_under_its_name():
    class Doubling(Strategy):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs) * 2

    wrapped, doubled = Regression(), module(training_step=lambda self, batch: self.loss(batch) * 2)
    fitted = trainer(strategy=Doubling(), profiler="simple")
    fitted.fit(wrapped, Sized(3))
    trainer().fit(doubled, Sized(3))
    assert weights(wrapped) == weights(doubled)
    assert calls(fitted)["[Strategy]Doubling.training_step"] == calls(fitted)["[Module]Regression.training_step"] == 3


def test_a_strategy_decides_where_checkpoints_go(tmp_path):
    class InMemory(Strategy):
        def save_checkpoint(self, checkpoint, path):
            kept[path.name] = checkpoint

        def load_checkpoint(self, path, weights_only):
            return kept[path.name]

    kept, model, restored = {}, Regression(), Regression()
    fitted = trainer(strategy=InMemory())
    fitted.fit(model, Sized(2))
    fitted.save_checkpoint("key")
    trainer(strategy=InMemory()).predict(restored, Sized(1), ckpt_path="key")
    assert weights(restored) == weights(model)
    assert list(tmp_path.iterdir()) == []


class LossScaling(Precision):
    def __init__(self, scale):
        self.scale = scale

    def pre_backward(self, loss, model):
        return super().pre_backward(loss, model) * self.scale

    def post_backward(self, loss, model):
        self.largest = max(parameter.grad.abs().max() for parameter in model.parameters())
        for parameter in model.parameters():
            parameter.grad /= self.scale
        super().post_backward(loss, model)

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state_dict):
        self.scale = state_dict["scale"]


def test_a_precision_scales_the_loss_and_keeps_its_state():
    scaled, plain, fresh = Regression(), Regression(), LossScaling(1)
    fitted = trainer(plugins=[LossScaling(2**20)])
    fitted.fit(scaled, Sized(3))
    trainer().fit(plain, Sized(3))
    assert fitted.precision_plugin.largest > 1000
    assert weights(scaled) == weights(plain)
    fitted.save_checkpoint("saved.ckpt")
    trainer(plugins=fresh).fit(Regression(), Sized(3), ckpt_path="saved.ckpt")
    assert fresh.scale == 2**20


def test_a_closure_may_log_under_a_precision_that_steps_the_optimizer_itself():
    class Stepping(Precision):
        def optimizer_step(self, optimizer, model, closure):
            return optimizer.step(closure)

    def training_step(self, batch):
        self.optimizers().step(lambda: self.log("in_closure", 1.0))

    fitted = trainer(plugins=Stepping())
    fitted.fit(module(automatic_optimization=False, training_step=training_step), Sized(1))
    assert fitted.callback_metrics == {"in_closure": 1}


def test_a_components_own_hook_may_not_log():
    class Logging(Strategy):
        def pre_backward(self, loss):
            self.lightning_module.log("loss", loss)

    with pytest.raises(MisconfigurationException, match="`pre_backward` is not allowed"):
        trainer(strategy=Logging()).fit(Regression(), Sized(1))


def test_a_components_signature_is_checked():
    class Wrong(Precision):
        def clip_gradients(self, optimizer):
            pass

    with pytest.raises(MisconfigurationException, match=r"Wrong\.clip_gradients.*`clip_val`"):
        trainer(plugins=Wrong()).fit(Regression(), Sized(1))


@pytest.mark.parametrize(
    ("precision", "stored", "computed"),
    [
        ("64-true", torch.float64, torch.float64),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        ("bf16-mixed", torch.float32, torch.bfloat16),
    ],
)
def test_the_built_in_precisions(precision, stored, computed):
    model = Regression()
    (prediction,) = trainer(precision=precision).predict(model, Sized(1))
    assert (model.dtype, prediction.dtype, torch.get_default_dtype()) == (stored, computed, torch.float32)
