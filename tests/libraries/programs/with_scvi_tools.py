from pathlib import Path

import anndata
import numpy as np
import outcome
import scvi
import torch
from scvi.train import SaveCheckpoint

CELLS = anndata.AnnData(np.random.default_rng(0).poisson(2, (60, 12)).astype("float32"))


def train():
    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(CELLS)
    model = scvi.model.SCVI(CELLS, n_hidden=8, n_latent=2)
    model.train(
        max_epochs=30,
        accelerator="cpu",
        batch_size=20,
        train_size=2 / 3,
        early_stopping=True,
        early_stopping_warmup_epochs=10,
        early_stopping_patience=1,
        early_stopping_min_delta=1e6,
        enable_checkpointing=True,
        callbacks=[SaveCheckpoint("best", monitor="elbo_validation", load_best_on_end=True)],
    )
    model.save("saved")
    history = {name: [float(each) for each in table[name]] for name, table in model.history.items()}
    assert len(history["elbo_train"]) == 12  # The warm-up, a first score, and one that is no better.
    return model.trainer, model.module, {"history": history, "kept": sorted(p.name for p in Path("best").iterdir())}


def reopen():
    return torch.tensor(scvi.model.SCVI.load("saved", CELLS.copy(), accelerator="cpu").get_latent_representation())


outcome.run(train, reopen)
