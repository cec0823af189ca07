import lightning as L
import outcome
import torch
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GCNConv, global_mean_pool

RING = torch.tensor([[0, 1, 2], [1, 2, 0]])
GRAPHS = [Data(torch.arange(6.0).view(3, 2).sin() * at, RING, y=torch.tensor([at / 8])) for at in range(8)]
DATA = LightningDataset(GRAPHS[:6], GRAPHS[6:], pred_dataset=GRAPHS, batch_size=4)


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = GCNConv(2, 1)

    def forward(self, graphs):
        return global_mean_pool(self.layer(graphs.x, graphs.edge_index), graphs.batch)[:, 0]

    def training_step(self, graphs):
        return (self(graphs) - graphs.y).square().mean()

    def validation_step(self, graphs):
        self.log("val_loss", self.training_step(graphs), batch_size=graphs.num_graphs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def train():
    L.seed_everything(0)
    model, trainer = Net(), L.Trainer(max_epochs=3, **outcome.QUIET)
    trainer.fit(model, DATA)
    trainer.save_checkpoint("saved.ckpt")
    return trainer, model, {}


def reopen():
    return L.Trainer(logger=False, **outcome.QUIET).predict(Net.load_from_checkpoint("saved.ckpt"), DATA)


outcome.run(train, reopen)
