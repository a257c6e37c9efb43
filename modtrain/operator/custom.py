"""The classes that a user derives from, and their registry."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..context import Context
from ..ndarray import NDArray
from ..ops import OPERATORS
from ..ops.custom import DEFINITIONS, Definition

Arrays = list[NDArray]
_Prop = TypeVar("_Prop", bound=type)


class CustomOp:
    """The computation. Each executor has its own instance, which may keep values between calls."""

    def forward(
        self, is_train: bool, req: list[str], in_data: Arrays, out_data: Arrays, aux: Arrays
    ) -> None:
        """Fill `out_data`, with `assign`."""

    def backward(
        self,
        req: list[str],
        out_grad: Arrays,
        in_data: Arrays,
        out_data: Arrays,
        in_grad: Arrays,
        aux: Arrays,
    ) -> None:
        """Fill `in_grad`, with `assign`. A gradient that is left alone is zero."""

    def assign(self, dst: NDArray, req: str, src: Any) -> None:
        """Write `src` to `dst`, add it, or do nothing, as `req` says."""
        if req in ("write", "inplace"):
            dst[:] = src
        elif req == "add":
            dst[:] += src
        elif req != "null":
            raise ValueError(f"req must be 'null', 'write', 'inplace' or 'add', but is {req!r}")


class CustomOpProp:
    """What the operator takes and gives. A subclass's constructor gets the attributes as strings.

    With `need_top_grad=False` the operator is a loss: backward starts from it.
    """

    need_top_grad_ = True

    def __init__(self, need_top_grad: bool = True) -> None:
        self.need_top_grad_ = need_top_grad

    def list_arguments(self) -> list[str]:
        """The names of the inputs."""
        return ["data"]

    def list_outputs(self) -> list[str]:
        """The names of the outputs."""
        return ["output"]

    def list_auxiliary_states(self) -> list[str]:
        """The names of the auxiliary states."""
        return []

    def infer_shape(self, in_shape: list[list[int]]) -> Sequence[Any]:
        """The shapes of the arguments, the outputs and the states. One not yet known is []."""
        return in_shape, [in_shape[0]] * len(self.list_outputs()), []

    def infer_type(self, in_type: list[Any]) -> Sequence[Any]:
        """The NumPy types of the arguments, the outputs and the states."""
        outputs, states = self.list_outputs(), self.list_auxiliary_states()
        return [in_type[:1] * len(group) for group in (in_type, outputs, states)]

    def declare_backward_dependency(
        self, out_grad: list[int], in_data: list[int], out_data: list[int]
    ) -> list[int]:
        """The numbers of the arrays that backward reads. With none of `out_grad`, it is a loss."""
        return [*(out_grad if self.need_top_grad_ else ()), *in_data, *out_data]

    def create_operator(
        self, ctx: Context, in_shapes: list[list[int]], in_dtypes: list[int]
    ) -> CustomOp:
        """The computation for one executor. The types are given by their numbers in MXNet."""
        return CustomOp()


def register(reg_name: str) -> Callable[[_Prop], _Prop]:
    """Decorates a `CustomOpProp`, so that `Custom(..., op_type=reg_name)` runs it."""
    if not isinstance(reg_name, str):
        raise TypeError('register takes a name, as in @mx.operator.register("softmax")')

    def enter(prop_cls: _Prop) -> _Prop:
        if not hasattr(prop_cls, "create_operator"):
            raise TypeError(f"expected a subclass of CustomOpProp, but got {prop_cls!r}")
        DEFINITIONS[reg_name] = Definition(prop_cls, NDArray)
        return prop_cls

    return enter


def get_all_registered_operators() -> list[str]:
    """The name of every built-in operator, aliases included."""
    return sorted(OPERATORS)
