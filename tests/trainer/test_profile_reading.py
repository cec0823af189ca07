"""What a profile tells its reader: the verdict, the two parts of a run, metrics, workers, stalls and the page."""

import threading
import time

import pytest
import pytorch_lightning
import torch
import torchmetrics
from bs4 import BeautifulSoup
from torch.utils.data import DataLoader, Dataset, default_collate

import reference_trainer
from reference_trainer.profilers import Profile, SimpleProfiler, simple
from reference_trainer.profilers.__main__ import main
from spec.profiling.text import fitted_apart
from tests.programs import Regression, loader, regression, trainer, with_hooks

BOTH = pytest.mark.parametrize("library", [reference_trainer, pytorch_lightning], ids=["reference", "lightning"])
HOUR = 3600


@pytest.fixture
def skip(monkeypatch):
    """Moves the profiler's clock on. Real time runs too, but no stall of the machine can match an hour."""
    skipped = []
    monkeypatch.setattr(simple, "perf_counter", lambda: time.perf_counter() + sum(skipped))
    return skipped.append


def profile_of(model, library=reference_trainer, data=None, **options):
    profiler = SimpleProfiler(**options)
    trainer(library, profiler=profiler, num_sanity_val_steps=0).fit(model, data or loader(3), loader(2))
    return profiler.snapshot()


def opening(profile):
    return " ".join(profile.summary().partition("\nfetch ")[0].split())


@BOTH
def test_one_hook_is_split_between_training_and_evaluation(library, skip):
    def transfer(self, batch, dataloader_idx):
        skip(HOUR if self.trainer.training else 10 * HOUR)
        return batch

    profile = profile_of(with_hooks(regression(library), on_after_batch_transfer=transfer)(), library)
    hours = [round(profile.split(part)["transfer"] / HOUR) for part in ("training", "evaluation", None)]
    assert hours == [3, 20, 23]
    assert "87.0%: transfer 87.0%" in next(line for line in profile.summary().splitlines() if line.startswith("Eval"))
    assert "100% goes to transferring batches" in opening(profile)
    assert not [row for row in profile.tree() if "Stage" in row.name]
    profile.save("saved.json")
    assert Profile.load("saved.json").split("evaluation") == profile.split("evaluation")


@BOTH
def test_a_metrics_compute_has_a_row_and_its_own_advice(library, skip):
    class Slow(torchmetrics.MeanMetric):
        def compute(self):
            skip(HOUR)
            return super().compute()

    def validation_step(self, batch, batch_idx):
        self.metric.update(self.loss(batch))
        self.log("metric", self.metric)

    model = with_hooks(regression(library), validation_step=validation_step)()
    model.metric = Slow()
    profile = profile_of(model, library)
    assert (profile.rows()[0].name, profile.rows()[0].calls) == ("[Metric]Slow.compute", 1)
    assert "goes to computing metrics" in opening(profile)
    assert "Next: Compute that metric less often" in opening(profile)


def test_lightnings_trainer_gets_each_phase_and_the_files(skip):
    class Slow(torch.optim.SGD):
        def step(self, closure):
            skip(HOUR)
            return super().step(closure)

    def backward(self, loss):
        skip(2 * HOUR)
        loss.backward()

    base = regression(pytorch_lightning)
    model = with_hooks(base, backward=backward, configure_optimizers=lambda self: Slow(self.parameters()))()
    threads = threading.active_count()
    profile = profile_of(model, pytorch_lightning, dirpath=".", filename="run")
    assert {phase: round(seconds / HOUR) for phase, seconds in profile.split().items() if seconds > 60} == {
        "optimizer": 3,
        "backward": 6,
    }
    assert all(profile.split()[phase] for phase in ("fetch", "transfer", "forward", "trainer"))
    assert {row.path[0] for row in Profile.load("fit-run.json").tree() if "_step" in row.name} == {"[Trainer].fit"}
    with pytest.raises(ZeroDivisionError):
        profile_of(with_hooks(base, training_step=lambda *_: 1 / 0)(), pytorch_lightning)
    assert threading.active_count() == threads


class Samples(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(3), torch.ones(1)


def slow_collate(samples):
    time.sleep(0.01)
    return default_collate(samples)


def test_workers_time_has_rows_beside_the_tree():
    data = DataLoader(Samples(), batch_size=2, num_workers=2, collate_fn=slow_collate)
    profile = profile_of(Regression(), data=data)
    rows = {row.name: row for row in profile.rows()}
    dataset, collate = rows["[Workers]Samples.__getitem__"], rows["[Workers]Samples.collate"]
    assert (dataset.calls, collate.calls) == (3, 3)
    assert dataset.total_time >= 0.12
    assert collate.total_time >= 0.03
    assert profile.wall_time == pytest.approx(rows["[Trainer].fit"].total_time)
    assert data.collate_fn is slow_collate


def test_a_stalled_hook_is_named_with_its_stack_while_it_runs(capsys):
    def wait_to_be_noticed(self):
        deadline = time.monotonic() + 60
        while "wait_to_be_noticed" not in capsys.readouterr().err:
            assert time.monotonic() < deadline
            time.sleep(0.2)

    profile = profile_of(with_hooks(Regression, on_train_epoch_end=wait_to_be_noticed)(), stall_seconds=0.3)
    stall = next(each for each in profile.stalls if each.row == "[Module]Regression.on_train_epoch_end")
    assert "in wait_to_be_noticed" in "".join(stall.stack)
    profile.save("saved.json")
    assert "Stall: one call of [Module]Regression.on_train_epoch_end" in Profile.load("saved.json").summary()


@pytest.mark.parametrize("differ_at", [0, 17, 20, 30, 60, 90, 119])
def test_no_two_names_are_cut_alike(differ_at):
    names = ["x" * differ_at + middle + "x" * (119 - differ_at) for middle in ("a", "b", "ab", "x" * 40 + "c")]
    shown = fitted_apart(names, 52)
    assert len(set(shown.values())) == 4
    assert set(map(len, shown.values())) == {52}


def timed(skip, name, seconds):
    profiler = SimpleProfiler()
    with profiler.profile("[Trainer].fit"), profiler.profile(name):
        skip(seconds)
    return profiler.snapshot()


def test_the_page_draws_every_row_and_keeps_names_as_text(skip):
    timed(skip, "<script>alert(1)</script>", HOUR).save("saved.json")
    main(["saved.json", "--html", "page.html"])
    with open("page.html", encoding="utf-8") as file:
        page = BeautifulSoup(file, "html.parser")
    assert not page.find("script")
    assert page.select_one("details div.row span").text == "<script>alert(1)</script>"
    assert page.select_one(".split [data-phase=trainer]")["style"] == "width: 100.000%"


def test_a_slowdown_past_the_limit_fails(skip, capsys):
    timed(skip, "work", 100 * HOUR).save("before.json")
    timed(skip, "work", 112 * HOUR).save("after.json")
    main(["before.json", "after.json", "--max-slowdown", "15%"])
    main(["after.json", "before.json", "--max-slowdown", "0"])
    for arguments, status in ((["after.json", "--max-slowdown=10"], 1), (["--max-slowdown=10"], 2)):
        with pytest.raises(SystemExit) as exit:
            main(["before.json", *arguments])
        assert exit.value.code == status
    assert "FAILED: the run takes 12.0% more time; the limit is 10%." in capsys.readouterr().out
