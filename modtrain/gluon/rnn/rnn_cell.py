"""Cells, which compute one step of a recurrent network."""

from collections.abc import Callable
from typing import Any, ClassVar

from ... import ndarray
from ...errors import CallOrderError
from ...ndarray import NDArray
from ..block import Block
from ..hybrid_block import HybridBlock
from ..parameter_dict import ParameterDict
from .sequences import Steps, namespace_of

States = list[Any]
StateInfo = list[dict[str, Any]]


class RecurrentCell(Block):
    """Called as `output, states = cell(inputs, states)`, on one step of a batch."""

    def __init__(self, prefix: str | None = None, params: ParameterDict | None = None) -> None:
        super().__init__(prefix, params)
        self._modified = False
        self.reset()

    def reset(self) -> None:
        """Begin another sequence."""
        self._init_counter = self._counter = -1
        for child in self._children.values():
            if isinstance(child, RecurrentCell):
                child.reset()

    def state_info(self, batch_size: int = 0) -> StateInfo:
        """The shape and the layout of each state."""
        raise NotImplementedError(f"{type(self).__name__} must define state_info()")

    def begin_state(
        self, batch_size: int = 0, func: Callable[..., Any] = ndarray.zeros, **kwargs: Any
    ) -> States:
        """The states before the first step, each from `func(shape=..., **kwargs)`."""
        if self._modified:
            raise CallOrderError("this cell is within a modifier: call the modifier's begin_state")
        return self._new_states(batch_size, func, kwargs)

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> tuple[Any, States]:
        """The outputs of `length` steps, and the states after them.

        Args:
            inputs: one array or symbol in `layout`, or a list with one for each step.
            begin_state: by default zeros.
            merge_outputs: whether the outputs are one in `layout`, or a list. With None, either.
            valid_length: each row's own number of steps. Past it the outputs are 0, and the states
                are those that it had there.
        """
        self.reset()
        steps = Steps(namespace_of(inputs), length, layout, valid_length)
        outputs, states = self._unroll(steps, inputs, begin_state)
        if valid_length is not None:
            outputs, merge_outputs = steps.masked(outputs), merge_outputs is not False
        return steps.arranged(outputs, merge_outputs), states

    def forward(self, inputs: Any, states: States) -> Any:
        self._counter += 1
        return super().forward(inputs, states)

    def _unroll(self, steps: Steps, inputs: Any, states: States | None) -> tuple[Any, States]:
        inputs = steps.split(inputs)
        states, outputs, history = self._or_zeros(states, inputs[0]), [], []
        for step in inputs:
            output, states = self(step, states)
            outputs.append(output)
            history.append(states)
        return outputs, [steps.last(each) for each in zip(*history, strict=True)]

    def _or_zeros(self, states: States | None, step: Any) -> States:
        if states is not None:
            return states
        if not isinstance(step, NDArray):
            return self.begin_state(func=namespace_of(step).zeros)
        return self.begin_state(batch_size=len(step), ctx=step.context, dtype=step.dtype)

    def _new_states(self, batch_size: int, func: Callable[..., Any], kwargs: Any) -> States:
        states = []
        for info in self.state_info(batch_size):
            self._init_counter += 1
            name = f"{self._prefix}begin_state_{self._init_counter}"
            states.append(func(name=name, **(info or {}) | kwargs))
        return states

    def _get_activation(self, F: Any, inputs: Any, activation: Any, **kwargs: Any) -> Any:
        """`activation` is the name of one, a block or a function."""
        if isinstance(activation, Block):
            return activation(inputs)
        if callable(activation):
            return activation(inputs, **kwargs)
        if activation == "softrelu":
            return F.Activation(inputs, act_type=activation, **kwargs)
        return getattr(F, activation)(inputs, **kwargs)


class HybridRecurrentCell(RecurrentCell, HybridBlock):
    """A cell whose subclass defines `hybrid_forward(F, inputs, states, **params)`."""


class GatedCell(HybridRecurrentCell):
    """The gates are the sum of two dense layers, of the input (i2h) and the first state (h2h)."""

    _num_gates: ClassVar[int]
    _num_states: ClassVar[int] = 1
    _kind: ClassVar[str]
    _channel_axis = 1
    _activation: Any = "tanh"
    i2h_weight: Any

    def __init__(
        self,
        hidden_size: int,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: ParameterDict | None = None,
    ) -> None:
        super().__init__(prefix, params)
        self._hidden_size, self._input_size = hidden_size, input_size
        self._add_weights(i2h_weight_initializer, h2h_weight_initializer)
        self._add_parameter("i2h_bias", i2h_bias_initializer, self._num_gates * hidden_size)
        self._add_parameter("h2h_bias", h2h_bias_initializer, self._num_gates * hidden_size)

    def state_info(self, batch_size: int = 0) -> StateInfo:
        shape = (batch_size, self._hidden_size)
        return [{"shape": shape, "__layout__": "NC"} for _ in range(self._num_states)]

    def hybrid_forward(
        self,
        F: Any,
        inputs: Any,
        states: States,
        i2h_weight: Any,
        h2h_weight: Any,
        i2h_bias: Any,
        h2h_bias: Any,
    ) -> tuple[Any, States]:
        i2h = self._gates(F, "i2h", inputs, i2h_weight, i2h_bias)
        h2h = self._gates(F, "h2h", states[0], h2h_weight, h2h_bias)
        states = self._next_states(F, i2h, h2h, states)
        return states[0], states

    def _add_weights(self, i2h_initializer: Any, h2h_initializer: Any) -> None:
        gates = self._num_gates * self._hidden_size
        self._add_parameter("i2h_weight", i2h_initializer, gates, self._input_size)
        self._add_parameter("h2h_weight", h2h_initializer, gates, self._hidden_size)

    def _add_parameter(self, name: str, init: Any, *shape: int) -> None:
        setattr(self, name, self.params.get(name, shape=shape, init=init, allow_deferred_init=True))

    def _gates(self, F: Any, layer: str, *operands: Any) -> Any:
        size = self._num_gates * self._hidden_size
        return F.FullyConnected(*operands, size, name=self._named(layer))

    def _next_states(self, F: Any, i2h: Any, h2h: Any, states: States) -> States:
        raise NotImplementedError

    def _named(self, node: str) -> str:
        return f"t{self._counter}_{node}"

    def _alias(self) -> str:
        return self._kind

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.i2h_weight.shape[1] or None} -> {self._hidden_size})"


class RNNCell(GatedCell):
    """Elman's cell: `h = activation(i2h + h2h)`. Other arguments are those of `GRUCell`."""

    _num_gates, _kind = 1, "rnn"

    def __init__(
        self, hidden_size: int, activation: Any = "tanh", *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(hidden_size, *args, **kwargs)
        self._activation = activation

    def _next_states(self, F: Any, i2h: Any, h2h: Any, states: States) -> States:
        return [self._get_activation(F, i2h + h2h, self._activation, name=self._named("out"))]


class LSTMCell(GatedCell):
    """Long short-term memory, with the states `[h, c]`. Other arguments are those of `GRUCell`."""

    _num_gates, _num_states, _kind = 4, 2, "lstm"

    def __init__(
        self,
        hidden_size: int,
        *args: Any,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, *args, **kwargs)
        self._activation, self._recurrent_activation = activation, recurrent_activation

    def _next_states(self, F: Any, i2h: Any, h2h: Any, states: States) -> States:
        gates = F.split(
            i2h + h2h, num_outputs=4, axis=self._channel_axis, name=self._named("slice")
        )
        enter, forget, leave = (
            self._get_activation(F, gates[position], self._recurrent_activation)
            for position in (0, 1, 3)
        )
        cell = forget * states[1] + enter * self._get_activation(F, gates[2], self._activation)
        shown = self._get_activation(F, cell, self._activation)
        return [F.elemwise_mul(leave, shown, name=self._named("out")), cell]


class GRUCell(GatedCell):
    """The gated recurrent unit, in cuDNN's form. Without `input_size`, the first call tells it."""

    _num_gates, _kind = 3, "gru"

    def _next_states(self, F: Any, i2h: Any, h2h: Any, states: States) -> States:
        new, old = (F.split(each, num_outputs=3, axis=self._channel_axis) for each in (i2h, h2h))
        reset, update = (F.sigmoid(new[gate] + old[gate]) for gate in (0, 1))
        candidate = self._get_activation(F, new[2] + reset * old[2], self._activation)
        return [
            F.elemwise_add((1 - update) * candidate, update * states[0], name=self._named("out"))
        ]
