"""With shuffling, augmentation, dropout and a scheduler, a resumed run equals the uninterrupted one bit for bit."""

import random
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, SumMetric

from reference_trainer import Callback, seed_everything
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Sized, batch, module
from tests.trainer.noisy import LOADERS, WITH_WORKERS, Noisy, Samples, draw, shuffled

pytestmark = pytest.mark.filterwarnings("error:Resuming", "ignore:.*set_vital", "ignore:This DataLoader will create")

HOOKS = ["on_train_epoch_start", "on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end"]


class Saver(Callback):
    """Saves in each call of `hooks`, and keeps each path with the number of events that came before it."""

    _reads_epoch_metrics = True  # After the module, as `ModelCheckpoint` is.

    def __init__(self, hooks, folder="."):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.saved = []
        for hook in hooks:
            setattr(self, hook, self.save)

    def save(self, trainer, module, *args):
        if not trainer.sanity_checking:
            self.saved.append((self.folder / f"{len(self.saved)}.ckpt", len(getattr(module, "events", ()))))
            trainer.save_checkpoint(self.saved[-1][0])


def run(model, path=None, seed=0, hooks=(), **flags):
    seed_everything(seed, verbose=False)
    saver = Saver(hooks)
    trainer(**{"max_epochs": 2, "callbacks": saver, **flags}).fit(model, ckpt_path=path)
    if isinstance(loader := model.trainer.train_dataloader, StatefulDataLoader):
        loader._iterator = None  # Its workers stop at once now, and slowly in the garbage collector.
    return model, saver.saved


def check(whole, new_model, path, done, **options):
    resumed, saved = run(new_model(), path, seed=1, **options)
    assert resumed.events == whole.events[done:], path.name
    assert weights(resumed) == weights(whole), path.name
    return saved


@pytest.mark.parametrize("kind", LOADERS)
def test_from_every_batch_and_epoch(kind):
    whole, saved = run(Noisy(LOADERS[kind]), hooks=["on_train_batch_end", "on_train_epoch_end"])
    assert len(saved) >= 10
    for path, done in saved:
        check(whole, lambda: Noisy(LOADERS[kind]), path, done)


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_with_workers(kind):
    warnings.filterwarnings("ignore", "Resuming.*inside persistent workers")

    def new_model():
        return Noisy(WITH_WORKERS[kind], val=WITH_WORKERS["persistent workers"])

    whole, saved = run(new_model(), hooks=["on_train_batch_end", "on_train_epoch_end"])
    for path, done in (saved[1], saved[4], saved[6]):  # Inside the first epoch, at its end, and inside the second.
        check(whole, new_model, path, done)


def test_with_persistent_workers_that_outlive_a_reload():
    warnings.filterwarnings("ignore", "Resuming.*inside persistent workers")

    def new_model():
        model = Noisy(lambda: model.training_loader, val=lambda: model.validation_loader)
        model.training_loader = WITH_WORKERS["persistent workers"]()
        model.validation_loader = WITH_WORKERS["persistent workers"]()
        return model

    flags = {"reload_dataloaders_every_n_epochs": 1}
    whole, saved = run(new_model(), hooks=["on_train_batch_end", "on_train_epoch_end"], **flags)
    for path, done in (saved[1], saved[4], saved[6]):
        check(whole, new_model, path, done, **flags)


FLAGS = st.fixed_dictionaries(
    {
        "accumulate_grad_batches": st.integers(1, 3),
        "val_check_interval": st.sampled_from([None, 1, 3]),
        "check_val_every_n_epoch": st.sampled_from([1, 2]),
        "limit_train_batches": st.sampled_from([None, 3]),
        "prefetch_batches": st.sampled_from([None, 1, 2]),
        "reload_dataloaders_every_n_epochs": st.integers(0, 2),
        "num_sanity_val_steps": st.sampled_from([0, 1]),
        "gradient_clip_val": st.sampled_from([None, 0.1]),
        "max_epochs": st.just(3),
    }
)


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(list(LOADERS)), FLAGS, st.sampled_from(HOOKS), st.sampled_from(HOOKS), st.data())
def test_interrupted_twice_under_drawn_flags(kind, flags, first, second, data):
    def new_model():
        return Noisy(LOADERS[kind], val=lambda: DataLoader(Samples(2), shuffle=True))

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        whole, saved = run(new_model(), hooks=[first], **flags)
        path, done = data.draw(st.sampled_from(saved))
        if saved_again := check(whole, new_model, path, done, hooks=[second], **flags):
            path, more = data.draw(st.sampled_from(saved_again))
            check(whole, new_model, path, done + more, **flags)


def test_saving_changes_nothing():
    assert run(Noisy(), hooks=HOOKS)[0].events == run(Noisy())[0].events


@pytest.mark.parametrize("cut", [{"max_steps": 2}, {"max_epochs": 1}], ids=str)
def test_what_is_drawn_between_the_fit_and_the_save_does_not_count(cut):
    whole, _ = run(Noisy())
    head, _ = run(Noisy(), **cut)
    draw()
    head.trainer.validate(head, verbose=False)
    head.trainer.save_checkpoint("cut.ckpt")
    tail, _ = run(Noisy(), "cut.ckpt", seed=1)
    assert weights(tail) == weights(whole)
    means = [[event[1:3] for event in model.events if event[0] == "epoch"] for model in (whole, tail)]
    assert means[1] == means[0][cut.get("max_epochs", 0) :]


def test_gradients_that_a_manual_step_accumulates():
    class Manual(Noisy):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    whole, saved = run(Manual(), hooks=["on_train_batch_end", "on_train_epoch_end"])
    for path, done in (saved[0], saved[4]):
        check(whole, Manual, path, done)


def test_a_step_that_pulls_its_own_batches():
    class SelfFed(Noisy):
        def training_step(self, dataloader_iter, batch_idx):
            self.events.append((draw(), (batch := next(dataloader_iter))[0].tolist()))
            return self.loss(batch)

        on_train_epoch_end = None

    whole, saved = run(SelfFed(), hooks=["on_validation_end"], val_check_interval=2)
    assert len(saved) == 4
    for path, done in saved:
        check(whole, SelfFed, path, done, val_check_interval=2)


class Staged(Noisy):
    """Starts with a frozen layer, and changes its mind when the second epoch begins."""

    def on_train_start(self):
        self.net[0].requires_grad_(False)
        self.mean.reset()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            self.net.eval()
            self.trainer.accumulate_grad_batches = 2


def test_what_an_epochs_start_has_switched_outlasts_the_start_of_training():
    hooks = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"]
    whole, saved = run(Staged(), hooks=hooks, max_epochs=3)
    for path, done in saved[:-1]:
        again = check(whole, Staged, path, done, hooks=["on_train_batch_end"], max_epochs=3)
        if path == saved[7][0]:
            check(whole, Staged, again[0][0], done + again[0][1], max_epochs=3)


def test_a_module_that_is_frozen_only_for_the_save_is_trained_on():
    head, _ = run(Noisy(), max_epochs=1)
    head.freeze()
    head.trainer.save_checkpoint("frozen.ckpt")
    assert weights(run(Noisy(), "frozen.ckpt")[0]) == weights(run(Noisy())[0])


def test_a_persistent_metric_object_adds_up_across_epochs():
    class Lifelong(Noisy):
        def __init__(self):
            super().__init__()
            self.steps = SumMetric()
            self.steps.persistent(True)

        def on_train_batch_start(self, batch, batch_idx):
            self.steps.update(1)

    _, saved = run(Lifelong(), hooks=["on_train_epoch_end"])
    assert run(Lifelong(), saved[0][0])[0].steps.compute() == 8


class Restarting(Noisy):
    def on_train_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


def test_an_optimizer_that_every_start_of_training_replaces_gets_the_saved_state():
    whole, saved = run(Restarting(), hooks=["on_train_batch_end"])
    check(whole, Restarting, *saved[2])


def test_an_optimizer_that_only_the_resumed_run_replaces_is_pointed_out():
    _, saved = run(Noisy(), hooks=["on_train_epoch_end"])
    with pytest.warns(UserWarning, match="Resuming may not be exact: `on_train_start` has replaced an optimizer"):
        run(Restarting(), saved[0][0])


class PrivatelyDrawn(Sized):
    def __init__(self):
        super().__init__(8)
        self.draw = random.SystemRandom().random  # It has no state to save.

    def _batches(self):
        # Of a few fixed batches, the same one would now and then come first again.
        return ((torch.tensor([[self.draw() for _ in range(3)]]), torch.zeros(1, 1)) for _ in range(8))


class ShuffleBuffer(IterableDataset):
    """Its order depends on what the steps draw between its own draws."""

    def __iter__(self):
        left = list(range(64))
        while left:
            yield Samples(augmented=False)[left.pop(torch.randint(len(left), ()))]


@pytest.mark.parametrize(
    ("train", "hook", "reason"),
    [
        (PrivatelyDrawn, "on_train_batch_end", "does not give the batches that it gave before"),
        (
            lambda: DataLoader(ShuffleBuffer(), batch_size=4),
            "on_train_batch_end",
            "does not give the batches that it gave before",
        ),
        (
            lambda: map(batch, range(99)),
            "on_train_epoch_end",
            "reads from an iterator, which earlier epochs had moved on",
        ),
        (shuffled, "on_after_backward", "in the middle of a batch"),
        (WITH_WORKERS["persistent workers"], "on_train_epoch_end", "inside persistent workers"),
    ],
)
def test_where_it_cannot_be_exact_a_warning_says_why(train, hook, reason):
    _, saved = run(Noisy(train), hooks=[hook], limit_train_batches=8)
    with pytest.warns(UserWarning, match=f"Resuming may not be exact: .*{reason}"):
        run(Noisy(train), saved[-2 if hook == "on_train_epoch_end" else -3][0], limit_train_batches=8)


def test_a_checkpoint_without_random_state_says_so():
    forgetful = module(on_save_checkpoint=lambda self, checkpoint: checkpoint["loops"].pop("hookspec"))
    first = trainer()
    first.fit(forgetful, Sized(1))
    first.save_checkpoint("saved.ckpt")
    with pytest.warns(UserWarning, match="has no random state"):
        trainer(max_epochs=2).fit(Regression(), Sized(1), ckpt_path="saved.ckpt")


def test_a_metric_object_that_keeps_tensors_with_a_graph():
    def training_step(self, batch):
        self.kept.value.append(loss := self.loss(batch))
        self.kept.update(1.0)
        return loss

    whole, resumed = (module(training_step=training_step) for _ in range(2))
    whole.kept, resumed.kept = CatMetric(), CatMetric()
    trainer(callbacks=(saver := Saver(["on_train_batch_end"]))).fit(whole, Sized(3))
    trainer().fit(resumed, Sized(3), ckpt_path=saver.saved[1][0])
    assert resumed.kept.compute().tolist() == whole.kept.compute().tolist()
