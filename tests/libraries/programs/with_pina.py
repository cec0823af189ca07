import lightning as L
import outcome
import torch
from pina import LabelTensor, Trainer
from pina.callback import MetricTracker
from pina.model import FeedForward
from pina.problem.zoo import Poisson2DSquareProblem
from pina.solver import CompetitivePhysicsInformedSolver


def parts():
    L.seed_everything(0)
    problem = Poisson2DSquareProblem()
    problem.discretise_domain(10)
    return {"problem": problem, "model": FeedForward(2, 1, inner_size=4)}


def train():
    solver = CompetitivePhysicsInformedSolver(**parts())
    sizes = {"train_size": 0.8, "val_size": 0.2}
    trainer = Trainer(
        solver, max_epochs=3, callbacks=[MetricTracker()], default_root_dir="runs", **sizes, **outcome.QUIET
    )
    trainer.train()
    trainer.save_checkpoint("saved.ckpt")
    return trainer, solver, {"history": trainer.callbacks[0].metrics}


def reopen():
    solver = CompetitivePhysicsInformedSolver.load_from_checkpoint("saved.ckpt", **parts())
    return solver.model(LabelTensor(torch.eye(2), ["x", "y"])).tensor.detach()


outcome.run(train, reopen)
