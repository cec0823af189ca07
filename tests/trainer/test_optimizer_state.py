"""An optimizer's state leaves the device with the module, and comes back with it."""

from contextlib import nullcontext

import pytest
import torch

from reference_trainer._optim.placement import move_state_to_parameters
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Sized, module


class OnCard(torch.Tensor):
    """Stands in for a tensor on a GPU: moving it to the CPU gives an ordinary one."""

    def to(self, device):
        assert torch.device(device).type == "cpu"
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("fails", [False, True])
def test_state_leaves_the_device(fails):
    def on_train_end(self):
        for state in self.trainer.optimizers[0].state.values():
            state["momentum_buffer"] = state["momentum_buffer"].as_subclass(OnCard)
            state["history"] = [torch.ones(1).as_subclass(OnCard)]
        if fails:
            raise ValueError("planted")

    fitted = trainer()
    with pytest.raises(ValueError, match="planted") if fails else nullcontext():
        fitted.fit(module(on_train_end=on_train_end), Sized(1))
    states = fitted.optimizers[0].state.values()
    assert [(type(each["momentum_buffer"]), type(each["history"][0])) for each in states] == [(torch.Tensor,) * 2] * 4


@pytest.mark.parametrize(("capturable", "step_device"), [(False, "cpu"), (True, "meta")])
def test_state_goes_where_torch_expects_it(capturable, step_device):
    parameter = torch.zeros(2, device="meta", requires_grad=True)
    optimizer = torch.optim.Adam([parameter], capturable=capturable)
    state = optimizer.state[parameter] = {"step": torch.ones(()), "exp_avg": torch.ones(2), "count": 3}
    move_state_to_parameters(optimizer)
    assert (state["step"].device.type, state["exp_avg"].device.type, state["count"]) == (step_device, "meta", 3)


def test_a_second_fit_goes_on_with_an_optimizer_that_the_module_keeps():
    model, whole = module(configure_optimizers=lambda self: optimizer), Regression()
    optimizer = Regression.configure_optimizers(model)
    for _ in range(2):
        trainer().fit(model, Sized(2))
    trainer(max_epochs=2).fit(whole, Sized(2))
    assert weights(model) == weights(whole)
