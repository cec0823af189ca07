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

_HEADINGS = {"Params": "Parameters", "In sizes": "Input", "Out sizes": "Output"}


class ModelSummary:
    """The layers down to `max_depth`, or all for -1. `str` gives the table.

    If the module has an `example_input_array`, it is run on that once, to find each layer's input and output sizes
    and, with `counts_flops`, its floating-point operations.
    """

    def __init__(self, model: Module, max_depth: int = 1, *, counts_flops: bool = False) -> None:
        if not isinstance(max_depth, int) or max_depth < -1:
            raise ValueError(f"`max_depth` must be a whole number from -1 up, not {max_depth!r}.")
        self._model = model
        self._layers = {
            name: layer
            for name, layer in model.named_modules()
            if name and (max_depth == -1 or name.count(".") < max_depth)
        }
        self._sizes: dict[str, tuple[str, str]] = {}
        self._flops: dict[str, int] = {}
        self.total_flops = 0
        self.total_parameters = _count(model.parameters())
        self.trainable_parameters = _count(parameter for parameter in model.parameters() if parameter.requires_grad)
        if model.example_input_array is not None:
            try:
                self._run_example(counts_flops)
            except Exception as error:  # A table is no reason to lose a training run.
                warnings.warn(f"The module failed on its `example_input_array`: {error!r}", stacklevel=2)

    @property
    def model_size(self) -> float:
        """The size of the parameters, in megabytes."""
        return sum(_count([parameter]) * parameter.element_size() for parameter in self._model.parameters()) / 1e6

    @property
    def total_training_modes(self) -> dict[str, int]:
        """How many of the layers, at any depth, are in each mode."""
        modes = [layer.training for layer in self._model.modules()][1:]
        return {"train": modes.count(True), "eval": modes.count(False)}

    def columns(self) -> list[tuple[str, list[str]]]:
        """Return the headings and cells, in Lightning's layout."""
        layers = self._layers
        columns = [
            (" ", [str(number) for number in range(len(layers))]),
            ("Name", list(layers)),
            ("Type", [type(layer).__name__ for layer in layers.values()]),
            ("Params", [f"{_count(layer.parameters()):,}" for layer in layers.values()]),
            ("Mode", ["train" if layer.training else "eval" for layer in layers.values()]),
            ("FLOPs", [f"{self._flops.get(name, 0):,}" for name in layers]),
        ]
        if self._sizes:
            sizes = [self._sizes.get(name, ("?", "?")) for name in layers]
            columns.append(("In sizes", [inputs for inputs, _ in sizes]))
            columns.append(("Out sizes", [outputs for _, outputs in sizes]))
        return columns

    def _run_example(self, counts_flops: bool) -> None:
        """Run the module on its example in eval mode, with hooks that measure each layer, and undo all that."""
        model = self._model
        example = move_to_device(model.example_input_array, model.device)
        trainer = attached_trainer(model)
        precision = trainer.precision_plugin.forward_context() if trainer else nullcontext()
        with ExitStack() as undo, torch.no_grad(), precision:
            for layer in model.modules():
                undo.callback(setattr, layer, "training", layer.training)
            for name, layer in self._layers.items():
                if not isinstance(layer, torch.jit.ScriptModule):  # Those take no hooks.
                    undo.enter_context(layer.register_forward_hook(partial(self._note_sizes, name)))
            if counts_flops:
                self._count_flops(undo)
            model.eval()
            if isinstance(example, Mapping):
                model(**example)
            elif isinstance(example, list | tuple):
                model(*example)
            else:
                model(example)

    def _count_flops(self, until: ExitStack) -> None:
        """Count each layer's operations, as the difference in the total around its call, until the stack closes."""
        from torch.utils.flop_counter import FlopCounterMode  # Here, to keep it out of the import time.

        counter = until.enter_context(FlopCounterMode(display=False))

        def add(name: str, sign: int, *_: Any) -> None:
            self._flops[name] = self._flops.get(name, 0) + sign * counter.get_total_flops()

        for name, layer in self._layers.items():
            if not isinstance(layer, torch.jit.ScriptModule):
                until.enter_context(layer.register_forward_pre_hook(partial(add, name, -1)))
                until.enter_context(layer.register_forward_hook(partial(add, name, 1), always_call=True))
        until.callback(lambda: setattr(self, "total_flops", counter.get_total_flops()))

    def _note_sizes(self, name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._sizes.setdefault(name, (_size(inputs[0] if len(inputs) == 1 else inputs), _size(output)))

    def __str__(self) -> str:
        return as_text(self.columns(), self.total_parameters, self.trainable_parameters, self.model_size)

    __repr__ = __str__


def as_text(columns: list[tuple[str, list[str]]], parameters: int, trainable: int, megabytes: float) -> str:
    """Lay `ModelSummary.columns` out as a table, with the totals below it."""
    padded = []
    for heading, cells in columns:
        if heading not in (" ", "FLOPs"):
            texts = [_HEADINGS.get(heading, heading), *cells]
            pad = str.rjust if heading == "Params" else str.ljust
            width = max(map(len, texts))
            padded.append([pad(text, width) for text in texts])
    totals = f"{trainable:,} trainable and {parameters - trainable:,} frozen parameters, {megabytes:,.1f} MB"
    return "\n".join([*("  ".join(row).rstrip() for row in zip(*padded, strict=True)), totals])


def summarize(lightning_module: Module, max_depth: int = 1) -> ModelSummary:
    return ModelSummary(lightning_module, max_depth)


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if not nn.parameter.is_lazy(parameter))


def _size(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(list(value.shape))
    return f"[{', '.join(map(_size, value))}]" if isinstance(value, list | tuple) and value else "?"
