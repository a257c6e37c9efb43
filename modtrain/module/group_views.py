"""What a script reads off an executor group: its results, its shapes and its live arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._cuda import to_device
from ..batch.normalise import InputSpec
from ..context import Context
from ..engine.base import Engine, Executor
from ..engine.replica import Replica
from ..errors import CallOrderError
from ..io import DataDesc
from ..symbol.outline import Shape
from ..symbol.rows import RowAxis, with_rows
from .spread import Spread


class GroupViews:
    """The half of `DataParallelExecutorGroup` that runs nothing. The other half sets these."""

    engine: Engine
    contexts: list[Context]
    replicas: Sequence[Replica]
    execs: list[Executor]
    inputs: InputSpec
    spread: Spread
    """Of the last batch, or else of the bound one."""
    arg_names: list[str]
    aux_names: list[str]
    data_names: list[str]
    param_names: list[str]
    output_names: list[str]
    grad_req: dict[str, str]
    for_training: bool
    inputs_need_grad: bool
    _bound: tuple[list[DataDesc], list[DataDesc]]
    _last_pass: str | None
    _has_input_grads: bool

    def get_outputs(
        self, merge_multi_context: bool = True, begin: int = 0, end: int | None = None
    ) -> list[Any]:
        """Copies of the outputs: joined along their batch axes, or for each, one a device."""
        results = zip(
            *(executor.results for executor in self._finished().busy.values()), strict=True
        )
        outputs = list(zip(results, self.spread.plan.rows.outputs, strict=True))[begin:end]
        return [self._hand_out(tensors, axis, merge_multi_context) for tensors, axis in outputs]

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """Copies of the gradients of the data, arranged as `get_outputs` arranges outputs."""
        if not self.inputs_need_grad:
            raise CallOrderError("input gradients need a module bound with inputs_need_grad=True")
        if not self._has_input_grads:
            raise CallOrderError("call forward() and backward() before get_input_grads()")
        executors = self._finished().busy.values()
        gradients: list[Any] = []
        for name in self.data_names:
            if self.grad_req[name] == "null":
                gradients.append(None)
                continue
            tensors, axis = [e.gradients[name] for e in executors], self.inputs.axis(name)
            if axis < 0 and merge_multi_context:
                # Every device had the whole of this input.
                total = torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).sum(0)
                gradients.append(self.engine.result(total, self.contexts[0]))
            else:
                gradients.append(
                    self._hand_out(tensors, RowAxis(max(axis, 0)), merge_multi_context)
                )
        return gradients

    def get_output_shapes(self) -> list[tuple[str, Shape]]:
        """The name and merged shape of each output, for the last batch or else the bound one."""
        shapes = zip(*(e.plan.outputs for e in self.spread.busy.values()), strict=True)
        merged = map(self.spread.merged_shape, shapes, self.spread.plan.rows.outputs)
        return list(zip(self.output_names, merged, strict=True))

    @property
    def data_shapes(self) -> list[DataDesc]:
        return self._current(self._bound[0])

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        return self._current(self._bound[1]) or None

    @property
    def slices(self) -> list[slice]:
        rows = self.spread.rows
        return [slice(sum(rows[:device]), sum(rows[: device + 1])) for device in range(len(rows))]

    @property
    def train_execs(self) -> list[Executor]:
        """`execs`, as MXNet's executor manager calls them."""
        return self.execs

    @property
    def param_arrays(self) -> list[list[Any]]:
        return _by_name([executor.arg_dict for executor in self.execs], self.param_names)

    @property
    def grad_arrays(self) -> list[list[Any]] | None:
        grads = [executor.grad_dict for executor in self.execs]
        return _by_name(grads, self.param_names) if self.for_training else None

    @property
    def aux_arrays(self) -> list[list[Any]]:
        return _by_name([executor.aux_dict for executor in self.execs], self.aux_names)

    @property
    def input_grad_arrays(self) -> list[list[Any]] | None:
        grads = [executor.grad_dict for executor in self.execs]
        return _by_name(grads, self.data_names) if self.inputs_need_grad else None

    @property
    def data_arrays(self) -> list[list[tuple[slice, Any]]]:
        return self._with_slices(self.data_names)

    @property
    def label_arrays(self) -> list[list[tuple[slice, Any]]] | None:
        names = [desc.name for desc in self._bound[1] if desc.name in self.arg_names]
        return self._with_slices(names) or None

    def _with_slices(self, names: Sequence[str]) -> list[list[tuple[slice, Any]]]:
        inputs = _by_name([executor.arg_dict for executor in self.execs], names)
        return [list(zip(self.slices, arrays, strict=True)) for arrays in inputs]

    def _current(self, descs: Sequence[DataDesc]) -> list[DataDesc]:
        rows = sum(self.spread.rows)
        return [
            DataDesc(
                desc.name,
                with_rows(
                    self.spread.shapes.get(desc.name, desc.shape), self.inputs.axis(desc.name), rows
                ),
                desc.dtype,
                desc.layout,
            )
            for desc in descs
        ]

    def _finished(self) -> Spread:
        """Where the last forward pass ran."""
        if self._last_pass is None:
            raise CallOrderError("there are no outputs yet: call forward() first")
        return self.spread

    def _hand_out(self, tensors: Sequence[torch.Tensor], axis: RowAxis | None, merge: bool) -> Any:
        if merge:
            # On the first device even if that had no rows, so that batches can be joined.
            first = self.replicas[0]
            merged = to_device(self.spread.merge(tensors, axis), first.device)
            return self.engine.result(merged, first.context)
        return [
            self.engine.result(to_device(tensor, replica.device), replica.context)
            for tensor, replica in zip(
                self.spread.per_device(tensors, axis), self.replicas, strict=True
            )
        ]


def _by_name(devices: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[list[Any]]:
    return [[arrays[name] for arrays in devices] for name in names]
