"""What the progress bar leaves on a terminal, in a notebook and in a log file."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pyte
import pytest
from jupyter_client.manager import start_new_kernel

from reference_trainer.callbacks import TQDMProgressBar, progress_line
from tests.conftest import ROOT
from tests.programs import trainer
from tests.trainer.helpers import Sized, Unsized, module

PROGRAM = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from reference_trainer.callbacks import progress_line
from tests.programs import trainer
from tests.trainer.helpers import Sized, module

progress_line.SECONDS_BETWEEN_REDRAWS = 0
model = module(
    validation_step=lambda self, batch: self.print("checking"),
    on_train_epoch_end=lambda self: self.log("score", self.current_epoch, prog_bar=True),
)
fitted = trainer(max_epochs=2, enable_progress_bar=True, num_sanity_val_steps=0)
fitted.fit(model, Sized(3), Sized(1))
fitted.test(model, Sized(2), verbose=False)
print("done")
"""
LEFT_ON_SCREEN = r"checking\nchecking\nEpoch 1: 100%\|█+\| 3/3 \[.*, score=1\]\nTest: 100%\|█+\| 2/2 \[.*\]\ndone"


def displayed(output, columns):
    screen = pyte.Screen(columns, 24)
    pyte.Stream(screen).feed(output)
    return "\n".join(line.rstrip() for line in screen.display).strip()


def test_a_terminal():
    ours, childs = pty.openpty()
    fcntl.ioctl(childs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 70, 0, 0))
    output = b""
    with subprocess.Popen([sys.executable, "-X", "utf8", "-W", "ignore", "-c", PROGRAM], stdout=childs) as child:
        os.close(childs)
        with contextlib.suppress(OSError):  # How a terminal tells that its other end has closed.
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert child.returncode == 0
    assert re.search(rb"Epoch 0:  33%.*Validation: 100%", output, re.DOTALL)
    assert re.fullmatch(LEFT_ON_SCREEN, displayed(output.decode(), 70))


def test_a_notebook():
    output = []

    def collect(message):
        if message["content"].get("name") == "stdout":
            output.append(message["content"]["text"])

    manager, client = start_new_kernel(startup_timeout=300)
    try:
        assert client.execute_interactive(PROGRAM, output_hook=collect, timeout=300)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "\x1b" not in "".join(output)
    assert re.fullmatch(LEFT_ON_SCREEN, displayed("".join(output).replace("\n", "\r\n"), 200))


def logged(capsys, loader, bar=None, **flags):
    model = module(validation_step=lambda self, batch: self.log("score", self.current_epoch, prog_bar=True))
    trainer(enable_progress_bar=True, callbacks=bar, **flags).fit(model, loader, Sized(1))
    return re.sub(r"\[[^,]*, *[^,\]]*", "[", capsys.readouterr().out).split("\n")[:-1]  # Without times and rates.


def test_a_log_file_gets_a_line_for_each_epoch(capsys):
    assert logged(capsys, Sized(3), max_steps=5) == ["Epoch 0: 100% 3/3 [, score=0]", "Epoch 1: 100% 2/2 [, score=0]"]
    assert logged(capsys, Unsized(3)) == ["Epoch 0: 3it [, score=0]"]


def test_a_log_file_hears_from_a_long_epoch(capsys, monkeypatch):
    monkeypatch.setattr(progress_line, "SECONDS_BETWEEN_LOG_LINES", 0)
    assert logged(capsys, Sized(5), TQDMProgressBar(refresh_rate=2)) == [
        "Epoch 0:  40% 2/5 []",
        "Epoch 0:  80% 4/5 []",
        "Epoch 0: 100% 5/5 [, score=0]",
    ]


def test_metrics_are_read_only_for_drawing_and_a_subclass_chooses_them(capsys):
    class Counting(TQDMProgressBar):
        reads = 0

        def get_metrics(self, trainer, pl_module):
            self.reads += 1
            return {"reads": self.reads}

    assert logged(capsys, Sized(20), Counting()) == ["Epoch 0: 100% 20/20 [, reads=1]"]


@pytest.mark.parametrize("leave", [False, True])
def test_a_bar_that_is_turned_off(capsys, leave):
    assert logged(capsys, Sized(2), TQDMProgressBar(refresh_rate=0, leave=leave), max_epochs=2) == []
