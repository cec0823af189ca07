"""A batch passes each transfer hook once."""

from collections import defaultdict, deque
from collections.abc import Iterator

from conformance.rules import KEPT, Rule, Violation, difference
from conformance.trace import BatchId, Event, Kind


class TransferOnce(Rule):
    """The hook `site` gets just the batches that the steps get, in their order.

    Stage by stage, because a trainer may transfer the next training batch before it validates. One that transfers as
    it fetches may end with `lookahead` batches that no step got.
    """

    def __init__(self, site: str, lookahead: int = 0) -> None:
        self._site = site
        self._lookahead = lookahead
        self._stepped: dict[str, deque[str]] = defaultdict(deque)
        self._received: dict[str, deque[str]] = defaultdict(deque)

    def see(self, event: Event) -> None:
        if event.kind is Kind.STEP:
            self._note(event["batches"], self._stepped)
        elif event.kind is Kind.ENTER and event.name == self._site:
            self._note(event["arguments"]["batch"], self._received)

    def _note(self, parts: tuple[BatchId, ...], by_stage: dict[str, deque[str]]) -> None:
        """Add a batch to those that its stage's steps got, or to those that the hook got."""
        if not parts:
            return
        stage = parts[0].stage
        if len(by_stage[stage]) < KEPT:
            by_stage[stage].append("+".join(map(str, parts)))
        stepped = self._stepped.get(stage, deque())
        received = self._received[stage]
        # Old batches that agree are forgotten, so the first pair that does not stays.
        if min(len(stepped), len(received)) > KEPT // 2 and stepped[0] == received[0]:
            del stepped[0], received[0]

    def violations(self) -> Iterator[Violation]:
        for stage, stepped in self._stepped.items():
            received = list(self._received[stage])
            if len(unused := received[len(stepped) :]) <= self._lookahead and stepped[-1] not in unused:
                del received[len(stepped) :]
            yield from difference(f"{self._site} to get the batches", list(stepped), received)
