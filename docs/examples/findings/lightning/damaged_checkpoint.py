"""A checkpoint with a flipped bit loads in silence, and the error for a truncated one does not name the file."""

import logging
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


def load(contents):
    path.write_bytes(contents)
    model = BoringModel()
    try:
        pl.Trainer(limit_test_batches=1, **QUIET).test(model, ckpt_path=path, verbose=False)
    except (RuntimeError, OSError) as error:
        return f"an error {'with' if path.name in str(error) else 'without'} the file's name"
    return "the saved weights" if torch.equal(model.layer.weight, saved.layer.weight) else "other weights"


with tempfile.TemporaryDirectory() as folder:
    path, saved, trainer = Path(folder, "mine.ckpt"), BoringModel(), pl.Trainer(max_steps=1, **QUIET)
    trainer.fit(saved)
    trainer.save_checkpoint(path)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(saved.layer.weight.detach().numpy().tobytes())] ^= 1
    seen = [load(contents) for contents in (whole, whole[: len(whole) // 2], flipped)]
print(f"control: expected the saved weights, seen {seen[0]}")
print(f"truncated: expected an error with the file's name, seen {seen[1]}")
print(f"one bit flipped: expected an error, seen {seen[2]}")
assert seen == ["the saved weights", "an error without the file's name", "other weights"]
