"""MXNet's executor group: its constructor, its results and its live arrays."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch

from .._cuda import to_device
from ..batch.data_batch import DataDesc
from ..batch.normalise import as_descs
from ..batch.tree import ArrayTree
from ..context import as_context
from ..engine.base import DeviceExecutor, Engine
from ..engine.factory import Compile, Precision, create_engine
from ..errors import CallOrderError, ShapeError
from ..ndarray.interop import as_tensor
from ..parallel.data_parallel import DataParallel
from ..parallel.reducer import GradientReducer
from ..symbol.outline import Shape
from ..symbol.rows import RowAxis, with_rows
from . import arguments

__all__ = ["DataParallelExecutorGroup"]


class DataParallelExecutorGroup(DataParallel):
    """Runs a model on several devices, each on its own rows of a batch.

    `param_arrays`, `grad_arrays` and `aux_arrays` hold, for each name, one live array a device.
    """

    def __init__(
        self,
        symbol: Any,
        contexts: Sequence[Any],
        workload: Sequence[float] | None,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None,
        param_names: Sequence[str],
        for_training: bool,
        inputs_need_grad: bool,
        shared_group: DataParallelExecutorGroup | None = None,
        logger: Any = logging,
        fixed_param_names: Sequence[str] | None = None,
        grad_req: str | Sequence[str] | Mapping[str, str] = "write",
        state_names: Sequence[str] | None = None,
        group2ctxs: Any = None,
        *,
        label_names: Sequence[str] = (),
        engine: str | Engine | None = None,
        compile: Compile = "auto",
        precision: Precision = "float32",
    ) -> None:
        arguments.refuse(group2ctxs=group2ctxs)
        if not isinstance(engine, Engine):
            engine = create_engine(symbol, engine, compile, precision)
        self.symbol, self.logger, self.inputs_need_grad = engine.graph, logger, inputs_need_grad
        self.arg_names, self.aux_names = engine.arg_names, engine.aux_names
        self.output_names = engine.output_names
        contexts, fixed = list(map(as_context, contexts)), list(fixed_param_names or ())
        data_names = [desc.name for desc in as_descs(data_shapes)]
        arguments.check_names(data_names, self.arg_names, "data_shapes")
        super().__init__(
            engine,
            contexts,
            arguments.workload(workload, contexts),
            data_names=data_names,
            label_names=label_names,
            state_names=list(state_names or ()),
            param_names=list(param_names),
            fixed_param_names=fixed,
            grad_req=arguments.grad_req(
                grad_req if for_training else "null",
                self.arg_names,
                [name for name in param_names if name not in fixed],
                data_names if inputs_need_grad else (),
            ),
            for_training=for_training,
        )
        self.bind_exec(data_shapes, label_shapes, shared_group)

    def bind_exec(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None,
        shared_group: DataParallelExecutorGroup | None = None,
        reshape: bool = False,
    ) -> None:
        """Bind for this global batch: on the group's own arrays if `reshape`, else on new ones."""
        if shared_group is not None and not reshape:
            theirs, count = shared_group, len(self.contexts)
            if theirs.contexts[:count] != self.contexts or theirs.engine.name != self.engine.name:
                raise ValueError(
                    f"cannot share parameters on {theirs.contexts} (engine {theirs.engine.name!r}) "
                    f"with a module on {self.contexts} (engine {self.engine.name!r})"
                )
            self.engine.share_with(theirs.engine)
        with self.engine.in_call():
            self.bind(
                as_descs(data_shapes), as_descs(label_shapes), self if reshape else shared_group
            )

    def reshape(self, data_shapes: Sequence[Any], label_shapes: Sequence[Any] | None) -> None:
        """Bind for another global batch, keeping the parameters."""
        self.bind_exec(data_shapes, label_shapes, reshape=True)

    def get_params(self, arg_params: Mapping[str, Any], aux_params: Mapping[str, Any]) -> None:
        """Copy the parameters into the given arrays. Auxiliary states are averaged over devices."""
        for values, arrays in zip(self.read_params(), (arg_params, aux_params), strict=True):
            for name, value in values.items():
                arrays[name][:] = value.numpy()

    def read_params(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """Copies of the parameters and the mean auxiliary states, in types that MXNet has."""
        params, aux = (self.engine.as_mxnet_has(kind) for kind in self.named_arrays())
        return params, aux

    def set_params(
        self,
        arg_params: Mapping[str, Any],
        aux_params: Mapping[str, Any] | None,
        allow_extra: bool = False,
    ) -> None:
        """Copy these values to every device: all of them or, if one does not fit, none."""
        if not allow_extra:
            arguments.check_known(arg_params, self.arg_names, "parameter")
            arguments.check_known(aux_params, self.aux_names, "auxiliary state")
        args = arguments.select(arg_params, self.param_names)
        self.weights.write(args, arguments.select(aux_params, self.aux_names))

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        """Copies of each state: joined along its first axis, or one for each device."""
        self.engine.wait()
        result, contexts = self.engine.result, self.contexts
        if merge_multi_context:
            joined = (torch.cat([t.to(held[0].device) for t in held]) for held in self._states())
            return [result(tensor, contexts[0]) for tensor in joined]
        return [
            [
                result(tensor.clone(), context)
                for tensor, context in zip(held, contexts, strict=True)
            ]
            for held in self._states()
        ]

    def set_states(self, states: Sequence[Any] | None = None, value: Any = None) -> None:
        """Assign all states or, if one does not fit, none."""
        if (states is None) == (value is None):
            raise ValueError("set_states takes either states or a value")
        if states is not None and len(states) != len(self.state_names):
            raise ShapeError(f"got {len(states)} state(s) for {self.state_names}")
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for position, (name, held) in enumerate(zip(self.state_names, self._states(), strict=True)):
            if states is None:
                pieces = [torch.full_like(tensor, value) for tensor in held]
            elif isinstance(given := states[position], (list, tuple)):
                pieces = list(map(as_tensor, given))
            else:
                whole, rows = as_tensor(given), [len(tensor) for tensor in held]
                pieces = list(whole.split(rows)) if len(whole) == sum(rows) else [whole]
            found, wanted = ([tuple(t.shape) for t in tensors] for tensors in (pieces, held))
            if found != wanted:
                raise ShapeError(
                    f"state '{name}' has the shapes {wanted} on its devices, not {found}"
                )
            copies += zip(held, pieces, strict=True)
        self.engine.wait()
        for tensor, piece in copies:
            tensor.copy_(piece)

    def get_outputs(
        self, merge_multi_context: bool = True, begin: int = 0, end: int | None = None
    ) -> list[Any]:
        """Copies of the outputs: joined along their batch axes, or for each, one a device."""
        results = zip(
            *(executor.results for executor in self._last_split().executors.values()), strict=True
        )
        narrowed = map(_in_half_if, results, self._half_outputs())
        outputs = list(zip(narrowed, self.split.first.output_axes, strict=True))[begin:end]
        return [self._gather(tensors, axis, merge_multi_context) for tensors, axis in outputs]

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """Copies of the gradients of the data, arranged as `get_outputs` arranges outputs."""
        if not self.inputs_need_grad:
            raise CallOrderError("input gradients need a module bound with inputs_need_grad=True")
        if not self._has_input_grads:
            raise CallOrderError("call forward() and backward() before get_input_grads()")
        executors = self._last_split().executors.values()
        gradients: list[Any] = []
        for name in self.data_names:
            if self.grad_req[name] == "null":
                gradients.append(None)
                continue
            tensors, axis = [e.input_grads[name] for e in executors], self.inputs.axis(name)
            tensors = _in_half_if(tensors, name in self._half_inputs())
            if axis < 0 and merge_multi_context:
                # Every device had the whole of this input.
                total = torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).sum(0)
                gradients.append(self.engine.result(total, self.contexts[0]))
            else:
                gradients.append(self._gather(tensors, RowAxis(max(axis, 0)), merge_multi_context))
        return gradients

    def _half_inputs(self) -> list[str]:
        """A symbol's data that was bound as float16. It is computed on in float32 all the same."""
        descs = self.bound_descs[0] if self.symbol is not None else ()
        return [desc.name for desc in descs if desc.dtype in (np.float16, "float16")]

    def _half_outputs(self) -> Iterable[bool]:
        """Whether each output is then float16 in MXNet."""
        if not (names := self._half_inputs()):
            return repeat(False)
        types = self.symbol.infer_type_partial(**dict.fromkeys(names, np.float16))[1]
        return [dtype == np.float16 for dtype in types]

    def get_output_shapes(self) -> list[tuple[str, Shape]]:
        """The name and merged shape of each output, for the last batch or else the bound one."""
        split = self.split
        shapes = zip(*(e.output_shapes for e in split.executors.values()), strict=True)
        merged = map(split.gathered_shape, shapes, split.first.output_axes)
        return list(zip(split.first.output_names, merged, strict=False))

    @property
    def data_shapes(self) -> list[DataDesc]:
        """A `DataDesc` for each data input, over all devices."""
        return self._current(self.bound_descs[0])

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        """A `DataDesc` for each label, or None without labels."""
        return self._current(self.bound_descs[1]) or None

    @property
    def slices(self) -> list[slice]:
        """Each device's rows of a batch."""
        rows = self.split.rows
        return [slice(sum(rows[:device]), sum(rows[: device + 1])) for device in range(len(rows))]

    @property
    def train_execs(self) -> list[DeviceExecutor]:
        """`execs`, as MXNet's executor manager calls them."""
        return self.execs

    @property
    def param_arrays(self) -> list[list[Any]]:
        """For each parameter, its live array on each device."""
        return _by_name([executor.arg_dict for executor in self.execs], self.param_names)

    @property
    def grad_arrays(self) -> list[list[Any]] | None:
        """For each parameter, its live gradient on each device."""
        grads = [executor.grad_dict for executor in self.execs]
        return _by_name(grads, self.param_names) if self.for_training else None

    @property
    def aux_arrays(self) -> list[list[Any]]:
        """For each auxiliary state, its live array on each device."""
        return _by_name([executor.aux_dict for executor in self.execs], self.aux_names)

    @property
    def input_grad_arrays(self) -> list[list[Any]] | None:
        """For each data input, its gradient on each device."""
        grads = [executor.grad_dict for executor in self.execs]
        return _by_name(grads, self.data_names) if self.inputs_need_grad else None

    @property
    def data_arrays(self) -> list[list[tuple[slice, Any]]]:
        """For each data input, each device's rows and its array."""
        return self._with_slices(self.data_names)

    @property
    def label_arrays(self) -> list[list[tuple[slice, Any]]] | None:
        """For each label, each device's rows and its array."""
        names = [desc.name for desc in self.bound_descs[1] if desc.name in self.arg_names]
        return self._with_slices(names) or None

    # The first release's names for what is now `DataParallel`'s and `Communicator`'s.

    progress = DataParallel.executors_state_dict
    resume = DataParallel.load_executors_state_dict

    def sit_out(self) -> None:
        """Leave the gradients of a step in which only other processes have rows."""
        self.skip_forward(is_train=True)
        self.skip_backward()

    def summed_gradients(self) -> torch.Tensor:
        """The flat sum of all devices' gradients, on the first device."""
        self.require_gradients()
        self.replicas[0].gradients(flat=True)
        return GradientReducer(self.communicator).over_devices(self.replicas).buffers[0]

    def broadcast_params(self) -> None:
        """Give every device the first one's parameters."""
        self.weights.broadcast()

    def _states(self) -> list[list[torch.Tensor]]:
        return [[executor.inputs[name] for executor in self.execs] for name in self.state_names]

    def _with_slices(self, names: Sequence[str]) -> list[list[tuple[slice, Any]]]:
        inputs = _by_name([executor.arg_dict for executor in self.execs], names)
        return [list(zip(self.slices, arrays, strict=True)) for arrays in inputs]

    def _current(self, descs: Sequence[DataDesc]) -> list[DataDesc]:
        rows = sum(self.split.rows)
        return [
            DataDesc(
                desc.name,
                with_rows(
                    self.split.first_shapes.get(desc.name, desc.shape),
                    self.inputs.axis(desc.name),
                    rows,
                ),
                desc.dtype,
                desc.layout,
            )
            for desc in descs
        ]

    def _gather(self, tensors: Sequence[Any], axis: RowAxis | None, merge: bool) -> Any:
        if isinstance(tensors[0], ArrayTree):
            by_device = dict(
                zip(self.split.executors, (tree.value for tree in tensors), strict=True)
            )
            lists = [by_device.get(device, []) for device in range(len(self.replicas))]
            return [sample for samples in lists for sample in samples] if merge else lists
        if merge:
            # On the first device even if that had no rows, so that batches can be joined.
            first = self.replicas[0]
            merged = to_device(self.split.gather(tensors, axis), first.device)
            return self.engine.result(merged, first.context)
        return [
            self.engine.result(to_device(tensor, replica.device), replica.context)
            for tensor, replica in zip(
                self.split.per_device(tensors, axis), self.replicas, strict=True
            )
        ]


def _by_name(devices: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[list[Any]]:
    return [[arrays[name] for arrays in devices] for name in names]


def _in_half_if(tensors: Sequence[Any], is_half: bool) -> list[Any]:
    return [tensor.half() if is_half else tensor for tensor in tensors]
