"""Nothing about printing can cost a run its checkpoint, or change its exit status."""

import os
import pty
import signal
import sys
import threading

import pytest
import torch

from reference_trainer.callbacks import ModelCheckpoint
from tests.programs import trainer
from tests.trainer.children import exit_status
from tests.trainer.helpers import Sized, module


def without_a_reader():
    reading, writing = os.pipe()
    os.close(reading)
    return writing


def closed_terminal():
    controlling, terminal = pty.openpty()
    os.close(controlling)
    return terminal


OUTPUTS = {
    "broken pipe": without_a_reader,
    "closed terminal": closed_terminal,
    "full disk": lambda: os.open("/dev/full", os.O_WRONLY),
    "reader that has stopped": lambda: os.pipe()[1],
}
WRITERS = {
    "print": lambda self: print("word " * 30_000, flush=True),
    "self.print": lambda self: self.print("word " * 30_000, flush=True),
    "bytes to stderr": lambda self: (sys.stderr.buffer.write(bytes(150_000)), sys.stderr.flush()),
}


def train(output, write, send):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            descriptor = OUTPUTS[output]()
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            send()
            write(self)
        return self.loss(batch)

    def program():
        saver = ModelCheckpoint("saved", save_last=True)
        fitted = trainer(callbacks=saver, enable_checkpointing=True, enable_progress_bar=True)
        fitted.fit(module(training_step=training_step), Sized(5))

    return exit_status(program), torch.load("saved/last.ckpt")["global_step"]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("output", OUTPUTS)
def test_a_signal_finishes_the_batch_and_saves(output, writer):
    assert train(output, WRITERS[writer], lambda: signal.raise_signal(signal.SIGINT)) == (130, 3)


def test_a_signal_frees_a_write_that_is_blocked_already():
    def soon():
        threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM)).start()

    assert train("reader that has stopped", WRITERS["print"], soon) == (143, 3)


def test_a_write_past_pythons_streams_costs_only_its_batch():
    assert train("broken pipe", lambda self: os.write(1, b"."), lambda: signal.raise_signal(signal.SIGHUP)) == (129, 2)


@pytest.mark.parametrize("output", ["broken pipe", "closed terminal", "full disk"])
def test_without_a_signal_training_goes_on(output):
    assert train(output, WRITERS["print"], lambda: None) == (0, 5)
