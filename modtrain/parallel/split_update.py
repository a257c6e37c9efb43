"""An optimizer's step of which each device takes a part: reduce-scatter, step, all-gather."""

import torch
from torch import Tensor

from .. import _cuda
from ..engine.replica import FlatReplica
from ..optimizer.flat import FlatUpdater, Piece
from .data_parallel import DataParallel
from .threads import has_cores_for, run_in_threads

# With fewer parameters, the further launches cost more than a shorter step saves.
_WORTH_SPLITTING = 2**22

# In elements, so that each part is aligned for vector kernels.
_ALIGNMENT = 16


class SplitUpdate:
    """It moves as many bytes as a reduce and a broadcast would."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    @staticmethod
    def suits(model: DataParallel, updater: object) -> bool:
        """Not if a script may write the first device's parameters, from which a step starts."""
        replicas = model.replicas
        if len(replicas) < 2 or not isinstance(updater, FlatUpdater) or not updater.slots:
            return False
        if updater.slots[-1].end < _WORTH_SPLITTING or not isinstance(replicas[0], FlatReplica):
            return False
        is_watched = any(replica.has_live_arrays for replica in replicas)
        are_cpus = all(device.type == "cpu" for device in model.devices)
        # Between GPUs without NCCL, the parts would be many copies, one after another.
        gains = has_cores_for(len(replicas)) if are_cpus else model.communicator.has_nccl
        return gains and not is_watched and updater.can_step_in_pieces

    def step(self, model: DataParallel, updater: FlatUpdater) -> None:
        devices, communicator, end = model.devices, model.communicator, updater.slots[-1].end
        weights = [replica.params.buffers[0] for replica in model.replicas]
        grads = [replica.grads.flat for replica in model.replicas]
        size = end // (len(devices) * _ALIGNMENT) * _ALIGNMENT
        even = size * len(devices)
        # What does not divide is one more piece for the first device.
        places = [*((device, size) for device in devices), (devices[0], end - even)]
        if [(each.device, len(each)) for each in self._sums] != places:
            self._sums = [torch.empty(length, device=device) for device, length in places]

        communicator.reduce_scatter([each[:even] for each in grads], self._sums[:-1])
        if end > even:
            communicator.reduce([each[even:end] for each in grads], self._sums[-1])
        pieces = [
            Piece(number * size, own[number * size :][: len(total)], total)
            for number, (own, total) in enumerate(
                zip([*weights, weights[0]], self._sums, strict=True)
            )
        ]
        *steps, last = updater.steps_in_pieces(weights[0], grads[0], model.contexts[0], pieces)
        if devices[0].type == "cpu":
            run_in_threads(steps, devices)
        else:
            for device, step in zip(devices, steps, strict=True):
                with _cuda.current(device):
                    step()
        last()
        communicator.all_gather([each[:even] for each in weights])
        if end > even:
            communicator.broadcast([each[even:end] for each in weights])
        model.engine.show_weights()
