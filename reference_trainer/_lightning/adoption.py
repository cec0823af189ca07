"""All that is done to an installed Lightning, in memory, once it has been imported."""

import importlib
from functools import partial
from typing import Any

from reference_trainer._base.errors import MisconfigurationException, PossibleUserWarning
from reference_trainer._base.paths import Location, location
from reference_trainer._base.signals import Signals
from reference_trainer._checkpoint_io import configured
from reference_trainer._checkpoint_io.folders import is_checkpoint
from reference_trainer._distributed.environments import ClusterEnvironment
from reference_trainer._lightning.borrowed import borrow_methods
from reference_trainer._lightning.loop_views import add_loop_views
from reference_trainer._lightning.pickles import make_pickles_portable
from reference_trainer._lightning.private_attributes import add_private_attributes
from reference_trainer._lightning.set_aside import hide_from_command_line
from reference_trainer._lightning.swap import put_our_classes_in
from reference_trainer._lightning.trainer_arguments import take_outside_arguments
from reference_trainer.callbacks import ThroughputMonitor
from reference_trainer.hyperparameters import CLASS_KEY, AttributeDict, configuration
from reference_trainer.trainer import Trainer
from spec.signatures import signature_of

_adopted: list[str] = []


def adopt(package: str) -> None:
    """`package` is `lightning.pytorch` or `pytorch_lightning`. A program may import both."""
    if not _adopted:
        _extend_our_classes(package)
    _adopted.append(package)
    _join_classes(package)
    _share_sigterm_exit(package)
    put_our_classes_in(package)
    take_outside_arguments(package)
    _connect_command_line(package)
    ThroughputMonitor.peak_finders.append(partial(_peak_flops, package))
    _connect_exception_saver(importlib.import_module(f"{package}.callbacks").OnExceptionCheckpoint)
    _keep_printing(importlib.import_module(f"{package}.callbacks").TQDMProgressBar)


def _extend_our_classes(package: str) -> None:
    add_loop_views()
    add_private_attributes()
    borrow_methods(package)
    make_pickles_portable(package)
    hide_from_command_line()
    Trainer.draws_as_lightning = True


def _join_classes(package: str) -> None:
    """Fabric keeps its classes. Code that catches, filters or tests for them then does so with ours too."""
    users = {
        MisconfigurationException: "utilities.exceptions",
        PossibleUserWarning: "utilities.warnings",
        AttributeDict: "core.saving",
    }
    for ours, path in users.items():
        theirs = getattr(importlib.import_module(f"{package}.{path}"), ours.__name__)
        if not issubclass(ours, theirs):
            ours.__bases__ = (*ours.__bases__, theirs)


def _share_sigterm_exit(package: str) -> None:
    """Both distributions get the first one's class, so that either name catches it."""
    names = vars(importlib.import_module(f"{package}.utilities.exceptions"))
    if Signals.sigterm_exit is SystemExit:
        Signals.sigterm_exit = names["SIGTERMException"]
    names["SIGTERMException"] = Signals.sigterm_exit


def _peak_flops(package: str, device: Any, dtype: Any) -> Any:
    return importlib.import_module(f"{package}.callbacks.throughput_monitor").get_available_flops(device, dtype)


def _connect_command_line(package: str) -> None:
    """`LightningCLI` has the configuration saved as hyperparameters, and its parser builds from them again."""
    vars(importlib.import_module(f"{package}.core.mixins.hparams_mixin"))["_given_hyperparameters"] = configuration
    # The parser checks a plugin's class, and the trainer takes Fabric's environments too.
    connector = importlib.import_module(f"{package}.trainer.connectors.accelerator_connector")
    ClusterEnvironment.register(connector.ClusterEnvironment)
    configured.parsers.append(partial(_instantiate, package))


def _instantiate(package: str, kind: type, entries: dict[str, Any]) -> Any:
    parameters = signature_of(kind).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters) and "<locals>" not in kind.__qualname__:
        # Only for a class that is given by name does the parser take entries that are not in the signature.
        entries = {**entries, CLASS_KEY: f"{kind.__module__}.{kind.__qualname__}"}
    return importlib.import_module(f"{package}.cli").instantiate_module(kind, entries)


def _keep_printing(kind: Any) -> None:
    """Lightning's bar drops the text while none of its lines is on the screen, as before the first epoch."""
    print_above = kind.print

    def print_anyway(bar: Any, *args: Any, **kwargs: Any) -> None:
        lines = (getattr(bar, f"_{stage}_progress_bar", None) for stage in ("train", "val", "test", "predict"))
        if any(line is not None and not line.disable for line in lines):
            print_above(bar, *args, **kwargs)
        else:
            print(*args, **kwargs)

    kind.print = print_anyway


def _connect_exception_saver(kind: Any) -> None:
    """Lightning's trainer looks for its file. Its `teardown` deletes that, and there it never follows an exception."""
    delete_file = kind.teardown

    def last_checkpoints(saver: Any) -> list[Location]:
        return [location(saver.ckpt_path, "dirpath")] if is_checkpoint(saver.ckpt_path) else []

    def teardown(saver: Any, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if not trainer.interrupted:
            delete_file(saver, trainer, *args, **kwargs)

    kind.resumes_unasked, kind.last_checkpoints, kind.teardown = True, last_checkpoints, teardown
