from collections.abc import Iterator

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import CallEnd


class HooksRun(Check):
    id = "order/hooks_run"
    holds = "A hook that is defined runs when its occasion comes."
    needs = "a hook of the user's"
    fails_when = "A hook never runs although its occasion came: misspelt, removed, on the wrong owner, or bypassed"
    sound = "A method that your code calls; a stage that did not run"
    harm = "What it should do is silently left undone."
    fix = "Give it a name and an owner that this trainer calls, or call it yourself."

    def set_up(self) -> None:
        self._idle: dict[str, Finding | None] = {}
        """By a hook's title. `None` once it has run, since a later call of the trainer may be the one it is for."""

    @on(CallEnd)
    def _judge(self, event: CallEnd) -> None:
        for hook in event.defined:
            has_come = event.succeeded and hook.occasion in event.occasions
            self.observed |= has_come
            if hook.calls:
                self._idle[hook.title] = None
            elif has_come:
                seen = f"{hook.title} is defined and never ran"
                if hook.obstacle:
                    seen += f", as {hook.obstacle}"
                self._idle.setdefault(hook.title, Finding(seen, event.when.at(hook.place), hook.may_be_meant))
        forget_oldest(self._idle, KEPT)

    def findings(self) -> Iterator[Finding]:
        return filter(None, list(self._idle.values()))
