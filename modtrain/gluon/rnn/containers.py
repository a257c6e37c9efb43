"""Cells that are made of others, or change what another computes."""

from collections.abc import Callable, Iterator
from typing import Any

from ... import ndarray
from ...errors import CallOrderError
from ..parameter_dict import ParameterDict
from .rnn_cell import HybridRecurrentCell, RecurrentCell, StateInfo, States
from .sequences import Steps


class _Several(RecurrentCell):
    """Its states are those of its children, one after another."""

    def state_info(self, batch_size: int = 0) -> StateInfo:
        return [info for cell in self._cells() for info in cell.state_info(batch_size)]

    def _new_states(self, batch_size: int, func: Callable[..., Any], kwargs: Any) -> States:
        options = {"batch_size": batch_size, "func": func, **kwargs}
        return [state for cell in self._cells() for state in cell.begin_state(**options)]

    def _cells(self) -> list[Any]:
        return list(self._children.values())

    def _with_own(self, states: States | None) -> Iterator[tuple[Any, States | None]]:
        start = 0
        for cell in self._cells():
            own = slice(start, start := start + len(cell.state_info()))
            yield cell, None if states is None else states[own]


class _Stack(_Several):
    def add(self, cell: RecurrentCell) -> None:
        """Put a cell on top."""
        self.register_child(cell)

    def __len__(self) -> int:
        return len(self._children)

    def __getitem__(self, position: int) -> Any:
        return self._cells()[position]

    def _step(self, inputs: Any, states: States) -> tuple[Any, States]:
        new: States = []
        for cell, own in self._with_own(states):
            inputs, own = cell(inputs, own)
            new += own
        return inputs, new

    def _unroll(self, steps: Steps, inputs: Any, states: States | None) -> tuple[Any, States]:
        inputs, final = steps.split(inputs), []
        for cell, own in self._with_own(self._or_zeros(states, inputs[0])):
            inputs, own = cell.unroll(steps.length, inputs, own, steps.layout, None, steps.valid)
            final += own
        return inputs, final


class SequentialRNNCell(_Stack):
    """A stack of cells, each fed by the one before."""

    def forward(self, inputs: Any, states: States) -> Any:
        return self._step(inputs, states)


class HybridSequentialRNNCell(_Stack, HybridRecurrentCell):
    """A `SequentialRNNCell` of hybrid cells, which is one itself."""

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Any:
        return self._step(inputs, states)


class BidirectionalCell(_Several, HybridRecurrentCell):
    """Joins the outputs of `l_cell`, run forwards, and `r_cell`, run backwards. It only unrolls."""

    def __init__(
        self, l_cell: RecurrentCell, r_cell: RecurrentCell, output_prefix: str = "bi_"
    ) -> None:
        super().__init__(prefix="")
        self.register_child(l_cell, "l_cell")
        self.register_child(r_cell, "r_cell")
        self._output_prefix = output_prefix

    def forward(self, inputs: Any, states: States) -> Any:
        raise NotImplementedError("a BidirectionalCell needs the whole sequence: call unroll()")

    def _unroll(self, steps: Steps, inputs: Any, states: States | None) -> tuple[Any, States]:
        inputs = steps.split(inputs)
        (left, l_states), (right, r_states) = (
            cell.unroll(steps.length, ordered, own, steps.layout, False, steps.valid)
            for (cell, own), ordered in zip(
                self._with_own(self._or_zeros(states, inputs[0])),
                (inputs, steps.reversed(inputs)),
                strict=True,
            )
        )
        outputs = [
            steps.F.concat(*pair, dim=1, name=f"{self._output_prefix}t{step}")
            for step, pair in enumerate(zip(left, steps.reversed(right), strict=True))
        ]
        return outputs, l_states + r_states


class DropoutCell(HybridRecurrentCell):
    """Dropout on the inputs, as a cell without states."""

    def __init__(
        self,
        rate: float,
        axes: tuple[int, ...] = (),
        prefix: str | None = None,
        params: ParameterDict | None = None,
    ) -> None:
        super().__init__(prefix, params)
        self._rate, self._axes = rate, axes

    def state_info(self, batch_size: int = 0) -> StateInfo:
        return []

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Any:
        if self._rate > 0:
            inputs = F.Dropout(inputs, p=self._rate, axes=self._axes, name=f"t{self._counter}_fwd")
        return inputs, states

    def _unroll(self, steps: Steps, inputs: Any, states: States | None) -> tuple[Any, States]:
        if isinstance(inputs, (list, tuple)):
            return super()._unroll(steps, inputs, states)
        return self.hybrid_forward(steps.F, inputs, [])

    def _alias(self) -> str:
        return "dropout"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rate={self._rate}, axes={self._axes})"


class ModifierCell(HybridRecurrentCell):
    """The base of cells that wrap `base_cell`, and have its parameters and states."""

    def __init__(self, base_cell: RecurrentCell) -> None:
        if base_cell._modified:
            raise CallOrderError(f"the cell '{base_cell.name}' is within a modifier already")
        base_cell._modified = True
        super().__init__(prefix=base_cell.prefix + self._alias())
        self.base_cell = base_cell

    @property
    def params(self) -> ParameterDict:
        return self.base_cell.params

    def state_info(self, batch_size: int = 0) -> StateInfo:
        return self.base_cell.state_info(batch_size)

    def begin_state(self, func: Callable[..., Any] = ndarray.zeros, **kwargs: Any) -> States:  # type: ignore[override]
        return super().begin_state(func=func, **kwargs)

    def _new_states(self, batch_size: int, func: Callable[..., Any], kwargs: Any) -> States:
        return self.base_cell._new_states(batch_size, func, kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_cell!r})"


class ZoneoutCell(ModifierCell):
    """In training, each value of the output and the states keeps its last one with some chance."""

    def __init__(
        self, base_cell: RecurrentCell, zoneout_outputs: float = 0.0, zoneout_states: float = 0.0
    ) -> None:
        if isinstance(base_cell, BidirectionalCell):
            raise TypeError("zoneout goes step by step: put it within the BidirectionalCell")
        super().__init__(base_cell)
        self.zoneout_outputs, self.zoneout_states = zoneout_outputs, zoneout_states

    def reset(self) -> None:
        super().reset()
        self._prev_output: Any = None

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Any:
        def mixed(rate: float, new: Any, old: Any) -> Any:
            return F.where(F.Dropout(F.ones_like(new), p=rate), new, old) if rate else new

        output, new = self.base_cell(inputs, states)
        previous = F.zeros_like(output) if self._prev_output is None else self._prev_output
        self._prev_output = output = mixed(self.zoneout_outputs, output, previous)
        return output, [mixed(self.zoneout_states, *pair) for pair in zip(new, states, strict=True)]

    def _alias(self) -> str:
        return "zoneout"


class ResidualCell(ModifierCell):
    """Adds the input to `base_cell`'s output."""

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Any:
        output, states = self.base_cell(inputs, states)
        return F.elemwise_add(output, inputs, name=f"t{self._counter}_fwd"), states

    def _unroll(self, steps: Steps, inputs: Any, states: States | None) -> tuple[Any, States]:
        inputs = steps.split(inputs)
        outputs, states = self.base_cell.unroll(
            steps.length,
            inputs,
            self._or_zeros(states, inputs[0]),
            steps.layout,
            False,
            steps.valid,
        )
        return [output + step for output, step in zip(outputs, inputs, strict=True)], states
