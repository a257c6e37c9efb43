"""Which of a symbol's arguments are data, which labels, and which parameters."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..batch.normalise import as_descs
from ..errors import ModtrainWarning, ShapeError
from ..io import DataDesc
from .arguments import as_names, check_names


class InputNames:
    """`data`, `labels` and `states` as the user named them, and the remaining `params`.

    A label need not be in the graph: it may serve metrics alone. And an argument whose name ends
    in "label" is never a parameter, so that `label_names=None` works for prediction.
    """

    def __init__(
        self, arg_names: Sequence[str], data: Any, labels: Any, states: Any = None
    ) -> None:
        self.data: list[str] = as_names(data)
        self.labels: list[str] = as_names(labels)
        if not self.data:
            raise ValueError("data_names must name at least one input")
        check_names(self.data, arg_names, "data_names")
        self.states: list[str] = as_names(states)
        check_names(self.states, arg_names, "state_names")
        others = [name for name in arg_names if name not in self.data + self.states]
        self._graph_labels = [n for n in others if n in self.labels or n.endswith("label")]
        self.params = [name for name in others if name not in self._graph_labels]

        unknown = [name for name in self.labels if name not in arg_names]
        if unknown and set(self._graph_labels) - set(self.labels):
            warnings.warn(
                f"label_names lists {unknown}, but the symbol's labels are {self._graph_labels}",
                ModtrainWarning,
                stacklevel=3,
            )

    def match(
        self, data_shapes: Any, label_shapes: Any, for_training: bool
    ) -> tuple[list[DataDesc], list[DataDesc]]:
        """The shapes as descriptions, once their names are known to be the module's."""
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        if sorted(desc.name for desc in data) != sorted(self.data):
            raise ShapeError(
                f"the data is named {[desc.name for desc in data]}, but the module's data_names "
                f"are {self.data}"
            )
        given = [desc.name for desc in labels]
        needed = [name for name in self._graph_labels if for_training or name in self.labels]
        if labels and set(needed) - set(given):
            raise ShapeError(
                f"the labels are named {given}, but the symbol reads {needed}. Use those names in "
                "the iterator and in the module's label_names."
            )
        for desc in data:
            if desc.dtype in (np.float64, "float64"):
                message = f"input '{desc.name}' is described as float64, but is read as float32"
                warnings.warn(message, ModtrainWarning, stacklevel=3)
        return data, labels
