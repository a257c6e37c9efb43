"""Losses that are no plain mean over rows, on workers with uneven and accumulated batches."""

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassF1Score

import modtrain as mx
from tests.models import CLASSES, cpus
from tests.networks import mlp, own_loop, sgd

# The rows of four devices in each batch. A step takes two. Worker 1 runs out first.
BATCHES = [(3, 2, 4, 1), (2, 2, 0, 3), (1, 4, 2, 2), (3, 1, 0, 0)]
WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.5])


class Net(nn.Module):
    """Only rows that are marked reach `rare`, and only worker 1 has one, in the first step."""

    def __init__(self):
        super().__init__()
        self.body, self.rare = mlp(), nn.Linear(6, CLASSES)

    def forward(self, x, labels=None):
        scores = self.body(x)
        if (is_marked := x[:, :1] == 3).any():
            scores = scores + self.rare(x) * is_marked
        if labels is None:
            return scores
        return {"loss": F.cross_entropy(scores, labels), "logits": scores}


def with_parts(scores, labels):
    counted = scores[labels >= 0]
    size = counted.square().sum() / max(len(counted), 1)
    fit = F.cross_entropy(scores, labels, reduction="sum") / max(len(counted), 1)
    return {"loss": fit + 0.1 * size, "size": size}


CASES = {
    "class weights": {"loss": nn.CrossEntropyLoss(WEIGHTS)},
    "a sum": {"loss": nn.CrossEntropyLoss(reduction="sum")},
    "the model's": {"loss": "model"},
    "a stated weight": {"loss": with_parts, "loss_weight": lambda labels: (labels >= 0).sum()},
}


def shards():
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(sum(map(sum, BATCHES)), 6, generator=generator)
    labels = data[:, :CLASSES].argmax(1)
    labels[[0, 3, 4, 7, 11, 20]], data[5, 0] = -100, 3
    sizes = [rows for batch in BATCHES for rows in batch]
    flat = [
        {"x": x, "labels": y} for x, y in zip(data.split(sizes), labels.split(sizes), strict=True)
    ]
    return [flat[start : start + 4] for start in range(0, len(flat), 4)]


def metric():
    return MulticlassF1Score(CLASSES, ignore_index=-100)


def fit(name, devices, kvstore):
    torch.manual_seed(0)
    module = mx.mod.Module(model := Net(), ["x"], ["labels"], context=cpus(2), **CASES[name])
    own = [batch[devices] for batch in shards() if any(len(s["x"]) for s in batch[devices])]
    settings = {"optimizer": sgd, "accumulate": 2, "num_epoch": 1}
    history = module.fit(own, own, metric(), kvstore=kvstore, **settings)
    return model.state_dict(), history


def by_hand(name):
    """The weights, and what validation on the same rows gives."""

    def joined(batches):
        return [torch.cat([s[key] for b in batches for s in b]) for key in ("x", "labels")]

    def loss(model, batch):
        function = F.cross_entropy if CASES[name]["loss"] == "model" else CASES[name]["loss"]
        found = function(model(batch[0]), batch[1])
        return found["loss"] if isinstance(found, dict) else found

    torch.manual_seed(0)
    own_loop(model := Net(), [joined(shards()[:2]), joined(shards()[2:])], loss)
    data, labels = joined(shards())
    record = {"val-multiclass_f1_score": metric()(model(data), labels).item()}
    if name == "a stated weight":
        record |= {f"val-{key}": v.item() for key, v in with_parts(model(data), labels).items()}
    return model.state_dict(), record
