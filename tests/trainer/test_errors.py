"""Bad arguments and bad return values get an error that names the cause."""

import pytest
import torch
from torch.optim import SGD
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from reference_trainer import Callback, MisconfigurationException, Module, seed_everything
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, Unsized, callback, datamodule, module


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("accelerator", "abacus"),
        ("accumulate_grad_batches", 0),
        ("accumulate_grad_batches", {0: 2}),
        ("callbacks", [Callback]),
        ("check_val_every_n_epoch", 0),
        ("default_root_dir", 5),
        ("deterministic", "yes"),
        ("devices", 0),
        ("enable_checkpointing", "yes"),
        ("fast_dev_run", -1),
        ("gradient_clip_algorithm", "mean"),
        ("gradient_clip_val", -1),
        ("gradient_clip_val", float("nan")),
        ("limit_train_batches", 1.5),
        ("limit_val_batches", -1),
        ("limit_test_batches", "all"),
        ("log_every_n_steps", -1),
        ("logger", "csv"),
        ("max_epochs", -2),
        ("max_steps", 1.5),
        ("min_epochs", True),
        ("num_sanity_val_steps", -2),
        ("plugins", [object()]),
        ("precision", "8-true"),
        ("prefetch_batches", -1),
        ("profiler", "xla"),
        ("registry", {}),
        ("reload_dataloaders_every_n_epochs", -1),
        ("strategy", "deepspeed"),
        ("num_nodes", 2),
        ("overfit_batches", -2),
        ("model_registry", "models"),
        ("max_time", "an hour"),
        ("max_time", {"weeks": -1}),
        ("val_check_interval", {"batches": 2}),
        ("val_check_interval", 0),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(MisconfigurationException, match=rf"Trainer\({name}=.*[Uu]se "):
        trainer(**{name: value})


def test_a_misspelt_argument():
    with pytest.raises(TypeError, match="Did you mean `max_epochs`"):
        trainer(max_epoch=1)


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        ({"limit_train_batches": 0.5}, Unsized, "has no length"),
        ({"limit_train_batches": 0.1}, Sized, "less than one batch"),
        ({"limit_val_batches": 0.5, "num_sanity_val_steps": 0}, Unsized, "has no length"),
        ({"val_check_interval": 0.5}, Unsized, "has no length"),
        ({"val_check_interval": 5}, Sized, "more than the 4 batches"),
    ],
)
def test_a_flag_that_does_not_fit_the_loader(flags, kind, message):
    train = kind(4)
    with pytest.raises(MisconfigurationException, match=f"{next(iter(flags))}.*{message}"):
        trainer(**flags).fit(Regression(), train, kind(4))
    assert train.pulled == 0


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda t: t.fit(torch.nn.Linear(1, 1), Sized(1)), TypeError, "needs a `reference_trainer.Module`"),
        (lambda t: t.fit(Regression(), datamodule=Sized(1)), TypeError, "reference_trainer.DataModule"),
        (lambda t: t.fit(Regression(), Sized(1), datamodule=datamodule()), MisconfigurationException, "only one"),
        (lambda t: t.fit(Regression()), MisconfigurationException, "needs `train_dataloader`"),
        (lambda t: t.fit(Regression(), 5), MisconfigurationException, "not a loader"),
        (lambda t: t.fit(Module(), Sized(1)), MisconfigurationException, "needs `configure_optimizers`"),
        (lambda t: t.test(Module(), Sized(1)), MisconfigurationException, "needs `test_step`"),
        (lambda t: t.test(), MisconfigurationException, "no module yet"),
        (lambda t: t.save_checkpoint("early.ckpt"), MisconfigurationException, "no module to save"),
        (lambda t: seed_everything(-1), MisconfigurationException, "seed must be"),
    ],
)
def test_a_bad_call(call, kind, message):
    with pytest.raises(kind, match=message):
        call(trainer())


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: loss.item(), "returned a float"),
        (lambda loss: (loss, 1), "returned a tuple"),
        (lambda loss: {"error": loss}, "`loss` is missing"),
        (lambda loss: {"loss": 1.0}, "`loss` is not a tensor"),
        (lambda loss: loss.detach(), "has no gradient"),
        (lambda loss: loss.repeat(2), r"shape \(2,\)"),
    ],
)
def test_a_bad_result_of_the_training_step(result, message):
    with pytest.raises(MisconfigurationException, match=f"training_step.*{message}"):
        trainer().fit(module(training_step=lambda self, batch: result(self.loss(batch))), Sized(1))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda sgd: SGD, "Return an optimizer"),
        (lambda sgd: [], "Return an optimizer"),
        (lambda sgd: (sgd, StepLR(sgd, 1)), "Return an optimizer"),
        (lambda sgd: {"lr_scheduler": StepLR(sgd, 1)}, "Return an optimizer"),
        (lambda sgd: [sgd, sgd], "automatic_optimization = False"),
        (lambda sgd: ([sgd], ["step"]), "as a scheduler"),
        (lambda sgd: ([sgd], [{"interval": "step"}]), 'without the key "scheduler"'),
        (lambda sgd: ([sgd], [{"scheduler": StepLR(sgd, 1), "interval": "batch"}]), "interval 'batch'"),
        (lambda sgd: ([sgd], [{"scheduler": StepLR(sgd, 1), "frequency": 0}]), "frequency 0"),
        (lambda sgd: ([sgd], [ReduceLROnPlateau(sgd)]), "no metric to watch"),
        (lambda sgd: ([sgd], [StepLR(SGD([torch.zeros(1)]), 1)]), "without its optimizer"),
    ],
)
def test_a_bad_result_of_configure_optimizers(result, message):
    train = Sized(1)
    with pytest.raises(MisconfigurationException, match=f"configure_optimizers.*{message}"):
        trainer().fit(module(configure_optimizers=lambda self: result(SGD(self.parameters()))), train)
    assert train.passes == 0


def test_a_monitored_metric_that_is_never_logged():
    def configure_optimizers(self):
        sgd = SGD(self.parameters())
        return {"optimizer": sgd, "lr_scheduler": ReduceLROnPlateau(sgd), "monitor": "val_los"}

    with pytest.raises(MisconfigurationException, match=r"'val_los'.*\['val_loss'\]"):
        trainer().fit(module(configure_optimizers=configure_optimizers), Sized(1), Sized(1))


@pytest.mark.parametrize(
    ("methods", "flags", "message"),
    [
        ({"optimizer_step": lambda self, *args: None}, {}, "never ran `optimizer_closure`"),
        ({"configure_callbacks": lambda self: "timer"}, {}, "configure_callbacks"),
        ({"training_step": lambda self, batch: self.manual_backward(None)}, {}, "needs manual optimization"),
        ({"automatic_optimization": False}, {"gradient_clip_val": 1}, "gradient_clip_val.*manual"),
        ({"automatic_optimization": False}, {"accumulate_grad_batches": 2}, "accumulate_grad_batches.*manual"),
        (
            {"configure_gradient_clipping": lambda self, optimizer, *rest: self.clip_gradients(optimizer, 2.0)},
            {"gradient_clip_val": 1},
            "contradicts",
        ),
        ({}, {"callbacks": [callback(state_dict=lambda self: {}) for _ in range(2)]}, "state_key"),
    ],
)
def test_a_module_and_a_trainer_that_cannot_work(methods, flags, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer(**flags).fit(module(**methods), Sized(1))
