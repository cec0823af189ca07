from dataclasses import dataclass, field

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, on
from conformance.watching.events import BatchEnd, CallEnd, Hook, Transfer, TransferFound, When


@dataclass
class _Transfers:
    """The transfer hooks of one call of a trainer."""

    judged: list[TransferFound] = field(default_factory=list)
    on_this_batch: dict[Hook, int] = field(default_factory=dict)
    second_call: dict[Hook, When] = field(default_factory=dict)


class TransferOnce(Check):
    id = "transfer/once"
    holds = "Each transfer hook runs once on each batch."
    needs = "a trainer's transfer hook"
    fails_when = "A transfer hook runs twice on a batch, or not at all"
    sound = "Calling it on other data; Transformers' default, which changes nothing"
    harm = "What the hook does, such as scaling or augmenting, is applied twice or not at all."
    fix = "Leave the call to the trainer, and define the hook once, on the module or on the datamodule."

    def set_up(self) -> None:
        self._calls: dict[int, _Transfers] = {}

    @on(TransferFound)
    def _found(self, event: TransferFound) -> None:
        self._calls.setdefault(event.hook.call, _Transfers()).judged.append(event)
        forget_oldest(self._calls)

    @on(Transfer)
    def _count(self, event: Transfer) -> None:
        hook = event.hook
        if transfers := self._calls.get(hook.call):
            calls = transfers.on_this_batch[hook] = transfers.on_this_batch.get(hook, 0) + 1
            if calls == 2 and hook not in transfers.second_call:
                transfers.second_call[hook] = self.now()

    @on(BatchEnd)
    def _judge_batch(self, event: BatchEnd) -> None:
        transfers = self._calls.get(event.call)
        if transfers is None:
            return
        if event.stage is not None:
            self.observed = True
            for found in transfers.judged:
                if transfers.on_this_batch.get(found.hook) != 1:
                    self._report_first(found, transfers, event.stage)
        transfers.on_this_batch.clear()

    def _report_first(self, found: TransferFound, transfers: _Transfers, stage: str) -> None:
        hook = found.hook
        transfers.judged = [other for other in transfers.judged if other is not found]
        if calls := transfers.on_this_batch.get(hook):
            seen = f"{hook.title} ran {calls} times on a batch of the {stage} stage"
            when = transfers.second_call[hook]
        else:
            seen = f"{hook.title} did not run on a batch of the {stage} stage"
            when = self.now()
        if hook.place and not (calls and when.place):
            when = when.at(hook.place)
        self.report(seen, when, is_note=found.changes_nothing, times=0)

    @on(CallEnd)
    def _forget(self, event: CallEnd) -> None:
        self._calls.pop(event.call, None)
