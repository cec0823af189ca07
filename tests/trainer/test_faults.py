"""An exception in a hook reaches the caller, and leaves everything fit for another run."""

import multiprocessing

import pytest
import torch
import torchmetrics

from reference_trainer import Callback, DataModule, MisconfigurationException
from reference_trainer.loggers import Logger
from reference_trainer.strategies import Precision, SingleDeviceStrategy
from spec import REGISTRY, Owner
from tests.programs import Regression, trainer, with_hooks
from tests.trainer.helpers import Sized, batch, callback, datamodule, module

ENTRY_POINTS = {"validation": "validate", "test": "test", "predict": "predict"}


def configure_optimizers(self):
    optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
    return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def logger(**methods):
    return with_hooks(Logger, log_metrics=lambda self, metrics, step: None, **methods)()


class Program:
    """Reaches every hook on every owner. The hook at `site` raises `error` the first time that it runs."""

    def __init__(self, site, error):
        self.site = site
        self.endings = []
        self.armed = False
        self.finalized = []
        stateful = {"state_dict": lambda self: {"kept": 1}}
        save = {"on_train_epoch_end": lambda self: self.trainer.save_checkpoint("latest.ckpt")}
        bases = {
            Owner.MODULE: with_hooks(Regression, configure_optimizers=configure_optimizers, **save),
            Owner.DATAMODULE: type(datamodule(**stateful)),
            Owner.CALLBACK: with_hooks(Callback, **stateful),
            Owner.STRATEGY: SingleDeviceStrategy,
            Owner.PRECISION: with_hooks(Precision, **stateful),
        }
        self.hosts = {owner: base() for owner, base in bases.items()}
        if site.owner is Owner.MODULE and site.hook.name.endswith("_dataloader"):
            self.hosts[Owner.DATAMODULE] = DataModule()
            for name in ("train", "val", "test", "predict"):
                setattr(self.hosts[Owner.MODULE], f"{name}_dataloader", lambda: Sized(2))
        self._plant(error)
        for key in ("setup", "on_exception", "teardown"):
            for owner in REGISTRY.hook(key).owners:
                self._watch(owner, key)

    def _plant(self, error):
        host, name = self.hosts[self.site.owner], self.site.hook.name
        method = getattr(host, name)

        def faulty(*args, **kwargs):
            if self.armed:
                self.armed = False
                raise error
            return method(*args, **kwargs)

        setattr(host, name, faulty)

    def _watch(self, owner, name):
        method = getattr(self.hosts[owner], name)

        def watched(*args):
            self.endings.append((owner, name, args[-1]))
            return method(*args)

        setattr(self.hosts[owner], name, watched)

    def trainer(self):
        hosts = self.hosts
        parts = {"callbacks": hosts[Owner.CALLBACK], "strategy": hosts[Owner.STRATEGY]}
        parts["logger"] = logger(finalize=lambda _, status: self.finalized.append(status))
        return trainer(profiler="simple", plugins=hosts[Owner.PRECISION], **parts)

    def run(self, on):
        entry = ENTRY_POINTS.get(self.site.hook.stage, "fit")
        path = "latest.ckpt" if "load" in self.site.hook.name.split("_") else None
        getattr(on, entry)(self.hosts[Owner.MODULE], datamodule=self.hosts[Owner.DATAMODULE], ckpt_path=path)

    def told(self, name):
        return [(owner, argument) for owner, hook, argument in self.endings if hook == name]


@pytest.mark.parametrize("kind", [RuntimeError, StopIteration])
@pytest.mark.parametrize("site", [site for site in REGISTRY.sites() if not site.hook.event_driven], ids=str)
def test_a_fault_in_each_hook(site, kind):
    error = kind("planted")
    program = Program(site, error)
    model = program.hosts[Owner.MODULE]
    if "load" in site.hook.name.split("_"):
        program.trainer().fit(model, program.hosts[Owner.DATAMODULE])
    program.endings.clear()
    program.finalized.clear()
    program.armed, failing = True, program.trainer()
    with pytest.raises(kind) as raised:
        program.run(failing)

    assert raised.value is error
    assert program.told("on_exception") == [(owner, error) for owner in REGISTRY.hook("on_exception").owners]
    torn_down = REGISTRY.hook("teardown").owners if program.told("setup") else ()
    assert tuple(owner for owner, _ in program.told("teardown")) == torn_down
    assert program.finalized == ["failed"]
    assert failing.interrupted
    assert failing.profiler.current_actions == {}
    assert all(each.training for each in model.modules())
    assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == (True, False)

    program.run(failing)
    assert failing.state.finished


@pytest.mark.parametrize("hook", ["on_exception", "teardown"])
def test_a_fault_in_the_cleanup_hides_neither_the_first_error_nor_the_other_owners(hook):
    told = []

    def first(self, batch):
        raise KeyError("first")

    def second(self, *args):
        raise ValueError("second")

    callbacks = [callback(**{hook: second}), callback(**{hook: lambda self, *args: told.append(hook)})]
    with pytest.raises(KeyError, match="first") as raised:
        trainer(callbacks=callbacks).fit(module(training_step=first), Sized(1))
    assert told == [hook]
    assert "ValueError: second" in raised.value.__notes__[0]


def test_a_logger_that_cannot_finish_hides_neither_the_first_error_nor_the_other_loggers():
    def first(self, batch):
        raise KeyError("first")

    def second(self, status):
        raise OSError("second")

    finalized = []
    loggers = [logger(finalize=second), logger(finalize=lambda self, status: finalized.append(status))]
    failing = trainer(logger=loggers)
    with pytest.raises(KeyError, match="first") as raised:
        failing.fit(module(training_step=first), Sized(1))
    assert finalized == ["failed"]
    assert "OSError: second" in raised.value.__notes__[0]


def test_a_keyboard_interrupt_is_announced_and_raised():
    def interrupt(self, batch):
        raise KeyboardInterrupt

    told = []
    listener = callback(on_exception=lambda self, trainer, module, exception: told.append(type(exception)))
    with pytest.raises(KeyboardInterrupt):
        trainer(callbacks=listener).fit(module(validation_step=interrupt), Sized(1), Sized(1))
    assert told == [KeyboardInterrupt]


def test_a_fault_in_a_loader_closes_its_span():
    def failing():
        yield batch(0)
        raise OSError("unreadable")

    fitted = trainer(profiler="simple")
    with pytest.raises(OSError, match="unreadable"):
        fitted.fit(Regression(), failing())
    assert fitted.profiler.current_actions == {}


def test_a_refused_signature_does_not_count_as_a_finished_run():
    fitted = trainer()
    with pytest.raises(MisconfigurationException):
        fitted.fit(module(on_train_start=lambda self, extra: None), Sized(1))
    assert fitted.interrupted


def test_a_failed_run_leaves_nothing_in_metric_objects():
    def validation_step(self, batch):
        self.mean(5.0)
        self.log("mean", self.mean)
        raise KeyError("planted")

    model = module(validation_step=validation_step)
    model.mean = torchmetrics.MeanMetric()
    with pytest.raises(KeyError):
        trainer().validate(model, Sized(1))
    assert model.mean.update_count == 0


def test_a_failed_step_leaves_no_parameter_frozen():
    def training_step(self, batch):
        self.toggle_optimizer(self.optimizers()[0])
        raise KeyError("planted")

    model = module(
        automatic_optimization=False,
        training_step=training_step,
        configure_optimizers=lambda self: [torch.optim.SGD(self.net[index].parameters()) for index in (0, 2)],
    )
    with pytest.raises(KeyError):
        trainer().fit(model, Sized(1))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_failed_run_leaves_no_worker_behind():
    def training_step(self, batch):
        raise KeyError("planted")

    before = set(multiprocessing.active_children())
    loader = torch.utils.data.DataLoader([batch(0)], num_workers=1, persistent_workers=True)
    with pytest.raises(KeyError):
        trainer().fit(module(training_step=training_step), loader)
    assert set(multiprocessing.active_children()) <= before
