"""Whatever a script does to its model between steps, a graph gives what the model's Python does."""

import copy
import functools
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modtrain as mx
from modtrain.engine.torch.runners import policy
from tests import gpus
from tests.models import samples
from tests.networks import assert_same_model
from tests.runs import Killed, dies_at

pytestmark = [
    pytest.mark.model_graphs,
    pytest.mark.filterwarnings(
        "error::modtrain.errors.ModtrainWarning", "ignore:a list cannot be put back"
    ),
]

STEPS = [(x, y.astype(np.int64)) for x, y in (samples(8, seed=seed) for seed in range(60))]


@torch.library.custom_op("modtrain_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda context, grad: 2 * grad)

SCRIPT = """
GAIN, SHIFT, TABLE, SETTINGS = 1.0, torch.zeros(8, device=device), [1.0], {"slope": 0.1}
OFFSET, SIZES = torch.tensor(0.0), torch.ones(8, device=device)

def activate(x, scale=1.0):
    return F.leaky_relu(x, SETTINGS["slope"]) * scale

class Config:
    residual = False

    def gain(self):
        return GAIN + self.floor()

    @classmethod
    def floor(cls):
        return 0.0

class Through(nn.Module):
    def forward(self, x):
        return x

class Balanced(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad / SIZES.mul_(0.9).add_(grad.abs().mean(0))

def constrain(x):
    net.last.weight.data = net.last.weight.data.clamp(-0.2, 0.2)
    return x

def with_fallback(x):
    try:
        return x * torch.linalg.cholesky(x[:1, :1]).detach()
    except torch.linalg.LinAlgError:
        return x

def hooked(x):
    x.register_hook(torch.neg)
    return x

class Net(nn.Module):
    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)
        self.extra, self.last = Through(), nn.Linear(8, 4)
        self.register_buffer("mask", None, persistent=False)
        self.config = Config()

    def forward(self, x):
        hidden = activate(self.norm(self.first(x))) * self.config.gain() * TABLE[0]
        hidden = hidden + SHIFT + OFFSET
        hidden = hidden if self.mask is None else hidden * self.mask
        hidden = hidden + F.softplus(hidden) if self.config.residual else hidden
        return self.head(self.extra(self.drop(hidden)))

    def head(self, x):
        return self.last(x) / self.temperature

def make_loss():
    penalty = 0.0

    def loss(out, y):
        main = criterion(out, y)
        return {"loss": main + penalty * out.square().mean(), "main": main, "beta": net.beta}

    def set_penalty(value):
        nonlocal penalty
        penalty = value

    return loss, set_penalty

net, criterion, (loss, set_penalty) = Net().to(device), nn.CrossEntropyLoss(), make_loss()
net.beta, kept = 0.0, []
"""

# `v` is a number from 0.1 to 0.9. After each of these, the step is a graph again.
EDITS = [
    "net.drop.p = v",
    "net.norm.momentum = v",
    "net.norm.eps = v",
    "net.norm.eval().requires_grad_(False)",
    "net.norm.running_mean = net.norm.running_mean + v",
    "net.norm.running_var.mul_(v)",
    "net.first.weight.requires_grad_(False)",
    "net.last.weight.data = net.last.weight.data * v",
    "net.last.bias = nn.Parameter(torch.full((4,), v, device=device))",
    "net.mask = (torch.arange(8.0, device=device) % 2) + v",
    "net.temperature = v",
    "net.beta = v",
    "net.config.residual = True",
    "net.extra = nn.Hardtanh(-v, v)",
    "net.extra.forward = torch.sin",
    "net.first.register_forward_hook(lambda layer, given, out, v=v: out * v)",
    "net.last.register_forward_pre_hook(lambda layer, given: given[0].tanh())",
    "Net.temperature = v",
    "Net.head = lambda self, x: self.last(x.cos())",
    "Net.forward = lambda self, x: self.last(self.norm(self.first(x)))",
    "Config.gain = lambda self: 0.5",
    "Config.floor = classmethod(lambda cls: 0.5)",
    "Through.__call__ = lambda self, x: x.sin()",
    "criterion.weight = torch.tensor([9.0, 1, 1, v], device=device)",
    "criterion.label_smoothing = v",
    "criterion = nn.MultiMarginLoss()",
    "set_penalty(v)",
    "GAIN = v",
    "SHIFT = torch.full((8,), v, device=device)",
    "SHIFT += v",
    "OFFSET += v",
    "TABLE[0] = v",
    "SETTINGS['slope'] = v",
    "activate.__defaults__ = (v,)",
    "activate.__code__ = (lambda x, scale: x.sin()).__code__",
    "activate = torch.tanh",
    "kept.append(net.last.weight.grad)",
    "kept.append(net.first.bias.grad[:2])",
]

# After these it is not.
UNTRACEABLE = {
    "net.last.weight.register_hook(lambda grad: grad * 0.5)": "gradient hook",
    "net.last.register_full_backward_hook(lambda _, given, out: (given[0] * 2,))": "cannot trace",
    "net.norm.register_forward_hook(lambda *given: kept.append(given[2].detach()))": "a list",
    "net.extra.forward = lambda x: x * random.uniform(0, 1)": "Python's generator",
    "net.extra.forward = lambda x: x * np.random.rand()": "cannot trace",
    "net.extra.forward = lambda x: x if x.sum() > 0 else -x": "cannot trace <lambda>",
    "net.extra.forward = lambda x: x + x.nonzero().sum() / 999": "depends on values",
    "net.extra.forward = lambda x: setattr(net, 'beta', net.beta + 1) or x / net.beta": "'beta'",
    "net.extra.forward = lambda x, f=cache(lambda: torch.rand(())): x * f()": "lru_cache",
    "SHIFT.requires_grad_(); kept.append(SHIFT)": "requires a gradient",
    "net.extra.forward = constrain": ".data",
    "net.extra.forward = lambda x: doubled(x)": "no guard",
    "net.extra.forward = lambda x: torch.distributions.Normal(x, 0.1).rsample()": "cannot trace",
}


class Script(mx.callback.Callback):
    """Runs `SCRIPT`, and after some steps an edit. A resumed run makes up for those before it."""

    def __init__(self, edits):
        torch.manual_seed(0)
        self.names = dict(globals(), device=gpus.device(), cache=functools.cache)
        del self.names["__name__"]  # Or Dynamo would look for the script's globals in this module.
        exec(SCRIPT, self.names)
        self.edits, self.modes = edits, {}

    def on_start(self, run):
        for step in (step for step in self.edits if step <= run.step):
            self.edit(step)

    def on_step(self, run):
        self.modes[run.step] = run.module.execution_mode
        if run.step in self.edits:
            self.edit(run.step)

    def edit(self, step):
        self.names["v"] = round(random.Random(step).uniform(0.1, 0.9), 2)
        exec(self.edits[step], self.names)

    def fit(self, steps, *callbacks, **options):
        mx.random.seed(1), random.seed(2), np.random.seed(3)
        module = mx.mod.Module(self.names["net"], loss=self.names["loss"], **options)
        settings = {"learning_rate": 0.05, "momentum": 0.5}
        self.history = module.fit(
            STEPS[:steps], num_epoch=1, optimizer_params=settings, callbacks=[self, *callbacks]
        )
        return self

    def was_a_graph(self, step):
        return self.modes[step].name.endswith("_graph")


def assert_same_runs(edits, steps):
    fast, plain = (Script(edits).fit(steps, compile=compile) for compile in ("auto", False))
    # A GPU's graph has the rate as a float32, and rounds its product otherwise.
    tolerance = 1e-5 * (gpus.device().type == "cuda")
    assert_same_model(fast.names["net"], plain.names["net"], tolerance)
    assert fast.history[0] == pytest.approx(plain.history[0], rel=tolerance, abs=0)
    kept = [[t.grad if t.requires_grad else t for t in run.names["kept"]] for run in (fast, plain)]
    torch.testing.assert_close(*kept, rtol=0, atol=tolerance)
    return fast


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_applies_to_the_next_step_which_is_a_graph_again(edit):
    run = assert_same_runs({5: edit}, 9)
    assert all(map(run.was_a_graph, range(3, 10))), run.modes


@pytest.mark.parametrize("edit", UNTRACEABLE)
def test_python_that_a_graph_would_leave_out_runs_at_every_step(edit):
    run = assert_same_runs({5: edit}, 9)
    assert run.was_a_graph(5) and not any(map(run.was_a_graph, range(6, 10)))
    assert UNTRACEABLE[edit] in run.modes[9].reason


@pytest.mark.parametrize(
    "function",
    [
        "Balanced.apply",
        "hooked",
        "lambda x: torch.cat(x.tensor_split(x.argmax(1)[:1].cpu())[::-1])",
    ],
)
def test_what_only_some_versions_of_pytorch_trace_applies(function):
    assert assert_same_runs({5: f"net.extra.forward = {function}"}, 9).was_a_graph(5)


ALIKE_ON_GPUS = pytest.mark.cpu_only("the other seeds show the same on a GPU")


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=ALIKE_ON_GPUS) for n in range(2, 6))]
)
def test_any_edits_at_any_steps(seed):
    draw = random.Random(seed)
    edits = {step: draw.choice(EDITS) for step in draw.sample(range(4, 30), 4)}
    edits[draw.randrange(50, 58)] = draw.choice([*UNTRACEABLE])
    run = assert_same_runs(edits, 60)
    assert run.was_a_graph(min(edits)) and run.was_a_graph(min(edits) + 1)


@pytest.mark.cpu_only(reason="on a GPU each of these waits, and so rules a graph out")
@pytest.mark.parametrize(
    ("function", "is_graph"),
    [
        ("with_fallback", False),
        ("lambda x: x * torch.Tensor([1.0]).add_(x.detach().mean())", True),
        ("lambda x: x * torch.asarray([1.0]).add_(x.detach().mean())", True),
    ],
)
def test_what_the_model_makes_or_catches_is_new_in_each_step(function, is_graph):
    assert assert_same_runs({2: f"net.extra.forward = {function}"}, 12).was_a_graph(12) == is_graph


def test_a_copied_tensor_that_becomes_a_view_of_a_written_one_applies():
    edits = dict.fromkeys((4, 5), "SHIFT = torch.rand(8, device=device)")
    assert_same_runs(edits | {7: "SHIFT = net.norm.running_mean[:]"}, 10)


def test_the_callers_hooks_on_saved_tensors_apply():
    hooks = "torch.autograd.graph.saved_tensors_hooks(lambda t: t.round(decimals=1) "
    hooks += "if t.is_floating_point() else t, lambda t: t)"
    run = assert_same_runs({4: f"(hooks := {hooks}).__enter__()", 7: "hooks.__exit__()"}, 9)
    assert [step for step in run.modes if run.was_a_graph(step)] == [3, 4, 8, 9]


def test_distributions_are_still_checked_after_a_trace():
    assert Script({}).fit(4).was_a_graph(4)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


@pytest.mark.parametrize("compile", ["auto", False])
def test_between_the_passes_a_hook_applies_and_a_write_to_a_saved_weight_raises(compile):
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4)).to(gpus.device())
    module = mx.mod.Module(model, loss="cross_entropy", compile=compile)
    module.fit(STEPS[:4], num_epoch=1)
    module.forward(STEPS[4], is_train=True)
    assert module.execution_mode.name.endswith("_graph") == bool(compile)
    nn.init.zeros_(model[1].bias)  # No gradient depends on that.
    with model[0].weight.register_hook(torch.ones_like):
        module.backward()
    assert model[0].weight.grad.eq(1).all()
    module.forward(STEPS[5], is_train=True)
    nn.init.zeros_(model[1].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        module.backward()


def test_a_hook_on_all_layers_applies():
    edit = "kept = []; handle = nn.modules.module.register_module_forward_hook(lambda *a: a[2] / 2)"
    assert_same_runs({4: edit, 7: "handle.remove()"}, 9)


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [(F, "leaky_relu", lambda x, _: x.sin()), (nn.Dropout, "forward", lambda _, x: x.cos())],
)
def test_a_patch_of_pytorch_applies(owner, name, other, monkeypatch):
    def run(compile):
        with monkeypatch.context() as patch:
            script = Script({5: "patch()"})
            script.names["patch"] = lambda: patch.setattr(owner, name, other)
            return script.fit(8, compile=compile).names["net"]

    assert_same_model(run("auto"), run(False))


@pytest.mark.parametrize(
    "edit",
    [
        "SHIFT = torch.rand(8, device=device)",
        "kept.append(net.last.bias.data); net.last.bias.data = kept[-1] / 2",
    ],
)
def test_a_tensor_that_is_replaced_at_every_step_keeps_its_graph(edit):
    run = assert_same_runs(dict.fromkeys(range(4, 12), edit), 12)
    assert all(map(run.was_a_graph, range(3, 13)))


def test_a_model_that_keeps_changing_is_traced_ever_more_seldom():
    run = assert_same_runs(dict.fromkeys(range(4, 60), "GAIN = v"), 60)
    assert [step for step in run.modes if run.was_a_graph(step)] == [3, 4, 5, 26]
    assert run.modes[60].reason == "the model's settings keep changing"


@pytest.mark.cpu_only(reason="the CPU's kernels are what rounds differently")
@pytest.mark.parametrize(
    "edit",
    ["net.drop.p = v", "net.temperature = 1.0; net.config.residual = v > 0.5", "net.beta = v"],
)
def test_a_run_with_edits_resumes_bit_for_bit(edit, tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "_WORTH_KERNELS", (0, 0))
    edits = dict.fromkeys((4, 6), edit)
    unbroken = Script(edits).fit(30)
    assert unbroken.modes[4].cpu_kernels and unbroken.modes[30].cpu_kernels
    for step in (5, 6, 7, 9):
        save = mx.callback.Checkpoint(tmp_path / str(step), every=1)
        with pytest.raises(Killed):
            Script(edits).fit(30, save, dies_at(step))
        resumed = Script(edits).fit(30, mx.callback.Checkpoint(tmp_path / str(step)))
        assert resumed.modes.items() <= unbroken.modes.items()
        assert_same_model(resumed.names["net"], unbroken.names["net"], 0)


class Caches(nn.Linear):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(6.0, device=x.device).cos()
        return super().forward(x * self.table)


def test_a_resumed_run_has_its_graph_at_once_though_the_model_has_yet_to_fill_a_cache(tmp_path):
    for steps in (5, 6):
        module = mx.mod.Module(Caches(6, 4), loss="cross_entropy")
        module.fit(STEPS, max_steps=steps, callbacks=[mx.callback.Checkpoint(tmp_path)])
        assert module.execution_mode.name.endswith("_graph")


class Checks(nn.Linear):
    def forward(self, x):
        torch._assert_async((x > -9).all(), "too low")
        return super().forward(x)


@pytest.mark.cpu_only(reason="on a GPU a failed assertion spoils the process")
def test_a_check_that_computes_nothing_still_raises():
    module = mx.mod.Module(Checks(6, 4), loss="cross_entropy")
    module.fit(STEPS[:4], num_epoch=1)
    assert module.execution_mode.name == "cpu_graph"
    with pytest.raises(RuntimeError, match="too low"):
        module.forward((STEPS[0][0] - 99, STEPS[0][1]))


def test_gradients_outlast_the_next_forward_pass_until_an_update_has_used_them():
    def run(model, compile):
        module = mx.mod.Module(model, loss="cross_entropy", compile=compile)
        module.fit(STEPS[:4], num_epoch=1)
        module.forward_backward(STEPS[4])
        module.forward(STEPS[5], is_train=True)
        module.update()
        return module

    layers = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)
    expected = copy.deepcopy(model := nn.Sequential(*layers).to(gpus.device()))
    assert run(model, "auto").execution_mode.name.endswith("_graph")
    run(expected, False)
    assert_same_model(model, expected)


def test_a_model_that_was_traced_is_freed():
    module = mx.mod.Module(model := nn.Linear(6, 4), loss="cross_entropy")
    module.fit(STEPS[:4], num_epoch=1)
    assert module.execution_mode.name.endswith("_graph")
    alive = weakref.ref(model), weakref.ref(model.weight.untyped_storage())
    del module, model
    gc.collect()
    assert [each() for each in alive] == [None, None]


class TakesADict(nn.Linear):
    def forward(self, values, scale, target):
        return F.cross_entropy(super().forward(values.mean(1)) * scale, target)


def test_a_batch_that_is_a_tree_has_a_graph_for_as_long_as_its_shapes_stay():
    def run(compile):
        torch.manual_seed(0)
        module, seen = mx.mod.Module(model := TakesADict(6, 4), loss="model", compile=compile), []
        batches = [
            {"values": torch.randn(8, length, 6), "scale": 2, "target": torch.randint(4, (8,))}
            for length in [3] * 6 + [5] + [3] * 4 + [7] * 4
        ]
        note = lambda _: seen.append(module.execution_mode.name.endswith("_graph"))  # noqa: E731
        module.fit(batches, num_epoch=1, eval_metric="loss", batch_end_callback=note)
        return model, [step for step, is_graph in enumerate(seen, 1) if is_graph]

    (model, graphed), (expected, _) = run("auto"), run(False)
    assert graphed == [5, 6, 10, 11, 14, 15]
    assert_same_model(model, expected)
