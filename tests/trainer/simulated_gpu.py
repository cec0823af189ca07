"""Stands in for the queues of an absent GPU, on a clock of its own. Tensors stay on the CPU."""

import contextlib

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


class SimulatedGpu:
    """Work that is launched on a stream runs after that stream's earlier work, while the host goes on."""

    def __init__(self):
        gpu = self
        self.now = 0.0
        self.waits = 0
        self.events = 0
        self.broken = False

        class Stream:
            free_at = 0.0

            def wait_stream(self, other):
                self.free_at = max(self.free_at, other.free_at)

        class Event:
            def __init__(self, enable_timing):
                gpu.events += 1

            def record(self, stream):
                gpu._check()
                self.at = max(gpu.now, stream.free_at)

            def query(self):
                gpu._check()
                return self.at <= gpu.now

            def synchronize(self):
                gpu._check()
                gpu.waits += self.at > gpu.now
                gpu.now = max(gpu.now, self.at)

            def elapsed_time(self, later):
                assert self.query()
                assert later.query()
                return (later.at - self.at) * 1000

        self.Event = Event
        self.main, self.side = Stream(), Stream()
        self.current = self.main

    def _check(self):
        if self.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def launch(self, seconds):
        """Queue work on the current stream, and return when it will start and end."""
        start = max(self.now, self.current.free_at)
        self.current.free_at = start + seconds
        return start, start + seconds

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer
