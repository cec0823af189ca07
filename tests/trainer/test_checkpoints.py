"""What a checkpoint holds, and what happens to one that cannot be used."""

from fractions import Fraction
from pathlib import Path

import pytest
import torch

from reference_trainer import MisconfigurationException
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Sized, callback, datamodule, module

WEIGHTS_ONLY = {"hookspec_format", "epoch", "global_step", "state_dict", "loops", "pytorch-lightning_version"}
TRAINING_STATE = {"callbacks", "optimizer_states", "lr_schedulers"}


def saved(model=None, weights_only=False, **flags):
    fitted = trainer(**flags)
    fitted.fit(model or Regression(), Sized(2))
    fitted.save_checkpoint("folder/saved.ckpt", weights_only=weights_only)
    return Path("folder/saved.ckpt")


def test_the_keys():
    assert torch.load(saved(weights_only=True)).keys() == WEIGHTS_ONLY
    assert torch.load(saved()).keys() == WEIGHTS_ONLY | TRAINING_STATE


def test_every_owner_gets_its_state_back():
    restored = {}

    def stateful(name):
        return {"state_dict": lambda self: {name: 1}, "load_state_dict": lambda self, state: restored.update(state)}

    def new_model():
        return module(
            on_save_checkpoint=lambda self, checkpoint: checkpoint.update(extra=1),
            on_load_checkpoint=lambda self, checkpoint: restored.update(module=checkpoint["extra"]),
        )

    first, model, other = trainer(callbacks=callback(**stateful("callback"))), new_model(), new_model()
    first.fit(model, datamodule(**stateful("datamodule")))
    first.save_checkpoint("saved.ckpt")
    second = trainer(callbacks=callback(**stateful("callback")))
    second.predict(other, datamodule(**stateful("datamodule")), ckpt_path="saved.ckpt")
    assert restored == {"module": 1, "datamodule": 1, "callback": 1}
    assert weights(other) == weights(model) != weights(Regression())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "damaged"),
        (lambda path: path.write_text("some text"), "not a checkpoint"),
        (lambda path: torch.save(Regression().state_dict(), path), "no `state_dict`"),
        (lambda path: torch.save({"state_dict": {}}, path), "comes from another trainer"),
        (lambda path: torch.save({**torch.load(path), "hookspec_format": 99}, path), "format 99"),
        (lambda path: torch.save({**torch.load(path), "lr_schedulers": [{}]}, path), "1 `lr_schedulers`"),
        (lambda path: saved(weights_only=True), "saved with `weights_only=True`"),
        (lambda path: saved(max_epochs=2), "completed 2 epochs"),
    ],
)
def test_a_file_that_fit_cannot_resume_from(damage, message):
    path = saved()
    damage(path)
    with pytest.raises(MisconfigurationException, match=message):
        trainer().fit(Regression(), Sized(2), ckpt_path=path)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match=r"absent\.ckpt"):
        trainer().fit(Regression(), Sized(1), ckpt_path="absent.ckpt")


def test_arbitrary_objects_load_only_on_request():
    path = saved(module(on_save_checkpoint=lambda self, checkpoint: checkpoint.update(ratio=Fraction(1, 3))))
    with pytest.raises(MisconfigurationException, match="weights_only=False"):
        trainer().predict(Regression(), Sized(1), ckpt_path=path)
    assert len(trainer().predict(Regression(), Sized(1), ckpt_path=path, weights_only=False)) == 1


def test_a_failed_save_leaves_the_earlier_file_whole():
    path = saved()
    before = path.read_bytes()
    with pytest.raises(TypeError, match="pickle"):
        saved(module(on_save_checkpoint=lambda self, checkpoint: checkpoint.update(lazy=(each for each in ()))))
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)
