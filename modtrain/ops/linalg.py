"""Linear algebra on the matrices in the last two axes."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import ShapeError
from .base import Operator, Variadic, numbered
from .linear import BatchedProduct, ScaledProduct
from .shapes import Shape, agree, check_rank
from .table import register


def _register(name: str) -> Any:
    return register(f"_linalg_{name}", f"linalg_{name}")


def _matrices(shape: Shape, *, square: bool = True) -> Shape:
    if len(shape) < 2 or (square and not agree(shape[-1:], shape[-2:-1])):
        raise ShapeError(f"shape {shape} is not that of {'square ' * square}matrices")
    return shape


def _triangle(matrices: Tensor, lower: bool) -> Tensor:
    return matrices.tril() if lower else matrices.triu()


class _OfSquares(Operator):
    arguments: ClassVar[tuple[str, ...]] = ("A",)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return _matrices(data)


class _Solver(_OfSquares):
    """LAPACK reports a failure to the host."""

    @property
    def runs_on_host(self) -> bool:
        return True


class _TwoOutputs(Operator):
    @property
    def outputs(self) -> tuple[str, ...]:
        return numbered("output", 2)


@_register("gemm")
class ProductAndSum(ScaledProduct):
    """`alpha * A @ B + beta * C`, whose rows lie along `axis`."""

    beta: float = 1.0

    arguments = ("A", "B", "C")

    def output_shape(self, lhs: Shape, rhs: Shape, *others: Shape) -> Shape:
        if not agree(product := super().output_shape(lhs, rhs), others[0]):
            raise ShapeError(f"input 'C' has shape {others[0]}, but the product has {product}")
        return product

    def forward(self, lhs: Tensor, rhs: Tensor, addend: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(lhs, rhs) + addend * self.beta


# MXNet's order of attributes has `beta` before the inherited `axis`.
ProductAndSum.fields["axis"] = ProductAndSum.fields.pop("axis")


@_register("syrk")
class Gram(Operator):
    """`alpha * A @ A.T`, or with `transpose`, `alpha * A.T @ A`."""

    transpose: bool = False
    alpha: float = 1.0

    arguments = ("A",)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (*data[:-2], *[_matrices(data, square=False)[-1 if self.transpose else -2]] * 2)

    def forward(self, data: Tensor) -> Tensor:
        return (data.mT @ data if self.transpose else data @ data.mT) * self.alpha


class _WithTriangle(Operator):
    transpose: bool = False
    rightside: bool = False
    lower: bool = True
    alpha: float = 1.0

    arguments = ("A", "B")

    def output_shape(self, lhs: Shape, rhs: Shape, *_: Shape) -> Shape:
        pair = (rhs, _matrices(lhs)) if self.rightside else (_matrices(lhs), rhs)
        return BatchedProduct().output_shape(*pair)

    def triangle(self, matrices: Tensor) -> Tensor:
        return (
            _triangle(matrices, self.lower).mT
            if self.transpose
            else _triangle(matrices, self.lower)
        )


@_register("trmm")
class TriangularProduct(_WithTriangle):
    """`alpha * A @ B` for one triangle of `A`, or with `rightside`, `alpha * B @ A`."""

    def forward(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        return (
            rhs @ self.triangle(lhs) if self.rightside else self.triangle(lhs) @ rhs
        ) * self.alpha


@_register("trsm")
class TriangularSolve(_WithTriangle):
    """As `trmm`, with the inverse of the triangle."""

    def forward(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        sides = {"upper": self.lower == self.transpose, "left": not self.rightside}
        return torch.linalg.solve_triangular(self.triangle(lhs), rhs, **sides) * self.alpha


@_register("potrf")
class Cholesky(_Solver):
    """The lower triangle `L` for which `L @ L.T` is the positive definite `A`."""

    def forward(self, data: Tensor) -> Tensor:
        return torch.linalg.cholesky(data)


@_register("potri")
class CholeskyInverse(_Solver):
    """The inverse of `A @ A.T`, for the lower triangle of `A`."""

    def forward(self, data: Tensor) -> Tensor:
        return torch.cholesky_inverse(data.tril())


@_register("inverse")
class Inverse(_Solver):
    """The inverse."""

    def forward(self, data: Tensor) -> Tensor:
        return torch.linalg.inv(data)


@_register("det")
class Determinant(_Solver):
    """The determinant."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output0",)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return _matrices(data)[:-2] or (1,)

    def forward(self, data: Tensor) -> Any:
        return torch.atleast_1d(torch.linalg.det(data))


@_register("slogdet")
class LogDeterminant(_TwoOutputs, Determinant):
    """The determinant's sign, and the logarithm of its magnitude."""

    def forward(self, data: Tensor) -> Any:
        return tuple(map(torch.atleast_1d, torch.linalg.slogdet(data)))


@_register("gelqf")
class LQ(_TwoOutputs, _Solver):
    """`Q` with orthonormal rows and the lower triangle `L`, for which `L @ Q` is the wide `A`."""

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        *batch, rows, columns = data = _matrices(shapes[0], square=False)
        if rows > columns > 0:
            raise ShapeError(f"shape {data} has more rows than columns")
        return [data, (*batch, rows, rows)]

    def forward(self, data: Tensor) -> Any:
        return tuple(factor.mT for factor in torch.linalg.qr(data.mT))


@_register("syevd")
class Eigen(_TwoOutputs, _Solver):
    """The eigenvectors of the symmetric `A` as rows, and the eigenvalues in ascending order."""

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        return [_matrices(shapes[0]), shapes[0][:-1]]

    def forward(self, data: Tensor) -> Any:
        values, columns = torch.linalg.eigh(data)
        # MXNet makes each vector's largest entry positive.
        signs = columns.gather(-2, columns.abs().argmax(-2, keepdim=True)).sign().detach()
        return (columns * signs).mT, values


@_register("sumlogdiag")
class LogDiagonalSum(_OfSquares):
    """The sum of the logarithms of the diagonal."""

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return _matrices(data)[:-2] or (1,)

    def forward(self, data: Tensor) -> Tensor:
        return torch.atleast_1d(data.diagonal(0, -2, -1).log().sum(-1))


@_register("extractdiag")
class ExtractDiagonal(_OfSquares):
    """The diagonal that lies `offset` above the main one."""

    offset: int = 0

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (*data[:-2], _side(_matrices(data), self.offset))

    def forward(self, data: Tensor) -> Tensor:
        return data.diagonal(self.offset, -2, -1)


@_register("makediag")
class MakeDiagonal(Operator):
    """The inverse of `extractdiag`, with zeros elsewhere."""

    offset: int = 0

    arguments = ("A",)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (*data[:-1], *[data[-1] and data[-1] + abs(self.offset)] * 2)

    def forward(self, data: Tensor) -> Tensor:
        return data.diag_embed(self.offset)


class _Triangle(Operator):
    offset: int = 0
    lower: bool = True

    arguments = ("A",)

    def positions(self, side: int, device: torch.device) -> Tensor:
        """In the flattened matrix. An `offset` says on which side of the diagonal it lies."""
        is_lower = self.offset < 0 or (self.lower and not self.offset)
        rows, columns = torch.tril_indices(side, side, -abs(self.offset), device=device).unbind()
        return rows * side + columns if is_lower else columns * side + rows


@_register("extracttrian")
class ExtractTriangle(_Triangle):
    """The values of a lower triangle row by row, or of an upper one column by column."""

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        side = _side(_matrices(data), self.offset)
        return (*data[:-2], side * (side + 1) // 2)

    def forward(self, data: Tensor) -> Tensor:
        return data.flatten(-2).index_select(-1, self.positions(data.shape[-1], data.device))


@_register("maketrian")
class MakeTriangle(_Triangle):
    """The inverse of `extracttrian`, with zeros elsewhere."""

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        side = int(math.sqrt(2 * data[-1]))
        if side * (side + 1) // 2 != data[-1]:
            raise ShapeError(f"the {data[-1]} values along the last axis of {data} are no triangle")
        return (*data[:-1], *[side and side + abs(self.offset)] * 2)

    def forward(self, data: Tensor) -> Tensor:
        side = self.output_shape(tuple(data.shape))[-1]
        flat = data.new_zeros((*data.shape[:-1], side * side))
        return flat.index_copy(-1, self.positions(side, data.device), data).unflatten(
            -1, (side, side)
        )


def _side(data: Shape, offset: int) -> int:
    if 0 < data[-1] <= abs(offset):
        raise ShapeError(f"matrices of shape {data} have no diagonal {offset}")
    return data[-1] and data[-1] - abs(offset)


@register("khatri_rao")
class KhatriRao(Variadic):
    """The Kronecker product of its matrices, column by column."""

    def output_shape(self, data: Shape, *others: Shape) -> Shape:
        for shape in (data, *others):
            check_rank(shape, 2)
            if not agree(shape[1:], data[1:]):
                raise ShapeError(f"matrices of shapes {data} and {shape} differ in their columns")
        return (math.prod(shape[0] for shape in (data, *others)), data[1])

    def forward(self, product: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            product = (product.unsqueeze(1) * other).flatten(0, 1)
        return product
