"""Following one value of the history, and telling when it improves."""

import math
import re
from typing import Any, Literal

from .base import Record

Mode = Literal["min", "max"] | None

_DIRECTIONS = {
    "min": r"loss|err|entropy|nll|perplexity|\br?mse\b|\bmae\b",
    "max": r"acc|\bf1\b|mcc|pcc|pearson|iou|auc|precision|recall",
}


class Best:
    """The best value so far of the metric `name`.

    A bare name, such as "accuracy", means the validation's value if the run validates, else the
    training's. Without a name, it is the first such metric.
    """

    def __init__(self, name: str | None, mode: Mode, min_delta: float = 0.0) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"expected the name of a metric, such as 'accuracy', but got {name!r}")
        if mode not in ("min", "max", None):
            raise ValueError(f"mode must be 'min' or 'max', but is {mode!r}")
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be 0 or more, but is {min_delta}")
        self._name, self._mode, self._min_delta = name, mode, min_delta
        self.key = ""
        self.value: float | None = None
        self._sign = 1

    def choose(self, keys: list[str], *, are_all: bool = True) -> None:
        """Settle on one of the `keys` that the run's records will have, or wait for a record."""
        name = {"acc": "accuracy", "ce": "cross-entropy"}.get(self._name or "", self._name)
        wanted = [name, f"val-{name}", f"train-{name}"]
        if name is None:
            wanted = [*(key for key in keys if key.startswith("val-")), *keys]
        if (key := next((key for key in wanted if key in keys), None)) is None:
            if not are_all:
                self.key, self.value = "", None
                return
            raise ValueError(f"this run has no metric {self._name!r}; it has {keys}")
        words = key.lower().replace("_", " ")
        modes = [mode for mode, pattern in _DIRECTIONS.items() if re.search(pattern, words)]
        if self._mode is None and len(modes) != 1:
            raise ValueError(f"pass mode='min' or mode='max' to say which way {key!r} improves")
        self.key, self.value = key, None
        self._sign = 1 if (self._mode or modes[0]) == "max" else -1

    def offer(self, record: Record) -> bool | None:
        """Whether `record` sets a new best, or None if it lacks the metric. NaN never does."""
        if not self.key:
            self.choose([key for key in record if key.startswith(("train-", "val-"))])
        if self.key not in record:
            return None
        value = float(record[self.key])
        gain = math.inf if self.value is None else self._sign * (value - self.value)
        if math.isnan(value) or gain <= self._min_delta:
            return False
        self.value = value
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"key": self.key, "value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Take up `state`, unless it is about another metric."""
        if not self.key:
            self.choose([state["key"]], are_all=False)
        if is_ours := state["key"] == self.key:
            self.value = state["value"]
        return is_ours
