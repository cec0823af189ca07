"""Puts the sensors of one process together."""

from collections.abc import Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from conformance.watching.runtime.context import Context
from conformance.watching.runtime.static import attributes_of, is_a
from conformance.watching.sensors.backward import BackwardSensor
from conformance.watching.sensors.engines import Engine
from conformance.watching.sensors.eval_parts import EvalParts
from conformance.watching.sensors.gradients import Gradients
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.loaders import LoaderSensor
from conformance.watching.sensors.models import Models
from conformance.watching.sensors.modules import ModuleSensor
from conformance.watching.sensors.optimizers import OptimizerSensor, instances_of
from conformance.watching.sensors.replicas import Replicas
from conformance.watching.sensors.schedulers import SchedulerSensor
from conformance.watching.sensors.strays import Strays
from conformance.watching.sensors.timed_calls import TimedCalls
from conformance.watching.sensors.updaters import Updaters


class Sensors:
    """One of each sensor. `engines` grows as the program imports libraries."""

    def __init__(self, context: Context, engines: Sequence[Engine]) -> None:
        self._context = context
        self.loaders = loaders = LoaderSensor(context, engines)
        self.models = models = Models(engines)
        self.updaters = updaters = Updaters()
        eval_parts = EvalParts()
        self._replicas = Replicas(context, models)
        self._gradients = gradients = Gradients(context, updaters, loaders, eval_parts)
        self._strays = strays = Strays(context, models, updaters)
        self.backward = backward = BackwardSensor(context, loaders, updaters, gradients, strays, eval_parts)
        self.optimizers = OptimizerSensor(context, loaders, updaters, gradients, backward, eval_parts, self._replicas)
        self.schedulers = SchedulerSensor(context, self.optimizers)
        self.modules = ModuleSensor(context, loaders, models, updaters, gradients, eval_parts, self.optimizers, engines)
        self._timed_calls = TimedCalls(context, gradients)

    def tell(self, listener: Listener) -> None:
        """Have the sensors tell `listener` what they see."""
        observers = (self.loaders, self.models, self.updaters, self.backward, self.optimizers, self.modules)
        for sensor in (*observers, self._strays, self._timed_calls):
            sensor.listener = listener

    def attach(self) -> None:
        # Updates that were only counted are emitted before the backward pass that followed them.
        for sensor in (self.loaders, self.optimizers, self.backward, self.schedulers, self.modules):
            sensor.attach()
        self._timed_calls.attach()

    def find_existing(self) -> None:
        """Take note of the optimizers and schedulers that were made before watching began."""
        for found in instances_of(Optimizer, LRScheduler):
            if is_a(found, LRScheduler):
                self.schedulers.add(found)
            elif "param_groups" in attributes_of(found):
                self.optimizers.add(found)

    def note_other_thread(self) -> None:
        """Say that a thread which is not watched trains too."""
        self.backward.note_other_thread()

    def finish(self) -> None:
        """Emit what is still untold at the end of the run."""
        self._context.sampling.examine()
        for sensor in (self.backward, self.optimizers, self.schedulers, self.loaders, self._replicas):
            sensor.finish()
