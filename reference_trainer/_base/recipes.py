"""Notes what is done to tensors on the meta device, so that their values can be worked out later, one by one."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import count
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reference_trainer._base import randomness
from reference_trainer._base.unset import mark_unset

RESETS = ("reset_parameters", "_reset_parameters")
_OVERWRITING = {"uniform_", "normal_", "bernoulli_", "exponential_", "random_", "copy_", "fill_", "zero_"}
_WITHOUT_VALUES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_CAST = torch.ops.aten._to_copy.default  # noqa: SLF001
_COPY = torch.ops.aten.clone.default
_TAKES_ONLY_FORM = re.compile(r"new_|\w+_like\b")
_TARGET = object()
"""In a step's arguments, the tensor that it writes to."""


@dataclass(frozen=True)
class Recipe:
    """A view of some memory, and the steps that had written to that memory by then. What none has written is unset."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    memory_bytes: int
    steps: tuple[_Step, ...] = ()

    @classmethod
    def without_steps(cls, tensor: Tensor) -> Recipe:
        offset = int(tensor.storage_offset())
        return cls(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.untyped_storage().nbytes())

    @property
    def is_more_than_resets(self) -> bool:
        """Whether the layers' `reset_parameters` would not give these values."""
        return any(step.is_outside_resets for step in self.steps)

    @property
    def first_number(self) -> int:
        """Recipes that are followed in this order draw their random numbers as the constructors would have."""
        return min((step.number for step in self.steps), default=0)

    def values(self, device: torch.device) -> Tensor:
        """Work the tensor's values out, by doing its steps again on real memory."""
        where = next((step.generator.device for step in self.steps if step.generator), device)
        memory = mark_unset(torch.empty(self.memory_bytes // self.dtype.itemsize, dtype=self.dtype, device=where))
        for step in self.steps:
            step.write(memory)
        return self.view_of(memory).to(device)

    def view_of(self, memory: Tensor) -> Tensor:
        return memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


@dataclass(eq=False)
class _Step:
    """One call that has written to `target`."""

    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    target: Recipe
    output: int | None
    """Which of the function's results `target` is, or `None` if it works in place."""
    number: int
    is_outside_resets: bool
    generator: torch.Generator | None = None
    """The program's own, as it was before the call."""
    random_state: dict[str, Any] | None = None
    """That of the first time, so that a copy of a tensor gets the same values as the original."""

    def write(self, memory: Tensor) -> None:
        """Do the call again, on real memory. It draws the same random numbers each time."""
        device = memory.device
        target = self.target.view_of(memory)
        args, kwargs = _mapped(lambda argument: self._made_real(argument, target), self.arguments)
        with ExitStack() as afterwards:
            if self.random_state is not None:
                afterwards.enter_context(randomness.isolated_randomness(device))
                randomness.restore(self.random_state, device)
            elif _may_draw(self.function):
                self.random_state = randomness.capture(device)
            result = self.function(*args, **kwargs)
        if self.output is not None:
            target.copy_(_leaves(result)[self.output])

    def _made_real(self, argument: Any, target: Tensor) -> Any:
        """Return what to pass in place of an argument that was kept."""
        if argument is _TARGET:
            return target
        if isinstance(argument, Recipe):
            return argument.values(target.device)
        if isinstance(argument, Tensor):
            return argument.to(target.device)
        if isinstance(argument, torch.device):
            return target.device
        if isinstance(argument, torch.Generator) and self.generator:
            return self.generator.clone_state()
        return argument


class Recorder:
    """Knows the recipe of each tensor on the meta device that is made while it is `recording`."""

    def __init__(self) -> None:
        self.reset_layers: set[nn.Module] = set()
        """Those whose `reset_parameters` has run."""
        self._steps: WeakKeyDictionary[torch.UntypedStorage, tuple[_Step, ...]] = WeakKeyDictionary()
        self._numbers = count()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _SkippedFills(self), _dispatch_mode(_Operations(self).run):
            yield

    def recipe_of(self, tensor: Tensor) -> Recipe:
        return replace(Recipe.without_steps(tensor), steps=self._steps.get(tensor.untyped_storage(), ()))

    def note(self, function: Any, arguments: Any, target: Tensor, output: int | None, *, overwrites: bool) -> None:
        """Add a call to the recipe of `target`. If it `overwrites`, the earlier values there play no part."""
        resetting = _layers_being_reset()
        self.reset_layers.update(resetting)
        is_outside = not resetting and function is not _CAST
        kept = _mapped(lambda given: _TARGET if given is target else self._kept(given, function), arguments)
        sources = [step for leaf in _leaves(kept) if isinstance(leaf, Recipe) for step in leaf.steps]
        if function in (_CAST, _COPY) and not sources:
            return
        if is_outside:  # Or the original would be reset, and differ from its copy.
            for source in sources:
                source.is_outside_resets = True
        is_outside |= any(source.is_outside_resets for source in sources)
        step = _Step(function, kept, Recipe.without_steps(target), output, next(self._numbers), is_outside)
        memory = target.untyped_storage()
        is_fresh = overwrites and target.nbytes == memory.nbytes()
        self._steps[memory] = (step,) if is_fresh else (*self._steps.get(memory, ()), step)
        for generator in (leaf for leaf in _leaves(kept) if isinstance(leaf, torch.Generator)):
            step.generator = generator.clone_state()
            if is_outside:  # It has drawn nothing, and must not give its next user the same numbers.
                generator.manual_seed(int(torch.randint(2**62, (), generator=generator, device=generator.device)))

    def _kept(self, argument: Any, function: Any) -> Any:
        """Return what a step keeps of an argument: a recipe, a copy, or the value itself.

        Real vectors are kept. Real matrices would add up to the whole model, so they count as unset.
        """
        if not isinstance(argument, Tensor):
            return argument
        if _TAKES_ONLY_FORM.match(function.__name__):
            return Recipe.without_steps(argument)
        if argument.is_meta:
            return self.recipe_of(argument)
        return argument.detach().clone() if argument.dim() <= 1 else Recipe.without_steps(argument)


class _Operations:
    """Runs torch's operators, and notes those that write to the meta device."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name in _WITHOUT_VALUES or torch.Tag.inplace_view in func.tags:
            return result
        inputs = [given for given in _leaves((args, kwargs)) if _is_plain_meta(given)]
        for output, tensor in enumerate(_leaves(result)):
            if not _is_plain_meta(tensor):
                continue
            if func._schema.is_mutable and any(tensor is given for given in inputs):  # noqa: SLF001
                self._recorder.note(func, (args, kwargs), tensor, None, overwrites=name in _OVERWRITING)
            elif all(tensor.untyped_storage() is not given.untyped_storage() for given in inputs):
                self._recorder.note(func, (args, kwargs), tensor, output, overwrites=True)
        return result


class _SkippedFills(TorchFunctionMode):
    """Some of `torch.nn.init`'s functions ask whether a tensor is on the meta device, and then do nothing to it."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if result is True and getattr(func, "__self__", None) is Tensor.is_meta:
            asking = next(frame for frame in _callers() if frame.f_code.co_name != "__torch_function__")
            if asking.f_globals is vars(nn.init):
                fill = getattr(nn.init, asking.f_code.co_name)
                given = {name: asking.f_locals[name] for name in inspect.getargs(asking.f_code).args}
                self._recorder.note(fill, ((), given), args[0], None, overwrites=True)
        return result


# torch keeps the next three in private modules. They are looked up on use, so that a release that moves them breaks
# only `init_module(empty_init=True)`, and not the import of the trainer.


def _dispatch_mode(run: Callable[[Any, Any, dict[str, Any]], Any]) -> Any:
    """Return a context in which `run` is given each call of one of torch's operators."""

    class Mode(import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(func, args, kwargs or {})

    return Mode()


def _leaves(nested: Any) -> Any:
    return import_module("torch.utils._pytree").tree_leaves(nested)


def _mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    return import_module("torch.utils._pytree").tree_map(function, nested)


def _is_plain_meta(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter) and value.is_meta and not value.is_sparse


def _may_draw(function: Any) -> bool:
    return not hasattr(function, "tags") or torch.Tag.nondeterministic_seeded in function.tags


def _layers_being_reset() -> list[nn.Module]:
    """Return the layers whose `reset_parameters` is among the calls in progress."""
    owners = (frame.f_locals.get("self") for frame in _callers() if frame.f_code.co_name in RESETS)
    return [owner for owner in owners if isinstance(owner, nn.Module)]


def _callers() -> Iterator[FrameType]:
    """Yield the frames of the calls in progress, from the innermost that is not in this file."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back
