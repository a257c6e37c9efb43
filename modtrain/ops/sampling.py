"""Random values. Each distribution is written once, and has three operators: one with numbers for
parameters, one that takes its shape from an array, and one with an array of each parameter.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._torch_private import standard_gamma
from .attributes import Hint
from .base import Elementwise, Operator, Source, Types
from .dtypes import full_precision
from .shapes import Shape
from .sources import open_shape
from .table import register, register_variant


class Distribution(NamedTuple):
    draw: Callable[..., Tensor]
    """A value for each in its first argument, from parameters that are numbers or tensors."""
    defaults: dict[str, float]
    is_valid: Callable[..., bool] = lambda **parameters: True
    input_names: tuple[str, ...] = ()
    """What the parameters are called as inputs, if not as they are as attributes."""


def _gamma(like: Tensor, alpha: Any, beta: Any) -> Tensor:
    return standard_gamma(torch.zeros_like(like) + alpha) * beta


def _poisson(like: Tensor, lam: Any) -> Tensor:
    return torch.poisson(torch.zeros_like(like) + lam)


DISTRIBUTIONS = {
    "uniform": Distribution(
        lambda like, low, high: torch.rand_like(like) * (high - low) + low, {"low": 0, "high": 1}
    ),
    "normal": Distribution(
        lambda like, loc, scale: torch.randn_like(like) * scale + loc,
        {"loc": 0, "scale": 1},
        input_names=("mu", "sigma"),
    ),
    "gamma": Distribution(
        _gamma, {"alpha": 1, "beta": 1}, lambda alpha, beta: alpha > 0 and beta > 0
    ),
    "exponential": Distribution(
        lambda like, lam: -torch.log1p(-torch.rand_like(like)) / lam,
        {"lam": 1},
        lambda lam: lam > 0,
    ),
    "poisson": Distribution(_poisson, {"lam": 1}, lambda lam: lam >= 0),
    "negative_binomial": Distribution(
        lambda like, k, p: torch.poisson(_gamma(like, k, (1 - p) / p)),
        {"k": 1, "p": 1},
        lambda k, p: k > 0 and 0 < p <= 1,
    ),
    "generalized_negative_binomial": Distribution(
        lambda like, mu, alpha: torch.poisson(_gamma(like, 1 / alpha, mu * alpha)),
        {"mu": 1, "alpha": 1},
        lambda mu, alpha: mu >= 0 and alpha > 0,
    ),
}


class _Random(Operator):
    differentiable = False
    distribution: ClassVar[Distribution]

    def is_random(self, training: bool) -> bool:
        return True

    def require_floats(self, dtype: torch.dtype | None) -> None:
        self.require(dtype is None or dtype.is_floating_point, "dtype", "a float type")

    def draw(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, *parameters: Any
    ) -> Tensor:
        like = full_precision(torch.empty(shape, dtype=dtype, device=device))
        return self.distribution.draw(like, *parameters).to(dtype)


class _FromNumbers(_Random):
    def __post_init__(self) -> None:
        named = {name: getattr(self, name) for name in self.distribution.defaults}
        self.parameters = tuple(named.values())
        if not (all(map(math.isfinite, self.parameters)) and self.distribution.is_valid(**named)):
            raise ValueError(f"{self.name} has no distribution with the parameters {named}")


class _OfShape(_FromNumbers, Source):
    """Random values from the distribution of this name. A size of 0 in `shape` is inferred."""

    shape: Shape = ()
    ctx: Hint = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_floats(self.dtype)

    @property
    def usual_type(self) -> torch.dtype:
        return torch.float32

    def declared_shape(self) -> Shape | None:
        return open_shape(self.shape)

    def forward(self, shape: Shape, device: torch.device) -> Tensor:
        return self.draw(shape, self.dtype or torch.float32, device, *self.parameters)


class _Like(_FromNumbers, Elementwise):
    """Random values from the distribution of this name, in the data's shape and type."""

    def forward(self, data: Tensor) -> Tensor:
        return self.draw(tuple(data.shape), data.dtype, data.device, *self.parameters)


class _PerValue(_Random):
    """Random values of `shape` for each set of parameters in the inputs."""

    shape: Shape = ()
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        self.require_floats(self.dtype)
        self.require(min(self.shape, default=1) > 0, "shape", "positive sizes")

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return dict.fromkeys(self.arguments, data)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return data + self.shape

    def forward(self, *parameters: Tensor) -> Tensor:
        first = parameters[0]
        sizes = tuple(first.shape)
        spread = [p.detach().reshape(sizes + (1,) * len(self.shape)) for p in parameters]
        dtype = self.dtype or (first.dtype if first.is_floating_point() else torch.float32)
        return self.draw(sizes + self.shape, dtype, first.device, *spread)


def _register_forms(name: str, distribution: Distribution) -> None:
    defaults = distribution.defaults
    body = {"__annotations__": dict.fromkeys(defaults, float), **defaults}
    # As the last base, it puts the parameters first among the attributes.
    parameters = type("Parameters", (Operator,), body)
    plain = f" {name}" if name in ("uniform", "normal") else ""
    for family, names in [
        (_OfShape, f"_random_{name} random_{name}{plain}"),
        (_Like, f"_random_{name}_like"),
    ]:
        joined = type(name, (family, parameters), {"__doc__": family.__doc__})
        register_variant(joined, names, distribution=distribution)
    register_variant(
        _PerValue,
        f"_sample_{name} sample_{name}",
        distribution=distribution,
        arguments=distribution.input_names or tuple(defaults),
    )


for _name, _distribution in DISTRIBUTIONS.items():
    _register_forms(_name, _distribution)


@register("_random_randint", "random_randint")
class RandomIntegers(_Random, Source):
    """Integers spread evenly from `low` up to `high`."""

    low: int
    high: int
    shape: Shape = ()
    ctx: Hint = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        self.require(self.high > self.low, "high", f"above low ({self.low})")
        self.dtype = self.dtype or torch.int32
        self.require(self.dtype in (torch.int32, torch.int64), "dtype", "int32 or int64")
        for name in ("low", "high"):
            self.require(
                abs(getattr(self, name)) <= torch.iinfo(self.dtype).max + 1,
                name,
                "within dtype's range",
            )

    def declared_shape(self) -> Shape | None:
        return open_shape(self.shape)

    def forward(self, shape: Shape, device: torch.device) -> Tensor:
        return torch.randint(self.low, self.high, shape, dtype=self.dtype, device=device)


@register("_sample_multinomial", "sample_multinomial")
class Multinomial(_Random):
    """Indices drawn by the probabilities along the last axis; with `get_prob`, their logs too."""

    shape: Shape = ()
    get_prob: bool = False
    dtype: torch.dtype = torch.int32

    differentiable = True

    def __post_init__(self) -> None:
        self.require(min(self.shape, default=1) > 0, "shape", "positive sizes")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output0", "output1") if self.get_prob else ("output",)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return data[:-1] + self.shape or (1,)

    def output_types(self, common: torch.dtype | None) -> Types:
        return [self.dtype, common][: len(self.outputs)]

    def forward(self, data: Tensor) -> Any:
        # torch.multinomial would wait for the device, to check the probabilities.
        bounds = full_precision(data.detach()).cumsum(-1).contiguous()
        draws = torch.rand_like(bounds[..., :1].expand(*data.shape[:-1], math.prod(self.shape)))
        indices = torch.searchsorted(bounds, draws.contiguous(), right=True)
        indices = indices.clamp(max=data.shape[-1] - 1)
        shape = self.output_shape(tuple(data.shape))
        drawn = indices.to(self.dtype).reshape(shape)
        return (drawn, data.gather(-1, indices).log().reshape(shape)) if self.get_prob else drawn


@register("_shuffle", "shuffle")
class Shuffle(_Random, Elementwise):
    """The rows in a random order."""

    def forward(self, data: Tensor) -> Tensor:
        order = torch.rand(data.shape[0], dtype=torch.float64, device=data.device).argsort()
        return data.detach().index_select(0, order)
