"""`Trainer(overlap_transfer=True)`."""

import dataclasses

import pytest
import torch

from reference_trainer import MisconfigurationException
from reference_trainer._data import side_stream
from reference_trainer.accelerators import CPUAccelerator
from tests.programs import Regression, trainer, weights, with_hooks
from tests.trainer.helpers import Recorder, Sized, Unsized, batch, callback, calls, module, number_of
from tests.trainer.simulated_gpu import SimulatedGpu, needs_cuda

TRANSFER_HOOKS = ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]


class Noting(Recorder):
    def __init__(self):
        super().__init__()
        self.transferred = []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.transferred.append(number_of(batch))
        return batch[0], batch[1] + 1


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(side_stream, "_side_stream", lambda device: gpu.side)
    monkeypatch.setattr(torch.cpu, "current_stream", gpu.current_stream)
    monkeypatch.setattr(torch.cpu, "stream", gpu.stream)
    return gpu


@pytest.mark.parametrize("kind", [Sized, Unsized])
@pytest.mark.parametrize(
    "flags",
    [
        {"max_epochs": 2},
        {"limit_train_batches": 3},
        {"max_steps": 2},
        {"val_check_interval": 2},
        {"prefetch_batches": 3},
    ],
    ids=str,
)
def test_the_same_batches_are_pulled_transferred_and_trained_on(kind, flags):
    def run(overlap):
        model, loader = Noting(), kind(5)
        fitted = trainer(overlap_transfer=overlap, profiler="simple", **flags)
        fitted.fit(model, loader, [kind(2), kind(3)])
        predictions = [each.tolist() for each in fitted.predict(model, kind(3))]
        counts = [calls(fitted)[f"[Module]Noting.{hook}"] for hook in TRANSFER_HOOKS]
        return model.transferred, model.trained, model.validated, loader.pulled, weights(model), predictions, counts

    assert run(True) == run(False)


def test_the_next_batch_is_transferred_ahead_of_the_step():
    model, seen = Noting(), []
    note = callback(on_train_batch_start=lambda self, trainer, *args: seen.append(list(model.transferred)))
    trainer(overlap_transfer=True, callbacks=note).fit(model, Sized(3))
    assert seen == [[0, 1], [0, 1, 2], [0, 1, 2]]


@pytest.mark.filterwarnings("ignore:Resuming inside an epoch")
def test_batches_that_a_resumed_run_passes_over_are_not_transferred():
    save = callback(on_train_batch_end=lambda self, trainer, *args: trainer.save_checkpoint(f"{args[-1]}.ckpt"))
    whole, resumed = Noting(), Noting()
    trainer(overlap_transfer=True, callbacks=save).fit(whole, Sized(4))
    trainer(overlap_transfer=True).fit(resumed, Sized(4), ckpt_path="1.ckpt")
    assert (resumed.transferred, weights(resumed)) == ([2, 3], weights(whole))


def test_a_step_that_pulls_its_own_batches_gets_no_lookahead():
    loader, pulled = Sized(3), []

    def training_step(self, dataloader_iter):
        loss = self.loss(next(dataloader_iter))
        pulled.append(loader.pulled)
        return loss

    trainer(overlap_transfer=True).fit(module(training_step=training_step), loader)
    assert pulled == [1, 2, 3]


def run_on_streams(gpu, overlap, transfer_seconds=1, **flags):
    transfers, steps = [], []

    def training_step(self, batch):
        steps.append(gpu.launch(1))
        return self.loss(batch)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        transfers.append(gpu.launch(transfer_seconds))
        return batch

    model = module(training_step=training_step, on_after_batch_transfer=on_after_batch_transfer)
    trainer(overlap_transfer=overlap, **flags).fit(model, Sized(10))
    return transfers, steps


@pytest.mark.parametrize(
    ("overlap", "transfer_seconds", "seconds"), [(False, 1, 20), (True, 1, 11), (True, 3, 31), (True, 0.25, 10.25)]
)
def test_transfers_overlap_steps_and_each_waits_for_what_it_needs(gpu, overlap, transfer_seconds, seconds):
    transfers, steps = run_on_streams(gpu, overlap, transfer_seconds)
    assert (len(steps), gpu.main.free_at) == (10, seconds)
    assert all(step[0] >= transfer[1] for transfer, step in zip(transfers, steps, strict=True))
    assert all(transfer[0] >= step[1] for transfer, step in zip(transfers[2:], steps, strict=False))


def test_an_early_stop_waits_for_the_transfer_under_way(gpu):
    stop = callback(on_train_batch_end=lambda self, trainer, *args: setattr(trainer, "should_stop", True))
    transfers, steps = run_on_streams(gpu, True, 5, callbacks=stop)
    assert (len(transfers), len(steps), gpu.main.free_at) == (2, 1, 10)


def test_the_allocator_is_told_of_every_tensor_that_crosses_streams(gpu):
    told = []

    class OnDevice(torch.Tensor):
        is_cuda = True

        def record_stream(self, stream):
            told.append((self.item(), stream))

    def on_device(number):
        return torch.tensor(number).as_subclass(OnDevice)

    Pair = dataclasses.make_dataclass("Pair", ["first", "second"])
    model = module(
        transfer_batch_to_device=lambda self, *args: {"a": [on_device(2), "text"], "b": Pair(on_device(3), None)},
        predict_step=lambda self, batch: None,
    )
    trainer(overlap_transfer=True).predict(model, iter([(on_device(1), torch.ones(1))]))
    assert told == [(1, gpu.side), (2, gpu.main), (3, gpu.main)]


def test_a_failing_transfer_leaves_the_main_stream_current(gpu):
    model = module(on_after_batch_transfer=lambda self, batch, _: batch if number_of(batch) < 2 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer(overlap_transfer=True).fit(model, Sized(4))
    assert gpu.current is gpu.main


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"overlap_transfer": "yes"}, "`True` or `False`"),
        ({"prefetch_batches": 0}, "prefetch_batches=0"),
        ({"accelerator": with_hooks(CPUAccelerator, device=lambda self, index: torch.device("mps"))()}, "on CUDA"),
    ],
)
def test_overlap_that_cannot_work_is_refused(flags, message):
    with pytest.raises(MisconfigurationException, match=f"overlap_transfer.*{message}"):
        trainer(**{"overlap_transfer": True, **flags})


@needs_cuda
@pytest.mark.parametrize(("transfer_cycles", "step_cycles"), [(0, 10**7), (10**7, 0)])
def test_real_streams_never_mix_up_batches(transfer_cycles, step_cycles):
    sums = []

    class Slow(Regression):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            torch.cuda._sleep(transfer_cycles)
            return batch[0] * 2, batch[1]

        def validation_step(self, batch):
            torch.cuda._sleep(step_cycles)
            sums.append(batch[0].sum())

    pinned = [tuple(each.pin_memory() for each in batch(number)) for number in range(30)]
    trainer(accelerator="cuda", overlap_transfer=True).validate(Slow(), iter(pinned))
    assert [each.item() for each in sums] == [number * 12 / 64 for number in range(30)]
