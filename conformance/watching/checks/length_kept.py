from conformance.watching.check import Check, on
from conformance.watching.events import PassEnd


class LengthKept(Check):
    id = "fetch/length_kept"
    holds = "A loader gives as many batches as its length."
    needs = "a whole pass over a loader that has a length"
    fails_when = "A loader ends before its length"
    harm = "What goes by the length comes late or never: validation, the last update, the schedule."
    fix = "Make `__len__` give what this process really yields, or remove it."

    @on(PassEnd)
    def _judge(self, event: PassEnd) -> None:
        loader = event.loader
        if loader.length is None or not event.is_complete:
            return
        self.observed = True
        expected = loader.length
        if loader.is_stream and loader.drops_last and loader.workers:
            expected -= loader.workers - 1  # Each worker drops a short batch of its own.
        if event.pulled < expected:
            seen = f"{loader.name} has a length of {loader.length} batches, and ended after {event.pulled}"
            self.report(seen, event.when.at(loader.when.place))
