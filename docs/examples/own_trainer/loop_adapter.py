"""Lets the suite judge `loop.Loop`."""

from functools import partial
from types import SimpleNamespace

from loop import Loop, to_cpu

from conformance import Capabilities, Feature

MODULE_HOOKS = {"module.training_step", "module.validation_step", "module.transfer_batch_to_device"}
CALLBACK_HOOKS = {"callback.on_train_epoch_start", "callback.on_train_batch_end", "callback.on_train_epoch_end"}


class LoopAdapter:
    def describe(self):
        return Capabilities(
            name="loop",
            version="1",
            hooks=MODULE_HOOKS | CALLBACK_HOOKS,
            features={Feature.VALIDATION, Feature.VALIDATE, Feature.CLIPPING, Feature.STOP_REQUESTS},
        )

    def run(self, scenario, kit):
        step, batch_end = kit.hook("module.training_step"), kit.hook("callback.on_train_batch_end")
        listener = SimpleNamespace(
            epoch_started=kit.hook("callback.on_train_epoch_start"),
            batch_finished=lambda batch, index: batch_end(batch=batch, batch_idx=index),
            epoch_finished=kit.hook("callback.on_train_epoch_end"),
        )
        for call in kit.calls():
            loop = Loop(
                kit.network,
                kit.optimizer(),
                loss_of=lambda batch, index: step(batch, index)["loss"],
                score_of=kit.hook("module.validation_step"),
                to_device=kit.hook("module.transfer_batch_to_device", default=to_cpu),
                listeners=[listener],
                clip_norm=call.settings.gradient_clip_val,
            )
            kit.controls = SimpleNamespace(request_stop=partial(setattr, loop, "stopping", True))
            if call.entry_point == "fit":
                kit.attempt(partial(loop.fit, kit.loaders("train"), kit.loaders("val"), call.settings.max_epochs))
            else:
                kit.attempt(partial(loop.validate, kit.loaders("val")))
