"""`mx.contrib.amp`, against the same work in float32."""

import numpy as np
import pytest

import modtrain as mx
from modtrain import _mixed_precision, autograd, gluon, nd
from modtrain.contrib import amp
from modtrain.errors import CallOrderError, UnsupportedError
from tests.gluon.networks import IMAGES, LABELS, convnet, ready
from tests.oracle import assert_alike, plain


@pytest.fixture(autouse=True)
def _float32_again(monkeypatch):
    monkeypatch.setattr(_mixed_precision, "precision", "float32")


def step(net, trainer, scale=1, clip=None):
    with autograd.record():
        loss = gluon.loss.SoftmaxCELoss()(net(nd.array(IMAGES)), nd.array(LABELS)) * scale
        if trainer._loss_scaler is None:
            loss.backward()
        else:
            with amp.scale_loss(loss, trainer) as scaled:
                autograd.backward(scaled)
            if clip:
                amp.unscale(trainer)
    if clip:
        gluon.utils.clip_global_norm([net[6].weight.grad()], clip)
    trainer.step(1)
    return loss


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_training_is_near_float32s_and_rounds_differently(dtype, hybridize):
    results = []
    for is_mixed in (False, True):
        net = ready(mx, convnet(mx))
        net.hybridize(hybridize)
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5})
        if is_mixed:
            amp.init(dtype)
            amp.init_trainer(trainer)
        results.append(plain([step(net, trainer, 0.01, clip=0.05) for _ in range(6)]))
    assert results[0][-1].mean() < 0.9 * results[0][0].mean()
    assert 1e-7 < np.abs(np.subtract(*results)).max() < 5e-4


def test_a_step_that_overflows_is_skipped_and_halves_the_scale():
    amp.init()
    net = ready(mx, convnet(mx))
    amp.init_trainer(trainer := gluon.Trainer(net.collect_params(), "sgd"))
    before, scales = net[6].weight.data().asnumpy(), []
    while (net[6].weight.data().asnumpy() == before).all():
        step(net, trainer, scale=4)
        scales.append(trainer._loss_scaler.loss_scale)
    assert scales[:2] == [2**15, 2**14]
    assert scales[-1] == scales[-2]
    assert np.isfinite(net[6].weight.data().asnumpy()).all()


def test_a_module_takes_the_precision():
    def predict(**options):
        return mx.mod.Module(ready(mx, convnet(mx)), **options).predict(IMAGES).asnumpy()

    exact, asked = predict(), predict(precision="bfloat16")
    amp.init("bfloat16")
    assert (predict() == asked).all()
    assert (asked != exact).any()


def test_a_converted_model_rounds_to_the_narrow_type_and_keeps_its_values():
    net = ready(mx, convnet(mx))
    expected = net(nd.array(IMAGES)).asnumpy()
    converted = amp.convert_hybrid_block(net, excluded_sym_names=["net_conv0_fwd"])
    found = converted(nd.array(IMAGES)).asnumpy()
    assert_alike(found, expected, 2e-3)
    assert (found == found.astype(np.float16)).all()
    graph = amp.convert_model(net(mx.sym.var("data")), {}, {}, fp32_ops=["Convolution"])[0]
    assert graph.tojson(remove_amp_cast=False).count('"op": "amp_cast"') == 8
    assert "amp_cast" not in graph.tojson()


def test_misuse_is_named():
    trainer = gluon.Trainer([], "sgd")
    with pytest.raises(CallOrderError, match=r"call amp.init\(\)"):
        amp.init_trainer(trainer)
    with pytest.raises(CallOrderError, match="init_trainer"):
        amp.unscale(trainer)
    with pytest.raises(UnsupportedError, match="autocast has its own"):
        amp.init(fp32_ops=["exp"])
    with pytest.raises(ValueError, match="'float16' or 'bfloat16'"):
        amp.init("int8")
