"""The networks as symbols. Each function takes the library: modtrain, or real MXNet."""

from typing import Any

from .workloads import RESNET20_STAGES, RESNET50_STAGES


def mlp(mx: Any) -> Any:
    x = mx.sym.Variable("data")
    for width in (128, 64):
        x = _relu(mx, mx.sym.FullyConnected(x, num_hidden=width))
    return _classifier(mx, x, 10)


def lenet(mx: Any) -> Any:
    x = mx.sym.Variable("data")
    for filters in (20, 50):
        x = mx.sym.Convolution(x, kernel=(5, 5), num_filter=filters)
        x = mx.sym.Activation(x, act_type="tanh")
        x = mx.sym.Pooling(x, pool_type="max", kernel=(2, 2), stride=(2, 2))
    x = mx.sym.Activation(mx.sym.FullyConnected(x, num_hidden=500), act_type="tanh")
    return _classifier(mx, x, 10)


def resnet20(mx: Any) -> Any:
    x = _relu(mx, _conv_bn(mx, mx.sym.Variable("data"), 16, 3))
    for width, blocks, first_stride in RESNET20_STAGES:
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = _conv_bn(mx, _relu(mx, _conv_bn(mx, x, width, 3, stride)), width, 3)
            x = _relu(mx, y + (x if stride == 1 else _conv_bn(mx, x, width, 1, stride)))
    x = mx.sym.Pooling(x, pool_type="avg", kernel=(8, 8), global_pool=True)
    return _classifier(mx, x, 10)


def resnet50(mx: Any) -> Any:
    x = _relu(mx, _conv_bn(mx, mx.sym.Variable("data"), 64, 7, 2))
    x = mx.sym.Pooling(x, pool_type="max", kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    for width, blocks, first_stride in RESNET50_STAGES:
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = _relu(mx, _conv_bn(mx, x, width, 1))
            y = _conv_bn(mx, _relu(mx, _conv_bn(mx, y, width, 3, stride)), 4 * width, 1)
            x = _relu(mx, y + (x if block else _conv_bn(mx, x, 4 * width, 1, stride)))
    x = mx.sym.Pooling(x, pool_type="avg", kernel=(7, 7), global_pool=True)
    return _classifier(mx, x, 1000)


def _conv_bn(mx: Any, x: Any, filters: int, size: int, stride: int = 1) -> Any:
    window = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2,) * 2}
    x = mx.sym.Convolution(x, num_filter=filters, no_bias=True, **window)
    return mx.sym.BatchNorm(x, fix_gamma=False, eps=1e-5)


def _relu(mx: Any, x: Any) -> Any:
    # MXNet gives `Activation` to oneDNN. For `relu` it would first change the layout.
    return mx.sym.Activation(x, act_type="relu")


def _classifier(mx: Any, x: Any, classes: int) -> Any:
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=classes), name="softmax")
