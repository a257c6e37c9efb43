import copy
import pickle

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import ShapeError, UnsupportedError

VALUES = np.arange(48, dtype=np.float32).reshape(2, 3, 4, 2)


@pytest.fixture(params=[torch.contiguous_format, torch.channels_last], ids=["plain", "nhwc"])
def array(request):
    return mx.nd.NDArray(torch.tensor(VALUES).contiguous(memory_format=request.param), mx.cpu(1))


def assert_holds(array, expected):
    np.testing.assert_array_equal(array.asnumpy(), np.atleast_1d(expected), strict=True)


def integers(nd):
    return nd.array([-3, 1, 4], dtype="int32")


EXPRESSIONS = [
    lambda nd: nd.array([[1, 2]]),
    lambda nd: nd.array(np.arange(3)),
    lambda nd: nd.array(np.ones(2), dtype=np.uint8),
    lambda nd: nd.array(integers(nd)),
    lambda nd: nd.zeros(3),
    lambda nd: nd.ones((2, 1), dtype="float16"),
    lambda nd: nd.full((2,), 2.5),
    lambda nd: nd.arange(4),
    lambda nd: nd.arange(1, 3, 0.5, repeat=2, dtype="float64"),
    lambda nd: nd.cast(nd.array([-1.7, 2.7]), dtype="int32"),
    lambda nd: nd.array([-1.5, 2]) % 0,
    lambda nd: nd.SoftmaxActivation(nd.ones((2, 2, 4))),
    lambda nd: nd.concatenate([nd.ones((1, 2)), nd.zeros((2, 2))]),
    lambda nd: nd.array(VALUES).reshape(0, -3, -1),
    lambda nd: nd.array(VALUES).reshape((-1, 0), reverse=True),
    lambda nd: nd.array(VALUES).T,
    lambda nd: nd.array(VALUES).astype("int8"),
    lambda nd: nd.array(VALUES).sum(),
    lambda nd: nd.array(VALUES).argmax(axis=1),
    lambda nd: nd.array(VALUES).split(num_outputs=3)[1],
    lambda nd: 1 - nd.array(VALUES) * nd.array([2, 3]) / 4 % 5,
    lambda nd: 2 ** -nd.arange(3) >= 0.5,
    lambda nd: np.float32(2) / nd.array([1, 4]),
    lambda nd: nd.maximum(1, nd.arange(3)) + nd.lesser(1, nd.arange(3)),
    lambda nd: integers(nd) / 2,
    lambda nd: integers(nd) * 2.5,
    lambda nd: -integers(nd) % 3,
    lambda nd: integers(nd) == 1,
    lambda nd: integers(nd).sum(),
    lambda nd: nd.clip(integers(nd), 0, 2),
    lambda nd: nd.relu(nd.array([-1, 1]), out=nd.zeros(2)),
    lambda nd: nd.eye(2, 3, 1, dtype="int32"),
    lambda nd: nd.linspace(0, 1, 5, endpoint=False),
    lambda nd: nd.moveaxis(nd.array(VALUES), 0, -1),
    lambda nd: nd.onehot_encode(nd.array([2, 0]), nd.ones((2, 3))),
    lambda nd: nd.from_numpy(np.arange(3)),
    lambda nd: nd.true_divide(1, nd.array([2, 4])),
    lambda nd: nd.power(exp=2, base=nd.array([2, 3])),
    lambda nd: nd.stack(*nd.split_v2(nd.array(VALUES), 3, axis=1, squeeze_axis=True)),
    lambda nd: nd.array(VALUES).split_v2((1,), axis=2)[1],
    lambda nd: nd.ones((1, 2)).broadcast_to((3, 2)),
    lambda nd: nd.arange(2).broadcast_to((3, 2)),
    lambda nd: nd.array(VALUES).topk(k=2, axis=2).flip(0).tile((1, 2)).take(nd.array([1])),
    lambda nd: nd.array(VALUES).expand_dims(0).squeeze().flatten().detach().tostype("default"),
    lambda nd: nd.array(VALUES).slice((0, 1), (1, None)).prod(axis=-1).argsort(),
    lambda nd: nd.array(VALUES)[None, 1, ..., ::-1],
    lambda nd: nd.array(VALUES)[1, nd.array([[2], [0]]), :, [0, 1]],
    lambda nd: nd.array(VALUES)[[1, 0], ::-1, 2],
    lambda nd: nd.where(nd.arange(3) > 0, integers(nd), -integers(nd)),
    lambda nd: nd.linalg.gemm2(nd.ones((2, 3)), nd.ones((2, 3)), transpose_b=True),
    lambda nd: nd.contrib.box_iou(nd.array([[0, 0, 2, 2]]), nd.array([[1, 0, 3, 2]])),
    lambda nd: nd._internal._mul_scalar(nd.ones(2), scalar=3),
    lambda nd: nd.random.uniform(2, 2, (2,), "float64"),
    lambda nd: nd.random.normal(nd.arange(2), nd.zeros(2), shape=3),
    lambda nd: nd.random.randint(3, 4),
    lambda nd: nd.random.multinomial(nd.array([[0, 1], [1, 0]])),
]


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_values_shape_type_and_text_are_mxnets(mxnet, expression):
    ours, theirs = expression(mx.nd), expression(mxnet.nd)
    assert_holds(ours, theirs.asnumpy())
    assert (ours.dtype, ours.size, repr(ours)) == (theirs.dtype, theirs.size, repr(theirs))


index = np.s_
VIEWS = [1, np.int64(-1), index[:], index[1:], index[1, 2], index[1, 1:], index[0, 1, 2, 1], ...]
COPIES = [index[:, 1], index[..., 0], index[::-1], index[1, ::-2], [1, 0], index[[0, 1], [2, 0]]]


@pytest.mark.parametrize("key", VIEWS + COPIES, ids=str)
def test_indexing_reads_and_assigns_as_numpy_does(array, key):
    assert_holds(array[key], VALUES[key])
    assert array[key].context == mx.cpu(1)
    expected = VALUES.copy()
    array[key] = expected[key] = -VALUES[key]
    assert_holds(array, expected)


@pytest.mark.parametrize("key", VIEWS + COPIES, ids=str)
def test_a_part_writes_through_exactly_where_mxnets_does(mxnet, array, key):
    theirs = mxnet.nd.array(VALUES)
    array[key][:] = theirs[key][:] = -1
    assert_holds(array, theirs.asnumpy())


def test_a_reshaped_array_is_a_view_whatever_the_layout(array):
    matrix, expected = array.reshape(2, -1), VALUES.copy()
    matrix[1][:5] = expected.reshape(2, -1)[1, :5] = -1
    matrix *= 2
    array += 1
    assert_holds(array, expected * 2 + 1)
    assert_holds(matrix.reshape(-1), expected.ravel() * 2 + 1)


@pytest.mark.parametrize("inplace", [False, True])
def test_flatten_is_a_view_on_request(array, inplace):
    array.flatten(inplace=inplace)[:] = 0
    assert_holds(array, VALUES * (not inplace))


@pytest.mark.parametrize(
    ("name", "states", "settings"),
    [("sgd_update", 0, {}), ("sgd_mom_update", 1, {"momentum": 0.8}), ("adam_update", 2, {})],
)
def test_update_steps_are_mxnets(mxnet, name, states, settings):
    def stepped(nd):
        weight, kept = nd.array([1, -2, 3]), [nd.ones(3) for _ in range(states)]
        shared = {"lr": 0.1, "wd": 0.3, "rescale_grad": 0.5, "clip_gradient": 1, "out": weight}
        getattr(nd, name)(weight, nd.array([4, 1, -1]), *kept, **shared, **settings)
        return [each.asnumpy() for each in (weight, *kept)]

    np.testing.assert_allclose(stepped(mx.nd), stepped(mxnet.nd), rtol=1e-6)


@pytest.mark.parametrize("scale", [0.5, 0, np.inf, np.nan])
def test_adamw_steps_are_mxnets(mxnet, scale):
    def stepped(nd):
        weights, means, variances = ([nd.array([1, 2, 3]) * n for n in (1, 2, 3)] for _ in "wmv")
        grads, shared = [nd.array([4, 1, -1]) for _ in weights], {"clip_gradient": 1, "beta1": 0.7}
        one, others = zip(*[(e[0], e[1:]) for e in (weights, grads, means, variances)], strict=True)
        rescale = nd.array([scale])
        nd.contrib.adamw_update(*one, rescale, 0.1, 0.5, wd=0.3, out=one[0], **shared)
        rates = {"lrs": [0.1, 1], "wds": [0.3, 0], "etas": [0.5, 0.2]}
        nd.contrib.multi_adamw_update(*others, rescale, **rates, out=others[0], **shared)
        return [each.asnumpy() for each in (*weights, *means, *variances)]

    np.testing.assert_allclose(stepped(mx.nd), stepped(mxnet.nd), rtol=1e-6)


def test_mx_random_draws_arrays_too():
    assert mx.random.uniform(shape=(2, 3), ctx=mx.cpu(1)).context == mx.cpu(1)
    assert mx.random.randn(2, 3, loc=5, scale=0).asnumpy().tolist() == [[5] * 3] * 2
    rows = mx.nd.arange(50)
    shuffled = mx.random.shuffle(rows).asnumpy().tolist()
    assert shuffled != sorted(shuffled) == rows.asnumpy().tolist()


def test_float_indices_select_rows(array):
    assert_holds(array[mx.nd.array([1, 1])], VALUES[[1, 1]])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, mx.nd.array])
def test_any_kind_of_array_can_be_assigned(kind):
    target = mx.nd.zeros((2, 2))
    target[:] = kind([1, 2])
    assert_holds(target, np.float32([[1, 2], [1, 2]]))


def test_values_pass_to_and_from_mxnets_arrays(mxnet, array):
    theirs = array.copyto(mxnet.nd.zeros(array.shape))
    array[:] = theirs + 1
    assert_holds(array, VALUES + 1)


def test_overlapping_parts_can_be_assigned():
    values = mx.nd.arange(4)
    values[1:] = values[:-1]
    assert_holds(values, np.float32([0, 0, 1, 2]))


@pytest.mark.parametrize(
    "duplicate",
    [
        mx.nd.array,
        mx.nd.identity,
        copy.copy,
        copy.deepcopy,
        lambda a: pickle.loads(pickle.dumps(a)),
        lambda a: a.astype("float32"),
        lambda a: a.as_in_context(mx.cpu(0)),
        lambda a: a.asnumpy(),
        np.asarray,
    ],
)
def test_a_copy_keeps_its_values(array, duplicate):
    kept = duplicate(array)
    array[:] = 0
    np.testing.assert_array_equal(np.asarray(kept), VALUES)


def test_dlpack_shares_memory(array):
    mx.nd.from_dlpack(torch.from_dlpack(array))[:] = 7
    assert (array.asnumpy() == 7).all()


def test_contexts_are_kept_and_changed(array):
    assert (array + 1).ctx == array.copy().ctx == array.as_in_context(mx.cpu(1)).ctx == mx.cpu(1)
    assert array.copyto(mx.cpu(2)).context == mx.cpu(2)
    with mx.cpu(3):
        assert mx.nd.ones(1).context == mx.cpu(3)


def test_an_array_behaves_as_a_sequence_and_a_single_value_as_a_number():
    assert [row.asscalar() for row in mx.nd.arange(3)] == [0, 1, 2]
    assert (bool(mx.nd.zeros(1)), float(mx.nd.ones((1, 1))), len(mx.nd.ones((4, 2)))) == (
        False,
        1,
        4,
    )


def test_random_arrays_follow_their_distribution_and_the_seed(array):
    uniform, normal = mx.nd.random.uniform(2, 4, 10_000), mx.nd.random.normal(5, 3, (10_000,))
    assert (float(uniform.min()), float(uniform.max())) == pytest.approx((2, 4), abs=0.01)
    assert (normal.asnumpy().mean(), normal.asnumpy().std()) == pytest.approx((5, 3), abs=0.1)
    mx.random.seed(1)
    assert mx.nd.random.normal(out=array) is array
    mx.random.seed(1)
    assert_holds(array, mx.nd.random.normal(shape=array.shape).asnumpy())


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda a: a + mx.nd.ones(3), ShapeError, r"\(2, 2\) and \(3,\)"),
        (lambda a: a.__iadd__(mx.nd.ones((2, 2, 2))), ShapeError, "cannot copy"),
        (lambda a: a.__setitem__(0, [1, 2, 3]), ShapeError, r"\(3,\) to a part of shape \(2,\)"),
        (lambda a: a.copyto(mx.nd.ones(2)), ShapeError, "cannot copy"),
        (lambda a: a.reshape(3), ShapeError, "cannot be reshaped"),
        (lambda a: a[2], IndexError, "out of bounds"),
        (lambda a: a[0.5], IndexError, "must be an integer"),
        (bool, ShapeError, "one value"),
        (lambda a: mx.nd.FullyConnected(a, num_hidden=1), TypeError, "needs the input 'weight'"),
        (lambda a: mx.nd.array(["x"]), TypeError, "array of numbers"),
        (lambda a: a.attach_grad(stype="csr"), UnsupportedError, "dense"),
        (lambda a: a.take(a + 1, mode="raise"), IndexError, "index 2 for an axis of size 2"),
        (lambda a: mx.nd.random.normal(0, a), TypeError, "all be numbers, or all be arrays"),
        (lambda a: mx.nd.random.normal(shape=3, out=a), ShapeError, "cannot copy"),
        (lambda a: mx.nd.zeros(-1), ShapeError, "negative"),
        (lambda a: mx.nd.zeros(1, stype="csr"), UnsupportedError, "stype"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(mistake, error, message):
    array = mx.nd.ones((2, 2))
    with pytest.raises(error, match=message):
        mistake(array)
    assert (array.asnumpy() == 1).all()
