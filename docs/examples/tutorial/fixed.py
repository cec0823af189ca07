"""The tutorial's classifier, with all that `watch` and `rehearse` have found put right."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CHECKPOINT = Path("tutorial.pt")

torch.manual_seed(0)
points = torch.randn(640, 2)
labels = (points[:, 0] * points[:, 1] > 0).long()
training = DataLoader(TensorDataset(points[:512], labels[:512]), batch_size=32, shuffle=True)
validation = DataLoader(TensorDataset(points[512:], labels[512:]), batch_size=128)

model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)

first_epoch = 0
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    torch.set_rng_state(saved["random"])
    first_epoch = saved["epoch"] + 1

for epoch in range(first_epoch, 4):
    model.train()
    for inputs, targets in training:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    scheduler.step()

    model.eval()
    with torch.no_grad():
        correct = sum(int((model(inputs).argmax(dim=1) == targets).sum()) for inputs, targets in validation)
    print(f"epoch {epoch}: accuracy {correct / 128:.2f}")

    state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    state |= {"scheduler": scheduler.state_dict(), "random": torch.get_rng_state()}
    torch.save(state, CHECKPOINT)
