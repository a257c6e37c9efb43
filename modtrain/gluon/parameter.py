"""A block's weight, with a copy and a gradient on each of its contexts."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import initializer, ndarray, symbol
from .._validation import as_list
from ..context import Context, as_context, cpu, current_context
from ..errors import (
    CallOrderError,
    DeviceError,
    ModtrainWarning,
    ParameterError,
    ShapeError,
    lacking,
)
from ..initializer.dispatch import delegate
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from ..ndarray.tape import GRAD_REQS, Scope
from ..ops.dtypes import as_dtype, type_name
from ..ops.shapes import Shape, agree, is_known, merge
from ..ops.sources import open_shape
from ..symbol import Symbol

DEFAULT_INITIALIZER = initializer.Uniform()


class DeferredInitializationError(CallOrderError):
    """A parameter was read that gets its shape, and then its values, in the first forward pass."""


class _NoValuesError(CallOrderError, ValueError):
    """From `reset_ctx`, MXNet raises a `ValueError`, which GluonCV catches."""


class _Pending(NamedTuple):
    """What `initialize` was told before the shape was known."""

    init: Any
    contexts: list[Context]
    default_init: Any
    values: NDArray | None = None


class Parameter:
    """An array that a block learns or keeps. It has no values until `initialize` or a load.

    Args:
        name: its full name, which its variable in a symbol has too.
        grad_req: "write", "add", or "null" for no gradient.
        shape: a size of 0 is left to the first forward pass, with `allow_deferred_init`.
        dtype: the type of its values.
        lr_mult, wd_mult: multiply the optimizer's rate and weight decay.
        init: its own initializer, which goes before the one that a block is given.
        differentiable: if False, `grad_req` is always "null".
        stype, grad_stype: only "default", as all storage is dense.
    """

    def __init__(
        self,
        name: str,
        grad_req: str = "write",
        shape: Sequence[int] | int | None = None,
        dtype: Any = np.float32,
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        init: Any = None,
        allow_deferred_init: bool = False,
        differentiable: bool = True,
        stype: str = "default",
        grad_stype: str = "default",
    ) -> None:
        if (stype, grad_stype) != ("default", "default"):
            raise lacking(f"parameter '{name}' or its gradient is sparse, but all storage is dense")
        self.name, self.lr_mult, self.wd_mult, self.init = name, lr_mult, wd_mult, init
        self._shape = None if shape is None else _sizes(shape)
        self._dtype = dtype
        self._allow_deferred_init, self._differentiable = allow_deferred_init, differentiable
        self._data: list[NDArray] | None = None
        self._deferred_init: _Pending | None = None
        self._after_init: Callable[[Parameter], None] | None = None
        """Called once, when a deferred initialization is done."""
        self._var: Symbol | None = None
        self._grad_req = "null"
        self.grad_req = grad_req

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.name} (shape={self.shape}, dtype={self.dtype})"

    @property
    def grad_req(self) -> str:
        """ "write", "add" or "null": what a backward pass does to its gradient."""
        return self._grad_req

    @grad_req.setter
    def grad_req(self, req: str) -> None:
        if req not in GRAD_REQS:
            raise ValueError(f"grad_req must be one of {GRAD_REQS}, but is {req!r}")
        if (req := req if self._differentiable else "null") != self._grad_req:
            self._grad_req = req
            if self._data is not None:
                self._hold([array.detach() for array in self._data])

    @property
    def dtype(self) -> Any:
        """The type of its values."""
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self.cast(dtype)

    @property
    def shape(self) -> Shape | None:
        """With 0 for a size that is not yet known. Only those can be set."""
        return self._shape

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        if not agree(self._shape, sizes := _sizes(shape)):
            raise ShapeError(f"parameter '{self.name}' has shape {self._shape}, not {sizes}")
        self._shape = merge(self._shape, sizes)

    def initialize(
        self,
        init: Any = None,
        ctx: Any = None,
        default_init: Any = DEFAULT_INITIALIZER,
        force_reinit: bool = False,
    ) -> None:
        """Draw its values, by `init`, else its own, else `default_init`; and put them on `ctx`.

        `ctx` is one context or a list. If the shape is not yet known, this is done once it is.
        """
        if self._data is not None and not force_reinit:
            message = f"parameter '{self.name}' has values already: pass force_reinit=True for new"
            warnings.warn(message, ModtrainWarning, stacklevel=2)
            return
        if not is_known(self._shape) and not self._allow_deferred_init:
            raise ShapeError(
                f"parameter '{self.name}' cannot be initialized with shape {self._shape}. Give "
                "every size, or pass allow_deferred_init=True."
            )
        chosen = next(each for each in (init, self.init, default_init) if each is not None)
        self._data, self._deferred_init = None, _Pending(chosen, _contexts(ctx), default_init)
        if is_known(self._shape):
            self._finish_deferred_init()

    def set_data(self, data: Any) -> None:
        """Copy these values to every context."""
        if self._data is None:
            pending = self._pending()
            self.shape = data.shape
            self._deferred_init = pending._replace(values=_on(cpu(), data, self._dtype))
            return
        self.shape = data.shape
        with Scope(False):
            for array in self._data:
                array[:] = data

    def reset_ctx(self, ctx: Any) -> None:
        """Move it to this context, or to each of a list."""
        if self._data is None:
            self._deferred_init = self._pending()._replace(contexts=_contexts(ctx))
        else:
            self._place(self._reduce(), _contexts(ctx))

    def cast(self, dtype: Any) -> None:
        """Convert its values and its gradient."""
        as_dtype(dtype)
        self._dtype, self._var = dtype, None
        if self._data is not None:
            self._hold([_on(array.context, array, dtype) for array in self._data])

    def data(self, ctx: Any = None) -> NDArray:
        """The live array on `ctx`; by default the only one, or that on the current context."""
        return self._check_and_get(self._data, ctx)

    def list_data(self) -> list[NDArray]:
        """The live array on each context."""
        if self._data is None:
            self._pending()
            raise DeferredInitializationError(
                f"parameter '{self.name}' gets its values in the first forward pass, which tells "
                "its shape. Call the block on a batch first, or give it in_units or in_channels."
            )
        return list(self._data)

    def grad(self, ctx: Any = None) -> NDArray:
        """The live gradient of `data(ctx)`."""
        return self._gradient_of(self._check_and_get(self._data, ctx))

    def list_grad(self) -> list[NDArray]:
        """The live gradient on each context."""
        return [self._gradient_of(array) for array in self.list_data()]

    def list_ctx(self) -> list[Context]:
        """The contexts that it is on, or will be."""
        if self._data is None:
            return list(self._pending().contexts)
        return [array.context for array in self._data]

    def zero_grad(self) -> None:
        """Fill its gradients with zeros, if it has any."""
        for array in self._data or ():
            if array.grad is not None:
                as_tensor(array.grad).zero_()

    def var(self) -> Symbol:
        """The variable that stands for it in symbols."""
        if self._var is None:
            is_named = isinstance(self.init, str) or hasattr(self.init, "dumps")
            self._var = symbol.var(
                self.name,
                shape=self._shape,
                dtype=self._dtype,
                lr_mult=self.lr_mult,
                wd_mult=self.wd_mult,
                init=self.init if is_named else None,
                stype="default",
            )
        return self._var

    def __getstate__(self) -> dict[str, Any]:
        # A pickled array comes back on the CPU, and without its gradient.
        return vars(self) | {"_var": None, "_contexts": self._data and self.list_ctx()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contexts = state.pop("_contexts")
        vars(self).update(state)
        if self._data is not None:
            pairs = zip(contexts, self._data, strict=True)
            self._hold([_on(context, array, self._dtype) for context, array in pairs])

    # These have MXNet's private names, as libraries on top of Gluon call them.

    def _check_and_get(self, arrays: list[NDArray] | None, ctx: Any) -> NDArray:
        arrays = arrays or self.list_data()  # That raises.
        if ctx is None and len(arrays) == 1:
            return arrays[0]
        context = as_context(ctx)
        for array in arrays:
            if array._context is context or array._context == context:
                return array
        raise DeviceError(
            f"parameter '{self.name}' is on {self.list_ctx()}, and not on {context}. Move the "
            "input with as_in_context, or the parameter with reset_ctx."
        )

    def _finish_deferred_init(self) -> None:
        if (pending := self._deferred_init) is None:
            return
        if not is_known(self._shape):
            raise ShapeError(
                f"the shape of parameter '{self.name}' is {self._shape}, and the block's inputs "
                "do not tell the rest. Give the layer its in_units or in_channels."
            )
        values = self._drawn(pending) if pending.values is None else pending.values
        self._place(values, pending.contexts)
        if (after_init := self._after_init) is not None:
            self._after_init = None
            after_init(self)

    def _check_load(self, data: NDArray, cast_dtype: bool) -> None:
        """Raise what `_load_init` would."""
        if not agree(self._shape, data.shape):
            raise ShapeError(
                f"parameter '{self.name}' has shape {self._shape}, but is saved as {data.shape}"
            )
        own, saved = as_dtype(self._dtype), as_tensor(data).dtype
        if own is not saved and not cast_dtype:
            raise ParameterError(
                f"parameter '{self.name}' is {type_name(own)}, but the saved one is "
                f"{type_name(saved)}. Pass cast_dtype=True to convert."
            )

    def _load_init(
        self, data: NDArray, ctx: Any, cast_dtype: bool = False, dtype_source: str = "current"
    ) -> None:
        self._check_load(data, cast_dtype)
        self.shape = data.shape
        if dtype_source == "saved" and as_tensor(data).dtype is not as_dtype(self._dtype):
            self.cast(data.dtype)
        has_contexts = self._data is not None or self._deferred_init is not None
        own = self.list_ctx() if has_contexts else [cpu()]
        contexts = own if ctx is None else _contexts(ctx)
        if self._data is not None and set(contexts) == set(own):
            self.set_data(data)
        else:
            self._place(data, contexts)

    def _reduce(self) -> NDArray:
        """The mean of its copies, on the CPU. They differ where they are running statistics."""
        first, *others = (as_tensor(array).cpu() for array in self.list_data())
        if all(torch.equal(first, other) for other in others):
            return NDArray(first.clone())
        return NDArray(torch.stack([first, *others]).double().mean(0).to(first.dtype))

    def _pending(self) -> _Pending:
        if self._deferred_init is None:
            raise _NoValuesError(
                f"parameter '{self.name}' has no values: call initialize() on its block, or load "
                "them. A block's `params` leaves out its children's; collect_params() has all."
            )
        return self._deferred_init

    def _drawn(self, pending: _Pending) -> NDArray:
        values = ndarray.zeros(self._shape or (), cpu(), self._dtype)
        init, default = (
            initializer.create(each) if isinstance(each, str) else each
            for each in (pending.init, pending.default_init)
        )
        with Scope(False):
            if isinstance(init, initializer.Initializer):
                # In Gluon, the chosen initializer fills a parameter whatever its name ends in.
                caller = default if isinstance(default, initializer.Initializer) else init
                caller(initializer.InitDesc(self.name, {"__init__": init}), values)  # type: ignore[dict-item]
            else:
                delegate(init, initializer.InitDesc(self.name), values)
        return values

    def _place(self, values: NDArray, contexts: Sequence[Context]) -> None:
        self._hold([_on(context, values, self._dtype) for context in contexts])

    def _hold(self, arrays: list[NDArray]) -> None:
        self._data, self._deferred_init = arrays, None
        for array in arrays if self._grad_req != "null" else ():
            array.attach_grad(self._grad_req)

    def _gradient_of(self, array: NDArray) -> NDArray:
        if array.grad is None:
            raise CallOrderError(f"parameter '{self.name}' has no gradient: its grad_req is 'null'")
        return array.grad


class Constant(Parameter):
    """A parameter that starts as `value`, and is saved and moved but never trained."""

    def __init__(self, name: str, value: Any) -> None:
        self.value = value if isinstance(value, NDArray) else ndarray.array(value)
        super().__init__(
            name,
            shape=self.value.shape,
            dtype=self.value.dtype,
            init=initializer.Constant(self.value),
            differentiable=False,
        )


def _sizes(shape: Sequence[int] | int) -> Shape | None:
    return open_shape(tuple(np.ravel(shape).astype(int).tolist()))


def _contexts(ctx: Any) -> list[Context]:
    return [as_context(each) for each in as_list(ctx)] or [current_context()]


def _on(context: Context, values: Any, dtype: Any) -> NDArray:
    with Scope(False):
        return ndarray.array(values, context, dtype)
