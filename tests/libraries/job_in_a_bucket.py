"""The restart recipe, at the URL or path that it is given. With a number, it is killed during that upload."""

import os
import signal
import sys
import warnings

import s3fs
import torch

from reference_trainer.callbacks import ModelCheckpoint
from reference_trainer.loggers import CSVLogger, TensorBoardLogger
from reference_trainer.profilers import SimpleProfiler
from tests.programs import Regression, loader, trainer


def kill_during_upload(number):
    """Once the first part of that checkpoint has reached the server. Parts are made small, as S3 allows."""
    call, put, begun = s3fs.S3FileSystem._call_s3, s3fs.S3FileSystem._put_file, []

    async def call_then_die(self, method, *args, **kwargs):
        result = await call(self, method, *args, **kwargs)
        begun.extend([kwargs["Key"]] if method == "create_multipart_upload" else [])
        if method == "upload_part" and len(begun) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    async def put_in_parts(self, source, target, **kwargs):
        return await put(self, source, target, **{**kwargs, "chunksize": 5 * 2**20})

    s3fs.S3FileSystem._call_s3, s3fs.S3FileSystem._put_file = call_then_die, put_in_parts


def job(folder):
    model = Regression(0.3)
    model.register_buffer("ballast", torch.zeros(3 * 2**20))
    fitting = trainer(
        max_epochs=3,
        gradient_clip_val=0.5,
        enable_checkpointing=True,
        callbacks=ModelCheckpoint(f"{folder}/checkpoints", save_last=True),
        logger=[CSVLogger(folder, "logs", "job"), TensorBoardLogger(folder, "logs", "board")],
        profiler=SimpleProfiler(folder, "time"),
    )
    with warnings.catch_warnings(action="ignore"):
        fitting.fit(model, loader(shuffle=True), loader(), ckpt_path="last")
    return fitting


if __name__ == "__main__":
    kill_during_upload(int(sys.argv[2]))
    job(sys.argv[1])
