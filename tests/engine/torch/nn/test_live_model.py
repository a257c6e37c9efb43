"""The user's model is the one that trains: what is done to it counts, and it is always current."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import modtrain as mx
from modtrain.errors import ModtrainError, ModtrainWarning, ParameterError, ShapeError
from tests import gpus
from tests.models import cpus
from tests.networks import (
    Convnet,
    assert_same_model,
    classify,
    each_step,
    fit_on,
    mlp,
    own_loop,
    sgd,
    vectors,
)

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
on_devices = pytest.mark.parametrize("devices", [1, 2])

BATCHES = vectors(8)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.5)


def snapshot(model, of=lambda param: param):
    return torch.cat([of(param).detach().flatten().cpu() for param in model.parameters()])


@on_devices
@pytest.mark.parametrize("optimizer", [sgd, "named"])
def test_a_callback_sees_each_steps_weights_and_gradients(devices, optimizer):
    def noting(model, seen):
        return lambda _: seen.append([snapshot(model), snapshot(model, lambda param: param.grad)])

    expected, wanted, found = copy.deepcopy(model := mlp()), [], []
    own_loop(expected, BATCHES, classify, after_step=noting(expected, wanted))
    named = {
        "optimizer": "sgd",
        "optimizer_params": {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01},
    }
    settings = named if optimizer == "named" else {}
    fit_on(devices, model, BATCHES, callbacks=[each_step(noting(model, found))], **settings)
    torch.testing.assert_close(found, wanted)


def test_the_model_has_its_own_memory_and_layout_throughout_and_no_gradients_after():
    model, seen = Convnet(), []
    before = model.state_dict()
    look = each_step(lambda _: seen.append(nn.utils.parameters_to_vector(model.parameters())))
    fit_on(2, model, [(torch.randn(6, 3, 8, 8), torch.arange(6) % 4)] * 5, callbacks=[look])
    assert torch.equal(seen[-1].cpu(), snapshot(model))
    for name, param in model.named_parameters():
        assert param.is_cpu and param.is_contiguous() and param.grad is None
        assert param.data_ptr() == before[name].data_ptr()


@on_devices
def test_the_users_optimizer_goes_on_before_and_after_fit(devices):
    expected = copy.deepcopy(model := mlp())
    own_loop(expected, BATCHES * 3, classify, [adamw(expected.parameters())])
    own_loop(model, BATCHES, classify, [optimizer := adamw(model.parameters())])
    fit_on(devices, model, BATCHES, optimizer=optimizer)
    own_loop(model, BATCHES, classify, [optimizer])
    assert_same_model(model, expected)


@on_devices
def test_a_script_that_steps_by_hand_finds_its_model_current_and_in_its_place(devices):
    expected = copy.deepcopy(model := mlp().eval())
    module = mx.mod.Module(model, loss="cross_entropy", context=cpus(devices))
    module.bind([("data", (7, 6))], [("softmax_label", (7,))])
    module.init_optimizer(optimizer=sgd)
    optimizers = [sgd(expected.parameters())]
    for batch in BATCHES:
        module.forward(batch)
        module.get_outputs()
        module.backward()
        module.update()
        own_loop(expected, [batch], classify, optimizers)
        for each in (model, expected):
            each[0].weight.data.mul_(0.9)
        torch.testing.assert_close(model(batch[0]), expected(batch[0]))
        assert not model.training


def test_within_averaged_the_model_is_the_average():
    model, seen = mlp(), []
    module = fit_on(
        2, model, BATCHES, ema=0.5, callbacks=[each_step(lambda _: seen.append(snapshot(model)))]
    )
    shares = 0.5 ** torch.arange(len(seen)).flip(0)
    with module.averaged():
        torch.testing.assert_close(snapshot(model), shares @ torch.stack(seen) / shares.sum())
    assert torch.equal(snapshot(model), seen[-1])


def test_load_params_reaches_the_model_at_once_or_not_at_all(tmp_path):
    trained, path = mlp(nn.BatchNorm1d(8)), tmp_path / "weights.safetensors"
    fit_on(1, trained, BATCHES)
    save_file(trained.state_dict(), path)
    module = mx.mod.Module(model := mlp(nn.BatchNorm1d(8)))
    module.load_params(path)
    assert_same_model(model, trained, 0)
    assert module.get_params()[1]["2.num_batches_tracked"].asscalar() == len(BATCHES)
    found = torch.from_numpy(module.predict(BATCHES[:1]).asnumpy())
    torch.testing.assert_close(found, trained.eval()(BATCHES[0][0]))

    for other, error in [
        (mlp(nn.BatchNorm1d(8), outputs=3), ShapeError),
        (mlp(nn.BatchNorm1d(8), nn.Tanh()), ParameterError),
    ]:
        before = copy.deepcopy(other)
        with pytest.raises(error):
            mx.mod.Module(other).load_params(path)
        assert_same_model(other, before, 0)
    mx.mod.Module(other := mlp(nn.BatchNorm1d(8), outputs=3)).load_params(
        path, drop_last_layer=True
    )
    assert torch.equal(other[0].weight, trained[0].weight)


def test_a_tied_parameter_loads_under_any_of_its_names(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
    model[1].weight = model[0].weight
    save_file({"1.weight": torch.ones(4, 3)}, tmp_path / "tied.safetensors")
    mx.mod.Module(model).load_params(tmp_path / "tied.safetensors")
    assert (model[0].weight == 1).all()


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        self.bias.data.mul_(0.9)
        return super().forward(x)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(8))
        self.register_buffer("later", None)

    def forward(self, x):
        return x * self.mask if self.later is None else x * self.later


def thaw(model, step):
    model[0].requires_grad_(step >= 5)


def hook_gradients(model, step):
    if step == 4:
        model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        model[0].bias.register_post_accumulate_grad_hook(
            lambda param: param.grad.sign_() is None or None
        )


def set_mask(model, step):
    model[2].mask.data[step % 8] = 0
    if step == 6:
        model[2].later = torch.arange(8.0).to(model[2].mask.device)


def reload(model, step):
    if step == 5:
        model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()})


@on_devices
@pytest.mark.parametrize("optimizer", [sgd, adamw])
@pytest.mark.parametrize(
    ("middle", "edit"),
    [
        (nn.Identity, thaw),
        (nn.Identity, hook_gradients),
        (nn.Identity, reload),
        (Masked, set_mask),
        (lambda: Constrained(8, 8), lambda *_: None),
    ],
)
def test_what_a_script_does_to_the_model_counts_on_every_device(devices, optimizer, middle, edit):
    expected = copy.deepcopy(model := mlp(middle()))
    for each in (model, expected):
        edit(each, 0)
    own_loop(
        expected, BATCHES, classify, [optimizer(expected.parameters())], lambda n: edit(expected, n)
    )
    fit_on(
        devices,
        model,
        BATCHES,
        optimizer=optimizer,
        callbacks=[each_step(lambda n: edit(model, n))],
    )
    assert_same_model(model, expected)


class Experts(nn.Module):
    """Rows with a large first value go to a layer that other batches and shards do not use."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.never = (nn.Linear(6, 4) for _ in range(3))

    def forward(self, x):
        is_rare = x[:, :1] > 1.2
        return torch.where(is_rare, self.rare(x), self.usual(x)) if is_rare.any() else self.usual(x)


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_a_parameter_that_a_step_does_not_use_has_no_gradient(devices, accumulate):
    batches = vectors(12, rows=4)
    assert 0 < sum(bool((x[:, 0] > 1.2).any()) for x, _ in batches) < 9
    expected, lacking = copy.deepcopy(model := Experts()), []
    steps = [
        list(map(torch.cat, zip(*batches[at : at + accumulate], strict=True)))
        for at in range(0, 12, accumulate)
    ]
    own_loop(expected, steps, classify, [adamw(expected.parameters())])
    look = each_step(lambda _: lacking.append(model.never.weight.grad is None))
    fit_on(devices, model, batches, optimizer=adamw, accumulate=accumulate, callbacks=[look])
    assert_same_model(model, expected)
    assert all(lacking)


@pytest.mark.model_graphs
def test_a_named_optimizer_passes_over_it_too_and_a_graph_does():
    model = mlp()
    model[0].spare = nn.Parameter(torch.ones(3))
    module = fit_on(1, model, BATCHES, optimizer="sgd", optimizer_params={"wd": 0.5})
    assert module.execution_mode.name.endswith("_graph") and (model[0].spare == 1).all()


@on_devices
def test_gradients_written_through_grad_arrays_count(devices):
    class Halving(mx.mod.Module):
        def update(self):
            for arrays in self._exec_group.grad_arrays:
                for array in arrays:
                    array[:] = array * 0.5
            super().update()

    expected = copy.deepcopy(model := mlp())
    own_loop(expected, BATCHES, lambda *given: classify(*given) / 2)
    Halving(model, loss="cross_entropy", context=cpus(devices)).fit(
        BATCHES, optimizer=sgd, num_epoch=1
    )
    assert_same_model(model, expected)


@on_devices
def test_with_grad_req_add_gradients_add_up_until_they_are_zeroed(devices):
    expected = copy.deepcopy(model := mlp())
    module = mx.mod.Module(model, loss="cross_entropy", context=cpus(devices))
    module.bind([("data", (7, 6))], [("softmax_label", (7,))], grad_req="add")
    for batch in BATCHES:
        module.forward_backward(batch)
        classify(expected, batch).backward()
    for arrays, param in zip(module._exec_group.grad_arrays, expected.parameters(), strict=True):
        total = sum(torch.from_numpy(array.asnumpy()) for array in arrays)
        torch.testing.assert_close(total, param.grad)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 256).bfloat16().requires_grad_(False)
        self.down, self.up = nn.Linear(6, 2), nn.Linear(2, 256)

    def forward(self, x):
        return self.base(x.bfloat16()).float() + self.up(self.down(x))


@on_devices
def test_frozen_weights_keep_their_type_in_training_and_in_a_checkpoint(devices, tmp_path):
    expected, seen = copy.deepcopy(model := Adapted()), set()
    own_loop(expected, BATCHES, classify)
    look = each_step(lambda _: seen.add((model.base.weight.dtype, model.base.weight.grad)))
    module = fit_on(
        devices, model, BATCHES, ema=0.5, callbacks=[look, mx.callback.Checkpoint(tmp_path)]
    )
    assert_same_model(model, expected)
    assert (
        seen == {(torch.bfloat16, None)} and module._exec_group.grad_arrays[0] == [None] * devices
    )
    saved = load_file(tmp_path / "step-00000008.safetensors")
    assert [(n, t.dtype) for n, t in saved.items() if "base.weight" in n] == [
        ("arg/base.weight", torch.bfloat16)
    ]


def test_a_half_models_float32_weights_and_optimizer_state_outlast_a_call():
    twice = copy.deepcopy(once := mlp().bfloat16())
    fit_on(1, once, BATCHES, optimizer=adamw, num_epoch=2)
    fit_on(1, twice, BATCHES, optimizer=adamw).fit(BATCHES, num_epoch=1)
    assert_same_model(twice, once, 0)


@on_devices
def test_a_penalty_on_kept_weights_and_reentrant_checkpointing_work(devices):
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(
                super().forward, x, use_reentrant=self.training
            )

    def penalised(model):
        kept = [model[0].weight]
        return lambda out, y: F.cross_entropy(out, y) + kept[0].square().sum()

    expected = copy.deepcopy(model := mlp(Checkpointed(8, 8)))
    own_loop(expected, BATCHES, lambda own, batch: penalised(own)(own(batch[0]), batch[1]))
    fit_on(devices, model, BATCHES, penalised(model))
    assert_same_model(model, expected)


def test_a_module_bound_to_anothers_weights_gives_them_to_its_own_model():
    trained = fit_on(2, model := mlp(nn.BatchNorm1d(8)), BATCHES)
    other = mx.mod.Module(twin := mlp(nn.BatchNorm1d(8)), context=cpus(2))
    other.bind([("data", (7, 6))], for_training=False, shared_module=trained)
    found = torch.from_numpy(other.predict(BATCHES[:1]).asnumpy())
    torch.testing.assert_close(found, model.eval()(BATCHES[0][0]))
    assert_same_model(twin, model, 0)


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[2].eval()
        return self


def test_an_override_of_train_runs():
    model = FrozenNorm(*mlp(nn.BatchNorm1d(8)))
    fit_on(2, model, BATCHES, eval_data=BATCHES, num_epoch=2)
    assert not model[2].running_mean.any()


@pytest.mark.parametrize("root_trains", [True, False])
def test_mixed_modes_are_kept_with_one_warning(root_trains):
    model = mlp(nn.BatchNorm1d(8), nn.BatchNorm1d(8)).train(root_trains)
    model[2].eval(), model[3].train()
    before = [layer.training for layer in model.modules()]
    with pytest.warns(ModtrainWarning, match="stays in eval mode.*model.train") as said:
        fit_on(2, model, BATCHES, eval_data=BATCHES, num_epoch=2)
    assert len(said) == 1 and [layer.training for layer in model.modules()] == before
    assert not model[2].running_mean.any() and model[3].running_mean.any()


def test_a_frozen_layer_stays_in_eval_mode_without_a_word():
    model = mlp(nn.BatchNorm1d(8).eval().requires_grad_(False))
    fit_on(1, model, BATCHES)
    assert not model[2].running_mean.any()


def test_a_callback_that_leaves_the_model_in_eval_mode_does_not_stop_its_training():
    model = mlp(nn.BatchNorm1d(8))
    fit_on(1, model, BATCHES, callbacks=[each_step(lambda _: model.eval())])
    assert model[2].num_batches_tracked == len(BATCHES)


def test_an_error_in_the_model_keeps_its_class_and_names_the_device_and_the_shard():
    class Picky(nn.Linear):
        def forward(self, x):
            if len(x) == 3 and x.std() > 0:
                raise self.error
            return super().forward(x)

    model = Picky(6, 4)
    model.error = KeyError("three")
    place = rf"on {gpus.context(1).device_type}\(\d\), whose shard has 'data' of shape \(3, 6\)"
    with pytest.raises(KeyError, match=f"(?s)three.*{place}") as raised:
        fit_on(2, model, BATCHES)
    assert isinstance(raised.value, ModtrainError) and raised.value.args == ("three",)

    model.error = type("Pruned", (Exception,), {})()
    with pytest.raises(type(model.error), match=place) as raised:
        fit_on(2, model, BATCHES)
    assert raised.value is model.error


def test_a_squeeze_that_takes_the_batch_axis_of_a_lone_row_does_no_harm():
    class Pooled(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, :, None].squeeze())

    expected, batches = copy.deepcopy(model := Pooled(6, 4)), vectors(rows=3)
    own_loop(expected, batches, classify)
    assert fit_on(2, model, batches).predict(batches).shape == (12, 4)
    assert_same_model(model, expected)


@pytest.mark.cpu_only(reason="it names the devices")
@pytest.mark.parametrize("context", ["cpu", "auto", torch.device("cpu"), ["cpu:0", "cpu:1"]])
def test_a_context_may_be_named_as_in_pytorch(context):
    module = mx.mod.Module(mlp(), context=context)
    is_auto = context == "auto" and mx.num_gpus()
    wanted = (
        [mx.gpu(i) for i in range(mx.num_gpus())]
        if is_auto
        else cpus(1 + isinstance(context, list))
    )
    assert module._context == wanted


@pytest.mark.gpu(count=2)
def test_auto_is_every_gpu_and_a_model_on_one_stays_there():
    assert mx.mod.Module(mlp(), context="auto")._context == list(map(mx.gpu, range(mx.num_gpus())))
    expected = copy.deepcopy(model := mlp())
    own_loop(expected, BATCHES, classify)
    mx.mod.Module(model.to("cuda:0"), loss="cross_entropy", context="cuda:1").fit(
        BATCHES, optimizer=sgd, num_epoch=1
    )
    assert {str(param.device) for param in model.parameters()} == {"cuda:0"}
    assert_same_model(model.cpu(), expected)


def test_what_a_run_has_thawed_stays_so_after_a_resume(tmp_path):
    def fit(model, folder, epochs):
        model[0].requires_grad_(False)
        thaw = each_step(lambda step: step == 2 and model[0].requires_grad_(True))
        source = mx.io.NDArrayIter(*vectors(1, rows=20)[0], 5)
        fit_on(2, model, source, num_epoch=epochs, callbacks=[thaw, mx.callback.Checkpoint(folder)])
        return model

    start = mlp()
    fit(copy.deepcopy(start), tmp_path / "broken", 1)
    assert_same_model(fit(mlp(), tmp_path / "broken", 2), fit(start, tmp_path / "whole", 2), 0)


def test_the_rows_that_an_embedding_renormalises_on_any_device_count():
    batches = [(torch.randint(20, (7,)), y) for _, y in vectors()]
    own_loop(expected := copy.deepcopy(model := nn.Embedding(20, 4, max_norm=1)), batches, classify)
    fit_on(2, model, batches)
    assert_same_model(model, expected)
