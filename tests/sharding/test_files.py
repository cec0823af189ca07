"""A sharded checkpoint is whole or is not there, and one that has been damaged since is refused by name."""

import os
import resource
import shutil
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import fsspec
import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.dirfs import DirFileSystem

from reference_trainer._base.errors import CheckpointError
from reference_trainer._checkpoint_io.files import open_file, read_checkpoint
from reference_trainer._checkpoint_io.mapped import MappedFile
from reference_trainer._distributed import mail
from reference_trainer._distributed.sharding.saving import ShardedSave
from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.plugins import AsyncCheckpointIO, TorchCheckpointIO
from reference_trainer.utilities import consolidate_checkpoint
from tests.distributed.forks import caught, on_ranks, rank
from tests.sharding.programs import Network, alone, assert_close, assert_equal, by_data, fitted, fsdp, sharded
from tests.sharding.programs import whole_weights as weights_of


def saved_weights(path):
    return dict(read_checkpoint(path, weights_only=None)["state_dict"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A checkpoint of two ranks from inside an accumulation window, and its weights."""
    path = tmp_path_factory.mktemp("sharded") / "saved.ckpt"

    class Saving(Network):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.save_checkpoint(path)
                self.saved = weights_of(self)

    def work():
        sharded(fsdp(state_dict_type="sharded"), max_epochs=1, accumulate_grad_batches=2).fit(model := Saving())
        return model.saved

    return path, on_ranks(work)[0]


@pytest.fixture
def copy(original):
    return Path(shutil.copytree(original[0], "saved.ckpt"))


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_each_rank_writes_its_own_part_in_torchs_format(original):
    path, weights = original
    names = [file.name for file in files_of(path)]
    assert names == ["checkpoint.pt", ".metadata", "__0_0.distcp", "__1_0.distcp", "rank-0.pt", "rank-1.pt"]
    assert os.listdir(path.parent) == ["saved.ckpt"]
    assert_equal(saved_weights(path), weights)
    by_torch = {"state_dict.blocks.0.up.weight": torch.empty(8, 5)}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(by_torch, checkpoint_id=files_of(path)[1].parent)
    assert_equal(by_torch["state_dict.blocks.0.up.weight"], weights["blocks.0.up.weight"])


@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_file_that_is_missing_or_short_is_named(copy, number, damage):
    file = files_of(copy)[number]
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(CheckpointError, match=r"saved\.ckpt.* is (incomplete|damaged)") as error:
        Network.load_from_checkpoint(copy)
    assert file.name in str(error.value)


def test_a_wrong_bit_in_one_ranks_part_stops_all_ranks_before_anything_is_loaded(copy, original):
    file = files_of(copy)[3]
    content = bytearray(file.read_bytes())
    content[content.index(original[1]["blocks.0.up.weight"][-1].numpy().tobytes())] ^= 1
    file.write_bytes(content)

    def work():
        model = Network()
        error = caught(sharded(by_data()).validate, model, ckpt_path=copy)
        return error, model.first.weight.detach()

    for error, weight in on_ranks(work):
        assert f"saved.ckpt is damaged: a checksum in {file} is wrong" in error
        assert_equal(weight, Network().first.weight.detach())


def test_a_damaged_last_is_refused_and_not_passed_over(copy):
    Path("job").mkdir()
    (copy.rename("job/last.ckpt") / "checkpoint.pt").unlink()
    with pytest.raises(CheckpointError, match=r"last\.ckpt is incomplete"):
        alone(callbacks=ModelCheckpoint("job"), enable_checkpointing=True).fit(Network(), ckpt_path="last")


def test_a_later_format_the_head_alone_and_lightnings_folder_are_refused(copy):
    with pytest.raises(CheckpointError, match="only the head of a sharded checkpoint"):
        Network.load_from_checkpoint(copy / "checkpoint.pt")
    head = torch.load(copy / "checkpoint.pt", weights_only=False)
    head["hookspec_shards"]["format"] = 2
    torch.save(head, copy / "checkpoint.pt")
    with pytest.raises(CheckpointError, match="has sharded format 2, and this release reads up to 1"):
        Network.load_from_checkpoint(copy)
    Path("theirs").mkdir()
    Path("theirs/meta.pt").touch()
    with pytest.raises(CheckpointError, match="one of Lightning's sharded checkpoints"):
        Network.load_from_checkpoint("theirs")


def test_consolidating_overwrites_nothing(copy, capsys):
    Path("taken").write_text("mine")
    for arguments, message in ((["saved.ckpt", "--output_file=taken"], "exists already"), (["nowhere"], "no check")):
        with pytest.raises(SystemExit, match="1"):
            consolidate_checkpoint.main(arguments)
        assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["saved.ckpt", "taken"]
    assert Path("taken").read_text() == "mine"


def test_every_moment_of_a_save_has_the_old_checkpoint_or_the_new_one():
    """Before each call that changes a file, the first rank copies the folder: what a kill there would leave."""
    changes = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "shutil.move"}
    moments = []

    def copy_folder(event, arguments):
        if event in changes and moments and moments[-1] is not None:
            number = len(moments)
            moments.append(None)
            os.spawnlp(os.P_WAIT, "cp", "cp", "-a", "job", f"moment-{number:03}")
            moments[-1] = number

    def work():
        Path("job").mkdir(exist_ok=True)
        running, model = sharded(by_data(), max_epochs=1), Network()
        states = [fitted(running, model)]
        running.save_checkpoint("warm-up.ckpt")
        if rank() == 0:
            sys.addaudithook(copy_folder)
            moments.append(0)
        for is_sharded in (True, True, False, True):  # The first, over its own kind, and each kind over the other.
            running.strategy.saves_shards = is_sharded
            running.save_checkpoint("job/last.ckpt")
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter += 1
            states.append(weights_of(model))
        moments.append(None)
        return states

    states = on_ranks(work)[0]
    seen = []
    for folder in [*sorted(Path().glob("moment-*")), Path("job")]:
        found = [saved_weights(path) for path in ModelCheckpoint(folder).last_checkpoints()]
        numbers = [number for weights in found for number, state in enumerate(states) if is_same(weights, state)]
        assert len(numbers) == len(found) == len(list(folder.glob("[!.]*")))
        seen.append(max(numbers, default=-1))
    assert seen == sorted(seen)
    assert set(seen) == {-1, 0, 1, 2, 3}
    assert len(seen) > 40
    assert os.listdir("job") == ["last.ckpt"]
    assert len(os.listdir("job/last.ckpt")) == 2


def is_same(weights, state):
    return all(torch.equal(weights[name], state[name]) for name in state)


def test_a_rank_that_is_killed_in_a_save_leaves_the_old_one_and_the_next_save_clears_up():
    def work(is_killed):
        running, model = sharded(by_data(), max_epochs=1), Network()
        weights = fitted(running, model)
        running.save_checkpoint("job/last.ckpt")
        with torch.no_grad():
            model.blocks[0].up.weight += 1
        if is_killed:
            written = ShardedSave._write_own_files
            ShardedSave._write_own_files = lambda save: (written(save), os.kill(os.getpid(), signal.SIGKILL))
            running.save_checkpoint("job/last.ckpt")
        return weights

    assert on_ranks(lambda: work(True), dying=(0, 1)) == [-signal.SIGKILL] * 2
    assert len(os.listdir("job")) > 1
    left = saved_weights(Path("job/last.ckpt"))
    assert_equal(left, on_ranks(lambda: work(False))[0])
    assert os.listdir("job") == ["last.ckpt"]


@pytest.mark.parametrize("plugins", [None, AsyncCheckpointIO()], ids=["at once", "in the background"])
def test_a_rank_that_cannot_write_fails_the_save_and_keeps_the_old_one(plugins):
    def work():
        running, model = sharded(by_data(), max_epochs=1, plugins=plugins), Network()
        weights = fitted(running, model)
        running.save_checkpoint("job/last.ckpt")
        if rank() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with torch.no_grad():
            model.blocks[0].up.weight += 1
        return weights, caught(running.save_checkpoint, "job/last.ckpt")

    for weights, error in on_ranks(work):
        assert "Could not save rank 1's part of job/last.ckpt" in error
        assert "File too large" in error
        assert_equal(saved_weights(Path("job/last.ckpt")), weights)
    assert os.listdir("job") == ["last.ckpt"]


def test_a_rank_that_writes_gives_signs_of_life_and_a_dead_one_is_not_waited_for(monkeypatch):
    box = mail.Mail(store := torch.distributed.HashStore(), timedelta(minutes=30), lambda: False)

    def slow_rank():
        with box.working(1):
            while store.add("mail/signs/1", 0) < 2:
                threading.Event().wait(0.001)
            box.post("part", 1, "written")

    monkeypatch.setattr(mail, "SILENCE", 0.02)
    (writer := threading.Thread(target=slow_rank)).start()
    writer.join()
    assert box.collect("part", 1) == "written"
    with pytest.raises(TimeoutError, match="Rank 1 has given no sign of life"):
        box.collect("the next part", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists a process's mapped files.")
def test_what_has_been_read_of_a_single_file_is_given_back():
    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))

    torch.save(torch.ones(2**18), path := Path("one file.ckpt").resolve())
    tensor = open_file(path, weights_only=True)
    assert (tensor.sum(), resident() >= 2**20) == (2**18, True)
    MappedFile(path).release(tensor)
    assert (resident(), tensor.sum()) == (0, 2**18)


class Bucket(DirFileSystem):
    """A store with URLs that several processes share."""

    protocol = "bucket"

    def __init__(self, **options):
        super().__init__(os.path.abspath("bucket"), fsspec.filesystem("file"), skip_instance_cache=True)


PLACES = {
    "on a disk": ("job", True, None),
    "with a link": ("job", "link", None),
    "in the background": ("job", True, AsyncCheckpointIO()),
    "in a bucket": ("bucket://job", True, AsyncCheckpointIO()),
}


@pytest.mark.parametrize("place", PLACES)
def test_ranking_best_and_last(place):
    folder, save_last, plugins = PLACES[place]

    class Scored(Network):
        def on_validation_epoch_end(self):
            self.log("score", [3.0, 1.0, 4.0, 2.0, 5.0][self.current_epoch % 5])

    def start(epochs):
        saver = ModelCheckpoint(folder, "{epoch}", monitor="score", save_top_k=2, save_last=save_last)
        flags = {"callbacks": saver, "enable_checkpointing": True, "plugins": plugins, "limit_train_batches": 1}
        running, model = sharded(by_data(), max_epochs=epochs, **flags), Scored()
        return fitted(running, model, ckpt_path="last"), running, model

    def work():
        fsspec.register_implementation("bucket", Bucket, clobber=True)
        start(3)
        last, running, model = start(5)
        running.validate(model, ckpt_path="best", verbose=False)
        return last, weights_of(model)

    last, best = on_ranks(work)[1]
    local = Path(folder.replace("://", "/"))
    assert sorted(os.listdir(local)) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert [len(os.listdir(path)) for path in local.iterdir()] == [2, 2, 2]
    assert_close(best, fitted(alone(max_epochs=2, limit_train_batches=1), Network()))
    assert_close(last, fitted(alone(max_epochs=5, limit_train_batches=1), Network()))
    assert_equal(saved_weights(local / "last.ckpt"), last)


def test_removing_a_checkpoint_leaves_what_else_is_in_its_folder(copy):
    (copy / "notes.txt").write_text("mine")
    TorchCheckpointIO().remove_checkpoint(copy)
    assert os.listdir(copy) == ["notes.txt"]


def test_the_first_format_still_opens():
    """The folder is from two ranks, one batch into a window of two. It is never written again."""
    stored = Path(__file__).with_name("format_1.ckpt")
    assert_close(saved_weights(stored), fitted(alone(max_steps=1, accumulate_grad_batches=2), Network()))
    resumed = on_ranks(lambda: fitted(sharded(fsdp(), accumulate_grad_batches=2), Network(1), ckpt_path=stored))
    assert_close(resumed[0], fitted(alone(accumulate_grad_batches=2), Network()))
