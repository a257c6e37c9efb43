"""The array type."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _cuda
from .._optional import is_mxnet
from ..context import Context, as_context, torch_device
from ..errors import CallOrderError, ModtrainWarning, ShapeError, lacking
from ..ops import OPERATORS, Source
from ..ops.calls import name_inputs, sort_arguments
from ..ops.dtypes import as_dtype, numpy_type
from ..ops.methods import Operand
from ..ops.reshaping import resolve_reshape
from . import tape
from .foreign import foreign_tensor
from .keys import assign, is_one_block, selected, selects_rows
from .running import copied, parsed, run, unshared
from .tape import Entry, Variable, modes


def _in_place(function: str) -> Callable[[NDArray, Any], Any]:
    def method(self: NDArray, other: Any) -> Any:
        # A backward pass may need the values that are about to be overwritten.
        old = self.copy() if modes.is_recording else self
        result = old._combine(function, old if other is self else other)
        return result if result is NotImplemented else result.copyto(self)

    return method


def _view_on_request(operator: str) -> Callable[..., NDArray]:
    def method(self: NDArray, *args: Any, inplace: bool = False, **kwargs: Any) -> NDArray:
        result = self._apply(operator, *args, **kwargs)
        return self._viewed_as(result.shape) if inplace else result

    method.__doc__ = f"{OPERATORS[operator].__doc__} With `inplace`, the result is a view."
    return method


class NDArray(Operand):
    """An array on a device: a torch tensor, and the context that it is said to be on."""

    __slots__ = ("__weakref__", "_context", "_entry", "_tensor")

    _broadcasts = True

    def __init__(self, tensor: Tensor, context: Context | None = None) -> None:
        self._tensor = tensor
        self._context = context
        self._entry: Entry | None = None

    # What it is

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return tuple(self._tensor.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._tensor.ndim

    @property
    def size(self) -> int:
        """The number of values."""
        return self._tensor.numel()

    @property
    def dtype(self) -> type[np.generic]:
        """NumPy's type for the values. It has no bfloat16, so that reads as float32."""
        return numpy_type(self._tensor.dtype)

    @property
    def context(self) -> Context:
        """The device that it is on."""
        return self._context or as_context(self._tensor.device)

    ctx = context

    @property
    def stype(self) -> str:
        """Always "default": all storage is dense."""
        return "default"

    @property
    def writable(self) -> bool:
        """Whether it may be assigned to."""
        return True

    def __len__(self) -> int:
        return len(self._tensor)

    def __repr__(self) -> str:
        return f"\n{self.asnumpy()}\n<NDArray {'x'.join(map(str, self.shape))} @{self.context}>"

    # Reading the values

    def asnumpy(self) -> np.ndarray:
        """A copy of the values, on the host."""
        return copied(self._tensor.detach(), "cpu", _host_type(self._tensor)).numpy()

    def asscalar(self) -> Any:
        """The only value, as a NumPy scalar."""
        if self.size != 1:
            raise ShapeError(f"expected an array of one value, but it has shape {self.shape}")
        return self.asnumpy().reshape(-1)[0]

    def wait_to_read(self) -> None:
        """Wait until the device has computed the values."""
        _cuda.wait_for_stream(self._tensor.device)

    def __bool__(self) -> bool:
        return self.size > 0 and bool(self.asscalar())

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("NumPy reads an NDArray by copying it; np.from_dlpack shares memory")
        return self.asnumpy() if dtype is None else self.asnumpy().astype(dtype, copy=False)

    def __dlpack__(self, **options: Any) -> Any:
        with _cuda.current(self._tensor.device):  # PyTorch exports from no other GPU.
            return self._tensor.detach().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def to_dlpack_for_read(self) -> Any:
        """A DLPack capsule on this array's memory."""
        return self.__dlpack__()

    to_dlpack_for_write = to_dlpack_for_read

    # Copies

    def copy(self) -> NDArray:
        """A new array with the same values, on the same context."""
        return self._derived(copied)

    def copyto(self, other: Any) -> Any:
        """Copy the values into an array of the same shape, or into a new one on a context."""
        if not isinstance(other, NDArray) and not is_mxnet(other, "ndarray.NDArray"):
            context = as_context(other)
            return self._derived(lambda tensor: copied(tensor, torch_device(context)), context)
        if other.shape != self.shape:
            raise ShapeError(
                f"cannot copy an array of shape {self.shape} into one of {other.shape}"
            )
        other[:] = self if isinstance(other, NDArray) else self.asnumpy()
        return other

    def as_in_context(self, context: Any) -> NDArray:
        """This array if it is on `context`, else a copy there."""
        return self if self.context == as_context(context) else self.copyto(context)

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        """The values in another type. Without `copy`, this array if it has that type already."""
        if not copy and as_dtype(dtype) is self._tensor.dtype:
            return self
        return self._derived(lambda tensor: copied(tensor, dtype=as_dtype(dtype)))

    def tostype(self, stype: str) -> NDArray:
        """A copy, as the only storage is "default"."""
        if stype != "default":
            raise lacking(f"stype={stype!r} was asked for, but all storage is dense")
        return self.copy()

    @property
    def T(self) -> NDArray:
        """A copy with the axes in reverse order."""
        return self if self.ndim < 2 else self._apply("transpose")

    def __copy__(self) -> NDArray:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # As in MXNet, it comes back on the CPU, so that it opens on any machine.
        return _unpickle, (self.asnumpy(),)

    def __deepcopy__(self, memo: Any) -> NDArray:
        return self.copy()

    # Views

    def reshape(self, *sizes: Any, shape: Any = None, reverse: bool = False) -> NDArray:
        """A view in another shape, which may be written with the codes 0, -1, -2, -3 and -4."""
        if (shape is None) == (not sizes):
            raise TypeError("reshape takes a shape, as in reshape(2, 3) or reshape((2, 3))")
        codes = np.ravel(sizes or shape)
        if codes.dtype.kind not in "iu":
            raise TypeError(f"a shape must be made of integers, but is {sizes or shape}")
        return self._viewed_as(resolve_reshape(self.shape, tuple(codes.tolist()), reverse))

    def detach(self) -> NDArray:
        """A view of the whole array, through which no gradient flows."""
        with tape.Scope(False):
            return self._viewed_as(self.shape)

    expand_dims, flatten, squeeze = map(_view_on_request, ("expand_dims", "flatten", "squeeze"))

    def _viewed_as(self, shape: tuple[int, ...]) -> NDArray:
        if modes.is_recording:
            return self._derived(lambda tensor: tensor.reshape(shape))
        try:
            return NDArray(self._tensor.view(shape), self._context)
        except RuntimeError:
            positions = torch.arange(self.size, device=self._tensor.device)
            return _ScatteredView(self._tensor, positions.view(shape), self._context)

    def __getitem__(self, key: Any) -> NDArray:
        """A view if the selected values follow one another, else a copy. A value has shape (1,)."""
        if selects_rows(key) or is_one_block(self._tensor.shape, key := self._parts(key)):
            return self._view_at(key)
        return self._derived(
            lambda tensor: torch.atleast_1d(unshared(selected(tensor, key), tensor).contiguous())
        )

    def _view_at(self, key: Any) -> NDArray:
        return self._derived(lambda tensor: torch.atleast_1d(tensor[key]))

    def __iter__(self) -> Iterator[NDArray]:
        return (self[row] for row in range(len(self)))

    # Writing

    def __setitem__(self, key: Any, value: Any) -> None:
        """Assign a number or any kind of array, which is converted and broadcast to fit."""
        key = key if selects_rows(key) else self._parts(key)
        if modes.is_recording and any(map(_needs_gradient, (self, value))):
            self._record_assignment(key, value)
        else:
            assign(tensor := self._tensor, key, unshared(as_tensor(value), tensor).to(tensor))

    def slice_assign(self, rhs: Any, begin: Any, end: Any, step: Any) -> NDArray:
        """Write `rhs`, an array or a number, to the part that `slice` would give."""
        self[tuple(map(slice, begin, end, step or [None] * len(begin)))] = rhs
        return self

    def slice_assign_scalar(self, value: float, begin: Any, end: Any, step: Any) -> NDArray:
        """Set the values from `begin` to `end` by `step` to `value`, and return the array."""
        return self.slice_assign(value, begin, end, step)

    def _parts(self, key: Any) -> tuple[Any, ...]:
        def converted(part: Any) -> Any:
            if part is None or part is ... or isinstance(part, (slice, numbers.Integral)):
                return int(part) if isinstance(part, numbers.Integral) else part
            if isinstance(part, (numbers.Real, str)):
                raise IndexError(f"an index must be an integer, a slice or an array: {part!r}")
            indices = as_tensor(part).to(self._tensor.device)
            return indices if indices.dtype is torch.bool else indices.long()

        return tuple(map(converted, key if isinstance(key, tuple) else (key,)))

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __imod__ = _in_place("modulo")

    # Gradients

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Make it a variable, cut off from what it was computed from, with a `grad` of zeros.

        Each backward pass that reaches it overwrites `grad`, or with "add", adds to it.
        """
        if stype not in (None, "default"):
            raise lacking(f"stype={stype!r} was asked for, but all storage is dense")
        self._mark_variable(NDArray(self._tensor.new_zeros(self.shape), self._context), grad_req)

    @property
    def grad(self) -> NDArray | None:
        """The gradient, or None before `attach_grad` and with the request "null"."""
        variable = self._variable
        return variable.grad if variable and variable.req != "null" else None

    def backward(
        self, out_grad: Any = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        """`autograd.backward` from this array, whose own gradient is `out_grad` or ones."""
        tape.backward([self._live_entry], [operand_or_none(out_grad)], retain_graph, train_mode)

    def _mark_variable(self, grad: NDArray, grad_req: str) -> None:
        if grad.shape != self.shape:
            raise ShapeError(f"a variable has shape {self.shape}, but its gradient {grad.shape}")
        if grad_req != "null" and not self._tensor.is_floating_point():
            message = f"the gradient of an array of {self.dtype.__name__} is 0: cast it to a float"
            warnings.warn(message, ModtrainWarning, stacklevel=3)
        variable = Variable(self._tensor, grad, grad_req)
        self._entry = Entry(variable.leaf, variable)

    @property
    def _variable(self) -> Variable | None:
        entry = self._entry
        return entry.node if entry and isinstance(entry.node, Variable) else None

    @property
    def _fresh_grad(self) -> bool:
        """MXNet's name for whether a backward pass has reached it since the last update."""
        return bool((variable := self._variable) and variable.is_fresh)

    @_fresh_grad.setter
    def _fresh_grad(self, is_fresh: bool) -> None:
        if variable := self._variable:
            variable.is_fresh = is_fresh

    @property
    def _live_entry(self) -> Entry | None:
        """As in MXNet, a result whose graph a backward pass has freed is a constant."""
        entry = self._entry
        return None if entry is None or entry.node.is_freed else entry

    def _derived(self, function: Callable[[Tensor], Tensor], context: Any = None) -> NDArray:
        """An array of what `function` makes of this one's tensor, with autograd following."""
        if not modes.is_recording:
            return NDArray(function(self._tensor), context or self._context)
        with torch.enable_grad():
            return recorded([function(operand(self))], [self], context or self._context)[0]

    def _record_assignment(self, key: Any, value: Any) -> None:
        if self._variable and _needs_gradient(self):
            raise CallOrderError(
                "an array that has a gradient cannot be written to while autograd is recording. "
                "Do that outside record(), or within autograd.pause()."
            )
        target = operand(self) if _needs_gradient(self) else self._tensor.detach()
        with torch.enable_grad():
            assign(target, key, unshared(operand(value), target).to(target))
        sources = [each._live_entry for each in (self, value) if isinstance(each, NDArray)]
        self._entry = Entry(target, tape.node_over(sources))

    # Operators

    def broadcast_to(self, shape: Sequence[int]) -> NDArray:
        """The values repeated along axes of size 1, and along new leading ones, to fill `shape`."""
        padded = self._viewed_as((1,) * (len(shape) - self.ndim) + self.shape)
        return padded._apply("broadcast_to", shape)

    def _apply(self, operator: str, /, *args: Any, **kwargs: Any) -> Any:
        return apply_operator(operator, self, *args, **kwargs)

    def _as_operand(self, other: Any) -> NDArray | None:
        if isinstance(other, NDArray):
            return other
        if isinstance(other, (np.ndarray, Tensor)) or is_mxnet(other, "ndarray.NDArray"):
            return NDArray(as_tensor(other).to(self._tensor), self._context)
        return None


class _ScatteredView(NDArray):
    """A view that strides cannot describe, such as a channels-last weight reshaped to a matrix."""

    __slots__ = ("_base", "_positions")

    def __init__(self, base: Tensor, positions: Tensor, context: Context | None) -> None:
        self._base, self._positions, self._context = base, positions, context
        self._entry = None

    @property
    def _tensor(self) -> Tensor:  # type: ignore[override]
        return self._base.take(self._positions)

    def _viewed_as(self, shape: tuple[int, ...]) -> NDArray:
        return _ScatteredView(self._base, self._positions.reshape(shape), self._context)

    def _view_at(self, key: Any) -> NDArray:
        return _ScatteredView(self._base, torch.atleast_1d(self._positions[key]), self._context)

    def __setitem__(self, key: Any, value: Any) -> None:
        values = NDArray(self._tensor)
        values[key] = value
        self._base.put_(self._positions, values._tensor)


def as_tensor(array: Any) -> Tensor:
    """`array` as a tensor on the device where it lies, sharing its memory wherever that is safe.

    Takes our arrays, NumPy's, torch's, MXNet's, DALI's, and anything that speaks DLPack or
    `__array__`. The type of the elements is kept.
    """
    if isinstance(array, NDArray):
        return array._tensor
    if isinstance(array, Tensor):
        return array.detach() if array.requires_grad else array
    return foreign_tensor(array)


def operand(array: Any) -> Tensor:
    """`as_tensor`, but the tensor that PyTorch differentiates if the array has one."""
    entry = array._live_entry if isinstance(array, NDArray) else None
    return entry.tensor if entry else as_tensor(array)


def operand_or_none(array: Any) -> Tensor | None:
    return None if array is None else operand(array)


def recorded(
    tensors: Sequence[Tensor],
    inputs: Sequence[NDArray],
    context: Context | None,
    after_backward: Callable[[], None] | None = None,
) -> list[NDArray]:
    """Arrays for the results of one call on the `operand`s of `inputs`."""
    node = tape.node_over([each._live_entry for each in inputs], after_backward)
    arrays = [
        NDArray(tensor.data if tensor.requires_grad else tensor, context) for tensor in tensors
    ]
    for array, tensor in zip(arrays, tensors, strict=True):
        array._entry = Entry(tensor, node)
    return arrays


def apply_operator(
    operator: str, /, *args: Any, out: Any = None, name: str | None = None, **kwargs: Any
) -> Any:
    """Run an operator. The results are new arrays, or are written to `out`."""
    cls, context = OPERATORS[operator], None
    if issubclass(cls, Source):
        kwargs = _like(out, cls) | {
            key: value for key, value in kwargs.items() if value is not None
        }
        context = as_context(kwargs.pop("ctx", None))
    given, attrs = sort_arguments(cls, args, kwargs, NDArray)
    op = parsed(operator, attrs)
    given = name_inputs(op, given)
    if missing := [key for key in op.inputs if key not in given]:
        raise TypeError(f"{op.name} needs the input '{missing[0]}'")

    if inputs := [given[key] for key in op.inputs]:
        context, device = inputs[0]._context, inputs[0]._tensor.device
    else:
        device = torch_device(as_context(context))
    if modes.is_recording:
        with torch.enable_grad():
            outputs, after_backward = run(op, list(map(operand, inputs)), device)
        results = recorded(outputs, inputs, context, after_backward)
    else:
        outputs, _ = run(op, [each._tensor for each in inputs], device)
        results = [NDArray(output, context) for output in outputs]
    if out is None:
        return results if len(results) > 1 else results[0]
    targets = out if isinstance(out, (list, tuple)) else [out]
    for result, target in zip(results, targets, strict=True):
        result.copyto(target)
    return out


def _like(out: Any, cls: type[Source]) -> dict[str, Any]:
    """The attributes that follow from the array that an operator without inputs is to fill."""
    if out is None:
        return {}
    settings = {"shape": out.shape, "dtype": out.dtype, "ctx": out.context}
    return {key: value for key, value in settings.items() if key in cls.fields}


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, NDArray) and operand(value).requires_grad


def _host_type(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype


def _unpickle(values: np.ndarray) -> NDArray:
    return NDArray(foreign_tensor(values))
