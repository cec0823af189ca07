"""With dropout and other draws on the device, a resumed run equals the uninterrupted one bit for bit."""

import pytest
import torch

from reference_trainer import seed_everything
from tests.on_gpu.helpers import float16
from tests.programs import Regression, loader, trainer, weights
from tests.trainer.helpers import callback

pytestmark = pytest.mark.filterwarnings("error:Resuming")


class Drawing(Regression):
    def __init__(self):
        super().__init__(dropout=0.3)
        self.events = []

    def training_step(self, batch):
        noise = torch.rand((), device=self.device)
        self.events.append((self.device.type, batch[0].tolist(), noise.item()))
        self.log("loss", loss := self.loss(batch) * noise / 16, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch) + torch.rand((), device=self.device))

    def on_train_epoch_end(self):
        self.events.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]


def fit(device, seed, path=None, *, mixed=False, **flags):
    model = Drawing()
    seed_everything(seed, verbose=False)
    fitted = trainer(accelerator=device, max_epochs=2, **(float16(device) if mixed else {}), **flags)
    fitted.fit(model, loader(5, shuffle=True), loader(2), ckpt_path=path)
    return model


@pytest.mark.parametrize("flags", [{}, {"accumulate_grad_batches": 2}, {"mixed": True}], ids=str)
def test_from_every_batch(device, flags):
    saved = []

    def save(self, trainer, module, *args):
        saved.append((f"{len(saved)}.ckpt", len(module.events)))
        trainer.save_checkpoint(saved[-1][0])

    whole = fit(device, 0, callbacks=callback(on_train_batch_end=save), **flags)
    assert (len(saved), whole.events[0][0]) == (10, device)
    assert weights(Drawing()) != weights(whole) != weights(fit(device, 1, **flags))
    for path, done in saved:
        resumed = fit(device, 1, path, **flags)
        assert resumed.events == whole.events[done:], path
        assert weights(resumed) == weights(whole), path


def test_a_checkpoint_from_the_device_loads_on_the_cpu(device):
    save = callback(on_train_end=lambda self, trainer, module: trainer.save_checkpoint("end.ckpt"))
    trained, loaded = fit(device, 0, callbacks=save), Regression()
    trainer().validate(loaded, loader(), ckpt_path="end.ckpt", verbose=False)
    assert weights(loaded) == weights(trained) != weights(Regression())
