"""What the simple profiler records, and where its summary goes."""

import pytest
import torch

from reference_trainer.profilers import Profiler, SimpleProfiler
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, Unsized, callback, calls, datamodule, module

TRANSFER_HOOKS = ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
TRAIN_FETCH = "[TrainingEpochLoop].train_dataloader_next"


@pytest.mark.parametrize("hook", TRANSFER_HOOKS)
@pytest.mark.parametrize("provider", ["nobody", "module", "datamodule"])
def test_a_transfer_hook_has_a_row_under_its_provider(hook, provider):
    override = {hook: lambda self, batch, *rest: batch}
    model = module(**(override if provider == "module" else {}))
    data = datamodule(3, **(override if provider == "datamodule" else {}))
    fitted = trainer(profiler="simple", limit_val_batches=0)
    fitted.fit(model, data)
    owner = "[DataModule]DataModule" if provider == "datamodule" else "[Module]Regression"
    assert {name: count for name, count in calls(fitted).items() if name.endswith(hook)} == {f"{owner}.{hook}": 3}


def test_optimization_hooks_have_rows_without_being_overridden():
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]

    fitted = trainer(profiler="simple", gradient_clip_val=0.1)
    fitted.fit(module(configure_optimizers=configure_optimizers), Sized(3))
    for hook in ("configure_gradient_clipping", "clip_gradients", "backward", "lr_scheduler_step"):
        assert calls(fitted)[f"[Module]Regression.{hook}"] == 3


def test_hooks_that_a_manual_step_calls_have_rows():
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.clip_gradients(self.optimizers(), gradient_clip_val=0.1)
        self.optimizers().step()

    fitted = trainer(profiler="simple")
    fitted.fit(module(automatic_optimization=False, training_step=training_step), Sized(3))
    assert calls(fitted)["[Module]Regression.backward"] == calls(fitted)["[Module]Regression.clip_gradients"] == 3


def test_checkpoint_hooks_have_rows_for_the_module_and_every_callback():
    def new_trainer():
        return trainer(profiler="simple", callbacks=[callback(), callback(state_dict=lambda self: {"a": 1})])

    saver, loader = new_trainer(), new_trainer()
    saver.fit(Regression(), Sized(1))
    saver.save_checkpoint("saved.ckpt")
    loader.fit(Regression(), Sized(1), ckpt_path="saved.ckpt")
    for host in ("[Module]Regression", "[Callback]Callback", "[Callback]Callback#2"):
        assert calls(saver)[f"{host}.on_save_checkpoint"] == calls(loader)[f"{host}.on_load_checkpoint"] == 1
    assert calls(saver)["[Callback]Callback#2.state_dict"] == calls(loader)["[Callback]Callback#2.load_state_dict"] == 1


def test_fetch_rows_name_their_stage_and_loader():
    fitted, model = trainer(profiler="simple", num_sanity_val_steps=1), Regression()
    fitted.fit(model, Sized(4), [Sized(2), Sized(3)])
    fitted.test(model, Sized(5), verbose=False)
    fitted.predict(model, Sized(6))
    assert {name: count for name, count in calls(fitted).items() if name.endswith("_next")} == {
        TRAIN_FETCH: 4,
        "[EvaluationEpochLoop].sanity_dataloader_idx_0_next": 1,
        "[EvaluationEpochLoop].sanity_dataloader_idx_1_next": 1,
        "[EvaluationEpochLoop].val_dataloader_idx_0_next": 2,
        "[EvaluationEpochLoop].val_dataloader_idx_1_next": 3,
        "[EvaluationEpochLoop].test_dataloader_idx_0_next": 5,
        "[PredictionEpochLoop].predict_dataloader_idx_0_next": 6,
    }
    assert [count for name, count in calls(fitted).items() if name.endswith("dataloader_iter")] == [1] * 7


def test_fast_dev_run_durations_outlast_later_entry_points():
    fitted, model = trainer(profiler="simple", fast_dev_run=2), Regression()
    fitted.fit(model, Sized(5), [Sized(5), Sized(5)])
    rows = [TRAIN_FETCH, *(f"[EvaluationEpochLoop].val_dataloader_idx_{index}_next" for index in (0, 1))]
    after_fit = [fitted.profiler.recorded_durations[row] for row in rows]
    assert [[duration > 0 for duration in durations] for durations in after_fit] == [[True, True]] * 3
    fitted.test(model, Sized(5), verbose=False)
    fitted.predict(model, Sized(5))
    assert [fitted.profiler.recorded_durations[row] for row in rows] == after_fit


def test_every_fetch_of_an_unsized_loader_is_inside_a_span_that_closes():
    covered = []

    class Watching(Unsized):
        def _batches(self):
            for each in super()._batches():
                covered.append(TRAIN_FETCH in fitted.profiler.current_actions)
                yield each

    fitted = trainer(profiler="simple", max_epochs=2)
    fitted.fit(Regression(), Watching(3), Unsized(2))
    assert covered == [True] * 6
    assert fitted.profiler.current_actions == {}


def test_self_time_leaves_out_inner_spans():
    profiler = SimpleProfiler()
    with profiler.profile("outer"), profiler.profile("inner"):
        assert list(profiler.current_actions) == ["outer", "inner"]
    rows = {row.name: row for row in profiler.rows()}
    assert rows["outer"].self_time == pytest.approx(rows["outer"].total_time - rows["inner"].total_time)


def test_only_the_latest_durations_are_kept_but_all_are_counted():
    profiler = SimpleProfiler()
    timed = profiler.timed("call", lambda: None)
    for _ in range(1200):
        timed()
    assert (len(profiler.recorded_durations["call"]), profiler.rows()[0].calls) == (1000, 1200)


def test_stopping_a_span_that_never_started():
    with pytest.raises(ValueError, match="never started"):
        SimpleProfiler().stop("unknown")


def test_a_profiler_needs_only_start_and_stop():
    events = []

    class Listing(Profiler):
        def start(self, action_name):
            events.append(("start", action_name))

        def stop(self, action_name):
            events.append(("stop", action_name))

    trainer(profiler=Listing()).fit(Regression(), Sized(1))
    assert (events[0], events[-1]) == (("start", "[Trainer].fit"), ("stop", "[Trainer].fit"))
    assert events[events.index(("start", TRAIN_FETCH)) + 1] == ("stop", TRAIN_FETCH)


def test_the_summary_is_printed_without_a_filename(capsys):
    trainer(profiler="simple").fit(Regression(), Sized(1))
    assert capsys.readouterr().out.startswith("Profile of ")


@pytest.mark.parametrize(("dirpath", "folder"), [(None, "root"), ("chosen/deep", "chosen/deep")])
def test_the_summary_goes_to_a_file_for_each_entry_point(tmp_path, capsys, dirpath, folder):
    fitted = trainer(profiler=SimpleProfiler(dirpath, "times"), default_root_dir=tmp_path / "root")
    fitted.fit(Regression(), Sized(1))
    fitted.test(dataloaders=Sized(1), verbose=False)
    written = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.txt"))
    assert written == [f"{folder}/fit-times.txt", f"{folder}/test-times.txt"]
    assert (tmp_path / written[1]).read_text() == fitted.profiler.summary() + "\n"
    assert capsys.readouterr().out == ""
