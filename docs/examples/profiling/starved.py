"""Profile a run that waits for its data, mend it, and compare. The profiles go to the folder `profiles`."""

import bz2
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import reference_trainer as L
from reference_trainer.profilers import Profile, SimpleProfiler

SHAPE = (3, 96, 96)


def write_images(folder, count=128):
    """Noise, darker in the even files and brighter in the odd ones."""
    for number in range(count):
        pixels = torch.randint(192, SHAPE, dtype=torch.uint8) + 64 * (number % 2)
        Path(folder, f"{number}.bz2").write_bytes(bz2.compress(pixels.numpy().tobytes()))
    return [Path(folder, f"{number}.bz2") for number in range(count)]


class Images(Dataset):
    def __init__(self, files, profiler, *, keep):
        self.files, self.profiler, self.keep = files, profiler, keep
        self.kept = {}

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        pixels = self.kept.get(index)
        if pixels is None:
            with self.profiler.profile("read"):
                packed = self.files[index].read_bytes()
            with self.profiler.profile("decompress"):
                pixels = torch.frombuffer(bytearray(bz2.decompress(packed)), dtype=torch.uint8)
            if self.keep:
                self.kept[index] = pixels
        return pixels.view(SHAPE), index % 2


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 24 * 24, 2))

    def training_step(self, batch):
        pixels, labels = batch
        return nn.functional.cross_entropy(self.net(pixels / 255 - 0.5), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(files, name, *, keep):
    profiler = SimpleProfiler("profiles", name, trace_window=130)
    loader = DataLoader(Images(files, profiler, keep=keep), batch_size=16, shuffle=True)
    trainer = L.Trainer(max_epochs=10, profiler=profiler, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), loader)
    return Profile.load(f"profiles/fit-{name}.json")


with tempfile.TemporaryDirectory() as folder:
    files = write_images(folder)
    before = train(files, "before", keep=False)
    after = train(files, "after", keep=True)

print(before.summary(), before.compare(after), sep="\n\n")
