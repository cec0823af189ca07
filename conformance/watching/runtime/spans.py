"""Times the watched thread's calls, and makes the profile."""

from collections.abc import Callable, Mapping
from time import perf_counter

import torch

from conformance.watching.runtime.torch_private import is_capturing
from spec.profiling.profile import Profile
from spec.profiling.recorder import Recorder
from spec.profiling.rows import EVALUATION_SPAN, Row, as_shown
from spec.profiling.stacks import own_calls

LOOP_ROW = "[Program].loop"
_MOST_MODEL_CALLS_NOTED = 64
"""The sampler finds any further ones."""
Fetching = tuple[str, bool, bool]
"""What `start_fetch` returns, and `stop_fetch` takes."""


class Spans:
    """Opens and closes the profile's spans, on the watched thread.

    Outside any trainer's call, spans stand in one for the plain loop, from the first call seen to the last.
    """

    def __init__(self, stall_seconds: float) -> None:
        self.recorder = Recorder(stall_seconds=stall_seconds)
        self.is_busy = False
        """Inside a fetch, a forward pass or a backward pass, where no further module call counts."""
        self.is_fetching = False
        self._tree = self.recorder.tree
        self._calls = 0
        """How many calls of trainers are open."""
        self._has_loop = False
        self._is_usual = False
        """Whether something is running, on the host's clock, with no open-ended span. It spares each span the tests."""
        self._active_at = 0.0
        self._until_next_call = ""
        self._model_calls_noted = 0
        self._late_names: dict[str, Callable[[], str]] = {}
        self._idle_rows: dict[str, list[str]] = {}

    def innermost(self) -> str:
        """Return the row of the innermost open span."""
        if self._is_usual or (cuda := self.recorder.cuda) is None:
            return self._tree.top.name
        return cuda.open_spans[-1][0] if cuda.open_spans else ""

    def start(self, row: str) -> str:
        """Open a span and return its row. Only one thread comes here, so this can skip the recorder's lock."""
        if not self._is_usual:
            self._prepare_start()
            if self.recorder.cuda is not None:
                self.recorder.cuda.start(row)
                return row
        tree = self._tree
        try:
            node = tree.top = tree.top.children[row]
        except KeyError:
            node = tree.top = tree.top.child(row)
        node.started = perf_counter()
        return row

    def _prepare_start(self) -> None:
        if not (self._calls or self._has_loop):
            self._has_loop = True
            self.recorder.start(LOOP_ROW)
        self._end_open_ended()
        self._is_usual = self.recorder.cuda is None

    def stop(self, row: str, result: object = None, error: object = None) -> None:
        """Close a span. It also serves as the `Leave` of a wrapper."""
        if not self._is_usual:
            self._end_open_ended()
            if self.recorder.cuda is not None:
                self.recorder.cuda.stop(row)
                return
        now = self._active_at = perf_counter()
        tree = self._tree
        node = tree.top
        if node.name == row and not tree.stopped_early and len(node.pending) + 1 < node.room:
            tree.top = node.parent
            node.pending.append(now - node.started)
        else:
            tree.stop(row, now)

    def starter(self, row: str) -> Callable[[object, object], str | None]:
        """Return the `Enter` of a wrapper that opens a span, once a trainer or a plain loop has begun.

        What comes before is set-up.
        """
        return lambda args, kwargs: self.start(row) if self._calls or self._has_loop else None

    def start_work(self, row: str) -> tuple[str, bool]:
        """Begin a fetch, a forward pass or a backward pass, with a span unless `row` is empty."""
        token = (self.start(row) if row else ""), self.is_busy
        self.is_busy = True
        return token

    def stop_work(self, token: tuple[str, bool], result: object = None, error: object = None) -> None:
        row, self.is_busy = token
        if row:
            self.stop(row)

    def start_fetch(self, row: str) -> Fetching:
        """As `start_work`, for a fetch. The fetches inside it get no span."""
        token = (self.start(row) if row else ""), self.is_busy, self.is_fetching
        self.is_busy = self.is_fetching = True
        return token

    def stop_fetch(self, token: Fetching, result: object = None, error: object = None) -> None:
        row, self.is_busy, self.is_fetching = token
        if row:
            self.stop(row)

    def start_open_ended(self, row: str) -> None:
        """Open a span that the next observed call closes, for work that has no call of its own."""
        self._until_next_call = self.start(row)
        self._is_usual = False

    def _end_open_ended(self) -> None:
        row = self._until_next_call
        self._until_next_call = ""
        if row:
            self.stop(row)

    def set_evaluating(self, evaluating: bool) -> None:
        """Say whether a plain loop evaluates. It holds only directly inside the loop's span."""
        if self._has_loop and evaluating != self.recorder.evaluating:
            self._end_open_ended()
            if len(self.recorder.open_spans()) == 1:
                self.recorder.set_evaluating(evaluating)

    def note_model_call(self) -> None:
        """Have the profile learn where a plain loop calls its model, so that it can tell what makes the batches."""
        if not self._calls and self._model_calls_noted < _MOST_MODEL_CALLS_NOTED:
            self._model_calls_noted += 1
            self.recorder.sampler.batch_functions.note_model_call(own_calls())

    def start_call(self, row: str) -> None:
        self._end_loop()
        self._calls += 1
        self.recorder.start(row)

    def stop_call(self, row: str) -> None:
        self._end_open_ended()
        self._is_usual = False
        self._calls -= 1
        self.recorder.stop(row)
        if not self._calls:
            self.recorder.leave_cuda()

    def leave_out_set_up(self) -> None:
        """Leave the time from the latest call that was seen to the next one out of a plain loop's profile."""
        if not self.is_busy and self.innermost() in (LOOP_ROW, EVALUATION_SPAN):
            self._end_loop()

    def _end_loop(self) -> None:
        """Close a plain loop's span. It has no end to observe, so it ends with the last call that was seen."""
        if self._until_next_call:
            self._active_at = max(self._active_at, self._tree.top.started)
            self.recorder.stop_at(self._until_next_call, self._active_at)
            self._until_next_call = ""
        if self._has_loop:
            self._has_loop = False
            self._is_usual = False
            self.recorder.stop_at(LOOP_ROW, self._active_at)

    def follow_this_thread(self) -> None:
        self._end_loop()
        self.recorder.follow_this_thread()

    def time_on(self, device: torch.device) -> None:
        if device.type == "cuda" and self.recorder.cuda is None and not is_capturing():
            self._is_usual = False
            stream = torch.cuda.current_stream(device)
            self.recorder.enter_cuda(torch.cuda.Event, stream, torch.cuda.is_current_stream_capturing)

    def add_phases(self, phases: Mapping[str, str]) -> None:
        """Say, by the names of methods, in which phase their time counts."""
        self.recorder.phases |= phases

    def name_later(self, row: str, final_name: Callable[[], str]) -> None:
        """Have a row renamed in the profile, by what the run turns out to do."""
        self._late_names.setdefault(row, final_name)

    def add_idle_rows(self, row: str, idle: list[str]) -> None:
        """Show rows for default hooks that run once with each call of `row`. They do nothing, so are not wrapped."""
        self._idle_rows[row] = idle

    def profile(self, *, is_over: bool) -> Profile:
        if is_over:
            self._end_loop()
        profile = self.recorder.snapshot(None if is_over else perf_counter(), self._final_name)
        tree = profile.tree()
        idle = [
            Row((*row.path[:-1], name), row.calls, 0.0, 0.0, 0.0, 0.0, {})
            for row in tree
            for name in self._idle_rows.get(row.name, ())
        ]
        return Profile.of(profile, as_shown([*tree, *idle]))

    def _final_name(self, row: str) -> str:
        return self._late_names[row]() if row in self._late_names else row
