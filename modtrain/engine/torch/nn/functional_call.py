"""Calling the user's own `torch.nn.Module` with one device's tensors, in training or eval mode.

The model is not copied, so its hooks and attributes stay live. For the length of a pass, other
tensors are swapped in for its parameters and buffers, as by `torch.func.functional_call`.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from ...._torch_private import foreach, is_batch_norm
from .state import ModuleState, TensorRef


class FunctionalCall:
    """Within `with`, the model holds `tensors`, which are float32 and have at least one axis.

    What the model does to its buffers reaches them, and the device's `constants`.
    """

    def __init__(
        self, state: ModuleState, tensors: Mapping[str, Tensor], constants: dict[str, Tensor]
    ) -> None:
        self._state, self._constants = state, constants
        self._swapped: dict[str, Tensor] = {}
        self._stored: list[Tensor] = []
        self._counters: list[Tensor] = []
        for name, refs in (state.params | state.aux).items():
            own, swapped = refs[0].tensor, tensors[name]
            swapped = swapped if swapped.shape == own.shape else swapped.view(own.shape)
            if not own.is_floating_point():
                self._stored.append(swapped)
                self._counters.append(swapped := swapped.to(own.dtype))
            self._swapped[name] = swapped
        kinds = state.params | state.aux | state.constants
        self._refs = [(name, ref) for name, refs in kinds.items() for ref in refs]
        # For cuDNN, a recurrent layer moves the weights that it finds into a buffer of its own.
        self._moved = [n for n, refs in state.params.items() if _is_recurrent(refs[0])]
        self._held: list[Tensor | None] = []

    def __enter__(self) -> None:
        if self._counters:
            foreach("copy_", self._counters, self._stored)
        swapped = self._swapped | self._constants
        # A state that the model replaces is written back, while backward may need the old values.
        for name in (*self._moved, *self._state.replaced):
            swapped[name] = swapped[name].clone()
        self._held = [table[key] for _, (_, table, key) in self._refs]
        for name, (_, table, key) in self._refs:
            table[key] = swapped[name]

    def __exit__(self, *error: object) -> None:
        state = self._state
        try:
            for name, refs in state.aux.items():
                if (now := refs[0].tensor) is not self._swapped[name] and now is not None:
                    state.replaced.add(name)
                    self._swapped[name].copy_(now.detach())
            if self._counters:
                foreach("copy_", self._stored, self._counters)
            for name, refs in state.constants.items():
                if (now := refs[0].tensor) is not self._constants[name] and now is not None:
                    self._constants[name] = now.detach()
        finally:
            for (_, (_, table, key)), held in zip(self._refs, self._held, strict=True):
                table[key] = held


def _is_recurrent(ref: TensorRef) -> bool:
    return isinstance(ref.owner, nn.RNNBase)


class LayerModes:
    """Between passes the layers are in the modes that the user gave them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._eval_layers: list[nn.Module] = []
        self.find_layers()

    def find_layers(self) -> None:
        self._layers = list(self._model.modules())
        self._has_own_switch = any(type(each).train is not nn.Module.train for each in self._layers)

    def eval_layers(self) -> list[nn.Module]:
        """The layers that were in eval mode when the model was last seen in training mode."""
        if self._model.training:
            self._eval_layers = [layer for layer in self._layers if not layer.training]
        return self._eval_layers

    @contextmanager
    def switched(self, training: bool) -> Iterator[None]:
        """Within `with`, the model is in this mode, but for the `eval_layers`."""
        model, eval_layers = self._model, self.eval_layers()
        if training and model.training:
            yield
            return
        was_training, before = model.training, [layer.training for layer in self._layers]
        try:
            if self._has_own_switch:
                model.train(training)
            else:
                self._set([training] * len(before))
            for layer in eval_layers:
                layer.training = False
            yield
        finally:
            if self._has_own_switch:
                model.train(was_training)
            self._set(before)

    def _set(self, modes: list[bool]) -> None:
        for layer, training in zip(self._layers, modes, strict=True):
            if layer.training != training:
                layer.training = training


@contextmanager
def lone_values_normalised(model: nn.Module) -> Iterator[None]:
    """Within `with`, a BatchNorm with one value a channel uses its running statistics.

    PyTorch refuses to train on such a batch, and a device may be left with one row.
    """
    switched = []

    def use_running_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            layer.training = False
            switched.append(layer)

    with ExitStack() as hooks:
        for layer in model.modules():
            if is_batch_norm(layer):
                hooks.enter_context(layer.register_forward_pre_hook(use_running_statistics))
        try:
            yield
        finally:
            for layer in switched:
                layer.training = True
