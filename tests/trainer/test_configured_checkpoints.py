"""A module that `LightningCLI` has built keeps its configuration, and is built from that again."""

import pytest
import torch

import reference_trainer as L
from reference_trainer._checkpoint_io import configured
from reference_trainer.hyperparameters import configuration

BUILDER = {"_instantiator": "lightning.pytorch.cli.instantiate_module"}


class Part(L.Module):
    def __init__(self, width=2):
        super().__init__()
        self.save_hyperparameters()


class Whole(L.Module):
    def __init__(self, activation=None):
        super().__init__()
        self.save_hyperparameters()
        self.part, self.activation = Part(), activation


class Larger(Whole):
    pass


def saved(**entries):
    torch.save({"state_dict": {}, "hyper_parameters": entries | BUILDER}, "saved.ckpt")
    return "saved.ckpt"


def test_the_configuration_is_kept_by_the_module_that_it_describes_and_not_by_an_inner_one():
    token = configuration.set(entries := {"activation": {"class_path": "torch.nn.ReLU"}, **BUILDER})
    try:
        whole = Whole(torch.nn.ReLU())
    finally:
        configuration.reset(token)
    assert (whole.hparams, whole.part.hparams) == (entries, {"width": 2})


def test_without_the_bridge_a_description_is_passed_on_with_a_warning():
    with pytest.warns(UserWarning, match="replace_lightning"):
        whole = Whole.load_from_checkpoint(saved(activation={"class_path": "torch.nn.ReLU"}))
    assert whole.activation == {"class_path": "torch.nn.ReLU"}


@pytest.mark.parametrize(("name", "built"), [(f"{__name__}.Larger", Larger), (f"{__name__}.Part", Whole)])
def test_the_file_may_choose_only_a_subclass(name, built):
    assert type(Whole.load_from_checkpoint(saved(_class_path=name))) is built


def test_only_a_trusted_file_has_any_class_built(monkeypatch):
    asked = []
    monkeypatch.setattr(configured, "parsers", [lambda kind, entries: asked.append(entries) or kind()])
    Whole.load_from_checkpoint(saved(activation={"class_path": "torch.nn.ReLU"}))
    path = saved(activation={"class_path": "torch.nn.ReLU", "init_args": {"inner": [{"class_path": "pathlib.Path"}]}})
    with pytest.raises(L.CheckpointError, match=r"`pathlib\.Path` to be built.*weights_only=False"):
        Whole.load_from_checkpoint(path)
    assert len(asked) == 1
    Whole.load_from_checkpoint(path, weights_only=False)
    assert len(asked) == 2
