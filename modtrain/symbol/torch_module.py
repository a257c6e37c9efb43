"""A symbol and its parameters as a `torch.nn.Module`."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..errors import ParameterError
from ..ops import LossHead, Operator
from .graph import substitute, walk
from .lowering import Program, lower
from .symbol import Symbol


class SymbolModule(nn.Module):
    """Runs a graph. Loss heads give their predictions, and pass gradients like any other layer."""

    _rates: Sequence[float] | None = None
    """How far each running statistic moves in a pass, if not by its momentum."""

    def __init__(
        self,
        symbol: Symbol,
        arrays: Mapping[str, Tensor],
        data_names: Sequence[str] | None,
        frozen: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._symbol = symbol
        variables, states = self._programs[False].inputs, set(symbol.list_auxiliary_states())
        unset = [name for name in variables if name not in arrays]
        self.data_names = _inputs(variables, unset, states, data_names)
        self._attributes: dict[str, str] = {}
        for name in variables:
            if name not in self.data_names:
                is_state = name in states or not arrays[name].is_floating_point()
                self._keep(name, arrays[name], is_state=is_state, is_trained=name not in frozen)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
        values = {**dict(zip(self.data_names, inputs, strict=False)), **named}
        if len(inputs) + len(named) != len(values) or values.keys() != set(self.data_names):
            raise TypeError(
                f"the model takes {self.data_names}, but got {len(inputs)} input(s) by position "
                f"and {list(named)} by name"
            )
        values.update({name: getattr(self, own) for name, own in self._attributes.items()})
        program = self._programs[self.training]
        outputs, _, _, statistics = program.function(*[values[name] for name in program.inputs])
        for number, (name, momentum) in enumerate(program.running):
            rate = 1 - momentum if self._rates is None else self._rates[number]
            values[name].lerp_(statistics[number].detach(), rate)
        return outputs if len(outputs) > 1 else outputs[0]

    def extra_repr(self) -> str:
        return f"{', '.join(self.data_names)} -> {', '.join(self._symbol.list_outputs())}"

    def _synchronised_buffers(self, *, every_layer: bool) -> set[str]:
        """The attributes that hold `Program.synchronised_states`."""
        states = self._programs[True].synchronised_states(every_layer=every_layer)
        return {self._attributes[name] for name in states if name in self._attributes}

    def _keep(self, name: str, value: Tensor, *, is_state: bool, is_trained: bool) -> None:
        attribute = name.replace(".", "_")
        while hasattr(self, attribute):
            attribute += "_"
        self._attributes[name] = attribute
        if is_state:
            self.register_buffer(attribute, value)
        else:
            self.register_parameter(attribute, nn.Parameter(value, is_trained))

    @cached_property
    def _programs(self) -> dict[bool, Program]:
        predicting = Symbol(substitute(self._symbol._heads, {}))
        for node in walk(predicting._heads):
            if isinstance(node.op, LossHead):
                node.op, node.inputs = _Prediction(node.op), node.inputs[:1]
        return {training: lower(predicting, training=training) for training in (False, True)}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_programs"}


class _Prediction(Operator):
    """A loss head's forward pass, as an ordinary operator."""

    def __init__(self, head: LossHead) -> None:
        self.forward = head.forward
        self.output_shapes = head.output_shapes  # type: ignore[method-assign]


def _inputs(
    variables: Sequence[str], unset: list[str], states: set[str], given: Sequence[str] | None
) -> list[str]:
    if given is None:
        endings = ("_weight", "_bias", "_gamma", "_beta", "_parameters")
        given = [name for name in unset if name not in states and not name.endswith(endings)]
    if unknown := [name for name in given if name not in variables]:
        raise ValueError(f"no prediction depends on a variable called {', '.join(unknown)}")
    if missing := [name for name in unset if name not in given]:
        raise ParameterError(
            f"there is no value for {', '.join(missing)}. Put each in arg_params or aux_params, "
            "or in data_names if it is an input."
        )
    return list(given)
