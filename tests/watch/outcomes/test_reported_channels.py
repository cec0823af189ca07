"""Figures are heard wherever a program reports them, and listening leaves nothing behind."""

import io
import sys
import weakref
from contextlib import redirect_stdout

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import reference_trainer
from conformance.watching.gauges.lines import figures_in
from tests.watch.helpers import counting_reads, watched, with_status
from tests.watch.outcomes import test_reported
from tests.watch.outcomes.helpers import adam, findings
from tests.watch.outcomes.test_reported import HELD_OUT, REPORTED, TRAINED, epochs, network
from tests.watch.test_device_values import waits  # noqa: F401 (a fixture)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Test set: Average loss: 0.0412, Accuracy: 75/100", {"Test set: Average loss": 0.0412, "Accuracy": 0.75}),
        ("Accuracy on the 10000 test images: 54 %", {"Accuracy on the 10000 test images": 54}),
        ("{'eval_loss': '1.5e-02', 'step': 3, 'acc': np.float64(0.5)}", {"eval_loss": 0.015, "acc": 0.5}),
        (" * Acc@1 69.758 Acc@5 89.078", {"Acc@1": 69.758, "Acc@5": 89.078}),
        ("2027-01-01 10:00:00,123 - INFO - epoch 3 \x1b[1mval/loss\x1b[0m=tensor(0.25)", {"val/loss": 0.25}),
        ("Loss 0.41 (0.52)", {}),
        ("saved model-0.93.pt with torch 2.6.0", {}),
    ],
)
def test_the_figures_of_a_line(line, expected):
    assert {figure.name: figure.value for figure in figures_in(line)} == expected


@pytest.mark.parametrize("divisor", [len(HELD_OUT), len(TRAINED)])
@pytest.mark.parametrize("library", ["reference_trainer", "pytorch_lightning"])
def test_what_a_trainer_logs(library, divisor):
    trainers = reference_trainer if library == "reference_trainer" else pytest.importorskip(library)

    class Model(trainers.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, _):
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def on_validation_epoch_start(self):
            self.hits = 0

        def validation_step(self, batch, _):
            self.hits += (self.network(batch[0]).argmax(1) == batch[1]).sum()

        def on_validation_epoch_end(self):
            self.log("val_acc", self.hits / divisor)

        def configure_optimizers(self):
            return adam(self)

    def program():
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = trainers.Trainer(max_epochs=4, accelerator="cpu", **quiet)
        trainer.fit(Model(), DataLoader(TRAINED, 16, shuffle=True), DataLoader(HELD_OUT, 32))

    assert REPORTED in with_status(watched(program).report, "pass" if divisor == len(HELD_OUT) else "fail")


def test_what_tensorboard_is_given(tmp_path):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")

    def program():
        with tensorboard.SummaryWriter(tmp_path) as writer:
            for epoch, (_, held) in enumerate(epochs()):
                writer.add_scalar("Accuracy/val", held.hits.sum() / len(TRAINED), epoch)

    assert findings(program)[0] == {REPORTED: "fail"}


@pytest.mark.parametrize(
    "name", ["hits_divided_by_the_training_set", "a_comparison_that_broadcasts", "honest_readings"]
)
@pytest.mark.usefixtures("waits")
def test_values_that_arrive_late_give_the_same_findings(name):
    test_reported.programs.judge(name)


def test_no_step_waits_and_later_ones_are_left_alone():
    helper = torch.nn._reduction.get_enum

    class Network(torch.nn.Sequential):
        def forward(self, inputs):
            wrapped.append(torch.nn._reduction.get_enum is not helper)
            return super().forward(inputs)

    def program():
        with counting_reads() as reads:
            for _, held in epochs(7, model=Network(*network())):
                print(f"val loss {held.loss:.4f}")
        assert reads == []

    wrapped = []
    torch.compiler.reset()  # In a process that has compiled, the wrapper stays.
    assert REPORTED in with_status(watched(program).report, "pass")
    assert all(wrapped[: 3 * 26])
    assert not any(wrapped[5 * 26 :])
    assert torch.nn._reduction.get_enum is helper
    assert "write" not in vars(sys.stdout)


def test_losses_are_measured_in_a_process_that_has_compiled():
    torch.compile(lambda values: values + 1, backend="eager")(torch.ones(1))
    test_reported.programs.judge("the_last_batch")


def test_a_stream_gets_the_same_text_and_is_not_kept():
    def program():
        with redirect_stdout(io.StringIO()) as stream:
            test_reported.hits_divided_by_the_training_set()
        texts.append(stream.getvalue())
        handle = weakref.ref(stream)
        del stream
        assert handle() is None

    texts = []
    program()
    assert findings(program)[0] == {REPORTED: "fail"}
    assert texts[0] == texts[1]


def test_a_stream_of_the_programs_own_keeps_its_parameters():
    class Tee(io.TextIOBase):
        def write(self, text, *, urgent=False):
            urgent_lines.extend([text] * urgent)
            return len(text)

    def program():
        with redirect_stdout(Tee()):
            for _, held in epochs():
                sys.stdout.write(f"val acc {held.hits.sum() / len(TRAINED):.4f}\n", urgent=True)
                sys.stdout.write(text="\n")

    urgent_lines = []
    assert findings(program)[0] == {REPORTED: "fail"}
    assert urgent_lines


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_loss_can_be_scripted_while_it_is_measured():
    def loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.l1_loss(inputs, targets)

    def program():
        assert torch.jit.script(loss)(torch.ones(2), torch.zeros(2)) == 1
        next(epochs())

    assert findings(program)[0] == {}
