"""A resumed run does what the uninterrupted run did next."""

from itertools import product

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Recorder, Sized, Unsized, callback, module, number_of

pytestmark = pytest.mark.filterwarnings(
    "error:Resuming", "ignore:Resuming.*middle of a batch", "ignore:ReduceLROnPlateau monitors"
)

SAVE_IN = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_after_backward",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
]


class Scheduled(Regression):
    """Has a scheduler of each kind. The plateau ones never see an improvement, so every step of theirs shows."""

    def __init__(self):
        super().__init__()
        self.events = []

    def training_step(self, batch, batch_idx):
        self.events.append(("train", self.current_epoch, self.global_step, batch_idx, number_of(batch)))
        return self.loss(batch)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.events.append(("validate", self.current_epoch, self.global_step))
        self.log("flat", 1.0)

    def lr_scheduler_step(self, scheduler, metric):
        self.events.append(("schedule", self.lr_schedulers().index(scheduler)))
        super().lr_scheduler_step(scheduler, metric)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedulers = []
        for interval in ("step", "epoch"):
            plateau = ReduceLROnPlateau(optimizer, factor=0.8, patience=0)
            schedulers.append({"scheduler": StepLR(optimizer, 1, 0.9), "interval": interval})
            schedulers.append({"scheduler": plateau, "interval": interval, "monitor": "flat", "strict": False})
        return [optimizer], schedulers


class SelfFed(Scheduled):
    def training_step(self, dataloader_iter, batch_idx):
        return super().training_step(next(dataloader_iter), batch_idx)


SETUPS = {
    "sized": (Scheduled, lambda: Sized(3), {}),
    "unsized": (Scheduled, lambda: Unsized(3), {}),
    "overstated": (Scheduled, lambda: Sized(3, claims=4), {}),
    "limited": (Scheduled, lambda: Unsized(9), {"limit_train_batches": 3}),
    "validating mid-epoch": (Scheduled, lambda: Sized(4), {"val_check_interval": 2}),
    "validating across epochs": (
        Scheduled,
        lambda: Sized(3),
        {"val_check_interval": 2, "check_val_every_n_epoch": None},
    ),
    "dataloader_iter": (SelfFed, lambda: Sized(3), {}),
    "dataloader_iter, unsized": (SelfFed, lambda: Unsized(3), {}),
}


@pytest.mark.parametrize("hook", SAVE_IN)
@pytest.mark.parametrize("setup", SETUPS)
def test_from_every_call_of_a_hook(setup, hook):
    kind, train, flags = SETUPS[setup]
    whole, saved_after = kind(), []

    def save(self, trainer, *args):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(f"{len(saved_after)}.ckpt")
            saved_after.append(len(whole.events) - (hook == "on_after_backward"))  # That batch is trained again.

    trainer(max_epochs=2, callbacks=callback(**{hook: save}), **flags).fit(whole, train(), Sized(1))
    assert saved_after
    for number, done in enumerate(saved_after):
        resumed, loader = kind(), train()
        fitted = trainer(max_epochs=2, **flags)
        fitted.fit(resumed, loader, Sized(1), ckpt_path=f"{number}.ckpt")
        assert resumed.events == whole.events[done:], f"checkpoint {number}"
        assert weights(resumed) == weights(whole), f"checkpoint {number}"
        assert fitted.current_epoch == 2


def whole_head_and_tail(setup, cut):
    kind, train, flags = SETUPS[setup]
    whole, head, tail = kind(), kind(), kind()
    trainer(max_epochs=3, **flags).fit(whole, train(), Sized(1))
    first = trainer(**cut, **flags)
    first.fit(head, train(), Sized(1))
    first.save_checkpoint("cut.ckpt")
    trainer(max_epochs=3, **flags).fit(tail, train(), Sized(1), ckpt_path="cut.ckpt")
    return whole, head, tail


CUTS = [{"max_epochs": 1}, *({"max_steps": steps} for steps in range(1, 5))]
UNSEEN_END = ("unsized", {"max_steps": 3})


@pytest.mark.parametrize(("setup", "cut"), [each for each in product(SETUPS, CUTS) if each != UNSEEN_END], ids=str)
def test_from_a_finished_fit(setup, cut):
    whole, head, tail = whole_head_and_tail(setup, cut)
    assert head.events + tail.events == whole.events
    assert weights(tail) == weights(whole)


def test_a_step_limit_that_hides_the_end_of_the_data_leaves_the_epochs_end_to_the_resumed_run():
    whole, head, tail = whole_head_and_tail(*UNSEEN_END)
    step_plateau, epoch_scheduler, validation = ("schedule", 1), ("schedule", 2), ("validate", 0, 3)
    assert tail.events[:2] == [epoch_scheduler, validation]
    # The last batch's plateau step came ahead of the first validation, so it had no metric to act on.
    whole.events.remove(step_plateau)
    assert head.events + tail.events == whole.events


def save_after(model, *loaders, **flags):
    first = trainer(**flags)
    first.fit(model, *loaders)
    first.save_checkpoint("saved.ckpt")
    return "saved.ckpt"


def test_a_loader_is_started_once_for_each_epoch_that_is_left():
    loader = Sized(3)
    trainer(max_epochs=3).fit(Regression(), loader, ckpt_path=save_after(Regression(), Sized(3)))
    assert (loader.passes, loader.pulled) == (2, 6)


def test_between_accumulation_windows_nothing_is_lost():
    whole, resumed = Regression(), Regression()
    trainer(max_epochs=2, accumulate_grad_batches=2).fit(whole, Sized(5))
    path = save_after(Regression(), Sized(5), max_steps=4, accumulate_grad_batches=2)
    trainer(max_epochs=2, accumulate_grad_batches=2).fit(resumed, Sized(5), ckpt_path=path)
    assert weights(resumed) == weights(whole)


def test_inside_an_accumulation_window_the_gradients_are_kept_or_their_loss_is_announced():
    def save(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 0:
            trainer.save_checkpoint("saved.ckpt")

    whole, resumed = Regression(), Regression()
    trainer(accumulate_grad_batches=2, callbacks=callback(on_train_batch_end=save)).fit(whole, Sized(4))
    trainer(accumulate_grad_batches=2).fit(resumed, Sized(4), ckpt_path="saved.ckpt")
    assert weights(resumed) == weights(whole)
    with pytest.warns(UserWarning, match="lacks the gradients"):
        trainer(accumulate_grad_batches=2).fit(
            Regression(), Sized(4), ckpt_path=save_after(whole, Sized(4), max_steps=1)
        )


def logging_the_index(reduce_fx):
    def training_step(self, batch, batch_idx):
        self.log("index", batch_idx, on_step=False, on_epoch=True, reduce_fx=reduce_fx)
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": ReduceLROnPlateau(optimizer), "monitor": "index"}

    return module(training_step=training_step, configure_optimizers=configure_optimizers)


@pytest.mark.parametrize(
    ("step", "before", "after", "expected"),
    [(2, torch.mean, torch.mean, 1.5), (4, "mean", "mean", 1.5), (3, "sum", "sum", 6), (2, "mean", "sum", 5)],
)
def test_an_epoch_metric_includes_the_batches_before_the_checkpoint(step, before, after, expected):
    saver = callback(on_validation_end=lambda self, trainer, _: trainer.save_checkpoint(f"{trainer.global_step}.ckpt"))
    trainer(callbacks=saver, val_check_interval=1).fit(logging_the_index(before), Sized(4), Sized(1))
    resumed = logging_the_index(after)
    trainer().fit(resumed, Sized(4), ckpt_path=f"{step}.ckpt")
    assert resumed.lr_schedulers().best == expected


def test_an_epoch_that_had_no_batch_yet_is_announced_again():
    saver = callback(on_train_epoch_start=lambda self, trainer, module: trainer.save_checkpoint("saved.ckpt"))
    trainer(max_epochs=2, callbacks=saver).fit(Regression(), Sized(1))
    started = []
    model = module(on_train_epoch_start=lambda self: started.append(self.current_epoch))
    trainer(max_epochs=3).fit(model, Sized(1), ckpt_path="saved.ckpt")
    assert started == [1, 2]


def test_from_a_checkpoint_saved_when_the_last_batch_failed():
    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            raise torch.cuda.OutOfMemoryError
        return self.loss(batch)

    saver = callback(on_exception=lambda self, trainer, *args: trainer.save_checkpoint("saved.ckpt"))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        trainer(callbacks=saver).fit(module(training_step=training_step), Sized(3))
    resumed = Recorder()
    trainer().fit(resumed, Sized(3), ckpt_path="saved.ckpt")
    assert resumed.trained == [(2, 2)]


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("done", [1, 2, 3, 4])
def test_loaders_are_reloaded_in_the_same_epochs(done, estimates):
    class Reloading(Regression):
        def __init__(self):
            super().__init__()
            self.loaded = {"train": [], "val": []}

        def train_dataloader(self):
            self.loaded["train"].append(self.current_epoch)
            return Sized(1)

        def val_dataloader(self):
            self.loaded["val"].append(self.current_epoch)
            return Sized(1)

        def configure_optimizers(self):
            if estimates:
                assert self.trainer.estimated_stepping_batches == self.trainer.max_epochs
                self.loaded["train"].clear()
            return super().configure_optimizers()

    flags, resumed = {"reload_dataloaders_every_n_epochs": 3}, Reloading()
    trainer(max_epochs=7, **flags).fit(resumed, ckpt_path=save_after(Reloading(), max_epochs=done, **flags))
    expected = [done, *(epoch for epoch in (3, 6) if epoch > done)]
    assert resumed.loaded == {"train": expected, "val": expected}
