"""A training loader with `state_dict` and `load_state_dict` resumes from its state, and skips nothing."""

import pytest
import torch

from reference_trainer import CombinedLoader
from tests.programs import Regression, trainer
from tests.trainer.helpers import Recorder, Sized, Unsized, batch, callback, number_of

pytestmark = pytest.mark.filterwarnings("error:Resuming", "ignore:Resuming.*middle of a batch")


class Resumable:
    """Each pass starts from the first batch, except the one after `load_state_dict`."""

    def __init__(self, count):
        self.count = count
        self.state = {"position": 0}
        self.start = 0
        self.pulled = 0

    def __iter__(self):
        self.state["position"], self.start = self.start, 0
        return self._batches()

    def _batches(self):
        while self.state["position"] < self.count:
            self.state["position"] += 1
            self.pulled += 1
            yield batch(self.state["position"] - 1)

    def state_dict(self):
        return self.state  # Not a copy, as is usual in torch.

    def load_state_dict(self, state):
        self.start = state["position"]


class SizedResumable(Resumable):
    def __len__(self):
        return self.count


class Stream(Resumable):
    """Each pass goes on where the last one stopped."""

    def __iter__(self):
        return self._batches()

    def load_state_dict(self, state):
        self.state = state


class Numbers(Regression):
    def __init__(self):
        super().__init__()
        self.trained = []

    def training_step(self, batch, batch_idx):
        parts = batch if isinstance(batch, list) else [batch]
        self.trained.append((self.current_epoch, batch_idx, [part and number_of(part) for part in parts]))
        return sum(self.loss(part) for part in parts if part)


class SelfFedNumbers(Numbers):
    def training_step(self, dataloader_iter, batch_idx):
        return super().training_step([next(dataloader_iter), next(dataloader_iter)], batch_idx)


def combined(mode, *members):
    return lambda: CombinedLoader([kind(count) for kind, count in members], mode)


SETUPS = {
    "sized": (Numbers, lambda: SizedResumable(3), {}),
    "unsized": (Numbers, lambda: Resumable(3), {}),
    "far lookahead": (Numbers, lambda: SizedResumable(4), {"prefetch_batches": 3}),
    "stream": (Numbers, lambda: Stream(60), {"limit_train_batches": 3}),
    "dataloader_iter": (SelfFedNumbers, lambda: Resumable(4), {}),
    "min_size": (Numbers, combined("min_size", (SizedResumable, 3), (Stream, 60)), {"limit_train_batches": 3}),
    "max_size": (Numbers, combined("max_size", (Resumable, 2), (Resumable, 4)), {}),
    "max_size_cycle": (Numbers, combined("max_size_cycle", (SizedResumable, 2), (SizedResumable, 4)), {}),
}
# In these an epoch ends with one loader partway through a pass.
CUT_SHORT = {
    "limited": (Numbers, lambda: SizedResumable(9), {"limit_train_batches": 3}),
    "max_size_cycle, unsized": (Numbers, combined("max_size_cycle", (Resumable, 2), (Resumable, 4)), {}),
    "uneven cycle": (Numbers, combined("max_size_cycle", (SizedResumable, 2), (SizedResumable, 3)), {}),
    "uneven cycle, unsized": (Numbers, combined("max_size_cycle", (Resumable, 3), (Resumable, 2)), {}),
}


def check_every_checkpoint(kind, train, flags, hook):
    whole, saved_after = kind(), []

    def save(self, trainer, *args):
        trainer.save_checkpoint(f"{len(saved_after)}.ckpt")
        saved_after.append(len(whole.trained))

    trainer(max_epochs=2, callbacks=callback(**{hook: save}), **flags).fit(whole, train())
    assert saved_after
    for number, done in enumerate(saved_after):
        resumed = kind()
        trainer(max_epochs=2, **flags).fit(resumed, train(), ckpt_path=f"{number}.ckpt")
        assert resumed.trained == whole.trained[done:], f"checkpoint {number}"


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"]
)
@pytest.mark.parametrize("setup", SETUPS)
def test_from_every_call_of_a_hook(setup, hook):
    check_every_checkpoint(*SETUPS[setup], hook)


@pytest.mark.parametrize("setup", CUT_SHORT)
def test_inside_an_epoch_that_cuts_a_pass_short(setup):
    check_every_checkpoint(*CUT_SHORT[setup], "on_train_batch_end")


def test_after_such_an_epoch_the_loader_goes_on_from_its_state():
    first, resumed = trainer(limit_train_batches=2), Recorder()
    first.fit(Regression(), SizedResumable(9))
    first.save_checkpoint("saved.ckpt")
    with pytest.warns(UserWarning, match="ended partway through a loader"):
        trainer(max_epochs=3, limit_train_batches=2).fit(resumed, SizedResumable(9), ckpt_path="saved.ckpt")
    assert resumed.trained == [(0, 2), (1, 3), (0, 0), (1, 1)]


@pytest.mark.parametrize("stateless", [(Sized, 3), (Unsized, 5)])
def test_a_member_without_state_is_skipped_forward(stateless):
    train = combined("max_size_cycle", stateless, (SizedResumable, 4))
    with pytest.warns(UserWarning, match="only some of the loaders have state"):
        check_every_checkpoint(Numbers, train, {}, "on_train_batch_end")


@pytest.fixture
def two_steps_in():
    first = trainer(max_steps=2, prefetch_batches=2)
    first.fit(Regression(), SizedResumable(4))
    first.validate(dataloaders=Sized(1), verbose=False)
    first.save_checkpoint("saved.ckpt")
    return "saved.ckpt"


@pytest.mark.parametrize("estimates", [False, True])
def test_only_the_remaining_batches_are_pulled(two_steps_in, estimates):
    class Estimating(Recorder):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 4
            return super().configure_optimizers()

    model, loader = Estimating() if estimates else Recorder(), SizedResumable(4)
    trainer().fit(model, loader, ckpt_path=two_steps_in)
    assert (model.trained, loader.pulled) == ([(2, 2), (3, 3)], 2)


def test_saving_again_before_the_first_pull_keeps_the_state(two_steps_in):
    saver = callback(on_train_start=lambda self, trainer, module: trainer.save_checkpoint("again.ckpt"))
    trainer(callbacks=saver).fit(Regression(), SizedResumable(4), ckpt_path=two_steps_in)
    assert torch.load("again.ckpt")["loops"]["hookspec"]["train_loader_state"]["states"] == {0: {"position": 2}}


def test_a_loader_that_can_no_longer_take_its_state(two_steps_in):
    model = Recorder()
    with pytest.warns(UserWarning, match="no `load_state_dict` now"):
        trainer().fit(model, Sized(4), ckpt_path=two_steps_in)
    assert model.trained == [(2, 2), (3, 3)]
