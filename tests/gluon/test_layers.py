"""Each layer and loss has MXNet's names, outputs and gradients, hybridized and not."""

import inspect
import json

import numpy as np
import pytest

import modtrain as mx
from tests.oracle import assert_alike, fill, leaves, normal, on_both, one_pass, plain

ROWS, SEQUENCES, IMAGES, VOLUMES = (4, 6), (3, 4, 7), (3, 4, 7, 6), (2, 4, 5, 6, 4)
SPATIAL = {1: SEQUENCES, 2: IMAGES, 3: VOLUMES}

CLASSES = np.array([0, 5, 2, 2], "f")
SIGNS, SHARES = np.sign(normal(1, *ROWS)), 1 / (1 + np.exp(normal(2, *ROWS)))
WEIGHTS, COUNTS = (
    np.array([[1], [0], [2], [0.5]], "f"),
    np.arange(1, 25, dtype="f").reshape(ROWS) % 5 + 1,
)

# How a block is made, and its inputs: shapes for normal values, or the values.
BLOCKS = [
    ("nn.Dense(5)", [IMAGES]),
    ("nn.Dense(5, 'tanh', use_bias=False, flatten=False, in_units=7)", [SEQUENCES]),
    ("nn.Embedding(6, 3)", [CLASSES]),
    ("nn.Dropout(0)", [ROWS]),
    ("nn.Flatten()", [IMAGES]),
    ("nn.BatchNorm()", [IMAGES]),
    ("nn.BatchNorm(-1, 0.5, center=False, in_channels=7)", [SEQUENCES]),
    ("nn.BatchNorm(use_global_stats=True)", [IMAGES]),
    ("nn.BatchNormReLU()", [IMAGES]),
    ("nn.InstanceNorm()", [IMAGES]),
    ("nn.InstanceNorm(axis=2, scale=True)", [IMAGES]),
    ("nn.LayerNorm()", [SEQUENCES]),
    ("nn.LayerNorm(1, scale=False)", [SEQUENCES]),
    ("nn.GroupNorm(2)", [IMAGES]),
    ("nn.HybridLambda('tanh')", [ROWS]),
    ("nn.HybridLambda(lambda F, x, y: F.relu(x) * y)", [ROWS, ROWS]),
    *[(f"nn.Activation('{kind}')", [ROWS]) for kind in ("relu", "softrelu", "softsign")],
    *[
        (f"nn.{each}", [ROWS])
        for each in ("LeakyReLU(0.1)", "ELU(2)", "SELU()", "GELU()", "Swish(2)")
    ],
    ("nn.ReflectionPad2D(2)", [IMAGES]),
    *[
        (f"nn.{layer}".replace("#", str(rank)), [shape])
        for rank, shape in SPATIAL.items()
        for layer in (
            "Conv#D(6, 3, 2, 1, groups=2, activation='relu')",
            "Conv#D(2, 2, dilation=2, use_bias=False, in_channels=4)",
            "MaxPool#D()",
            "MaxPool#D(3, 2, 1, ceil_mode=True)",
            "AvgPool#D(3, 1, 1, count_include_pad=False)",
            "GlobalMaxPool#D()",
            "GlobalAvgPool#D()",
        )
    ],
    ("nn.Conv1DTranspose(3, 3, 2, 1, 1)", [SEQUENCES]),
    (
        "nn.Conv2DTranspose(6, (3, 2), 2, 1, output_padding=(1, 0), groups=2, in_channels=4)",
        [IMAGES],
    ),
    ("nn.Conv3DTranspose(2, 2, 2)", [VOLUMES]),
    ("contrib.nn.SyncBatchNorm(num_devices=1)", [IMAGES]),
    ("contrib.nn.PixelShuffle1D(2)", [SEQUENCES]),
    ("contrib.nn.PixelShuffle2D((2, 3))", [(2, 12, 3, 2)]),
    ("contrib.nn.PixelShuffle3D((2, 1, 3))", [(2, 12, 3, 2, 2)]),
    ("contrib.cnn.DeformableConvolution(2, 3, 2, 1, activation='tanh')", [IMAGES]),
    ("contrib.cnn.DeformableConvolution(2, 2, groups=2, offset_use_bias=False)", [IMAGES]),
    ("contrib.rnn.LSTMPCell(5, 3)", [ROWS, [(4, 3), (4, 5)]]),
    ("contrib.rnn.Conv1DRNNCell((4, 7), 2, 3, 3, activation='relu')", [SEQUENCES, [(3, 2, 5)]]),
    ("contrib.rnn.Conv2DLSTMCell((4, 7, 6), 2, 2, 3, 1, 2, 2)", [IMAGES, [(3, 2, 7, 6)] * 2]),
    (
        "contrib.rnn.Conv3DGRUCell((4, 5, 6, 4), 3, 1, (1, 3, 3), activation='softsign')",
        [VOLUMES, [(2, 3, 5, 6, 4)]],
    ),
    ("rnn.RNN(5)", [SEQUENCES]),
    ("rnn.RNN(5, 2, 'tanh', 'NTC', bidirectional=True)", [SEQUENCES, [(4, 3, 5)]]),
    ("rnn.GRU(5, 2, input_size=7)", [SEQUENCES, [(2, 4, 5)]]),
    ("rnn.LSTM(5, layout='NTC')", [SEQUENCES]),
    ("rnn.LSTM(5, 2, bidirectional=True)", [SEQUENCES, [(4, 4, 5), (4, 4, 5)]]),
    ("rnn.RNNCell(5, 'relu')", [ROWS, [(4, 5)]]),
    ("rnn.GRUCell(5)", [ROWS, [(4, 5)]]),
    ("rnn.LSTMCell(5, activation='softsign')", [ROWS, [(4, 5), (4, 5)]]),
    ("loss.L2Loss()", [ROWS, (24,)]),
    ("loss.L2Loss(3, batch_axis=1)", [ROWS, ROWS, WEIGHTS]),
    ("loss.L1Loss(2)", [ROWS, ROWS, WEIGHTS]),
    ("loss.HuberLoss(0.7)", [ROWS, ROWS]),
    ("loss.SigmoidBCELoss()", [ROWS, SHARES]),
    ("loss.SigmoidBCELoss()", [np.zeros(ROWS, "f"), SHARES]),
    ("loss.SigmoidBCELoss()", [ROWS, SHARES, WEIGHTS, COUNTS[:1]]),
    ("loss.SigmoidBCELoss(from_sigmoid=True)", [SHARES[::-1], SHARES, WEIGHTS, COUNTS[:1]]),
    ("loss.LogisticLoss()", [ROWS, SIGNS]),
    ("loss.LogisticLoss(label_format='binary')", [ROWS, SHARES]),
    ("loss.SoftmaxCELoss()", [ROWS, CLASSES, WEIGHTS]),
    ("loss.SoftmaxCELoss(axis=1)", [(4, 6, 1), CLASSES[:, None]]),
    ("loss.SoftmaxCELoss(sparse_label=False, from_logits=True)", [ROWS, SHARES]),
    ("loss.KLDivLoss()", [ROWS, SHARES]),
    ("loss.KLDivLoss(from_logits=False)", [ROWS, SHARES]),
    ("loss.HingeLoss(2)", [ROWS, SIGNS]),
    ("loss.SquaredHingeLoss()", [ROWS, SIGNS, WEIGHTS]),
    ("loss.TripletLoss(3)", [ROWS, ROWS, ROWS]),
    ("loss.PoissonNLLLoss()", [ROWS, COUNTS]),
    ("loss.CosineEmbeddingLoss(margin=-0.5)", [ROWS, ROWS, SIGNS[:, 0]]),
    ("loss.CTCLoss()", [(2, 6, 4), np.array([[0, 1, -1], [2, 2, 1]], "f")]),
    (
        "loss.CTCLoss('TNC', 'TN')",
        [(6, 2, 4), np.array([[0, 2], [1, 2]], "f"), np.array([6, 4], "f"), np.array([2, 1], "f")],
    ),
]

# MXNet cannot hybridize these.
EAGER_ONLY = [
    ("contrib.nn.Identity()", [ROWS]),
    ("nn.Lambda('tanh')", [ROWS]),
    ("loss.SDMLLoss()", [ROWS, ROWS]),
]


def make(mx, code):
    return eval(code, dict(vars(mx.gluon)) | {"contrib": mx.gluon.contrib})


def arrays(mx, inputs, key="input"):
    if isinstance(inputs, list):
        return [arrays(mx, each, f"{key}{n}") for n, each in enumerate(inputs)]
    return mx.nd.array(normal(key, *inputs) if isinstance(inputs, tuple) else inputs)


def trained(mx, code, inputs, hybridize):
    block, inputs = make(mx, code), arrays(mx, inputs)
    block.initialize()
    block.hybridize(hybridize)
    block(*inputs)
    fill(mx, block)
    predicted = plain(block(*inputs))
    return predicted, one_pass(mx, block, inputs, wanted=int("nn.Embedding" not in code))


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize(("code", "inputs"), BLOCKS, ids=[code for code, _ in BLOCKS])
def test_names_outputs_and_gradients_are_mxnets(mxnet, code, inputs, hybridize):
    on_both(mxnet, lambda mx: trained(mx, code, inputs, hybridize))


@pytest.mark.parametrize(("code", "inputs"), EAGER_ONLY, ids=[code for code, _ in EAGER_ONLY])
def test_so_are_those_of_blocks_that_mxnet_cannot_hybridize(mxnet, code, inputs):
    on_both(mxnet, lambda mx: trained(mx, code, inputs, hybridize=False))


def test_every_layer_and_loss_has_a_case():
    tried = " ".join(code for code, _ in BLOCKS + EAGER_ONLY)
    elsewhere = {"Block", "HybridBlock", "SymbolBlock", "Sequential", "HybridSequential", "Loss"}
    elsewhere |= {"PReLU", "SigmoidBinaryCrossEntropyLoss", "SoftmaxCrossEntropyLoss"}
    names = {*mx.gluon.nn.__all__, *mx.gluon.loss.__all__} - elsewhere
    assert [name for name in names if f".{name}(" not in tried] == []


def test_mxnet_has_no_layer_loss_or_cell_that_we_lack(mxnet):
    data = "data", "data.vision", "data.vision.transforms"
    for family in ("nn", "loss", "rnn", *data, "contrib.cnn", "contrib.data", "contrib.rnn"):
        theirs, ours = (eval(f"gluon.{family}", {"gluon": each.gluon}) for each in (mxnet, mx))
        classes = {n for n, each in vars(theirs).items() if inspect.isclass(each) and n[0] != "_"}
        assert {name for name in classes if not hasattr(ours, name)} <= {"HybridSequential"}, family


@pytest.mark.parametrize(
    ("code", "inputs"), [case for case in BLOCKS if case[0].startswith("nn.")], ids=str
)
def test_a_layer_on_a_symbol_names_its_nodes_and_variables_as_mxnet_does(mxnet, code, inputs):
    def graph(mx):
        block = make(mx, code)
        symbol = block(*[mx.sym.var(f"in{n}") for n in range(len(inputs))])
        nodes = json.loads(symbol.tojson())["nodes"]
        shapes = {name: param.shape for name, param in block.collect_params().items()}
        return [(node["op"], node["name"]) for node in nodes], shapes

    on_both(mxnet, graph)


def test_prelu_has_mxnets_output_and_the_true_gradient_of_its_slope(mxnet):
    def run(mx):
        result = trained(mx, "nn.PReLU(in_channels=4)", [IMAGES], hybridize=True)[1]
        slopes.append(result.pop("gradients")["prelu0_alpha"])
        return result

    slopes = []
    on_both(mxnet, run)
    below = np.minimum(normal("input0", *IMAGES), 0) * normal(0, *IMAGES)
    assert_alike(slopes[0], below.sum((0, 2, 3)))


def test_the_full_poisson_loss_is_mxnets(mxnet):
    """MXNet cannot record it."""
    code = "loss.PoissonNLLLoss(from_logits=False, compute_full=True)"
    on_both(mxnet, lambda mx: make(mx, code)(*arrays(mx, [SHARES, COUNTS])))


def test_a_modulated_deformable_convolution_has_mxnets_names_and_outputs(mxnet):
    """MXNet has its gradient only on a GPU."""

    def run(mx):
        block = make(mx, "contrib.cnn.ModulatedDeformableConvolution(2, 3, num_deformable_group=2)")
        block.initialize()
        block(images := arrays(mx, IMAGES))
        fill(mx, block)
        return block(images), list(block.collect_params())

    on_both(mxnet, run)


def test_a_channels_last_convolution_is_the_transposed_one():
    first, last = (mx.gluon.nn.Conv2D(2, 3, layout=layout) for layout in ("NCHW", "NHWC"))
    images = arrays(mx, IMAGES)
    for layer in (first, last):
        layer.initialize()
    expected = first(images).transpose((0, 2, 3, 1))
    last.weight.set_data(first.weight.data().transpose((0, 2, 3, 1)))
    np.testing.assert_allclose(last(images.transpose((0, 2, 3, 1))), expected, atol=1e-6)


def stack(rnn, kind, *cells):
    cell = kind()
    for each in cells:
        cell.add(each)
    return cell


CELLS = {
    "lstm": lambda rnn: rnn.LSTMCell(7),
    "stack": lambda rnn: stack(
        rnn, rnn.SequentialRNNCell, rnn.GRUCell(5), rnn.DropoutCell(1e-9), rnn.LSTMCell(2)
    ),
    "hybrid stack": lambda rnn: stack(
        rnn, rnn.HybridSequentialRNNCell, rnn.RNNCell(5), rnn.GRUCell(2)
    ),
    "bidirectional": lambda rnn: rnn.BidirectionalCell(rnn.LSTMCell(2), rnn.GRUCell(3)),
    "residual": lambda rnn: rnn.ResidualCell(rnn.GRUCell(7)),
    "zoneout": lambda rnn: rnn.ZoneoutCell(rnn.RNNCell(3)),
}


@pytest.mark.parametrize(
    "way", ["arrays", "lists", "hybridized cell", "hybridized loop", "lengths"]
)
@pytest.mark.parametrize("kind", CELLS)
def test_cells_unroll_as_mxnets_do(mxnet, kind, way):
    def run(mx):
        class Unrolled(mx.gluon.HybridBlock if kind != "stack" else mx.gluon.Block):
            def __init__(self):
                super().__init__()
                with self.name_scope():
                    self.cell = CELLS[kind](mx.gluon.rnn)

            def hybrid_forward(self, F, x, lengths=None):
                merge = way != "lists"
                return self.cell.unroll(4, x, merge_outputs=merge, valid_length=lengths)

            if kind == "stack":

                def forward(self, *inputs):
                    return self.hybrid_forward(mx.nd, *inputs)

        block, inputs = Unrolled(), arrays(mx, [SEQUENCES])
        inputs += [mx.nd.array([4, 1, 2])] * (way == "lengths")
        block.initialize()
        block(*inputs)
        fill(mx, block)
        if way.startswith("hybridized"):
            (block.cell if way.endswith("cell") else block).hybridize()
        return one_pass(mx, block, inputs)

    on_both(mxnet, run)


def test_zoneout_keeps_a_share_of_the_last_states_in_training():
    cell = mx.gluon.rnn.ZoneoutCell(mx.gluon.rnn.RNNCell(100), zoneout_states=0.3)
    cell.initialize()
    with mx.autograd.train_mode():
        _, (state,) = cell(mx.nd.ones((50, 2)), cell.begin_state(mx.nd.ones, batch_size=50))
    assert (state == 1).mean().asscalar() == pytest.approx(0.3, abs=0.03)


def test_a_projected_lstm_has_mxnets_parameters_and_outputs(mxnet):
    def run(mx):
        layer, inputs = (
            mx.gluon.rnn.LSTM(5, 2, projection_size=3, input_size=7),
            arrays(mx, SEQUENCES),
        )
        layer.initialize()
        fill(mx, layer)
        return list(layer.collect_params()), leaves(layer(inputs, layer.begin_state(4)))

    on_both(mxnet, run)


@pytest.mark.parametrize("lengths", [None, [4, 1, 2]], ids=str)
@pytest.mark.parametrize("drop_states", [0, 1e-9])
def test_variational_dropout_unrolls_as_mxnets_does(mxnet, drop_states, lengths):
    def run(mx):
        projected = mx.gluon.contrib.rnn.LSTMPCell(5, 3, input_size=7)
        cell = mx.gluon.contrib.rnn.VariationalDropoutCell(projected, 0.5, drop_states, 0.5)
        cell.initialize()
        fill(mx, cell)
        valid = lengths and mx.nd.array(lengths)
        return cell.unroll(4, arrays(mx, SEQUENCES), merge_outputs=True, valid_length=valid)

    on_both(mxnet, run)


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("drop_states", [0, 0.5])
def test_variational_dropout_keeps_its_mask_through_a_sequence_and_no_longer(
    drop_states, hybridize
):
    base = mx.gluon.rnn.RNNCell(100)
    cell = mx.gluon.contrib.rnn.VariationalDropoutCell(base, 0.2, drop_states, drop_outputs=0.3)
    cell.initialize()
    cell.hybridize(hybridize)
    with mx.autograd.train_mode():
        first, second = (
            cell.unroll(3, arrays(mx, (50, 3, 20)), merge_outputs=True)[0].asnumpy() == 0
            for _ in range(2)
        )
    assert (first == first[:, :1]).all() and (first != second).any()
    assert first.mean() == pytest.approx(0.3, abs=0.03)


def test_a_channels_last_cell_is_the_transposed_one():
    rnn, last_axes = mx.gluon.contrib.rnn, (0, 2, 3, 1)
    first = rnn.Conv2DLSTMCell((4, 7, 6), 2, 3, 3)
    last = rnn.Conv2DLSTMCell((7, 6, 4), 2, 3, 3, conv_layout="NHWC")
    for cell in (first, last):
        cell.initialize()
    for name in ("i2h_weight", "h2h_weight"):
        getattr(last, name).set_data(getattr(first, name).data().transpose(last_axes))
    images = arrays(mx, IMAGES)
    expected = first.unroll(2, [images] * 2)[0][-1].transpose(last_axes)
    found = last.unroll(2, [images.transpose(last_axes)] * 2)[0][-1]
    np.testing.assert_allclose(found, expected, atol=1e-6)
