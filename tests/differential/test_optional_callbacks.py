"""The prediction writer, the accumulation scheduler, weight averaging and `overfit_batches`, beside Lightning's."""

from pathlib import Path

import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

import reference_trainer as L
from tests.differential.harness import Observer, on_both
from tests.programs import Regression, loader, regression, trainer, weights, with_hooks

pytestmark = pytest.mark.filterwarnings("ignore:.*shuffling")


def fit(library, callbacks=(), ckpt_path=None, **flags):
    model = regression(library)(0.3)
    fitting = trainer(library, callbacks=list(callbacks), **{"max_epochs": 3, "gradient_clip_val": 0.5} | flags)
    fitting.fit(model, loader(6, shuffle=True), loader(shuffle="overfit_batches" in flags), ckpt_path=ckpt_path)
    return weights(model), fitting.global_step, fitting.callback_metrics.get("val_loss")


@pytest.mark.parametrize(("loaders", "workers"), [(1, 0), (2, 0), (1, 1)])
def test_a_writer_gets_predictions_and_indices(loaders, workers):
    def program(library):
        written = []

        class Writer(library.callbacks.BasePredictionWriter):
            def write_on_batch_end(self, trainer, pl_module, prediction, indices, batch, batch_idx, dataloader_idx):
                written.append((prediction.tolist(), indices, batch_idx, dataloader_idx))

            def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
                written.append((str(predictions), str(batch_indices)))

        data = [DataLoader(loader(3).dataset, 2, sampler=[5, 0, 3, 1, 4], num_workers=workers)] * loaders
        predicting = trainer(library, callbacks=[Writer("batch_and_epoch")])
        return written, predicting.predict(regression(library)(), data, return_predictions=False)

    written, returned = on_both(program)
    assert [each[1] for each in written[:3]] == [[5, 0], [3, 1], [4]]
    assert returned is None


def test_the_accumulation_window_follows_its_schedule():
    _, steps, _ = on_both(lambda each: fit(each, [each.callbacks.GradientAccumulationScheduler({1: 2, 2: 4})]))
    assert steps == 6 + 3 + 2


@pytest.mark.parametrize("amount", [2, 0.5])
def test_overfitting_repeats_the_first_batches(amount):
    assert on_both(lambda library: fit(library, overfit_batches=amount))[1] == (6 if amount == 2 else 9)


AVERAGES = {
    "mean": lambda library: library.callbacks.WeightAveraging(),
    "exponential": lambda library: library.callbacks.EMAWeightAveraging(decay=0.7, update_every_n_steps=2),
    "late": lambda library: library.callbacks.EMAWeightAveraging(decay=0.5, update_starting_at_step=4),
    "by_epoch": lambda library: library.callbacks.EMAWeightAveraging(None, True, 0.5, 0, None, 0),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_training_ends_with_the_average(kind):
    averaged = on_both(lambda library: fit(library, [AVERAGES[kind](library)], accumulate_grad_batches=2))
    assert averaged[0] != fit(L, accumulate_grad_batches=2)[0]


@pytest.mark.parametrize("step", [4, 6, 9])
@pytest.mark.parametrize("kind", [*AVERAGES, "accumulation"])
def test_they_resume_exactly(kind, step):
    make = AVERAGES.get(kind, lambda library: L.callbacks.GradientAccumulationScheduler({1: 2}))
    saver = L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(L, [make(L), saver], enable_checkpointing=True)
    with pytest.warns(UserWarning, match="callbacks that are absent"):
        assert fit(L, [make(L)], f"step={step}.ckpt") == whole


def test_a_checkpoint_from_inside_a_validation_has_the_average_and_the_module_gets_its_own_back():
    def validation_step(self, batch, batch_idx):
        if self.global_step:
            seen.append(weights(self))
            self.trainer.save_checkpoint("saved.ckpt")
            raise OverflowError

    seen, model, plain = [], with_hooks(Regression, validation_step=validation_step)(), Regression()
    with pytest.raises(OverflowError):
        trainer(callbacks=L.callbacks.WeightAveraging()).fit(model, loader(), loader())
    trainer().fit(plain, loader())
    assert weights(model) == weights(plain) != seen[0]
    assert weights(Regression.load_from_checkpoint("saved.ckpt")) == seen[0]
    current = torch.load("saved.ckpt")["current_model_state"]
    assert [each.tolist() for each in current.values()] == weights(plain)


def test_an_average_that_never_began_does_not_undo_training():
    def never(library):
        return fit(library, [library.callbacks.EMAWeightAveraging(update_starting_at_step=99)])

    assert never(L) == fit(L)
    assert never(pytorch_lightning)[0] == weights(Regression())


def test_testing_a_checkpoint_uses_its_average():
    fitting = trainer(max_epochs=2, callbacks=L.callbacks.WeightAveraging(), enable_checkpointing=True)
    fitting.fit(model := Regression(), loader())
    averaged = weights(model)
    fitting.test(model, loader(), ckpt_path="best", verbose=False)
    assert weights(model) == averaged


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: L.callbacks.BasePredictionWriter("step"), "write_interval"),
        (lambda: L.callbacks.GradientAccumulationScheduler({1: 0}), "scheduling"),
        (lambda: L.callbacks.EMAWeightAveraging(decay=2), "decay"),
        (lambda: fit(L, [L.callbacks.GradientAccumulationScheduler({1: 2})], accumulate_grad_batches=3), "not both"),
    ],
)
def test_what_cannot_work_is_refused(program, message):
    with pytest.raises(L.MisconfigurationException, match=message):
        program()


def test_throughput_has_lightnings_rows_and_leaves_validation_out_of_training_time(monkeypatch):
    def program(library):
        def step(self, batch, batch_idx):
            clock[0] += 1 if self.training else 10
            return self.loss(batch)

        observer = Observer(library)
        model = with_hooks(regression(library), training_step=step, validation_step=step, flops_per_batch=6)()
        monitor = library.callbacks.ThroughputMonitor(lambda batch: len(batch[0]), lambda _: 9, window_size=2)
        trainer(library, max_epochs=2, logger=observer.logger(), callbacks=monitor, log_every_n_steps=2).fit(
            model, loader(), loader(2)
        )
        steps = [row.pop("at step") for row in observer.rows if "validate/time" in row]
        assert steps == ([2, 4] if library is L else [2, 2])
        return observer.rows

    clock = [0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    latest = [row for row in on_both(program) if "train/time" in row][-1]
    assert (latest["train/time"], latest["train/device/samples_per_sec"]) == (8, 2)


@pytest.mark.parametrize("empty", [False, True])
def test_init_module_builds_in_the_trainers_dtype(empty):
    def program(library):
        before = torch.manual_seed(0).get_state()
        with trainer(library, precision="64-true").init_module(empty_init=empty):
            layer = torch.nn.Linear(2, 2)
        return layer.weight.dtype, torch.get_default_dtype(), torch.equal(torch.get_rng_state(), before)

    assert on_both(program) == (torch.float64, torch.float32, empty)


def test_barebones_only_trains():
    def program(library):
        fitting = library.Trainer(barebones=True, max_epochs=1, accelerator="cpu")
        with pytest.warns(UserWarning, match="barebones"):
            fitting.fit(model := regression(library)(), loader(), loader())
        with pytest.raises(ValueError, match="barebones=True, logger=True"):
            library.Trainer(barebones=True, logger=True)
        return weights(model), fitting.callbacks, fitting.loggers, fitting.callback_metrics, list(Path().iterdir())

    assert on_both(program)[1:] == ([], [], {}, [])
