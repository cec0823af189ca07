"""Finds code that drops values at random in eval mode, by the state of torch's generators between layers."""

import ast
import inspect
import textwrap
from itertools import takewhile
from types import FunctionType

import torch
from torch import nn

from conformance.watching.measures.layers import DropoutInEval
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import bases_of, body_of, class_name, unwrapped
from conformance.watching.runtime.values import bytes_on_host, unseen
from conformance.watching.sensors.models import children_of, is_training, modules_of
from spec.profiling.places import place

_MOST_MODELS = 4
_DRAWING = ("rand", "sample", "normal", "bernoulli", "multinomial", "uniform", "gumbel")
"""Code that names one of these is random on purpose."""


class DropoutFinder:
    def __init__(self, context: Context) -> None:
        self.is_looking = False
        self._context = context
        self._seen: set[int] = set()
        self._members: frozenset[int] = frozenset()
        self._model = ""
        self._state: object = None

    def begin(self, model: nn.Module) -> bool:
        """Begin to look, if this is the first call in eval mode of a model's class since training began."""
        context = self._context
        if is_training(model) or not context.position.updates or not context.sampling.may_copy():
            return False
        if id(type(model)) in self._seen or len(self._seen) >= _MOST_MODELS or not children_of(model):
            return False
        self._seen.add(id(type(model)))
        self._members = frozenset(id(module) for _, module in modules_of(model))
        self._model = class_name(model)
        self._state = _random_state()
        self.is_looking = True
        return True

    def end(self) -> None:
        self.is_looking = False

    def note_boundary(self, module: nn.Module) -> None:
        """Say that this module's own code has run since the last call."""
        before = self._state
        self._state = _random_state()
        if before == self._state:
            return
        position = self._context.position
        name = class_name(module)
        if id(module) not in self._members and "Dropout" in name and is_training(module):
            event = DropoutInEval(f"a {name} that `eval()` of {self._model} does not reach", position.when(here()))
            self._context.emit(event)
        elif not is_training(module) and (line := _line_that_drops(type(module))):
            self._context.emit(DropoutInEval(name, position.when(line)))


def _random_state() -> object:
    with unseen():
        state = bytes_on_host(torch.default_generator.get_state())
    return state, [generator.get_offset() for generator in torch.cuda.default_generators]  # None before CUDA starts.


def _line_that_drops(kind: type) -> str:
    """Return where a class's methods call a function that drops, without telling it the mode."""
    bases = takewhile(lambda base: base is not nn.Module, bases_of(kind))
    methods = [unwrapped(value) for base in bases for name, value in body_of(base).items() if name != "__init__"]
    codes = [method.__code__ for method in methods if type(method) is FunctionType]
    if any(name.startswith(_DRAWING) for code in codes for name in code.co_names):
        return ""
    for code in codes:
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        except (OSError, SyntaxError):  # It has no source, or none that stands alone.
            continue
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and _ignores_the_mode(call, asks_for_it="training" in code.co_names):
                return place(code.co_filename, code.co_firstlineno + call.lineno - 1)
    return ""


def _ignores_the_mode(call: ast.Call, *, asks_for_it: bool) -> bool:
    owner, _, name = ast.unparse(call.func).rpartition(".")
    keywords = {keyword.arg for keyword in call.keywords}
    if name == "scaled_dot_product_attention":
        return ("dropout_p" in keywords or len(call.args) > 4) and not asks_for_it
    return "dropout" in name and not owner.startswith("self") and "training" not in keywords and len(call.args) < 3
