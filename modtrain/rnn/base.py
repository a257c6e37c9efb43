"""What every cell does. Users' cells rely on the private names here, so those are MXNet's too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .. import ndarray
from ..errors import CallOrderError, ParameterError
from ..ndarray import NDArray
from ..symbol import Symbol, var, zeros
from .steps import Steps, in_form, sym

States = list[Any]
Weights = dict[str, NDArray]


class RNNParams:
    """Variables by name. Cells that are given the same one share their weights."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._params: dict[str, Symbol] = {}

    def get(self, name: str, **kwargs: Any) -> Symbol:
        """The variable called prefix + `name`, which is made with `kwargs` on the first call."""
        name = self._prefix + name
        if (variable := self._params.get(name)) is None:
            variable = self._params[name] = var(name, **kwargs)
        return variable


class BaseRNNCell:
    """One step of a recurrent layer. A subclass defines `__call__` and `state_info`."""

    _num_hidden: int

    def __init__(self, prefix: str = "", params: RNNParams | None = None) -> None:
        self._prefix = prefix
        self._own_params = params is None
        self._params = RNNParams(prefix) if params is None else params
        self._modified = False
        self.reset()

    def __call__(self, inputs: Symbol, states: States) -> tuple[Symbol, States]:
        """The output and the next states, from one step's input and the last states."""
        raise NotImplementedError(f"{type(self).__name__} cannot take a single step: use unroll")

    @property
    def state_info(self) -> list[Any]:
        """Each state's `shape`, with 0 for the batch size, and its `__layout__`."""
        raise NotImplementedError(f"{type(self).__name__} must define state_info")

    @property
    def state_shape(self) -> list[tuple[int, ...]]:
        """The shape of each state."""
        return [info["shape"] for info in self.state_info]

    @property
    def params(self) -> RNNParams:
        """Its variables, which other cells may share."""
        return self._params

    @property
    def _gate_names(self) -> Sequence[str]:
        return ()

    def reset(self) -> None:
        """Number steps and begin states from 0 again, for another graph."""
        self._counter = self._init_counter = -1
        for cell in getattr(self, "_cells", ()):
            cell.reset()

    def begin_state(self, func: Callable[..., Symbol] = zeros, **kwargs: Any) -> States:
        """The states before the first step, each made by `func(name=, shape=, **kwargs)`."""
        self._check_unwrapped()
        states = []
        for info in self.state_info:
            self._init_counter += 1
            name = f"{self._prefix}begin_state_{self._init_counter}"
            states.append(func(name=name, **kwargs | (info or {})))
        return states

    def unroll(
        self,
        length: int,
        inputs: Steps,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
    ) -> tuple[Any, States]:
        """The outputs of `length` steps, and the last states.

        `inputs` is a symbol in `layout`, or a list with one for each step. The outputs are a
        symbol if `merge_outputs`, a list if not, and for None whichever comes cheaper.
        """
        self.reset()
        return self._unroll(length, inputs, begin_state, layout, merge_outputs)

    def _unroll(
        self, length: int, inputs: Steps, begin: States | None, layout: str, merge: bool | None
    ) -> tuple[Any, States]:
        steps = in_form(inputs, length, layout, merged=False)
        states = self.begin_state() if begin is None else begin
        outputs = []
        for step in steps:
            output, states = self(step, states)
            outputs.append(output)
        return in_form(outputs, length, layout, merge), states

    def unpack_weights(self, args: Mapping[str, NDArray]) -> Weights:
        """A copy of `args` with an array for each gate, which fused and unfused cells both read."""
        args, rows = dict(args), getattr(self, "_num_hidden", 0)
        for whole, parts in self._gate_arrays():
            packed = take(args, whole)
            args |= {name: packed[n * rows : (n + 1) * rows].copy() for n, name in enumerate(parts)}
        return args

    def pack_weights(self, args: Mapping[str, NDArray]) -> Weights:
        """The reverse of `unpack_weights`."""
        args = dict(args)
        for whole, parts in self._gate_arrays():
            args[whole] = ndarray.concatenate([take(args, name) for name in parts])
        return args

    def _gate_arrays(self) -> Iterator[tuple[str, list[str]]]:
        """The name of each array that holds all gates, and the names of its parts."""
        for source in ("i2h", "h2h") if self._gate_names else ():
            stem = self._prefix + source
            for kind in ("weight", "bias"):
                yield f"{stem}_{kind}", [f"{stem}{gate}_{kind}" for gate in self._gate_names]

    def _get_activation(self, inputs: Symbol, activation: Any, **kwargs: Any) -> Symbol:
        if callable(activation):
            return activation(inputs, **kwargs)
        return sym.Activation(inputs, act_type=activation, **kwargs)

    def _check_unwrapped(self) -> None:
        if self._modified:
            raise CallOrderError(
                f"this {type(self).__name__} is inside a modifier, such as ZoneoutCell or "
                "ResidualCell: use that in its place"
            )


def take(args: Weights, name: str) -> NDArray:
    if name not in args:
        raise ParameterError(
            f"the cell needs the parameter '{name}', but there are only {', '.join(args)}. Check "
            "its prefix, and whether the parameters are packed or unpacked already."
        )
    return args.pop(name)


def rnn_unroll(
    cell: BaseRNNCell,
    length: int,
    inputs: Steps | None = None,
    begin_state: States | None = None,
    input_prefix: str = "",
    layout: str = "NTC",
) -> tuple[Any, States]:
    """An older spelling of `cell.unroll`. By default the inputs are `t0_data`, `t1_data`..."""
    if inputs is None:
        inputs = [var(f"{input_prefix}t{step}_data") for step in range(length)]
    return cell.unroll(length, inputs, begin_state, layout)
