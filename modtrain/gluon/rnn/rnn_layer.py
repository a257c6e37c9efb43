"""Recurrent layers, which run whole sequences through the fused `RNN` operator."""

from collections.abc import Callable
from typing import Any

from ... import ndarray
from ...ndarray import NDArray
from ..hybrid_block import HybridBlock
from .rnn_cell import StateInfo, States

_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}


class _RNNLayer(HybridBlock):
    """Called as `output = layer(inputs)`, or as `output, states = layer(inputs, states)`.

    `layout` is "TNC" or "NTC". `dropout` applies between layers. Without `input_size`, the first
    call tells it. With `use_sequence_length`, a third argument gives each row's number of steps.
    """

    def __init__(
        self,
        mode: str,
        hidden_size: int,
        num_layers: int,
        layout: str,
        dropout: float,
        bidirectional: bool,
        input_size: int,
        initializers: dict[str, Any],
        dtype: Any,
        lstm_options: dict[str, Any] | None = None,
        use_sequence_length: bool = False,
        **kwargs: Any,
    ) -> None:
        if layout not in ("TNC", "NTC"):
            raise ValueError(f"layout must be 'TNC' or 'NTC', but is {layout!r}")
        if mode not in _GATES:
            raise ValueError(f"activation must be 'relu' or 'tanh', but is {mode[4:]!r}")
        super().__init__(**kwargs)
        self._hidden_size, self._num_layers, self._dir = hidden_size, num_layers, 1 + bidirectional
        self._mode, self._layout, self._dropout, self._dtype = mode, layout, dropout, dtype
        self._use_sequence_length, self._lstm_options = use_sequence_length, lstm_options or {}
        self._projection_size = self._lstm_options.get("projection_size")

        gates, width = _GATES[mode] * hidden_size, self._projection_size or hidden_size
        for cell in self._cell_names():
            shapes = {
                "i2h_weight": (gates, input_size if cell[1:] == "0" else self._dir * width),
                "h2h_weight": (gates, width),
                "i2h_bias": (gates,),
                "h2h_bias": (gates,),
                **({"h2r_weight": (width, hidden_size)} if self._projection_size else {}),
            }
            for part, shape in shapes.items():
                settings = {"init": initializers[part], "dtype": dtype, "allow_deferred_init": True}
                setattr(
                    self,
                    f"{cell}_{part}",
                    self.params.get(f"{cell}_{part}", shape=shape, **settings),
                )

    def state_info(self, batch_size: int = 0) -> StateInfo:
        """The shape, the layout and the type of each state."""
        widths = [self._projection_size or self._hidden_size, self._hidden_size]
        cells = self._num_layers * self._dir
        return [
            {"shape": (cells, batch_size, width), "__layout__": "LNC", "dtype": self._dtype}
            for width in widths[: 1 + (self._mode == "lstm")]
        ]

    def begin_state(
        self, batch_size: int = 0, func: Callable[..., Any] = ndarray.zeros, **kwargs: Any
    ) -> States:
        """The states before the first step, each from `func(shape=..., **kwargs)`."""
        infos = enumerate(self.state_info(batch_size))
        return [func(name=f"{self.prefix}h0_{number}", **info | kwargs) for number, info in infos]

    def cast(self, dtype: Any) -> None:
        super().cast(dtype)
        self._dtype = dtype

    def hybrid_forward(  # type: ignore[override]
        self, F: Any, inputs: Any, states: Any = None, sequence_length: Any = None, **params: Any
    ) -> Any:
        steps = self._time_major(F, inputs)
        if states is not None:
            begin = list(states) if isinstance(states, (list, tuple)) else [states]
        elif isinstance(steps, NDArray):
            begin = self.begin_state(steps.shape[1], dtype=steps.dtype)
        else:
            begin = self.begin_state(func=F.zeros)
        names = [
            f"{cell}_{part}_{kind}"
            for kind in ("weight", "bias")
            for cell in self._cell_names()
            for part in ("i2h", "h2h", "h2r")
        ]
        flat = [params[name].reshape(-1) for name in names if name in params]
        output, *final = F.RNN(
            steps,
            F._internal._rnn_param_concat(*flat, dim=0),
            *begin,
            sequence_length=sequence_length if self._use_sequence_length else None,
            use_sequence_length=self._use_sequence_length,
            state_size=self._hidden_size,
            num_layers=self._num_layers,
            bidirectional=self._dir == 2,
            mode=self._mode,
            p=self._dropout,
            state_outputs=True,
            **self._lstm_options,
        )
        output = self._time_major(F, output)
        return output if states is None else (output, final)

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Any]:
        """MXNet's files have the paths that the parameters would have in a stack of cells."""
        found = {}
        for name, param in self._reg_params.items():
            cell, _, part = name.partition("_")
            side = f"{cell[0]}_cell." if self._dir == 2 else ""
            found[f"{prefix}._unfused.{cell[1:]}.{side}{part}".lstrip(".")] = param
        return found

    def _time_major(self, F: Any, sequence: Any) -> Any:
        """It is its own inverse."""
        return F.swapaxes(sequence, dim1=0, dim2=1) if self._layout == "NTC" else sequence

    def _cell_names(self) -> list[str]:
        return [f"{side}{layer}" for layer in range(self._num_layers) for side in "lr"[: self._dir]]

    def __repr__(self) -> str:
        _, inputs = self._reg_params["l0_i2h_weight"].shape or (0, 0)
        parts = [
            f"{inputs or None} -> {self._hidden_size}, {self._layout}",
            self._num_layers > 1 and f"num_layers={self._num_layers}",
            self._dropout and f"dropout={self._dropout}",
            self._dir == 2 and "bidirectional",
        ]
        return f"{type(self).__name__}({', '.join(str(part) for part in parts if part)})"


def _by_part(*initializers: Any) -> dict[str, Any]:
    parts = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias", "h2r_weight")
    return dict(zip(parts, initializers, strict=False))


class RNN(_RNNLayer):
    """Layers of Elman's cells, with "relu" or "tanh". It is called as `LSTM` is."""

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        activation: str = "relu",
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        input_size: int = 0,
        dtype: Any = "float32",
        **kwargs: Any,
    ) -> None:
        initializers = _by_part(
            i2h_weight_initializer,
            h2h_weight_initializer,
            i2h_bias_initializer,
            h2h_bias_initializer,
        )
        shape = hidden_size, num_layers, layout, dropout, bidirectional, input_size
        super().__init__(f"rnn_{activation}", *shape, initializers, dtype, **kwargs)


class GRU(_RNNLayer):
    """Layers of gated recurrent units. It is called as `LSTM` is."""

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        input_size: int = 0,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        dtype: Any = "float32",
        **kwargs: Any,
    ) -> None:
        initializers = _by_part(
            i2h_weight_initializer,
            h2h_weight_initializer,
            i2h_bias_initializer,
            h2h_bias_initializer,
        )
        shape = hidden_size, num_layers, layout, dropout, bidirectional, input_size
        super().__init__("gru", *shape, initializers, dtype, **kwargs)


class LSTM(_RNNLayer):
    """Layers of long short-term memory: `output = lstm(inputs)`, or `output, [h, c]` given states.

    `dropout` applies between layers. Without `input_size`, the first call tells it.
    `projection_size` narrows each output by a further weight, and `state_clip_*` bound `c`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        input_size: int = 0,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        projection_size: int | None = None,
        h2r_weight_initializer: Any = None,
        state_clip_min: float | None = None,
        state_clip_max: float | None = None,
        state_clip_nan: bool = False,
        dtype: Any = "float32",
        **kwargs: Any,
    ) -> None:
        initializers = _by_part(
            i2h_weight_initializer,
            h2h_weight_initializer,
            i2h_bias_initializer,
            h2h_bias_initializer,
            h2r_weight_initializer,
        )
        options = {
            "projection_size": projection_size or None,
            "lstm_state_clip_min": state_clip_min,
            "lstm_state_clip_max": state_clip_max,
            "lstm_state_clip_nan": state_clip_nan,
        }
        shape = hidden_size, num_layers, layout, dropout, bidirectional, input_size
        super().__init__("lstm", *shape, initializers, dtype, options, **kwargs)
