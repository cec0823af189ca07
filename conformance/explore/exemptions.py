"""All that two runs may differ in, for each relation that compares them whole.

A hook that has a body in only one of the runs is not compared. The titles of events are those of `whole_runs.py`.
"""

from conformance.explore.whole_runs import Exemption

_SAVING = "*.on_save_checkpoint, *.state_dict, save"
_FETCHING = "fetch for *, iter() for *, set_epoch for *, sampling *"
_LOGGED_VALUES = "value of value logged in *, metrics.*, values.*"
_DRAW = "random_draw"

NEUTRAL = (
    Exemption("Workers fetch out of sight.", features="workers", events="fetch for train, sampling train"),
    Exemption("A loader draws a seed each time that it starts workers.", features="persistent_workers", fields=_DRAW),
    Exemption(
        "A loader is built, and started, once more.", features="reloads", events=_FETCHING, fields=f"made_at, {_DRAW}"
    ),
    Exemption(
        "Reloading needs the counters, which hooks then note.", features="reloads", fields="counters of call of *"
    ),
    Exemption("The subclass notes its own argument.", features="loader_subclass", fields="label"),
    Exemption(
        "The step does not take the indices.",
        features="short_signature",
        fields="arguments.*_idx of call of module.*_step, batch_idx of step of *",
    ),
    Exemption("The profiler's own doing.", features="profiler", events="span *"),
    Exemption(
        "The trainer moves the batch itself, so no hook stamps it, and predictions do not name it.",
        features="default_transfer",
        events="move",
        fields="stamps, arguments.outputs, returned",
    ),
    Exemption("The middle transfer hook has no body to stamp the batch.", features="few_hooks", fields="stamps"),
    Exemption("The batch's type is the feature.", features="dataclass_batches", fields="container"),
    Exemption(
        "Hooks log, and each counts its calls on all callbacks.",
        features="module_hooks_only callback_hooks_only several_callbacks",
        fields="*.on_*, value of value logged in callback.*",
    ),
    Exemption(
        "A return does not say from which callback.", features="several_callbacks", events="return from callback.*"
    ),
    Exemption(
        "Saving, and the count of updates and the score that tell the files apart.",
        features="checkpoints",
        events=f"{_SAVING}, saved files",
        fields="updates, *.score, *.score_doubled",
    ),
    Exemption(
        "The estimate is asked for, which may start the loader early, and that draws a seed.",
        features="estimate",
        events=f"estimate, *_dataloader, {_FETCHING}",
        fields=_DRAW,
    ),
    Exemption("A row that is due may be sent ahead of a save.", features="checkpoints", unplaced="logger row"),
    Exemption("The monitor sends rows of its own.", features="rate_monitor", fields="*.lr-*"),
    Exemption("Hooks note what the trainer says of itself.", features="progress", fields="progress"),
    Exemption("The writer's own doing.", features="writer", events="written *"),
    Exemption("That is the feature.", features="no_inference_mode", fields="in_inference_mode"),
    Exemption("The adapter gives that hook a body.", features="module_callbacks", events="*.configure_callbacks"),
)
"""These apply if the feature is one that the other run lacks."""

LATER = (
    Exemption("The earlier call has drawn from the generator.", fields=_DRAW),
    Exemption(
        "A metric object holds what the failed call added.", features="metric_objects+earlier_fault", fields="*_object*"
    ),
    Exemption("The earlier call's own files.", fields="*.other/*"),
    Exemption(
        "The rate is read from an earlier optimizer, or not at all. The weights show it.", fields="learning_rate"
    ),
)

RESUMED = (
    Exemption("`resumed_randomness` compares the draws.", fields=_DRAW),
    Exemption(
        "`resumed_rates` compares the rates where they can be read. The weights show them.", fields="learning_rate"
    ),
    Exemption("Each step logs its place in its own call.", fields=_LOGGED_VALUES),
    Exemption("The suite tells only a loaded checkpoint by its mark.", fields="arguments.checkpoint"),
    Exemption("Each call has a folder of its own. `resumed_files` judges those that share one.", events="saved files"),
    Exemption(
        "A resumed run has to build its loader, as `resumed_loaders` allows.", features="reloads", fields="made_at"
    ),
    Exemption("One more save is asked for.", features="twice", events=_SAVING),
    Exemption(
        "A new folder needs files of its own, and a job may note that it is done.",
        features="checkpoints",
        events=_SAVING,
    ),
    Exemption("Those saves are timed.", features="checkpoints twice", events="span *"),
    Exemption(
        "A resumed run may ask for it as it sets itself up, and a profiler then times it there.",
        events="* val_dataloader, span *.val_dataloader",
    ),
)
RESTARTED_COUNTERS = (Exemption("The trainer counts its steps from 0 in each fit.", fields="counters"),)
"""Beside `RESUMED`, for a trainer with that convention."""

RANKS = (
    Exemption(
        "A rank has a shard of twice the data. `ranks_batches` and `ranks_weights` judge what follows from that.",
        fields="batch, batches, arguments.batch, arguments.outputs, returned, *weights, gradient, indices",
    ),
    Exemption(
        "The logged values and their weights go by the batch.",
        fields=f"{_LOGGED_VALUES}, results.*, options.batch_size",
    ),
    Exemption("Which steps log goes by the batch.", features="occasional_logs", events="value logged in *, logger row"),
    Exemption("Collectives cannot run in inference mode.", fields="in_inference_mode"),
    Exemption("The profiler names another strategy, and may time the waiting.", events="span *"),
    Exemption("To share the data out, a trainer may replace the sampler.", events="set_epoch for *, sampling *"),
    Exemption("Shuffling the shards draws from the generator.", fields=_DRAW),
)
LATER_RANKS = (Exemption("The first rank does these for all.", events="*.prepare_data, logger *, saved files"),)
"""Beside `RANKS`, on each rank but the first."""
