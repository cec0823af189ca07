from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.events import BatchEnd, CallEnd, TransferFound


class TransferOnce(Check):
    id = "transfer/once"
    holds = "Each transfer hook runs once on each batch."
    needs = "a trainer's transfer hook"
    fails_when = "A transfer hook runs twice on a batch, or not at all"
    sound = "Calling it on other data; Transformers' default, which changes nothing"
    harm = "What the hook does, such as scaling or augmenting, is applied twice or not at all."
    fix = "Leave the call to the trainer, and define the hook once, on the module or on the datamodule."

    def set_up(self) -> None:
        self._due: dict[int, list[TransferFound]] = {}
        """By the trainer's call."""

    @on(TransferFound)
    def _found(self, event: TransferFound) -> None:
        self._due.setdefault(event.hook.call, []).append(event)
        forget_oldest(self._due)

    @on(BatchEnd)
    def _judge_batch(self, event: BatchEnd) -> None:
        if event.stage is None or event.call not in self._due:
            return
        self.observed = True
        for found in list(self._due[event.call]):
            calls = event.transfers.count(found.hook)
            if calls != 1:
                self._due[event.call].remove(found)  # Its first batch says enough.
                self._report_hook(found, calls, event)

    def _report_hook(self, found: TransferFound, calls: int, batch: BatchEnd) -> None:
        hook = found.hook
        when = batch.repeated_at or self.now()
        if hook.place and not (calls and when.place):
            when = when.at(hook.place)
        what = f"ran {calls} times" if calls else "did not run"
        seen = f"{hook.title} {what} on a batch of the {batch.stage} stage"
        self.report(seen, when, is_note=found.changes_nothing, times=0)

    @on(CallEnd)
    def _forget(self, event: CallEnd) -> None:
        self._due.pop(event.call, None)
