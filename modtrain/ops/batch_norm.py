"""Batch normalisation, in its several forms."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .._sync_batch_norm import normalised, sharing, statistics
from .attributes import Hint
from .base import Operator, Types
from .shapes import Shape, axis_of
from .table import register, register_variant


@register("BatchNorm", "CuDNNBatchNorm")
class BatchNorm(Operator):
    """Normalises each channel: by the batch's statistics in training, else by the running ones.

    With `output_mean_var`, the mean and the inverse standard deviation are outputs too.
    """

    eps: float = 1e-3
    momentum: float = 0.9
    fix_gamma: bool = True
    use_global_stats: bool = False
    output_mean_var: bool = False
    axis: int = 1
    cudnn_off: Hint = None
    min_calib_range: Hint = None
    max_calib_range: Hint = None

    arguments = ("data", "gamma", "beta", "moving_mean", "moving_var")
    states = ("moving_mean", "moving_var")
    own_type = arguments[1:]
    initializers = MappingProxyType({"moving_mean": '["zero", {}]', "moving_var": '["one", {}]'})

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output", "mean", "var") if self.output_mean_var else ("output",)

    @property
    def running(self) -> Mapping[str, float]:
        return {} if self.use_global_stats else dict.fromkeys(self.states, self.momentum)

    @property
    def is_synchronised(self) -> bool:
        return False

    def expected_shapes(self, data: Shape) -> Mapping[str, Shape]:
        return dict.fromkeys(self.arguments[1:], (data[axis_of(data, self.axis)],))

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        return list(shapes[: len(self.outputs)])

    def input_type(self, name: str, common: torch.dtype) -> torch.dtype:
        return torch.promote_types(common, torch.float32)

    def output_types(self, common: torch.dtype | None) -> Types:
        statistics = common and self.input_type("mean", common)
        return [common, statistics, statistics][: len(self.outputs)]

    def forward(self, data: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor) -> Any:
        output, _, _ = self._normalize(data, gamma, beta, mean, var)
        return (output, mean, (var + self.eps).rsqrt()) if self.output_mean_var else output

    def forward_training(
        self, data: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor
    ) -> Any:
        if self.use_global_stats:
            return self.forward(data, gamma, beta, mean, var)
        output, mean, inverse_std = self._normalize(data, gamma, beta, None, None)
        mean, inverse_std = mean.detach().to(var.dtype), inverse_std.detach().to(var.dtype)
        # This is the biased variance, without a second pass over the data.
        var = inverse_std.pow(-2).sub_(self.eps).relu_()
        if self.output_mean_var:
            return output, mean, inverse_std, mean, var
        return output, mean, var

    def _normalize(
        self, data: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor | None, var: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.fix_gamma:
            # Not None: CUDA's backward sizes beta's gradient by gamma.
            gamma = torch.ones_like(gamma)
        if not data.is_floating_point():
            data = data.to(gamma.dtype)
        elif data.dtype is torch.float64:  # Narrower types take float32 parameters as they are.
            gamma, beta = gamma.double(), beta.double()
            mean, var = (
                (None, None) if mean is None or var is None else (mean.double(), var.double())
            )
        if self.axis != 1:
            data = data.movedim(self.axis, 0).unsqueeze(0)
        shared = None if mean is not None or torch.compiler.is_compiling() else sharing.get()
        if shared and (shared.every_layer or self.is_synchronised):
            of_all = statistics(data)
            output = normalised(data, of_all, gamma, beta, self.eps)
            mean, inverse_std = of_all.mean, (of_all.variance + self.eps).rsqrt()
        else:
            output, mean, inverse_std = torch.native_batch_norm(
                data, gamma, beta, mean, var, mean is None, 0.0, self.eps
            )
        if self.axis != 1:
            output = output.squeeze(0).movedim(0, self.axis)
        return output, mean, inverse_std


register_variant(BatchNorm, "BatchNorm_v1")


@register("_contrib_BatchNormWithReLU")
class BatchNormWithReLU(BatchNorm):
    """`BatchNorm`, then `relu`."""

    def _normalize(
        self, data: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor | None, var: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, mean, inverse_std = super()._normalize(data, gamma, beta, mean, var)
        return output.relu(), mean, inverse_std


@register("_contrib_SyncBatchNorm")
class SyncBatchNorm(BatchNorm):
    """With `ndev` above 1, `BatchNorm` over the rows of all of a module's devices and workers."""

    ndev: int = 1
    key: Hint = None

    @property
    def is_synchronised(self) -> bool:
        return self.ndev > 1
