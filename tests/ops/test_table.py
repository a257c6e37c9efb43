"""Every operator, over the table of cases."""

import inspect

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.engine.torch.cpu_graph.graph import trace
from modtrain.engine.torch.cpu_graph.runner import CpuGraphRunner
from modtrain.engine.torch.runners.cuda_graph import CaptureCheck
from modtrain.engine.torch.runners.eager import EagerRunner
from modtrain.ndarray.array import apply_operator as apply_to_arrays
from modtrain.ops import OPERATORS
from modtrain.ops.calls import public_name
from modtrain.symbol.lowering import lower
from modtrain.symbol.symbol import apply_operator
from tests.ops.cases import ARRAY_CASES, CASES, GPU_ONLY_CASES, RANDOM_CASES
from tests.ops.running import assert_same_pass, head_gradient, random_values, run_mxnet, run_ours
from tests.oracle import on_both

pytestmark = pytest.mark.once

every_case = pytest.mark.parametrize("case", CASES, ids=str)
ALL_CASES = CASES + GPU_ONLY_CASES + RANDOM_CASES

# MXNet's own functions for these have another order, or are not there without a GPU.
OTHER_SIGNATURES = {
    "BatchNorm_v1",
    "CuDNNBatchNorm",
    "Pooling_v1",
    "_contrib_ModulatedDeformableConvolution",
    "_contrib_SyncBatchNorm",
    "linalg_syevd",
}
# MXNet has no gradient for these. For most of the images', it passes the output's on as it is.
FORWARD_ONLY = {"argmax_channel", "batch_take", "softmax_cross_entropy", "khatri_rao"}
FORWARD_ONLY |= {"all_finite", "multi_all_finite", "multi_sum_sq"}
FORWARD_ONLY |= {name for name in OPERATORS if name.startswith("_image_")}
FORWARD_ONLY -= {"_image_crop", "_image_normalize"}


def build(case, function=None, var=mx.sym.var):
    inputs = [var(f"in{position}") for position in range(len(case.inputs))]
    if function is None:
        return apply_operator(case.op, *inputs, name="op", **case.attrs)
    return function(*inputs, name="op", **case.attrs)


def values_for(case):
    return random_values(build(case), **{f"in{i}": given for i, given in enumerate(case.inputs)})


def mxnet_function(mxnet, name, kind="sym"):
    name = name.removeprefix("_np_")
    prefix = name.removesuffix(public_name(name)).strip("_")
    namespace = prefix or ("_internal" if name.startswith("_") else "op")
    return getattr(getattr(getattr(mxnet, kind), namespace), public_name(name))


def build_both(mxnet, case):
    return build(case), build(case, mxnet_function(mxnet, case.op), mxnet.sym.var)


def test_every_operator_has_a_case():
    tried = {"Custom", *(c.op for c in ALL_CASES + ARRAY_CASES), "_image_random_saturation"}
    assert {cls.name for cls in OPERATORS.values()} == tried


@pytest.mark.parametrize("case", ARRAY_CASES, ids=str)
def test_results_on_arrays_are_mxnets(mxnet, case):
    def run(mx):
        arrays = map(mx.nd.array, values_for(case).values())
        return (
            mxnet_function(mx, case.op, "nd")(*arrays, **case.attrs).asnumpy().astype("f").ravel()
        )

    on_both(mxnet, run)


def test_saturation_blends_with_the_grey_of_all_three_colours():
    """MXNet takes the share of blue alone for it."""
    pixel = np.array([200, 100, 50], "f")
    found = mx.nd.image.random_saturation(mx.nd.array([[pixel]]), min_factor=0.25, max_factor=0.25)
    grey = pixel @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(found.asnumpy()[0, 0], 0.25 * pixel + 0.75 * grey, rtol=1e-6)


def test_aliases_and_positional_order_are_mxnets(mxnet):
    for name, cls in OPERATORS.items():
        if cls.arguments and name not in OTHER_SIGNATURES:
            theirs = list(inspect.signature(mxnet_function(mxnet, name)).parameters)
            assert [*cls.arguments, *cls.fields] == theirs[: theirs.index("name")], name
    for case in {case.op: case for case in ALL_CASES}.values():
        aliases = {name for name, cls in OPERATORS.items() if cls.name == case.op}
        for alias in aliases - OTHER_SIGNATURES:
            symbol = build(case, mxnet_function(mxnet, alias), mxnet.sym.var)
            assert f'"op": "{case.op}"' in symbol.tojson(remove_amp_cast=False)


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_names_shapes_and_types_are_mxnets(mxnet, case):
    ours, theirs = build_both(mxnet, case)
    assert ours.list_arguments() == theirs.list_arguments()
    assert ours.list_auxiliary_states() == theirs.list_auxiliary_states()
    assert ours.list_outputs() == theirs.list_outputs()
    values = values_for(case)
    shapes = {name: value.shape for name, value in values.items() if name.startswith("in")}
    assert ours.infer_shape(**shapes) == theirs.infer_shape(**shapes)
    types = {name: values[name].dtype.type for name in shapes}
    assert ours.infer_type(**types) == theirs.infer_type(**types)


@every_case
def test_outputs_gradients_and_statistics_are_mxnets(mxnet, case):
    (ours, theirs), values = build_both(mxnet, case), values_for(case)
    from_our_json = mxnet.sym.load_json(ours.tojson(remove_amp_cast=False))
    from_their_json = mx.sym.load_json(theirs.tojson(remove_amp_cast=False))
    assert_same_pass(
        run_ours(from_their_json, values, training=False),
        run_mxnet(mxnet, from_our_json, values, training=False),
    )
    if case.op in FORWARD_ONLY:
        return
    assert_same_pass(
        run_ours(ours, values, training=True), run_mxnet(mxnet, theirs, values, training=True)
    )


@every_case
def test_autograd_on_arrays_gives_a_symbols_outputs_gradients_and_statistics(case):
    symbol, values = build(case), values_for(case)
    arrays = {name: mx.nd.array(value, dtype=value.dtype) for name, value in values.items()}
    wanted = [name for name in symbol.list_arguments() if arrays[name].dtype == np.float32]
    for name in wanted:
        arrays[name].attach_grad()
    inputs = zip(symbol._heads[0].node.op.inputs, symbol.list_inputs(), strict=True)
    with mx.autograd.record():
        results = apply_to_arrays(case.op, **{k: arrays[name] for k, name in inputs}, **case.attrs)
    results = results if isinstance(results, list) else [results]
    if wanted:
        mx.autograd.backward(results, [head_gradient(each.shape) for each in results])
    found = (
        [each.asnumpy() for each in results],
        {name: arrays[name].grad.asnumpy() for name in wanted},
        {name: arrays[name].asnumpy() for name in symbol.list_auxiliary_states()},
    )
    assert_same_pass(found, run_ours(symbol, values, training=True))


@pytest.mark.parametrize("case", RANDOM_CASES, ids=str)
def test_random_values_are_distributed_as_mxnets(mxnet, case):
    (ours, theirs), values = build_both(mxnet, case), values_for(case)
    found = run_ours(ours, values, training=False).outputs
    expected = run_mxnet(mxnet, theirs, values, training=False).outputs
    for one, other in zip(found, expected, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        moments = pytest.approx((other.mean(), other.std()), abs=0.08 * other.std())
        assert (one.mean(), one.std()) == moments
    assert (run_ours(ours, values, training=False).outputs[0] != found[0]).any()


def channels_last(tensor):
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    return tensor.clone(memory_format=layout or torch.preserve_format)


@pytest.mark.parametrize("case", CASES + GPU_ONLY_CASES, ids=str)
def test_shape_rule_arrays_and_channels_last_agree_with_the_plain_run(case):
    symbol, values = build(case), values_for(case)
    trained, predicted = (run_ours(symbol, values, training=mode) for mode in (True, False))
    shapes = symbol.infer_shape(**{name: value.shape for name, value in values.items()})[1]
    assert [output.shape for output in trained.outputs] == shapes
    assert_same_pass(run_ours(symbol, values, training=True, place=channels_last), trained)

    arrays = [mx.nd.array(values[name], dtype=values[name].dtype) for name in symbol.list_inputs()]
    names = symbol._heads[0].node.op.inputs
    results = apply_to_arrays(case.op, **dict(zip(names, arrays, strict=True)), **case.attrs)
    for array in arrays:
        array[:] = 0
    results = results if isinstance(results, list) else [results]
    for result, expected in zip(results, predicted.outputs, strict=True):
        np.testing.assert_array_equal(result.asnumpy(), expected)


def all_in_one_graph(cases):
    symbols, values = [], {}
    for number, case in enumerate(cases):
        symbol = build(case)
        renamed = {name: mx.sym.var(f"{name}_{number}") for name in symbol.list_inputs()}
        symbols.append(symbol(**renamed))
        values |= {renamed[name].name: value for name, value in values_for(case).items()}
    return mx.sym.Group(symbols), values


def on_device(cases):
    return [case for case in cases if not lower(build(case), training=True).runs_on_host]


def one_case_for_each_path(training):
    """Tracing is slow, so leave out the cases that differ from another in numbers alone."""
    paths = {
        (case.op, *case.attrs, *(v for v in case.attrs.values() if isinstance(v, str))): case
        for case in on_device(CASES + GPU_ONLY_CASES)
        # RNN's two modes differ only in a number.
        if training or (OPERATORS[case.op].forward_training and case.op != "RNN")
    }
    return paths.values()


@pytest.mark.parametrize("training", [True, False])
def test_every_operator_is_traced_without_a_graph_break(training):
    symbol, values = all_in_one_graph(one_case_for_each_path(training))

    def traced(function):
        return torch.compile(function, fullgraph=True, dynamic=False, backend="eager")

    assert_same_pass(
        run_ours(symbol, values, training=training, wrap=traced),
        run_ours(symbol, values, training=training),
    )


@pytest.mark.parametrize("training", [True, False])
def test_every_operator_gives_the_same_when_replayed_on_other_values(training):
    symbol, values = all_in_one_graph(on_device(ALL_CASES))
    program = lower(symbol, training=training)

    def bound():
        # Traced on ones, so a graph that kept anything it saw then cannot pass.
        variables = {k: channels_last(torch.from_numpy(v)).fill_(1) for k, v in values.items()}
        learned = [k for k in symbol.list_arguments() if variables[k].is_floating_point()]
        gradients = {name: torch.zeros_like(variables[name]) for name in learned if training}
        requests = dict.fromkeys(gradients, "write")
        cpu = torch.device("cpu")
        step = EagerRunner(
            program, program.function, variables, gradients, requests, cpu, torch.float32
        )
        return step, variables, gradients

    def run(step, variables, gradients):
        for name, value in values.items():
            variables[name].copy_(torch.from_numpy(value))
        torch.manual_seed(1)
        outputs = step.forward()
        if training:
            step.backward([torch.from_numpy(head_gradient(output.shape)) for output in outputs])
        return dict(enumerate(outputs)), gradients, variables

    step, *arrays = bound()
    torch.testing.assert_close(
        run(CpuGraphRunner(step, trace(step)), *arrays), run(*bound()), equal_nan=True
    )


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its meta device cannot draw from a gamma")
def test_no_operator_reads_a_value_back_from_the_device_unless_it_says_so():
    symbol, values = all_in_one_graph(on_device(ALL_CASES))
    program = lower(symbol, training=True)
    # These tensors have no values, and cannot be mixed with any made on the host.
    outputs, *_ = program.function(
        *(torch.from_numpy(values[n]).to("meta") for n in program.inputs)
    )
    assert all(output.is_meta for output in outputs)


def test_every_case_runs_under_autocast():
    symbol, values = all_in_one_graph(CASES)
    plain = run_ours(symbol, values, training=True)
    mixed = run_ours(symbol, values, training=True, wrap=torch.autocast("cpu", torch.bfloat16))
    assert_same_pass(mixed, plain, tolerance=0.03)


@pytest.mark.gpu
def test_every_case_gives_the_same_in_a_cuda_graph_as_on_the_cpu():
    symbol, values = all_in_one_graph(on_device(CASES))
    expected = run_ours(symbol, values, training=True)
    found = run_ours(symbol, values, training=True, place=lambda t: channels_last(t).cuda())
    assert_same_pass(found, expected, tolerance=1e-4)

    program = lower(symbol, training=True)
    tensors = [channels_last(torch.from_numpy(values[name])).cuda() for name in program.inputs]
    assert CaptureCheck(lambda: program.function(*tensors), tensors[0].device).obstacle is None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs, *_ = program.function(*tensors)
    graph.replay()
    replayed = expected._replace(outputs=[output.cpu().numpy() for output in outputs])
    assert_same_pass(replayed, expected, tolerance=1e-4)
