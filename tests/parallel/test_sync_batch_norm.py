"""With synchronised BatchNorm, a split gives what one device does with PyTorch's own kernel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import modtrain as mx
from modtrain.errors import ModtrainError, ShapeError, UnsupportedError
from tests import resnets
from tests.models import assert_same_weights, batch, convnet, cpus, ready, samples, train
from tests.networks import assert_same_model, classify, fit_on, mlp, own_loop, vectors

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

SYNCED = {"sync_batch_norm": True}


@pytest.mark.parametrize("kind", ["symbol", "torch", "converted"])
def test_resnet_20_on_uneven_and_empty_shards(kind):
    options = {} if kind == "converted" else SYNCED
    found = resnets.trained(kind, resnets.lists(slice(3)), cpus(3), **options)
    assert_same_weights(found, resnets.trained(kind, resnets.lists(None), mx.cpu()), 1e-4)
    assert "synchronised" in found.execution_mode.reason


def test_of_mxnets_layers_those_with_ndev_share():
    def statistics(devices, ndev):
        x = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="fc")
        x = mx.sym.contrib.SyncBatchNorm(x, ndev=ndev, fix_gamma=False, key="a", name="bn")
        module = ready(mx.sym.SoftmaxOutput(x, name="softmax"), (7, 6), devices, engine="torch")
        return train(module, [batch(*samples(7, seed=seed)) for seed in range(5)])

    assert_same_weights(statistics(2, 2), alone := statistics(1, 1))
    with pytest.raises(AssertionError):
        assert_same_weights(statistics(2, 1), alone, 1e-2)


class Remembers(nn.Sequential):
    """It keeps a value on itself from before its BatchNorm to after it."""

    def forward(self, x):
        self.kept = x[:, :4]
        return super().forward(x) * self.kept


class Recomputes(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Penalised(nn.Sequential):
    """Its output has a gradient in it, as a GAN's penalty does."""

    def forward(self, x):
        with torch.enable_grad():
            out = super().forward(x := x.detach().requires_grad_())
            return out + torch.autograd.grad(out.square().sum(), x, create_graph=True)[0][:, :4] / 9


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            lambda: mlp(nn.BatchNorm1d(8, momentum=None)),
            marks=pytest.mark.cpu_only("PyTorch reads its count of batches"),
        ),
        lambda: mlp(nn.BatchNorm1d(8, affine=False)),
        lambda: mlp(nn.BatchNorm1d(8, track_running_stats=False)),
        lambda: mlp(nn.BatchNorm1d(8), nn.BatchNorm1d(8).requires_grad_(False).eval()),
        lambda: Remembers(*mlp(nn.BatchNorm1d(8))),
        lambda: Recomputes(*mlp(nn.BatchNorm1d(8))),
        lambda: Penalised(*mlp(nn.BatchNorm1d(8))),
    ],
)
def test_a_model_trains_as_in_its_own_loop_even_with_a_row_on_a_device(make):
    own_loop(expected := copy.deepcopy(model := make()), batches := vectors(rows=5), classify)
    fit_on(3, model, batches, options=SYNCED)
    assert_same_model(model, expected)


def test_a_gathered_loss_goes_back_through_all_devices():
    def loss(out, y):
        return F.cross_entropy(out, y).sqrt()

    expected = copy.deepcopy(model := mlp(nn.SyncBatchNorm(8)))
    own_loop(expected, vectors(), lambda own, b: loss(own(b[0]), b[1]))
    fit_on(2, model, vectors(), loss)
    assert_same_model(model, expected)


@pytest.mark.model_zoo
def test_timms_layers_keep_their_activations():
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    plain = nn.Sequential(nn.Conv2d(3, 4, 3), BatchNormAct2d(4), nn.Flatten(), nn.Linear(16, 4))
    batches = [(torch.randn(5, 3, 4, 4), torch.randint(4, (5,))) for _ in range(3)]
    fit_on(2, model := convert_sync_batchnorm(copy.deepcopy(plain)), batches)
    own_loop(plain, batches, classify)
    assert_same_model(model, plain)


def test_a_device_that_skips_a_layer_or_fails_ends_the_step_and_not_the_module():
    class Moody(nn.Sequential):
        def forward(self, x):
            if len(x) == 5:
                raise KeyError("five")
            return x[:, :4] * self[0].bias[0] if len(x) == 6 else super().forward(x)

    module = ready(Moody(*mlp(nn.SyncBatchNorm(8))), (8, 6), 2, loss="cross_entropy")
    with pytest.raises(ShapeError, match="same synchronised BatchNorm"):
        module.forward(batch(*samples(13)))
    with pytest.raises(KeyError, match="five") as caught:
        module.forward([batch(*samples(4)), batch(*samples(5))])
    assert isinstance(caught.value, ModtrainError)
    assert train(module, [batch(*samples(8))]).get_outputs()[0].shape == (8, 4)


def test_an_engine_that_cannot_is_named(mxnet):
    with pytest.raises(UnsupportedError, match="not mxnet"):
        mx.mod.Module(convnet(batch_norm=True), engine="mxnet", sync_batch_norm=True)
    module = train(
        ready(convnet(mxnet, True), (6, 3, 8, 8), 2, **SYNCED),
        steps := [batch(*samples(6, (3, 8, 8)))] * 2,
    )
    assert_same_weights(module, train(ready(convnet(batch_norm=True), (6, 3, 8, 8)), steps))
