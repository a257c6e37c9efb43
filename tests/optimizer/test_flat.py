import copy

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import ParameterError, ShapeError
from modtrain.ndarray import NDArray
from modtrain.ndarray.interop import as_tensor
from modtrain.optimizer.flat import FlatUpdater, Slot
from tests import gpus

SHAPES = {
    "conv_weight": (2, 3, 2, 2),
    "point_weight": (2, 3, 1, 1),
    "bn_gamma": (3,),
    "bn_beta": (3,),
    "fc_bias": (5,),
    "fc_weight": (5, 2),
}
NAMES = dict(enumerate(SHAPES))
SETTINGS = {"learning_rate": 0.1, "wd": 0.1, "rescale_grad": 0.5, "param_idx2name": NAMES}
RULES = [("sgd", {}), ("sgd", {"momentum": 0.9}), ("nag", {"momentum": 0.9}), ("adam", {})]
ALL_RULES = [
    *RULES,
    *((name, {}) for name in ("adamw", "adamax", "nadam", "ftml", "adagrad", "adadelta", "ftrl")),
    *((name, {}) for name in ("rmsprop", "lamb", "signum", "dcasgd", "test")),
    ("rmsprop", {"centered": True}),
    ("dcasgd", {"momentum": 0.5}),
    ("lars", {"momentum": 0.9, "eta": 0.5}),
    ("lbsgd", {"batch_scale": 2, "warmup_strategy": "lars"}),
]


def values(index, step):
    return np.random.RandomState([index, step]).randn(*SHAPES[NAMES[index]]).astype("float32")


class Flat:
    """The parameters in flat buffers with gaps, the kernels channels-last."""

    def __init__(self, optimizer, order=tuple(NAMES)):
        self.optimizer, self.context, self.steps = optimizer, gpus.context(), 0
        self.slots, offset = {}, 0
        for index in order:
            like = torch.empty(SHAPES[NAMES[index]])
            if like.ndim == 4:
                like = torch.empty(like.shape, memory_format=torch.channels_last)
            self.slots[index] = Slot(index, offset, tuple(like.shape), like.stride())
            offset += like.numel() + -like.numel() % 4
        self.flat, self.grads = torch.zeros(2, offset, device=gpus.device())
        self.write(self.flat, lambda index: values(index, 0))
        self.updater = FlatUpdater(optimizer, list(self.slots.values()))

    def write(self, flat, source):
        for index, slot in self.slots.items():
            slot.view(flat).copy_(torch.from_numpy(source(index)))

    def train_unless(self, skip):
        self.steps += 1
        poison = np.float32([np.inf, np.nan][self.steps % 2] if skip else 1)
        self.write(self.grads, lambda index: values(index, self.steps) * poison)
        skips = torch.tensor(skip, device=self.flat.device)
        self.updater.step_unless(skips, self.flat, self.grads, self.context)
        return self

    def train(self, steps):
        for _ in range(steps):
            self.steps += 1
            self.write(self.grads, lambda index: values(index, self.steps))
            self.updater.step(self.flat, self.grads, self.context)
        return self

    def weight(self, index):
        return self.slots[index].view(self.flat).cpu().numpy().copy()


class OneByOne:
    """The same parameters and gradients, through the library's own Updater."""

    def __init__(self, optimizer, library=mx):
        self.optimizer, self.steps = optimizer, 0
        self.array = (lambda a: NDArray(torch.tensor(a))) if library is mx else library.nd.array
        self.weights = [self.array(values(index, 0)) for index in NAMES]
        self.updater = library.optimizer.get_updater(optimizer)

    def train(self, steps):
        for _ in range(steps):
            self.steps += 1
            for index, weight in enumerate(self.weights):
                self.updater(index, self.array(values(index, self.steps)), weight)
        return self

    def weight(self, index):
        return self.weights[index].asnumpy()


def assert_same(actual, expected, exactly=False):
    rtol, atol = (0, 0) if exactly else (1e-5, 2e-6)
    for index in NAMES:
        np.testing.assert_allclose(actual.weight(index), expected.weight(index), rtol, atol)
        ours, theirs = (plain(run.updater.states[index]) for run in (actual, expected))
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)
    assert actual.optimizer.num_update == expected.optimizer.num_update
    assert actual.optimizer._index_update_count == expected.optimizer._index_update_count


def plain(state):
    if isinstance(state, tuple | list):
        return tuple(map(plain, state))
    return as_tensor(state).cpu() if hasattr(state, "shape") else state


@pytest.mark.parametrize(("name", "rule"), RULES)
@pytest.mark.parametrize("clip", [None, 0.3])
def test_flat_steps_equal_mxnets(mxnet, name, rule, clip):
    def make(library):
        schedule = library.lr_scheduler.CosineScheduler(25, base_lr=0.1, warmup_steps=3)
        return library.optimizer.create(
            name, lr_scheduler=schedule, clip_gradient=clip, **rule, **SETTINGS
        )

    assert_same(Flat(make(mx)).train(20), OneByOne(make(mxnet), mxnet).train(20))


@pytest.mark.parametrize(("name", "rule"), ALL_RULES)
def test_changes_between_steps_are_obeyed(name, rule):
    changes = [
        lambda o: setattr(o, "wd", 0.3),
        lambda o: o.set_learning_rate(0.03),
        lambda o: setattr(o, "rescale_grad", 2),
        lambda o: o.set_lr_mult({"bn_gamma": 0, "fc_bias": 3}),
        lambda o: o.lr_mult.update({1: 0.5}),
        lambda o: o.wd_mult.update(bn_beta=2),
        lambda o: setattr(o, "clip_gradient", 0.5),
        lambda o: setattr(o, "momentum", 0),
        lambda o: setattr(o, "momentum", rule.get("momentum", 0) / 2),
        lambda o: setattr(o, "lr_scheduler", mx.lr_scheduler.FactorScheduler(4, 0.8)),
        lambda o: o._update_count(4),
        lambda o: setattr(o, "wd", 0),
    ]
    flat, expected = (
        kind(mx.optimizer.create(name, **rule, **{**SETTINGS, "wd": 0})).train(2)
        for kind in (Flat, OneByOne)
    )
    for change in changes:
        for run in (flat, expected):
            change(run.optimizer)
            run.train(2)
        assert_same(flat, expected)


def test_momentum_turned_on_midway_starts_from_zero():
    flat = Flat(mx.optimizer.SGD(learning_rate=1)).train(1)
    flat.optimizer.momentum = 0.5
    expected = values(0, 0) - values(0, 1) - 1.5 * values(0, 2) - values(0, 3)
    np.testing.assert_allclose(flat.train(2).weight(0), expected, atol=1e-6)


@pytest.mark.parametrize(("wd", "runs"), [(0, 1), (0.1, 3)])
@pytest.mark.cpu_only("it counts the CPU's fused kernel")
def test_a_rule_runs_once_for_adjacent_parameters_that_it_treats_alike(wd, runs):
    flat = Flat(mx.optimizer.Adam(wd=wd, param_idx2name=NAMES)).train(1)
    with torch.autograd.profiler.profile() as profile:
        flat.train(1)
    assert sum(event.name == "aten::_fused_adam_" for event in profile.function_events) == runs


def test_a_frozen_parameter_between_two_slots_does_not_decay():
    weights, slots = torch.ones(48), [Slot(0, 0, (16,), (1,)), Slot(2, 32, (16,), (1,))]
    updater = FlatUpdater(mx.optimizer.SGD(learning_rate=1, wd=0.5), slots)
    updater.step(weights, torch.zeros(48), mx.cpu())
    assert weights.tolist() == [0.5] * 16 + [1] * 16 + [0.5] * 16


def test_states_are_live():
    flat = Flat(mx.optimizer.SGD(momentum=0.9, learning_rate=1)).train(2)
    state, before = flat.updater.states[0], flat.weight(0)
    state[:] = 0
    flat.train(1)
    np.testing.assert_allclose(flat.weight(0), before - values(0, 3), atol=1e-6)
    np.testing.assert_array_equal(state.asnumpy(), -values(0, 3))


def test_other_buffers_may_be_passed_later():
    flat = Flat(mx.optimizer.Adam(**SETTINGS)).train(2)
    flat.flat, flat.grads = flat.flat.clone(), flat.grads.clone()
    assert_same(flat.train(2), OneByOne(mx.optimizer.Adam(**SETTINGS)).train(4))


def test_an_update_patched_onto_the_instance_is_called_with_the_state_so_far():
    flat, calls = Flat(mx.optimizer.Adam(**SETTINGS)).train(2), []
    original = flat.optimizer.update
    flat.optimizer.update = lambda index, *rest: (calls.append(index), original(index, *rest))
    flat.train(1)
    del flat.optimizer.update
    assert_same(flat.train(2), OneByOne(mx.optimizer.Adam(**SETTINGS)).train(5))
    assert calls == list(NAMES)


def doubling(library):
    class Doubling(library.optimizer.SGD):
        def update(self, index, weight, grad, state):
            if weight.shape != SHAPES[NAMES[index]]:
                raise AssertionError(weight.shape)
            super().update(index, weight, grad * 2, state)

    return Doubling(momentum=0.9, **SETTINGS)


@pytest.mark.parametrize("library", ["ours", pytest.param("real", marks=pytest.mark.mxnet)])
def test_a_subclass_of_sgd_has_its_update_called(library, request):
    optimizer = doubling(mx if library == "ours" else request.getfixturevalue("mxnet"))
    expected = mx.optimizer.SGD(momentum=0.9, **{**SETTINGS, "rescale_grad": 1})
    assert_same(Flat(optimizer).train(5), OneByOne(expected).train(5))


@pytest.mark.parametrize("name", ["sgd", "adam", "rmsprop", "adagrad", "nadam", "lamb"])
def test_real_mxnet_optimizers_update_the_flat_weights(mxnet, name):
    first, second = (mxnet.optimizer.create(name, **SETTINGS) for _ in range(2))
    assert_same(Flat(first).train(5), OneByOne(second, mxnet).train(5))


def hand_over(first, optimizer):
    second = Flat(optimizer, order=list(reversed(NAMES)))
    second.write(second.flat, first.weight)
    second.steps = first.steps
    second.updater.adopt_state(first.updater)
    return second


@pytest.mark.parametrize(("name", "rule"), RULES)
@pytest.mark.parametrize("library", ["ours", pytest.param("real", marks=pytest.mark.mxnet)])
def test_an_adopted_state_goes_on_under_a_new_rate_and_layout(name, rule, library, request):
    library = mx if library == "ours" else request.getfixturevalue("mxnet")

    def make(rate):
        return library.optimizer.create(name, **rule, **{**SETTINGS, "learning_rate": rate})

    expected = OneByOne(make(0.1), library).train(3)
    expected.optimizer.set_learning_rate(0.02)
    never_stepped = hand_over(Flat(make(0.1)).train(3), make(0.5))
    assert_same(hand_over(never_stepped, make(0.02)).train(3), expected.train(3))


@pytest.mark.parametrize(("before", "after"), [(0, 0.9), (0.9, 0)])
def test_momentum_may_come_or_go_when_state_is_adopted(before, after):
    expected = OneByOne(mx.optimizer.SGD(momentum=before, **SETTINGS)).train(3)
    expected.optimizer.momentum = after
    expected.updater.states.clear()
    first = Flat(mx.optimizer.SGD(momentum=before, **SETTINGS)).train(3)
    second = hand_over(first, mx.optimizer.SGD(momentum=after, **SETTINGS))
    assert_same(second.train(3), expected.train(3))


def test_begin_num_update_overrules_the_adopted_count():
    second = hand_over(Flat(mx.optimizer.SGD()).train(3), mx.optimizer.SGD(begin_num_update=50))
    assert second.train(1).optimizer.num_update == 51


class Counting(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return [0, (mx.nd.zeros(weight.shape, weight.context),)]

    def update(self, index, weight, grad, state):
        self._update_count(index)
        state[0] += 1
        state[1][0][:] += grad
        weight[:] -= state[1][0] / state[0]


class OwnLAMB(mx.optimizer.LAMB):
    pass


@pytest.fixture(
    params=[
        *ALL_RULES,
        ("sgld", {}),
        Counting,
        OwnLAMB,
        pytest.param("adam", marks=pytest.mark.mxnet),
        pytest.param("lamb", marks=pytest.mark.mxnet),
    ],
    ids=str,
)
def make_any(request):
    """Makes a built-in optimizer, a user's, or real MXNet's."""
    match request.param:
        case (name, rule):
            return lambda: mx.optimizer.create(name, **rule, **SETTINGS)
        case str(name):
            return lambda: request.getfixturevalue("mxnet").optimizer.create(name, **SETTINGS)
    return lambda: request.param(**SETTINGS)


def saved(state):
    if isinstance(state, tuple | list):
        return type(state)(map(saved, state))
    return mx.nd.array(state.asnumpy()) if hasattr(state, "shape") else state


@pytest.mark.parametrize("steps_before", [0, 2])
def test_loaded_states_go_on_bit_for_bit(make_any, steps_before):
    mx.random.seed(1)
    unbroken, resumed = Flat(make_any()).train(3), Flat(make_any()).train(steps_before)
    states = {index: saved(state) for index, state in unbroken.updater.states.items()}
    before = plain([saved(state) for state in states.values()])
    resumed.flat.copy_(unbroken.flat)
    resumed.steps = unbroken.steps
    vars(resumed.optimizer).update(copy.deepcopy(vars(unbroken.optimizer)))
    resumed.updater.load_states(states)
    for run in (unbroken, resumed):
        mx.random.seed(2)
        run.train(3)
    assert_same(resumed, unbroken, exactly=True)
    torch.testing.assert_close(plain(list(states.values())), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        (None, ParameterError, r"'fc_bias' is None.*Adam keeps \(NDArray, NDArray\)"),
        (mx.nd.ones(5), ParameterError, "'fc_bias' is NDArray"),
        ((mx.nd.ones(5), 3), ParameterError, r"'fc_bias' is \(NDArray, int\)"),
        ((mx.nd.ones(5), mx.nd.ones(1)), ShapeError, r"'fc_bias' has shape \(1,\).*\(5,\)"),
    ],
)
def test_a_state_that_does_not_fit_is_named_and_changes_nothing(state, error, message):
    flat = Flat(mx.optimizer.Adam(**SETTINGS)).train(2)
    with pytest.raises(error, match=message):
        flat.updater.load_states({2: (mx.nd.ones(3), mx.nd.ones(3)), 4: state})
    assert_same(flat.train(2), Flat(mx.optimizer.Adam(**SETTINGS)).train(4), exactly=True)


def test_a_skipped_step_advances_only_the_counts(make_any):
    flat, expected = Flat(make_any()), Flat(make_any())
    for skip in (True, False, False, True, True, False):
        mx.random.seed(flat.steps)
        flat.train_unless(skip)
        mx.random.seed(expected.steps)
        if skip:
            expected.steps += 1
            expected.optimizer._update_count(list(NAMES))
            if hasattr(flat.optimizer, "m_schedule"):
                # Nadam's product belongs to the count.
                expected.optimizer.m_schedule = flat.optimizer.m_schedule
        else:
            expected.train(1)
    assert_same(flat, expected, exactly=True)


@pytest.mark.parametrize(("name", "rule"), ALL_RULES)
def test_a_built_in_rule_reads_no_value_on_the_host(name, rule):
    # Meta tensors have no values, so reading one raises.
    flat = Flat(mx.optimizer.create(name, **rule, **SETTINGS, clip_gradient=1))
    weights, grads = flat.flat.to("meta"), flat.grads.to("meta")
    flat.updater.step_unless(grads.isnan().any(), weights, grads, mx.cpu())
    assert flat.optimizer.num_update == 1
