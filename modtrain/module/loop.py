"""The pieces of `fit`, `score` and `predict` that are not steps of a module."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..batch.normalise import Batch, InputSpec, as_descs, read_batch
from ..batch.split import count_rows
from ..io import DataDesc
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor, to_mxnet


def global_shapes(
    source: Any, first: Any, known: InputSpec
) -> tuple[list[DataDesc], list[DataDesc]]:
    """The data and labels of a full batch from `source`, whose first batch is `first`.

    `provide_data` gives the number of rows, unless there is none, or it reports one shard of a
    list. Batch axes come from the module if it is bound, else from the source, else from the batch.
    """
    data, labels = (as_descs(getattr(source, r, None)) for r in ("provide_data", "provide_label"))
    provided = InputSpec.described_by(data, labels, known.labels)
    inputs = InputSpec(
        provided.data or known.data, provided.labels, {**provided.axes, **known.axes}
    )
    batch = read_batch(first, inputs).described()
    rows = sum(batch.rows())
    if data:
        reported = count_rows({desc.name: desc.shape for desc in data}, inputs)
        rows = max(rows, reported) if batch.pre_sliced else reported
    found_data, found_labels = batch.describe(rows)
    return found_data, found_labels or labels


def label_arguments(batch: Batch) -> dict[str, bool]:
    """`pre_sliced` for lists alone, as an override of `update_metric` may not take it."""
    return {"pre_sliced": True} if batch.pre_sliced else {}


def are_built_in(functions: Iterable[Any]) -> bool:
    """Whether these are all modtrain's, none of which writes to a batch."""
    return all((getattr(f, "__module__", None) or "").startswith("modtrain.") for f in functions)


def keyed(prefix: str, values: Iterable[tuple[str, Any]]) -> dict[str, float]:
    """A metric's values as a record has them."""
    return {f"{prefix}-{name}": float(value) for name, value in values}


def record_keys(metric: Any, validation_metric: Any) -> list[str]:
    """The keys that `keyed` will give."""
    metrics = {"train": metric, "val": validation_metric}
    return [f"{kind}-{name}" for kind, m in metrics.items() if m for name in _names(m)]


def _names(metric: Any) -> list[str]:
    try:
        metric.reset()
        return [name for name, _ in metric.get_name_value()]
    except Exception:  # A user's `get` may not expect to be called before any batch.
        return [metric.name]


def concatenate(arrays: Sequence[Any], axis: int) -> Any:
    """One output's arrays from all batches, as one array of their kind."""
    tensors = [as_tensor(array) for array in arrays]
    return like(arrays[0], torch.cat([tensor.to(tensors[0].device) for tensor in tensors], axis))


def like(array: Any, tensor: torch.Tensor) -> Any:
    """`tensor` as an array of `array`'s library: ours, or real MXNet."""
    return NDArray(tensor, array.context) if isinstance(array, NDArray) else to_mxnet(tensor)


def call_at_epoch_end(
    callback: Callable[..., Any], epoch: int, symbol: Any, *params: dict[str, Any]
) -> None:
    """Real MXNet's `do_checkpoint` can save only its own arrays."""
    if (getattr(callback, "__module__", None) or "").startswith("mxnet."):
        params = tuple({name: to_mxnet(value) for name, value in each.items()} for each in params)
    callback(epoch, symbol, *params)
