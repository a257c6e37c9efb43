"""Modules that are written in Python rather than as a symbol."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._optional import is_mxnet
from .._validation import as_list
from ..batch.concat import ConcatenatedBatch
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch, as_descs, read_batch
from ..errors import CallOrderError, LabelError, ShapeError, UnsupportedError
from ..metric.shards import update_from_shards
from ..ndarray import NDArray
from ..ndarray import array as as_ndarray
from ..ndarray.interop import as_tensor, to_mxnet
from ..parallel.optimizer_config import DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS
from .base_module import BaseModule
from .params import DEFAULT_INITIALIZER

__all__ = ["PythonLossModule", "PythonModule"]


class PythonModule(BaseModule):
    """The base of a module without parameters.

    A subclass provides `_compute_output_shapes`, `forward`, `backward`, `get_outputs` and
    `get_input_grads`. In a `SequentialModule` it always gets one whole `DataBatch`, whose rows may
    be fewer than were bound.
    """

    def __init__(
        self,
        data_names: Sequence[str],
        label_names: Sequence[str] | None,
        output_names: Sequence[str],
        logger: Any = logging,
    ) -> None:
        super().__init__(logger)
        self._data_names, self._label_names = as_list(data_names), as_list(label_names)
        self._output_names = as_list(output_names)
        self._data_shapes: Any = None
        self._label_shapes: Any = None
        self._output_shapes: Any = None
        self._concatenated: ConcatenatedBatch | None = None
        """The rows of the last batch, where they are known."""

    def bind(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: Any = None,
        grad_req: Any = "write",
    ) -> None:
        """Note the inputs' shapes, and ask `_compute_output_shapes` for the outputs'."""
        if self._stays_bound(force_rebind):
            return
        if grad_req != "write":
            raise UnsupportedError(f"a {type(self).__name__} takes only grad_req='write'")
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        _check_names("data", data, self._data_names)
        if labels:
            _check_names("label", labels, self._label_names)
        self._data_shapes, self._label_shapes = data, labels or None
        self.for_training, self.inputs_need_grad = for_training, inputs_need_grad
        self._output_shapes = self._compute_output_shapes()
        self.binded = True

    def get_params(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {}

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        self.params_initialized = True

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        self.optimizer_initialized = True

    def update(self) -> None:
        """There is nothing to update."""

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """Add the last outputs to a metric, if the module was bound with labels."""
        if self._label_shapes is None:
            return
        if self._concatenated is not None:
            update_metric_without_padding(
                self, eval_metric, self._concatenated.labels(labels, pre_sliced), self._concatenated
            )
        elif pre_sliced:
            raise CallOrderError("pre_sliced labels follow a list of batches, but none has run")
        else:
            named = zip(self._inputs().label_names(len(labels)), labels, strict=True)
            _update_metric(eval_metric, dict(named), self.output_names, self.get_outputs())

    def install_monitor(self, mon: Any) -> None:
        """There are no layers to watch."""

    @property
    def data_names(self) -> list[str]:
        return self._data_names

    @property
    def label_names(self) -> list[str]:
        """The names of the inputs that are labels."""
        return self._label_names

    @property
    def output_names(self) -> list[str]:
        return self._output_names

    @property
    def data_shapes(self) -> list[DataDesc]:
        return self._data_shapes

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        return self._label_shapes

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        return self._output_shapes

    def _compute_output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """The name and shape of each output, from `_data_shapes` and `_label_shapes`."""
        raise NotImplementedError

    def _rows_to_run(self, batch: Batch) -> Batch:
        batch = batch.without_padding()
        self._concatenated = ConcatenatedBatch(batch)
        return batch


class PythonLossModule(PythonModule):
    """Passes scores on unchanged, and starts backward from `grad_func(scores, labels)`.

    That gets the whole batch as `NDArray`s, and may return any kind of array. A subclass may
    override `_backward_impl` instead.
    """

    def __init__(
        self,
        name: str = "pyloss",
        data_names: Sequence[str] = ("data",),
        label_names: Sequence[str] = ("softmax_label",),
        logger: Any = logging,
        grad_func: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        super().__init__(data_names, label_names, [f"{name}_output"], logger)
        if len(self._data_names) != 1 or len(self._label_names) != 1:
            raise ValueError(
                f"a PythonLossModule takes one data and one label input, but got {data_names} "
                f"and {label_names}"
            )
        if grad_func is not None and not callable(grad_func):
            raise TypeError(f"grad_func must be a function, but is {grad_func!r}")
        self._name, self._grad_func = name, grad_func
        self._scores: Any = None
        self._labels: Any = None
        self._scores_grad: Any = None

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Keep the scores and labels of one batch, or of a list, concatenated."""
        batch = read_batch(data_batch, self._inputs())
        whole = ConcatenatedBatch(batch)
        (scores,), labels = whole.data(batch), whole.labels(batch.labels, batch.pre_sliced)
        self._scores, self._labels = scores, labels[0] if labels else None
        self._concatenated, self._scores_grad = whole, None

    def backward(self, out_grads: Any = None) -> None:
        if out_grads is not None:
            raise ValueError("backward starts at a loss, so a PythonLossModule takes no out_grads")
        if not self.for_training or self._scores is None:
            raise CallOrderError("bind with for_training=True and call forward() before backward()")
        if self._labels is None:
            raise LabelError(
                f"'{self._name}' needs labels to train, but the batch has none. In a "
                "SequentialModule, add it with take_labels=True."
            )
        self._backward_impl()

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        return _handed_out(self._scores, merge_multi_context, "forward() before get_outputs()")

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        calls = "backward() before get_input_grads()"
        return _handed_out(self._scores_grad, merge_multi_context, calls)

    def _compute_output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        return [(self._output_names[0], self._data_shapes[0].shape)]

    def _backward_impl(self) -> None:
        """Set `_scores_grad` from `_scores` and `_labels`."""
        if self._grad_func is None:
            raise NotImplementedError(
                "give PythonLossModule a grad_func, or override _backward_impl"
            )
        labels = self._labels
        if is_mxnet(self._scores, "ndarray.NDArray") and isinstance(labels, NDArray):
            labels = to_mxnet(labels)
        grad = as_ndarray(self._grad_func(self._scores, labels))
        if grad.shape != self._scores.shape:
            raise ShapeError(
                f"grad_func gave the shape {grad.shape} for scores of shape {self._scores.shape}"
            )
        self._scores_grad = grad

    def _output_axis(self, output: int) -> int:
        return max(self._inputs().axis(self._data_names[0]), 0)


def update_metric_without_padding(
    module: BaseModule, metric: Any, labels: Sequence[Any], batch: ConcatenatedBatch
) -> None:
    """For a module that ran `batch` in one piece, and does not know where its padding lies."""
    outputs = module.get_outputs()
    axes = [module._output_axis(output) for output in range(len(outputs))]
    names = batch.inputs.label_names(len(labels))
    if any(map(batch.matches, outputs, axes)):
        outputs = list(map(batch.real_rows, outputs, axes))
        labels = list(map(batch.real_rows, labels, map(batch.inputs.axis, names)))
    _update_metric(metric, dict(zip(names, labels, strict=True)), module.output_names, outputs)


def _update_metric(
    metric: Any, labels: dict[str, Any], names: Sequence[str], outputs: Sequence[Any]
) -> None:
    """Update any kind of metric with one whole batch."""
    given = {name: as_tensor(array) for name, array in labels.items()}
    found = dict(zip(names, map(as_tensor, outputs), strict=True))

    def merged() -> Any:
        return [{name: NDArray(t) for name, t in side.items()} for side in (given, found)]

    update_from_shards(metric, [given], [found], merged)


def _check_names(role: str, descs: Sequence[DataDesc], names: Sequence[str]) -> None:
    if (given := [desc.name for desc in descs]) != list(names):
        raise ShapeError(f"the {role} is named {given}, but the module's {role}_names are {names}")


def _handed_out(array: Any, merge: bool, calls: str) -> list[Any]:
    if array is None:
        raise CallOrderError(f"call {calls}")
    return [array if merge else [array]]
