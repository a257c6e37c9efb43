"""Moving a model to the module's first device for the length of a call, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...._trees import leaves_with_paths
from ....optimizer.pytorch import COUNTERS
from .state import ModuleState

HALVES = (torch.float16, torch.bfloat16)


class Placement:
    """Moves tensors as `nn.Module.to` does, so that whoever holds one goes on holding it.

    Each keeps the memory that it leaves, and has it again when it returns. So a CUDA graph
    outlives a call, and so do the float32 weights of a model in half precision.
    """

    def __init__(self, state: ModuleState) -> None:
        self._state = state
        self.optimizers: Sequence[torch.optim.Optimizer] = ()
        """Their states go where their parameters do."""
        self._homes: dict[str, tuple[torch.device, torch.dtype]] = {}
        self._left: Any = WeakIdKeyDictionary()

    @property
    def is_away(self) -> bool:
        return bool(self._homes)

    def move_to(self, device: torch.device, *, widen: bool) -> None:
        """With `widen`, what is in half precision becomes float32."""
        places = {}
        for name, tensor in self._tensors().items():
            place = device, torch.float32 if widen and tensor.dtype in HALVES else tensor.dtype
            if place != (tensor.device, tensor.dtype):
                self._homes.setdefault(name, (tensor.device, tensor.dtype))
                places[name] = place
        self._move_model(places)

    def move_back(self) -> None:
        if homes := self._homes:
            # A buffer that a pass has added goes where the others do.
            usual, self._homes = next(iter(homes.values()))[0], {}
            tensors = self._tensors().items()
            self._move_model({name: homes.get(name, (usual, t.dtype)) for name, t in tensors})

    def move_optimizer_states(self) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                counts_on_device = group.get("fused") or group.get("capturable")
                for param in group["params"]:
                    for path, value in leaves_with_paths(optimizer.state.get(param, {})):
                        is_counter = path[0] in COUNTERS
                        if isinstance(value, Tensor) and (counts_on_device or not is_counter):
                            follows = value.is_floating_point() and not is_counter
                            self._move(value, param.device, param.dtype if follows else value.dtype)

    def _tensors(self) -> dict[str, Tensor]:
        return self._state.parameters | self._state.buffers

    def _move_model(self, places: Mapping[str, tuple[torch.device, torch.dtype]]) -> None:
        if not places:
            return
        tensors = self._tensors()
        for name, place in places.items():
            self._move(tensors[name], *place)
        self.move_optimizer_states()
        for layer in self._state.modules:
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()

    def _move(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        if (tensor.device, tensor.dtype) == (device, dtype):
            return
        if nn.parameter.is_lazy(tensor):
            tensor.data = tensor.data.to(device, dtype)
            return
        with torch.inference_mode(False), torch.no_grad():  # It outlives the caller's mode.
            values, moved = tensor.data, self._left.get(tensor)
            fits = moved is not None and moved.layout is torch.strided
            if not fits or (moved.device, moved.dtype, moved.shape) != (
                device,
                dtype,
                values.shape,
            ):
                moved = values.to(device, dtype)
            elif dtype.itemsize > values.dtype.itemsize:
                # The digits that it has beyond `values` hold wherever nobody has changed those.
                given = values.to(device)
                moved.copy_(moved.where(moved.to(given.dtype) == given, given))
            else:
                moved.copy_(values)
            grad, tensor.grad = tensor.grad, None
            self._left[tensor], tensor.data = values, moved
            if grad is not None:
                tensor.grad = grad.to(device, dtype)
