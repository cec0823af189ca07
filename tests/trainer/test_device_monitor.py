"""`DeviceStatsMonitor`."""

import pytest
import torch

from reference_trainer import MisconfigurationException
from reference_trainer.accelerators import CPUAccelerator
from reference_trainer.callbacks import DeviceStatsMonitor
from reference_trainer.loggers import Logger
from tests.programs import Regression, trainer
from tests.trainer.helpers import Sized, Unsized, calls, module

START, END = (f"DeviceStatsMonitor.on_train_batch_{edge}" for edge in ("start", "end"))


class Rows(Logger):
    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def steps(self, prefix):
        return [step for step, row in self.rows if any(name.startswith(prefix) for name in row)]

    def figures(self):
        return {name.partition("/")[2] for _, row in self.rows for name in row}


class Counting(CPUAccelerator):
    asked = 0

    def get_device_stats(self, device):
        self.asked += 1
        return super().get_device_stats(device)


def monitored(monitor=None, **flags):
    return trainer(**{"logger": Rows(), "log_every_n_steps": 1, **flags}, callbacks=monitor or DeviceStatsMonitor())


def test_memory_that_a_step_takes_shows_between_start_and_end():
    def training_step(self, batch):
        self.large = torch.ones(2**27, dtype=torch.uint8)
        return self.loss(batch)

    fitted = monitored(profiler="simple")
    fitted.fit(module(training_step=training_step), Sized(1))
    (_, start), (_, end) = fitted.logger.rows
    assert end[f"{END}/process_memory_bytes"] - start[f"{START}/process_memory_bytes"] > 2**26
    assert fitted.logger.figures() == CPUAccelerator().get_device_stats("cpu").keys()
    assert calls(fitted)["[Logger]Rows.log_metrics"] == 2


@pytest.mark.parametrize("kind", [Sized, Unsized])
@pytest.mark.parametrize(("accumulate", "steps"), [(1, [2, 5, 8, 11]), (2, [2, 5]), (3, [2, 5])])
def test_the_device_is_asked_only_on_steps_that_get_logged(kind, accumulate, steps):
    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch))
        return loss

    fitted = monitored(accelerator=Counting(), log_every_n_steps=3, accumulate_grad_batches=accumulate, max_epochs=2)
    fitted.fit(module(training_step=training_step), kind(7))
    assert [fitted.logger.steps(prefix) for prefix in ("loss", START, END)] == [steps] * 3
    assert fitted.accelerator.asked == 2 * len(steps)


def test_evaluation_is_sampled_at_the_same_interval_and_the_sanity_check_never():
    fitted = monitored(log_every_n_steps=2, max_epochs=2)
    fitted.fit(Regression(), Sized(1), Sized(3))
    fitted.test(dataloaders=Sized(4), verbose=False)
    for edge in ("start", "end"):
        assert fitted.logger.steps(f"DeviceStatsMonitor.on_validation_batch_{edge}") == [1, 3, 5]
        assert fitted.logger.steps(f"DeviceStatsMonitor.on_test_batch_{edge}") == [1, 3]


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        ("utilization_percent", {"utilization_percent"}),
        (["*swap*", "total_memory_bytes"], {"used_swap_bytes", "total_swap_bytes", "total_memory_bytes"}),
        ("*", CPUAccelerator().get_all_device_stats("cpu").keys()),
    ],
)
def test_a_filter_chooses_among_all_keys(given, keys):
    fitted = monitored(DeviceStatsMonitor(filter_keys=given))
    fitted.fit(Regression(), Sized(1))
    assert fitted.logger.figures() == keys


def test_a_filter_that_matches_nothing_warns_once_with_the_keys():
    with pytest.warns(UserWarning, match="'kb_free'.*process_memory_bytes") as warned:
        monitored(DeviceStatsMonitor(filter_keys={"kb_free"})).fit(Regression(), Sized(2))
    assert len(warned) == 1


@pytest.mark.parametrize("given", [[], [1], 3])
def test_a_filter_must_hold_keys(given):
    with pytest.raises(MisconfigurationException, match="filter_keys"):
        DeviceStatsMonitor(filter_keys=given)


@pytest.mark.parametrize(("cpu_stats", "with_host"), [(None, False), (False, False), (True, True)])
def test_the_host_is_measured_beside_another_device_on_request(cpu_stats, with_host):
    class Other(CPUAccelerator):
        def device(self, index):
            return torch.device("meta")

        def get_device_stats(self, device):
            return {"total_memory_bytes": 7}

    fitted = monitored(DeviceStatsMonitor(cpu_stats), accelerator=Other())
    fitted.strategy.teardown = lambda: None  # Nothing can be copied back from the meta device.
    fitted.test(module(test_step=lambda self, batch: None), Sized(1))
    assert fitted.logger.rows[0][1]["DeviceStatsMonitor.on_test_batch_start/total_memory_bytes"] == 7
    assert ("cpu_total_memory_bytes" in fitted.logger.figures()) == with_host


def test_cpu_stats_off_logs_nothing_on_the_cpu():
    fitted = monitored(DeviceStatsMonitor(cpu_stats=False))
    fitted.fit(Regression(), Sized(1))
    assert (fitted.global_step, fitted.logger.rows) == (1, [])


def test_a_fit_without_a_logger_is_refused_unless_it_is_a_fast_dev_run():
    with pytest.raises(MisconfigurationException, match="logger=False"):
        monitored(logger=False).fit(Regression(), Sized(1))
    fitted = monitored(fast_dev_run=True)
    fitted.fit(Regression(), Sized(1))
    assert fitted.global_step == 1
