"""`AdvancedProfiler`, the short summary, and Lightning's options for torch's profiler."""

import copy
import pstats
from pathlib import Path

import pytest
import torch

from reference_trainer import MisconfigurationException
from reference_trainer.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from tests.programs import Regression, loader, trainer


def functions_in(path):
    return {name for _, _, name in pstats.Stats(str(path)).stats}


def test_a_function_counts_for_the_innermost_span():
    profiler = AdvancedProfiler(dump_stats=True)
    with profiler.profile("outer/../span"):
        with profiler.profile("inner"):
            loader(1)
        Regression()
    profiler.describe()
    assert {"loader", "manual_seed"} & functions_in("outer_.._span.prof") == {"manual_seed"}
    assert "loader" in functions_in("inner.prof")
    assert copy.deepcopy(profiler).dump_stats
    with pytest.raises(ValueError, match="has not been started"):
        profiler.stop("inner")


def test_each_entry_point_has_its_own_tables(capsys):
    (running := trainer(profiler="advanced")).fit(model := Regression(), loader(1))
    assert "Functions called in [Module]Regression.training_step" in capsys.readouterr().out
    running.test(model, loader(1))
    printed = capsys.readouterr().out
    assert "(test_step)" in printed
    assert "training_step" not in printed


def test_a_short_summary_has_only_calls_and_totals():
    trainer(profiler=SimpleProfiler(filename="short", extended=False)).fit(Regression(), loader(3))
    lines = [line.split()[1:] for line in Path("fit-short.txt").read_text().splitlines()]
    assert lines[0] == ["1", "calls", "[Trainer].fit"]
    assert ["3", "calls", "[Module]Regression.training_step"] in lines


def test_torchs_profiler_works_without_a_trainer():
    options = {"group_by_input_shapes": True, "record_module_names": True, "table_kwargs": {"header": "Alone"}}
    profiler, model = PyTorchProfiler(filename="alone", **options), Regression()
    with profiler.profile("mine"):
        model(torch.ones(5, 3))
    profiler.describe()
    assert {"mine", "[Layer]Linear", "aten::addmm"} <= {event.name for event in profiler.function_events}
    assert all(text in Path("alone.txt").read_text() for text in ("Alone", "[5, 3]"))
    assert profiler.profiler is None
    assert not torch.nn.modules.module._global_forward_hooks


@pytest.mark.parametrize(("name", "value"), [("table_kwargs", {"row_limit": 1}), ("emit_nvtx", True)])
def test_an_option_that_cannot_work_is_refused(name, value):
    with pytest.raises(MisconfigurationException, match=name):
        PyTorchProfiler(**{name: value})
