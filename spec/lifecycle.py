"""The order in which hooks run.

The suite and the docs read this tree. The reference trainer never does: if it did, changing the tree would change
both sides, and the suite would prove nothing.
"""

from spec.model import Owner, Stage
from spec.tree import Condition, HookCall, Node, Repeat, Sequence, Unordered, When


def _nodes(body: tuple[Node | str, ...]) -> tuple[Node, ...]:
    return tuple(HookCall(hook=member) if isinstance(member, str) else member for member in body)


def around(hook: str, *body: Node | str) -> HookCall:
    return HookCall(hook=hook, body=_nodes(body))


def only(owner: Owner, hook: str) -> HookCall:
    return HookCall(hook=hook, owner=owner)


def sequence(label: str, *body: Node | str) -> Sequence:
    return Sequence(label=label, body=_nodes(body))


def repeat(each: str, *body: Node | str) -> Repeat:
    return Repeat(each=each, body=_nodes(body))


def when(condition: Condition, *body: Node | str) -> When:
    return When(condition=condition, body=_nodes(body))


def unordered(*body: Node | str) -> Unordered:
    return Unordered(body=_nodes(body))


TRANSFER = when(
    Condition.TRAINER_FETCHES,
    sequence(
        "batch transfer",
        "precision.convert_input",
        "on_before_batch_transfer",
        around("strategy.batch_to_device", "transfer_batch_to_device", "on_after_batch_transfer"),
    ),
)

BACKWARD = sequence(
    "backward pass",
    around(
        "strategy.backward",
        "strategy.pre_backward",
        around("precision.pre_backward", "on_before_backward"),
        around("precision.backward", "backward"),
        around("precision.post_backward", "on_after_backward"),
        "strategy.post_backward",
    ),
)
CLIP = around("clip_gradients", "precision.clip_gradients")


def _training_step(*body: Node) -> tuple[Node | str, ...]:
    step = around("strategy.training_step", "precision.train_step_context", around("training_step", *body))
    return step, "strategy.post_training_step"


def _optimizer_step(*body: Node | str) -> HookCall:
    return around("strategy.optimizer_step", around("precision.optimizer_step", *body))


CLOSURE = sequence(
    "closure",
    *_training_step(),
    when(Condition.WINDOW_OPENS, "on_before_zero_grad", "optimizer_zero_grad"),
    when(Condition.LOSS_RETURNED, BACKWARD),
)
AUTOMATIC_OPTIMIZATION = sequence(
    "automatic optimization",
    when(Condition.WINDOW_CONTINUES, CLOSURE),
    when(
        Condition.WINDOW_CLOSES,
        around(
            "optimizer_step",
            _optimizer_step(
                repeat(
                    "evaluation of the closure",
                    CLOSURE,
                    "on_before_optimizer_step",
                    around("configure_gradient_clipping", CLIP),
                )
            ),
        ),
    ),
)
MANUAL_OPTIMIZATION = sequence(
    "manual optimization",
    *_training_step(
        repeat(
            "call by the step",
            when(Condition.MODULE_ASKS, BACKWARD),
            when(Condition.MODULE_ASKS, CLIP),
            when(Condition.MODULE_ASKS, _optimizer_step("on_before_optimizer_step")),
        )
    ),
)


def _evaluation(stage: Stage, *leave_eval_mode: str) -> Sequence:
    return sequence(
        f"{stage} run",
        when(Condition.LOADER_NEEDED, f"{stage.short_name}_dataloader"),
        f"on_{stage}_model_eval",
        f"on_{stage}_start",
        f"on_{stage}_epoch_start",
        repeat(
            "batch",
            unordered(TRANSFER, f"on_{stage}_batch_start"),
            around(f"strategy.{stage.step_name}", f"precision.{stage.short_name}_step_context", stage.step_name),
            f"on_{stage}_batch_end",
        ),
        f"on_{stage}_epoch_end",
        f"on_{stage}_end",
        *leave_eval_mode,
    )


VALIDATION = _evaluation(Stage.VALIDATION, "on_validation_model_train")
SCHEDULERS = when(Condition.AUTOMATIC, repeat("scheduler that is due", "lr_scheduler_step"))
PLATEAU_SCHEDULERS = when(Condition.AUTOMATIC, repeat("plateau scheduler that is due", "lr_scheduler_step"))

TRAINING_EPOCH = sequence(
    "training epoch",
    when(Condition.LOADER_NEEDED, "train_dataloader"),
    when(Condition.EPOCH_IS_NEW, "on_train_epoch_start"),
    repeat(
        "batch",
        unordered(TRANSFER, "on_train_batch_start"),
        when(Condition.AUTOMATIC, AUTOMATIC_OPTIMIZATION),
        when(Condition.MANUAL, MANUAL_OPTIMIZATION),
        SCHEDULERS,
        "on_train_batch_end",
        when(Condition.VALIDATION_DUE, when(Condition.WINDOW_CLOSES, "on_validation_model_zero_grad"), VALIDATION),
        PLATEAU_SCHEDULERS,
    ),
    when(Condition.EPOCH_END_ANNOUNCED, "on_train_epoch_end"),
    when(Condition.VALIDATION_FOLLOWS, VALIDATION),
    PLATEAU_SCHEDULERS,
)

PREPARE = sequence(
    "preparation",
    "configure_callbacks",
    "prepare_data",
    "setup",
    when(Condition.OVERRIDDEN, "configure_sharded_model"),
    "configure_model",
    when(
        Condition.RESUMING,
        "strategy.load_checkpoint",
        only(Owner.MODULE, "on_load_checkpoint"),
        "strategy.load_model_state_dict",
        when(Condition.HAS_STATE, only(Owner.DATAMODULE, "load_state_dict")),
        only(Owner.CALLBACK, "on_load_checkpoint"),
        when(Condition.HAS_STATE, only(Owner.CALLBACK, "load_state_dict")),
    ),
)
RESTORE_PRECISION = when(
    Condition.RESUMING,
    only(Owner.PRECISION, "on_load_checkpoint"),
    when(Condition.HAS_STATE, only(Owner.PRECISION, "load_state_dict")),
)

LIFECYCLE = (
    sequence(
        "fit",
        PREPARE,
        "configure_optimizers",
        "on_fit_start",
        RESTORE_PRECISION,
        when(Condition.RESUMING, "strategy.load_optimizer_state_dict"),
        when(Condition.SANITY_CHECK, "on_sanity_check_start", VALIDATION, "on_sanity_check_end"),
        "train_dataloader",
        when(
            Condition.TRAINING_LEFT,
            when(Condition.LOADER_NEEDED, "val_dataloader"),
            "on_train_start",
            repeat("epoch", TRAINING_EPOCH),
            "on_train_end",
        ),
        "on_fit_end",
        "teardown",
    ),
    sequence("validate", PREPARE, RESTORE_PRECISION, VALIDATION, "teardown"),
    sequence("test", PREPARE, RESTORE_PRECISION, _evaluation(Stage.TEST, "on_test_model_train"), "teardown"),
    sequence("predict", PREPARE, RESTORE_PRECISION, _evaluation(Stage.PREDICT), "teardown"),
    sequence(
        "save_checkpoint",
        "strategy.lightning_module_state_dict",
        when(
            Condition.FULL_CHECKPOINT,
            only(Owner.CALLBACK, "state_dict"),
            repeat("optimizer", "strategy.optimizer_state"),
            only(Owner.PRECISION, "state_dict"),
            only(Owner.PRECISION, "on_save_checkpoint"),
        ),
        only(Owner.DATAMODULE, "state_dict"),
        when(Condition.FULL_CHECKPOINT, only(Owner.CALLBACK, "on_save_checkpoint")),
        only(Owner.MODULE, "on_save_checkpoint"),
        "strategy.save_checkpoint",
    ),
)
