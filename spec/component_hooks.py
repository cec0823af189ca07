"""One record for each strategy and precision hook that a step or a checkpoint goes through."""

from functools import partial
from typing import Any

from spec.hooks import BATCH, CHECKPOINT, DEVICE, LOADER_IDX, LOSS, OPTIMIZER, hook
from spec.model import Default, Hook, Level, Owner, Parameter, Phase, Stage

CLOSURE = Parameter(name="closure", annotation="Callable[[], Any]")
MODEL = Parameter(name="model")
PATH = Parameter(name="path", annotation="Path | str")
OPTIMIZER_IF_AUTOMATIC = Parameter(name="optimizer", annotation="Optimizer | None")
_TRANSFER = {"returns": "Any", "phase": Phase.TRANSFER}
_BACKWARD = {"forwards_extras": True, "stage": "train", "phase": Phase.BACKWARD}
_UPDATE = {"forwards_extras": True, "returns": "Any", "stage": "train", "phase": Phase.OPTIMIZER}


def _inner(owner: Owner, name: str, doc: str, *parameters: Parameter, **facts: Any) -> Hook:
    return hook(name, (owner,), doc, *parameters, **{"default": Default.BUILT_IN, "level": Level.SHOULD, **facts})


_strategy, _precision = partial(_inner, Owner.STRATEGY), partial(_inner, Owner.PRECISION)


def _step(stage: Stage) -> tuple[Hook, Hook]:
    step, facts = stage.step_name, {"returns": "Any", "stage": stage, "phase": Phase.FORWARD}
    doc = f"Return the context manager that `{step}` runs under."
    return (
        _strategy(step, f"Run the module's `{step}`.", forwards_extras=True, **facts),
        _precision(f"{stage.short_name}_step_context", doc, returns="AbstractContextManager[Any]", stage=stage),
    )


COMPONENT_HOOKS = (
    _precision("convert_input", "Return the batch with its floats in the training dtype.", BATCH, **_TRANSFER),
    _strategy(
        "batch_to_device",
        "Move a batch through `transfer_batch_to_device` and `on_after_batch_transfer`.",
        BATCH,
        DEVICE,
        LOADER_IDX,
        **_TRANSFER,
    ),
    *(each for stage in Stage for each in _step(stage)),
    _strategy("post_training_step", "The training step has returned.", default=Default.NOTHING, stage="train"),
    _strategy(
        "backward",
        "Run the backward pass through the precision's three hooks.",
        LOSS,
        OPTIMIZER_IF_AUTOMATIC,
        **_BACKWARD,
    ),
    _strategy("pre_backward", "The backward pass is about to begin.", LOSS, default=Default.NOTHING, stage="train"),
    _strategy("post_backward", "The backward pass is complete.", LOSS, default=Default.NOTHING, stage="train"),
    _precision(
        "pre_backward",
        "Announce the backward pass, and return the loss to differentiate.",
        LOSS,
        MODEL,
        returns="Tensor",
        stage="train",
    ),
    _precision("backward", "Run the module's `backward`.", LOSS, MODEL, OPTIMIZER_IF_AUTOMATIC, **_BACKWARD),
    _precision("post_backward", "Announce that the backward pass has run.", LOSS, MODEL, stage="train"),
    _strategy("optimizer_step", "Step an optimizer through the precision.", OPTIMIZER, CLOSURE, **_UPDATE),
    _precision(
        "optimizer_step",
        "Run the closure, `on_before_optimizer_step` and clipping, and update the weights.",
        OPTIMIZER,
        MODEL,
        CLOSURE,
        **_UPDATE,
    ),
    _precision(
        "clip_gradients",
        "Clip the optimizer's gradients; a `clip_val` of 0 means no clipping.",
        OPTIMIZER,
        Parameter(name="clip_val", annotation="float"),
        Parameter(name="gradient_clip_algorithm", annotation="str"),
        stage="train",
        phase=Phase.OPTIMIZER,
    ),
    _strategy("lightning_module_state_dict", "Return the module's weights for a checkpoint.", returns="dict[str, Any]"),
    _strategy("optimizer_state", "Return an optimizer's state for a checkpoint.", OPTIMIZER, returns="dict[str, Any]"),
    _strategy("save_checkpoint", "Write a checkpoint.", CHECKPOINT, PATH, phase=Phase.CHECKPOINTS),
    _strategy(
        "load_checkpoint",
        "Read a checkpoint.",
        PATH,
        Parameter(name="weights_only", annotation="bool | None"),
        returns="dict[str, Any]",
        phase=Phase.CHECKPOINTS,
    ),
    _strategy(
        "load_model_state_dict",
        "Give the module the checkpoint's weights.",
        CHECKPOINT,
        Parameter(name="strict", annotation="bool"),
        phase=Phase.CHECKPOINTS,
    ),
    _strategy(
        "load_optimizer_state_dict",
        "Give the optimizers the checkpoint's state.",
        CHECKPOINT,
        stage="train",
        phase=Phase.CHECKPOINTS,
    ),
)
