"""What hooks do to the trainer, its optimizers and its metrics while it runs has the same effect as in Lightning."""

import pytest
import pytorch_lightning
import torch
import torchmetrics

import reference_trainer
from tests import programs
from tests.programs import loader

each_profiler = pytest.mark.parametrize("profiler", [None, "simple"])
pytestmark = pytest.mark.filterwarnings("ignore")


def run(library, methods, flags, validation):
    """Only the given hooks are overridden, so that the trainer's shortcuts are in use."""
    model = programs.with_hooks(programs.regression(library), **methods)()
    model.seen, model.metric = [], torchmetrics.MeanMetric()
    trainer = programs.trainer(library, max_epochs=3, **flags)
    trainer.fit(model, loader(4), validation or loader(2, seed=1))
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return programs.weights(model), trainer.global_step, model.seen, metrics


def assert_same(methods, validation=None, **flags):
    ours = run(reference_trainer, methods, flags, validation)
    assert ours == run(pytorch_lightning, methods, flags, validation)
    assert ours != run(reference_trainer, {"configure_optimizers": sgd_or_adam}, flags, None)


def adam(self):
    return torch.optim.Adam(self.parameters(), lr=0.1)


def sgd_or_adam(self):
    return adam(self) if "use Adam" in self.seen else torch.optim.SGD(self.parameters(), lr=0.1)


def new_optimizer(self):
    self.trainer.optimizers = [adam(self)]


def new_optimizer_on_the_strategy(self):
    self.trainer.strategy.optimizers = [adam(self)]


def optimizers_configured_again(self):
    self.seen.append("use Adam")
    self.trainer.strategy.setup_optimizers(self.trainer)


def step_wrapped(self):
    optimizer = self.trainer.optimizers[0]

    def step(closure, inner=optimizer.step):
        with torch.no_grad():
            next(self.parameters()).mul_(0.9)
        return inner(closure=closure)

    optimizer.step = step


def step_assigned(self):
    self.training_step = lambda batch, batch_idx: 2 * self.loss(batch)


def hook_assigned(self):
    self.on_after_backward = lambda: self.seen.append(self.global_step)


def callback_added(self):
    base = (pytorch_lightning if isinstance(self, pytorch_lightning.LightningModule) else reference_trainer).Callback
    noting = programs.with_hooks(
        base, on_validation_end=lambda _, trainer, module: module.seen.append(trainer.global_step)
    )
    self.trainer.callbacks.append(noting())


@each_profiler
@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_epoch_end"])
@pytest.mark.parametrize(
    "change",
    [
        new_optimizer,
        new_optimizer_on_the_strategy,
        optimizers_configured_again,
        step_wrapped,
        step_assigned,
        hook_assigned,
        callback_added,
    ],
)
def test_a_change_takes_effect(change, hook, profiler):
    assert_same({hook: change, "configure_optimizers": sgd_or_adam}, profiler=profiler)


def test_validation_is_turned_on_later():
    def turn_on(self):
        self.trainer.limit_val_batches = 1.0

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.global_step)

    assert_same({"on_train_epoch_end": turn_on, "validation_step": validation_step}, limit_val_batches=0)


def test_one_optimizers_steps_are_kept_out_of_the_global_step():
    def configure_optimizers(self):
        return adam(self), adam(self)

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        second._on_before_step = second._on_after_step = lambda: None
        for optimizer in (first, second):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()

    assert_same(
        {"automatic_optimization": False, "configure_optimizers": configure_optimizers, "training_step": training_step}
    )


def log_metric(self, batch, batch_idx, dataloader_idx=0):
    self.metric(self.loss(batch))
    self.log("metric", self.metric)


def test_a_logged_metric_is_reset_by_hand():
    assert_same({"validation_step": log_metric, "on_validation_epoch_end": lambda self: self.metric.reset()})


@pytest.mark.parametrize("library", [pytorch_lightning, reference_trainer])
def test_saving_without_a_run_and_loading_by_assigning_the_path(library):
    saved, other = programs.regression(library)(), programs.regression(library)()
    torch.nn.init.zeros_(next(other.parameters()))
    trainer = programs.trainer(library)
    trainer.strategy.connect(saved)
    trainer.save_checkpoint("saved.ckpt")
    trainer.ckpt_path = "saved.ckpt"
    trainer.validate(other, loader(1), verbose=False)
    assert programs.weights(other) == programs.weights(saved)
