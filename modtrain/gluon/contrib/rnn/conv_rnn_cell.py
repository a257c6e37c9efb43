"""Cells on sequences of signals, images or volumes, with convolutions for dense layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ....ops.windows import join_shape
from ...nn.conv_layers import Sizes, checked_layout, per_axis
from ...parameter_dict import ParameterDict
from ...rnn.rnn_cell import GatedCell, GRUCell, LSTMCell, RNNCell, StateInfo


class _ConvCell(GatedCell):
    """The states keep the size that the input's convolution (i2h) gives.

    Args:
        input_shape: that of one row of one step, with its channels.
        hidden_channels: how many channels the states have.
        i2h_kernel, i2h_pad, i2h_dilate: the window on the input: one size, or one for each axis.
        h2h_kernel, h2h_dilate: the window on the state. Its sizes are odd.
        conv_layout: the order of the axes, by default with the channels first.
    """

    _rank: ClassVar[int]

    def __init__(
        self,
        input_shape: Sequence[int],
        hidden_channels: int,
        i2h_kernel: Sizes,
        h2h_kernel: Sizes,
        i2h_pad: Sizes = 0,
        i2h_dilate: Sizes = 1,
        h2h_dilate: Sizes = 1,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        conv_layout: str | None = None,
        activation: Any = "tanh",
        prefix: str | None = None,
        params: ParameterDict | None = None,
    ) -> None:
        rank = self._rank
        self._layout = checked_layout(conv_layout, rank)
        self._channel_axis = self._layout.index("C")
        kernel = per_axis("h2h_kernel", h2h_kernel, rank)
        dilate = per_axis("h2h_dilate", h2h_dilate, rank)
        if not all(size % 2 for size in kernel):
            raise ValueError(f"h2h_kernel must be odd to keep the state's size, but is {kernel}")
        pad = tuple(step * (size // 2) for size, step in zip(kernel, dilate, strict=True))
        self._windows = {
            "i2h": {
                "kernel": per_axis("i2h_kernel", i2h_kernel, rank),
                "pad": per_axis("i2h_pad", i2h_pad, rank),
                "dilate": per_axis("i2h_dilate", i2h_dilate, rank),
            },
            "h2h": {"kernel": kernel, "pad": pad, "dilate": dilate},
        }
        sizes = list(per_axis("input_shape", input_shape, rank + 1))
        channels = sizes.pop(self._channel_axis - 1)
        self._state_sizes = tuple(
            size + 2 * pad - step * (taps - 1)
            for size, taps, pad, step in zip(sizes, *self._windows["i2h"].values(), strict=True)
        )
        super().__init__(
            hidden_channels,
            i2h_weight_initializer=i2h_weight_initializer,
            h2h_weight_initializer=h2h_weight_initializer,
            i2h_bias_initializer=i2h_bias_initializer,
            h2h_bias_initializer=h2h_bias_initializer,
            input_size=channels,
            prefix=prefix,
            params=params,
        )
        self._activation = activation

    def state_info(self, batch_size: int = 0) -> StateInfo:
        shape = join_shape(batch_size, self._hidden_size, self._state_sizes, self._channel_axis > 1)
        return [{"shape": shape, "__layout__": self._layout} for _ in range(self._num_states)]

    def _add_weights(self, i2h_initializer: Any, h2h_initializer: Any) -> None:
        gates = self._num_gates * self._hidden_size
        for layer, init, channels in (
            ("i2h", i2h_initializer, self._input_size),
            ("h2h", h2h_initializer, self._hidden_size),
        ):
            kernel = self._windows[layer]["kernel"]
            shape = join_shape(gates, channels, kernel, self._channel_axis > 1)
            self._add_parameter(f"{layer}_weight", init, *shape)

    def _gates(self, F: Any, layer: str, *operands: Any) -> Any:
        return F.Convolution(
            *operands,
            num_filter=self._num_gates * self._hidden_size,
            layout=self._layout,
            name=self._named(layer),
            **self._windows[layer],
        )

    def _alias(self) -> str:
        return f"conv_{self._kind}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._input_size} -> {self._hidden_size}, {self._layout})"


class Conv1DRNNCell(_ConvCell, RNNCell):
    """An `RNNCell` on signals."""

    _rank = 1


class Conv2DRNNCell(_ConvCell, RNNCell):
    """An `RNNCell` on images."""

    _rank = 2


class Conv3DRNNCell(_ConvCell, RNNCell):
    """An `RNNCell` on volumes."""

    _rank = 3


class Conv1DLSTMCell(_ConvCell, LSTMCell):
    """An `LSTMCell` on signals."""

    _rank = 1


class Conv2DLSTMCell(_ConvCell, LSTMCell):
    """An `LSTMCell` on images."""

    _rank = 2


class Conv3DLSTMCell(_ConvCell, LSTMCell):
    """An `LSTMCell` on volumes."""

    _rank = 3


class Conv1DGRUCell(_ConvCell, GRUCell):
    """A `GRUCell` on signals."""

    _rank = 1


class Conv2DGRUCell(_ConvCell, GRUCell):
    """A `GRUCell` on images."""

    _rank = 2


class Conv3DGRUCell(_ConvCell, GRUCell):
    """A `GRUCell` on volumes."""

    _rank = 3
