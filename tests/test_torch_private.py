"""Training goes on, with the same results, when PyTorch takes a private name away."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch._dynamo
import torch._inductor
import torch.utils._python_dispatch
from torch import nn
from torch._dynamo.side_effects import SideEffects

import modtrain as mx
from modtrain import _torch_private
from modtrain.engine.torch.tuning import can_serve_any_gpu
from modtrain.errors import ModtrainWarning
from tests.models import assert_same_weights, batch, convnet, ready, samples, train, weights
from tests.modes import modes

pytestmark = pytest.mark.usefixtures("traced_early")

IMAGE = (3, 8, 8)
STEPS = [batch(*samples(8, IMAGE, seed)) for seed in range(4)]

EAGER = [
    *((torch, f"_foreach_{name}") for name in ("copy_", "lerp_", "mul_", "norm")),
    *((torch, name) for name in ("_fused_sgd_", "_fused_adam_", "_standard_gamma")),
    (torch.autograd, "Variable"),
    (torch.cuda, "_lazy_call"),
    *((torch.Tensor, n) for n in ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")),
    *((nn.Module, name) for name in ("_parameters", "_buffers", "_non_persistent_buffers_set")),
    (nn.modules.batchnorm, "_BatchNorm"),
    (torch._ops.OpOverload, "_op"),
]
GRAPHS = [
    (torch.utils._python_dispatch, "TorchDispatchMode"),
    (torch._ops.OpOverload, "_schema"),
    (torch._C, "_storage_Use_Count"),
    (torch._dynamo, "run"),
    (SideEffects, "_get_modified_vars"),
]


@pytest.fixture
def take_away(monkeypatch):
    """From modtrain, whichever of its files asks. PyTorch's public functions still need theirs."""

    def hide(owner, name):
        if isinstance(owner, ModuleType):
            monkeypatch.setattr(owner, "__class__", type("Hiding", (type(owner),), {}))
            owner = type(owner)
        find = owner.__getattribute__

        def look_up(self, key):
            if key == name and caller().startswith("modtrain"):
                raise AttributeError(key)
            return find(self, key)

        monkeypatch.setattr(owner, "__getattribute__", look_up)

    return hide


def caller():
    frame = sys._getframe(1)
    while frame.f_code.co_name == "look_up":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(72, 4), nn.BatchNorm1d(4)
    model = nn.Sequential(*layers)
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    return model


def results(compile):
    found = []
    for optimizer in ("sgd", "adam", "lars"):
        module = ready(convnet(batch_norm=True), (8, *IMAGE), compile=compile, optimizer=optimizer)
        found.append(weights(train(module, STEPS)))

    module = mx.mod.Module(model := network(), loss=nn.CrossEntropyLoss(), compile=compile)
    module.fit([*STEPS, batch(*samples(1, IMAGE))], num_epoch=1)
    with torch.no_grad():
        model[2].weight.mul_(2)
    found.append(weights(train(module, STEPS)))
    assert all(isinstance(each, nn.Parameter) for each in (model[0].weight, model[2].bias))

    mx.random.seed(0)
    return [*found, {"gamma": mx.nd.random.gamma(2, 3, shape=(5,)).asnumpy()}]


@pytest.fixture(scope="module")
def expected():
    return results(compile=False)


@pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
@pytest.mark.parametrize(
    ("gone", "compile"),
    [*(([each], "auto") for each in EAGER), (EAGER + GRAPHS, False)],
    ids=[*(name for _, name in EAGER), "all"],
)
def test_an_eager_step_needs_none(gone, compile, expected, take_away):
    for owner, name in gone:
        take_away(owner, name)
    for ours, theirs in zip(results(compile), expected, strict=True):
        assert_same_weights(ours, theirs, 1e-4)


@pytest.mark.parametrize(("owner", "name"), GRAPHS, ids=[name for _, name in GRAPHS])
@pytest.mark.model_graphs
def test_without_what_graphs_need_it_warns_and_stays_eager(owner, name, take_away):
    take_away(owner, name)
    with pytest.warns(ModtrainWarning, match=f"without CPU graphs.*{name}"):
        module = train(ready(network(), (8, *IMAGE), loss="cross_entropy"), STEPS)
    assert modes(module)[0].name == "eager"


def test_without_inductors_own_entry_each_gpu_compiles_for_itself(take_away):
    take_away(torch._inductor, "compile")
    assert _torch_private.inductor() is None and not can_serve_any_gpu()


def test_no_other_file_names_one():
    root, private = (
        Path(mx.__file__).parent,
        re.compile(r"(?<!\w)(torch|nn|jax)(\.\w+)*\._[a-zA-Z]"),
    )
    files = set(root.rglob("*.py"))
    found = {path.name for path in files if private.search(path.read_text())}
    assert found == {"_torch_private.py", "_cuda.py"}
