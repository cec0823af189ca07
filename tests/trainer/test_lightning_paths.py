"""Lightning's longer import paths work."""

import pytest

import reference_trainer as L

SAME = {
    "core import LightningModule": L.Module,
    "core.module import LightningModule": L.Module,
    "core.datamodule import LightningDataModule": L.DataModule,
    "core.optimizer import LightningOptimizer": L._optim.tracked.TrackedOptimizer,
    "utilities.parsing import AttributeDict": L.utilities.AttributeDict,
    "utilities.seed import seed_everything": L.seed_everything,
    "utilities.warnings import PossibleUserWarning": L._base.errors.PossibleUserWarning,
    "callbacks.progress.tqdm_progress import TQDMProgressBar": L.callbacks.TQDMProgressBar,
    "callbacks.device_stats_monitor import DeviceStatsMonitor": L.callbacks.DeviceStatsMonitor,
    "plugins.precision import MixedPrecision": L.plugins.MixedPrecision,
    "plugins.environments import SLURMEnvironment": L.plugins.SLURMEnvironment,
    "tuner.tuning import Tuner": L.tuner.Tuner,
}
REFUSED = [
    "loggers.comet import CometLogger",
    "plugins.environments import LSFEnvironment",
]


def imported(statement, package):
    names = {}
    exec(f"from {package}.{statement} as found", names)
    return names["found"]


@pytest.mark.parametrize("statement", SAME)
def test_a_path_leads_to_the_same_thing(statement):
    assert imported(statement, "reference_trainer") is SAME[statement]


@pytest.mark.parametrize("statement", REFUSED)
def test_what_is_missing_imports_and_is_then_refused_by_name(statement):
    name = imported(statement, "pytorch_lightning").__name__
    with pytest.raises(L.MisconfigurationException, match=f"`{name}` is not part of"):
        imported(statement, "reference_trainer")()


def test_an_unknown_name_is_still_an_import_error():
    with pytest.raises(ImportError):
        imported("core.module import Nothing", "reference_trainer")
