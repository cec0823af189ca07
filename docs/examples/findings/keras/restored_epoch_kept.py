"""After `BackupAndRestore` has resumed once, every later `fit` of that model leaves out its first epochs."""

import os
import tempfile

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
samples = [(torch.ones(1), torch.ones(1))] * 3
loader = torch.utils.data.DataLoader(samples)
with tempfile.TemporaryDirectory() as folder:
    for epochs in (2, 3):
        backup = keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)
        model.fit(loader, epochs=epochs, callbacks=[backup], shuffle=False, verbose=0)
seen = model.fit(loader, epochs=3, shuffle=False, verbose=0).epoch

print(f"a later fit without the callback: expected the epochs [0, 1, 2], seen {seen}")
assert seen == [2]
