"""Runs the steps of a module whose weights are shared out among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from reference_trainer._base import randomness
from reference_trainer._base.position import Position
from reference_trainer._base.settings import Settings
from reference_trainer._base.shards import OfEachRank, local_part
from reference_trainer._base.states import TrainerFn
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._distributed import batch_norm
from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.parallelism import Parallelism, State
from reference_trainer._distributed.sharding import gradients, replicas
from reference_trainer._distributed.sharding.lending import Lending
from reference_trainer._distributed.sharding.root import InPlaceOfForward, Root
from reference_trainer._distributed.sharding.scaling import agreeing_on_overflows
from reference_trainer._distributed.sharding.units import Units
from reference_trainer._distributed.window import SHARDED_GRADIENTS, whole_gradients
from reference_trainer._metrics.objects import metric_objects
from reference_trainer.profilers import Profiler
from spec.profiling.phases import EXCHANGE_ROW

_GRADIENTS = "a checkpoint's gradients"


class Sharding(Parallelism):
    """Gives each rank a part of the module's weights, and gathers them for the steps that use them.

    `lay_out` makes the mesh once the ranks have met, and returns the `data_group`.
    """

    allows_inference_mode = False  # FSDP keeps the tensors of its first gather, and later writes to them.
    _group: HostGroup
    _profiler: Profiler
    _lending: Lending

    def __init__(
        self,
        module: Any,
        device: torch.device,
        settings: Settings,
        position: Position,
        hooks: Dispatcher,
        peers: int,
        lay_out: Callable[[HostGroup], Any],
    ) -> None:
        self.module = module
        self.peers = peers
        self._device = device
        self._settings = settings
        self._position = position
        self._hooks = hooks
        self._lay_out = lay_out
        self._root: Root | None = None
        self._units = Units(torch.nn.Module())
        self._copied: list[Tensor] = []
        """The parameters that FSDP does not average over the ranks with other batches."""
        self._is_set_up = False
        self._is_profiled = False
        self._steps = 0
        self._has_own_gradients = False
        """Whether a backward pass has left gradients that have not been exchanged."""
        self._cleanup = ExitStack()

    @contextmanager
    def in_group(self, group: HostGroup, profiler: Profiler, *, is_profiled: bool) -> Iterator[None]:
        self._group = group
        self._profiler = profiler
        self._is_profiled = is_profiled
        self.data_group = self._lay_out(group)
        group.hang_up_on_failure()
        if self.peers > 1:  # They have to draw the same augmentations and dropout masks for their common batch.
            states = group.gather("the ranks' random states", randomness.capture(self._device))
            randomness.restore(states[self._peer_ranks.start], self._device)
        with self._cleanup:
            if torch.is_inference_mode_enabled():  # The program's own. torch cannot save or load shards in it.
                self._cleanup.enter_context(torch.inference_mode(False))
                self._cleanup.enter_context(torch.no_grad())
            yield

    def setup(self, root: Root | None, scaler: Any) -> None:
        """Call this once the module is sharded, and has its memory. `scaler` is the precision's, if it has one."""
        if self._is_set_up:
            return
        self._is_set_up = True
        self._root = root
        units = self._units = Units(self.module if root is None else root)
        if self._settings.state.fn is TrainerFn.FITTING:  # A hook may evaluate in the middle of a window.
            units.drop_pending()
        units.set_exchanging(True)
        lending = self._lending = Lending(self.module, units, self._group, is_needed=self._shares_data)
        self._cleanup.enter_context(lending.offered())
        self._cleanup.enter_context(units.followed(lending.before_gather, self._profiler, fills_in=self._shares_data))
        self._cleanup.callback(self._end_call)
        self._cleanup.enter_context(register_optimizer_step_post_hook(self._after_update))
        self._find_copied()
        if self._settings.sync_batchnorm and self._settings.state.fn is TrainerFn.FITTING:
            self._cleanup.enter_context(batch_norm.synchronized(self.module))
        if scaler is not None:
            self._cleanup.enter_context(agreeing_on_overflows(scaler, self._device))
        if self.peers > 1:
            for metric in metric_objects(self.module).values():
                if metric.process_group is None:  # Over all ranks, it would count each sample once for every peer.
                    metric.process_group = self.data_group
                    self._cleanup.callback(setattr, metric, "process_group", None)

    def cast(self, inputs: Any) -> Any:
        """Return a step's arguments in the dtype that the gathered parameters have."""
        return inputs if self._root is None else self._root.cast(inputs)

    def evaluation_step(self, step: Callable[[], Any]) -> Any:
        return self._inside_root(step)

    def training_step(self, step: Callable[[], Any]) -> Any:
        position = self._position
        self._steps += 1
        self._units.look_for_writes(self._steps <= 2 * self._settings.accumulate_grad_batches)
        if not position.batches:
            self._find_copied()
        if self._is_profiled:
            self._barrier("a profiled step")
        if not self.module.automatic_optimization:
            self._units.take_unused()
            result = self._lending.in_lockstep(step)
            self._units.reshard()
            return result
        if self._has_own_gradients and position.batches % self._settings.accumulate_grad_batches == 0:
            self._units.drop_pending()  # An abandoned window's, which `zero_grad` does not reach.
            self._has_own_gradients = False
        self._units.set_exchanging(position.closes_window)
        result = self._lending.in_lockstep(partial(self._inside_root, step))
        if result is None or self._clears_gradients_itself():
            self._units.reshard()
        if result is None and position.closes_window and self._has_own_gradients:
            self.exchange_pending()
        return result

    def pre_backward(self, loss: Tensor) -> None:
        if self._is_profiled:  # Otherwise, waiting for a slower rank would hide in the first gather.
            self._barrier("a profiled backward pass")
        self._group.count_exchange()

    def after_autograd(self) -> None:
        """Complete the backward pass, before any hook looks at its gradients."""
        self._units.reshard()
        if not self.module.automatic_optimization:
            self._average_the_rest()
        elif self._position.closes_window:
            self.exchange_pending()
        else:
            self._has_own_gradients = True

    def exchange_pending(self) -> None:
        self._has_own_gradients = False
        self._units.exchange_pending()
        self._average_the_rest()

    def share_buffers(self) -> None:
        if buffers := self._copied_buffers():
            self._group.meet("the start of an evaluation")  # A rank may still need this one's weights.
            replicas.copy_from_first(buffers.values(), self.data_group, self._device)

    def end_evaluation_loader(self) -> None:
        self._units.reshard()
        self._units.forget_forward_passes()

    def without_shared_state(self, own: State) -> State:
        buffers = {name: local_part(buffer).to("cpu", copy=True) for name, buffer in self._copied_buffers().items()}
        return {key: value for key, value in own.items() if key != SHARDED_GRADIENTS} | {"buffers": buffers}

    def load_state_dict(self, saved: State) -> None:
        for name, buffer in self._copied_buffers().items():
            values = saved.get("buffers", {}).get(name)
            if values is not None and values.shape == local_part(buffer).shape:
                local_part(buffer).copy_(values)

    def gradient_state(self, parameters: list[Tensor]) -> State:
        if not parameters:
            return {"gradients": []}
        return {"gradients": [], SHARDED_GRADIENTS: OfEachRank(gradients.pack(parameters, self._units))}

    def load_gradient_state(self, parameters: list[Tensor], saved: State) -> bool:
        group = self._group
        units = self._units
        is_automatic = self.module.automatic_optimization
        by_rank = saved.get(SHARDED_GRADIENTS, [])
        is_alike = len(by_rank) == group.size and gradients.fits(by_rank[group.rank], parameters, units)
        wholes = whole_gradients(saved, parameters, group.rank, group.size)
        if all(group.meet(_GRADIENTS, is_alike)):
            gradients.unpack(by_rank[group.rank], parameters, units)
        elif all(group.meet(_GRADIENTS, bool(wholes) and self.peers == 1)):
            gradients.share_out(wholes, parameters, units, are_exchanged=not is_automatic)
        else:
            return False
        self._has_own_gradients = is_automatic
        return True

    @property
    def _peer_ranks(self) -> range:
        first = self._group.rank - self._group.rank % self.peers
        return range(first, first + self.peers)

    @property
    def _shares_data(self) -> bool:
        return self._group.size > self.peers

    def _inside_root(self, step: Callable[[], Any]) -> Any:
        """Run a step with the outermost unit gathered.

        A step may use any parameter of the outermost unit, without a call of that unit's `forward`.
        """
        if self._root is not None:
            return self._root.run(step)
        if not issubclass(type(self.module), FSDPModule):
            return step()
        attributes = vars(self.module)
        attributes["_sharded_step"] = lambda call: call.function()
        try:
            register_fsdp_forward_method(self.module, "_sharded_step")
            return attributes["_sharded_step"](InPlaceOfForward(step))
        finally:
            del attributes["_sharded_step"]

    def _clears_gradients_itself(self) -> bool:
        """Whether the user has a hook for zeroing gradients.

        Such a hook runs between the step and its backward pass, and has to find the parameters that have them.
        """
        return self._hooks.is_replaced("optimizer_zero_grad") or self._hooks.is_replaced("on_before_zero_grad")

    def _find_copied(self) -> None:
        """Bring `_copied` up to date, and give all ranks the first one's values of what is new in it.

        A hook may have added parameters, to which each rank has given values of its own.
        """
        if not self._shares_data:
            return
        self._units.reshard()
        known = set(self._copied)
        self._copied = replicas.copied(self.module.parameters(), self._peer_ranks)
        added = [parameter for parameter in self._copied if parameter not in known]
        replicas.copy_from_first(added, self.data_group, self._device)

    def _copied_buffers(self) -> dict[str, Tensor]:
        if not self._shares_data:
            return {}
        buffers = dict(self.module.named_buffers())
        copied = set(replicas.copied(buffers.values(), self._peer_ranks))
        return {name: buffer for name, buffer in buffers.items() if buffer in copied}

    def _average_the_rest(self) -> None:
        """Average the copied parameters' gradients. One that no rank has used keeps none, as in a single process."""
        if not self._shares_data:
            return
        trained = [parameter for parameter in self._copied if parameter.requires_grad]
        unused = self._unused_on_all([*self._units.take_unused(), *(own for own in trained if own.grad is None)])
        for parameter in unused:
            parameter.grad = None
        if used := [parameter for parameter in trained if parameter not in unused]:
            self._profiler.timed(EXCHANGE_ROW, replicas.average_gradients)(used, self.data_group)

    def _unused_on_all(self, unused_here: list[Tensor]) -> set[Tensor]:
        """Return those of the parameters that no other rank has used either."""
        if not all(self._group.meet("the end of a backward pass", len(unused_here))):
            return set()
        here = set(unused_here)
        by_name = {name: parameter for name, parameter in self.module.named_parameters() if parameter in here}
        names = set.intersection(*self._group.gather("the end of a backward pass", set(by_name)))
        return {by_name[name] for name in names}

    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Free the gathered weights after an optimizer's step.

        A forward pass since the backward pass may have left whole weights, which are now out of date.
        """
        if optimizer in self._settings.optimizers:
            self._units.reshard()

    def _barrier(self, name: str) -> None:
        if not self._group.failed:
            self._group.meet(f"a barrier ({name})")

    def _end_call(self) -> None:
        self._units.set_exchanging(True)
        self._units.reshard()
