"""`Custom`: an operator that the user writes in Python, with `mx.operator`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..context import Context, as_context
from ..errors import ShapeError, UnsupportedError
from .base import Operator, Shapes, Types, is_note
from .dtypes import TYPE_CODES, as_dtype, numpy_type
from .shapes import Shape, is_known
from .table import register


class Definition(NamedTuple):
    """What `mx.operator.register` entered."""

    prop: Callable[..., Any]
    """The user's subclass of `CustomOpProp`."""
    array: Callable[[Tensor, Context], Any]
    """Wraps a tensor for the user's code. Arrays are a layer above this one."""


DEFINITIONS: dict[str, Definition] = {}

# A `CustomOp` may keep values from forward to backward and from step to step, so each executor
# needs its own. An executor is known by the memory that it is bound to.
_instances: WeakKeyDictionary[Any, dict[Any, "_Instance"]] = WeakKeyDictionary()


@register("Custom")
class Custom(Operator):
    """Runs the operator registered as `op_type`. Other attributes go to its class, as strings.

    `forward` takes a tensor of the executor's before the inputs. The operator itself writes to its
    auxiliary states.
    """

    op_type: str

    arguments = ()
    prop: Any = None

    @classmethod
    def parse(cls, attrs: Mapping[str, str]) -> "Custom":
        options = {key: text for key, text in attrs.items() if not is_note(key)}
        if (op_type := options.pop("op_type", None)) is None:
            raise ValueError("Custom needs the attribute 'op_type'")
        if op_type not in DEFINITIONS:
            raise UnsupportedError(
                f"no Custom operator is registered as '{op_type}'. Import the module that defines "
                "it first, and have that use modtrain's mx.operator.register."
            )
        op = cls(op_type=op_type)  # type: ignore[call-arg]
        op._adopt(DEFINITIONS[op_type], options)
        return op

    def _adopt(self, definition: Definition, options: Mapping[str, str]) -> None:
        self.prop = prop = definition.prop(**options)
        self.array = definition.array
        self.own_arguments = tuple(prop.list_arguments())
        self.own_outputs = tuple(prop.list_outputs())
        out_grads = list(range(len(self.own_outputs)))
        needed = prop.declare_backward_dependency(
            out_grads.copy(), [-1] * len(self.own_arguments), [-1] * len(out_grads)
        )
        # For other operators these two are facts of the class.
        vars(self).update(
            states=tuple(prop.list_auxiliary_states()),
            differentiable=not set(needed).isdisjoint(out_grads),
        )

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.own_arguments + self.states

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.own_outputs

    @property
    def runs_on_host(self) -> bool:
        return True

    def infer(self, shapes: Sequence[Shape | None]) -> tuple[Shapes, Shapes]:
        given = shapes[: len(self.own_arguments)]
        if None in given[:1] or not all(is_known(shape) for shape in given if shape):
            return list(shapes), [None] * len(self.outputs)
        try:
            found = self.prop.infer_shape([list(shape or ()) for shape in given])
            inputs, outputs, states = (
                [tuple(map(int, shape)) or None for shape in group]
                for group in self._three_lists(found)
            )
        except Exception as error:
            raise ShapeError(f"infer_shape of '{self.op_type}' failed: {error!r}") from error
        return inputs + states, outputs

    def output_types(self, common: torch.dtype | None) -> Types:
        if common is None:
            return [None] * len(self.outputs)
        return list(self.types_for([common] * len(self.own_arguments)))

    def types_for(self, inputs: Iterable[torch.dtype]) -> list[torch.dtype]:
        found = self.prop.infer_type([numpy_type(dtype) for dtype in inputs])
        return list(map(as_dtype, found[1]))

    def _three_lists(self, found: Sequence[Any]) -> list[Any]:
        groups = [*found, ()] if len(found) == 2 else list(found)
        counts = [len(self.own_arguments), len(self.outputs), len(self.states)]
        if list(map(len, groups)) != counts:
            raise ValueError(
                f"expected {counts} shapes of inputs, outputs and states, "
                f"but got {list(map(len, groups))}"
            )
        return groups

    def forward(self, executor: Tensor, *tensors: Tensor) -> Any:
        return self._run(False, executor, tensors)

    def forward_training(self, executor: Tensor, *tensors: Tensor) -> Any:
        return self._run(True, executor, tensors)

    def _run(self, training: bool, executor: Tensor, tensors: Sequence[Tensor]) -> Any:
        # NumPy, which such operators are mostly written with, has no bfloat16.
        tensors = [each.float() if each.dtype is torch.bfloat16 else each for each in tensors]
        instances = _instances.setdefault(executor.untyped_storage(), {})
        key = (self, *((each.shape, each.dtype) for each in tensors))
        if key not in instances:
            instances[key] = _Instance(self, tensors, executor.device)
        outputs = _CustomFunction.apply(instances[key], training, *tensors)
        return outputs if len(outputs) > 1 else outputs[0]


class _Instance:
    """One of the user's `CustomOp`s, called on tensors."""

    def __init__(self, op: Custom, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._op, self._device, self._context = op, device, as_context(device)
        self._count = len(op.own_arguments)
        inputs = tensors[: self._count]
        _, shapes = op.infer([tuple(each.shape) for each in tensors])
        types = op.types_for(each.dtype for each in inputs) if inputs else [None] * len(shapes)
        self._outputs = list(zip(shapes, types, strict=True))
        self._user = op.prop.create_operator(
            self._context,
            [list(each.shape) for each in inputs],
            [TYPE_CODES[each.dtype] for each in inputs],
        )

    def forward(self, training: bool, tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = [torch.zeros(s or (), dtype=t, device=self._device) for s, t in self._outputs]
        self._call(
            self._user.forward,
            tensors,
            {"out_data": outputs},
            is_train=training,
            req=["write"] * len(outputs),
        )
        return outputs

    def backward(
        self,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        out_grads: Sequence[Tensor],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        grads = [each.new_zeros(each.shape) for each in tensors[: self._count]]
        # Copies, as autograd's may be expanded or shared, and scripts write to them.
        out_grads = [grad.clone(memory_format=torch.contiguous_format) for grad in out_grads]
        self._call(
            self._user.backward,
            tensors,
            {"out_grad": out_grads, "out_data": outputs, "in_grad": grads},
            req=["write" if each else "null" for each in wanted[: self._count]],
        )
        return [*grads, *[None] * len(self._op.states)]

    def _call(
        self,
        method: Callable[..., None],
        tensors: Sequence[Tensor],
        groups: Mapping[str, Sequence[Tensor]],
        **settings: Any,
    ) -> None:
        groups = {**groups, "in_data": tensors[: self._count], "aux": tensors[self._count :]}
        arrays = {
            name: [self._op.array(each.data, self._context) for each in group]
            for name, group in groups.items()
        }
        with self._context, torch.autocast(self._device.type, enabled=False):
            method(**settings, **arrays)


class _CustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, instance: _Instance, training: bool, *tensors: Tensor) -> Any:
        outputs = instance.forward(training, tensors)
        # Not save_for_backward, which refuses states that were written to.
        ctx.kept = instance, [each.data for each in tensors], [each.data for each in outputs]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor) -> Any:
        instance, tensors, outputs = ctx.kept
        return None, None, *instance.backward(tensors, outputs, out_grads, ctx.needs_input_grad[2:])
