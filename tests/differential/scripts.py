"""Runs a whole script on each library, each in a folder of its own, and compares what it returns and leaves behind."""

import contextlib
import itertools
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path

import pytorch_lightning
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reference_trainer


def trainer(library, callbacks=(), **flags):
    """Keeps the default checkpoints, and logs every step to a CSV file."""
    flags = {"max_epochs": 3, "log_every_n_steps": 1, "logger": library.loggers.CSVLogger("logs"), **flags}
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    return library.Trainer(callbacks=list(callbacks), **{**quiet, **flags})


def plain(value):
    """Exact numbers in lists and dicts, with paths relative to the script's folder."""
    if isinstance(value, reference_trainer.Trainer | pytorch_lightning.Trainer):
        saver = value.checkpoint_callback
        optimizers = [each.state_dict() for each in value.optimizers]
        counters = [value.current_epoch, value.global_step, value.log_dir, value.ckpt_path]
        return plain(
            [value.lightning_module, value.callback_metrics, optimizers, counters, saver and saver.state_dict()]
        )
    if isinstance(value, torch.nn.Module):
        return plain(value.state_dict())
    if isinstance(value, torch.Tensor):
        return repr(value.tolist()), value.dtype  # As text, so that NaN equals itself.
    if isinstance(value, dict | Namespace):
        return {
            plain(key): plain(member) for key, member in (value if isinstance(value, dict) else vars(value)).items()
        }
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    return value.replace(str(Path.cwd()), ".") if isinstance(value, str) else value


def _contents(path):
    if path.suffix == ".ckpt":
        saved = torch.load(path, weights_only=False)
        same = ("epoch", "global_step", "state_dict", "optimizer_states", "lr_schedulers", "hyper_parameters")
        return sorted(saved.keys() - {"hookspec_format"}), plain([saved.get(key) for key in same])
    return yaml.safe_load(path.read_text()) if path.suffix == ".yaml" else path.read_text()


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    # Sorted, because files written in the same second are read in the order of their names.
    return {tag: sorted((each.step, each.value) for each in events.Scalars(tag)) for tag in events.Tags()["scalars"]}


def _files(names_only):
    found = {}
    for path in filter(Path.is_file, Path().rglob("*")):
        if "tfevents" in path.name:
            found[f"{path.parent}/events"] = scalars(path.parent)
        else:
            found[str(path)] = None if path.match(names_only) else _contents(path)
    return found


def assert_same_outcome(script, names_only="no file"):
    """Returns the files, by path. Those that match the pattern `names_only` may differ in their contents."""
    outcomes = []
    for library in (reference_trainer, pytorch_lightning):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.seed_everything(7, verbose=False)
            outcomes.append((plain(script(library)), _files(names_only)))
    (our_result, our_files), (_, their_files) = outcomes
    assert sorted(our_files) == sorted(their_files)
    assert our_result is not None
    assert outcomes[0] == outcomes[1], "\n".join(itertools.islice(_differences(*outcomes), 6))
    return our_files


def _differences(ours, theirs, place=""):
    """Where they differ, since pytest's own account of two whole outcomes is unreadable."""
    if ours == theirs:
        return
    if isinstance(ours, str) and isinstance(theirs, str) and "\n" in ours:
        ours, theirs = ours.splitlines(), theirs.splitlines()
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from _differences(ours.get(key, "(absent)"), theirs.get(key, "(absent)"), f"{place}[{key}]")
    else:
        yield f"{place}: {ours!r:.200} here, {theirs!r:.200} in Lightning"
