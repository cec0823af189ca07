"""Real Lightning defects, with a release that has each and one that does not."""

from typing import NamedTuple


class Defect(NamedTuple):
    summary: str
    checks: tuple[str, ...]
    bad: str
    good: str | None
    """`None` where no release that was tried is free of it."""


_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_DATAMODULE = ("prepare_data", "setup", "teardown")

DEFECTS = (
    Defect(
        "Checkpoint hooks have no profiler row",
        ("profiling/module.on_save_checkpoint", "profiling/module.on_load_checkpoint"),
        "1.5.10",
        "1.6.5",
    ),
    Defect("Fetches have no profiler row", ("profiling/fetch.train",), "1.6.5", "1.7.0"),
    Defect(
        "Datamodule hooks have no profiler row",
        tuple(f"profiling/datamodule.{name}" for name in _DATAMODULE),
        "1.6.5",
        "1.7.0",
    ),
    Defect(
        "Transfer and clipping hooks have no profiler row",
        tuple(f"profiling/module.{name}" for name in (*_TRANSFER, "configure_gradient_clipping")),
        "1.7.0",
        "1.7.2",
    ),
    Defect("An unsized loader leaves its fetch span open", ("profiling/balance.unsized",), "1.7.7", "1.8.6"),
    Defect(
        "A fetch row does not name its stage",
        ("profiling/fetch.val.sanity_check",),
        "1.8.6",
        "2.6.6",
    ),
    Defect("An unsized loader's first fetch is outside any span", ("profiling/fetch.train.unsized",), "2.6.6", None),
    Defect(
        "Callback state has no profiler row",
        ("profiling/callback.state_dict", "profiling/callback.load_state_dict"),
        "2.6.6",
        None,
    ),
    Defect(
        "Clipping, and a manual backward pass, have no row",
        ("profiling/module.clip_gradients", "profiling/module.backward.manual"),
        "2.6.6",
        None,
    ),
    Defect(
        "A batch is pulled past the limit, and a stream loses it",
        ("fetch/count.limit_below", "fetch/identity.stream"),
        "1.5.10",
        "1.6.5",
    ),
    Defect("A loader is started twice", ("fetch/starts.sized",), "2.0.7", "2.0.9"),
    Defect("A loader is started twice on resuming", ("resume/starts.epoch_end",), "2.5.2", "2.5.3"),
    Defect("A loader shorter than its length skips validation", ("fetch/identity.overstated_length",), "2.6.6", None),
    Defect("An empty loader among cycled ones drops all data", ("fetch/nothing.among_cycled",), "2.6.6", None),
    Defect("Resuming misses a loader reload", ("resume/loaders.reload",), "2.6.6", "1.9.5"),
    Defect("Reading the estimated steps loses loader state", ("resume/batches.estimated_steps",), "2.6.6", None),
    Defect("Resuming repeats a `batch_idx`", ("resume/steps.mid_epoch",), "2.4.0", "2.5.2"),
    Defect("Resuming runs a stray validation step", ("resume/validation.after_validation",), "2.4.0", "2.5.2"),
    Defect("Logging fails when the loader count changes", ("logging/loader_count_changes",), "2.6.6", None),
    Defect("Validation erases accumulated gradients", ("effects/weights.validation_in_window",), "2.0.9", "2.1.4"),
    Defect("A scheduler's frequency counts an epoch's batches", ("effects/schedule.every_other_step",), "2.6.6", None),
    Defect("A stop request survives into the next `fit`", ("isolation/stop_request",), "2.4.0", "2.5.2"),
)
