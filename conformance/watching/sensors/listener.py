"""What the sensors tell the gauges, with the live objects that no event may hold."""

from typing import Any

from torch import nn

from conformance.watching.events import Updater
from conformance.watching.runtime.guard import Arguments, Keywords
from spec.profiling.loaders import Meter


class Listener:
    """Is told what the sensors see, and must keep none of the program's objects. This base class ignores it all."""

    wants_input = False
    """Whether to call `before_forward`. Testing it is quicker than that call."""

    def before_forward(self, inputs: Any) -> None:
        """An outermost module is about to run on these arguments, with gradients."""

    def model_read(self, model: nn.Module, parameters: list[Any]) -> None:
        """A model that is about to run has these `Named` parameters."""

    def before_model(self, model: nn.Module, whole: nn.Module | None, inputs: Any) -> None:
        """An outermost module is about to run in new circumstances. If it learns, it is part of `whole`."""

    def before_untrained_model(self, whole: nn.Module) -> None:
        """An optimizer's model is about to run without gradients, before the run's first backward pass or update."""

    def before_switch(self, module: nn.Module, *, training: bool) -> None:
        """The program calls `train()` or `eval()` of this very module. Later calls that change nothing are left out."""

    def metric_made(self, metric: object) -> None:
        """A torchmetrics object is being made or copied."""

    def before_compute(self, metric: object) -> None:
        """A torchmetrics object is about to compute the value of all that it holds."""

    def file_sampled(self, matrices: dict[str, Any]) -> None:
        """The program reads a file other than with `torch.load`. These are copies of some of its matrices."""

    def before_saving(self, contents: Any) -> None:
        """The program is about to save this other than with `torch.save`."""

    def figures_logged(self, row: Any) -> None:
        """A logger is given this dict of names and values."""

    def before_backward(self, roots: Any) -> None:
        """A backward pass is about to start from these tensors."""

    def first_stray_found(self) -> None:
        """After an update, a parameter that no optimizer has gets a gradient."""

    def before_grad(self, inputs: Any) -> None:
        """`torch.autograd.grad` is about to take the gradients of these tensors, in a step that is examined."""

    def after_clipping(
        self, args: Arguments, kwargs: Keywords, norm: Any, reached: set[Updater], *, is_in_time: bool
    ) -> None:
        """One of torch's clipping functions has run.

        In an examined step, `reached` has the updaters whose gradients it has changed. It `is_in_time` if
        one of them has yet to apply those.
        """

    def before_first_step(self, tracked: Any) -> None:
        """A `Tracked` optimizer is about to step for the first time."""

    def after_update(self, tracked: Any) -> None:
        """A `Tracked` updater has updated."""

    def pass_begun(self, opened: Any, loader: Any) -> None:
        """An `OpenPass` over a loader has begun."""

    def pass_metered(self, opened: Any, meter: Meter) -> None:
        """The pass is over a `DataLoader`, whose workers are about to get this meter."""

    def batch_pulled(self, opened: Any, batch: Any) -> bool:
        """The pass has given a batch. Return whether to be told of its next one too."""
        return False

    def pass_ended(self, opened: Any) -> None:
        """The pass is over."""
