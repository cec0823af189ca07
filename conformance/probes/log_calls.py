"""The calls of `self.log` that scenarios make."""

from conformance.contract import AdapterError, Controls
from conformance.ledger import Ledger
from conformance.scenario import LOGGING_HOOKS
from conformance.trace import Event, Kind
from spec import Site

# Both false is left out: that logs nothing anywhere.
_OPTIONS = [
    (step, epoch) for step in (None, True, False) for epoch in (None, True, False) if (step, epoch) != (False, False)
]


def try_every_option(ledger: Ledger, controls: Controls, site: Site) -> None:
    """Try to log with each pair of options, and note which the trainer accepts."""
    if ledger.scenario.logs != "every option" or site.owner.is_component:
        return
    for on_step, on_epoch in _OPTIONS:
        metric = f"{site}:{on_step}:{on_epoch}"
        given = {name: value for name, value in (("on_step", on_step), ("on_epoch", on_epoch)) if value is not None}
        try:
            controls.log(metric, 1.0, batch_size=1, **given)
        except AdapterError:
            raise
        except Exception:  # A trainer may refuse with any error.
            accepted = False
        else:
            accepted = True
        ledger.add(Kind.LOG, str(site), metric=metric, on_step=on_step, on_epoch=on_epoch, accepted=accepted)


def log_in_hook(ledger: Ledger, controls: Controls, site: Site, nth: int) -> None:
    """Log how often the hook has run, if it is one around a batch or an epoch."""
    if ledger.scenario.logs == "values in hooks" and site.hook.name in LOGGING_HOOKS:
        controls.log(str(site), float(nth), on_step=False, on_epoch=True, batch_size=1)


def log_values(ledger: Ledger, controls: Controls, step: Event) -> None:
    """Log the step's place in the scenario, from 1, weighted by its batch's number, from 1."""
    if not step["batches"] or step.name == "predict":
        return
    batch = step["batches"][0]
    value = float(len(ledger.select(Kind.STEP)))
    weight = batch.number + 1
    if ledger.scenario.logs == "values":
        controls.log(f"{step.name}_mean", value, on_step=False, on_epoch=True, batch_size=weight)
        controls.log(f"{step.name}_sum", value, on_step=False, on_epoch=True, batch_size=1, reduce_fx="sum")
        controls.log(f"{step.name}_now", value, on_step=True, on_epoch=False, batch_size=weight)
        controls.log(f"{step.name}_both", value, on_step=True, on_epoch=True, batch_size=weight)
        controls.log(f"{step.name}_private", value, on_step=True, on_epoch=True, batch_size=1, logger=False)
        # Negated, since a running extreme that starts from zero is right for one sign only.
        controls.log(f"{step.name}_max", -value, on_step=False, on_epoch=True, batch_size=weight, reduce_fx="max")
        controls.log(f"{step.name}_min", value, on_step=False, on_epoch=True, batch_size=weight, reduce_fx="min")
    elif ledger.scenario.logs == "no batch size":
        controls.log(f"{step.name}_mean", value, on_step=False, on_epoch=True)
    elif ledger.scenario.logs == "batch numbers":
        controls.log("number", float(batch.number), on_step=False, on_epoch=True, batch_size=1)
    elif ledger.scenario.logs == "one name for each loader":
        controls.log(f"loader_{batch.loader}", value, batch_size=weight, add_dataloader_idx=False)
