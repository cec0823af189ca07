from functools import partial
from types import SimpleNamespace

from conformance import Capabilities, Feature, Unsupported
from tests.suite.callback_trainer.trainer import Trainer

STEPS = {"train": "module.training_step", "val": "module.validation_step", "predict": "module.predict_step"}
EVENTS = {
    "start": "callback.on_train_start",
    "epoch_start": "callback.on_train_epoch_start",
    "backward": "callback.on_after_backward",
    "update": "callback.on_before_optimizer_step",
    "batch_end": "callback.on_train_batch_end",
    "epoch_end": "callback.on_train_epoch_end",
    "validated": "callback.on_validation_end",
    "end": "callback.on_train_end",
    "loaded": "callback.on_load_checkpoint",
}


class CallbackAdapter:
    def __init__(self, habits=""):
        self.habits = habits.split()

    def describe(self):
        return Capabilities(
            name="callbacks",
            version="1",
            hooks={*STEPS.values(), *EVENTS.values()},
            features={
                *(Feature.VALIDATION, Feature.VALIDATE, Feature.PREDICT, Feature.RETURNED_PREDICTIONS),
                *(Feature.ACCUMULATION, Feature.EPOCH_SCHEDULERS, Feature.BATCH_LIMITS, Feature.STOP_REQUESTS),
                *(Feature.SEVERAL_CALLBACKS, Feature.COUNTERS, Feature.CHECKPOINTS, Feature.REPEATED_CALLS),
            },
            reports={"epoch_loss", "val_loss"},
            resumes_within_epoch=False,
        )

    def run(self, scenario, kit):
        for call in kit.calls():
            if call.save_at and call.save_at.site != EVENTS["epoch_end"]:
                raise Unsupported("The trainer saves at the ends of epochs.")
            if call.new_trainer:
                trainer = self.build(kit)
                kit.checkpoint_path = trainer.folder
            elif call.new_module:
                raise Unsupported("The trainer is built around one model.")
            kit.attempt(partial(self.make_call, trainer, call, kit))

    def build(self, kit):
        steps = {stage: kit.hook(site) for stage, site in STEPS.items()}
        callbacks = [
            {event: kit.hook(site, index=index) for event, site in EVENTS.items()}
            for index in range(kit.scenario.callbacks)
        ]
        parts = (kit.network, kit.optimizer(), kit.scheduler())
        trainer = Trainer(self.habits, *parts, steps, callbacks, kit.reported, kit.folder)
        kit.controls = SimpleNamespace(
            request_stop=partial(setattr, trainer, "stopping", True),
            save_checkpoint=partial(setattr, trainer, "saving", True),
            counters=lambda: (trainer.epoch, trainer.step),
        )
        return trainer

    def make_call(self, trainer, call, kit):
        settings = call.settings
        if call.entry_point == "save_checkpoint":
            return trainer.save()
        if call.entry_point == "fit":
            flags = (settings.max_epochs, settings.accumulate_grad_batches, settings.batch_limit("train"))
            return trainer.fit(kit.loaders("train"), kit.loaders("val"), *flags, call.resume)
        if call.resume:
            trainer.load_weights()
        if call.entry_point == "validate":
            return trainer.validate(kit.loaders("val"))
        return trainer.predict(kit.loaders("predict"))
