"""A table of a module's layers."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reference_trainer._base.batches import move_to_device
from reference_trainer.module import Module, attached_trainer


class ModelSummary:
    """The layers down to `max_depth`, or all for -1. `str` gives the table.

    If the module has an `example_input_array`, it is run on that once, to find each layer's input and output sizes.
    """

    def __init__(self, model: Module, max_depth: int = 1) -> None:
        if not isinstance(max_depth, int) or max_depth < -1:
            raise ValueError(f"`max_depth` must be a whole number from -1 up, not {max_depth!r}.")
        self._model = model
        self._layers = {
            name: layer
            for name, layer in model.named_modules()
            if name and (max_depth == -1 or name.count(".") < max_depth)
        }
        self._sizes: dict[str, tuple[str, str]] = {}
        self.total_parameters = _count(model.parameters())
        self.trainable_parameters = _count(each for each in model.parameters() if each.requires_grad)
        if model.example_input_array is not None:
            try:
                self._run_example()
            except Exception as error:  # A table is no reason to lose a training run.
                warnings.warn(f"The module failed on its `example_input_array`: {error!r}", stacklevel=2)

    @property
    def model_size(self) -> float:
        """Of the parameters, in megabytes."""
        return sum(_count([each]) * each.element_size() for each in self._model.parameters()) / 1e6

    def _run_example(self) -> None:
        model = self._model
        example = move_to_device(model.example_input_array, model.device)
        precision = (
            trainer.precision_plugin.forward_context() if (trainer := attached_trainer(model)) else nullcontext()
        )
        with ExitStack() as undo, torch.no_grad(), precision:
            for layer in model.modules():
                undo.callback(setattr, layer, "training", layer.training)
            for name, layer in self._layers.items():
                if not isinstance(layer, torch.jit.ScriptModule):  # Those take no hooks.
                    undo.enter_context(layer.register_forward_hook(partial(self._note_sizes, name)))
            model.eval()
            if isinstance(example, Mapping):
                model(**example)
            else:
                model(*example if isinstance(example, list | tuple) else [example])

    def _note_sizes(self, name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._sizes.setdefault(name, (_size(inputs[0] if len(inputs) == 1 else inputs), _size(output)))

    def __str__(self) -> str:
        rows = [["Name", "Type", "Parameters", "Mode", *(["Input", "Output"] if self._sizes else [])]]
        for name, layer in self._layers.items():
            sizes = self._sizes.get(name, ("?", "?")) if self._sizes else ()
            mode = "train" if layer.training else "eval"
            rows.append([name, type(layer).__name__, f"{_count(layer.parameters()):,}", mode, *sizes])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        template = "  ".join(f"{{:{'>' if index == 2 else '<'}{width}}}" for index, width in enumerate(widths))
        frozen = self.total_parameters - self.trainable_parameters
        totals = f"{self.trainable_parameters:,} trainable and {frozen:,} frozen parameters, {self.model_size:,.1f} MB"
        return "\n".join([*(template.format(*row).rstrip() for row in rows), totals])

    __repr__ = __str__


def summarize(lightning_module: Module, max_depth: int = 1) -> ModelSummary:
    return ModelSummary(lightning_module, max_depth)


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(each.numel() for each in parameters if not nn.parameter.is_lazy(each))


def _size(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(list(value.shape))
    return f"[{', '.join(map(_size, value))}]" if isinstance(value, list | tuple) and value else "?"
