"""Epochs of a chosen length."""

from __future__ import annotations

from typing import Any

import torch

from ..._validation import whole_number
from ..adapters.base import known_length, pin_batches
from ..adapters.epoch_iterator import adapt
from ..iterator import StateDict, StateMismatch, WholeBatchIter, check_setup

_PASSED_ON = ("provide_data", "provide_label", "default_bucket_key")


class ResizeIter(WholeBatchIter):
    """Gives `size` batches of `data_iter` an epoch, and starts that over whenever it ends.

    `data_iter` is any source of batches. With `reset_internal`, each epoch begins one of its
    epochs. Without it, or if the source can only go forward, each goes on where the last stopped.
    """

    def __init__(self, data_iter: Any, size: int, reset_internal: bool = True) -> None:
        super().__init__(getattr(data_iter, "batch_size", 0))
        self.data_iter = data_iter
        self.size = whole_number("size", size, 0)
        self.reset_internal = reset_internal
        self.cur = 0
        self._epoch = 0
        self._attach()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if vars(self).pop("_walks", None):  # It was pickled by the first release.
            del vars(self)["_walk"]
            self._attach()

    def __getattr__(self, name: str) -> Any:
        # Looked up late, as asking a DALI iterator for its shapes starts its pipelines.
        if name in _PASSED_ON:
            return getattr(self.data_iter, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __len__(self) -> int:
        return self.size

    def reset(self) -> None:
        if self.cur:
            self._epoch += 1
        self.cur = 0
        if not self.reset_internal or not self._adapter.can_reset():
            return
        if self._adapter.is_open:
            self._adapter.next_epoch()
        else:
            self._adapter.reset()

    def _attach(self) -> None:
        self._adapter = adapt(self.data_iter)
        self._adapters = [self._adapter]

    def _pin_batches(self, gpu: torch.device | None) -> bool:
        return pin_batches(self.data_iter, gpu)

    def _get_state(self) -> StateDict:
        return {
            "setup": self._setup(),
            "epoch": self._epoch,
            "cur": self.cur,
            "inner": self._adapter.state_dict(),
        }

    def _set_state(self, state: StateDict) -> bool:
        try:
            check_setup(self, state["setup"], self._setup())
            self._adapter.load_state_dict(state["inner"])
        except StateMismatch:
            self.reset()
            self._seek_epoch(state["epoch"])
            raise
        self._epoch, self.cur = state["epoch"], state["cur"]
        return True

    def _setup(self) -> StateDict:
        return {"size": self.size, "reset_internal": bool(self.reset_internal)}

    def _seek_epoch(self, epoch: int) -> None:
        """Move the source to the first of its epochs that ours before `epoch` have not begun."""
        if epoch == self._epoch and not self.cur:
            return
        inner = epoch
        if length := known_length(self.data_iter):
            each = -(-self.size // length) * length if self.reset_internal else self.size
            inner = -(-epoch * each // length)
        self._adapter.set_epoch(inner)
        self._epoch, self.cur = epoch, 0

    def _fetch(self) -> Any:
        if self.cur >= self.size:
            return None
        if (batch := next(self._adapter, None)) is None:
            self._adapter.next_epoch()
            if (batch := next(self._adapter, None)) is None:
                raise self._adapter.no_batches()
        self.cur += 1
        return batch
