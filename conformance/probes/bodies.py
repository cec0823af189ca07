"""What the suite's hooks do: write to the ledger, carry out the scenario, and otherwise behave as a user's would."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance.contract import AdapterError, Controls, Feature
from conformance.ledger import Ledger
from conformance.probes import batches, faults, log_calls
from conformance.probes.callers import Callers
from conformance.probes.loaders import build_loader
from conformance.probes.logged_values import LoggedValues
from conformance.probes.network import HalvingSchedule, Network
from conformance.probes.states import whole_state
from conformance.scenario import TRANSFER_HOOKS, Moment, arithmetic, custom_arguments, stage_of
from conformance.scenario.models import State
from conformance.trace import Kind
from spec import Calling, Default, Hook, Owner, Site

_CHECKPOINT_MARK = "conformance_mark"
_MONITORING_HOOKS = ("callback.on_train_epoch_end", "callback.on_validation_end", "callback.on_test_end")


@dataclass
class Invocation:
    """One call of a hook by the trainer."""

    site: Site
    host: int
    """Which of several callbacks this is."""
    arguments: dict[str, Any]
    default: Callable[[], Any]
    """Runs the trainer's own implementation."""


def idle_default(hook: Hook) -> Callable[..., Any]:
    """Return what a hook does where the trainer has no implementation of its own."""
    return lambda *values: values[0] if hook.default is Default.PASS_THROUGH else None


class Bodies:
    """The hook bodies of one scenario, with the network, the optimizer and the loaders that they work on."""

    def __init__(self, ledger: Ledger, controls: Controls, callers: Callers) -> None:
        self.ledger = ledger
        self.scenario = ledger.scenario
        self.callers = callers
        self._controls = controls
        self.network = Network(ledger)
        self.sigterm = faults.Sigterm()
        self.fault: BaseException | None = None
        self._runs: Counter[tuple[int, str]] = Counter()
        self._optimizer: torch.optim.Optimizer | None = None
        self.scheduler: Any = None
        self._loss: float | None = None
        self._values = LoggedValues(ledger, controls)

    def run(self, invocation: Invocation) -> Any:
        """Be the hook: note its entry, do what the scenario asks for and what the hook is for, and note its exit."""
        site = invocation.site
        name = str(invocation.site)
        self.callers.note(site)
        declared = [] if site.owner.is_component else [parameter.name for parameter in site.hook.parameters]
        given = {key: invocation.arguments[key] for key in declared if key in invocation.arguments}
        # A custom hook's parameters mean nothing to the suite, whatever their names.
        is_custom = site.hook == self.scenario.custom_hook
        seen = {key: _plain(value) if is_custom else self._observe(key, value) for key, value in given.items()}
        stamps = batches.stamps(invocation.arguments.get("batch"))
        entry = self.ledger.add(Kind.ENTER, name, host=invocation.host, arguments=seen, stamps=stamps)
        if self.scenario.uses_counters and site.hook.stage and Owner.CALLBACK in site.hook.owners:
            entry.data["counters"] = self._controls.counters()
        if self.scenario.reads_progress and site.hook.stage and Owner.CALLBACK in site.hook.owners:
            entry.data["progress"] = self._controls.progress()
        if self.scenario.logs == "values" and name in _MONITORING_HOOKS:
            entry.data["metrics"] = {key: float(value) for key, value in self._controls.metrics().items()}
        if self.scenario.backbone and name == "callback.on_train_epoch_end":
            entry.data["state"] = self.state()
        if site.hook.name == "on_before_optimizer_step" and self.network.weight.grad is not None:
            entry.data["gradient"] = self.network.weight.grad.tolist()
        started = time.perf_counter()
        try:
            self.ledger.pause()
            now = self._act(name)
            log_calls.log_in_hook(self.ledger, self._controls, site, now.nth)
            self._values.log_in_hook(site, invocation.host, now.nth)
            log_calls.try_every_option(self.ledger, self._controls, site)
            result = self._behave(invocation)
            # Again, since the hooks that ran inside must not have changed the rules.
            log_calls.try_every_option(self.ledger, self._controls, site)
            return -1 if now == self.ledger.current_call.end_epoch_at else result
        finally:
            entry.data["seconds"] = time.perf_counter() - started
            entry.data["exit"] = self.ledger.add(Kind.EXIT, name).at

    def _observe(self, parameter: str, value: Any) -> Any:
        """Return an argument as plain data or, where only the suite can tell whether it is right, that answer."""
        match parameter:
            case "batch" | "outputs":
                return batches.identify(value)
            case "optimizer":
                return (
                    self._optimizer is not None and getattr(value, "param_groups", None) is self._optimizer.param_groups
                )
            case "scheduler":
                return value is self.scheduler
            case "loss":
                return isinstance(value, torch.Tensor) and value.item() == self._loss
            case "metric" if isinstance(value, torch.Tensor):
                return value.item()
            case "exception":
                return faults.is_same(value, self.fault)
            case "device":
                return value == self.network.weight.device
            case "checkpoint":
                return isinstance(value, Mapping) and (not self.ledger.current_call.resume or self._is_the_saved(value))
            case "optimizer_closure":
                return callable(value)
            case "state_dict":
                return value.get("saved_by") if isinstance(value, Mapping) else None
        return _plain(value)

    def _is_the_saved(self, checkpoint: Mapping[str, Any]) -> bool:
        """Return whether this is the checkpoint that the scenario saved.

        Only a module's `on_save_checkpoint` marks a checkpoint. Without one, any contents will do.
        """
        is_marked = self.ledger.entries("module.on_save_checkpoint")
        return _CHECKPOINT_MARK in checkpoint if is_marked else bool(checkpoint)

    def _act(self, name: str) -> Moment:
        """Count this run of the hook, and stop, freeze, save, signal or raise if the scenario says so."""
        call = self.ledger.current_call
        controls = self._controls
        self._runs[self.ledger.call, name] += 1
        now = Moment(name, self._runs[self.ledger.call, name])
        if now == call.stop_at:
            controls.request_stop()
        if now in (call.freeze_at, call.thaw_at):
            self.network.backbone.requires_grad_(now == call.thaw_at)
        if now == call.save_at:
            self.ledger.add(Kind.SAVE)
            controls.save_checkpoint()
        if now == call.terminate_at:
            self.ledger.add(Kind.FAULT, name)
            self.sigterm.send()
        if now == call.fault_at:
            self.ledger.add(Kind.FAULT, name)
            self.fault = faults.planted(call.fault, name)
            raise self.fault
        return now

    def _behave(self, invocation: Invocation) -> Any:
        """Do the hook's own job, as a user's implementation would, and return its result."""
        owner, hook = invocation.site
        if hook.name == "state_dict":
            return {"saved_by": f"{owner}{invocation.host}"}
        if owner.is_component:
            return invocation.default()
        if hook == self.scenario.custom_hook and Feature.CUSTOM_HOOKS in self.ledger.capabilities.features:
            return f"the result of {invocation.site}"
        if hook.name in TRANSFER_HOOKS:
            return self._transfer(invocation)
        if hook.calling is Calling.PROVIDER and hook.default is Default.REQUIRED:
            return self.build_loaders(stage_of(hook))
        if hook.is_step:
            return self._step(stage_of(hook), invocation.arguments)
        if hook.name == "configure_optimizers":
            return self.configure_optimizers()
        if owner is Owner.MODULE and hook.name == "on_save_checkpoint":
            invocation.arguments["checkpoint"][_CHECKPOINT_MARK] = True
        return invocation.default()

    def _transfer(self, invocation: Invocation) -> Any:
        """Stamp the batch with the hook's place among the three, from 1."""
        digit = TRANSFER_HOOKS.index(invocation.site.hook.name) + 1
        batch = batches.stamped(invocation.default(), digit)
        if self.scenario.transfer == "reshape" and isinstance(batch, dict | list):
            return tuple(batch.values() if isinstance(batch, dict) else batch)
        return batch

    def build_loaders(self, stage: str) -> Any:
        """Return the stage's loaders in the form that a user gives them: one, a list, a combination or `None`."""
        call = self.ledger.current_call
        made_at = self._controls.counters()[0] if call.settings.reload_dataloaders_every_n_epochs else 0
        wanted = enumerate(call.loaders(stage))
        loaders = [build_loader(self.ledger, loader, stage, position, made_at) for position, loader in wanted]
        if stage == "train" and self.scenario.combine:
            return self._controls.combine(loaders, self.scenario.combine)
        if stage != "train" and self.scenario.combine_evaluation and len(loaders) > 1:
            return self._controls.combine(loaders, self.scenario.combine_evaluation)
        if len(loaders) == 1:
            return loaders[0]
        return loaders or None

    def configure_optimizers(self) -> Any:
        """Return a new optimizer, alone or in a dict with the scenario's scheduler."""
        scenario = self.scenario
        if scenario.reads_estimated_steps:
            self.ledger.add(Kind.ESTIMATE, steps=self._controls.estimated_steps())
        optimizer = self._optimizer = self.network.build_optimizer()
        if scenario.scheduler is None:
            return optimizer
        if scenario.monitor:
            self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=arithmetic.DECAY, patience=0)
        else:
            self.scheduler = HalvingSchedule(optimizer)
        settings = {
            "scheduler": self.scheduler,
            "interval": scenario.scheduler,
            "frequency": scenario.scheduler_frequency,
            **({"monitor": scenario.monitor} if scenario.monitor else {}),
        }
        return {"optimizer": optimizer, "lr_scheduler": settings}

    def forget_optimizer(self) -> None:
        self._optimizer = self.scheduler = None

    def state(self) -> State:
        """Read the whole state of the run as it is now."""
        callbacks = self._controls.callback_states() if self.scenario.built_ins else {}
        return whole_state(self.network, self._optimizer, self.scheduler, callbacks)

    def _step(self, stage: str, arguments: dict[str, Any]) -> Any:
        """Note the batch and all that the step can see, log, and return the loss or the prediction."""
        scenario = self.scenario
        if not arguments.keys() & {"batch", "dataloader_iter"}:
            raise AdapterError(f"The {stage} step got no `batch`. Pass it the trainer's batch first.")
        batch = next(arguments["dataloader_iter"]) if "dataloader_iter" in arguments else arguments["batch"]
        identity = batches.identify(batch)
        step = self.ledger.add(
            Kind.STEP,
            stage,
            batches=identity,
            stamps=batches.stamps(batch),
            made_at=batches.made_at(batch),
            container=type(batch).__name__,
            batch_idx=arguments.get("batch_idx"),
            counters=self._controls.counters() if Feature.COUNTERS in self.ledger.capabilities.features else None,
            weights=self.network.weight.tolist(),
            learning_rate=self._optimizer and self._optimizer.param_groups[0]["lr"],
            modes=self.network.modes(),
            metrics=sorted(self._controls.metrics()) if scenario.logs == "values" else [],
            in_inference_mode=torch.is_inference_mode_enabled(),
            progress=self._controls.progress() if scenario.reads_progress else None,
            random_draw=torch.rand(()).item(),
            updates=self.network.count_updates(),
            number_format=scenario.precision and self.network.number_format(),
            state=scenario.backbone and self.state(),
        )
        log_calls.log_values(self.ledger, self._controls, step)
        self._values.log_in_step(step, self.network)
        if (custom := scenario.custom_hook) and Feature.CUSTOM_HOOKS in self.ledger.capabilities.features:
            returned = self._controls.call_hook(custom.name, *custom_arguments(custom).values())
            self.ledger.add(Kind.CUSTOM_CALL, returned=_plain(returned))
        loss = self.network(identity)
        self._loss = loss.item()
        # Trainers move predictions to the CPU, which must not be taken for a second move of the batch.
        outputs = {} if scenario.transfer == "default" else {"id": list(batches.tags(batch))}
        if stage != "train":
            return outputs if stage == "predict" else {"loss": loss, **outputs}
        if identity and identity[0].number == scenario.skipped_batch:
            return None
        if scenario.raw_optimizer and self._optimizer:
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            return outputs
        if scenario.manual:
            self._controls.optimize(loss, scenario.manual_clip_norm)
            return outputs
        return {"loss": loss, **outputs}


def _plain(value: Any) -> Any:
    """Return a number, a text or `None` as it is, and anything else as the name of its type."""
    value = getattr(value, "value", value)  # Some trainers pass enums for strings.
    return value if isinstance(value, int | float | str | None) else type(value).__name__
