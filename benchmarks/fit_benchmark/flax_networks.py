"""The networks as one would write them in Flax, with the channels last."""

from typing import Any

import jax
import numpy as np
from flax import linen as nn

from .workloads import RESNET20_STAGES, RESNET50_STAGES, Weights


class Network(nn.Module):
    dtype: Any

    @nn.nowrap
    def dense(self, x: jax.Array, width: int) -> jax.Array:
        # On a GPU, JAX would round float32 factors to TF32. PyTorch does so only in convolutions.
        precision = "highest" if self.dtype == "float32" else None
        return nn.Dense(width, dtype=self.dtype, precision=precision)(x)

    @nn.nowrap
    def conv_bn(self, x: jax.Array, filters: int, size: int, stride: int = 1) -> jax.Array:
        x = nn.Conv(filters, (size, size), stride, size // 2, use_bias=False, dtype=self.dtype)(x)
        return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=self.dtype)(x)


class MLP(Network):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (128, 64):
            x = nn.relu(self.dense(x, width))
        return self.dense(x, 10)


class LeNet(Network):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for filters in (20, 50):
            x = nn.Conv(filters, (5, 5), padding="VALID", dtype=self.dtype)(x)
            x = nn.max_pool(nn.tanh(x), (2, 2), (2, 2))
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        return self.dense(nn.tanh(self.dense(x, 500)), 10)


class ResNet20(Network):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(self.conv_bn(x, 16, 3))
        for width, blocks, first_stride in RESNET20_STAGES:
            for block in range(blocks):
                stride = 1 if block else first_stride
                y = self.conv_bn(nn.relu(self.conv_bn(x, width, 3, stride)), width, 3)
                x = nn.relu(y + (x if stride == 1 else self.conv_bn(x, width, 1, stride)))
        return self.dense(x.mean((1, 2)), 10)


class ResNet50(Network):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(self.conv_bn(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for width, blocks, first_stride in RESNET50_STAGES:
            for block in range(blocks):
                stride = 1 if block else first_stride
                y = nn.relu(self.conv_bn(x, width, 1))
                y = self.conv_bn(nn.relu(self.conv_bn(y, width, 3, stride)), 4 * width, 1)
                x = nn.relu(y + (x if block else self.conv_bn(x, 4 * width, 1, stride)))
        return self.dense(x.mean((1, 2)), 1000)


NETWORKS = {"mlp": MLP, "lenet": LeNet, "resnet20": ResNet20, "resnet50": ResNet50}

# By rank, where each of a Flax array's axes is in PyTorch's.
_AXES = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}


def as_variables(weights: Weights) -> dict[str, Any]:
    params: dict[str, Any] = {}
    statistics = {}
    for name, value in weights.items():
        layer, leaf = _place(name)
        params.setdefault(layer, {})[leaf] = value.transpose(_AXES[value.ndim]).copy()
        if leaf == "scale":
            statistics[layer] = {"mean": np.zeros_like(value), "var": np.ones_like(value)}
    return {"params": params} | ({"batch_stats": statistics} if statistics else {})


def as_weights(params: dict[str, Any], names: list[str]) -> Weights:
    values = (np.asarray(params[layer][leaf]) for layer, leaf in map(_place, names))
    return {n: v.transpose(np.argsort(_AXES[v.ndim])) for n, v in zip(names, values, strict=True)}


def _place(name: str) -> tuple[str, str]:
    layer, leaf = name.split(".")
    if leaf == "weight":
        leaf = "scale" if layer.startswith("BatchNorm") else "kernel"
    return layer, leaf
