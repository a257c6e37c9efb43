"""Running one function of a library on real MXNet and on modtrain, and comparing the results."""

import zlib

import numpy as np

import modtrain


def normal(key, *shape):
    """Values that depend on `key` and the shape alone."""
    return np.random.RandomState(zlib.crc32(str(key).encode())).standard_normal(shape).astype("f")


def plain(value):
    """With NumPy's arrays for either library's, and lists for tuples."""
    if hasattr(value, "asnumpy"):
        return value.asnumpy()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


def assert_alike(found, expected, tolerance=2e-5, where="the result"):
    """Arrays have one shape and type, and agree to within `tolerance` of their scale."""
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for key in expected:
            assert_alike(found[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert isinstance(found, list), where
        assert len(found) == len(expected), where
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_alike(*pair, tolerance, f"{where}[{position}]")
    elif isinstance(expected, np.ndarray):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), where
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=where)
    elif isinstance(expected, (float, np.floating)):
        np.testing.assert_allclose(found, expected, rtol=tolerance, err_msg=where)
    else:
        assert found == expected, where


def on_both(mxnet, function, tolerance=2e-5):
    """Assert that `function(mx)` is the same for both, and return ours. Names start afresh."""
    results = []
    for mx in (modtrain, mxnet):
        with mx.name.NameManager():
            result = function(mx)
        mx.nd.waitall()
        results.append(plain(result))
    assert_alike(*results, tolerance)
    return results[0]


def fill(mx, block):
    """Give each parameter values that depend on its path alone, and keep activations near 1."""
    for path, param in block._collect_params_with_prefix().items():
        values = normal(path, *param.shape)
        if path.endswith(("gamma", "running_var", "alpha")):
            values = 1 + np.tanh(values) / 4
        else:
            values /= np.sqrt(np.prod(param.shape[1:]) / 1.5) if param.shape[1:] else 10
        param.set_data(mx.nd.array(values, dtype=param.dtype))


def leaves(nested):
    if isinstance(nested, (list, tuple)):
        return [leaf for each in nested for leaf in leaves(each)]
    return [] if nested is None else [nested]


def one_pass(mx, block, inputs, *, call=None, wanted=1, train_mode=True):
    """A block's outputs, the gradients of it and of its first `wanted` inputs, and its values."""
    for array in leaves(inputs)[:wanted]:
        array.attach_grad()
    with mx.autograd.record(train_mode):
        outputs = (call or block)(*inputs)
        # A cell's output is its state too, and MXNet drops all but one gradient of such a head.
        heads = [each * 1 for each in leaves(outputs)]
    seeds = [mx.nd.array(normal(n, *head.shape), dtype=head.dtype) for n, head in enumerate(heads)]
    mx.autograd.backward(heads, seeds, train_mode=train_mode)
    mx.nd.waitall()
    params = block.collect_params()
    return plain(
        {
            "outputs": outputs,
            "inputs' gradients": [array.grad for array in leaves(inputs)[:wanted]],
            "gradients": {n: each.grad() for n, each in params.items() if each.grad_req != "null"},
            "values": {name: each.data() for name, each in params.items()},
            "paths": list(block._collect_params_with_prefix()),
        }
    )
