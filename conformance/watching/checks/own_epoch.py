from conformance.watching.check import Check, on
from conformance.watching.events import Prefetched


class OwnEpoch(Check):
    id = "fetch/own_epoch"
    holds = "An epoch has only batches that were fetched for it."
    needs = "a trainer that fetches ahead across epochs"
    fails_when = "On TorchTNT, a batch fetched ahead opens the next epoch"
    sound = "A stream, which may go on there"
    harm = "Each epoch begins with data from the last one, so samples are repeated or missed."
    fix = "Limit the loader itself instead of setting `max_steps_per_epoch`, or turn prefetching off."

    @on(Prefetched)
    def _judge(self, event: Prefetched) -> None:
        self.observed = True
        if event.fetched_in == event.used_in:
            return
        what = "began with a batch" if event.is_batch else "had no step, as it began with an end of data"
        seen = f"an epoch of the {event.stage} stage {what} that was fetched ahead in the epoch before"
        # A stream may go on where it stopped, and then that batch is the next one.
        self.report(seen, event.when, is_note=event.is_batch and not event.restarts)
