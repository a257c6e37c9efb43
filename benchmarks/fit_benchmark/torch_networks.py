"""The networks as one would write them in PyTorch."""

from collections import Counter

import torch
from torch import nn

from . import published
from .workloads import RESNET20_STAGES, RESNET50_STAGES, Weights, Workload

_KINDS = {nn.Conv2d: "Conv", nn.BatchNorm2d: "BatchNorm", nn.Linear: "Dense"}


def build(workload: Workload) -> nn.Module:
    return published.build(workload) if workload.package else globals()[workload.network]()


def cross_entropy(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """With the classes on the last axis."""
    return nn.functional.cross_entropy(scores.flatten(0, -2).float(), labels.flatten())


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.Tanh(), nn.Linear(500, 10)),
    )


def resnet20() -> nn.Module:
    """For CIFAR, with a projection where the shape changes."""
    layers, inputs = _conv_bn_relu(3, 16, 3), 16
    for width, blocks, first_stride in RESNET20_STAGES:
        for block in range(blocks):
            stride = 1 if block else first_stride
            body = _conv_bn_relu(inputs, width, 3, stride) + _conv_bn(width, width, 3)
            layers.append(Residual(body, [] if stride == 1 else _conv_bn(inputs, width, 1, stride)))
            inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def resnet50() -> nn.Module:
    """Version 1.5, which strides in the 3 x 3 convolution."""
    layers, inputs = [*_conv_bn_relu(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, first_stride in RESNET50_STAGES:
        for block in range(blocks):
            stride = 1 if block else first_stride
            body = _conv_bn_relu(inputs, width, 1) + _conv_bn_relu(width, width, 3, stride)
            body += _conv_bn(width, 4 * width, 1)
            layers.append(Residual(body, [] if block else _conv_bn(inputs, 4 * width, 1, stride)))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], skip: list[nn.Module]) -> None:
        super().__init__()
        self.body, self.skip = nn.Sequential(*body), nn.Sequential(*skip)
        # A block that starts near the identity does not amplify each library's own rounding.
        nn.init.constant_(body[-1].get_parameter("weight"), 0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.skip(x)).relu_()


def _conv_bn(inputs: int, filters: int, size: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, filters, size, stride, size // 2, bias=False)
    return [conv, nn.BatchNorm2d(filters)]


def _conv_bn_relu(inputs: int, filters: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [*_conv_bn(inputs, filters, size, stride), nn.ReLU(inplace=True)]


def weights_of(network: nn.Module) -> Weights:
    """Layers are named as Flax names its own."""
    names, seen = {}, Counter[str]()
    for layer in network.modules():
        kind = _KINDS.get(type(layer), type(layer).__name__)
        for name, value in layer.named_parameters(recurse=False):
            names[value] = f"{kind}_{seen[kind]}.{name}"
        seen[kind] += 1
    return {names[value]: value.numpy(force=True).copy() for value in network.parameters()}


@torch.no_grad()
def with_weights(network: nn.Module, weights: Weights) -> nn.Module:
    for parameter, value in zip(network.parameters(), weights.values(), strict=True):
        parameter.copy_(torch.tensor(value))
    return network
