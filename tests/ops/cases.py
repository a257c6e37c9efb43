"""The table of cases: an operator, its inputs and its attributes.

An input is a shape, filled with normal values, or an array. Those left out are inferred.
"""

from typing import NamedTuple

import numpy as np

from modtrain.ops.binary import ARITHMETIC, COMPARISONS

_random = np.random.RandomState(0)


class Case(NamedTuple):
    op: str
    inputs: tuple
    attrs: dict

    def __str__(self):
        shapes = ["x".join(map(str, getattr(given, "shape", given))) for given in self.inputs]
        attrs = [f"{key}={value}" for key, value in self.attrs.items()]
        return "-".join([self.op, *shapes, *attrs]).replace(" ", "")


CASES = []
# These draw random values, so MXNet's agree with ours in distribution alone.
RANDOM_CASES = []
# MXNet cannot run these on a CPU in float32. test_operators.py has other oracles for them.
GPU_ONLY_CASES = []
# MXNet gets these right only on arrays, or not in the result's shape.
ARRAY_CASES = []


def case(op, *inputs, among=CASES, **attrs):
    among.append(Case(op, inputs, attrs))


def between(low, high, *shape):
    return _random.uniform(low, high, shape)


def boxes(*shape, size=1):
    corner = between(0, 0.6, *shape, 2)
    return np.concatenate([corner, corner + between(0.15, 0.4, *shape, 2)], -1) * size


def integers(low, high, *shape):
    return _random.randint(low, high, shape)


SEQUENCE, IMAGE, VOLUME = (2, 4, 9), (2, 4, 7, 6), (2, 4, 5, 6, 4)

case("FullyConnected", (3, 4), num_hidden=5)
case("FullyConnected", (3,), num_hidden=2)
case("FullyConnected", IMAGE, num_hidden=5, no_bias=True)
case("FullyConnected", SEQUENCE, num_hidden=5, flatten=False)

case("dot", (4,), (4,))
case("dot", (3, 4), (4,))
case("dot", (2, 3, 4), (4, 5, 2))
case("dot", (4, 3), (4, 5), transpose_a=True)
case("dot", (4, 2, 3), (2, 5, 4), transpose_a=True, transpose_b=True)

case("Convolution", SEQUENCE, kernel=3, num_filter=2, stride=2, pad=1)
case("Convolution", IMAGE, kernel=(3, 2), num_filter=3, workspace=64, cudnn_tune="off")
case("Convolution", IMAGE, kernel=(3, 3), num_filter=6, num_group=2, no_bias=True, layout="NCHW")
case("Convolution", IMAGE, kernel=(3, 3), num_filter=4, num_group=4, stride=(2, 1), pad=(1, 2))
case("Convolution", IMAGE, kernel=(3, 2), num_filter=2, dilate=(2, 3), pad=(1, 0))
case("Convolution", VOLUME, kernel=(2, 3, 2), num_filter=2, stride=(1, 2, 1), pad=(1, 0, 1))

for kind in ("max", "avg", "sum"):
    for data in (SEQUENCE, IMAGE, VOLUME):
        case("Pooling", data, pool_type=kind, global_pool=True)
    case("Pooling", IMAGE, pool_type=kind, kernel=(2, 2), global_pool=True)
    case("Pooling", IMAGE, pool_type=kind, kernel=(2, 3))
    case("Pooling", IMAGE, pool_type=kind, kernel=(3, 3), pad=(2, 1), stride=(2, 2))
    case("Pooling", IMAGE, pool_type=kind, kernel=(2, 2), stride=(2, 2), layout="NHWC")
    for convention in ("valid", "full"):
        shared = {"pool_type": kind, "pooling_convention": convention}
        case("Pooling", SEQUENCE, kernel=4, stride=2, pad=1, **shared)
        case("Pooling", IMAGE, kernel=(2, 2), stride=(2, 2), **shared)
        case("Pooling", IMAGE, kernel=(3, 3), stride=(2, 2), pad=(1, 1), **shared)
        case("Pooling", IMAGE, kernel=(3, 3), stride=(3, 3), pad=(1, 1), **shared)
        case("Pooling", VOLUME, kernel=(2, 3, 3), stride=(2, 2, 1), pad=(0, 1, 1), **shared)
        if kind == "avg":
            shared["count_include_pad"] = False
            case("Pooling", IMAGE, kernel=(3, 3), stride=(2, 2), pad=(1, 1), **shared)
            case("Pooling", SEQUENCE, kernel=5, stride=2, pad=3, **shared)
case("Pooling", (1, 2, 6), kernel=1, stride=4, pooling_convention="full")
for power in (1, 2, 3):
    case("Pooling", between(0.5, 2, *IMAGE), pool_type="lp", p_value=power, kernel=(2, 2))

for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
    case("Activation", IMAGE, act_type=kind)
for kind in ("leaky", "prelu", "elu", "selu", "gelu"):
    case("LeakyReLU", IMAGE, act_type=kind)
case("LeakyReLU", (3, 4), slope=0.1)
case("LeakyReLU", (3, 4), act_type="elu", slope=0.7)
case("LeakyReLU", (3, 4), act_type="prelu")
case("LeakyReLU", IMAGE, (1,), act_type="prelu")

case("BatchNorm", IMAGE)
case("BatchNorm", (5, 3), fix_gamma=False, eps=0.1, momentum=0.5)
case("BatchNorm", (1, 3), fix_gamma=False)
case("BatchNorm", (1, 3, 2, 2), fix_gamma=False)
case("BatchNorm", VOLUME, fix_gamma=False)
case("BatchNorm", IMAGE, use_global_stats=True)
case("BatchNorm", IMAGE, use_global_stats=True, fix_gamma=False)
case("BatchNorm", (5, 3), output_mean_var=True)
for axis in (0, 2, -1):
    case("BatchNorm", IMAGE, axis=axis, fix_gamma=False)

case("LRN", IMAGE, nsize=3)
case("LRN", IMAGE, nsize=5, alpha=0.5, beta=0.6, knorm=1)

case("Dropout", IMAGE, p=0)
case("Dropout", IMAGE, p=0, axes=(2, 3), mode="always")

for op in ("softmax", "log_softmax"):
    case(op, SEQUENCE)
    case(op, IMAGE, axis=1, temperature=2.5)
    case(op, (3, 4), dtype="float64")
case("softmax", SEQUENCE, integers(0, 5, 2, 9).astype("int32"), axis=1, use_length=True)
case("SoftmaxActivation", (3, 4))
case("SoftmaxActivation", IMAGE, mode="channel")

for normalization in ("null", "batch", "valid"):
    for use_ignore in (False, True):
        shared = {"normalization": normalization, "use_ignore": use_ignore, "ignore_label": 1}
        case("SoftmaxOutput", (6, 3), np.array([0, 1, 2, 1, 0, 2]), grad_scale=2, **shared)
        case("SoftmaxOutput", IMAGE, integers(0, 4, 2, 7, 6), multi_output=True, **shared)
        case("SoftmaxOutput", SEQUENCE, integers(0, 9, 2, 4), preserve_shape=True, **shared)
    case("SoftmaxOutput", (3, 4), between(0, 1, 3, 4), grad_scale=3, normalization=normalization)
    case("MakeLoss", (4, 3), grad_scale=2, valid_thresh=0.3, normalization=normalization)
case("SoftmaxOutput", (3, 4), np.array([0, -1, 3]), smooth_alpha=0.2, use_ignore=True)
case("SoftmaxOutput", (2, 4), np.array([-1, -1]), use_ignore=True, normalization="valid")
case("SoftmaxOutput", IMAGE, integers(0, 4, 2, 42), multi_output=True)
case("SoftmaxOutput", IMAGE, integers(0, 4, 2, 1, 7, 6), multi_output=True)
case("SoftmaxOutput", (3, 1, 4), integers(0, 4, 3, 1))
for op in ("LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"):
    case(op, (3,))
    case(op, (3, 1))
    case(op, (3, 1), (3, 1))
    case(op, SEQUENCE, grad_scale=3)
case("make_loss", (4, 3))
case("BlockGrad", (4, 3))

for shape, reverse in [
    ((8, -1), False),
    ((0, -1), False),
    ((-1, 0, 0), False),
    ((-1, 0, 0), True),
    ((-2,), False),
    ((2, -2, 1), False),
    ((-3, -3), False),
    ((0, -3, -2), False),
    ((-2, -3), True),
    ((0, -4, 2, -1, -2), False),
    ((-4, -1, 2, -2), False),
]:
    case("Reshape", IMAGE, shape=shape, reverse=reverse)
case("Reshape", IMAGE, target_shape=(4, 0))
case("Reshape", IMAGE, target_shape=(9, 0, 6), keep_highest=True)
case("Flatten", IMAGE)
case("Flatten", (3,))
case("transpose", IMAGE)
case("transpose", IMAGE, axes=(0, 2, 3, 1))
case("SwapAxis", IMAGE, dim1=1, dim2=3)
case("SwapAxis", IMAGE, dim2=-1)
for axis in (0, 2, -1):
    case("expand_dims", (2, 3), axis=axis)
for axis in (None, 0, (0, -2)):
    case("squeeze", (1, 3, 1, 2), axis=axis)
case("squeeze", (1, 1))
case("slice_axis", IMAGE, axis=2, begin=1, end=4)
case("slice_axis", IMAGE, axis=-1, begin=-4, end=None)
case("slice_axis", IMAGE, axis=1, begin=0, end=-1)
case("SliceChannel", IMAGE, num_outputs=2)
case("SliceChannel", IMAGE, num_outputs=1)
case("SliceChannel", IMAGE, num_outputs=6, axis=-1, squeeze_axis=True)
case("Concat", (2, 3), (2, 1), (2, 4), num_args=3)
case("Concat", IMAGE, IMAGE, num_args=2, dim=-1)
case("Concat", (2, 3), num_args=1, dim=0)
case("add_n", (2, 3), (2, 3), (2, 3), num_args=3)
for dtype in ("float16", "float64"):
    case("Cast", (2, 3), dtype=dtype)
case("clip", np.arange(-2, 4), a_min=-1, a_max=2)

case("Embedding", integers(0, 5, 3, 4).astype("int32"), input_dim=5, output_dim=2)
case("pick", (3, 4), integers(-2, 7, 3))
case("pick", (3, 4), integers(0, 4, 3, 1), keepdims=True)
case("pick", SEQUENCE, integers(-6, 9, 2, 9), axis=1, mode="wrap")
case("pick", (4,), np.array([2]))
case("one_hot", integers(-1, 6, 2, 4), depth=4)
case("one_hot", integers(0, 3, 4), depth=3, on_value=5, off_value=-1, dtype="int32")

for op in ("sum", "mean", "max", "min", "prod"):
    case(op, SEQUENCE)
    case(op, SEQUENCE, keepdims=True)
    case(op, integers(1, 4, *SEQUENCE), axis=-1)
    case(op, IMAGE, axis=(0, 2), keepdims=True)
    case(op, IMAGE, axis=1, exclude=True)
    case(op, (2, 3), axis=(0, 1), exclude=True)
case("norm", SEQUENCE)
case("norm", SEQUENCE, ord=1, axis=1, keepdims=True)
for op in ("argmax", "argmin"):
    case(op, SEQUENCE)
    case(op, (5,), axis=0)
    case(op, SEQUENCE, axis=1)
    case(op, SEQUENCE, axis=-1, keepdims=True)

for op in ("_copy", "abs", "negative", "relu", "sigmoid", "sign", "softsign", "square", "erf"):
    case(op, (3, 4))
for op in ("cos", "sin", "tan", "arccos", "arcsin", "arctan", "degrees", "radians"):
    case(op, between(-0.9, 0.9, 3, 4))
for op in ("cosh", "sinh", "tanh", "arcsinh", "arctanh", "exp", "expm1"):
    case(op, between(-0.9, 0.9, 3, 4))
for op in ("log", "log10", "log1p", "log2", "sqrt", "rsqrt", "reciprocal", "arccosh"):
    case(op, between(1.1, 3, 3, 4))
for op in ("ceil", "floor", "fix", "trunc", "round", "rint"):
    case(op, np.arange(-11, 12) / 4)
for op in ("logical_not", "ones_like", "zeros_like"):
    case(op, np.arange(-1, 2))

for function, forms in (ARITHMETIC | COMPARISONS).items():
    # Few distinct values make for ties; these are also safe to divide by and to raise to powers.
    lhs, rhs, row = (integers(1, 4, *shape) / 2 for shape in [(3, 4), (3, 4), (4,)])
    if function != "power":
        lhs[0], rhs[:, 0] = -lhs[0], -rhs[:, 0]
    if function.startswith("logical"):
        lhs[1], rhs[:, 1] = 0, 0
    case(forms.same_shape.split()[0], lhs, rhs)
    case(forms.broadcast.split()[0], lhs[:, :1], row)
    for names in filter(None, (forms.scalar, forms.scalar_first)):
        case(names.split()[0], lhs, scalar=1.5)

case("Convolution_v1", IMAGE, kernel=(3, 3), num_filter=4, num_group=2, pad=(1, 1), stride=(2, 1))
case("Deconvolution", SEQUENCE, kernel=3, num_filter=2, stride=2, pad=1, adj=1)
case("Deconvolution", IMAGE, kernel=(4, 4), num_filter=6, stride=(2, 2), pad=(1, 1), num_group=2)
case("Deconvolution", IMAGE, kernel=(3, 2), num_filter=3, dilate=(2, 3), no_bias=False)
case(
    "Deconvolution",
    IMAGE,
    kernel=(3, 3),
    num_filter=2,
    stride=(2, 2),
    target_shape=(14, 11),
    among=GPU_ONLY_CASES,
)
case("Deconvolution", IMAGE, kernel=(2, 2), num_filter=2, pad=(1, 0), target_shape=(0, 0))
case("Deconvolution", VOLUME, kernel=(2, 3, 2), num_filter=2, stride=(2, 1, 2), adj=(1, 0, 0))
op, shared = "_contrib_DeformableConvolution", {"kernel": (3, 3), "num_filter": 2, "pad": (1, 1)}
case(op, IMAGE, (2, 18, 7, 6), **shared)
groups = {"num_group": 2, "num_deformable_group": 2, "stride": (2, 1), "dilate": (1, 2)}
case(op, IMAGE, (2, 24, 3, 4), kernel=(3, 2), num_filter=4, no_bias=True, **groups)
op = "_contrib_ModulatedDeformableConvolution"
case(op, IMAGE, (2, 18, 7, 6), (2, 9, 7, 6), among=GPU_ONLY_CASES, **shared)

for kind in ("max", "avg", "sum"):
    case("Pooling_v1", IMAGE, pool_type=kind, global_pool=True, kernel=(1, 1))
    for convention in ("valid", "full"):
        shared = {"pool_type": kind, "pooling_convention": convention}
        case("Pooling_v1", IMAGE, kernel=(3, 3), stride=(2, 2), pad=(1, 1), **shared)
for size in ((), 3, (2, 4), (9, 7)):
    case("_contrib_AdaptiveAvgPooling2D", IMAGE, output_size=size)

case("BatchNorm_v1", IMAGE, fix_gamma=False)
case("_contrib_BatchNormWithReLU", IMAGE, fix_gamma=False)
case("_contrib_SyncBatchNorm", IMAGE, key="a")
case("_contrib_SyncBatchNorm", (5, 3), key="b", fix_gamma=False, momentum=0.5)
case("LayerNorm", SEQUENCE)
case("LayerNorm", IMAGE, axis=1, eps=0.1, output_mean_var=True)
case("InstanceNorm", SEQUENCE)
case("InstanceNorm", IMAGE, eps=0.1)
case("GroupNorm", SEQUENCE)
case("GroupNorm", IMAGE, num_groups=2, eps=0.1, output_mean_var=True)
case("L2Normalization", (3, 4))
for mode in ("instance", "channel", "spatial"):
    case("L2Normalization", IMAGE, mode=mode, eps=0.1)

case("UpSampling", IMAGE, scale=3, sample_type="nearest", num_args=1)
case("UpSampling", (2, 3, 4, 6), (2, 1, 2, 3), scale=2, sample_type="nearest", num_args=2)
shared = {"sample_type": "nearest", "multi_input_mode": "sum", "num_args": 2}
case("UpSampling", (2, 3, 4, 6), (2, 3, 2, 3), scale=1, **shared)
for scale in (1, 2, 3, 4):
    case("UpSampling", IMAGE, scale=scale, sample_type="bilinear", num_filter=4, num_args=1)
op = "_contrib_BilinearResize2D"
case(op, IMAGE, height=10, width=4)
case(op, IMAGE, height=3, width=13, align_corners=False)
case(op, IMAGE)
case(op, (1, 2, 10, 6), scale_height=0.7, scale_width=2.4)
case(op, IMAGE, scale_height=2, scale_width=3, mode="odd_scale")
case(op, IMAGE, (2, 1, 9, 4), mode="like")
for mode in ("to_even_down", "to_even_up", "to_odd_down", "to_odd_up"):
    case(op, IMAGE, mode=mode)
case("GridGenerator", (2, 6), transform_type="affine", target_shape=(3, 4))
case("GridGenerator", (2, 2, 3, 4), transform_type="warp")
case("BilinearSampler", IMAGE, between(-1.3, 1.3, 2, 2, 3, 5))
shared = {"transform_type": "affine", "sampler_type": "bilinear", "target_shape": (4, 5)}
case("SpatialTransformer", IMAGE, between(-0.3, 0.3, 2, 6), **shared)

case("Crop", IMAGE, h_w=(3, 4), offset=(2, 1), num_args=1)
case("Crop", IMAGE, h_w=(4, 3), center_crop=True, num_args=1)
case("Crop", IMAGE, (2, 1, 5, 2), offset=(1, 3), num_args=2)
for mode in ("constant", "edge", "reflect"):
    case("Pad", IMAGE, mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 3, 0), constant_value=1.5)
    case("Pad", VOLUME, mode=mode, pad_width=(0, 0, 0, 0, 1, 0, 0, 2, 3, 1))
case("slice", IMAGE, begin=(0, 1), end=(1, 3))
case("slice", IMAGE, begin=(None, -3, 1, 2), end=(None, None, -1, 99), step=(None, 1, 2, 3))
case("slice", SEQUENCE, begin=(None, 3, -2), end=(None, 0, None), step=(-1, -2, -3))
case("slice_like", IMAGE, (1, 3, 7, 2))
case("slice_like", IMAGE, (1, 3, 5, 2), axes=(1, -1))
case("slice_like", IMAGE, (5, 2), axes=1)
case("_split_v2", IMAGE, indices=(0, 2, 3), axis=2)
case("_split_v2", IMAGE, indices=(), sections=4, squeeze_axis=True)
case("reshape_like", (2, 6), (3, 2, 2))
case("reshape_like", (30, 7), (15, 2, 4), lhs_begin=0, lhs_end=1, rhs_begin=0, rhs_end=2)
case("reshape_like", (3, 10), (4, 2, 5), lhs_begin=-1, rhs_begin=1)
case("reverse", IMAGE, axis=1)
case("reverse", IMAGE, axis=(0, 3))
case("depth_to_space", (2, 8, 3, 2), block_size=2)
case("space_to_depth", (2, 2, 6, 3), block_size=3)
case("stack", (2, 3), (2, 3), num_args=2)
case("stack", (2, 3), (2, 3), (2, 3), num_args=3, axis=-1)
case("_rnn_param_concat", (4,), (3,), num_args=2, dim=0)
for reps in (2, (2, 3), (2, 1, 3)):
    case("tile", (2, 3), reps=reps)
for axis in (None, 0, -1):
    case("repeat", (2, 3), repeats=2, axis=axis)
for axis in (None, 0, 1):
    case("_np_cumsum", (2, 3), axis=axis)
case("broadcast_to", (2, 1, 1), shape=(0, 3, 4))
case("broadcast_axis", (1, 2, 1), axis=(0, 2), size=(2, 3))
case("broadcast_axis", (1, 2, 1), axis=2, size=3)
case("broadcast_like", (1, 3), (4, 3))
case("broadcast_like", (2, 1, 1), (5, 4), lhs_axes=(1, -1), rhs_axes=(1, 0))
case("shape_array", IMAGE)
case("size_array", IMAGE)

case("take", (5, 3), integers(0, 5, 2, 4))
case("take", SEQUENCE, integers(-3, 12, 5), axis=-1)
case("take", SEQUENCE, integers(-6, 9, 2, 3), axis=1, mode="wrap")
case("take", (5, 3), integers(0, 5, 4), mode="raise")
case("batch_take", (3, 4), integers(0, 4, 3).astype("int32"))
case("gather_nd", SEQUENCE, integers(0, 2, 2, 5))
case("gather_nd", (3, 4), integers(0, 3, 2, 2, 3))
case("scatter_nd", (3, 2), np.array([[0, 1, 1], [2, 0, 3]]), shape=(2, 4, 2))
case("where", integers(-1, 2, 3, 4), (3, 4))
case("where", np.array([1, 0, 2]), (3, 4), (3, 4))
case("diag", (3,), k=-1)
case("diag", (3, 4), k=2)
case("diag", IMAGE, k=-1, axis1=3, axis2=1)

for ascend in (True, False):
    for axis in (-1, 1, None):
        case("sort", SEQUENCE, axis=axis, is_ascend=ascend)
        case("argsort", SEQUENCE, axis=axis, is_ascend=ascend)
    for kind in ("value", "indices", "mask", "both"):
        case("topk", SEQUENCE, k=3, axis=1, ret_typ=kind, is_ascend=ascend)
case("argsort", (5,), dtype="int32")
case("topk", SEQUENCE)
case("topk", SEQUENCE, k=0, dtype="int32")
case("topk", SEQUENCE, k=4, axis=None, ret_typ="both")
case("argmax_channel", (3, 4))
case("moments", IMAGE, axes=(0, 2))
case("moments", (3, 4), axes=(0, 1), keepdims=True)
for op in ("nansum", "nanprod"):
    case(op, np.array([[1, np.nan, 3], [2, 4, np.nan]]), axis=1)

case("batch_dot", (2, 3, 4), (2, 4, 5))
case("batch_dot", (2, 4, 3), (2, 5, 4), transpose_a=True, transpose_b=True)
case("batch_dot", (2, 2, 3, 4), (2, 2, 5, 4), transpose_b=True)
case("_linalg_gemm2", (3, 4), (5, 4), transpose_b=True, alpha=2)
case("_linalg_gemm2", (4, 2, 3), (4, 2, 5), transpose_a=True, axis=0)
case("_contrib_interleaved_matmul_selfatt_qk", (3, 2, 24), heads=2)
case("_contrib_interleaved_matmul_selfatt_valatt", (3, 2, 24), (4, 3, 3), heads=2)

for op in ("cbrt", "rcbrt", "gamma", "gammaln"):
    case(op, np.array([-2.5, -1.3, -0.4, 0.3, 1, 3.7]))
case("erfinv", between(-0.8, 0.8, 3, 4))
for op in ("_contrib_div_sqrt_dim", "_contrib_round_ste", "_contrib_sign_ste", "smooth_l1"):
    case(op, (3, 4))
case("smooth_l1", (6, 4), scalar=2)
case("hard_sigmoid", (6, 4), alpha=0.6, beta=0.3)
case("_contrib_gradientmultiplier", (3, 4), scalar=-0.5)
case("_image_to_tensor", integers(0, 256, 2, 4, 5, 3))
case("_image_normalize", (2, 3, 4, 5), mean=(0.1, 0.2, 0.3), std=2)
case("amp_cast", (2, 3), dtype="float16")
case("amp_multicast", (2, 3), (4,), num_outputs=2)
case("softmin", SEQUENCE, axis=1, temperature=2)
case("softmax_cross_entropy", (3, 4), integers(0, 4, 3))
case("SVMOutput", (5, 4), integers(0, 4, 5))
case("SVMOutput", (5, 4), integers(0, 4, 5), margin=0.5, regularization_coefficient=2, use_linear=1)

STEPS, LENGTHS = (5, 3, 4), np.array([2, 5, 1])
for op in ("SequenceLast", "SequenceMask", "SequenceReverse"):
    case(op, STEPS)
    case(op, STEPS, LENGTHS, use_sequence_length=True)
case("SequenceLast", (3, 5, 2, 2), LENGTHS, use_sequence_length=True, axis=1)
case("SequenceMask", (3, 5), LENGTHS, use_sequence_length=True, axis=1, value=-2)
case("CTCLoss", (6, 3, 4), np.array([[1, 1, 2], [3, 0, 0], [2, 3, 0]]))
case("CTCLoss", (6, 3, 4), np.array([[0, 0, 2], [1, -1, -1], [2, 0, -1]]), blank_label="last")
shared = {"use_data_lengths": True, "use_label_lengths": True}
case(
    "CTCLoss",
    (6, 2, 4),
    np.array([[1, 2, 2], [3, 1, 2]]),
    np.array([6, 4]),
    np.array([3, 2]),
    **shared,
)

for mode in ("rnn_relu", "rnn_tanh", "gru", "lstm"):
    case("RNN", STEPS, mode=mode, state_size=2, num_layers=1)
    shared = {"mode": mode, "state_size": 2, "num_layers": 2, "bidirectional": True}
    case("RNN", STEPS, state_outputs=True, **shared)
    shared["num_layers"] = 1
    case("RNN", (2, 3, 4), use_sequence_length=True, among=GPU_ONLY_CASES, **shared)
shared = {"mode": "lstm", "state_size": 3, "num_layers": 2, "among": GPU_ONLY_CASES}
case("RNN", (2, 3, 4), projection_size=2, state_outputs=True, **shared)
case("RNN", (2, 3, 4), lstm_state_clip_min=-0.1, lstm_state_clip_max=0.2, **shared)

case("_zeros", shape=(2, 3))
case("_ones", shape=4, dtype="int32")
case("_full", shape=(2, 3), value=1.5, dtype="float64")
case("_arange", start=4)
case("_arange", start=3, stop=-1, step=-0.75, repeat=2)
case("_linspace", start=1, stop=2, num=5)
case("_linspace", start=1, stop=-2, num=4, endpoint=False)
case("_eye", N=3)
case("_eye", N=3, M=5, k=1)
case("_contrib_arange_like", (2, 3), start=1, step=0.5)
case("_contrib_arange_like", SEQUENCE, axis=-1)

REGIONS = np.concatenate([integers(0, 2, 6, 1), boxes(6, size=17) - 2], 1)
case("ROIPooling", IMAGE, REGIONS, pooled_size=(2, 3), spatial_scale=0.5)
case("ROIPooling", IMAGE, REGIONS, pooled_size=(3, 3), spatial_scale=1)
shared = {"pooled_size": (2, 2), "spatial_scale": 0.6}
case("_contrib_ROIAlign", IMAGE, REGIONS, **shared)
case("_contrib_ROIAlign", IMAGE, REGIONS, sample_ratio=2, aligned=True, **shared)
case("_contrib_ROIAlign", (2, 8, 7, 6), REGIONS, position_sensitive=True, **shared)
case("_contrib_ROIAlign", IMAGE, REGIONS, pooled_size=(1, 3), spatial_scale=1, sample_ratio=3)
shared = {"spatial_scale": 0.5, "output_dim": 2}
case("_contrib_PSROIPooling", (2, 8, 7, 6), REGIONS, pooled_size=2, **shared)
case("_contrib_PSROIPooling", (2, 8, 7, 6), REGIONS, pooled_size=4, group_size=2, **shared)


def records(*shape):
    return np.concatenate(
        [integers(0, 3, *shape, 1), between(-0.2, 1, *shape, 1), boxes(*shape)], -1
    )


op = "_contrib_box_nms"
case(op, records(30), overlap_thresh=0.2)
case(op, records(2, 700), overlap_thresh=0.4, id_index=0)
case(op, records(2, 2, 30), overlap_thresh=0.1, id_index=0, topk=12, valid_thresh=0.3)
case(op, records(2, 30), overlap_thresh=0.2, id_index=0, background_id=1, force_suppress=True)
case(op, records(2, 30)[..., [2, 3, 4, 5, 1]], coord_start=0, score_index=4, out_format="center")
case(op, records(2, 30), overlap_thresh=0.3, in_format="center")
case("_contrib_box_iou", boxes(2, 3), boxes(4))
case("_contrib_box_iou", boxes(3), boxes(4), format="center")
case("_contrib_box_decode", (2, 5, 4), boxes(1, 5), std0=0.1, std1=0.2, std2=0.3, std3=0.4)
case("_contrib_box_decode", (2, 5, 4), boxes(1, 5), clip=0.5, format="corner")
case("_contrib_MultiBoxPrior", IMAGE)
case("_contrib_MultiBoxPrior", IMAGE, sizes=(0.2, 0.5), ratios=(2, 1, 0.5), clip=True)
case("_contrib_MultiBoxPrior", IMAGE, steps=(0.1, 0.2), offsets=(0.3, 0.6))
DETECTIONS = between(0, 1, 2, 3, 40), (2, 160), boxes(1, 40)
op = "_contrib_MultiBoxDetection"
case(op, *DETECTIONS, nms_threshold=0.2)
case(op, *DETECTIONS, threshold=0.6, nms_topk=9, force_suppress=True, nms_threshold=0.1)
case(op, *DETECTIONS, threshold=0.6, nms_threshold=0, clip=False, variances=(0.2, 0.1, 0.4, 0.3))
OBJECTS = np.concatenate([integers(0, 2, 3, 4, 1), boxes(3, 4)], 2)
OBJECTS[1, 2:] = OBJECTS[2] = -1
op = "_contrib_MultiBoxTarget"
case(op, boxes(1, 60), OBJECTS, (3, 3, 60))
case(op, boxes(1, 60), OBJECTS, (3, 3, 60), overlap_threshold=0.3, negative_mining_ratio=1.5)
shared = {"negative_mining_ratio": 3, "negative_mining_thresh": 0.1, "ignore_label": -2}
case(op, boxes(1, 60), OBJECTS, (3, 3, 60), overlap_threshold=0, **shared)
for op, rows in [("_contrib_Proposal", 1), ("_contrib_MultiProposal", 2)]:
    odds, offsets = between(0, 1, rows, 8, 5, 6), between(-0.5, 0.5, rows, 16, 5, 6)
    inputs = odds, offsets, np.array([[70, 90, 1.5], [80, 70, 1]])[:rows]
    shared = {"scales": (1, 3), "ratios": (0.5, 2), "rpn_pre_nms_top_n": 40, "rpn_min_size": 8}
    case(op, *inputs, rpn_post_nms_top_n=10, output_score=True, **shared)
    case(op, *inputs, rpn_post_nms_top_n=30, threshold=0.2, iou_loss=True, **shared)

SQUARES = between(-1, 1, 2, 3, 3) + 3 * np.eye(3)
POSITIVE = SQUARES @ SQUARES.transpose(0, 2, 1)
case("_linalg_gemm", (2, 4, 3), (2, 4, 5), (2, 3, 5), transpose_a=True, alpha=2, beta=-1)
case("_linalg_syrk", (2, 3, 4), alpha=2)
case("_linalg_syrk", (3, 4), transpose=True)
for op in ("_linalg_trmm", "_linalg_trsm"):
    case(op, np.tril(SQUARES), (2, 3, 4))
    case(op, np.triu(SQUARES), (2, 4, 3), transpose=True, rightside=True, lower=False, alpha=2)
case("_linalg_potrf", POSITIVE)
case("_linalg_potri", np.tril(SQUARES))
case("_linalg_syevd", POSITIVE)
case("_linalg_gelqf", (2, 3, 5))
for op in ("_linalg_inverse", "_linalg_det", "_linalg_slogdet", "_linalg_sumlogdiag"):
    case(op, SQUARES)
    case(op, SQUARES[0])
for offset in (-1, 0, 2):
    case("_linalg_extractdiag", (2, 4, 4), offset=offset)
    case("_linalg_makediag", (2, 3), offset=offset)
    case("_linalg_extracttrian", (2, 4, 4), offset=offset, lower=offset < 0)
    case("_linalg_maketrian", (2, 6), offset=offset)
case("khatri_rao", (2, 3), (4, 3), (2, 3))
case("_contrib_interleaved_matmul_encdec_qk", (5, 2, 6), (4, 2, 12), heads=3)
case("_contrib_interleaved_matmul_encdec_valatt", (4, 2, 12), (6, 5, 4), heads=3)
case("im2col", IMAGE, kernel=(3, 2), stride=(2, 1), dilate=(1, 2), pad=(1, 0))
case(
    "col2im",
    (2, 12, 16),
    output_size=(7, 6),
    kernel=(3, 2),
    stride=(2, 1),
    dilate=(1, 2),
    pad=(1, 0),
)
case("_contrib_quadratic", (3, 4), a=2, b=-1, c=3)
case("_contrib_index_copy", (5, 3), np.array([3, 0]), (2, 3))
case("_contrib_index_array", (2, 3, 2))
case("_contrib_index_array", (2, 3, 2), axes=(-1, 0))
case("fill_element_0index", (3, 4), (3,), integers(0, 4, 3), among=ARRAY_CASES)
case("_ravel_multi_index", integers(0, 3, 3, 5), shape=(3, 4, 5))
case("_unravel_index", integers(0, 60, 6), shape=(3, 4, 5))
case("all_finite", (3, 4))
case("multi_all_finite", (3,), (2, 2), num_arrays=2)
case("multi_sum_sq", (3,), (2, 2), num_arrays=2)
case("_contrib_allclose", (3, 4), (3, 4), atol=9, among=ARRAY_CASES)
case("_contrib_bipartite_matching", between(0, 1, 2, 4, 3), threshold=0.3)
case("_contrib_bipartite_matching", between(0, 1, 5, 4), is_ascend=True, threshold=0.5, topk=2)
case("_contrib_box_decode", (2, 5, 4), boxes(1, 5), std0=0.1, std3=0.2, clip=0.5, format="corner")
case("_contrib_box_decode", (2, 5, 4), boxes(1, 5))
MATCHES = integers(-1, 2, 2, 5), integers(0, 3, 2, 5)
case("_contrib_box_encode", *MATCHES, boxes(2, 5), boxes(2, 3), (4,), between(0.1, 0.2, 4))

PHOTO = between(0, 255, 6, 5, 3)
case("_image_crop", PHOTO, x=1, y=2, width=3, height=2)
case("_image_resize", PHOTO, size=(7, 4), interp=2)
case("_image_resize", np.stack([PHOTO] * 2), size=3, keep_ratio=True)
# MXNet leaves the middle of an odd number of columns unset.
case("_image_flip_left_right", PHOTO[:, :4], among=ARRAY_CASES)
case("_image_flip_top_bottom", PHOTO, among=ARRAY_CASES)
case("_image_adjust_lighting", PHOTO, alpha=(0.1, -0.2, 0.3))
# Ranges of one value. tests/gluon/test_data.py compares what the draws do.
for name in ("brightness", "contrast", "hue"):
    case(f"_image_random_{name}", PHOTO, min_factor=0.7, max_factor=0.7)
case("_image_random_lighting", PHOTO, alpha_std=0)
case(
    "_image_random_color_jitter",
    PHOTO,
    brightness=1e-7,
    contrast=0,
    saturation=0,
    hue=0,
    among=ARRAY_CASES,
)
case("_image_random_flip_left_right", np.repeat(PHOTO[:, :1], 2, 1), among=ARRAY_CASES)
case("_image_random_flip_top_bottom", np.repeat(PHOTO[:1], 2, 0))

for name, parameters in {
    "uniform": {"low": -1, "high": 3},
    "normal": {"loc": 2, "scale": 3},
    "gamma": {"alpha": 4, "beta": 0.5},
    "exponential": {"lam": 4},
    "poisson": {"lam": 3},
    "negative_binomial": {"k": 3, "p": 0.4},
    "generalized_negative_binomial": {"mu": 2, "alpha": 0.3},
}.items():
    arrays = [np.full(2, value, float) for value in parameters.values()]
    case(f"_random_{name}", shape=(2, 5000), among=RANDOM_CASES, **parameters)
    case(f"_random_{name}_like", (2, 5000), among=RANDOM_CASES, **parameters)
    case(f"_sample_{name}", *arrays, shape=5000, among=RANDOM_CASES)
case("_random_randint", low=-2, high=5, shape=10_000, among=RANDOM_CASES)
ODDS = np.array([[0.1, 0, 0.9], [0.5, 0.3, 0.2]])
case("_sample_multinomial", ODDS, shape=5000, get_prob=True, among=RANDOM_CASES)
case("_shuffle", (10, 3), among=RANDOM_CASES)
