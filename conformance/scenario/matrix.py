"""The scenarios that several families of checks share."""

from dataclasses import replace
from typing import Any

from conformance.scenario import Call, Loader, Moment, Scenario, Settings

SIZED = Loader(3)
UNSIZED = Loader(3, sized=False)
VAL = Loader(2)
SAVE = Call("save_checkpoint", new_trainer=False, new_module=False)
ENTRY_POINTS: dict[str, Any] = {"val": "validate", "test": "test", "predict": "predict"}


def fit(*train: Loader, val: tuple[Loader, ...] = (), **settings: Any) -> Call:
    """Return a call of `fit` on these training loaders, for two epochs unless `settings` say otherwise."""
    return Call("fit", Settings(**{"max_epochs": 2, **settings}), train=train, val=val)


def evaluate(stage: str, *loaders: Loader, **settings: Any) -> Call:
    """Return a call of the entry point whose stage is `val`, `test` or `predict`."""
    by_stage: dict[str, Any] = {stage: loaders}
    return Call(ENTRY_POINTS[stage], Settings(**settings), **by_stage)


def again(call: Call) -> Call:
    """Return the call, on the previous call's trainer and module."""
    return replace(call, new_trainer=False, new_module=False)


def scenario(name: str, *calls: Call, **options: Any) -> Scenario:
    """Return a scenario of these calls, with `options` as its other fields."""
    return Scenario(name, calls, **options)


def _by_name(*scenarios: Scenario) -> dict[str, Scenario]:
    return {case.name: case for case in scenarios}


_FULL_FIT = fit(SIZED, val=(VAL,), num_sanity_val_steps=1, gradient_clip_val=0.5, gradient_clip_algorithm="norm")
_EVALUATIONS = tuple(evaluate(stage, SIZED) for stage in ENTRY_POINTS)
_SAVE_AND_RESUME = (fit(SIZED, max_epochs=1), SAVE, replace(fit(SIZED), resume=True))
_FAILING = replace(fit(SIZED), fault_at=Moment("module.training_step", 2))
_STOPPING = replace(fit(SIZED, max_epochs=3), stop_at=Moment("module.training_step", 2))

# Between them, these reach every hook. The simplest come first, so that a small trainer is still judged.
COVERAGE = _by_name(
    scenario("train", fit(SIZED)),
    scenario("train_and_validate", fit(SIZED, val=(VAL,))),
    scenario("full_fit", _FULL_FIT, provider="module", scheduler="epoch"),
    *(scenario(call.entry_point, call) for call in _EVALUATIONS),
    *(scenario(f"{call.entry_point}_hook", call, provider="module") for call in _EVALUATIONS),
    scenario("checkpoint", *_SAVE_AND_RESUME),
    scenario("exception", _FAILING),
    scenario("deprecated_hooks", fit(SIZED, max_epochs=1), deprecated_hooks=True),
    scenario("datamodule_fit", fit(SIZED, val=(VAL,)), provider="datamodule"),
    *(scenario(f"datamodule_{call.entry_point}", call, provider="datamodule") for call in _EVALUATIONS),
    scenario("datamodule_checkpoint", *_SAVE_AND_RESUME, provider="datamodule"),
    scenario("datamodule_exception", _FAILING, provider="datamodule"),
    scenario("components_fit", _FULL_FIT, components=True),
    *(scenario(f"components_{call.entry_point}", call, components=True) for call in _EVALUATIONS),
    scenario("components_checkpoint", *_SAVE_AND_RESUME, components=True),
    scenario("components_exception", _FAILING, components=True),
)

# Loaders against flags. Each is one call, whose every step follows from the flags.
MATRIX = _by_name(
    scenario("sized", fit(SIZED)),
    scenario("unsized", fit(UNSIZED)),
    scenario("one_batch", fit(Loader(1), val=(Loader(1),))),
    scenario("limit_below", fit(Loader(4), limit_train_batches=2)),
    scenario("limit_equal", fit(SIZED, limit_train_batches=3)),
    scenario("limit_above", fit(SIZED, val=(VAL,), limit_train_batches=5, limit_val_batches=5)),
    scenario("limit_fraction", fit(Loader(5), limit_train_batches=0.5)),
    scenario("unsized_limit_below", fit(Loader(5, sized=False), val=(VAL,), limit_train_batches=2)),
    scenario("unsized_limit_above", fit(UNSIZED, val=(VAL,), limit_train_batches=5)),
    scenario("stream", fit(Loader(9, stream=True), max_epochs=3, limit_train_batches=2)),
    scenario("unsized_stream", fit(Loader(12, sized=False, stream=True), max_epochs=3, limit_train_batches=2)),
    scenario("overstated_length", fit(Loader(3, claims=4), val=(VAL,))),
    scenario("workers", fit(Loader(3, workers=1))),
    scenario("step_limit", fit(SIZED, max_epochs=3, max_steps=5)),
    scenario("step_limit_at_epoch_end", fit(SIZED, val=(VAL,), max_epochs=3, max_steps=3)),
    scenario("unsized_step_limit", fit(Loader(6, sized=False), max_steps=3)),
    scenario("accumulation", fit(Loader(5), accumulate_grad_batches=2)),
    scenario("unsized_accumulation", fit(Loader(5, sized=False), accumulate_grad_batches=2)),
    scenario("accumulation_step_limit", fit(Loader(5), accumulate_grad_batches=2, max_steps=4)),
    scenario("validation", fit(SIZED, val=(VAL,))),
    scenario("unsized_validation", fit(UNSIZED, val=(Loader(2, sized=False),))),
    scenario("validation_limit", fit(SIZED, val=(Loader(4),), limit_val_batches=2)),
    scenario("validation_interval", fit(Loader(5), val=(VAL,), val_check_interval=2)),
    scenario("validation_fraction", fit(Loader(4), val=(VAL,), val_check_interval=0.5)),
    scenario("validation_every_other_epoch", fit(VAL, val=(VAL,), max_epochs=4, check_val_every_n_epoch=2)),
    scenario("several_validation_loaders", fit(SIZED, val=(VAL, SIZED))),
    scenario("sanity_check", fit(SIZED, val=(Loader(4),), num_sanity_val_steps=2)),
    scenario("combined_shortest", fit(VAL, Loader(4)), combine="min_size"),
    scenario("combined_cycled", fit(VAL, Loader(5)), combine="max_size_cycle"),
    scenario("stop_request", _STOPPING),
    scenario("stop_before_min_epochs", replace(_STOPPING, settings=Settings(max_epochs=4, min_epochs=2))),
    scenario("manual", fit(SIZED, val=(VAL,)), manual=True),
    scenario("skipped_step", fit(SIZED), skipped_batch=1),
    scenario("dataloader_iter", fit(Loader(4)), steps="dataloader_iter"),
    scenario("datamodule", fit(SIZED, val=(VAL,)), provider="datamodule"),
    scenario("datamodule_several", fit(VAL, val=(VAL, SIZED), num_sanity_val_steps=1), provider="datamodule"),
    scenario("limit_one", fit(SIZED, val=(VAL,), limit_train_batches=1, limit_val_batches=1)),
    scenario("unsized_one_batch", fit(Loader(1, sized=False), val=(Loader(1, sized=False),))),
    scenario("validation_off", fit(SIZED, val=(VAL,), limit_val_batches=0)),
    scenario("validation_every_batch", fit(VAL, val=(VAL,), val_check_interval=1)),
    scenario("validation_stream", fit(VAL, val=(Loader(6, stream=True),), limit_val_batches=2)),
    scenario("validation_workers", fit(VAL, val=(Loader(2, workers=1),), max_epochs=1)),
    scenario("unsized_validation_interval", fit(Loader(5, sized=False), val=(VAL,), val_check_interval=2)),
    scenario("validation_fraction_of_limit", fit(Loader(8), val=(VAL,), limit_train_batches=4, val_check_interval=0.5)),
    scenario(
        "validation_interval_every_other_epoch",
        fit(Loader(4), val=(Loader(1),), max_epochs=3, val_check_interval=2, check_val_every_n_epoch=2),
    ),
    scenario(
        "validation_across_epochs",
        fit(SIZED, val=(Loader(1),), max_epochs=3, val_check_interval=4, check_val_every_n_epoch=None),
    ),
    scenario("accumulation_validation", fit(Loader(5), val=(VAL,), accumulate_grad_batches=2, val_check_interval=3)),
    scenario("accumulation_above_length", fit(VAL, accumulate_grad_batches=3)),
    scenario("step_limit_before_validation", fit(SIZED, val=(VAL,), max_steps=4)),
    scenario("manual_step_limit", fit(SIZED, max_epochs=3, max_steps=4), manual=True),
    scenario("sanity_check_several", fit(VAL, val=(SIZED, Loader(1), SIZED), num_sanity_val_steps=2)),
    scenario("sanity_check_whole", fit(VAL, val=(Loader(4),), num_sanity_val_steps=-1, limit_val_batches=3)),
    scenario("combined_limit", fit(SIZED, Loader(4), val=(VAL,), limit_train_batches=2), combine="min_size"),
    scenario("combined_unsized", fit(Loader(2, sized=False), UNSIZED), combine="max_size_cycle"),
    scenario("stop_before_min_steps", replace(_STOPPING, settings=Settings(max_epochs=4, min_steps=5))),
    scenario(
        "stop_before_min_epochs_validated",
        replace(_STOPPING, val=(VAL,), settings=Settings(max_epochs=4, min_epochs=2)),
    ),
    scenario("dataloader_iter_limit", fit(Loader(4), limit_train_batches=2), steps="dataloader_iter"),
    scenario("validate_dataloader_iter", evaluate("val", SIZED), steps="dataloader_iter"),
    scenario("test_dataloader_iter", evaluate("test", Loader(4), limit_test_batches=2), steps="dataloader_iter"),
    *(
        scenario(f"{entry_point}_{variant}", evaluate(stage, *loaders, **{f"limit_{stage}_batches": limit}))
        for stage, entry_point in ENTRY_POINTS.items()
        for variant, loaders, limit in (
            ("sized", (SIZED,), 1.0),
            ("unsized", (UNSIZED,), 1.0),
            ("limit", (Loader(4),), 2),
            ("several", (VAL, SIZED), 1.0),
            ("several_limit", (Loader(4), Loader(1), SIZED), 2),
            ("several_fraction", (Loader(4), Loader(7)), 0.5),
            ("several_unsized", (Loader(1, sized=False), Loader(5, sized=False), VAL), 3),
        )
    ),
)


def from_matrix(*names: str) -> dict[str, Scenario]:
    """Return some of the matrix. Each argument holds one name, or several with spaces between them."""
    return {name: MATRIX[name] for name in " ".join(names).split()}


RANKS_FIT = scenario("ranks_fit", fit(Loader(6), val=(Loader(4),)), ranks=2)
RANKS_TEST = scenario("ranks_uneven_test", evaluate("test", Loader(5)), ranks=2)
