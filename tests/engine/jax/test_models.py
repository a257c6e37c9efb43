"""What Linen and NNX models bring with them: modes, random streams, variables and layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, serialization

import modtrain as mx
from modtrain.errors import ModtrainWarning, ParameterError, ShapeError, UnsupportedError
from tests.engine.jax.networks import (
    BATCHES,
    DATA,
    Convnet,
    NNXConvnet,
    assert_same,
    by_hand,
    first_variables,
    fit,
    linen_model,
    nnx_model,
    values,
)
from tests.models import batch, cpus

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

ONES = np.ones((2, 40), np.float32)


def bound(model, shapes=(("data", ONES.shape),), **options):
    module = mx.mod.Module(model, label_names=None, **options)
    module.bind(shapes)
    return module


def output(module, is_train, data=ONES):
    module.forward(batch(data), is_train)
    return module.get_outputs()[0].asnumpy()


class ByArgument(nn.Module):
    def __call__(self, x, *, is_training=False):
        return x * is_training


class ByAttribute(nn.Module):
    use_running_average: bool = True

    def __call__(self, x):
        return x * (not self.use_running_average)


class ByEither(nn.Module):
    training: bool | None = None

    def __call__(self, x, training=None):
        return x * nn.merge_param("training", self.training, training)


class NNXByBoth(nnx.Module):
    def __init__(self):
        self.deterministic = True

    def __call__(self, x, train):
        return x * (train + (not self.deterministic)) / 2


@pytest.mark.parametrize(
    "make", [ByArgument, ByAttribute, ByEither, lambda: ByEither(False), NNXByBoth]
)
def test_a_model_is_told_its_mode(make):
    module = bound(make())
    assert (output(module, True) == 1).all() and (output(module, False) == 0).all()


class Noisy(nn.Module):
    """Its stream is split over the rows, which the stream of the parameters is not."""

    def __call__(self, x):
        def row(module, x):
            return x + jax.random.uniform(module.make_rng("noise"), x.shape)

        return nn.vmap(row, split_rngs={"params": False, "noise": True})(self, x)


class NNXNoisy(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(noise=0)

    def __call__(self, x):
        return x + jax.random.uniform(self.rngs.noise(), x.shape)


class GivenRngs(nnx.Module):
    def __call__(self, x, rngs):
        return x + jax.random.uniform(rngs.noise(), x.shape)


@pytest.mark.parametrize("make", [Noisy, NNXNoisy, GivenRngs])
def test_any_random_stream_is_new_at_each_pass_and_follows_the_seed(make):
    module, passes = bound(make()), []
    for seed in (1, 1, 2):
        mx.random.seed(seed)
        passes.append([output(module, False) for _ in range(2)])
    assert np.array_equal(passes[0], passes[1])
    assert len({row.tobytes() for row in np.reshape(passes[1:], (8, -1))}) == 8


@pytest.mark.parametrize("make", [linen_model, nnx_model])
def test_predicting_drops_nothing_and_draws_nothing(make):
    module, data = bound(make(True, dropout=0.5), DATA), BATCHES[0][0]
    before = mx.random.get_state()
    expected = jax.jit(linen_model(True).__call__, static_argnums=1)(data, False)
    np.testing.assert_allclose(output(module, False, data), expected, atol=1e-6)
    assert mx.random.get_state() == before


def test_linens_own_initializers_follow_the_seed():
    def weights(seed):
        mx.random.seed(seed)
        return values(bound(nn.Dense(50, bias_init=nn.initializers.ones)))

    first, again, other = map(weights, (1, 1, 2))
    assert (first["kernel"] == again["kernel"]).all() and (first["kernel"] != other["kernel"]).all()
    assert (first["bias"] == 1).all() and first["kernel"].var() == pytest.approx(1 / 40, rel=0.15)


class Tagger(nn.Module):
    """Tokens in, with a counter, a boxed table, something sown, and a head for training only."""

    @nn.compact
    def __call__(self, tokens, train):
        steps = self.variable("counts", "steps", jnp.zeros, (), jnp.int32)
        init = nn.with_partitioning(nn.initializers.ones, (None, None))
        embed = nn.Embed(4, 5, embedding_init=init, name="embed")
        hidden = embed(tokens).mean(1)
        self.sow("losses", "size", hidden.sum())
        outputs = {"scores": embed.attend(hidden), "hidden": hidden}
        if train:
            steps.value += not self.is_initializing()
            outputs["extra"] = nn.Dense(1, name="head")(hidden)
        return outputs


def test_other_collections_tokens_and_outputs_in_the_models_order():
    tokens = np.random.default_rng(0).integers(4, size=(24, 3)).astype(np.float32)
    trained = fit(Tagger(), mx.io.NDArrayIter(tokens, tokens[:, 0], 8))
    assert trained.output_names == ["scores", "hidden"]
    assert set(values(trained)) == {"embed.embedding", "head.bias", "head.kernel", "counts.steps"}
    variables = trained.get_variables()
    assert variables["counts"]["steps"] == 3 and variables["counts"]["steps"].dtype == jnp.int32
    scores = jax.jit(Tagger().apply, static_argnums=2)(variables, tokens[:8].astype(int), False)
    np.testing.assert_allclose(output(trained, False, tokens[:8]), scores["scores"], atol=1e-6)


class Shared(nnx.Module):
    def __init__(self):
        self.first = self.again = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
        self.last = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(1))
        self.last.kernel = self.first.kernel
        self.order = jnp.array([1, 0])

    def __call__(self, x):
        return self.last(self.again(self.first(x[..., self.order])))


def test_a_shared_variable_is_one_parameter():
    model, data = Shared(), BATCHES[0][0]
    kernel = model.first.kernel[...]
    grad = jax.jit(jax.grad(lambda w: jnp.mean((data[..., ::-1] @ w @ w @ w - data) ** 2)))(kernel)
    trained = fit(model, [(data, data)], loss="mse", eval_metric="loss", optimizer="sgd")
    assert len(values(trained)) == 1 and model.last.kernel is model.first.kernel
    np.testing.assert_allclose(model.last.kernel[...], kernel - 0.01 * grad, atol=1e-6)


def test_a_later_fit_sees_what_was_done_to_an_nnx_model():
    trained = fit(model := nnx_model(dropout=0.5), BATCHES[:1], optimizer="sgd")
    model.drop.rate = 0.0
    nnx.update(model, first_variables()["params"])
    model.eval()
    trained.fit(BATCHES[:1], num_epoch=1, optimizer_params={"learning_rate": 0.1, "wd": 0.01})
    assert_same(model, by_hand(linen_model(), BATCHES[:1]))
    assert model.drop.deterministic

    model.fc = nnx.Linear(12, 7, rngs=nnx.Rngs(0))
    with pytest.raises(ParameterError, match="'fc.bias' has been .* reshaped"):
        trained.fit(BATCHES[:1], num_epoch=1)


def test_an_nnx_layer_that_was_put_in_eval_mode_stays_there():
    model = nnx_model(batch_norm=True)
    model.norm.eval()
    with pytest.warns(mx.errors.ModtrainWarning, match="'norm' has trainable weights"):
        fit(model, BATCHES[:1])
    assert not values(model)["norm.mean"].any()


def test_variables_come_as_trees_of_any_kind():
    module, given = bound(linen_model(batch_norm=True), DATA), first_variables(True)
    other = jax.tree.map(lambda leaf: np.full(leaf.shape, 3, jnp.bfloat16), given)
    from_file = serialization.msgpack_restore(serialization.to_bytes(other))
    module.set_params(from_file, None)
    assert all((value == 3).all() for value in values(module).values())
    module.set_params(given["params"], given["batch_stats"])
    assert_same(module.get_variables(), given, tolerance=0)
    with pytest.raises(ParameterError, match="no parameter called 'fc.weight'"):
        module.set_params({"params": {"fc": {"weight": ONES}}}, None, allow_missing=True)

    module = bound(model := NNXConvnet(batch_norm=True), DATA)
    module.set_params(nnx.state(nnx_model(batch_norm=True)), None, allow_missing=True)
    assert_same(model, given, tolerance=0)
    nnx.update(fresh := NNXConvnet(batch_norm=True), module.get_variables())
    assert_same(fresh, given, tolerance=0)


@pytest.mark.parametrize("make", [Convnet, NNXConvnet])
def test_fine_tuning_drops_the_last_layer(make):
    module = bound(make(classes=7, batch_norm=True), DATA)
    own, given = values(module), first_variables(True)
    with pytest.raises(ShapeError, match=r"'fc.bias'.*\(4,\).*\(7,\).*drop_last_layer=True"):
        module.set_params(given, None)
    module.set_params(given, None, drop_last_layer=True)
    for name, value in values(module).items():
        assert (value == (own if name.startswith("fc.") else values(given))[name]).all()


@pytest.mark.parametrize("make", [linen_model, nnx_model])
def test_the_summary_lists_layers_as_they_run(make):
    module = mx.mod.Module(make(batch_norm=True), fixed_param_names=["conv.kernel"])
    summary = module.summary([("data", (5, 6, 6, 2))])
    assert [(layer.name, layer.shapes) for layer in summary.layers] == [
        ("data", ((5, 6, 6, 2),)),
        *((name, ((5, 4, 4, 3),)) for name in ("conv", "norm", "drop")),
        ("fc", ((5, 4),)),
    ]
    assert (summary.fixed, summary.trained, summary.auxiliary) == (54, 6 + 13 * 4, 6)
    assert nnx.Conv.__call__.__name__ == "__call__"


def test_contexts_beyond_jaxs_devices_share_them_with_one_warning():
    jax.devices()
    with pytest.warns(ModtrainWarning, match="JAX_NUM_CPU_DEVICES=5") as caught:
        module = bound(ByArgument(), [("data", (5, 3))], context=cpus(5))
        assert (output(module, True, ONES.T[:5]) == ONES.T[:5]).all()
    assert len(caught) == 1


def test_what_cannot_run_is_named():
    counter = nnx_model()
    counter.seen = nnx.Variable(jnp.array(2**24 + 1))
    with pytest.raises(UnsupportedError, match="float32, which cannot hold 'seen'"):
        mx.mod.Module(counter)
    with pytest.raises(TypeError, match="needs a __call__"):
        mx.mod.Module(nnx.Module())
    with pytest.raises(ValueError, match="runs on engine='jax'"):
        mx.mod.Module(Convnet(), engine="torch")
