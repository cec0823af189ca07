"""What the trainer has to know of, and do to, the inner state of torch's FSDP2, which has no public names for it.

A unit is a set of parameters that FSDP gathers together, and whose gradients it exchanges together.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from reference_trainer._distributed.sharding.heap import Heap
from reference_trainer._distributed.sharding.writes import Gathered
from reference_trainer.profilers import Profiler
from spec.profiling.phases import EXCHANGE_ROW, GATHER_ROW, GATHERED_ROW

_IS_MANAGED = "_is_fsdp_managed_module"


class Units:
    """All the units of a module, in the same order on every rank."""

    def __init__(self, root: nn.Module) -> None:
        self._states = list(dict.fromkeys(_states_in(root)))
        self._units = [unit for state in self._states for unit in _units_of(state)]
        self._records = {record.sharded_param: record for unit in self._units for record in unit.fsdp_params}
        """FSDP's record of each parameter, by the sharded parameter, which is the one that optimizers have."""
        self._owing: set[Any] = set()
        """The units that a backward pass has been through since their latest exchange."""
        self._filled_in: dict[Tensor, bool] = {}
        """The parameters for which zeros were exchanged, and whether each had no gradient before."""
        self._used: set[Tensor] = set()
        self._gathered: dict[Any, list[Gathered]] = {}
        self._kept_whole: set[Any] = set()
        """The units that a backward pass has made a graph of. Its own backward pass uses them without notice."""
        self._compares_values = False
        self._heap = Heap(_gathered_on_host(self._units))

    def __len__(self) -> int:
        return len(self._units)

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._records

    def is_offloaded(self, parameter: Tensor) -> bool:
        return parameter in self._records and bool(self._records[parameter].offload_to_cpu)

    @contextmanager
    def followed(self, before_gather: Callable[[int], None], profiler: Profiler, *, fills_in: bool) -> Iterator[None]:
        """In this block, each gather is announced with its unit's number, and all communication is timed.

        With `fills_in`, a rank exchanges zeros for a gradient that it lacks. FSDP would leave it out, and so add up the
        gradients of different parameters if the ranks have used different ones.
        """
        with ExitStack() as undo:
            for state in (state for state in self._states if state._is_root is None):
                undo.callback(_put_back, state, "_lazy_init", vars(state).get("_lazy_init"))
                state._lazy_init = partial(self._start_outermost_first, state)
            for number, unit in enumerate(self._units):
                # The class's own, since a hook's trainer finds the replacement that its lender has made.
                gather = profiler.timed(GATHER_ROW, partial(type(unit).unshard, unit))
                wait = profiler.timed(GATHERED_ROW, partial(type(unit).wait_for_unshard, unit))
                exchange = profiler.timed(EXCHANGE_ROW, unit.post_backward)
                replacements = {
                    "unshard": partial(_gather, unit, gather, partial(before_gather, number)),
                    "wait_for_unshard": partial(self._wait_for_gather, unit, wait),
                    "_to_sharded": partial(self._free_unless_kept, unit),
                    "post_backward": partial(self._after_backward, unit, unit.post_backward, exchange, fills_in),
                }
                for name, replacement in replacements.items():
                    undo.callback(_put_back, unit, name, vars(unit).get(name))
                    setattr(unit, name, replacement)
            yield

    def lend(self, number: int) -> None:
        """Take part in another rank's gather of that unit, which this rank may be in the middle of using."""
        unit = self._units[number]
        unit.lazy_init()
        unit.wait_for_unshard()  # It may have been gathered ahead.
        was_whole = unit.is_unsharded
        self._free(unit)
        unit.unshard(False)
        unit.wait_for_unshard()
        if not was_whole:
            self._free(unit)

    def reshard(self) -> None:
        """Free what FSDP keeps whole for a backward pass. It would outlast an update, and hide the real parameters."""
        self._kept_whole.clear()
        for unit in self._units:
            unit.reshard()

    def look_for_writes(self, is_looking: bool) -> None:
        """Say whether to compare the values of all gathered parameters. One that has been written to always is."""
        self._compares_values = is_looking

    def forget_forward_passes(self) -> None:
        """A backward pass gathers ahead by this history, which differs between ranks after an uneven evaluation."""
        for unit in self._units:
            getattr(unit.comm_ctx, "post_forward_order", []).clear()
            unit._post_forward_indices.clear()

    def set_exchanging(self, is_exchanging: bool) -> None:
        """Say whether backward passes exchange their gradients, or leave each rank to add up its own."""
        for unit in self._units:
            unit.reduce_grads = is_exchanging
            unit.all_reduce_grads = is_exchanging

    def exchange_pending(self) -> None:
        """Exchange what earlier backward passes have left, in units that the latest did not go through."""
        self.set_exchanging(True)
        if self._owing:
            for root in (state for state in self._states if state._is_root):
                # Newer releases of torch set this as a backward pass starts, and insist on it at the end.
                root._state_ctx.manual_backward_finalization_active = False
                root._root_post_backward_final_callback()

    def drop_pending(self) -> None:
        self._owing.clear()
        for record in self._records.values():
            _set_pending(record, None)

    def pending_gradient(self, parameter: Tensor) -> Tensor | None:
        """Return this rank's own gradient of the whole parameter, if it has not been exchanged yet."""
        return _pending(self._records[parameter])

    def prepare_for_pending(self) -> None:
        """Have FSDP make its whole parameters, which pending gradients belong to. All ranks have to call this."""
        for number in range(len(self._units)):
            self.lend(number)

    def whole_parameter(self, parameter: Tensor) -> Tensor:
        """Return the one that steps compute with. It has no memory while its unit is sharded."""
        found: Tensor = self._records[parameter].unsharded_param
        return found

    def set_pending_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        _set_pending(self._records[parameter], gradient)

    def expect_exchange(self, numbers: Iterable[int]) -> None:
        self._owing = {self._units[number] for number in numbers if number < len(self._units)}

    def owing(self) -> list[int]:
        """Return the numbers of the units that have pending gradients on some rank."""
        return [number for number, unit in enumerate(self._units) if unit in self._owing] if self._owing else []

    def take_unused(self) -> list[Tensor]:
        """Return the parameters that have a gradient only because this rank filled in zeros, since the last call."""
        unused = [parameter for parameter, had_none in self._filled_in.items() if had_none]
        unused = [parameter for parameter in unused if parameter not in self._used]
        self._filled_in.clear()
        self._used.clear()
        return unused

    def _start_outermost_first(self, called: Any) -> None:
        """Initialise FSDP from the unit that is around the called one.

        FSDP takes the first unit that runs for an outermost one, and then refuses to run those around it.
        """
        if called._is_root is None:
            around = (state for state in self._states if called in _states_in(state._modules[0]))
            outermost = next(around, called)
            type(outermost)._lazy_init(outermost)

    def _wait_for_gather(self, unit: Any, wait: Callable[[], None]) -> None:
        """Complete the unit's gather, and note what its parameters hold, so that a write to one can be found."""
        if unit._all_gather_result is None:
            return
        with _outside_inference_mode():
            wait()
            if unit not in self._gathered:
                self._gathered[unit] = [_both_forms(record) for record in unit.fsdp_params if _is_plain(record)]
            for parameter in self._gathered[unit]:
                parameter.note(compares_values=self._compares_values)

    def _free_unless_kept(self, unit: Any) -> None:
        if unit not in self._kept_whole:
            self._free(unit)

    def _free(self, unit: Any) -> None:
        """Shard the unit again, and keep what a step has written to its parameters."""
        was_whole = unit.is_unsharded
        if was_whole:
            for parameter in self._gathered.get(unit, ()):
                parameter.keep_changes()
        type(unit)._to_sharded(unit)
        if was_whole:
            self._heap.note_freed(_gathered_on_host([unit]))

    def _after_backward(
        self, unit: Any, plain: Callable[[], None], exchange: Callable[[], None], fills_in: bool, *unused: Any
    ) -> None:
        """Stand in for FSDP's `post_backward`, which is `plain`. `exchange` is the same function, timed."""
        if is_in_backward() and torch.is_grad_enabled():
            self._kept_whole.add(unit)
        if unit._training_state.name == "PRE_BACKWARD":
            self._owing.add(unit)
        if not (unit.reduce_grads and unit in self._owing):
            plain()
            return
        self._owing.remove(unit)
        if fills_in:
            self._fill_in(unit)
        exchange()

    def _fill_in(self, unit: Any) -> None:
        """Give zeros to each of the unit's parameters that this rank has no gradient for."""
        records = [record for record in unit.fsdp_params if record.sharded_param.requires_grad]
        added_up = [record.unsharded_accumulated_grad for record in records]
        dtype = next((gradient.dtype for gradient in added_up if gradient is not None), None)
        for record in records:
            parameter = record.sharded_param
            gradient = _pending(record)
            if gradient is None:
                self._filled_in.setdefault(parameter, parameter.grad is None)
                _set_pending(record, torch.zeros_like(record.unsharded_param, dtype=dtype))
                continue
            self._used.add(parameter)
            if dtype is not None and gradient.dtype != dtype:  # A unit's gradients travel in one buffer.
                _set_pending(record, gradient.to(dtype))


def is_gathered(module: Any) -> bool:
    """Whether the parameters that `fully_shard(module)` took are whole at the moment."""
    return all(unit.is_unsharded for unit in _units_of(module._get_fsdp_state()))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def self_synchronising(module: nn.Module) -> list[nn.Module]:
    """Return the models of Transformers whose `generate` would run a collective for each token, for FSDP's sake."""
    return [layer for layer in module.modules() if hasattr(layer, "generate") and vars(layer).get(_IS_MANAGED)]


def set_synchronising(models: list[nn.Module], is_synchronising: bool) -> None:
    for model in models:
        vars(model)[_IS_MANAGED] = is_synchronising


def _states_in(root: nn.Module) -> Iterator[Any]:
    return (module._get_fsdp_state() for module in root.modules() if isinstance(module, FSDPModule))


def _units_of(state: Any) -> list[Any]:
    """Return the units of one sharded module.

    In older releases of torch, a module has one at most.
    """
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _gathered_on_host(units: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the sharded parameters of the units that compute on the CPU. An offloaded one is gathered on its GPU."""
    return (record.sharded_param for unit in units if unit.device.type == "cpu" for record in unit.fsdp_params)


def _pending(record: Any) -> Tensor | None:
    gradient: Tensor | None = record.unsharded_accumulated_grad
    if gradient is None and hasattr(record, "_unsharded_param"):
        gradient = record.unsharded_param.grad
    return gradient


def _set_pending(record: Any, gradient: Tensor | None) -> None:
    """Replace this rank's own gradient of the whole parameter.

    Older releases of torch keep it beside the parameter. Newer ones keep it in `grad`, in the dtype that is due there.
    """
    whole = getattr(record, "_unsharded_param", None)
    if whole is not None:
        whole.grad = None
    if "unsharded_accumulated_grad" in vars(record):
        record.unsharded_accumulated_grad = gradient
    elif gradient is not None:
        record.unsharded_param.grad = gradient.to(record.unsharded_param.grad_dtype or gradient.dtype)


def _gather(unit: Any, gather: Callable[[bool], None], announce: Callable[[], None], async_op: bool = False) -> None:
    """Announce a gather and begin it, unless the unit is whole or on its way."""
    if not unit.is_unsharded and unit._all_gather_result is None:
        announce()
        with _outside_inference_mode():
            gather(async_op)


def _is_plain(record: Any) -> bool:
    """Whether it is gathered as it is, which quantised weights are not."""
    return type(record.sharded_param._local_tensor) is Tensor


def _both_forms(record: Any) -> Gathered:
    mesh = record.mesh_info
    place = getattr(mesh, "shard_mesh_rank", 0), getattr(mesh, "shard_mesh_size", 1)
    return Gathered(record.unsharded_param, record.sharded_param, record.fsdp_placement.dim, *place)


def _outside_inference_mode() -> AbstractContextManager[Any]:
    """Leave inference mode for a block, if it is on.

    FSDP keeps the tensors of its first gather, and later writes to them.
    """
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def _put_back(unit: Any, name: str, earlier: object) -> None:
    """Undo the replacement of an instance's attribute. `earlier` is `None` if it had only its class's."""
    if earlier is None:
        delattr(unit, name)
    else:
        setattr(unit, name, earlier)
