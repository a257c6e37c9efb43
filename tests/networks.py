"""Small PyTorch models, and the loop that one would write for them."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import modtrain as mx
from tests.models import CLASSES, cpus


class Convnet(nn.Module):
    def __init__(self, classes=CLASSES, batch_norm=False, dropout=0.0):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 3, bias=not batch_norm)
        self.norm = nn.BatchNorm2d(6) if batch_norm else nn.Identity()
        self.drop = nn.Dropout(dropout)
        self.fc = nn.Linear(54, classes)

    def forward(self, x):
        x = F.avg_pool2d(torch.tanh(self.norm(self.conv(x))), 2)
        return self.fc(self.drop(x.flatten(1)))


def by_hand(model, batches, make_optimizer=None, loss=F.cross_entropy, split=None):
    """A trained copy of `model`. With `split`, each device has BatchNorm statistics of its own."""
    model = copy.deepcopy(model).train()
    optimizer = (make_optimizer or sgd)([p for p in model.parameters() if p.requires_grad])
    buffers = [{n: b.clone() for n, b in model.named_buffers()} for _ in split or [None]]
    for batch in batches:
        x, y = map(torch.as_tensor, batch)
        optimizer.zero_grad()
        rows = split or [len(x)]
        for own, data, label in zip(buffers, x.split(rows), y.split(rows), strict=True):
            if len(data):
                outputs = torch.func.functional_call(model, own, (data,))
                (loss(outputs, label) * len(data) / len(x)).backward()
        optimizer.step()
    for name, buffer in model.named_buffers():
        buffer.copy_(torch.stack([own[name].float() for own in buffers]).mean(0))
    return model


def sgd(parameters):
    """Equal to MXNet's rule under `tests.models.SGD`, as long as the rate stays."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def assert_same_model(found, expected, tolerance=1e-5):
    assert found.state_dict().keys() == expected.state_dict().keys()
    for (name, ours), theirs in zip(
        found.state_dict().items(), expected.state_dict().values(), strict=True
    ):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(
            ours.cpu().double(), theirs.cpu().double(), rtol=0, atol=tolerance, err_msg=name
        )


def mlp(*middle, inputs=6, outputs=CLASSES):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), *middle, nn.Linear(8, outputs))


def vectors(count=4, rows=7, seed=0):
    """Batches for `mlp`. Two devices get 4 and 3 of their rows."""
    data = torch.randn(count, rows, 6, generator=torch.Generator().manual_seed(seed))
    return [(x, x[:, :CLASSES].argmax(1)) for x in data]


def own_loop(model, batches, loss, optimizers=None, after_step=lambda step: None):
    """Train `model` itself. `loss` takes it and a batch. Returns the losses."""
    optimizers, losses = optimizers or [sgd(model.parameters())], []
    for step, batch in enumerate(batches, 1):
        for optimizer in optimizers:
            optimizer.zero_grad()
        (value := loss(model, batch)).backward()
        for optimizer in optimizers:
            optimizer.step()
        losses.append(value.item())
        after_step(step)
    return losses


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def fit_on(devices, model, batches, loss="cross_entropy", options=None, **settings):
    """The module after an epoch with `sgd`, which has the `history`."""
    module = mx.mod.Module(model, loss=loss, context=cpus(devices), **(options or {}))
    defaults = {"num_epoch": 1, "optimizer": sgd, "eval_metric": "loss"}
    module.history = module.fit(batches, **(defaults | settings))
    return module


def each_step(action):
    """A callback that calls `action` with the number of each step that is done."""
    hooks = {"on_step": lambda _, run: action(run.step)}
    return type("EachStep", (mx.callback.Callback,), hooks)()
