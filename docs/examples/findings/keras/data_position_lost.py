"""With `steps_per_epoch`, epochs go on through the data, but a resumed run starts the data again."""

import os
import tempfile

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch


class Watching(keras.Sequential):
    def train_step(self, data):
        seen.append(int(data[0]))
        return super().train_step(data)


loader = torch.utils.data.DataLoader([(torch.tensor([float(number)]), torch.ones(1)) for number in range(4)])
runs = []
for epochs_of_each_job in ((2,), (1, 2)):
    seen = []
    with tempfile.TemporaryDirectory() as folder:
        for epochs in epochs_of_each_job:
            model = Watching([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            backup = keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)
            model.fit(loader, epochs=epochs, steps_per_epoch=2, callbacks=[backup], shuffle=False, verbose=0)
    runs.append(seen)

print(f"expected the batches {runs[0]}, seen {runs[1]}")
assert runs == [[0, 1, 2, 3], [0, 1, 0, 1]]
