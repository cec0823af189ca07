"""Reading a thread's stack finds the user's lines, and does no harm."""

import inspect
import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

from spec.profiling.places import frame_of, users_frame

PROGRAM = """
import gc, threading, time
from spec.profiling.places import frame_of

def descend(depth):
    if depth:
        return descend(depth - 1)
    time.sleep(0.0002)

def run():
    while True:
        descend(800)  # So deep that the stack's memory is given back on the way up.
        time.sleep(0.0002)

thread = threading.Thread(target=run, daemon=True)
thread.start()
gc.collect()
gc.freeze()
gc.callbacks.append(lambda *_: time.sleep(0.0001))
gc.set_threshold(50)
deepest = 0
for _ in range(300):
    time.sleep(0.0001)
    frame, depth = frame_of(thread.ident), 0
    while frame is not None:
        frame, depth = frame.f_back, depth + 1
    deepest = max(deepest, depth)
print(deepest > 800, gc.isenabled())
gc.disable()
frame_of(thread.ident)
print(gc.isenabled())
"""


def test_a_collection_cannot_let_the_thread_run_on_under_the_reader():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True", "False"]), done.stderr


def test_a_thread_that_has_ended_has_no_frame():
    thread = threading.Thread()
    thread.start()
    thread.join()
    assert frame_of(thread.ident) is None


def test_the_generated_constructor_of_a_dataclass_is_no_line_of_the_users():
    @dataclass
    class Settings:
        made_in: object = field(default_factory=inspect.currentframe)

    assert users_frame(Settings().made_in) is inspect.currentframe()
