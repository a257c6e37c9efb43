"""The cells of large language models before transformers: a projected LSTM, and locked dropout."""

from typing import Any

from ...rnn.containers import BidirectionalCell, ModifierCell
from ...rnn.rnn_cell import LSTMCell, RecurrentCell, StateInfo, States
from ...rnn.sequences import Steps


class LSTMPCell(LSTMCell):
    """An LSTM whose `h` goes through a dense layer (h2r), after Sak and others (2014).

    Args:
        projection_size: the size of `h` after that layer, and so of the output.
    """

    _kind = "lstmp"

    def __init__(
        self,
        hidden_size: int,
        projection_size: int,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        h2r_weight_initializer: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._projection_size, self._h2r_initializer = projection_size, h2r_weight_initializer
        super().__init__(
            hidden_size, i2h_weight_initializer, h2h_weight_initializer, *args, **kwargs
        )

    def state_info(self, batch_size: int = 0) -> StateInfo:
        shown, memory = super().state_info(batch_size)
        return [shown | {"shape": (batch_size, self._projection_size)}, memory]

    def hybrid_forward(  # type: ignore[override]
        self, F: Any, inputs: Any, states: States, h2r_weight: Any, **params: Any
    ) -> tuple[Any, States]:
        _, (hidden, memory) = super().hybrid_forward(F, inputs, states, **params)
        options = {"num_hidden": self._projection_size, "no_bias": True}
        output = F.FullyConnected(hidden, h2r_weight, name=self._named("h2r"), **options)
        return output, [output, memory]

    def _add_weights(self, i2h_initializer: Any, h2h_initializer: Any) -> None:
        gates, projected = self._num_gates * self._hidden_size, self._projection_size
        self._add_parameter("i2h_weight", i2h_initializer, gates, self._input_size)
        self._add_parameter("h2h_weight", h2h_initializer, gates, projected)
        self._add_parameter("h2r_weight", self._h2r_initializer, projected, self._hidden_size)


class VariationalDropoutCell(ModifierCell):
    """Dropout with the same masks at every step of a sequence, after Gal and Ghahramani (2016).

    `unroll` draws new masks. If you call it step by step, call `reset` between sequences.

    Args:
        drop_inputs, drop_states, drop_outputs: the share that is dropped of the inputs, of the
            first state, and of the outputs.
    """

    def __init__(
        self,
        base_cell: RecurrentCell,
        drop_inputs: float = 0.0,
        drop_states: float = 0.0,
        drop_outputs: float = 0.0,
    ) -> None:
        if drop_states and isinstance(base_cell, BidirectionalCell):
            raise TypeError("drop_states goes step by step: put it within the BidirectionalCell")
        super().__init__(base_cell)
        self.drop_inputs, self.drop_states = drop_inputs, drop_states
        self.drop_outputs = drop_outputs

    def reset(self) -> None:
        super().reset()
        self._masks: dict[str, Any] = {}

    def hybridize(self, active: bool = True, backend: str | None = None, **kwargs: Any) -> None:
        """Only the base cell is traced, as a graph of one step would draw masks at every call."""
        self.base_cell.hybridize(active, **kwargs)

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Any:
        def masked(what: str, rate: float, values: Any) -> Any:
            if rate and what not in self._masks:
                self._masks[what] = F.Dropout(F.ones_like(values), p=rate)
            return values * self._masks[what] if rate else values

        states = [masked("states", self.drop_states, each) for each in states[:1]] + [*states[1:]]
        output, states = self.base_cell(masked("inputs", self.drop_inputs, inputs), states)
        return masked("outputs", self.drop_outputs, output), states

    def _unroll(self, steps: Steps, inputs: Any, states: States | None) -> tuple[Any, States]:
        if self.drop_states:
            return super()._unroll(steps, inputs, states)

        def masked(rate: float, sequence: Any) -> Any:
            return steps.F.Dropout(sequence, p=rate, axes=(steps.axis,)) if rate else sequence

        states = self._or_zeros(states, steps.split(inputs)[0])
        inputs = masked(self.drop_inputs, steps.merge(inputs))
        outputs, states = self.base_cell.unroll(
            steps.length, inputs, states, steps.layout, True, steps.valid
        )
        return masked(self.drop_outputs, outputs), states

    def _alias(self) -> str:
        return "vardrop"
