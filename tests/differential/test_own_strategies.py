"""Strategies and accelerators of the program's own, written as for Lightning, and what `setup` runs under."""

import pytest
import torch

import reference_trainer as L
from tests.differential.harness import on_both
from tests.programs import Regression, loader, regression, trainer, weights, with_hooks


def noting(base, names, called):
    def wrap(name):
        def method(self, *args, **kwargs):
            called.append(f"{base.__name__}.{name}")
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return with_hooks(base, **{name: wrap(name) for name in names.split()})


def test_the_parts_are_set_up_and_torn_down_in_lightnings_order():
    def program(library):
        called = []
        accelerator = noting(library.accelerators.CPUAccelerator, "setup_device setup teardown", called)()
        precision = noting(library.plugins.Precision, "module_init_context teardown", called)()
        names = "setup_environment model_sharded_context model_to_device process_dataloader"
        strategy = noting(library.strategies.SingleDeviceStrategy, names, called)("cpu", accelerator, None, precision)
        model = noting(regression(library), "setup configure_model", called)()
        trainer(library, accelerator="auto", strategy=strategy).test(model, loader(), verbose=False)
        return list(dict.fromkeys(called))

    assert len(on_both(program)) == 11


def test_a_strategy_replaces_each_loader():
    def program(library):
        class Shortening(library.strategies.SingleDeviceStrategy):
            root_device = property(lambda self: torch.device("cpu"))

            def process_dataloader(self, dataloader):
                return loader(len(dataloader) - 1)

        def test_step(self, batch, batch_idx, dataloader_idx):
            seen.append(dataloader_idx)

        seen, model = [], with_hooks(regression(library), test_step=test_step)()
        trainer(library, strategy=Shortening()).test(model, [loader(2), loader(3)], verbose=False)
        return seen

    assert on_both(program) == [0, 1, 1]


@pytest.mark.parametrize("choice", [False, True])
def test_a_strategy_chooses_when_and_what_to_restore(choice):
    def program(library):
        called = []
        names = "setup load_checkpoint load_optimizer_state_dict"
        kind = noting(library.strategies.SingleDeviceStrategy, names, called)
        kind.restore_checkpoint_after_setup = kind.lightning_restore_optimizer = property(lambda self: choice)
        (first := trainer(library)).fit(regression(library)(), loader())
        first.save_checkpoint("one.ckpt")
        second = trainer(library, max_epochs=2, strategy=kind())
        second.fit(model := regression(library)(), loader(), ckpt_path="one.ckpt")
        return [name.partition(".")[2] for name in called], weights(model)

    assert on_both(program)[0][0] == ("setup" if choice else "load_checkpoint")


def test_an_accelerator_names_its_devices_in_lightnings_way():
    def program(library):
        class Pairs(library.accelerators.Accelerator):
            is_available = staticmethod(lambda: True)
            name = staticmethod(lambda: "pairs")
            auto_device_count = staticmethod(lambda: 3)
            parse_devices = staticmethod(lambda devices: 2 if devices == "a pair" else devices)
            get_parallel_devices = staticmethod(lambda count: [torch.device("cpu")] * count)
            setup_device = teardown = lambda *args: None

        strategy = library.strategies.DDPStrategy(Pairs())
        given = trainer(library, accelerator=Pairs(), devices="a pair", strategy="DDP")
        return given.num_devices, trainer(library, accelerator="auto", strategy=strategy).num_devices

    assert on_both(program) == (2, 3)


def test_ddp_brings_its_devices_and_plugins():
    devices = [torch.device("cpu")] * 2
    strategy = L.strategies.DDPStrategy(parallel_devices=devices, precision_plugin=L.plugins.HalfPrecision("bf16-true"))
    built = trainer(accelerator="auto", strategy=strategy)
    assert (built.world_size, built.precision) == (2, "bf16-true")


@pytest.mark.parametrize(("precision", "dtype"), [("64-true", torch.float64), ("bf16-true", torch.bfloat16)])
def test_a_true_precision_holds_in_configure_model_and_leaves_complex_numbers_alone(precision, dtype):
    model = with_hooks(Regression, configure_model=lambda self: setattr(self, "made", torch.zeros(1)))()
    model.register_buffer("phase", torch.tensor([1j]))
    (fitting := trainer(precision=precision)).fit(model, loader())
    fitting.save_checkpoint("one.ckpt")
    fitting.test(model, loader(), ckpt_path="one.ckpt", verbose=False)
    assert (model.made.dtype, model.dtype, model.phase.item()) == (dtype, dtype, 1j)


def test_setup_is_told_the_device_that_the_module_will_have():
    class Elsewhere(L.accelerators.CPUAccelerator):
        def device(self, index):
            return torch.device("meta")

    def setup(self, stage):
        raise LookupError(self.device.type)

    model = with_hooks(Regression, setup=setup)()
    with pytest.raises(LookupError, match="meta"):
        trainer(accelerator=Elsewhere()).fit(model, loader())


def test_a_modules_bar_replaces_one_of_another_class():
    own = with_hooks(L.callbacks.ProgressBar)()
    model = with_hooks(Regression, configure_callbacks=lambda self: own)()
    (fitting := trainer(enable_progress_bar=True)).fit(model, loader())
    assert fitting.callbacks == [own]
