"""What the table of cases cannot show: bad attributes, random operators, types and stray labels."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import modtrain as mx
from modtrain.errors import LabelError, ModtrainWarning, ShapeError, UnsupportedError
from modtrain.ops import OPERATORS
from modtrain.symbol.lowering import lower
from tests.ops.running import assert_same_pass, random_values, run_ours

data, label = mx.sym.var("data"), mx.sym.var("label")


@pytest.mark.parametrize("text", ["(3, 2)", "(3,2)", "[3, 2]", "(3L, 2L)", " ( 3, 2, ) "])
def test_a_shape_is_read_in_each_of_mxnets_spellings(text):
    assert OPERATORS["Pooling"].parse({"kernel": text}).kernel == (3, 2)


@pytest.mark.parametrize(("text", "value"), [("True", True), ("1", True), ("false", False)])
def test_a_flag_is_read_in_each_of_mxnets_spellings(text, value):
    assert OPERATORS["BatchNorm"].parse({"fix_gamma": text}).fix_gamma is value


def test_numpy_values_are_written_as_plain_numbers():
    conv = mx.sym.Convolution(
        data, kernel=(np.int64(3), 3), pad=np.ones(2, int), num_filter=np.int32(4), no_bias=np.True_
    )
    written = {"kernel": "(3, 3)", "pad": "(1, 1)", "num_filter": "4", "no_bias": "True"}
    assert conv.list_attr() == written


@pytest.mark.parametrize(
    ("op", "attrs", "error", "message"),
    [
        ("FullyConnected", {}, ValueError, "needs the attribute 'num_hidden'"),
        ("FullyConnected", {"num_hidden": "1 + 1"}, ValueError, "'num_hidden' must be an integer"),
        ("FullyConnected", {"num_hidden": 0}, ValueError, "'num_hidden' must be positive"),
        ("FullyConnected", {"num_hidden": 2, "nobias": 1}, UnsupportedError, "attribute 'nobias'"),
        ("Activation", {"act_type": "swish"}, ValueError, "one of relu.*'swish'"),
        ("Pooling", {"kernel": (2, 2), "stride": (1,)}, ValueError, "'stride' must be 2 sizes"),
        ("Convolution", {"kernel": 1, "num_filter": 3, "num_group": 2}, ValueError, "num_group"),
        ("SoftmaxOutput", {"out_grad": True}, UnsupportedError, "'out_grad'"),
        ("Cast", {"dtype": "complex64"}, ValueError, "'dtype'"),
    ],
)
def test_a_bad_attribute_is_named(op, attrs, error, message):
    with pytest.raises(error, match=message):
        getattr(mx.sym, op)(data, **attrs)


@pytest.mark.parametrize(
    "shape", [(5, -1), (-1, -1), (7,), (0, 0, 0, 0), (-4, 3, -1, -2), (0, 0, -3), (-5,), (-4, 2)]
)
def test_an_impossible_reshape_is_refused(shape):
    with pytest.raises(ShapeError, match=r"\(2, 3, 4\) cannot be reshaped"):
        mx.sym.Reshape(data, shape=shape).infer_shape(data=(2, 3, 4))


def test_dropout_drops_its_share_in_training_only():
    values = {"data": np.ones((200, 100), np.float32)}
    symbol = mx.sym.Dropout(data, p=0.2)
    (output,), gradients, _ = run_ours(symbol, values, training=True)
    assert set(np.unique(output)) == {0, 1.25}
    assert (output == 0).mean() == pytest.approx(0.2, abs=0.01)
    np.testing.assert_array_equal(gradients["data"] == 0, output == 0)
    assert (run_ours(symbol, values, training=False).outputs[0] == 1).all()
    assert [lower(symbol, training=mode).is_random for mode in (True, False)] == [True, False]


def test_dropout_can_share_a_draw_along_axes_and_stay_on_in_inference():
    symbol = mx.sym.Dropout(data, axes=(1,), mode="always")
    (output,) = run_ours(symbol, {"data": np.ones((50, 4), np.float32)}, training=False).outputs
    assert {tuple(row) for row in output} == {(0,) * 4, (2,) * 4}
    assert lower(symbol, training=False).is_random


def test_rrelu_draws_slopes_in_training_and_takes_their_mean_in_inference():
    symbol = mx.sym.LeakyReLU(data, act_type="rrelu", lower_bound=0.25, upper_bound=0.75)
    values = {"data": np.full((1, 1000), -1, np.float32)}
    output, slopes = run_ours(symbol, values, training=True).outputs
    np.testing.assert_array_equal(output, -slopes)
    assert (slopes.min(), slopes.max()) == pytest.approx((0.25, 0.75), abs=0.01)
    assert (run_ours(symbol, values, training=False).outputs[0] == -0.5).all()


def test_a_channels_last_convolution_is_the_transposed_one():
    first = mx.sym.Convolution(data, kernel=(3, 2), num_filter=4, pad=(1, 0), name="c")
    last = mx.sym.Convolution(
        data, kernel=(3, 2), num_filter=4, pad=(1, 0), name="c", layout="NHWC"
    )
    values = random_values(first, data=(2, 3, 5, 6))
    moved = {k: v.transpose(0, 2, 3, 1) if v.ndim == 4 else v for k, v in values.items()}
    assert last.infer_shape(data=(2, 5, 6, 3))[:2] == (
        [v.shape for v in moved.values()],
        [(2, 5, 5, 4)],
    )
    (expected,) = run_ours(first, values, training=False).outputs
    (found,) = run_ours(last, moved, training=False).outputs
    np.testing.assert_allclose(found, expected.transpose(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("float64", 1e-5)])
def test_float32_parameters_follow_cast_data(dtype, tolerance):
    def network(net):
        net = mx.sym.Convolution(net, kernel=(3, 3), num_filter=2, name="conv")
        net = mx.sym.BatchNorm(net, name="norm")
        net = mx.sym.LeakyReLU(net, act_type="prelu", name="act")
        return mx.sym.FullyConnected(net, num_hidden=3, name="fc")

    plain, cast = network(data), network(data.astype(dtype))
    values = random_values(plain, data=(4, 2, 5, 5))
    assert run_ours(cast, values, training=False).outputs[0].dtype == dtype
    assert_same_pass(
        run_ours(cast.astype("float32"), values, training=True),
        run_ours(plain, values, training=True),
        tolerance,
    )


def test_a_loss_head_works_in_float32_under_autocast():
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(data, num_hidden=3, no_bias=True), label)
    with torch.autocast("cpu", torch.bfloat16):
        outputs, losses, loss_grads, _ = lower(net, training=True).function(
            torch.ones(2, 4), torch.ones(3, 4), torch.zeros(2)
        )
    assert losses[0].dtype is torch.bfloat16
    assert outputs[0].dtype is loss_grads[0].dtype is torch.float32
    torch.testing.assert_close(outputs[0], torch.full((2, 3), 1 / 3))


@pytest.mark.parametrize("labels", [[0.0, 7.0], [[0], [-3]]], ids=["floats", "integer column"])
def test_a_label_out_of_range_matches_no_class(labels):
    function = lower(mx.sym.SoftmaxOutput(data, label), training=True).function
    _, _, (gradient,), _ = function(torch.zeros(2, 2), torch.tensor(labels))
    assert gradient.tolist() == [[-0.5, 0.5], [0.5, 0.5]]


def test_softmax_over_whole_rows_takes_one_label_a_row():
    function = lower(mx.sym.SoftmaxOutput(data, label), training=True).function
    _, _, (gradient,), _ = function(torch.zeros(1, 2, 2), torch.tensor([3.0]))
    assert gradient.tolist() == [[[0.25, 0.25], [0.25, -0.75]]]
    with pytest.raises(ShapeError, match="preserve_shape or multi_output"):
        function(torch.zeros(1, 2, 2), torch.zeros(1, 2))


def test_softmax_over_images_warns_of_labels_that_it_leaves_unread():
    function = lower(mx.sym.SoftmaxOutput(data, label), training=True).function
    with pytest.warns(ModtrainWarning, match="Only the first are read"):
        _, _, (gradient,), _ = function(torch.zeros(1, 2, 1, 1), torch.tensor([[[1.0], [0]]]))
    assert gradient.flatten().tolist() == [0.5, -0.5]
    scores = mx.nd.zeros((1, 2, 1, 1))
    assert mx.nd.SoftmaxOutput(scores, mx.nd.zeros(1)).asnumpy().ravel().tolist() == [0.5, 0.5]


def test_an_embedding_index_out_of_range_takes_the_nearest_row():
    rows = mx.nd.Embedding(mx.nd.array([-1, 9]), mx.nd.array([[1], [2]]), input_dim=2, output_dim=1)
    assert rows.asnumpy().tolist() == [[1], [2]]


def test_same_pooling_gives_a_window_for_each_stride(mxnet):
    # MXNet runs this only in float64, and only with a pad of three sizes.
    values = np.random.RandomState(0).normal(size=(2, 3, 10))
    attrs = {"kernel": 4, "stride": 3, "pad": (0, 0, 0), "pooling_convention": "same"}
    ours, theirs = (
        nd.Pooling(nd.array(values, dtype="float64"), **attrs) for nd in (mx.nd, mxnet.nd)
    )
    np.testing.assert_array_equal(ours.asnumpy(), theirs.asnumpy(), strict=True)


def test_a_transposed_convolution_reaches_its_target_shape(mxnet):
    # MXNet runs this only in float64.
    def run(nd):
        images, weight = (nd.array(values[name], dtype="float64") for name in ("data", "weight"))
        return nd.Deconvolution(images, weight, num_filter=2, **attrs).asnumpy()

    attrs = {"kernel": (3, 4), "stride": (2, 3), "target_shape": (8, 11)}
    random = np.random.RandomState(0)
    values = {"data": random.normal(size=(2, 3, 4, 5)), "weight": random.normal(size=(3, 2, 3, 4))}
    np.testing.assert_allclose(run(mx.nd), run(mxnet.nd))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("mode", "layer", "options"),
    [
        ("rnn_relu", torch.nn.RNN, {"nonlinearity": "relu"}),
        ("rnn_tanh", torch.nn.RNN, {}),
        ("gru", torch.nn.GRU, {}),
        ("lstm", torch.nn.LSTM, {"proj_size": 2}),
    ],
)
def test_rnn_with_lengths_is_torchs_on_packed_sequences(mode, layer, options):
    net, steps, lengths = (
        layer(4, 3, 2, bidirectional=True, **options),
        torch.randn(5, 3, 4),
        [2, 5, 1],
    )
    named = sorted(net.named_parameters(), key=lambda pair: pair[0].startswith("bias"))
    begin = [torch.randn(4, 3, size) for size in ((2, 3) if mode == "lstm" else (3,))]
    packed = pack_padded_sequence(steps, lengths, enforce_sorted=False)
    outputs, final = net(packed, tuple(begin) if mode == "lstm" else begin[0])
    expected = [pad_packed_sequence(outputs)[0], *(final if mode == "lstm" else [final])]

    found = mx.nd.RNN(
        *map(mx.nd.array, (steps, torch.cat([value.flatten() for _, value in named]), *begin)),
        sequence_length=mx.nd.array(lengths),
        use_sequence_length=True,
        mode=mode,
        state_size=3,
        num_layers=2,
        bidirectional=True,
        state_outputs=True,
        projection_size=options.get("proj_size"),
    )
    torch.testing.assert_close(list(map(torch.from_dlpack, found)), expected)


def test_an_lstm_clips_its_cell_state_at_each_step():
    # Gates wide open, so that each step adds 1 to the cell.
    ones, zeros = mx.nd.ones((3, 1, 1)), mx.nd.zeros((1, 1, 1))
    attrs = {"mode": "lstm", "state_size": 1, "num_layers": 1, "lstm_state_clip_max": 1.5}
    output = mx.nd.RNN(ones, mx.nd.full(16, 20), zeros, zeros, lstm_state_clip_min=-9, **attrs)
    np.testing.assert_allclose(output.asnumpy().ravel(), np.tanh([1, 1.5, 1.5]), rtol=1e-6)


def test_rnn_drops_values_between_layers_in_training_only():
    def outputs(p, training):
        net = mx.sym.RNN(data, mode="gru", state_size=4, num_layers=2, p=p, name="rnn")
        return run_ours(net, random_values(net, data=(3, 2, 4)), training=training).outputs[0]

    np.testing.assert_array_equal(outputs(0.5, False), outputs(0, False))
    assert not np.allclose(outputs(0.5, True), outputs(0, True))
    assert outputs(0.5, True).all()


def test_a_modulated_convolution_weighs_a_plain_one_of_the_moved_image():
    images, weight = torch.randn(2, 3, 5, 6), torch.randn(4, 3, 3, 3)
    down = torch.tensor([0.5, 0]).repeat(9).reshape(1, 18, 1, 1).expand(2, 18, 5, 6)
    inputs = map(mx.nd.array, (images, down, torch.full((2, 9, 5, 6), 0.25), weight))
    found = mx.nd.contrib.ModulatedDeformableConvolution(
        *inputs, kernel=(3, 3), pad=(1, 1), num_filter=4, no_bias=True
    )
    padded = torch.nn.functional.pad(images, (1, 1, 1, 2))
    expected = torch.conv2d((padded[:, :, :-1] + padded[:, :, 1:]) / 2, weight) / 4
    torch.testing.assert_close(torch.from_dlpack(found), expected)


def test_the_gradient_of_softmax_cross_entropy_is_softmax_outputs():
    values = random_values(mx.sym.SoftmaxOutput(data, label), data=(3, 4), label=np.arange(3))
    summed, head = (
        run_ours(symbol, values, training=True).gradients["data"]
        for symbol in (
            mx.sym.make_loss(mx.sym.softmax_cross_entropy(data, label)),
            mx.sym.SoftmaxOutput(data, label),
        )
    )
    np.testing.assert_allclose(summed, head, atol=1e-6)


def test_ctc_passes_over_a_label_that_cannot_fit_and_names_one_out_of_range():
    values = {"data": np.ones((3, 1, 4), np.float32), "label": np.ones((1, 3), np.float32)}
    (loss,), gradients, _ = run_ours(mx.sym.CTCLoss(data, label), values, training=True)
    assert not loss.any() and not gradients["data"].any()
    with pytest.raises(LabelError, match="label 4, but has 4 classes"):
        mx.nd.CTCLoss(mx.nd.ones((3, 1, 4)), mx.nd.array([[4]]))


def test_suppression_and_region_pooling_can_be_exported():
    class Detector(torch.nn.Module):
        def forward(self, *tensors):
            return program.function(*tensors)[0]

    kept = mx.sym.contrib.box_nms(data, overlap_thresh=0.1, topk=6, coord_start=1, score_index=1)
    program = lower(mx.sym.ROIPooling(label, kept.relu(), (2, 2), 4), training=False)
    first, second = ((torch.randn(1, 2, 5, 5), torch.rand(8, 5).sort().values) for _ in range(2))
    exported = torch.export.export(Detector(), first).module()
    torch.testing.assert_close(exported(*second), Detector()(*second))
