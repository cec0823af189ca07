"""`16-mixed` does what torch's recipe for autocast and a `GradScaler` does."""

import pytest
import torch

from tests.on_gpu.helpers import float16
from tests.programs import Regression, loader, trainer, weights

BATCHES, OVERFLOWING, CLIP = 16, 11, 0.5


class Overflowing(Regression):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.outputs = set()

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        self.outputs.add((output.device.type, output.dtype))
        return torch.nn.functional.mse_loss(output, batch[1]) * (1e30 if batch_idx == OVERFLOWING else 1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05, fused=self.fused)
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.schedule, "interval": "step"}}


def train_in_torch(model, device):
    """The scaler, and the batches whose update it skipped."""
    optimizer, scaler, skipped = model.to(device).configure_optimizers()["optimizer"], torch.amp.GradScaler(device), []
    for index, batch in enumerate(loader(BATCHES)):
        with torch.autocast(device, torch.float16):
            loss = model.training_step([each.to(device) for each in batch], index)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() < scale:
            skipped.append(index)
        else:
            model.schedule.step()
    return scaler, skipped


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])  # A fused optimizer skips inside its kernel.
def test_weights_scale_and_schedule_equal_those_of_a_loop_in_torch(device, fused):
    expected, model = Overflowing(fused), Overflowing(fused)
    scaler, skipped = train_in_torch(expected, device)
    assert OVERFLOWING in skipped
    assert len(skipped) < BATCHES / 2

    fitted = trainer(accelerator=device, gradient_clip_val=CLIP, **float16(device))
    fitted.fit(model, loader(BATCHES))
    assert model.outputs == {(device, torch.float16)}
    assert fitted.scaler.state_dict() == scaler.state_dict()
    assert model.schedule.last_epoch == BATCHES - len(skipped)
    assert weights(model) == weights(expected)
