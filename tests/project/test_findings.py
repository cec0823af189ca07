"""Each trainer's page of findings lists what it fails, and each script shows its finding without the suite."""

import ast
import fnmatch
import importlib.util
import re
import runpy
import sys
from pathlib import Path

import pytest

from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.explore.explorer import Explorer, Request
from tests.conftest import ROOT
from tests.releases import recorded

PAGES = ROOT / "docs" / "findings"
SCRIPTS = sorted((ROOT / "docs" / "examples" / "findings").glob("*/*.py"))
RESULTS = {"pytorch-lightning": recorded.releases()[-1], **{name: name for name in recorded.OTHER_TRAINERS}}

LAST_LINES = {
    "lightning/epoch_start_skipped_on_resume": "expected the epochs [1, 2] to start, seen [2]",
    "lightning/eval_mode_after_predict_error": "expected training=True, seen False",
    "lightning/loader_argument_dropped": "expected [10, 20], seen [1, 2]",
    "keras/validation_order_replayed": "expected 5, seen 1",
    "lightning/average_not_tested": "expected a test of the average 2.0, seen 3.0",
    "lightning/average_starts_untrained": "seen [0.0, 0.0]",
    "lightning/backbone_frozen_again": "seen no change",
    "lightning/equal_parameter_never_trained": "to grow from 1.0, seen 1.0",
    "lightning/last_is_stale": "expected last.ckpt from step 4, seen 1",
    "lightning/lottery_ticket_not_reset": "expected the weights [0.0, 0.0, 3.0], seen [0.0, 0.0, 4.0]",
    "lightning/manual_time_saves_nothing": "expected a checkpoint, seen []",
    "lightning/none_lost_in_csv": "expected None, seen ''",
    "lightning/pruning_lost_on_resume": "expected 1 zero after either resume, seen 0 and RuntimeError",
    "lightning/stochastic_average_not_saved": "expected the average 2.0, seen 4.0",
    "lightning/stochastic_average_stepped": "as without the layer, seen 3.0",
    "lightning/thawed_part_frozen_again": "expected 3.0 updates of the thawed part, seen 1.0",
    "lightning/train_bn_ignored": "expected the frozen bias to stay 0.0, seen 3.0",
    "lightning/weights_only_not_averaged": "expected the average 2.0, seen 3.0",
    "transformers/best_not_loaded": "expected the model from step 2, seen 6",
    "keras/best_buffers_not_restored": "expected the running mean of epoch 0, seen that of epoch 2",
    "lightning/debug_run_saves_last": "expected no file, seen ['last.ckpt']",
    "lightning/resume_restarts_validation_steps": "expected the steps [0, 1, 2, 3], seen [0, 1, 0, 1]",
    "lightning/workers_resume_first_order": "seen [0, 1, 0, 3]",
    "lightning/frozen_batch_refused": "seen ValueError",
    "lightning/own_order_shuffled": "seen another",
    "lightning/unseeded_ranks_overlap": "seen fewer",
    "lightning/double_resumed_as_float": "expected the weight 0.1, seen 0.10000000149011612",
    "lightning/step_limit_ranks_stale_score": "expected step 15 to score 7.0 or nothing, seen 0.0",
    "lightning/min_steps_finishes_epoch": "expected 3 steps, seen 10",
    "lightning/epoch_end_resume_with_step_limit": "seen [(0, 4)]",
    "lightning/open_batch_counted": "expected the steps [1, 2, 3], seen [2, 3, 4]",
    "lightning/second_resume_repeats_index": "expected the indices [1, 2], seen [0, 1, 2]",
    "lightning/resumed_monitor_missing": "seen RuntimeError",
    "lightning/stopped_job_trains_on": "expected to stay at step 6, seen 9",
    "lightning/metric_after_validate": "seen RuntimeError",
    "lightning/background_save_outlives_removal": "expected 1 file, seen 3",
    "lightning/ranked_by_stale_score": "expected the best checkpoint at step 4, seen 6",
    "lightning/synced_mean_inflated": "expected the mean 1.0, seen 1.5",
    "lightning/metric_object_mixes_loaders": "seen [1.0, 3.0]",
    "lightning/raw_optimizer_saves_nothing": "seen 0 files and 0 warnings",
    "lightning/early_stop_every_batch": "expected a stop after 3 steps, seen 30",
    "lightning/scaled_window_lost": "as without a scaler, seen 0.0",
    "lightning/scaled_gradients_clipped": "expected an update of 0.5, seen 0.0078125",
    "lightning/batch_sampler_not_told": "expected the epochs [0, 1, 2], seen []",
    "lightning/step_value_repeated": "seen [0, 1, 2]",
    "lightning/schedule_advances_on_overflow": "expected 0 scheduler steps, seen 2",
    "lightning/epoch_start_resume_skips_epoch": "seen [5]",
    "lightning/step_limit_resume_skips_batches": "expected 10 steps, seen 6",
    "lightning/plateau_step_lost": "expected the weight 5.5, seen 7.0",
    "lightning/dataloader_iter_index_lags": "seen [2, 4, 5]",
    "lightning/clipping_skipped_step": "seen RuntimeError",
    "lightning/reload_restarts_validation_steps": "seen [0, 1, 0, 1]",
    "lightning/callback_state_unprofiled": "expected rows for ['state_dict', 'load_state_dict'], which ran, seen []",
    "lightning/clip_gradients_unprofiled": "clip_gradients: expected 3 records, seen 0",
    "lightning/component_hooks_unprofiled": "Precision: expected rows for the 14 hooks that ran, seen 0",
    "lightning/data_position_lost": "expected [(2, 2), (3, 3)], seen [(2, 0), (3, 1)]",
    "lightning/empty_cycled_loader": "lengths 0 and 3: expected 3 steps or an error, seen 0 steps",
    "lightning/eval_mode_after_error": "expected training mode, seen eval mode",
    "lightning/first_fetch_unprofiled": "expected [True, True, True] as with a length, seen [False, True, True]",
    "lightning/loader_count_changes": "expected loader_0 and loader_1, seen MisconfigurationException",
    "lightning/loader_state_lost": "with the estimate: expected batches [2, 3], seen [0, 1]",
    "lightning/log_after_exception": "a datamodule's on_exception: expected refused, seen accepted",
    "lightning/manual_backward_unprofiled": "manual: expected 3 records of backward, seen 0",
    "lightning/pending_validation_lost": "expected validation at the steps [2, 4, 6, 8], seen [4, 6, 8]",
    "lightning/reload_missed_on_resume": "expected loaders built in the epochs [3, 3, 3, 3], seen [2, 2, 2, 2]",
    "lightning/reloaded_loader_started_twice": "expected 5 iter() calls in 5 epochs, seen 9",
    "lightning/stop_iteration_swallowed": "expected an exception, seen a normal return after 0 of 6 steps",
    "lightning/teardown_skipped": "expected setup and teardown, seen ['setup']",
    "lightning/validation_skipped": "a limit of 5: expected 2 validations, seen 0",
    "lightning/accumulated_gradients_lost": "with dataloader_iter: expected the gradient 11.0, seen 10.0",
    "lightning/looked_ahead_batch_lost": "without a length: expected batches [2, 3], seen [3]",
    "lightning/evaluation_padded": "two ranks: expected 3.0, seen 2.625",
    "lightning/damaged_checkpoint": "one bit flipped: expected an error, seen other weights",
    "lightning/resume_not_exact": "which differs in ['draw', 'gradient', 'mean']",
    "lightning/scheduler_frequency": "expected 3 scheduler steps, seen 6",
    "lightning/sigterm_succeeds": "seen status 0 and teardown=False",
    "lightning/stray_hooks_ignored": "expected a warning for each, seen one for []",
    **{f"{name}/nothing_to_train_on": "a normal return after 3 steps" for name in ("lightning", "ignite", "torchtnt")},
    "ignite/exception_handler_twice": "expected 1 call of the handler, seen 2",
    "ignite/handlers_get_raw_batch": "expected a batch on meta, seen cpu",
    "ignite/modes_not_kept": "expected training=False, seen True",
    "ignite/profiler_gaps": "expected 2 records, seen 1",
    "fastai/bare_exception_replaced": "expected NotImplementedError, seen IndexError",
    "fastai/leftover_gradients": "expected [1.0, 1.0], seen [1.0, 1.5]",
    "fastai/skipped_epochs_run_hooks": "expected kept, seen overwritten",
    "fastai/stop_iteration_swallowed": "seen a normal return with 0 of 2 calls of the later callback",
    "ignite/data_position_lost": "expected [2, 3], seen [0, 1]",
    "ignite/evaluation_padded": "expected 2.0, seen 1.667",
    "ignite/finished_run_restarts": "expected 0 steps, seen 6",
    "keras/exception_replaced": "expected BadBatch, seen RuntimeError",
    "keras/loader_started_twice": "expected 3 iter() calls in 3 epochs, seen 6",
    "keras/order_replayed": "expected [3, 4], seen [1, 2]",
    "keras/restored_epoch_kept": "expected the epochs [0, 1, 2], seen [2]",
    "mmengine/own_checkpoint_refused": "expected a resumed run, seen UnpicklingError",
    "mmengine/schedule_frozen": "expected 0.125, seen 0.5",
    "mmengine/stop_request_kept": "expected 3 epochs, seen 1",
    "mmengine/type_error_replaced": "expected BadBatch, seen TypeError",
    "mmengine/validation_loss_of_one_rank": "expected 1.0, seen 0.0",
    "mmengine/validation_loss_unweighted": "expected 1.0, seen 1.5",
    "skorch/batch_schedule_rewinds": "expected [0.125, 0.0625, 0.03125], seen [0.5, 0.25, 0.125]",
    "torchtnt/fetched_batch_lost": "expected [2, 3], seen [3]",
    "torchtnt/reported_loss_scaled": "expected [1.0, 1.0], seen [0.5, 0.5]",
    "torchtnt/resume_repeats_epoch": "expected [2, 3], seen [0, 1, 2, 3]",
    "transformers/open_forward_unscaled": "expected an update of 1.0, seen 4.0",
    "transformers/step_past_the_limit": "expected 0 steps, seen 1",
    "transformers/stream_restarts": "expected [2, 3, 0, 1], seen [0, 1, 2, 3]",
    "torchtnt/callbacks_untimed": "a callback that ran 3 times: expected a row, seen []",
    "torchtnt/capped_epochs": "expected [0, 1, 2, 0, 1, 2], seen [0, 1, 2]",
    "torchtnt/evaluation_sampler_not_told": "expected calls of set_epoch, seen [(), ()]",
    "torchtnt/modes_not_kept": "expected training=True, seen False",
    "torchtnt/stop_iteration_swallowed": "seen a normal return after 1 of 3 steps",
    "transformers/modes_not_kept": "expected training=False, seen True",
    "transformers/moved_twice": "expected 3 calls of .to(), seen 6",
    "fastai/stale_gradient": "expected 1.0, seen 2.0",
    "fastai/trackers_crash_on_resume": "seen ['IndexError', 'IndexError']",
    "ignite/epoch_started_twice": "expected [1.0, 0.5, 0.5], seen [0.5, 0.25, 0.25]",
    "ignite/first_pass_not_resumable": "expected a loaded state, seen ValueError",
    "ignite/nan_stays_best": "seen ['model_nan.pt']",
    "ignite/profiler_swallows_errors": "seen a normal return after 2 of 3 steps",
    "ignite/run_after_error_does_nothing": "expected steps, seen 0 and the result None",
    "keras/best_checkpoint_overwritten": "expected 0.0, seen 2.0",
    "keras/data_position_lost": "expected the batches [0, 1, 2, 3], seen [0, 1, 0, 1]",
    "keras/missing_weights_ignored": "the epochs [0, 1, 2], seen [2]",
    "keras/nan_stays_best": "seen ['1.keras']",
    "keras/patience_forgotten": "expected a stop after 4 epochs, seen 7",
    "keras/resume_repeats_epoch": "expected 4 updates, seen 7",
    "keras/second_resume_starts_over": "expected the epochs [2], seen [0, 1, 2]",
    "keras/uneven_shares_hang": "expected both ranks to return, seen the ranks [1]",
    "mmengine/loaded_weights_reset": "expected the weight 11.0, seen 1.0",
    "mmengine/patience_forgotten": "expected a stop after 4 epochs, seen 7",
    "mmengine/saved_epoch_skipped": "expected 3 epochs in all, seen 2",
    "skorch/best_checkpoint_overwritten": "expected the model with 1.0, seen 2.0",
    "skorch/epoch_schedule_decays_twice": "expected [1.0, 0.5], seen [1.0, 0.25]",
    "skorch/evaluation_padded": "expected 2.0, seen 1.667",
    "skorch/failed_save_silent": "seen 0 files and 0 warnings",
    "skorch/missing_weights_ignored": "expected an error or epoch 1, seen epoch 4",
    "skorch/patience_forgotten": "expected a stop after 4 epochs, seen 7",
    "torchtnt/early_checkpoint_refused": "expected a restored unit, seen CheckpointException",
    "torchtnt/evaluation_after_error": "expected 3 steps, seen 0",
    "torchtnt/step_limit_resume_skips_batches": "expected 10 steps, seen 6",
    "transformers/stopped_run_trains_on": "expected the run to stay at step 2, seen 3",
}


def name_of(script):
    return f"{script.parent.name}/{script.stem}"


each_script = pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
each_trainer = pytest.mark.parametrize("trainer", RESULTS)


def sections(trainer):
    """What the trainer's page says of `run`, and what it says of `explore`."""
    page = (PAGES / f"{trainer}.md").read_text(encoding="utf-8")
    of_run, _, of_explore = page.partition("## What `explore` adds\n")
    return of_run, of_explore


def rows(trainer):
    """The level, the ids of the failing checks and the script link of each row of the trainer's table."""
    results = recorded.read(RESULTS[trainer])
    section, _ = sections(trainer)
    assert section.startswith(f"# Findings: {trainer} {results['version']}\n")
    judged = all_checks().keys() - set(results["unsupported"])
    for line in [line for line in section.splitlines() if line.startswith("|")][2:]:
        _, level, checks, link = (cell.strip() for cell in line.strip("|").split("|"))
        ids = []
        for pattern in re.findall(r"`([^`]+)`", checks):
            matches = fnmatch.filter(judged, pattern)
            assert matches, f"{pattern} names no check"
            ids += matches
        assert link != "none" or level == "should", line
        yield level, ids, None if link == "none" else re.fullmatch(r"\[.+\]\((.+)\)", link)[1]


@each_script
def test_script_shows_its_finding_and_leaves_no_file(script, capsys):
    trainer = script.parent.name
    if trainer not in ("lightning", *recorded.TESTED_TRAINERS) and not importlib.util.find_spec(trainer):
        pytest.skip(f"`tox -e trainers` has {trainer}")
    runpy.run_path(str(script), run_name="__main__")
    assert LAST_LINES[name_of(script)] in capsys.readouterr().out.splitlines()[-1]
    assert not list(Path.cwd().iterdir())


@each_script
def test_script_imports_only_torch_its_trainer_and_the_standard_library(script):
    modules = []
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append("." * node.level + (node.module or ""))
    trainer = script.parent.name.replace("lightning", "pytorch_lightning")
    allowed = {"torch", trainer, {"pytorch_lightning": "torchmetrics", "skorch": "accelerate"}.get(trainer)}
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names <= allowed


@each_trainer
def test_page_names_each_failing_check_once(trainer):
    named = [check_id for _, ids, _ in rows(trainer) for check_id in ids]
    assert sorted(named) == sorted(recorded.read(RESULTS[trainer])["fail"])


@each_trainer
def test_page_gives_each_row_its_gravest_level(trainer):
    for level, ids, link in rows(trainer):
        assert min(all_checks()[check_id].level for check_id in ids) == level, link


@pytest.mark.parametrize("trainer", ["pytorch-lightning", *recorded.TESTED_TRAINERS])
def test_each_explored_finding_replays(trainer):
    ids = re.findall(r"`(explore/[^`]+)`", sections(trainer)[1])
    explorer = Explorer([Runner(trainer)], Request(budget=0, replays=ids))
    explorer.run(lambda *progress: None)
    assert ids
    assert {result.id: result.status for result in explorer.report().results} == dict.fromkeys(ids, "fail")


def test_pages_link_every_script():
    links = [link for trainer in RESULTS for link in re.findall(r"\]\((.+\.py)\)", sections(trainer)[1])]
    explored = {(PAGES / link).resolve() for link in links}
    assert sorted((PAGES / link).resolve() for trainer in RESULTS for _, _, link in rows(trainer) if link) == [
        each for each in SCRIPTS if each not in explored
    ]
    assert set(map(name_of, SCRIPTS)) == set(LAST_LINES)


def test_the_index_links_each_page():
    index = PAGES.with_suffix(".md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"\(findings/(.+)\.md\)", index)) == sorted(RESULTS)
