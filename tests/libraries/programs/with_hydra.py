"""Laid out as the popular template is: every object comes from the configuration."""

import os
import sys

import hydra
import lightning as L
import line
import outcome
from lightning_utilities.core.rank_zero import rank_zero_only

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # The optimizer's `partial` is among the hyperparameters.
RESULTS = []


@hydra.main(version_base="1.3", config_path=".", config_name="with_hydra")
def main(config):
    assert rank_zero_only.rank == 0
    L.seed_everything(0, workers=True)
    model, data, trainer = (hydra.utils.instantiate(config[name]) for name in ("model", "data", "trainer"))
    trainer.logger.log_hyperparams({"model": config.model})
    trainer.fit(model=model, datamodule=data)
    trainer.save_checkpoint("saved.ckpt")
    RESULTS.extend([trainer, model, {"best": trainer.validate(model, data, ckpt_path="best")}])


def train():
    sys.argv[1:] = ["trainer.max_epochs=3"]
    main()
    return RESULTS


outcome.run(train, line.reopen)
