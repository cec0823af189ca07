"""Modules and datamodules that save their hyperparameters, and are built again from a checkpoint."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch

from conformance.contract import Unsupported
from conformance.kit import Kit
from conformance.scenario import Call
from conformance.scenario.models import DATA_HYPERPARAMETERS, EDITED, HYPERPARAMETERS, OVERRIDDEN


def module_class(probe: Any, kit: Kit) -> Any:
    """Return a subclass that takes the suite's hyperparameters, and saves them in the scenario's way."""
    style = kit.scenario.hyperparameters

    class FromArguments(probe):  # type: ignore[misc]
        def __init__(self, width: int = 0, label: str = "", rate: float = 0, sizes: Any = (), cap: Any = 1) -> None:
            super().__init__()
            if style == "named":
                self.save_hyperparameters("width", "sizes")
            elif style == "ignoring":
                self.save_hyperparameters(ignore=["label"])
            else:
                self.save_hyperparameters()
            _built(self, kit, {"width": width, "label": label, "rate": rate, "sizes": sizes, "cap": cap})

    class FromKeywords(probe):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__()
            self.save_hyperparameters()
            _built(self, kit, options)

    class FromOneObject(probe):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__()
            self.save_hyperparameters(config)
            _built(self, kit, config if isinstance(config, Mapping) else vars(config))

    return {"keywords": FromKeywords, "dict": FromOneObject, "namespace": FromOneObject}.get(str(style), FromArguments)


def _built(module: Any, kit: Kit, arguments: Mapping[str, Any]) -> None:
    """Finish a module's constructor, and note what it was given and what it has saved."""
    module.network = kit.network
    if kit.scenario.calls[-1].rebuilt in ("lenient", "mismatched"):  # Each module has a buffer that the other lacks.
        module.register_buffer("later" if kit.checkpoint_path.exists() else "earlier", torch.zeros(1))
    kit.read("module arguments", dict(arguments))
    kit.read("module hyperparameters", dict(module.hparams))


def new_module(kind: Any, kit: Kit) -> Any:
    """Return a module of that class, given the hyperparameters in the form that it takes."""
    if kit.scenario.hyperparameters == "namespace":
        return kind(Namespace(**HYPERPARAMETERS))
    return kind(dict(HYPERPARAMETERS)) if kit.scenario.hyperparameters == "dict" else kind(**HYPERPARAMETERS)


def rebuilt_module(kind: Any, kit: Kit, call: Call, saving: Any) -> Any:
    """Return a module from the checkpoint, loaded in the way that `call.rebuilt` names.

    `saving` is the trainer's module with `save_hparams_to_tags_csv`, if it has one.
    """
    options: dict[str, Any] = {}
    if call.rebuilt == "overridden":
        options = OVERRIDDEN
    elif call.rebuilt == "lenient":
        options = {"strict": False}
    elif call.rebuilt == "logged file":
        options = {"hparams_file": str(next(kit.folder.rglob("hparams.yaml"), kit.folder / "hparams.yaml"))}
    elif call.rebuilt == "other file":
        options = {"hparams_file": str(kit.checkpoint_path)}
    elif call.rebuilt in ("edited file", "absent file"):
        path = kit.folder / "edited.yaml"
        options = {"hparams_file": str(path)}
        if call.rebuilt == "edited file":
            path.write_text("".join(f"{name}: {value}\n" for name, value in EDITED.items()), encoding="utf-8")
    elif call.rebuilt in ("table", "edited table"):
        if saving is None:
            raise Unsupported("The trainer keeps no hyperparameters in CSV files.")
        options = {"hparams_file": str(kit.folder / "hparams.csv")}
        values = HYPERPARAMETERS | OVERRIDDEN if call.rebuilt == "table" else Namespace(**EDITED)
        saving.save_hparams_to_tags_csv(options["hparams_file"], values)
    return kind.load_from_checkpoint(str(kit.checkpoint_path), **options)


def datamodule(probe: Any, kit: Kit, call: Call) -> Any:
    """Return a datamodule that saves its hyperparameters: a new one, or one from the checkpoint."""

    class FromArguments(probe):  # type: ignore[misc]
        def __init__(self, source: str = "", share: float = 0) -> None:
            super().__init__()
            self.save_hyperparameters()
            kit.read("datamodule arguments", {"source": source, "share": share})

    if not call.rebuilt:
        return FromArguments(**DATA_HYPERPARAMETERS)
    if not hasattr(probe, "load_from_checkpoint"):
        raise Unsupported("The trainer cannot build a datamodule from a checkpoint.")
    return FromArguments.load_from_checkpoint(str(kit.checkpoint_path))
