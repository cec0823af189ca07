"""How a batch gets from the loader to the step."""

from collections import Counter, namedtuple
from dataclasses import dataclass

import pytest
import torch

from reference_trainer import MisconfigurationException
from reference_trainer._base.batches import move_to_device
from tests.programs import trainer
from tests.trainer.helpers import Sized, batch, datamodule, module

HOOKS = ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]


def test_each_hook_runs_once_a_batch_even_if_the_first_changes_its_type():
    seen = Counter()

    def before(self, batch, dataloader_idx):
        seen["before"] += 1
        return batch["x"], batch["y"]

    def transfer(self, batch, device, dataloader_idx):
        seen["transfer"] += 1
        return (*batch, "moved")

    def after(self, batch, dataloader_idx):
        seen["after"] += 1
        return (*batch, "finished")

    def step(self, batch):
        seen[batch[2:]] += 1
        return self.loss(batch)

    batches = [dict(zip("xy", batch(number), strict=True)) for number in range(2)]
    model = module(**dict(zip(HOOKS, (before, transfer, after), strict=True)), training_step=step, validation_step=step)
    trainer(num_sanity_val_steps=0).fit(model, batches, batches)
    assert seen == {"before": 4, "transfer": 4, "after": 4, ("moved", "finished"): 4}


@pytest.mark.parametrize("hook", HOOKS)
def test_the_datamodule_goes_before_the_module(hook):
    def marking(mark):
        return {hook: lambda self, batch, *rest: (*batch, mark)}

    model = module(**marking("module"), predict_step=lambda self, batch: batch[2:])
    assert trainer().predict(model, datamodule(1, **marking("datamodule"))) == [("datamodule",)]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_forgets_to_return_the_batch(hook):
    with pytest.raises(MisconfigurationException, match=f"`{hook}` returned `None`.*return batch"):
        trainer().fit(module(**{hook: lambda self, *args: None}), Sized(1))


def test_the_default_moves_tensors_inside_any_container():
    @dataclass(frozen=True)
    class Record:
        value: torch.Tensor

    pair = namedtuple("Pair", "tensor text")(torch.ones(1), "text")
    moved = move_to_device({"pair": pair, "records": [Record(torch.ones(1))]}, torch.device("meta"))
    assert (moved["pair"].tensor.is_meta, moved["pair"].text, moved["records"][0].value.is_meta) == (True, "text", True)
    assert pair.tensor.is_cpu
