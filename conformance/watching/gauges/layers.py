"""Follows the calls of single layers, in a few forward passes of a run.

That shows how a module without gradients has run, which axes attention and recurrent layers get, and whether results
still depend on the input.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from conformance.watching.gauges.dropout import DropoutFinder
from conformance.watching.gauges.ledger import ParameterLedger
from conformance.watching.gauges.parts import PartGauge
from conformance.watching.gauges.variety import VarietyGauge
from conformance.watching.measures.layers import SequenceLayer
from conformance.watching.measures.parameters import Account, Census, Use
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.nodes import nodes_of
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import attributes_of, class_name, is_a
from conformance.watching.runtime.tensors import first_tensor, leaves_of, shape_of, tensors_in
from conformance.watching.runtime.torch_private import is_autograd_thread, is_in_autograd_function, is_tracing
from conformance.watching.sensors.loaders import LoaderSensor
from conformance.watching.sensors.models import modules_of, own_parameters
from conformance.watching.sensors.modules import ModuleSensor

_MOST_CALLS = 20_000
"""In one round. A round also ends at the next backward pass."""
_DEEPEST = 32
"""A model that calls itself may come close to Python's limit."""
_MOST_WALKS = 64
"""Through the graph, in one round."""
_ROUNDS_FOR_SUSPECTS = 4
_PASSES_FOR_A_TURN = 12
"""Among several models, one may run with gradients only before some backward passes, as a generator does."""
_MOST_SEQUENCE_LAYERS = 64
_FIRST_VARIETY = 16
"""In updates, by when layers that start at zero have moved. Later looks come after twice as many each."""


@dataclass(slots=True)
class _LayerCall:
    """A module's call that is running."""

    module: nn.Module
    has_grad: bool
    takes_a_graph: bool
    suspects: dict[int, Account] = field(default_factory=dict)
    """By id: the parameters without gradients that have run inside it, and whose use is still open."""
    has_trained_part: bool = False


class LayerGauge:
    def __init__(
        self,
        context: Context,
        courier: Courier,
        modules: ModuleSensor,
        loaders: LoaderSensor,
        ledger: ParameterLedger,
        parts: PartGauge,
    ) -> None:
        self.after_model: Callable[[Any], None] = lambda _: None
        """Is given the result of each outermost call that is followed."""
        self._context = context
        self._modules = modules
        self._loaders = loaders
        self._ledger = ledger
        self._parts = parts
        self._dropout = DropoutFinder(context)
        self._variety = VarietyGauge(context, courier)
        self._next_variety_at = _FIRST_VARIETY
        self._calls: list[_LayerCall] = []
        self._calls_left = 0
        self._walks_left = 0
        self._rounds_left = _ROUNDS_FOR_SUSPECTS
        self._sequence_layers_left = _MOST_SEQUENCE_LAYERS
        self._has_suspects = False
        self._awaited: tuple[Account, ...] = ()
        """Those of an updater none of whose parameters has had a gradient."""
        self._awaited_until = 0
        self._next_round_at = 2
        """In an updater's updates."""

    def attach(self) -> None:
        self._modules.listen_to_layers(self._before, self._after)
        self._begin_round()

    def _begin_round(self) -> None:
        self._calls_left = _MOST_CALLS
        self._walks_left = _MOST_WALKS
        self._modules.set_following_layers(True)

    def end_round(self) -> None:
        if self._calls:
            return
        self._variety.end()
        has_not_run = self._awaited and not any(account.used_at for account in self._awaited)
        if has_not_run and self._context.position.backward_passes < self._awaited_until:
            return
        self._awaited = ()
        self._has_suspects = False
        self._modules.set_following_layers(False)

    def note_census(self, census: Census) -> None:
        """Follow the next forward pass now and then, and if parameters that should learn have had no gradient."""
        if census.updates >= self._next_variety_at and not self._calls:
            self._next_variety_at = 2 * census.updates
            self._variety.begin()
            self._begin_round()
        if self._rounds_left and census.updates >= self._next_round_at and any(map(_is_suspect, census.accounts)):
            self._rounds_left -= 1
            self._next_round_at = 4 * census.updates
            self._has_suspects = True
            if all(map(_is_suspect, census.accounts)):
                self._awaited = census.accounts
                self._awaited_until = self._context.position.backward_passes + _PASSES_FOR_A_TURN
            self._begin_round()

    def note_model(self, model: nn.Module, whole: nn.Module | None) -> None:
        """Say that an outermost module is about to run. If it learns, it is part of `whole`."""
        has_suspects = whole is not None and self._parts.note_model(whole)
        if not self._calls and (self._dropout.begin(model) or has_suspects):
            self._begin_round()

    def _before(self, given: Arguments, kwargs: Keywords) -> _LayerCall | None:
        module, args = given
        if is_tracing() or is_autograd_thread():
            return None
        if self._calls_left <= 0 or len(self._calls) >= _DEEPEST:
            self._has_suspects = False  # What the rest of the pass does with them would go unseen.
            self._modules.set_following_layers(False)
            return None
        self._calls_left -= 1
        if self._parts.suspects:
            self._parts.note_call(module)
        if self._dropout.is_looking and self._calls:
            self._dropout.note_boundary(self._calls[-1].module)
        if self._variety.is_looking:
            self._variety.before(module, args or kwargs, is_outermost=not self._calls)
        has_grad = torch.is_grad_enabled()
        if has_grad and self._sequence_layers_left and not self._context.position.backward_passes:
            self._note_axes(module, args or kwargs)
        takes_a_graph = self._has_suspects and not self._calls and bool(nodes_of(tensors_in((args, kwargs))))
        self._calls.append(_LayerCall(module, has_grad or is_in_autograd_function(), takes_a_graph))
        return self._calls[-1]

    def _after(self, call: _LayerCall, result: Any, _: object) -> None:
        self._calls.pop()
        if not self._calls:
            self.after_model(result)
        if self._variety.is_looking:
            self._variety.after(call.module, result, is_outermost=not self._calls)
        if self._dropout.is_looking:
            self._dropout.note_boundary(call.module)
            if not self._calls:
                self._dropout.end()
        if self._has_suspects and result is not None:
            self._note_own_parameters(call)
            self._settle(call, result)

    def _note_axes(self, module: nn.Module, inputs: Any) -> None:
        if not is_a(module, nn.MultiheadAttention) and not is_a(module, nn.RNNBase):
            return
        tensor = first_tensor(inputs)
        shape = None if tensor is None else shape_of(tensor)
        if shape is None or len(shape) != 3:
            return
        self._sequence_layers_left -= 1
        current = self._loaders.current_pass
        event = SequenceLayer(
            self._name_of(module),
            is_batch_first=attributes_of(module).get("batch_first") is True,
            shape=tuple(shape),
            batch_size=None if current is None else current.batch_size,
            when=self._context.position.when(here()),
        )
        self._context.emit(event)

    def _name_of(self, module: nn.Module) -> str:
        names = (
            self._ledger.module_of(tensor) for _, inner in modules_of(module) for _, tensor in own_parameters(inner)
        )
        return next(filter(None, names), class_name(module))

    def _note_own_parameters(self, call: _LayerCall) -> None:
        entries = {id(tensor): self._ledger.entry_of(tensor) for _, tensor in own_parameters(call.module)}
        accounts = {key: entry.account for key, entry in entries.items() if entry is not None}
        call.has_trained_part |= any(account.gradients for account in accounts.values())
        if call.has_trained_part:
            return  # One of its parameters may be an option that is turned off, such as a mask token.
        for key, account in accounts.items():
            if _is_suspect(account) and call.has_grad:
                call.suspects[key] = account
            elif _is_suspect(account) and account.use is Use.NOT_RUN:
                account.use = Use.WITHOUT_GRAD

    def _settle(self, call: _LayerCall, result: Any) -> None:
        """Tell heads from parts that are cut off, at the smallest module around them that also has trained ones."""
        if self._calls:
            self._calls[-1].has_trained_part |= call.has_trained_part
            if not call.has_trained_part:
                self._calls[-1].suspects |= call.suspects
                return
        if not call.suspects or not self._walks_left:
            return
        if call.has_trained_part:
            self._walks_left -= 1
            heads = set(map(id, leaves_of(tensors_in(result))))
        else:
            heads = set(call.suspects) if call.takes_a_graph else set()
        place = here()
        for key, account in call.suspects.items():
            if account.use is not Use.AS_A_HEAD:
                # An encoder of Transformers' hands out its pooler's result, also where that call is not seen.
                is_a_head = key in heads or "pooler" in account.module.split(".")
                account.use = Use.AS_A_HEAD if is_a_head else Use.CUT_OFF
                account.used_at = place


def _is_suspect(account: Account) -> bool:
    return account.is_meant_to_learn and not (account.gradients or account.zero_gradients or account.has_moved)
