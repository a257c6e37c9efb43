"""Mixed precision under MXNet's calls: `mx.contrib.amp`. It is a module's `precision`.

PyTorch's autocast chooses the operators that run in the narrow type. Weights, and the results
that a script sees, stay in float32.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from .. import _mixed_precision, symbol
from ..errors import CallOrderError, UnsupportedError
from ..gluon import HybridBlock, Parameter, SymbolBlock, Trainer
from ..ndarray.interop import as_tensor
from ..ops import OPERATORS
from ..ops.dtypes import as_dtype, type_name
from ..symbol import Symbol
from ..symbol.graph import Entry, Node, walk

__all__ = [
    "convert_hybrid_block",
    "convert_model",
    "convert_symbol",
    "init",
    "init_trainer",
    "scale_loss",
    "unscale",
]

_NARROWED = ("Convolution", "Deconvolution", "FullyConnected", "RNN")

# The loss scale starts here, and doubles after this many steps without an overflow, up to the last.
_FIRST_SCALE, _GROWTH_INTERVAL, _LARGEST_SCALE = 2.0**16, 2000, 2.0**24


def init(
    target_dtype: Any = "float16",
    target_precision_ops: Any = None,
    conditional_fp32_ops: Any = None,
    fp32_ops: Any = None,
) -> None:
    """Compute in "float16" or "bfloat16" from now on: in operators, blocks and new modules."""
    _refuse(target_precision_ops, conditional_fp32_ops, fp32_ops)
    _mixed_precision.precision = _narrow_type(target_dtype)


def init_trainer(optimizer_or_trainer: Trainer) -> None:
    """Have a `Trainer` skip each step whose gradients have overflowed, and adapt the loss scale."""
    if not isinstance(trainer := optimizer_or_trainer, Trainer):
        raise TypeError("init_trainer takes a gluon.Trainer. A module scales its loss by itself.")
    if _mixed_precision.precision == "float32":
        raise CallOrderError("call amp.init() before amp.init_trainer()")
    trainer._loss_scaler = _LossScaler(trainer._scale, _mixed_precision.precision == "float16")


@contextmanager
def scale_loss(loss: Any, optimizer_or_trainer: Trainer) -> Iterator[Any]:
    """Gives the loss, or each of a list, times the loss scale. The next step divides that out."""
    scaler = _scaler_of(optimizer_or_trainer)
    optimizer_or_trainer._scale = scaler.rescale_grad / scaler.loss_scale
    is_list = isinstance(loss, (list, tuple))
    yield [each * scaler.loss_scale for each in loss] if is_list else loss * scaler.loss_scale


def unscale(optimizer_or_trainer: Trainer) -> None:
    """Bring the gradients to their true size before the step, so that they can be clipped."""
    _scaler_of(trainer := optimizer_or_trainer)
    for param in trainer._trained.values():
        for grad in param.list_grad():
            as_tensor(grad).mul_(trainer._scale)
    trainer._scale = 1.0


def convert_symbol(
    sym: Symbol,
    target_dtype: Any = "float16",
    target_dtype_ops: Sequence[str] | None = None,
    fp32_ops: Sequence[str] | None = None,
    conditional_fp32_ops: Any = None,
    excluded_sym_names: Sequence[str] | None = None,
    data_names: Any = None,
    cast_optional_params: bool = False,
) -> Symbol:
    """A copy whose convolutions, dense layers and `RNN`s compute in `target_dtype`.

    `target_dtype_ops` replaces that list. `fp32_ops` and `excluded_sym_names` take operators and
    nodes off it. Parameters and all other operators stay in float32.
    """
    _refuse(conditional_fp32_ops)
    narrow = _narrow_type(target_dtype)
    chosen = set(_NARROWED if target_dtype_ops is None else target_dtype_ops) - set(fp32_ops or ())
    copies: dict[Entry, Entry] = {}
    for node in walk(sym._heads):
        inputs = [copies[entry] for entry in node.inputs]
        if (
            is_cast := node.op
            and node.op.name in chosen
            and node.name not in (excluded_sym_names or ())
        ):
            kept = (*node.op.own_type, *node.op.states)
            pairs = zip(node.named_inputs(), inputs, strict=True)
            inputs = [entry if name in kept else _cast(entry, narrow) for name, entry in pairs]
        outputs = replace(node, inputs=tuple(inputs), attrs=dict(node.attrs)).outputs
        outputs = [_cast(entry, "float32") for entry in outputs] if is_cast else outputs
        copies.update(zip(node.outputs, outputs, strict=True))
    return Symbol(copies[head] for head in sym._heads)


def convert_model(
    sym: Symbol,
    arg_params: Mapping[str, Any],
    aux_params: Mapping[str, Any],
    target_dtype: Any = "float16",
    target_dtype_ops: Sequence[str] | None = None,
    fp32_ops: Sequence[str] | None = None,
    conditional_fp32_ops: Any = None,
    excluded_sym_names: Sequence[str] | None = None,
    cast_optional_params: bool = False,
) -> tuple[Symbol, Mapping[str, Any], Mapping[str, Any]]:
    """`convert_symbol`, with the parameters as they are."""
    choices = target_dtype_ops, fp32_ops, conditional_fp32_ops, excluded_sym_names
    return convert_symbol(sym, target_dtype, *choices), arg_params, aux_params


def convert_hybrid_block(
    block: HybridBlock,
    target_dtype: Any = "float16",
    target_dtype_ops: Sequence[str] | None = None,
    fp32_ops: Sequence[str] | None = None,
    conditional_fp32_ops: Any = None,
    excluded_sym_names: Sequence[str] | None = None,
    ctx: Any = None,
    cast_optional_params: bool = False,
) -> SymbolBlock:
    """`convert_symbol` of a block, with copies of its values: on `ctx`, or where they are."""
    graph, args, aux = block._as_checkpoint()
    choices = target_dtype_ops, fp32_ops, conditional_fp32_ops, excluded_sym_names
    inputs = [symbol.var(name) for name in block._cached_graph.input_names]
    converted = SymbolBlock(convert_symbol(graph, target_dtype, *choices), inputs)
    converted.params.load_dict(args | aux, ctx or block.collect_params().list_ctx())
    return converted


class _LossScaler:
    """bfloat16 has float32's range, so its scale stays at 1."""

    def __init__(self, rescale_grad: float, is_dynamic: bool) -> None:
        self.rescale_grad, self._is_dynamic = rescale_grad, is_dynamic
        self.loss_scale, self._good_steps = _FIRST_SCALE if is_dynamic else 1.0, 0

    def has_overflow(self, params: Sequence[Parameter]) -> bool:
        """Whether the summed gradients are not finite. The scale moves accordingly."""
        checks = [as_tensor(param.list_grad()[0]).isfinite().all() for param in params]
        overflows = bool(checks) and not torch.stack(checks).all().item()
        self._good_steps = 0 if overflows else self._good_steps + 1
        if self._is_dynamic and overflows:
            self.loss_scale /= 2
        elif self._is_dynamic and self._good_steps % _GROWTH_INTERVAL == 0:
            self.loss_scale = min(2 * self.loss_scale, _LARGEST_SCALE)
        return overflows


def _scaler_of(trainer: Trainer) -> _LossScaler:
    if getattr(trainer, "_loss_scaler", None) is None:
        raise CallOrderError("call amp.init_trainer(trainer) first")
    return trainer._loss_scaler


def _cast(entry: Entry, dtype: str) -> Entry:
    attrs = {"dtype": dtype}
    return Entry(
        Node(f"{entry.name}_amp_cast", attrs, OPERATORS["amp_cast"].parse(attrs), (entry,))
    )


def _narrow_type(dtype: Any) -> str:
    if (name := type_name(as_dtype(dtype))) not in ("float16", "bfloat16"):
        raise ValueError(f"target_dtype must be 'float16' or 'bfloat16', but is {dtype!r}")
    return name


def _refuse(*lists: Any) -> None:
    if any(lists):
        raise UnsupportedError(
            "modtrain takes no such list of operators, as autocast has its own. Use Cast where an "
            "operator needs another type."
        )
