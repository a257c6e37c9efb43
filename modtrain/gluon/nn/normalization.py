"""Layers that normalise, and then scale by `gamma` and shift by `beta`.

Without `scale` or `center`, that parameter is there all the same, and is not trained. Without
`in_channels`, the first call tells the parameters' shape.
"""

from typing import Any, ClassVar

import torch

from ...ops.dtypes import as_dtype
from ..hybrid_block import HybridBlock
from ..parameter import Parameter
from ..parameter_dict import ParameterDict


class _Norm(HybridBlock):
    _kwargs: dict[str, Any]

    def _vector(self, name: str, size: int, init: Any, is_trained: bool, **more: Any) -> Parameter:
        req = "write" if is_trained else "null"
        return self.params.get(
            name, grad_req=req, shape=(size,), init=init, allow_deferred_init=True, **more
        )

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self._kwargs.items())
        (size,) = self._reg_params["gamma"].shape or (0,)
        return f"{type(self).__name__}({settings}, in_channels={size or None})"


class BatchNorm(_Norm):
    """Normalises each channel along `axis`: in training by the batch, else by running statistics.

    Those move in the backward pass. With `use_global_stats` they always serve, and stay.
    """

    _operator: ClassVar[str] = "BatchNorm"

    def __init__(
        self,
        axis: int = 1,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        use_global_stats: bool = False,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        running_mean_initializer: Any = "zeros",
        running_variance_initializer: Any = "ones",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kwargs = {
            "axis": axis,
            "eps": epsilon,
            "momentum": momentum,
            "fix_gamma": not scale,
            "use_global_stats": use_global_stats,
        }
        self.in_channels = in_channels

        def vector(name: str, init: Any, is_trained: bool) -> Parameter:
            return self._vector(name, in_channels, init, is_trained, differentiable=is_trained)

        self.gamma = vector("gamma", gamma_initializer, scale)
        self.beta = vector("beta", beta_initializer, center)
        self.running_mean = vector("running_mean", running_mean_initializer, False)
        self.running_var = vector("running_var", running_variance_initializer, False)

    def cast(self, dtype: Any) -> None:
        super().cast("float32" if as_dtype(dtype) in (torch.float16, torch.bfloat16) else dtype)

    def hybrid_forward(
        self, F: Any, x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any
    ) -> Any:
        normalise = getattr(F if self._operator == "BatchNorm" else F.contrib, self._operator)
        return normalise(x, gamma, beta, running_mean, running_var, name="fwd", **self._kwargs)


class BatchNormReLU(BatchNorm):
    """`BatchNorm`, then ReLU."""

    _operator = "BatchNormWithReLU"


class InstanceNorm(_Norm):
    """Normalises each channel along `axis` of each row."""

    def __init__(
        self,
        axis: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = False,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kwargs = {"eps": epsilon, "axis": axis, "center": center, "scale": scale}
        self._axis, self._epsilon = axis, epsilon
        self.gamma = self._vector("gamma", in_channels, gamma_initializer, scale)
        self.beta = self._vector("beta", in_channels, beta_initializer, center)

    def hybrid_forward(self, F: Any, x: Any, gamma: Any, beta: Any) -> Any:
        def swapped(array: Any) -> Any:
            return array if self._axis == 1 else array.swapaxes(1, self._axis)

        return swapped(F.InstanceNorm(swapped(x), gamma, beta, name="fwd", eps=self._epsilon))


class LayerNorm(_Norm):
    """Normalises the values along `axis`."""

    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        in_channels: int = 0,
        prefix: str | None = None,
        params: ParameterDict | None = None,
    ) -> None:
        super().__init__(prefix, params)
        self._kwargs = {"eps": epsilon, "axis": axis, "center": center, "scale": scale}
        self._axis, self._epsilon = axis, epsilon
        self.gamma = self._vector("gamma", in_channels, gamma_initializer, scale)
        self.beta = self._vector("beta", in_channels, beta_initializer, center)

    def hybrid_forward(self, F: Any, data: Any, gamma: Any, beta: Any) -> Any:
        return F.LayerNorm(data, gamma, beta, axis=self._axis, eps=self._epsilon)


class GroupNorm(_Norm):
    """Normalises each of `num_groups` groups of channels, which shares one scale and shift."""

    def __init__(
        self,
        num_groups: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        prefix: str | None = None,
        params: ParameterDict | None = None,
    ) -> None:
        super().__init__(prefix, params)
        self._kwargs = {"eps": epsilon, "num_groups": num_groups, "center": center, "scale": scale}
        self._num_groups, self._epsilon = num_groups, epsilon
        self.gamma = self._vector("gamma", num_groups, gamma_initializer, scale)
        self.beta = self._vector("beta", num_groups, beta_initializer, center)

    def hybrid_forward(self, F: Any, data: Any, gamma: Any, beta: Any) -> Any:
        return F.GroupNorm(data, gamma, beta, num_groups=self._num_groups, eps=self._epsilon)
