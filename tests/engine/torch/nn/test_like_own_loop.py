"""Random models, losses, optimizers, schedulers and edits in mid-run, against the loop by hand."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler

import modtrain as mx
from tests.engine.torch.nn.test_live_model import Constrained
from tests.models import cpus
from tests.networks import assert_same_model, each_step, vectors

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

STEPS = 10


class Skipped(nn.Linear):
    """Used only while a script says so."""

    is_on = False

    def forward(self, x):
        return x + super().forward(x) if self.is_on else x


LAYERS = [
    nn.Tanh,
    nn.GELU,
    lambda: nn.Linear(8, 8),
    lambda: nn.LayerNorm(8),
    lambda: nn.Linear(8, 8).requires_grad_(False),
    lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    lambda: Skipped(8, 8),
]
# These count passes or rows, and so differ where a batch is split.
WHOLE_BATCH_LAYERS = [lambda: nn.BatchNorm1d(8), nn.Dropout, lambda: Constrained(8, 8)]

LOSSES = [
    nn.CrossEntropyLoss,
    lambda: nn.CrossEntropyLoss(torch.tensor([0.2, 1, 3, 0.5]), label_smoothing=0.1),
    lambda: nn.CrossEntropyLoss(ignore_index=1, reduction="sum"),
    lambda: lambda out, y: F.cross_entropy(out.tanh(), y, ignore_index=0),
]
WHOLE_BATCH_LOSSES = [
    lambda: lambda out, y: F.cross_entropy(out, y) + (out @ out.T).logsumexp(1).mean(),
    lambda: lambda out, y: {"fit": F.cross_entropy(out, y), "spread": -out.std(0).mean()},
]

OPTIMIZERS = [
    lambda params: optim.SGD(params, 0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
    lambda params: optim.AdamW(params, 0.01, eps=1e-3, weight_decay=0.3),
    lambda params: optim.RMSprop(params, 0.003, eps=1e-2, momentum=0.5),
    lambda params: optim.Adagrad(params, 0.03, eps=1e-2),
]

SCHEDULERS = [
    lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
    lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4)),
]


def switch_layers(model, optimizers):
    for layer in model:
        layer.is_on = not getattr(layer, "is_on", False)


EDITS = [
    switch_layers,
    lambda model, _: model[0].requires_grad_(not model[0].weight.requires_grad),
    lambda model, _: model[-1].weight.data.clamp_(-0.2, 0.2),
    lambda model, _: nn.init.zeros_(model[0].bias),
    lambda model, _: setattr(model[-1].bias, "data", model[-1].bias.data + 0.1),
    lambda model, _: model[-1].weight.register_hook(lambda grad: grad * 0.5),
    lambda model, _: model[0].register_forward_hook(lambda _, __, out: out * 0.9),
    lambda _, optimizers: optimizers[0].param_groups[0].update(weight_decay=0.2),
]


class WithLoss(nn.Module):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, x, y):
        return self.loss(self.net(x), y)


@pytest.mark.parametrize("seed", range(60))
def test_fit_equals_the_hand_written_loop(seed):
    draw = random.Random(seed)
    devices, accumulate, clip = (
        draw.choice([1, 1, 2, 3]),
        draw.choice([1, 1, 2]),
        draw.choice([None, 0.5]),
    )
    kinds = LAYERS + WHOLE_BATCH_LAYERS * (devices == accumulate == 1)
    middle = [make() for make in draw.choices(kinds, k=draw.randrange(4))]
    first = nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, 4))
    make_loss = draw.choice(LOSSES + WHOLE_BATCH_LOSSES * (accumulate == 1))
    is_models_own = make_loss in LOSSES and draw.random() < 0.3
    make_optimizers = draw.choices(OPTIMIZERS, k=draw.choice([1, 2]))
    make_scheduler = draw.choice([None, *SCHEDULERS])
    edits = {draw.randrange(1, STEPS): draw.choice(EDITS) for _ in range(draw.randrange(4))}
    batches = vectors(STEPS, rows=draw.randrange(9, 14), seed=seed)

    def set_up():
        torch.manual_seed(seed)
        model, count = copy.deepcopy(first), len(make_optimizers)
        optimizers = [
            make([*model.parameters()][i::count]) for i, make in enumerate(make_optimizers)
        ]
        schedules = [make_scheduler(each) for each in optimizers] if make_scheduler else []
        return model, optimizers, schedules, lambda n: n in edits and edits[n](model, optimizers)

    expected, optimizers, schedules, edit = set_up()
    for step, (x, y) in enumerate(batches, 1):
        expected.zero_grad()
        loss = make_loss()(expected(x), y)
        (sum(loss.values()) if isinstance(loss, dict) else loss).backward()
        if clip:
            nn.utils.clip_grad_norm_(expected.parameters(), clip)
        for each in (*optimizers, *schedules):
            each.step()
        edit(step)

    model, optimizers, schedules, edit = set_up()
    given = (WithLoss(model, make_loss()), "model") if is_models_own else (model, make_loss())
    pieces = [
        p for x, y in batches for p in zip(x.chunk(accumulate), y.chunk(accumulate), strict=True)
    ]
    mx.mod.Module(given[0], loss=given[1], context=cpus(devices)).fit(
        pieces,
        eval_metric="loss",
        optimizer=optimizers,
        optimizer_params={"lr_scheduler": schedules or None},
        accumulate=accumulate,
        clip_norm=clip,
        callbacks=[each_step(edit)],
        num_epoch=1,
    )
    assert_same_model(model, expected)
