"""The means of the named parts that a loss returns beside its value."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._distributed import SINGLE_PROCESS, ProcessGroup

__all__: list[str] = []


def weighted(value: Any, weight: float | Tensor) -> Any:
    """Their product. A mean over nothing is NaN, and counts as 0."""
    product = (value.double() if isinstance(value, Tensor) else value) * weight
    return product.where(weight != 0, 0) if isinstance(weight, Tensor) else product if weight else 0


class LossParts:
    """Keeps sums and weights, on the devices that computed them."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, Any], tuple[Any, Any]] = {}

    def reset(self) -> None:
        self._totals = {}

    def add(self, parts: Mapping[str, Any], weight: float | Tensor) -> None:
        for name, value in parts.items():
            product = weighted(value, weight)
            key = name, product.device if torch.is_tensor(product) else None
            total, count = self._totals.get(key, (0.0, 0.0))
            self._totals[key] = total + product, count + weight

    def means(self, process_group: ProcessGroup = SINGLE_PROCESS) -> dict[str, float]:
        """Over all workers, which call it together."""
        totals = _summed(
            [t for own in process_group.all_gather_object(self.state_dict()) for t in own]
        )
        return {name: total / count for name, total, count in totals if count}

    def state_dict(self) -> list[tuple[str, float, float]]:
        return _summed([(n, float(t), float(c)) for (n, _), (t, c) in self._totals.items()])

    def load_state_dict(self, state: list[tuple[str, float, float]]) -> None:
        self._totals = {(name, None): (total, count) for name, total, count in state}


def _summed(totals: list[tuple[str, float, float]]) -> list[tuple[str, float, float]]:
    names = dict.fromkeys(name for name, _, _ in totals)
    return [
        (name, *(sum(each[column] for each in totals if each[0] == name) for column in (1, 2)))  # type: ignore[misc]
        for name in names
    ]
