"""A method that Lightning would call on a subclass is called here too, or the subclass is refused."""

import functools
import inspect
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import reference_trainer as L
from reference_trainer.trainer.idle_overrides import NEVER_CALLED
from tests.programs import QUIET, Regression, loader, regression, trainer, with_hooks

BUILT_INS = [
    (getattr(theirs, name), getattr(getattr(L, part), name))
    for part in ("accelerators", "callbacks", "loggers", "plugins", "profilers", "pytorch", "strategies")
    for theirs in [getattr(pl, part, pl)]
    for name in getattr(L, part).__all__
    if isinstance(getattr(theirs, name, None), type)
]
# Lightning only offers these, or needs them only for Fabric, its registries, its own old files or a check of arguments.
NOT_CALLED_BY_LIGHTNING = {
    *(
        "_legacy_state_key",
        "start_time",
        "end_time",
        "val_sanity_check_bar",
        "to_onnx",
        "to_tensorrt",
        "to_torchscript",
    ),
    *("_log_dict_through_fabric", "_setup_model_and_optimizers", "_setup_optimizer", "_verify_is_manual_optimization"),
    *("convert_output", "unscale_gradients"),
    *("name", "register_accelerators", "register_strategies", "get_registered_strategies"),
}


def methods(kind):
    return {name for name in dir(kind) if "__" not in name and inspect.isroutine(getattr(kind, name))}


@pytest.mark.parametrize(("theirs", "ours"), BUILT_INS, ids=lambda kind: kind.__name__)
def test_each_method_of_a_built_in_is_here_or_is_listed(theirs, ours):
    listed = {name for base, (names, _) in NEVER_CALLED.items() if issubclass(ours, base) for name in names.split()}
    assert methods(theirs) - methods(ours) - NOT_CALLED_BY_LIGHTNING <= listed
    assert not listed & methods(ours)


def noting(base, called):
    """A subclass that notes each call of a method that Lightning's class has."""

    def wrap(name):
        inherited = inspect.getattr_static(base, name)

        def method(self, *args, **kwargs):
            called.add(name)
            return inherited.__get__(self, base)(*args, **kwargs)

        return method

    theirs = getattr(pl.callbacks, base.__name__)
    names = (methods(theirs) & methods(base)) - methods(pl.Callback) - {"monitor_op"}
    return with_hooks(base, **{name: wrap(name) for name in names})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("EarlyStopping", {"monitor": "val_loss", "verbose": True}),
        ("ModelCheckpoint", {"monitor": "step", "mode": "max", "save_last": True}),
        ("ModelCheckpoint", {}),
        ("TQDMProgressBar", {}),
        ("WeightAveraging", {}),
    ],
)
def test_what_lightning_calls_is_called(name, options):
    def program(library):
        called = set()
        callback = noting(getattr(library.callbacks, name), called)(**options)
        flags = {"enable_checkpointing": name == "ModelCheckpoint", "enable_progress_bar": "Bar" in name}
        running = trainer(library, max_epochs=2, callbacks=[callback], default_root_dir=library.__name__, **flags)
        running.fit(model := regression(library)(), loader(), loader())
        running.test(model, loader())
        running.predict(model, loader())
        return called

    assert program(L) >= program(pl) - {"_resolve_refresh_rate"} > set()


def test_a_warm_up_for_early_stopping():
    def program(library):
        class WarmingUp(library.callbacks.EarlyStopping):
            checks = 0

            def _evaluate_stopping_criteria(self, current):
                self.checks += 1
                return (False, "warming up") if self.checks <= 5 else super()._evaluate_stopping_criteria(current)

        fitting = trainer(library, max_epochs=20, callbacks=[WarmingUp("val_loss", min_delta=99, patience=1)])
        fitting.fit(regression(library)(), loader(1), loader(1))
        return fitting.current_epoch

    assert program(L) == program(pl) == 7


def test_a_saver_ranks_by_a_value_that_it_adds_and_skips_what_it_says():
    def program(library):
        class Saver(library.callbacks.ModelCheckpoint):
            def _monitor_candidates(self, trainer):
                return super()._monitor_candidates(trainer) | {"gap": torch.tensor(abs(trainer.current_epoch - 1.0))}

            def _should_skip_saving_checkpoint(self, trainer):
                return trainer.current_epoch == 0 or super()._should_skip_saving_checkpoint(trainer)

        saver = Saver(library.__name__, "{epoch}-{gap}", monitor="gap", save_top_k=2)
        trainer(library, max_epochs=4, callbacks=[saver], enable_checkpointing=True).fit(
            regression(library)(), loader()
        )
        return sorted(each.name for each in Path(library.__name__).iterdir())

    assert program(L) == program(pl) == ["epoch=1-gap=0.0.ckpt", "epoch=2-gap=1.0.ckpt"]


def test_a_bar_shows_what_a_subclass_sets(capsys):
    class Bar(L.callbacks.TQDMProgressBar):
        test_description = property(lambda self: "Trial")

        def on_train_epoch_start(self, trainer, pl_module):
            super().on_train_epoch_start(trainer, pl_module)
            self.train_progress_bar.set_description(f"Round {trainer.current_epoch + 1}")

    running = trainer(callbacks=Bar(), enable_progress_bar=True)
    running.fit(model := Regression(), loader())
    running.test(model, [loader(2), loader(3)], verbose=False)
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("Round 1")
    assert second.startswith("Trial: 100% 5/5")


@pytest.mark.parametrize(
    ("base", "name"),
    [(L.callbacks.LearningRateMonitor, "_extract_stats"), (L.callbacks.RichProgressBar, "configure_columns")],
)
def test_an_override_that_would_never_run_is_refused_before_training(base, name):
    fitting = trainer(callbacks=with_hooks(base, **{name: lambda self: None})(), enable_progress_bar=True)
    with pytest.raises(L.MisconfigurationException, match=f"{base.__name__}.{name}` overrides"):
        fitting.fit(Regression(), loader())
    assert fitting.global_step == 0


def test_a_trainer_that_replaces_one_of_lightnings_connectors_is_refused():
    own = with_hooks(L.Trainer, _callback_connector=property(lambda self: None))
    with pytest.raises(L.MisconfigurationException, match="_callback_connector` overrides"):
        own(**QUIET, max_epochs=1).fit(Regression(), loader())


@pytest.mark.parametrize(
    ("base", "name"),
    [(L.Module, "on_train_end"), (L.Callback, "on_train_end"), (L.callbacks.Timer, "_check_time_remaining")],
)
def test_a_patch_of_a_base_class_that_would_never_run_is_refused(base, name, monkeypatch):
    monkeypatch.setattr(base, name, functools.wraps(L.Module.freeze)(lambda *args: None), raising=False)
    with pytest.raises(L.MisconfigurationException, match=name):
        trainer(max_time={"hours": 1}).fit(Regression(), loader())


def test_a_mixin_whose_hooks_would_be_hidden_is_refused():
    class Noting(pl.core.hooks.ModelHooks):
        def on_train_end(self):
            self.has_run = True

    trainer(pl).fit(theirs := type("Model", (regression(pl), Noting), {})(), loader())
    assert theirs.has_run
    with pytest.raises(L.MisconfigurationException, match=r"`Noting\.on_train_end` would never run"):
        trainer().fit(type("Model", (Regression, Noting), {})(), loader())


def test_a_strategy_keeps_its_own_precision_and_its_setup_may_take_the_trainer():
    class Doubling(L.strategies.SingleDeviceStrategy):
        precision_plugin = L.strategies.TruePrecision(torch.float64)

        def setup(self, trainer):
            super().setup(trainer)
            self.seen = trainer

    (fitting := trainer(strategy=Doubling())).fit(model := Regression(), loader())
    assert (model.dtype, fitting.strategy.seen) == (torch.float64, fitting)


def test_a_helper_that_only_shares_such_a_name_is_let_be():
    class Bar(L.callbacks.RichProgressBar):
        def on_fit_end(self, trainer, pl_module):
            self._update()

        def _update(self):
            self.has_run = True

    trainer(callbacks=(bar := Bar()), enable_progress_bar=True).fit(Regression(), loader())
    assert bar.has_run


def test_lightnings_module_inside_ours_gets_the_trainer():
    class Inner(pl.LightningModule):
        def forward(self):
            seen.append((self.global_step, self.current_epoch, self.dtype))
            self.log("inner", 1.0)

    class Outer(Regression):
        def training_step(self, batch, batch_idx):
            self.parts[0]()
            return self.loss(batch)

    seen, model = [], Outer()
    model.parts = torch.nn.ModuleList([Inner()])
    (fitting := trainer(max_epochs=2, precision="64-true")).fit(model, loader(2))
    assert seen == [(step, step // 2, torch.float64) for step in range(4)]
    assert fitting.callback_metrics["inner"] == 1
    assert "log" not in vars(model.parts[0])


def test_lightnings_own_objects_are_refused_with_the_way_out():
    for flags in ({"callbacks": pl.Callback()}, {"logger": pl.loggers.CSVLogger(".")}):
        with pytest.raises(L.MisconfigurationException, match="replace_lightning"):
            trainer(**flags)
    with pytest.raises(TypeError, match="replace_lightning"):
        trainer().fit(regression(pl)(), loader())
    with pytest.raises(L.MisconfigurationException, match="replace_lightning"):
        trainer().fit(Regression(), pl.utilities.CombinedLoader([loader()]))


ARGUMENTS = {
    "StochasticWeightAveraging": (0.1,),
    **dict.fromkeys(("CSVLogger", "EarlyStopping", "TensorBoardLogger"), ("name",)),
    "GradientAccumulationScheduler": ({0: 1},),
    "ThroughputMonitor": (len,),
}


@pytest.mark.parametrize("name", [*L.callbacks.__all__, "CSVLogger", "TensorBoardLogger", "LightningDataModule"])
def test_a_mixin_that_lightning_initializes_is_initialized(name):
    class Mixin:
        is_initialized = False

        def __init__(self):
            self.is_initialized = True

    def program(library):
        base = getattr(library.callbacks, name, None) or getattr(library.loggers, name, None) or getattr(library, name)
        return type(name, (base, Mixin), {})(*ARGUMENTS.get(name, ())).is_initialized

    assert program(L) >= program(pl)
