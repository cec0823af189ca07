"""What a checkpoint holds, and what happens to one that cannot be used."""

import zipfile
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from reference_trainer import CheckpointError, seed_everything
from reference_trainer._checkpoint_io.files import read_checkpoint, write_checkpoint
from reference_trainer.callbacks import ModelCheckpoint
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Sized, callback, datamodule, module
from tests.trainer.noisy import Noisy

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


def flip_a_bit_in_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state_dict"]["net.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


def with_another_last_layer():
    model = Regression()
    model.net[2] = torch.nn.Linear(4, 1, bias=False)
    return model


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged"),
        (lambda path: path.write_bytes(b""), "it is empty"),
        (flip_a_bit_in_a_weight, "checksum of .* is wrong"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "not a checkpoint"),
        (lambda path: torch.save({**torch.load(path), "loops": {}}, path), "whose `loops` it cannot read"),
        (lambda path: torch.save({"hookspec_format": 2}, path), "format 2"),
        (lambda path: saved(with_another_last_layer()), "does not fit this module"),
        (lambda path: path.write_text("some text"), "not a checkpoint"),
        (lambda path: torch.save(Regression().state_dict(), path), "no `state_dict`"),
        (lambda path: torch.save({"state_dict": {}}, path), "comes from another trainer"),
        (lambda path: torch.save({**torch.load(path), "hookspec_format": 99}, path), "format 99"),
        (lambda path: saved(weights_only=True), "saved with `weights_only=True`"),
        (lambda path: saved(max_epochs=2), "completed 2 epochs"),
    ],
)
def test_a_file_that_fit_cannot_resume_from(damage, message):
    path = saved()
    damage(path)
    model = Regression()
    with pytest.raises(CheckpointError, match=message) as raised:
        trainer().fit(model, Sized(2), ckpt_path=path)
    assert str(path) in str(raised.value)
    assert weights(model) == weights(Regression())


def test_a_checkpoint_with_other_schedulers():
    path = saved()
    torch.save({**torch.load(path), "lr_schedulers": [{}]}, path)
    with pytest.raises(CheckpointError, match=r"saved\.ckpt has 1 `lr_schedulers`"):
        trainer().fit(Regression(), Sized(2), ckpt_path=path)


def test_a_flipped_bit_anywhere_is_refused_or_changes_nothing():
    path, refused = Path("small.ckpt"), 0
    write_checkpoint({"state_dict": {"weight": torch.arange(4.0)}, "epoch": 3}, path)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            loaded = read_checkpoint(path, weights_only=True)
        except CheckpointError:
            refused += 1
        else:
            assert (loaded["state_dict"]["weight"].tolist(), loaded["epoch"]) == ([0, 1, 2, 3], 3), place
    assert refused > len(whole) / 3


def test_checksums_are_written_even_where_torch_is_told_not_to_and_a_file_without_them_loads():
    torch.serialization.set_crc32_options(False)
    try:
        path = saved()
        torch.save(torch.load(path), "bare.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_checkpoint(Path("bare.ckpt"), weights_only=True)["global_step"] == 2
    flip_a_bit_in_a_weight(path)
    with pytest.raises(CheckpointError, match="checksum"):
        read_checkpoint(path, weights_only=True)


@pytest.mark.filterwarnings("error:Resuming")
def test_the_committed_file_of_format_1_resumes_to_the_end_of_its_run():
    """Never write `format_1.ckpt` again: it stands for the files that users have."""
    seed_everything(0, verbose=False)
    whole, resumed, flags = Noisy(), Noisy(), {"max_epochs": 2, "accumulate_grad_batches": 2}
    trainer(**flags).fit(whole)
    trainer(**flags).fit(resumed, ckpt_path=Path(__file__).with_name("format_1.ckpt"))
    assert [event[:3] for event in resumed.events[:1]] == [("train", 1, 1)]
    # Close and not equal, since another machine rounds the first five steps otherwise.
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=1e-4, atol=1e-4)
    assert resumed.events[-1][1:3] == pytest.approx(whole.events[-1][1:3], rel=1e-3)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match=r"absent\.ckpt"):
        trainer().fit(Regression(), Sized(1), ckpt_path="absent.ckpt")


def test_arbitrary_objects_load_only_on_request():
    path = saved(module(on_save_checkpoint=lambda self, checkpoint: checkpoint.update(ratio=Fraction(1, 3))))
    with pytest.raises(CheckpointError, match="weights_only=False"):
        trainer().predict(Regression(), Sized(1), ckpt_path=path)
    assert len(trainer().predict(Regression(), Sized(1), ckpt_path=path, weights_only=False)) == 1


def test_a_failed_save_leaves_the_earlier_file_whole():
    path = saved()
    before = path.read_bytes()
    with pytest.raises(TypeError, match="pickle"):
        saved(module(on_save_checkpoint=lambda self, checkpoint: checkpoint.update(lazy=(each for each in ()))))
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_a_parameter_group_that_training_added():
    def add_group(self):
        self.trainer.optimizers[0].add_param_group({"params": [torch.zeros(1, requires_grad=True)]})

    path = saved(module(on_train_start=add_group))
    with pytest.raises(CheckpointError, match=r"saved\.ckpt does not fit the optimizers.*parameter group"):
        trainer(max_epochs=2).fit(Regression(), Sized(2), ckpt_path=path)


def fit_with_two_savers(folder, epochs, path=None):
    """The second epoch scores best."""
    latest, best = ModelCheckpoint(folder, "latest", save_last=True), ModelCheckpoint(folder, monitor="score")
    fitted = trainer(max_epochs=epochs, callbacks=[latest, best], enable_checkpointing=True)
    model = module(on_train_epoch_end=lambda self: self.log("score", abs(self.current_epoch - 1.0)))
    fitted.fit(model, Sized(1), ckpt_path=path)
    assert fitted.checkpoint_callbacks == [latest, best]
    return best


def test_the_file_to_resume_from_holds_the_ranking_of_a_saver_that_is_given_later():
    first = fit_with_two_savers("kept", 2)
    assert fit_with_two_savers("kept", 3, "last").best_k_models == {first.best_model_path: 0}


def test_a_ranking_that_stays_behind_in_another_folder_is_pointed_out():
    first = fit_with_two_savers("old", 2)
    with pytest.warns(UserWarning, match="ranks 'score' afresh in .*new.*`dirpath='.*old'`"):
        assert fit_with_two_savers("new", 3, "old/last.ckpt").best_model_score == 1
    assert Path(first.best_model_path).exists()
