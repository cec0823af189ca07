import lightning as L
import line
import optuna
import outcome
from optuna_integration import PyTorchLightningPruningCallback


def train():
    runs = []

    def objective(trial):
        L.seed_everything(0)
        model = line.Line(trial.suggest_float("rate", 1e-4, 0.5))
        pruning = PyTorchLightningPruningCallback(trial, "val_loss")
        trainer = L.Trainer(max_epochs=4, callbacks=[pruning], logger=False, **outcome.QUIET)
        runs.append((trainer, model))
        trainer.fit(model, line.Points())
        return trainer.callback_metrics["val_loss"].item()

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for rate in (0.1, 0.001, 0.3):
        study.enqueue_trial({"rate": rate})
    study.optimize(objective, n_trials=3)
    assert [each.state.name for each in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    trainer, model = runs[study.best_trial.number]
    trainer.save_checkpoint("saved.ckpt")
    return trainer, model, {"reported": [each.intermediate_values for each in study.trials]}


outcome.run(train, line.reopen)
