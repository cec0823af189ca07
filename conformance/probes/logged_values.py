"""Calls of `self.log` that are written to the ledger, so that what has to arrive follows from what was logged."""

from collections import Counter
from typing import Any

import torch

from conformance.contract import Controls, Feature
from conformance.ledger import Ledger
from conformance.probes.network import Network
from conformance.scenario import LOGGING_HOOKS
from conformance.trace import Event, Kind
from spec import Site

_AROUND_BACKWARD = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
_BOTH = {"on_step": True, "on_epoch": True}
_EPOCH = {"on_step": False, "on_epoch": True}


class LoggedValues:
    """Logs what `scenario.logs` asks for, and notes each value with its options."""

    def __init__(self, ledger: Ledger, controls: Controls) -> None:
        self._ledger = ledger
        self._controls = controls
        self._scenario = ledger.scenario
        self._steps: Counter[int] = Counter()
        self._reused = torch.zeros(())

    def log_in_hook(self, site: Site, host: int, nth: int) -> None:
        """Log how often the hook has run, once with its default options and once as a sum."""
        if self._scenario.logs != "in hooks" or host or site.hook.name not in (*LOGGING_HOOKS, *_AROUND_BACKWARD):
            return
        options = site.hook.logging
        assert options is not None
        defaults = {"on_step": options.default_on_step, "on_epoch": options.default_on_epoch}
        self._note(str(site), str(site), nth, defaults)
        self._controls.log(str(site), float(nth), batch_size=1)
        self._log(str(site), f"{site}.sum", nth, **_EPOCH, reduce_fx="sum")

    def log_in_step(self, step: Event, network: Network) -> None:
        """Log the step's place in the call, from 1, weighted by its batch's number, from 1."""
        if not step["batches"] or step.name == "predict":
            return
        self._steps[step.call] += 1
        stage = step.name
        batch = step["batches"][0]
        value = self._steps[step.call]
        weight = {"batch_size": batch.number + 1}
        if self._scenario.counts_updates and stage == "val" and not batch.loader:
            self._log_score(network.score())
        match self._scenario.logs:
            case "on the bar" if stage == "train":
                self._log(stage, "shown", 100 + value, on_step=True, on_epoch=False, prog_bar=True)
                self._log(stage, "unlisted", value, on_step=True, on_epoch=False)
            case "in steps":
                self._log(stage, f"{stage}_now", value, on_step=True, on_epoch=False)
                self._log(stage, f"{stage}_both", value, **_BOTH, **weight)
                self._log(stage, f"{stage}_sum", value, **_EPOCH, reduce_fx="sum")
                self._log(stage, f"{stage}_max", -value, **_EPOCH, reduce_fx="max")
                self._log(stage, f"{stage}_number", batch.number, **_EPOCH)
            case "some batches" if batch.number % 2 == 0:
                self._log(stage, f"{stage}_both", value, **_BOTH, **weight)
            case "tensors":
                self._log_tensors(stage, value)
            case "reserved names" if stage == "train":
                self._log(stage, "epoch", value + 100, on_step=True, on_epoch=False)
            case "own step" if stage == "train":
                self._log(stage, "train_now", value, on_step=True, on_epoch=False)
                self._controls.log("step", 1000.0 * value, on_step=True, on_epoch=False, batch_size=1)
            case "shapes":
                self._log(stage, f"{stage}_boxed", value, torch.tensor([[float(value)]]), **_BOTH, **weight)
                self._log(stage, f"{stage}_double", value, torch.tensor(value, dtype=torch.float64), **_BOTH)
                self._log(stage, f"{stage}_flag", value % 2, torch.tensor(bool(value % 2)), **_EPOCH)
                self._log(stage, f"{stage}_graph", value, network.weight.sum() * 0 + value, **_BOTH)
            case "unsent":
                self._log(stage, f"{stage}_unsent", value, **_EPOCH, logger=False)
                self._log(stage, f"{stage}_shown", value, **_BOTH, logger=False, prog_bar=True)
                self._log(stage, f"{stage}_sent", value, **_BOTH, prog_bar=True)
            case "metric objects" | "shared metric object":
                shared = self._scenario.logs == "shared metric object"
                self._log_object(stage, f"{stage}_object{'' if shared else batch.loader}", value, network)
            case "synced steps":
                self._log_synced_tensors(stage, value + 5 * torch.distributed.get_rank())
            case "synced":
                rank = torch.distributed.get_rank()
                for how in ("mean", "sum", "max"):
                    size = weight["batch_size"] if how == "mean" else 1
                    options = {**_EPOCH, "reduce_fx": how, "batch_size": size, "sync_dist": True}
                    self._log(stage, f"{stage}_{how}", value + 10 * rank, **options)
                self._log(stage, f"{stage}_equal", value + 10 * rank, **_EPOCH, sync_dist=True)

    def _log_score(self, score: float) -> None:
        """Log the model's score under each name that something monitors."""
        if Feature.LOGGING not in self._ledger.capabilities.features:
            return  # The adapter reports `kit.network.score()` in the trainer's own way.
        saving = self._scenario.checkpointing
        watchers = (None if saving and saving.by_counter else saving, self._scenario.early_stop, self._scenario)
        names = {watcher.monitor for watcher in watchers if watcher and watcher.monitor} - {"train_mean", "val_mean"}
        for name, value in (*((name, score) for name in sorted(names)), ("score_doubled", 2 * score)):
            self._controls.log(name, value, **_EPOCH, batch_size=1, add_dataloader_idx=False)

    def _log_tensors(self, stage: str, value: int) -> None:
        """Log tensors that a trainer gets wrong if it sums in their own type, or keeps them without copying."""
        # bfloat16 holds each of these values exactly, and not their sum.
        coarse = 129 + 2 * (value % 60)
        self._log(stage, f"{stage}_coarse", coarse, torch.tensor(coarse, dtype=torch.bfloat16), **_EPOCH)
        self._log(stage, f"{stage}_whole", value, torch.tensor(value), **_EPOCH)
        self._log(stage, f"{stage}_reused", value, self._reused.fill_(value), **_BOTH)
        self._reused.fill_(-1)
        if self._scenario.precision == "64-true":
            self._log(stage, f"{stage}_fine", 2**30 + value, **_EPOCH)

    def _log_synced_tensors(self, stage: str, value: int) -> None:
        """Log tensors that the ranks reduce, and note what each holds afterwards."""
        for name, tensor in ((f"{stage}_float", torch.tensor(float(value))), (f"{stage}_whole", torch.tensor(value))):
            self._log(stage, name, value, tensor, on_step=True, on_epoch=False, sync_dist=True)
            self._ledger.select(Kind.VALUE)[-1].data["afterwards"] = tensor.item()

    def _log_object(self, stage: str, name: str, value: int, network: Network) -> None:
        """Add the value to a metric object of the network, and log that object."""
        import torchmetrics  # Only these scenarios need it.

        if not hasattr(network, name):
            with torch.inference_mode(False):
                network.add_module(name, torchmetrics.SumMetric())
        metric = getattr(network, name)
        metric.update(float(value))
        self._log(stage, name, value, metric, **_EPOCH, metric_attribute=f"network.{name}")

    def _log(self, where: str, metric: str, value: float, logged: Any = None, **options: Any) -> None:
        """Note `value`, and log it. `logged` is the form that the trainer gets it in, if not a float."""
        is_object = isinstance(logged, torch.nn.Module)
        self._note(where, metric, value, {**options, "reduce_fx": "sum"} if is_object else options)
        self._controls.log(metric, float(value) if logged is None else logged, **{"batch_size": 1, **options})

    def _note(self, where: str, metric: str, value: float, options: dict[str, Any]) -> None:
        self._ledger.add(Kind.VALUE, where, metric=metric, value=float(value), options=options)
