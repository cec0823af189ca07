"""The features that generated scenarios are made of.

With none, a scenario fits two epochs of five batches. Each feature changes that in one way. Their names are in ids, and
so in users' files: keep them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from itertools import combinations
from typing import Any

Case = frozenset[str]
"""The names of a scenario's features, with those that they build on."""


@dataclass(frozen=True)
class Choice:
    name: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    """By `<part>.<field>`. The parts are in `scenarios.py`."""
    on: str = ""
    """The features that it builds on. `a|b` is either of them, and `a` unless the case has `b`."""
    without: str = ""
    """The features with which it is refused, or has no one right outcome."""


def _one(name: str, on: str = "", without: str = "", **changes: Any) -> Choice:
    return Choice(name, {key.replace("__", "."): value for key, value in changes.items()}, on, without)


_EVALUATES = "validation|validate|test|predict"
_EVALUATIONS = "validate test predict"
_FRACTIONS = "limit_fraction validation_fraction"
_CUTS = "step_limit stop_request"
_INTERVALS = "validation_interval validation_fraction"
_NO_UPDATE = "skipped_step overflow"
_UNSIZED = f"{_FRACTIONS} estimate"

# A scenario has one feature of each dimension at most, apart from those that build on each other.
TRAINING: dict[str, tuple[Choice, ...]] = {
    "length": (
        _one("even_length", train__batches=4),
        _one("one_batch", without=f"{_INTERVALS} {_CUTS} limit limit_fraction {_NO_UPDATE}", train__batches=1),
    ),
    "epochs": (_one("four_epochs", settings__max_epochs=4),),
    "loader": (
        _one("unsized", without=_UNSIZED, train__sized=False),
        _one("overstated_length", without=f"{_UNSIZED} combined validation_interval", train__overstated=True),
        _one("stream", "limit", "one_batch even_length resume", train__stream=True, train__batches=40),
        _one("sampler", train__epoch_sampler=True),
        _one("distributed_sampler", "sampler", train__distributed=True),
        _one("batch_sampler", train__batch_sampler="own"),
        _one("wrapped_sampler", train__batch_sampler="torch"),
        _one("loader_subclass", train__subclass=True),
        _one("own_sampler", train__order="descending", without=f"{_NO_UPDATE} fault_in_dataset occasional_logs"),
    ),
    "loader state": (
        _one(
            "stateful",
            without="own_sampler sampler batch_sampler wrapped_sampler loader_subclass stream workers "
            "overstated_length limit limit_fraction cycled",
            train__stateful=True,
        ),
    ),
    "several training loaders": (
        _one("combined", without="stream", scenario__combine="min_size"),
        _one("cycled", "combined", "one_batch", scenario__combine="max_size_cycle"),
        _one("longest", "combined", "one_batch stateful", scenario__combine="max_size"),
    ),
    "workers": (
        _one("workers", without="stream", train__workers=1),
        _one("persistent_workers", "workers", train__persistent_workers=True),
    ),
    "training limit": (
        _one("limit", settings__limit_train_batches=3),
        _one("limit_at_length", train__limit_beyond=0),
        _one("limit_above", train__limit_beyond=2),
        _one("limit_fraction", settings__limit_train_batches=0.7),
    ),
    "step limit": (
        _one("step_limit", settings__max_steps=3),
        _one("late_step_limit", "step_limit", settings__max_steps=5),
    ),
    "other limits": (
        _one("no_epoch_limit", "step_limit", "stream four_epochs", settings__max_epochs=-1),
        _one("time_to_spare", settings__max_time=timedelta(days=1)),
    ),
    "stop": (
        _one("stop_request", call__stop_at=("module.training_step", 2)),
        _one("min_epochs", "stop_request", settings__min_epochs=1),
        _one("min_steps", "stop_request", "step_limit", settings__min_steps=3),
    ),
    "accumulation": (
        _one("accumulation", settings__accumulate_grad_batches=2),
        _one("long_windows", "accumulation", settings__accumulate_grad_batches=3),
        _one("later_windows", without="manual estimate every_batch occasional_logs resume", scenario__later_window=2),
    ),
    "clipping": (
        _one("clipping", settings__gradient_clip_val=0.5),
        _one("clipping_by_value", "clipping", settings__gradient_clip_algorithm="value"),
    ),
    "optimization": (
        _one("manual", without=f"accumulation clipping scheduler {_NO_UPDATE}", scenario__manual=True),
        _one("manual_clipping", "manual", scenario__manual_clip_norm=0.5),
    ),
    "steps without an update": (
        _one("skipped_step", scenario__skipped_batch=1),
        _one("overflow", "scaler", scenario__overflowing_batch=2),
    ),
    "scheduler": (
        _one("scheduler", scenario__scheduler="step"),
        _one("epoch_scheduler", scenario__scheduler="epoch", without="manual"),
        _one("plateau", "validation four_epochs", "manual", scenario__scheduler="epoch", scenario__monitor="score"),
    ),
    "scheduler frequency": (_one("frequency", "scheduler|epoch_scheduler", scenario__scheduler_frequency=2),),
    "estimate": (_one("estimate", without="stop_request", scenario__reads_estimated_steps=True),),
    "validation": (_one("validation"),),
    "validation interval": (
        _one("validation_interval", "validation", settings__val_check_interval=2),
        _one("every_batch", "validation_interval", "accumulation", settings__val_check_interval=1),
        _one("across_epochs", "validation_interval", "sparse_validation", settings__check_val_every_n_epoch=None),
        _one("validation_fraction", "validation", settings__val_check_interval=0.5),
    ),
    "validation epochs": (_one("sparse_validation", "validation", "plateau", settings__check_val_every_n_epoch=2),),
    "sanity check": (_one("sanity_check", "validation", settings__num_sanity_val_steps=1),),
    "reloads": (
        _one("reloads", "loader_hooks|datamodule", "stream", settings__reload_dataloaders_every_n_epochs=1),
        _one("rare_reloads", "reloads four_epochs", settings__reload_dataloaders_every_n_epochs=2),
    ),
    "checkpoints": (
        _one("checkpoints", without=_NO_UPDATE, saving__monitor=None, saving__save_last=True),
        _one("ranked", "checkpoints validation", saving__monitor="score"),
    ),
    "checkpoints kept": (
        _one("top_two", "ranked", saving__save_top_k=2, saving__mode="max"),
        _one("keep_all", "checkpoints", saving__save_top_k=-1),
    ),
    "checkpoint interval": (_one("every_n_steps", "checkpoints", saving__every_n_train_steps=2),),
    "last checkpoint": (_one("last_link", "checkpoints", saving__save_last="link"),),
    "checkpoint on a fault": (_one("exception_checkpoint", "after_crash", saving__save_on_exception=True),),
    "early stopping": (_one("early_stopping", "validation four_epochs", f"stop_request {_NO_UPDATE}"),),
    "rate monitor": (_one("rate_monitor", "logger", _NO_UPDATE, scenario__rate_monitor=True),),
    "logging interval": (
        _one("sparse_logging", "logger", "stop_request occasional_logs", settings__log_every_n_steps=2),
    ),
    "frozen part": (_one("frozen_part", scenario__frozen_part=True, scenario__keeps_defaults=True),),
    "resuming": (
        _one("resume", without="stop_request early_end"),
        _one("mid_epoch", "resume", "one_batch dataloader_iter"),
        _one("second_epoch", "mid_epoch"),
        _one("last_batch", "resume", "dataloader_iter early_stopping"),
        _one("epoch_start", "resume"),
        _one("validation_end", "resume validation", "early_stopping"),
        _one("validation_start", "resume validation", "early_stopping"),
        _one("in_validation", "resume validation", "early_stopping"),
        _one("batch_start", "resume", "one_batch dataloader_iter"),
        _one("train_start", "resume"),
        _one("train_end", "resume", "step_limit"),
        _one("after_crash", "resume checkpoints", "few_hooks one_batch twice"),
        _one("after_fit", "resume", "step_limit"),
        _one("after_step_limit", "resume", "step_limit one_batch"),
        _one("from_last", "resume checkpoints", "step_limit every_n_steps ranked sparse_validation " + _INTERVALS),
    ),
    "resuming again": (_one("twice", "resume", "from_last one_batch dataloader_iter"),),
    "early end": (
        _one("early_end", without="dataloader_iter one_batch plateau"),
        _one("stop_in_validation", "validation", "stop_request"),
    ),
}
ANY_CALL: dict[str, tuple[Choice, ...]] = {
    "entry point": (_one("validate"), _one("test"), _one("predict", without="logs dataloader_iter")),
    "evaluation loaders": (_one("several_loaders", _EVALUATES, "dataloader_iter"),),
    "evaluation loader": (
        _one("unsized_evaluation", _EVALUATES, "evaluation_fraction", evaluation__sized=False),
        _one("evaluation_sampler", _EVALUATES, evaluation__epoch_sampler=True),
    ),
    "evaluation limit": (
        _one("evaluation_limit", _EVALUATES, evaluation__limit=1),
        _one("evaluation_fraction", _EVALUATES, evaluation__limit=0.7),
    ),
    "provider": (
        _one("loader_hooks", scenario__provider="module"),
        _one("datamodule", scenario__provider="datamodule"),
    ),
    "steps": (
        _one("short_signature", without="several_loaders", scenario__steps="shortened"),
        _one("open_signature", scenario__steps="open"),
        _one(
            "dataloader_iter", without="combined default_transfer overstated_length", scenario__steps="dataloader_iter"
        ),
    ),
    "decorator": (_one("decorated", scenario__decorates_steps=True),),
    "combined evaluation": (_one("evaluated_in_turn", "several_loaders", scenario__combine_evaluation="sequential"),),
    "inference mode": (_one("no_inference_mode", _EVALUATES, settings__inference_mode=False),),
    "prediction writer": (_one("writer", "predict", "default_transfer", scenario__prediction_writer=True),),
    "console": (_one("console", scenario__console=True),),
    "progress": (_one("progress", scenario__reads_progress=True),),
    "ranks": (_one("ranks", without=f"workers {_NO_UPDATE} fault earlier_call early_end"),),
    "transfer": (_one("default_transfer", scenario__transfer="default"),),
    "precision": (
        _one("double", scenario__precision="64-true"),
        _one("autocast", scenario__precision="bf16-mixed"),
        _one("scaler", scenario__precision="16-mixed"),
    ),
    "hooks": (
        _one("module_hooks_only", scenario__hooks_on="module"),
        _one("callback_hooks_only", scenario__hooks_on="callback"),
        _one("few_hooks", without="hook_logs", scenario__hooks_on="none", scenario__keeps_defaults=True),
    ),
    "callbacks": (_one("several_callbacks", scenario__callbacks=2),),
    "source of callbacks": (_one("module_callbacks", scenario__callbacks_from_module=True),),
    "container": (_one("dataclass_batches", "default_transfer", scenario__container="dataclass"),),
    "logger": (_one("logger", scenario__logger=True),),
    "logging": (
        _one("logs", "logger", _NO_UPDATE, scenario__logs="in steps"),
        _one("hook_logs", "logs", scenario__logs="in hooks"),
        _one("occasional_logs", "logs", "accumulation", scenario__logs="some batches"),
        _one("tensor_logs", "logs", scenario__logs="tensors"),
        _one("unsent_logs", "logs", scenario__logs="unsent"),
        _one("metric_objects", "logs", scenario__logs="metric objects"),
    ),
    "profiler": (_one("profiler", scenario__profiled=True),),
    "fault": (
        _one("fault"),
        _one("fault_in_transfer", "fault", "dataloader_iter default_transfer"),
        _one("fault_at_epoch_end", "fault"),
        _one("fault_in_evaluation", "fault validation"),
        _one("fault_in_update", "fault", _EVALUATIONS),
        _one("fault_in_dataset", "fault", "one_batch stop_iteration"),
    ),
    "kind of fault": (_one("stop_iteration", "fault", "dataloader_iter"),),
    "earlier call": (
        _one("earlier_call"),
        _one("earlier_fit", "earlier_call", "dataloader_iter"),
        _one("earlier_validate", "earlier_call", "dataloader_iter"),
        _one("earlier_test", "earlier_call", "dataloader_iter"),
        _one("earlier_predict", "earlier_call", "dataloader_iter"),
    ),
    "end of the earlier call": (_one("earlier_fault", "earlier_call"),),
    "reuse": (_one("same_trainer", "earlier_call"), _one("new_module", "same_trainer")),
}
DIMENSIONS = TRAINING | ANY_CALL
CHOICES = {choice.name: choice for choices in DIMENSIONS.values() for choice in choices}
COSTLY = frozenset({"workers", "persistent_workers", "ranks"})
"""Each starts processes, so they get their pairs and no more."""
_DIMENSION = {choice.name: name for name, choices in DIMENSIONS.items() for choice in choices}
_ORDER = {name: place for place, name in enumerate(CHOICES)}


def _bases(name: str) -> list[list[str]]:
    return [each.split("|") for each in CHOICES[name].on.split()]


def completed(names: Iterable[str]) -> Case:
    """The features, with those that they build on."""
    case = frozenset(names)
    missing = [bases for name in in_order(case) for bases in _bases(name) if case.isdisjoint(bases)]
    return completed(case | {min(missing, key=len)[0]}) if missing else case


def without(case: Case, names: Iterable[str]) -> Case:
    """The case less these features, and less those that build on them."""
    rest = case.difference(names)
    orphans = [name for name in rest if any(map(rest.isdisjoint, _bases(name)))]
    return without(rest, orphans) if orphans else rest


@cache
def _clash(one: str, other: str) -> bool:
    if other in CHOICES[one].without.split() or (one in _EVALUATIONS.split() and _DIMENSION[other] in TRAINING):
        return True
    return _DIMENSION[one] == _DIMENSION[other] and one not in completed([other]) and other not in completed([one])


def is_consistent(case: Case) -> bool:
    return not any(_clash(one, other) or _clash(other, one) for one, other in combinations(case, 2))


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=_ORDER.__getitem__)


def label(case: Case) -> str:
    """The features as an id has them: without those that the others imply."""
    named = set(case)
    for name in in_order(case):
        if completed(named - {name}) == case:
            named.remove(name)
    return "+".join(sorted(named)) or "plain"


def parse(text: str) -> Case | None:
    """The case that has this label, if there is one."""
    names = [] if text == "plain" else text.split("+")
    if not set(names) <= CHOICES.keys():
        return None
    return case if is_consistent(case := completed(names)) else None
