"""Lets the suite judge `event_trainer`. Written from docs/adapters.md alone."""

from functools import partial
from types import SimpleNamespace

from event_trainer import Bus, Config, to_cpu, train

from conformance import Capabilities, Feature, Profile, ProfileRow

EVENTS = {
    "begin": "callback.on_train_start",
    "epoch_begin": "callback.on_train_epoch_start",
    "batch_begin": "callback.on_train_batch_start",
    "before_update": "callback.on_before_optimizer_step",
    "batch_done": "callback.on_train_batch_end",
    "epoch_done": "callback.on_train_epoch_end",
    "eval_begin": "callback.on_validation_epoch_start",
    "eval_batch_begin": "callback.on_validation_batch_start",
    "eval_batch_done": "callback.on_validation_batch_end",
    "eval_done": "callback.on_validation_epoch_end",
    "done": "callback.on_train_end",
    "error": "callback.on_exception",
}
FUNCTIONS = {
    "forward": "module.training_step",
    "score": "module.validation_step",
    "move": "module.transfer_batch_to_device",
}
ROWS = EVENTS | FUNCTIONS | {"train_fetch": "fetch.train", "eval_fetch": "fetch.val"}
PARAMETERS = {"index": "batch_idx", "result": "outputs", "error": "exception"}


def handler(hook):
    return lambda **payload: hook(**{PARAMETERS.get(key, key): value for key, value in payload.items()})


class EventAdapter:
    def describe(self):
        return Capabilities(
            name="event",
            version="1",
            hooks={*EVENTS.values(), *FUNCTIONS.values()},
            features={
                Feature.VALIDATION,
                Feature.STEP_LIMIT,
                Feature.BATCH_LIMITS,
                Feature.EVALUATION_LIMITS,
                Feature.ACCUMULATION,
                Feature.CLIPPING,
                Feature.EPOCH_SCHEDULERS,
                Feature.STEP_SCHEDULERS,
                Feature.STOP_REQUESTS,
                Feature.SEVERAL_CALLBACKS,
                Feature.COUNTERS,
                Feature.PROFILER,
            },
            sized_lookahead=1,
            unsized_lookahead=1,
            transfers_lookahead=True,
            validates_before_epoch_end=False,
            validates_cut_short_epoch=True,
        )

    def run(self, scenario, kit):
        for call in kit.calls():
            settings, bus = call.settings, Bus()
            for index in range(scenario.callbacks):
                for event, name in EVENTS.items():
                    bus.on(event, handler(kit.hook(name, index=index)))
            config = Config(
                epochs=settings.max_epochs,
                max_steps=None if settings.max_steps == -1 else settings.max_steps,
                train_cap=settings.batch_limit("train"),
                eval_cap=settings.batch_limit("val"),
                accumulate=settings.accumulate_grad_batches,
                clip_norm=settings.gradient_clip_val,
                schedule_every=scenario.scheduler,
            )
            kit.controls = SimpleNamespace(request_stop=bus.stop, counters=lambda bus=bus: (bus.epoch, bus.step))
            kit.attempt(
                partial(
                    train,
                    bus,
                    config,
                    kit.network,
                    kit.optimizer(),
                    kit.loaders("train"),
                    kit.hook("module.training_step"),
                    scheduler=kit.scheduler(),
                    eval_loader=kit.loaders("val"),
                    score=kit.hook("module.validation_step"),
                    move=kit.hook("module.transfer_batch_to_device", default=to_cpu),
                )
            )
        if scenario.profiled:
            rows = [ProfileRow(name=name, subjects=(ROWS[name],), total_time=time) for name, time in bus.totals.items()]
            return Profile(rows=rows)
        return None
