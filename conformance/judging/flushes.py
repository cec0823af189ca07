"""Lets the checks of order accept a short accumulation window that is applied after its last batch has ended."""

from dataclasses import replace

from conformance.ledger import Ledger
from conformance.trace import Event, Kind

_OF_AN_UPDATE = ("optimizer_step", "zero_grad", "gradient_clipping", "clip_gradients")


def with_flushes_in_their_batch(ledger: Ledger) -> Ledger:
    """The ledger with each such update, and its hooks, ahead of that batch's end hooks.

    A trainer that does not look ahead learns only afterwards that a batch was the last.
    """
    events: list[Event] = []
    batches, batch_end = 0, None
    for event in ledger.events:
        if event.kind is Kind.STEP and event.name == "train":
            batches, batch_end = batches + 1, None
        elif event.kind is Kind.UPDATE and batch_end is None:
            batches = 0
        elif batch_end is None and event.kind is Kind.ENTER and event.name.endswith(".on_train_batch_end"):
            is_short = 0 < batches < ledger.scenario.calls[event.call].settings.accumulate_grad_batches
            batch_end = len(events) if is_short and _is_flushed(event, ledger) else None
        if batch_end is not None and (event.kind is Kind.UPDATE or event.name.endswith(_OF_AN_UPDATE)):
            events.insert(batch_end, event)
            batches, batch_end = 0, batch_end + 1
        else:
            events.append(event)
    return replace(ledger, events=events)


def _is_flushed(batch_end: Event, ledger: Ledger) -> bool:
    """Whether an update follows before the next training step."""
    later = (each for each in ledger.events if each.at > batch_end.at and each.call == batch_end.call)
    kinds = (each.kind for each in later if each.kind is Kind.UPDATE or (each.kind, each.name) == (Kind.STEP, "train"))
    return next(kinds, None) is Kind.UPDATE
