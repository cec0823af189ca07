"""Builds a module or a datamodule from a checkpoint, with no trainer of the caller's."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

import torch
from torch import Tensor

from reference_trainer._base.meta import has_meta_tensors, materialize
from reference_trainer._base.paths import PathLike, as_local_file, location, name_of, source
from reference_trainer._base.strictness import loads_strictly
from reference_trainer._base.unset import require_initialised
from reference_trainer._checkpoint_io.configured import build_configured, configured_class
from reference_trainer._checkpoint_io.files import read_checkpoint
from reference_trainer._checkpoint_io.hparams_file import read_hparams
from reference_trainer._checkpoint_io.unpickling import is_trusted
from reference_trainer._dispatch.dispatcher import Dispatcher
from reference_trainer._dispatch.states import Checkpoint, announce, load_states
from reference_trainer.hyperparameters import BUILDER_KEY, HasHyperparameters
from reference_trainer.profilers import PassThroughProfiler
from spec import REGISTRY, Owner
from spec.signatures import signature_of

_Built = TypeVar("_Built", bound=HasHyperparameters)


def rebuild_module(
    cls: type[_Built],
    base: type,
    checkpoint_path: PathLike | IO[bytes],
    map_location: Any,
    hparams_file: PathLike | None,
    strict: bool | None,
    weights_only: bool | None,
    overrides: dict[str, Any],
) -> _Built:
    """`base` is the class that has the default hooks."""
    module, checkpoint = _construct(cls, checkpoint_path, map_location, hparams_file, weights_only, overrides)
    with _hooks_of(Owner.MODULE, module, base) as hooks:
        hooks.configure_model()
        announce(hooks, "on_load_checkpoint", Owner.MODULE, checkpoint)
    _load_weights(module, checkpoint["state_dict"], strict)
    return module


def rebuild_datamodule(
    cls: type[_Built],
    base: type,
    checkpoint_path: PathLike | IO[bytes],
    map_location: Any,
    hparams_file: PathLike | None,
    weights_only: bool | None,
    overrides: dict[str, Any],
) -> _Built:
    datamodule, checkpoint = _construct(cls, checkpoint_path, map_location, hparams_file, weights_only, overrides)
    with _hooks_of(Owner.DATAMODULE, datamodule, base) as hooks:
        load_states(hooks, Owner.DATAMODULE, checkpoint)
    return datamodule


def _construct(
    cls: type[_Built],
    checkpoint_path: PathLike | IO[bytes],
    map_location: Any,
    hparams_file: PathLike | None,
    weights_only: bool | None,
    overrides: dict[str, Any],
) -> tuple[_Built, Checkpoint]:
    path = source(checkpoint_path, "checkpoint_path")
    checkpoint = read_checkpoint(path, weights_only=weights_only, map_location=map_location)
    for key in ("hparams", "module_arguments"):  # Where Lightning kept a module's before its release 0.8.
        if key in checkpoint and cls.CHECKPOINT_HYPER_PARAMS_KEY == "hyper_parameters":
            checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, checkpoint[key])
    if hparams_file is not None:
        with as_local_file(location(hparams_file, "hparams_file")) as file:
            checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] = read_hparams(file)
    saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    cls = configured_class(cls, saved)
    arguments = _arguments(cls, checkpoint, overrides, name_of(path))
    if BUILDER_KEY in saved:
        return build_configured(cls, arguments, name_of(path), trusted=is_trusted(weights_only)), checkpoint
    return cls(**arguments), checkpoint


def _arguments(
    cls: type[HasHyperparameters], checkpoint: Checkpoint, overrides: dict[str, Any], path: str
) -> dict[str, Any]:
    signature = signature_of(cls.__init__)
    parameters = dict(list(signature.parameters.items())[1:])
    named = {name for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    saved = checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    saved.update(overrides)
    whole = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    if whole in named:  # They were saved from one argument that holds them all.
        annotation = parameters[whole].annotation
        name = getattr(annotation, "__forward_arg__", annotation)
        is_namespace = annotation is Namespace or str(name).endswith("Namespace")
        arguments = {whole: Namespace(**saved) if is_namespace else saved, **overrides}
    else:
        arguments = dict(saved)
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        if whole not in named and (unknown := sorted(overrides.keys() - named)):
            warnings.warn(f"`{cls.__name__}` takes no {unknown}, so `load_from_checkpoint` drops them.", stacklevel=5)
        arguments = {name: value for name, value in arguments.items() if name in named}
    if missing := sorted(name for name in named - arguments.keys() if parameters[name].default is signature.empty):
        raise TypeError(
            f"`{cls.__name__}` needs {missing}, which {path} does not hold. Pass them to `load_from_checkpoint`, "
            "or call `self.save_hyperparameters()` in `__init__` before training."
        )
    return arguments


def _load_weights(module: Any, weights: Checkpoint, strict: bool | None) -> None:
    was_empty = has_meta_tensors(module)
    if was_empty:
        materialize(module, lambda tensor: torch.device("cpu") if tensor.is_meta else tensor.device)
    keys = module.load_state_dict(weights, strict=loads_strictly(module) if strict is None else strict)
    if was_empty:
        require_initialised(module)
    if keys and (keys.missing_keys or keys.unexpected_keys):
        warnings.warn(
            f"The checkpoint lacks the weights {keys.missing_keys}, and the module lacks {keys.unexpected_keys}.",
            stacklevel=4,
        )
    module.to(next((each.device for each in weights.values() if isinstance(each, Tensor)), torch.device("cpu")))


@contextmanager
def _hooks_of(owner: Owner, instance: object, base: type) -> Iterator[Dispatcher]:
    hooks = Dispatcher(REGISTRY, lambda: [(owner, instance)], {owner: base}, PassThroughProfiler())
    try:
        hooks.bind()
        yield hooks
    finally:
        hooks.release()
