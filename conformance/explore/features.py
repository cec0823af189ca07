"""The features that generated scenarios are made of, and the sets of them that make sense.

With none, a scenario fits two epochs of five batches. Each feature changes that in one way. Their names are in ids, and
so in users' files: keep them.

Features are grouped into dimensions, of which a case has one feature each at most. `builds_on` and `not_with` name
other features, separated by spaces.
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
    """One feature: what it changes about a scenario, and which other features it needs or rules out."""

    name: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    """By `<part>.<field>`. With none, `scenarios.py` looks for the feature by its name.

    The parts `scenario`, `call`, `settings` and `saving` are the `Scenario`, its `Call`, that call's `Settings` and the
    `Checkpointing`. `train` and `evaluation` are the `Loader`s of those stages.
    """
    builds_on: str = ""
    """The features that it builds on. `a|b` is either of them, and `a` unless the case has `b`."""
    not_with: str = ""
    """The features with which it is refused, or has no one right outcome."""


def _feature(name: str, *, builds_on: str = "", not_with: str = "", **changes: Any) -> Choice:
    """Define a feature. A keyword such as `settings__max_steps=3` is the change `settings.max_steps`."""
    return Choice(name, {key.replace("__", "."): value for key, value in changes.items()}, builds_on, not_with)


_ANY_EVALUATION = "validation|validate|test|predict"
_EVALUATIONS = "validate test predict"
_FRACTIONS = "limit_fraction validation_fraction"
_CUTS = "step_limit stop_request"
_INTERVALS = "validation_interval validation_fraction"
_NO_UPDATE = "skipped_step overflow"
_NEED_A_LENGTH = f"{_FRACTIONS} estimate"

# The dimensions that only a fit has. Two features of one dimension go together only if one builds on the other.
TRAINING: dict[str, tuple[Choice, ...]] = {
    "length": (
        _feature("even_length", train__batches=4),
        _feature("one_batch", not_with=f"{_INTERVALS} {_CUTS} limit limit_fraction {_NO_UPDATE}", train__batches=1),
    ),
    "epochs": (_feature("four_epochs", settings__max_epochs=4),),
    "loader": (
        _feature("unsized", not_with=_NEED_A_LENGTH, train__sized=False),
        _feature(
            "overstated_length", not_with=f"{_NEED_A_LENGTH} combined validation_interval", train__overstated=True
        ),
        _feature(
            "stream", builds_on="limit", not_with="one_batch even_length resume", train__stream=True, train__batches=40
        ),
        _feature("sampler", train__epoch_sampler=True),
        _feature("distributed_sampler", builds_on="sampler", train__distributed=True),
        _feature("batch_sampler", train__batch_sampler="own"),
        _feature("wrapped_sampler", train__batch_sampler="torch"),
        _feature("loader_subclass", train__subclass=True),
        _feature("own_sampler", train__order="descending", not_with=f"{_NO_UPDATE} fault_in_dataset occasional_logs"),
    ),
    "loader state": (
        _feature(
            "stateful",
            not_with="own_sampler sampler batch_sampler wrapped_sampler loader_subclass stream workers "
            "overstated_length limit limit_fraction cycled",
            train__stateful=True,
        ),
    ),
    "several training loaders": (
        _feature("combined", not_with="stream", scenario__combine="min_size"),
        _feature("cycled", builds_on="combined", not_with="one_batch", scenario__combine="max_size_cycle"),
        _feature("longest", builds_on="combined", not_with="one_batch stateful", scenario__combine="max_size"),
    ),
    "workers": (
        _feature("workers", not_with="stream", train__workers=1),
        _feature("persistent_workers", builds_on="workers", train__persistent_workers=True),
    ),
    "training limit": (
        _feature("limit", settings__limit_train_batches=3),
        _feature("limit_at_length", train__limit_beyond=0),
        _feature("limit_above", train__limit_beyond=2),
        _feature("limit_fraction", settings__limit_train_batches=0.7),
    ),
    "step limit": (
        _feature("step_limit", settings__max_steps=3),
        _feature("late_step_limit", builds_on="step_limit", settings__max_steps=5),
    ),
    "other limits": (
        _feature("no_epoch_limit", builds_on="step_limit", not_with="stream four_epochs", settings__max_epochs=-1),
        _feature("time_to_spare", settings__max_time=timedelta(days=1)),
    ),
    "stop": (
        _feature("stop_request", call__stop_at=("module.training_step", 2)),
        _feature("min_epochs", builds_on="stop_request", settings__min_epochs=1),
        _feature("min_steps", builds_on="stop_request", not_with="step_limit", settings__min_steps=3),
    ),
    "accumulation": (
        _feature("accumulation", settings__accumulate_grad_batches=2),
        _feature("long_windows", builds_on="accumulation", settings__accumulate_grad_batches=3),
        _feature(
            "later_windows", not_with="manual estimate every_batch occasional_logs resume", scenario__later_window=2
        ),
    ),
    "clipping": (
        _feature("clipping", settings__gradient_clip_val=0.5),
        _feature("clipping_by_value", builds_on="clipping", settings__gradient_clip_algorithm="value"),
    ),
    "optimization": (
        _feature("manual", not_with=f"accumulation clipping scheduler {_NO_UPDATE}", scenario__manual=True),
        _feature("manual_clipping", builds_on="manual", scenario__manual_clip_norm=0.5),
    ),
    "steps without an update": (
        _feature("skipped_step", scenario__skipped_batch=1),
        _feature("overflow", builds_on="scaler", scenario__overflowing_batch=2),
    ),
    "scheduler": (
        _feature("scheduler", scenario__scheduler="step"),
        _feature("epoch_scheduler", scenario__scheduler="epoch", not_with="manual"),
        _feature(
            "plateau",
            builds_on="validation four_epochs",
            not_with="manual",
            scenario__scheduler="epoch",
            scenario__monitor="score",
        ),
    ),
    "scheduler frequency": (
        _feature("frequency", builds_on="scheduler|epoch_scheduler", scenario__scheduler_frequency=2),
    ),
    "estimate": (_feature("estimate", not_with="stop_request", scenario__reads_estimated_steps=True),),
    "validation": (_feature("validation"),),
    "validation interval": (
        _feature("validation_interval", builds_on="validation", settings__val_check_interval=2),
        _feature(
            "every_batch", builds_on="validation_interval", not_with="accumulation", settings__val_check_interval=1
        ),
        _feature(
            "across_epochs",
            builds_on="validation_interval",
            not_with="sparse_validation",
            settings__check_val_every_n_epoch=None,
        ),
        _feature("validation_fraction", builds_on="validation", settings__val_check_interval=0.5),
    ),
    "validation epochs": (
        _feature("sparse_validation", builds_on="validation", not_with="plateau", settings__check_val_every_n_epoch=2),
    ),
    "sanity check": (_feature("sanity_check", builds_on="validation", settings__num_sanity_val_steps=1),),
    "reloads": (
        _feature(
            "reloads",
            builds_on="loader_hooks|datamodule",
            not_with="stream",
            settings__reload_dataloaders_every_n_epochs=1,
        ),
        _feature("rare_reloads", builds_on="reloads four_epochs", settings__reload_dataloaders_every_n_epochs=2),
    ),
    "checkpoints": (
        _feature("checkpoints", not_with=_NO_UPDATE, saving__monitor=None, saving__save_last=True),
        _feature("ranked", builds_on="checkpoints validation", saving__monitor="score"),
    ),
    "checkpoints kept": (
        _feature("top_two", builds_on="ranked", saving__save_top_k=2, saving__mode="max"),
        _feature("keep_all", builds_on="checkpoints", saving__save_top_k=-1),
    ),
    "checkpoint interval": (_feature("every_n_steps", builds_on="checkpoints", saving__every_n_train_steps=2),),
    "last checkpoint": (_feature("last_link", builds_on="checkpoints", saving__save_last="link"),),
    "checkpoint on a fault": (
        _feature("exception_checkpoint", builds_on="after_crash", saving__save_on_exception=True),
    ),
    "early stopping": (
        _feature("early_stopping", builds_on="validation four_epochs", not_with=f"stop_request {_NO_UPDATE}"),
    ),
    "rate monitor": (_feature("rate_monitor", builds_on="logger", not_with=_NO_UPDATE, scenario__rate_monitor=True),),
    "logging interval": (
        _feature(
            "sparse_logging", builds_on="logger", not_with="stop_request occasional_logs", settings__log_every_n_steps=2
        ),
    ),
    "frozen part": (_feature("frozen_part", scenario__frozen_part=True, scenario__keeps_defaults=True),),
    "resuming": (
        _feature("resume", not_with="stop_request early_end"),
        _feature("mid_epoch", builds_on="resume", not_with="one_batch dataloader_iter"),
        _feature("second_epoch", builds_on="mid_epoch"),
        _feature("last_batch", builds_on="resume", not_with="dataloader_iter early_stopping"),
        _feature("epoch_start", builds_on="resume"),
        _feature("validation_end", builds_on="resume validation", not_with="early_stopping"),
        _feature("validation_start", builds_on="resume validation", not_with="early_stopping"),
        _feature("in_validation", builds_on="resume validation", not_with="early_stopping"),
        _feature("batch_start", builds_on="resume", not_with="one_batch dataloader_iter"),
        _feature("train_start", builds_on="resume"),
        _feature("train_end", builds_on="resume", not_with="step_limit"),
        _feature("after_crash", builds_on="resume checkpoints", not_with="few_hooks one_batch twice"),
        _feature("after_fit", builds_on="resume", not_with="step_limit"),
        _feature("after_step_limit", builds_on="resume", not_with="step_limit one_batch"),
        _feature(
            "from_last",
            builds_on="resume checkpoints",
            not_with="step_limit every_n_steps ranked sparse_validation " + _INTERVALS,
        ),
    ),
    "resuming again": (_feature("twice", builds_on="resume", not_with="from_last one_batch dataloader_iter"),),
    "early end": (
        _feature("early_end", not_with="dataloader_iter one_batch plateau"),
        _feature("stop_in_validation", builds_on="validation", not_with="stop_request"),
    ),
}
# The dimensions that an evaluation has too.
ANY_CALL: dict[str, tuple[Choice, ...]] = {
    "entry point": (_feature("validate"), _feature("test"), _feature("predict", not_with="logs dataloader_iter")),
    "evaluation loaders": (_feature("several_loaders", builds_on=_ANY_EVALUATION, not_with="dataloader_iter"),),
    "evaluation loader": (
        _feature(
            "unsized_evaluation", builds_on=_ANY_EVALUATION, not_with="evaluation_fraction", evaluation__sized=False
        ),
        _feature("evaluation_sampler", builds_on=_ANY_EVALUATION, evaluation__epoch_sampler=True),
    ),
    "evaluation limit": (
        _feature("evaluation_limit", builds_on=_ANY_EVALUATION, evaluation__limit=1),
        _feature("evaluation_fraction", builds_on=_ANY_EVALUATION, evaluation__limit=0.7),
    ),
    "provider": (
        _feature("loader_hooks", scenario__provider="module"),
        _feature("datamodule", scenario__provider="datamodule"),
    ),
    "steps": (
        _feature("short_signature", not_with="several_loaders", scenario__steps="shortened"),
        _feature("open_signature", scenario__steps="open"),
        _feature(
            "dataloader_iter", not_with="combined default_transfer overstated_length", scenario__steps="dataloader_iter"
        ),
    ),
    "decorator": (_feature("decorated", scenario__decorates_steps=True),),
    "combined evaluation": (
        _feature("evaluated_in_turn", builds_on="several_loaders", scenario__combine_evaluation="sequential"),
    ),
    "inference mode": (_feature("no_inference_mode", builds_on=_ANY_EVALUATION, settings__inference_mode=False),),
    "prediction writer": (
        _feature("writer", builds_on="predict", not_with="default_transfer", scenario__prediction_writer=True),
    ),
    "console": (_feature("console", scenario__console=True),),
    "progress": (_feature("progress", scenario__reads_progress=True),),
    "ranks": (_feature("ranks", not_with=f"workers {_NO_UPDATE} fault earlier_call early_end"),),
    "transfer": (_feature("default_transfer", scenario__transfer="default"),),
    "precision": (
        _feature("double", scenario__precision="64-true"),
        _feature("autocast", scenario__precision="bf16-mixed"),
        _feature("scaler", scenario__precision="16-mixed"),
    ),
    "hooks": (
        _feature("module_hooks_only", scenario__hooks_on="module"),
        _feature("callback_hooks_only", scenario__hooks_on="callback"),
        _feature("few_hooks", not_with="hook_logs", scenario__hooks_on="none", scenario__keeps_defaults=True),
    ),
    "callbacks": (_feature("several_callbacks", scenario__callbacks=2),),
    "source of callbacks": (_feature("module_callbacks", scenario__callbacks_from_module=True),),
    "container": (_feature("dataclass_batches", builds_on="default_transfer", scenario__container="dataclass"),),
    "logger": (_feature("logger", scenario__logger=True),),
    "logging": (
        _feature("logs", builds_on="logger", not_with=_NO_UPDATE, scenario__logs="in steps"),
        _feature("hook_logs", builds_on="logs", scenario__logs="in hooks"),
        _feature("occasional_logs", builds_on="logs", not_with="accumulation", scenario__logs="some batches"),
        _feature("tensor_logs", builds_on="logs", scenario__logs="tensors"),
        _feature("unsent_logs", builds_on="logs", scenario__logs="unsent"),
        _feature("metric_objects", builds_on="logs", scenario__logs="metric objects"),
    ),
    "profiler": (_feature("profiler", scenario__profiled=True),),
    "fault": (
        _feature("fault"),
        _feature("fault_in_transfer", builds_on="fault", not_with="dataloader_iter default_transfer"),
        _feature("fault_at_epoch_end", builds_on="fault"),
        _feature("fault_in_evaluation", builds_on="fault validation"),
        _feature("fault_in_update", builds_on="fault", not_with=_EVALUATIONS),
        _feature("fault_in_dataset", builds_on="fault", not_with="one_batch stop_iteration"),
    ),
    "kind of fault": (_feature("stop_iteration", builds_on="fault", not_with="dataloader_iter"),),
    "earlier call": (
        _feature("earlier_call"),
        _feature("earlier_fit", builds_on="earlier_call", not_with="dataloader_iter"),
        _feature("earlier_validate", builds_on="earlier_call", not_with="dataloader_iter"),
        _feature("earlier_test", builds_on="earlier_call", not_with="dataloader_iter"),
        _feature("earlier_predict", builds_on="earlier_call", not_with="dataloader_iter"),
    ),
    "end of the earlier call": (_feature("earlier_fault", builds_on="earlier_call"),),
    "reuse": (_feature("same_trainer", builds_on="earlier_call"), _feature("new_module", builds_on="same_trainer")),
}
DIMENSIONS = TRAINING | ANY_CALL
CHOICES = {choice.name: choice for choices in DIMENSIONS.values() for choice in choices}
COSTLY = frozenset({"workers", "persistent_workers", "ranks"})
"""Each starts processes, so they get their pairs and no more."""
_DIMENSION = {choice.name: name for name, choices in DIMENSIONS.items() for choice in choices}
_ORDER = {name: place for place, name in enumerate(CHOICES)}


def _bases(name: str) -> list[list[str]]:
    """Return what a feature builds on: for each of its needs, the features that would meet it."""
    return [alternatives.split("|") for alternatives in CHOICES[name].builds_on.split()]


def completed(names: Iterable[str]) -> Case:
    """Return the features, with those that they build on."""
    case = frozenset(names)
    missing = [bases for name in in_order(case) for bases in _bases(name) if case.isdisjoint(bases)]
    if not missing:
        return case
    # The need with the fewest alternatives is met first, since what meets it may meet the others too.
    return completed(case | {min(missing, key=len)[0]})


def without(case: Case, names: Iterable[str]) -> Case:
    """Return the case less these features, and less those that build on them."""
    rest = case.difference(names)
    orphans = [name for name in rest if any(map(rest.isdisjoint, _bases(name)))]
    return without(rest, orphans) if orphans else rest


@cache
def _rules_out(one: str, other: str) -> bool:
    """Return whether the first feature cannot go with the second."""
    if other in CHOICES[one].not_with.split():
        return True
    if one in _EVALUATIONS.split() and _DIMENSION[other] in TRAINING:
        return True
    return _DIMENSION[one] == _DIMENSION[other] and one not in completed([other]) and other not in completed([one])


def is_consistent(case: Case) -> bool:
    """Return whether all the features of the case can go together."""
    return not any(_rules_out(one, other) or _rules_out(other, one) for one, other in combinations(case, 2))


def in_order(names: Iterable[str]) -> list[str]:
    """Return the features in the order of the tables, in which a later one's changes replace an earlier one's."""
    return sorted(names, key=_ORDER.__getitem__)


def label(case: Case) -> str:
    """Return the features as an id has them: without those that the others imply."""
    named = set(case)
    for name in in_order(case):
        if completed(named - {name}) == case:
            named.remove(name)
    return "+".join(sorted(named)) or "plain"


def parse(text: str) -> Case | None:
    """Return the case that has this label, if there is one."""
    names = [] if text == "plain" else text.split("+")
    if not set(names) <= CHOICES.keys():
        return None
    case = completed(names)
    return case if is_consistent(case) else None
