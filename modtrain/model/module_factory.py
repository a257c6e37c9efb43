"""The module behind MXNet's older interfaces, which take their inputs' names from the data."""

from collections.abc import Callable
from typing import Any

from ..batch.normalise import provided_by
from ..module.bucketing_module import BucketingModule
from ..module.module import Module


def input_names(source: Any) -> list[list[str]]:
    """The names of the data and of the labels that `source` provides, if it says."""
    return [[desc.name for desc in descs] for descs in provided_by(source)]


def module_for(
    symbol: Any, sym_gen: Callable[[Any], Any] | None, source: Any, **options: Any
) -> Module | BucketingModule:
    """A module for the batches of `source`. Here `sym_gen` returns a symbol alone."""
    data, labels = input_names(source)

    def with_names(graph: Any) -> tuple[Any, list[str], list[str]]:
        arguments = graph.list_arguments()
        own_data = [name for name in data if name in arguments or sym_gen is None]
        own_labels = [name for name in labels if name in arguments or sym_gen is None]
        return (
            graph,
            own_data or [name for name in arguments if name.endswith("data")],
            own_labels or [name for name in arguments if name.endswith("label")],
        )

    if sym_gen is None:
        return Module(*with_names(symbol), **options)
    if (default := getattr(source, "default_bucket_key", None)) is None:
        raise ValueError("a function that makes symbols needs an iterator with default_bucket_key")
    return BucketingModule(
        lambda key: with_names(symbol if key == default and symbol is not None else sym_gen(key)),
        default,
        **options,
    )
