"""What hooks change during a run is in its checkpoints: whole batches, trainability, modes and metrics."""

import os

import pytest
import torch
from torchmetrics import MaxMetric, MeanMetric, SumMetric
from torchmetrics.wrappers import MetricTracker, MinMaxMetric, Running

from reference_trainer import Callback, seed_everything
from reference_trainer.callbacks import EMAWeightAveraging, ModelCheckpoint
from tests.programs import Regression, trainer, weights, with_hooks
from tests.trainer.helpers import Sized, callback, module
from tests.trainer.noisy import Noisy
from tests.trainer.test_exact_resume import check, run

pytestmark = pytest.mark.filterwarnings("error:Resuming")
EVERYWHERE = ["on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_train_epoch_end"]
CLOSING = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"]


def check_weights(new_model, hooks=CLOSING, others=list, **flags):
    """Resume from every save, and once more from the first save of each resumed run."""

    def fit(path=None):
        seed_everything(0 if path is None else 1, verbose=False)
        paths = []

        def save(self, trainer, *_):
            if not trainer.sanity_checking:
                paths.append(f"{len(os.listdir())}.ckpt")
                trainer.save_checkpoint(paths[-1])

        model = new_model()
        callbacks = [callback(**dict.fromkeys(hooks, save)), *others()]
        trainer(callbacks=callbacks, **{"max_epochs": 2, **flags}).fit(model, ckpt_path=path)
        return weights(model), paths

    whole, paths = fit()
    assert len(paths) >= 2
    for path in paths:
        resumed, later = fit(path)
        assert resumed == whole, path
        assert not later or fit(later[0])[0] == whole, path
    return whole


def thaw(model):
    model.net[0].requires_grad_(True)


CHANGES = {
    "thaw": thaw,
    "freeze": lambda model: model.net[2].bias.requires_grad_(False),
    "eval": lambda model: model.net[1].eval(),
    "clip": lambda model: setattr(model.trainer, "gradient_clip_val", 0.01),
}
MOMENTS = {
    "on_train_start": 0,
    "on_train_batch_start": 1,
    "on_before_optimizer_step": 2,
    "on_train_batch_end": 2,
    "on_train_epoch_end": 4,
}


class Frozen(Noisy):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    on_train_epoch_end = None


@pytest.mark.parametrize(
    ("change", "hook"),
    [*((name, "on_train_batch_end") for name in CHANGES if name != "thaw"), *(("thaw", hook) for hook in MOMENTS)],
)
def test_a_change_comes_back_whichever_hook_made_it(change, hook):
    def act(self, *_):
        if self.global_step == MOMENTS[hook]:
            CHANGES[change](self)

    assert check_weights(with_hooks(Frozen, **{hook: act})) != weights(run(Frozen())[0])


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_a_program_can_resume_with_other_parts_frozen(hook):
    def freezing(layer):
        return module(**{hook: lambda self, *_: self.net[layer].requires_grad_(False)})

    (first := trainer()).fit(head := freezing(0), Sized(2))
    first.save_checkpoint("first.ckpt")
    trainer(max_epochs=2).fit(tail := freezing(2), Sized(2), ckpt_path="first.ckpt")
    assert weights(tail.net[2]) == weights(head.net[2])
    assert weights(tail.net[0]) != weights(head.net[0])


@pytest.mark.parametrize("as_group", [False, True])
def test_parameters_that_a_hook_gives_the_optimizer(as_group):
    class Growing(Frozen):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net[2].parameters(), lr=0.05)

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 2:
                thaw(self)
                if as_group:
                    self.optimizers().add_param_group({"params": self.net[0].parameters(), "lr": 0.01})
                else:
                    self.optimizers().param_groups[0]["params"].extend(self.net[0].parameters())

    check_weights(Growing)


def test_a_toggled_optimizer_is_no_freezing():
    class Toggling(Regression):
        automatic_optimization = False

        def training_step(self, batch):
            with self.toggled_optimizer(self.optimizers()[0]):
                self.trainer.save_checkpoint("inside.ckpt")
                self.optimizers()[0].step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[layer].parameters(), 0.1) for layer in (0, 2)]

    trainer().fit(Toggling(), Sized(1))
    with pytest.warns(UserWarning, match="middle of a batch"):
        trainer().fit(resumed := Toggling(), Sized(1), ckpt_path="inside.ckpt")
    assert all(parameter.requires_grad for parameter in resumed.parameters())


class WithTeacher(Noisy):
    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Linear(3, 4).requires_grad_(False)

    def follow(self, *_):
        if not self.trainer.sanity_checking:
            self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.3)

    on_train_epoch_end = None


@pytest.mark.parametrize(
    ("hook", "settings"),
    [
        ("on_train_batch_end", {"every_n_train_steps": 1}),
        ("on_validation_end", {"save_on_train_epoch_end": False}),
        ("on_train_epoch_end", {}),
    ],
)
def test_a_savers_file_holds_what_the_module_does_in_the_same_hook(hook, settings):
    def fit(path=None):
        seed_everything(0, verbose=False)
        model = with_hooks(WithTeacher, **{hook: WithTeacher.follow})()
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **settings)
        trainer(callbacks=saver, enable_checkpointing=True, max_epochs=2).fit(model, ckpt_path=path)
        return weights(model)

    assert fit() == fit("saved/step=4.ckpt")


@pytest.mark.parametrize("hook", CLOSING)
def test_so_does_a_file_that_any_callback_saves(hook):
    check_weights(with_hooks(WithTeacher, **{hook: WithTeacher.follow}), [hook])


def test_and_what_a_later_callback_counts():
    class Shrinking(Callback):
        def __init__(self):
            self.batches = 0

        def on_train_batch_start(self, trainer, model, *_):
            model.net[0].bias.data /= 1 + self.batches

        def on_train_batch_end(self, *_):
            self.batches += 1

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    check_weights(Frozen, ["on_train_batch_end"], lambda: [Shrinking()])


def test_a_file_is_saved_once_if_nothing_changes_and_stays_as_its_saver_meant_it():
    def save(self, trainer, model, *_):
        kept = model.teacher.bias.clone()
        model.teacher.bias.fill_(7)
        trainer.save_checkpoint("swapped.ckpt")
        model.teacher.bias.copy_(kept)

    def move(self, trainer, *_):
        trainer.save_checkpoint("staged.ckpt")
        os.replace("staged.ckpt", "moved.ckpt")

    model = with_hooks(WithTeacher, on_train_batch_end=WithTeacher.follow)()
    trainer(callbacks=[callback(on_train_batch_end=save), callback(on_train_batch_end=move)], max_steps=1).fit(model)
    assert sorted(os.listdir()) == ["moved.ckpt", "swapped.ckpt"]
    assert torch.load("swapped.ckpt")["state_dict"]["teacher.bias"].tolist() == [7] * 4

    saves = []
    idle = module(on_train_batch_end=lambda *_: None, on_save_checkpoint=lambda *_: saves.append(1))
    once = callback(on_train_batch_end=lambda self, trainer, *_: trainer.save_checkpoint("once.ckpt"))
    trainer(callbacks=once).fit(idle, Sized(1))
    assert saves == [1]


class Measuring(Noisy):
    """Has objects that add up over the whole run, over an epoch, and over a validation that nobody logs."""

    def __init__(self):
        super().__init__()
        self.steps, self.best, self.by_hand = SumMetric(), MaxMetric(), SumMetric()
        self.range, self.window = MinMaxMetric(MeanMetric()), Running(SumMetric(), 3)
        self.unregistered = {"total": SumMetric()}

    def on_train_start(self):
        self.best.reset()

    def on_train_batch_start(self, batch, batch_idx):
        for metric in (self.steps, self.window, self.unregistered["total"]):
            metric.update(batch[0].sum())

    def validation_step(self, batch):
        self.by_hand.update(loss := self.loss(batch))
        self.range.update(loss)
        self.log("val_loss", loss)

    def on_validation_epoch_end(self):
        self.best.update(self.by_hand.compute())
        self.by_hand.reset()
        if not self.trainer.sanity_checking:
            totals = [
                metric.compute().item() for metric in (self.steps, self.best, self.window, self.unregistered["total"])
            ]
            self.events.append((totals, {name: value.item() for name, value in self.range.compute().items()}))
        self.range.reset()


def test_metric_objects_come_back_whenever_they_are_reset():
    flags = {"max_epochs": 3, "val_check_interval": 2}
    whole, saved = run(Measuring(), hooks=EVERYWHERE, **flags)
    for path, done in saved[:20]:
        check(whole, Measuring, path, done, **flags)


def test_a_callbacks_metric_object_and_a_value_from_the_epochs_start():
    class Counting(Callback):
        def __init__(self):
            self.batches = SumMetric()

        def on_train_epoch_start(self, trainer, model):
            self.log("began_at", float(trainer.global_step))

        def on_train_batch_start(self, *_):
            self.batches.update(1)

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(callbacks=[Counting(), saver], enable_checkpointing=True, max_epochs=2).fit(Regression(), Sized(3))
    (resumed := trainer(callbacks=(counting := Counting()), max_epochs=2)).fit(
        Regression(), Sized(3), ckpt_path="step=4.ckpt"
    )
    assert (counting.batches.compute(), resumed.callback_metrics["began_at"]) == (6, 3)


def test_a_finished_run_with_averaged_weights_is_extended_from_the_trained_ones():
    def fit(folder, steps):
        model = Regression()
        callbacks = [EMAWeightAveraging(decay=0.5), ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)]
        trainer(callbacks=callbacks, enable_checkpointing=True, max_steps=steps).fit(model, Sized(9), ckpt_path="last")
        return weights(model)

    fit("extended", 3)
    assert fit("extended", 6) == fit("whole", 6)


def test_a_tracker_has_an_object_for_each_epoch_again():
    class Tracking(Noisy):
        def __init__(self):
            super().__init__()
            self.tracker = MetricTracker(MeanMetric(), maximize=False)

        def on_train_epoch_start(self):
            self.tracker.increment()

        def on_train_batch_start(self, batch, batch_idx):
            self.tracker.update(batch[0].sum())
            self.events.append(self.tracker.compute_all().tolist())

    whole, saved = run(Tracking(), hooks=["on_train_batch_end", "on_train_epoch_end"])
    for point in (1, 4, 6):
        check(whole, Tracking, *saved[point])
