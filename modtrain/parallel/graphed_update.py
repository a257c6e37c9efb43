"""An optimizer's step as a CUDA graph, which reads the rate and the like from a tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine.base import DeviceExecutor
from ..engine.transfer import fill
from ..optimizer.recording import GroupUpdate, record, replay
from ..optimizer.rules import Rule
from ..optimizer.tensor_list import as_list


class GraphedUpdate:
    def __init__(self) -> None:
        self._numbers: list[float] = []
        self._on_device = torch.empty(0, device="cpu")

    def apply(self, executor: DeviceExecutor, rule: Rule, updates: Sequence[GroupUpdate]) -> None:
        """Launch `updates` beside the graphs of `executor`."""
        programs, numbers = record(rule, updates)
        on_device = self._sent(numbers, executor.replica.device)
        operands = [(weight, grad, *states) for weight, grad, states, _ in updates]

        def work() -> None:
            each = iter(on_device.unbind())
            for program, arrays in zip(programs, operands, strict=True):
                replay(program, arrays, each)

        places = [t.data_ptr() for arrays in operands for own in arrays for t in as_list(own)]
        executor.launch((programs, on_device.data_ptr(), *places), work)

    def _sent(self, numbers: list[float], device: torch.device) -> Tensor:
        if (len(numbers), device) != (len(self._on_device), self._on_device.device):
            self._on_device = torch.empty(len(numbers), dtype=torch.float32, device=device)
        elif numbers == self._numbers:
            return self._on_device
        fill([(self._on_device, torch.tensor(numbers, dtype=torch.float32, device="cpu"))])
        self._numbers = numbers
        return self._on_device
