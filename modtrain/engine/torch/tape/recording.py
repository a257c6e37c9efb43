"""Noting the ATen calls of a step, and refusing those that a replay would get wrong."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ..step import Step
from .calls import Block, Call, Tape, View, mapped, views


class DependsOnValues(RuntimeError):
    """The step's Python, or the shape of some result, follows the values in a tensor."""


def record(step: Step, *, wary: bool = False) -> Tape:
    """Run `step` once, and commit nothing.

    If `wary`, what only a user's own model may do is refused too.
    """
    recorder = _Recorder(wary)
    with step.leaving_no_trace():
        with recorder:
            outputs = step.forward()
        forward, recorder.calls = recorder.calls, []
        out_grads = step.out_grad_buffers(outputs)
        with recorder:
            grads, statistics = step.differentiate(out_grads)
    ends = [recorder.views(list(each)) for each in (outputs, out_grads, grads, statistics)]
    return Tape(forward, recorder.calls, *ends)


class _Recorder(TorchDispatchMode):
    """Notes each call that computes something. A view of a fixed buffer needs no replay."""

    def __init__(self, wary: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._wary = wary
        # Weakly, so that the step frees its activations as it always does.
        self._blocks: dict[StorageWeakRef, Block] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or torch would guard the hook below against its compiler, which takes seconds to import.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        check_values(op, args, result)
        # `torch.tensor` may read other tensors unseen, and a replay would not fill it afresh.
        if self._wary and op is torch.ops.aten.lift_fresh.default:
            raise DependsOnValues("a tensor is made from Python's values")
        if torch.Tag.inplace_view not in op.tags:
            args, kwargs = self.views((args, kwargs or {}))
            call = Call(op, args, kwargs, self.views(_as_tuple(result), computed=True))
            fresh = (v for v in views(call.results) if v.size and v.block not in call.operands)
            if op._schema.is_mutable or any(fresh):
                self.calls.append(call)
        return result

    def views(self, tree: Any, computed: bool = False) -> Any:
        """`tree` with views for tensors. One first seen as an operand stays where it is."""

        def view(tensor: torch.Tensor) -> View:
            if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_complex():
                raise DependsOnValues("a tensor is sparse, nested or complex")
            storage = tensor.untyped_storage()
            if (block := self._blocks.get(key := StorageWeakRef(storage))) is None:
                is_moved = computed and storage.nbytes() > 0
                block = self._blocks[key] = Block(0, None if is_moved else storage)
            block.size = max(block.size, storage.nbytes())
            offset = int(tensor.storage_offset())
            return View(block, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

        return mapped(torch.Tensor, view, tree)


def check_values(op: Any, args: Any, result: Any) -> None:
    """Refuse a call whose result goes to Python, or has a shape that a replay cannot count on."""
    if not all(each is None or isinstance(each, torch.Tensor) for each in _as_tuple(result)):
        raise DependsOnValues(f"{op} reads a value out of a tensor")
    if op is torch.ops.aten.index.Tensor:
        varies = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        varies = torch.Tag.dynamic_output_shape in op.tags
    if varies:
        raise DependsOnValues(f"the shape that {op} gives depends on values")


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, (list, tuple)) else (result,)
