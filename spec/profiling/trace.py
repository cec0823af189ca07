"""The latest spans, one by one, for a timeline in Chrome's Trace Event Format."""

import json
import math
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spec.files import replacing


class Trace:
    def __init__(self, window: int) -> None:
        self._spans: deque[tuple[str, float, float, bool]] = deque(maxlen=window)
        self._dropped = 0
        self._window_start = -math.inf

    def add(self, name: str, started: float, stopped: float, nests: bool) -> None:
        if len(self._spans) == self._spans.maxlen:
            self._dropped += 1
            self._window_start = self._spans[0][2]
        self._spans.append((name, started, stopped, nests))

    def shift(self, seconds: float) -> None:
        moved = [(name, started + seconds, stopped + seconds, nests) for name, started, stopped, nests in self._spans]
        self._spans = deque(moved, maxlen=self._spans.maxlen)
        self._window_start += seconds

    def write(self, path: Path) -> None:
        window = {"window_spans": self._spans.maxlen, "dropped_spans": self._dropped}
        with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
            json.dump({"traceEvents": list(self._events()), "displayTimeUnit": "ms", "otherData": window}, file)

    def _events(self) -> Iterator[dict[str, Any]]:
        # Of spans that start together, the outer one stopped later, and viewers want it first.
        spans = list(reversed(self._spans))
        spans.sort(key=lambda span: span[1])
        place = {"pid": os.getpid(), "tid": os.getpid()}
        yield {"ph": "M", "name": "thread_name", "args": {"name": "trainer"}, **place}
        origin = max(self._window_start, spans[0][1]) if spans else 0
        for number, (name, started, stopped, nests) in enumerate(spans):
            # Both ends are rounded, not the duration, so that no span sticks out of the one around it.
            start, stop = (round(max(0, moment - origin) * 1e9) for moment in (started, stopped))
            event = {"name": name, "cat": "span", "ts": start / 1000, **place}
            if started < origin:  # Drawn whole, it would look idle where the spans inside it were dropped.
                event["args"] = {"seconds_before_window": origin - started}
            if nests:
                yield {**event, "ph": "X", "dur": (stop - start) / 1000}
            else:  # Viewers drop a span that overlaps another, unless it is an asynchronous pair.
                yield {**event, "ph": "b", "id": number}
                yield {**event, "ph": "e", "id": number, "ts": stop / 1000}
