"""`seed_everything(workers=True)` gives loader workers the seeds that Lightning gives them."""

import random

import numpy as np
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, Dataset

import reference_trainer
from reference_trainer.callbacks import ModelCheckpoint
from tests.distributed.forks import ddp, on_ranks
from tests.programs import regression, trainer, with_hooks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Augmented(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(()).item(), random.random(), np.random.random()


def draws(library, build=trainer, workers=True, worker_init_fn=None, ckpt_path=None, **flags):
    """What the workers of a training collection and of a validation loader drew, sample by sample."""
    seen = []

    def step(self, batch, batch_idx):
        seen.append(tuple(batch["only"] if self.training else batch))
        return self(torch.ones(3)).sum()

    def loader():
        return DataLoader(Augmented(), batch_size=None, num_workers=2, worker_init_fn=worker_init_fn)

    model = with_hooks(regression(library), training_step=step, validation_step=step)()
    library.seed_everything(7, workers=workers, verbose=False)
    torch.rand(3)  # As building a module would.
    fitted = build(library, max_epochs=2, num_sanity_val_steps=0, **flags)
    fitted.fit(model, {"only": loader()}, loader(), ckpt_path=ckpt_path)
    return seen


def test_on_one_device():
    assert draws(reference_trainer) == draws(pytorch_lightning) != draws(reference_trainer, workers=False)


def seed_by_worker(worker_id):
    random.seed(worker_id)


def test_a_loaders_own_function_is_kept():
    ours = draws(reference_trainer, worker_init_fn=seed_by_worker)
    assert ours == draws(pytorch_lightning, worker_init_fn=seed_by_worker)
    assert ours[0][1] == random.Random(0).random()


def test_on_two_ranks():
    first, second = on_ranks(lambda: (draws(reference_trainer, ddp), draws(pytorch_lightning, ddp)))
    assert (first[0], second[0]) == (first[1], second[1])
    numbers = [number for sample in first[0] + second[0] for number in sample]
    assert len(set(numbers)) == len(numbers) == 48


@pytest.mark.filterwarnings("error:Resuming")
def test_resuming_is_exact():
    def work():
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
        flags = {"callbacks": saver, "enable_checkpointing": True}
        whole = draws(reference_trainer, ddp, **flags)
        return whole, draws(reference_trainer, ddp, ckpt_path="saved/step=3.ckpt", **flags)

    for whole, resumed in on_ranks(work):
        assert resumed == whole[-3:]
