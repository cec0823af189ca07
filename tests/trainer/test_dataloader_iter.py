"""Steps that pull their own batches."""

import pytest

from reference_trainer import MisconfigurationException
from tests.programs import Regression, trainer, weights
from tests.trainer.helpers import Sized, Unsized, calls, module, number_of

STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step"}
every_entry_point = pytest.mark.parametrize("entry", STEPS)
sized_or_not = pytest.mark.parametrize("kind", [Sized, Unsized])


def run(entry, step, loader, methods=None, **flags):
    ran = trainer(**flags)
    getattr(ran, entry)(module(**{STEPS[entry]: step}, **(methods or {})), loader)
    return ran


@every_entry_point
@sized_or_not
def test_two_pulls_a_step(entry, kind):
    seen, loader = [], kind(64)

    def step(self, dataloader_iter, batch_idx):
        pulled_before = loader.pulled
        first, second = next(dataloader_iter), next(dataloader_iter)
        seen.append((batch_idx, pulled_before, number_of(first), number_of(second)))
        return self.loss(first) + self.loss(second)

    ran = run(entry, step, loader)
    assert seen == [(i, i, i, i + 1) for i in range(0, 64, 2)]
    assert (ran.data_fetcher.fetched, ran.global_step) == (64, 32 if entry == "fit" else 0)


@every_entry_point
def test_batches_come_bare_and_untransferred_unless_indexed(entry):
    seen, batches = [], list(Sized(2))

    def step(self, dataloader_iter):
        seen.append(next(dataloader_iter))
        return self.loss(batches[0])

    transfer = {"on_before_batch_transfer": lambda self, batch, dataloader_idx: "transferred"}
    run(entry, step, batches, transfer)
    assert list(map(id, seen)) == list(map(id, batches))
    run(entry, step, batches, transfer, indexed_dataloader_iter=True)
    assert [(number_of(batch), *position) for batch, *position in seen[2:]] == [(0, 0, 0), (1, 1, 0)]


@sized_or_not
@pytest.mark.parametrize("accumulate", [1, 2])
def test_automatic_optimization_equals_an_ordinary_step(kind, accumulate):
    ordinary = Regression()
    trainer(max_epochs=2, accumulate_grad_batches=accumulate).fit(ordinary, kind(5))
    ran = run(
        "fit",
        lambda self, dataloader_iter: self.loss(next(dataloader_iter)),
        kind(5),
        max_epochs=2,
        accumulate_grad_batches=accumulate,
    )
    assert weights(ran.lightning_module) == weights(ordinary)


def test_validation_after_the_last_batch_sees_the_update_of_its_short_window():
    steps = []
    methods = {
        "training_step": lambda self, dataloader_iter: self.loss(next(dataloader_iter)),
        "on_validation_start": lambda self: steps.append(self.global_step),
    }
    trainer(max_epochs=2, accumulate_grad_batches=2, num_sanity_val_steps=0).fit(module(**methods), Sized(5), Sized(1))
    assert steps == [3, 6]


@sized_or_not
def test_manual_optimization_equals_an_ordinary_step(kind):
    def step(self, dataloader_iter):
        loss = self.loss(next(dataloader_iter))
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    ordinary = Regression()
    trainer(max_epochs=2).fit(ordinary, kind(5))
    ran = run("fit", step, kind(5), {"automatic_optimization": False}, max_epochs=2)
    assert (weights(ran.lightning_module), ran.global_step) == (weights(ordinary), 10)


@every_entry_point
@sized_or_not
@pytest.mark.parametrize("limit", [None, 5])
def test_a_step_that_runs_one_batch_ahead_processes_them_all(entry, kind, limit):
    held, processed = [], []

    def step(self, dataloader_iter):
        if not held:
            held.append(next(dataloader_iter))
        held.append(next(dataloader_iter, None))
        processed.append(number_of(held[-2]))
        return self.loss(held[-2])

    run(entry, step, kind(64), limit_train_batches=limit, limit_val_batches=limit, limit_test_batches=limit)
    assert processed == list(range(limit or 64))


@every_entry_point
@sized_or_not
def test_a_batch_limit_stops_the_pulls(entry, kind):
    loader = kind(9)
    limits = {"limit_train_batches": 3, "limit_val_batches": 3, "limit_test_batches": 3}
    run(entry, lambda self, dataloader_iter: self.loss(next(dataloader_iter)), loader, **limits)
    assert loader.pulled == 3


def test_every_pull_is_profiled():
    def step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)) + self.loss(next(dataloader_iter))

    ran = run("fit", step, Sized(64), fast_dev_run=1, profiler="simple")
    assert calls(ran)["[TrainingEpochLoop].train_dataloader_next"] == 2


def test_stop_iteration_ends_the_epoch_cleanly():
    def training_step(self, dataloader_iter, batch_idx):
        if batch_idx == 3:
            raise StopIteration
        return self.loss(next(dataloader_iter))

    ran = trainer(max_epochs=2, profiler="simple")
    ran.fit(module(training_step=training_step), Sized(9), Sized(1))
    assert (ran.global_step, ran.current_epoch, ran.profiler.current_actions) == (6, 2, {})
    assert calls(ran)["[EvaluationEpochLoop].val_dataloader_idx_0_next"] == 2


def test_several_evaluation_loaders():
    seen = []

    def step(self, dataloader_iter):
        seen.append(next(dataloader_iter)[1:])

    with pytest.raises(MisconfigurationException, match="dataloader_idx"):
        run("validate", step, [Sized(2), Unsized(1)])

    def aware_step(self, dataloader_iter, dataloader_idx):
        seen.append((*next(dataloader_iter)[1:], dataloader_idx))

    run("validate", aware_step, [Sized(2), Unsized(1)], indexed_dataloader_iter=True)
    assert seen == [(0, 0, 0), (1, 0, 0), (0, 1, 1)]


@every_entry_point
def test_logging_needs_a_batch_size(entry):
    def logging_with(**options):
        def step(self, dataloader_iter):
            batch = next(dataloader_iter)
            self.log("number", number_of(batch), on_step=False, on_epoch=True, **options)
            return self.loss(batch)

        return step

    with pytest.raises(MisconfigurationException, match=r"dataloader_iter.*batch_size="):
        run(entry, logging_with(), Sized(3))
    assert run(entry, logging_with(batch_size=2), Sized(3)).callback_metrics == {"number": 1}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("on_train_batch_start", lambda self, *args: None),
        ("on_train_batch_end", lambda self, *args: None),
        ("truncated_bptt_steps", 2),
    ],
)
def test_what_cannot_work_is_refused_before_training(name, value):
    loader = Sized(2)
    with pytest.raises(MisconfigurationException, match=f"{name}.*dataloader_iter"):
        run("fit", lambda self, dataloader_iter: self.loss(next(dataloader_iter)), loader, {name: value})
    assert loader.passes == 0


def test_truncated_bptt_is_refused_under_automatic_optimization():
    with pytest.raises(MisconfigurationException, match="manual optimization"):
        trainer().fit(module(truncated_bptt_steps=2), Sized(1))


def test_truncated_bptt_is_the_modules_own_under_manual_optimization():
    def training_step(self, batch):
        for _ in range(self.truncated_bptt_steps):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    manual = {"automatic_optimization": False, "truncated_bptt_steps": 2}
    (fitted := trainer()).fit(module(training_step=training_step, **manual), Sized(3))
    assert fitted.global_step == 6
    with pytest.raises(MisconfigurationException, match="dataloader_iter"):
        trainer().fit(module(training_step=lambda self, dataloader_iter: None, **manual), Sized(3))
