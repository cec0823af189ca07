"""The same behaviour as Lightning, over different kinds of module."""

import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR

import reference_trainer
from tests.differential.harness import assert_same
from tests.programs import loader


def fit(flags=None, callback_methods=None, **methods):
    def program(run):
        model = run.module(**methods)
        run.trainer(callback_methods, **{"max_epochs": 3, **(flags or {})}).fit(model, loader(4), loader(2, seed=1))

    assert_same(program)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_that_returns_none(accumulate):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 0 else {"loss": self.loss(batch), "extra": 1}

    fit({"accumulate_grad_batches": accumulate}, training_step=training_step)


def test_steps_without_batch_idx():
    fit(training_step=lambda self, batch: self.loss(batch), validation_step=lambda self, batch: None)


def test_no_optimizer():
    fit(configure_optimizers=lambda self: None)


def test_lbfgs():
    fit(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), max_iter=3))


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_plateau_scheduler(interval):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        settings = {"scheduler": scheduler, "monitor": "val_loss", "interval": interval, "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": settings}

    fit({"max_epochs": 4}, configure_optimizers=configure_optimizers)


def test_one_cycle_from_the_estimated_steps():
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    fit({"accumulate_grad_batches": 3}, configure_optimizers=configure_optimizers)


@pytest.mark.parametrize("flags", [{}, {"max_steps": 5}, {"val_check_interval": 2}], ids=str)
def test_manual_optimization_with_two_optimizers(flags):
    def configure_optimizers(self):
        first, second = (torch.optim.Adam(self.net[index].parameters(), lr=0.1) for index in (0, 2))
        return [first, second], [StepLR(first, 1, 0.7)]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(self.loss(batch))
            self.clip_gradients(optimizer, gradient_clip_val=0.1, gradient_clip_algorithm="norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()

    fit(flags, automatic_optimization=False, configure_optimizers=configure_optimizers, training_step=training_step)


@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end", "on_validation_end"]
)
@pytest.mark.parametrize("minimum", [{}, {"min_epochs": 2}, {"min_steps": 6}], ids=str)
def test_should_stop(hook, minimum):
    def stop(self, trainer, *args):
        trainer.should_stop = trainer.should_stop or trainer.global_step >= 2

    fit({"max_epochs": 4, **minimum}, {hook: stop})


def test_skipping_the_rest_of_an_epoch():
    fit(on_train_batch_start=lambda self, batch, batch_idx: -1 if batch_idx == 2 else None)


@pytest.mark.parametrize("every", [0, 1, 2])
@pytest.mark.parametrize("check_val", [1, 2])
def test_datamodule_through_every_entry_point(every, check_val):
    def program(run):
        stages = ("train", "val", "test", "predict")
        data = run.datamodule(**{f"{stage}_dataloader": lambda self: loader(3) for stage in stages})
        model = run.module()
        trainer = run.trainer(max_epochs=4, reload_dataloaders_every_n_epochs=every, check_val_every_n_epoch=check_val)
        trainer.fit(model, data)
        results = trainer.validate(model, data, verbose=False) + trainer.test(model, datamodule=data, verbose=False)
        return results, [each.tolist() for each in trainer.predict(model, data)]

    (our_metrics, our_predictions), (their_metrics, their_predictions) = assert_same(program)
    assert our_metrics == their_metrics
    assert our_predictions == their_predictions


@pytest.mark.parametrize("inference_mode", [True, False])
def test_several_evaluation_loaders(inference_mode):
    def on_test_epoch_end(self):
        self.log("overall", 3.0)
        self.log("hidden", 4.0, logger=False)

    def program(run):
        model = run.module(on_test_epoch_end=on_test_epoch_end)
        trainer = run.trainer(inference_mode=inference_mode, limit_predict_batches=2)
        loaders = {"a": loader(3, short_last=True), "b": loader(1, seed=1)}
        predictions = trainer.predict(model, list(loaders.values()))
        return trainer.test(model, loaders, verbose=False), [[each.tolist() for each in part] for part in predictions]

    (our_metrics, our_predictions), (their_metrics, their_predictions) = assert_same(program)
    assert our_metrics == their_metrics
    assert our_predictions == their_predictions


@pytest.mark.parametrize("mode", [None, "min_size", "max_size_cycle", "max_size"])
def test_combined_training_loaders(mode):
    def training_step(self, batch, batch_idx):
        return sum(self.loss(part) for part in batch.values() if part is not None)

    def program(run):
        model = run.module(training_step=training_step)
        loaders = {"short": loader(2, shuffle=True), "long": loader(5, seed=1, shuffle=True)}
        run.trainer(max_epochs=2).fit(model, run.library.utilities.CombinedLoader(loaders, mode) if mode else loaders)

    assert_same(program)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size", "sequential"])
def test_iterating_a_combined_loader(mode):
    loaders = {"a": range(2), "b": [range(3), range(5)]}
    ours, theirs = (each.utilities.CombinedLoader(loaders, mode) for each in (reference_trainer, pytorch_lightning))
    assert list(ours) == list(theirs)


def test_logged_names_values_and_rows():
    def setup(self, stage):
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.error(self(batch[0]), batch[1])
        self.log("error", self.error, on_epoch=True)
        self.log_dict({"a": batch_idx, "b": loss}, on_step=False, on_epoch=True, batch_size=batch_idx + 1)
        for reduction in ("sum", "max", torch.min):
            self.log(getattr(reduction, "__name__", reduction), loss, on_epoch=True, reduce_fx=reduction)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), on_step=True)

    def program(run):
        model = run.module(
            setup=setup,
            training_step=training_step,
            validation_step=validation_step,
            on_train_epoch_end=lambda self: self.log("epoch_number", float(self.current_epoch)),
        )
        trainer = run.trainer(max_epochs=2, logger=run.logger(), log_every_n_steps=2)
        trainer.fit(model, loader(4, short_last=True), loader(2, short_last=True))
        return [{name: float(value) for name, value in trainer.callback_metrics.items()}]

    ours, theirs = assert_same(program)
    assert ours == theirs


def test_a_second_fit_on_the_same_trainer():
    def program(run):
        model, trainer = run.module(), run.trainer()
        trainer.fit(model, loader(3))
        trainer.fit(model, loader(3))

    assert_same(program)


@pytest.mark.parametrize("weights_only", [False, True])
def test_saving_and_loading(weights_only):
    stateful = {"state_dict": lambda self: {"seen": 1}}

    def program(run):
        data = run.datamodule(
            train_dataloader=lambda self: loader(3),
            val_dataloader=lambda self: loader(2),
            **stateful,
        )
        run.trainer(stateful).fit(run.module(), data)
        run.current.save_checkpoint("saved.ckpt", weights_only=weights_only)
        model, trainer = run.module(), run.trainer(stateful, max_epochs=3)
        if not weights_only:
            trainer.fit(model, data, ckpt_path="saved.ckpt")
        trainer.validate(model, data, ckpt_path="saved.ckpt" if weights_only else None, verbose=False)

    assert_same(program)
