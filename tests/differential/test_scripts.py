"""Whole programs give bit-equal weights, equal metrics, equal log files and equal checkpoints on both libraries."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset

from tests.differential.scripts import assert_same_outcome, trainer
from tests.programs import loader, regression, with_hooks

METRICS = "logs/lightning_logs/version_0/metrics.csv"


def points(count):
    x = torch.randn(count, 4)
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())


def data(library):
    class Points(library.LightningDataModule):
        def __init__(self, batch_size=8):
            super().__init__()
            self.save_hyperparameters()
            self.parts = points(30), points(13), points(11)

        def train_dataloader(self):
            return DataLoader(self.parts[0], self.hparams.batch_size, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.parts[1], self.hparams.batch_size)

        def test_dataloader(self):
            return DataLoader(self.parts[2], self.hparams.batch_size)

    return Points()


def classifier(library, /, **methods):
    class Classifier(library.LightningModule):
        def __init__(self, width=8, lr=0.05):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3))
            self.accuracy = nn.ModuleDict({f"{stage}_": accuracy() for stage in ("train", "val", "test")})

        def forward(self, x):
            return self.net(x)

        def step(self, batch, stage, **options):
            logits = self(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.accuracy[f"{stage}_"](logits, batch[1])
            self.log_dict({f"{stage}/loss": loss, f"{stage}/acc": self.accuracy[f"{stage}_"]}, **options)
            return loss

        def training_step(self, batch, batch_idx):
            return self.step(batch, "train", on_epoch=True, prog_bar=True, sync_dist=True)

        def validation_step(self, batch, batch_idx):
            return self.step(batch, "val")

        def test_step(self, batch, batch_idx):
            return self.step(batch, "test")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)

    return with_hooks(Classifier, **methods)


def accuracy():
    return torchmetrics.Accuracy("multiclass", num_classes=3)


def fitted(library, callbacks=(), methods=None, **flags):
    run = trainer(library, callbacks, **flags)
    run.fit(classifier(library, **(methods or {}))(), data(library))
    return run


def test_every_default():
    def script(library):
        model, points, run = classifier(library)(), data(library), library.Trainer(max_epochs=14, accelerator="cpu")
        run.fit(model, points)
        return run.test(datamodule=points), run.validate(model, points), run

    files = assert_same_outcome(script)
    assert "lightning_logs/version_0/checkpoints/epoch=13-step=56.ckpt" in files
    assert files["lightning_logs/version_0/hparams.yaml"] == {"width": 8, "lr": 0.05, "batch_size": 8}
    assert {"hp_metric", "train/loss_step", "test/acc"} < files["lightning_logs/version_0/events"].keys()


def test_early_stopping_with_the_best_checkpoint_reloaded():
    def script(library):
        saver = library.callbacks.ModelCheckpoint(monitor="val/loss", filename="{epoch:02d}-{val/loss}", save_top_k=2)
        stopper = library.callbacks.EarlyStopping("val/loss", patience=2, min_delta=0.02)
        run = fitted(library, [saver, stopper], max_epochs=50)
        assert run.current_epoch < 50
        best = classifier(library).load_from_checkpoint(saver.best_model_path)
        tested = run.test(ckpt_path="best", datamodule=data(library), verbose=False)
        return run, best, dict(best.hparams), tested, stopper.stopped_epoch, stopper.best_score

    assert sum(name.endswith(".ckpt") for name in assert_same_outcome(script)) == 2


def plateau(self):
    optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)
    scheduler = ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
    return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val/loss"}


def one_cycle(self):
    groups = [{"params": self.net[0].parameters(), "name": "first"}, {"params": self.net[3].parameters()}]
    optimizer = torch.optim.AdamW(groups)
    scheduler = OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def two_schedulers(self):
    optimizer = torch.optim.RMSprop(self.parameters(), lr=0.01)
    named = {"scheduler": StepLR(optimizer, 2, 0.9), "interval": "step", "name": "fast"}
    return [optimizer], [named, CosineAnnealingLR(optimizer, 3)]


def lbfgs(self):
    return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)


@pytest.mark.parametrize(
    ("configure", "interval"),
    [
        (plateau, None),
        (plateau, "step"),
        (one_cycle, None),
        (one_cycle, "epoch"),
        (two_schedulers, None),
        (lbfgs, None),
    ],
)
def test_schedules_under_a_learning_rate_monitor(configure, interval):
    def script(library):
        monitor = library.callbacks.LearningRateMonitor(
            interval, log_momentum=True, log_weight_decay=configure is not lbfgs
        )
        methods = {"configure_optimizers": configure}
        return fitted(library, [monitor], methods, accumulate_grad_batches=2), monitor.lrs

    assert "-momentum" in assert_same_outcome(script)[METRICS]


def test_a_gan():
    def script(library):
        class GAN(library.LightningModule):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False
                self.generator, self.critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 1), nn.Softplus())

            def training_step(self, batch):
                fake = self.generator(torch.randn(len(batch[0]), 2, device=self.device))
                losses = {
                    "generator": lambda: -self.critic(fake).mean(),
                    "critic": lambda: self.critic(fake.detach()).mean() - self.critic(batch[0]).mean(),
                }
                for optimizer, (name, compute) in zip(self.optimizers(), losses.items(), strict=True):
                    with self.toggled_optimizer(optimizer):
                        self.manual_backward(loss := compute())
                        optimizer.step()
                        optimizer.zero_grad()
                    self.log(name, loss, on_epoch=True)

            def configure_optimizers(self):
                return [torch.optim.Adam(part.parameters(), betas=(0.5, 0.9)) for part in self.children()], []

        run = trainer(library, [library.callbacks.LearningRateMonitor()], log_every_n_steps=3)
        run.fit(GAN(), DataLoader(points(30), 8, shuffle=True))
        return run

    files = assert_same_outcome(script)
    assert "logs/lightning_logs/version_0/checkpoints/epoch=2-step=24.ckpt" in files
    assert "lr-Adam-1" in files[METRICS]


def test_dicts_of_loaders():
    def training_step(self, batch):
        self.log("size", float(sum(len(part[0]) for part in batch.values())), on_epoch=True, reduce_fx="sum")
        return sum(map(self.loss, batch.values()))

    def script(library):
        run = trainer(library, [library.callbacks.ModelCheckpoint(monitor="val_loss/dataloader_idx_1")])
        model = with_hooks(regression(library), training_step=training_step)(dropout=0.2)
        val = {"a": loader(2, short_last=True), "b": loader(3, seed=3)}
        run.fit(model, {"short": loader(2, shuffle=True), "long": loader(5, seed=1, shuffle=True)}, val)
        return run, run.test(model, val, verbose=False)

    assert "test_loss/dataloader_idx_0" in assert_same_outcome(script)[METRICS]


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true", "16-mixed"])
def test_precisions(precision):
    assert METRICS in assert_same_outcome(lambda library: fitted(library, precision=precision, gradient_clip_val=0.5))


def test_float16_with_a_scaler_that_overflows_and_is_resumed():
    def script(library):
        def run(**flags):
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
            plugin = library.plugins.MixedPrecision("16-mixed", "cpu", scaler)
            return trainer(library, plugins=[plugin], gradient_clip_val=0.1, accumulate_grad_batches=2, **flags)

        first, second = run(), run(max_epochs=5)
        first.fit(regression(library)(), loader(4))
        second.fit(regression(library)(), loader(4), ckpt_path=first.checkpoint_callback.best_model_path)
        assert second.scaler.get_scale() < 2.0**20
        assert all(each["momentum_buffer"].any() for each in second.optimizers[0].state.values())
        return first, second, second.scaler.state_dict()

    assert_same_outcome(script)


def test_a_metric_collection_and_values_logged_at_the_epochs_end():
    def setup(self, stage):
        options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        members = [torchmetrics.Precision(**options), torchmetrics.Recall(**options)]
        self.scores, self.seen = torchmetrics.MetricCollection(members, prefix="val/"), []

    def validation_step(self, batch):
        self.scores.update(self(batch[0]), batch[1])
        self.log_dict(self.scores)

    def on_train_epoch_end(self):
        gathered = self.all_gather({"norm": self.net[0].weight.norm(), "epoch": [self.current_epoch]})
        self.log("late", gathered["norm"] * (-1) ** gathered["epoch"][0], rank_zero_only=True)

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(self.library.utilities.grad_norm(self.net[3], 2))

    def script(library):
        methods = {each.__name__: each for each in (setup, validation_step, on_train_epoch_end)}
        methods |= {"on_before_optimizer_step": on_before_optimizer_step, "library": library}
        return fitted(library, [library.callbacks.ModelCheckpoint(monitor="late", filename="{late:.3f}")], methods)

    assert "val/MulticlassRecall" in assert_same_outcome(script)[METRICS]


def test_two_loggers_and_what_a_module_sends_them_itself():
    def on_validation_epoch_end(self):
        board, table = self.loggers
        board.experiment.add_scalar("own", self.current_epoch, self.global_step)
        table.log_metrics({"direct": torch.tensor(0.5)}, step=self.global_step)
        self.log("step", 100.0 + self.current_epoch)

    def script(library):
        board = library.loggers.TensorBoardLogger("out", "board", "named", prefix="p", default_hp_metric=False)
        loggers = [board, library.loggers.CSVLogger("out", name=None, prefix="q")]
        return fitted(library, methods={"on_validation_epoch_end": on_validation_epoch_end}, logger=loggers)

    assert "own" in assert_same_outcome(script)["out/board/named/events"]


def test_a_resumed_run_ends_where_lightnings_uninterrupted_one_does():
    def script(library):
        points = data(library)
        for epochs in (2, 4) if library.__name__ == "reference_trainer" else (4,):
            saver = library.callbacks.ModelCheckpoint("saved", "best", save_last=True)
            run = trainer(library, [saver], max_epochs=epochs, logger=False)
            model = classifier(library, configure_optimizers=two_schedulers)()
            run.fit(model, points, ckpt_path="last")
        return model

    assert "saved/last.ckpt" in assert_same_outcome(script)


def test_resuming_from_last_in_a_second_run():
    def without_random_state(self, checkpoint):
        """Lightning has none to restore."""
        checkpoint["loops"].get("hookspec", {}).pop("bookmarks", None)

    def script(library):
        for epochs in (2, 4):
            run = trainer(library, [library.callbacks.ModelCheckpoint("saved", save_last=True)], max_epochs=epochs)
            kind = classifier(library, configure_optimizers=two_schedulers, on_load_checkpoint=without_random_state)
            run.fit(kind(), data(library), ckpt_path="last")
        return run

    assert {"saved/last.ckpt", "saved/epoch=3-step=16.ckpt"} < assert_same_outcome(script).keys()


def test_callbacks_from_the_module_and_a_dry_run():
    def script(library):
        def configure_callbacks(self):
            return [library.callbacks.ModelCheckpoint("own", save_top_k=-1), library.callbacks.LearningRateMonitor()]

        methods = {"configure_callbacks": configure_callbacks}
        dry = fitted(library, methods=methods, fast_dev_run=2)
        dry.logger.experiment.add_image("anything", None)
        return dry.lightning_module, dry.callback_metrics, fitted(library, methods=methods)

    assert sum(name.endswith(".ckpt") for name in assert_same_outcome(script)) == 3


def test_a_compiled_module():
    def script(library):
        graphs = []
        model = regression(library)(dropout=0.2)
        run = trainer(library, max_epochs=2)
        run.fit(torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph), loader(), loader(2))
        assert any("mse_loss" in graph.code for graph in graphs)
        return run

    assert_same_outcome(script)
