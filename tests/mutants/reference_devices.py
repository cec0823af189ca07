"""The reference trainer's device monitor, broken in one way each."""

from conformance.adapters.reference import ReferenceAdapter
from reference_trainer.callbacks import DeviceStatsMonitor
from tests.mutants.mutation import Mutants

mutant = Mutants(ReferenceAdapter)


@mutant(DeviceStatsMonitor, "_filtered", fails="devices/values.train devices/values.test", spares="devices/weights")
def bytes_logged_as_kilobytes(_, monitor, stats):
    return {key: value / 1024 for key, value in stats.items()}


@mutant(DeviceStatsMonitor, "_sample", fails="devices/steps.every_third_step", spares="devices/values.train")
def stats_logged_a_step_late(sample, monitor, trainer, hook_name, step):
    sample(monitor, trainer, hook_name, step + 1)


@mutant(
    DeviceStatsMonitor,
    "_sample_training",
    fails="devices/sampling.every_third_step devices/sampling.every_other_window",
    spares="devices/steps.every_third_step",
)
def device_asked_on_every_step(sample, monitor, trainer, *args):
    trainer.accelerator.get_device_stats(trainer.strategy.root_device)
    sample(monitor, trainer, *args)


@mutant(DeviceStatsMonitor, "_sample", fails="devices/weights", spares="devices/values.train")
def gradients_freed_before_measuring(sample, monitor, trainer, *args):
    trainer.lightning_module.zero_grad()
    sample(monitor, trainer, *args)


@mutant(DeviceStatsMonitor, "_sample_evaluation", fails="devices/values.val", spares="devices/values.train")
def evaluation_not_measured(*_):
    pass
