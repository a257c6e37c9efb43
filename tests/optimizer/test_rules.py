"""Every optimizer against real MXNet's, over twenty steps."""

import numpy as np
import pytest

import modtrain as mx
from tests import gpus, models

NAMES = dict(enumerate(["fc_weight", "fc_bias", "bn_gamma", "bn_beta"]))
# MXNet's first sum of gradients aliases a Module's buffer, so here the first update ends a sum.
LARGE_BATCH = {"batch_scale": 4, "updates_per_epoch": 3, "begin_epoch": 1, "momentum": 0.5}
RULES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("ccsgd", {"momentum": 0.5}),
    ("nag", {}),
    ("nag", {"momentum": 0.9}),
    ("signum", {}),
    ("signum", {"momentum": 0}),
    ("signum", {"momentum": 0.5, "wd_lh": 0.1}),
    ("dcasgd", {}),
    ("dcasgd", {"lamda": 0.5}),
    ("adam", {}),
    ("adam", {"beta1": 0.4, "beta2": 0.9, "epsilon": 0.01}),
    ("adamax", {}),
    ("adamax", {"beta1": 0.4, "beta2": 0.9}),
    ("nadam", {}),
    ("nadam", {"beta1": 0.99, "beta2": 0.9, "epsilon": 0.01, "schedule_decay": 2}),
    ("ftml", {}),
    ("ftml", {"beta1": 0.4, "beta2": 0.9, "epsilon": 0.01}),
    ("adagrad", {}),
    ("adagrad", {"eps": 0.1}),
    ("rmsprop", {}),
    ("rmsprop", {"gamma1": 0.5, "epsilon": 0.01, "clip_weights": 0.6}),
    ("rmsprop", {"centered": True, "gamma1": 0.8, "gamma2": 0.5, "clip_weights": 0.9}),
    ("adadelta", {}),
    ("adadelta", {"rho": 0.5, "epsilon": 0.01}),
    ("ftrl", {}),
    ("ftrl", {"lamda1": 0.3, "beta": 0.5}),
    ("lars", {}),
    ("lars", {"momentum": 0.9, "eta": 0.3, "eps": 0.1, "momentum_correction": False}),
    ("lamb", {}),
    ("lamb", {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.01, "bias_correction": False}),
    ("lamb", {"lower_bound": 1.8, "upper_bound": 2.2}),
    ("lbsgd", {"momentum": 0.9}),
    ("lbsgd", {"warmup_strategy": "lars"}),
    *(
        ("lbsgd", {**LARGE_BATCH, "warmup_strategy": strategy})
        for strategy in ("linear", "power2", "sqrt", "lars", "none")
    ),
]
SETTINGS = [
    {},
    {"learning_rate": 0.1, "wd": 0.2, "rescale_grad": 0.25, "begin_num_update": 4},
    {"learning_rate": 0.1, "wd": 0.2, "clip_gradient": 0.3, "param_idx2name": NAMES},
]


def train(library, name, names=NAMES, **arguments):
    """The weights, the states and the optimizer after twenty steps, one parameter at a time."""
    random = np.random.RandomState(0)
    if "learning_rate" in arguments:
        arguments["lr_scheduler"] = library.lr_scheduler.FactorScheduler(6, 0.5)
    optimizer = library.optimizer.create(name, **arguments)
    optimizer.set_lr_mult({"fc_bias": 2, 2: 0.5})
    optimizer.set_wd_mult({"bn_beta": 0.1})
    updater = library.optimizer.get_updater(optimizer)
    context = gpus.context() if library is mx else None
    weights = [library.nd.array(random.randn(3, 2), context) for _ in names]
    for _ in range(20):
        for index, weight in enumerate(weights):
            updater(index, library.nd.array(random.randn(3, 2), context), weight)
    return values(weights), values(list(updater.states.values())), optimizer


def values(state):
    """The arrays as NumPy's, with NaN in the place of None."""
    if isinstance(state, list | tuple):
        return np.stack(np.broadcast_arrays(*map(values, state)))
    return np.nan if state is None else state.asnumpy()


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(
        ours, theirs, 1e-5, 2e-6 * np.nan_to_num(np.abs(theirs)).max(initial=1)
    )


def test_every_name_that_mxnet_registers_is_ours_too(mxnet):
    theirs = mxnet.optimizer.Optimizer.opt_registry
    for name in (name for name in theirs if theirs[name].__module__.startswith("mxnet")):
        assert type(mx.optimizer.create(name)).__name__ == theirs[name].__name__
    assert set(mxnet.optimizer.__all__) - set(mx.optimizer.__all__) == {"NDabs"}


@pytest.mark.parametrize(("name", "rule"), [*RULES, ("test", {})], ids=str)
def test_twenty_steps_give_mxnets_weights_and_states(mxnet, name, rule):
    for settings in SETTINGS:
        ours, theirs = (train(library, name, **rule, **settings) for library in (mx, mxnet))
        assert np.isfinite(theirs[0]).all()
        assert_close(ours[0], theirs[0])
        assert_close(ours[1][:, 0] if "batch_scale" in rule else ours[1], theirs[1])
        assert name == "test" or ours[2].num_update == theirs[2].num_update


@pytest.mark.parametrize(("name", "rule"), RULES, ids=str)
def test_twenty_steps_of_a_module_give_mxnets_weights(mxnet, name, rule):
    def fit(library, devices):
        random = np.random.RandomState(0)
        symbol = models.mlp(library)
        shapes = zip(symbol.list_arguments(), symbol.infer_shape(data=(8, 6))[0], strict=True)
        start = {n: library.nd.array(random.randn(*s) / 2) for n, s in shapes if "fc" in n}
        schedule = library.lr_scheduler.FactorScheduler(6, 0.5)
        settings = {"learning_rate": 0.02, "wd": 0.1, "lr_scheduler": schedule, **rule}
        module = library.mod.Module(symbol, context=[library.cpu(i) for i in range(devices)])
        batches = library.io.NDArrayIter(*models.samples(160), batch_size=8)
        module.fit(
            batches, optimizer=name, optimizer_params=settings, arg_params=start, num_epoch=1
        )
        return np.concatenate([module.get_params()[0][n].asnumpy().ravel() for n in start])

    assert_close(fit(mx, 2), fit(mxnet, 1))


@pytest.mark.parametrize("name", ["sgd", "nag", "adam", "rmsprop", "lamb"])
def test_a_negative_bound_clips_nothing(mxnet, name):
    assert_close(*(train(library, name, clip_gradient=-1)[0] for library in (mx, mxnet)))


@pytest.mark.parametrize("settings", [{}, {"eps": 0.1, "rescale_grad": 2, "clip_gradient": 1}])
def test_group_adagrad_is_mxnets(mxnet, settings):
    ours, theirs = (train(library, "groupadagrad", **settings) for library in (mx, mxnet))
    assert_close(ours[0], theirs[0])
    assert_close(ours[1], theirs[1])
    with pytest.raises(mx.errors.UnsupportedError, match="wd is 0.1"):
        train(mx, "groupadagrad", wd=0.1)


@pytest.mark.parametrize(("name", "rule"), dict(RULES[:-5]).items())
def test_float16_weights_get_mxnets_master_copy_and_state(mxnet, name, rule):
    def run(library):
        optimizer = library.optimizer.create(name, multi_precision=True, **rule)
        updater, weight = (
            library.optimizer.get_updater(optimizer),
            library.nd.array([1, 2], None, "f2"),
        )
        updater(0, library.nd.array([3, -1], None, "f2"), weight)
        return [values(part) for part in updater.states[0]]

    for ours, theirs in zip(run(mx), run(mxnet), strict=True):
        assert_close(ours, theirs)


def test_sgld_has_mxnets_drift_and_noise(mxnet):
    def moments(library):
        optimizer = library.optimizer.SGLD(
            learning_rate=0.04, wd=1, rescale_grad=2, clip_gradient=3
        )
        update, weight = library.optimizer.get_updater(optimizer), library.nd.ones(40_000)
        for _ in range(20):
            update(0, library.nd.full(40_000, 2), weight)
        return weight.asnumpy().mean(), weight.asnumpy().std()

    assert moments(mx) == pytest.approx(moments(mxnet), abs=0.025)


def steps(optimizer, grads, start=1.0):
    update, weight = mx.optimizer.get_updater(optimizer), mx.nd.array([start])
    for grad in grads:
        update(0, mx.nd.array([grad]), weight)
    return weight.asscalar()


def test_dcasgd_has_momentum():
    # The first step is -2. The second is 0.5 * -2 - (3 + 0.25 * 3**2 * -2).
    assert steps(mx.optimizer.DCASGD(0.5, 0.25, learning_rate=1), [2, 3]) == 1 - 2 + 0.5


def test_lbsgd_steps_on_the_mean_of_its_gradients():
    optimizer = mx.optimizer.LBSGD(batch_scale=2, warmup_epochs=0, learning_rate=1)
    assert steps(optimizer, [1, 3, 100]) == 1 - 2 * (1 + 3) / 2


@pytest.mark.parametrize(
    ("name", "settings", "grad"),
    [("adamax", {}, 0), ("ftml", {"learning_rate": 0}, 1), ("ftrl", {"learning_rate": 0}, 1)],
)
def test_no_gradient_or_no_rate_leaves_the_weight_where_mxnet_gives_nan(name, settings, grad):
    assert steps(mx.optimizer.create(name, **settings), [grad, grad]) == 1


def test_the_norm_of_a_large_parameter_is_exact():
    weight, grad = mx.nd.random.normal(shape=4_000_000), mx.nd.ones(4_000_000)
    weight[0] = 0
    expected = -np.linalg.norm(weight.asnumpy().astype("float64")) / 2000
    mx.optimizer.get_updater(mx.optimizer.LARS(learning_rate=1, eta=1))(0, grad, weight)
    assert weight[0].asscalar() == pytest.approx(expected, rel=1e-6)
