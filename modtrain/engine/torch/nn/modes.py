"""Putting a model in training or eval mode for a call, and then back in the user's."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from torch import Tensor, nn

from ...._sync_batch_norm import sharing
from ...._torch_private import is_batch_norm
from ....errors import ModtrainWarning

_AS_IT_IS = nullcontext()


class LayerModes:
    """Where the user has mixed the modes, the layers in eval mode stay so in training."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layers: list[nn.Module] = []
        self._users: dict[nn.Module, bool] = {}
        self._stay_in_eval: list[nn.Module] = []
        self._held: bool | None = None
        self._as_left: list[bool] = []
        self._has_warned = False
        self.find_layers()

    def find_layers(self) -> None:
        left = dict(zip(self._layers, self._as_left, strict=False))
        self._layers = list(self._model.modules())
        self._as_left = [left.get(each, each.training) for each in self._layers] if left else []
        self._has_override = any(
            type(each).train is not nn.Module.train or "train" in vars(each)
            for each in self._layers
        )

    def flags(self) -> list[bool]:
        return [layer.training for layer in self._layers]

    def held(self, training: bool | None) -> AbstractContextManager[None]:
        """Within `with`, the model is in this mode. Within another `held`, the inner one counts."""
        if training is None:
            return _AS_IT_IS
        is_changed = self._note_users()
        if training is not self._held:
            return self._holding(training)
        if is_changed:
            self._switch(training)
        return _AS_IT_IS

    def warn_of_eval_layers(self) -> None:
        if self._has_warned or not self._stay_in_eval:
            return
        names = {layer: name for name, layer in self._model.named_modules()}
        trained = (e for e in self._stay_in_eval if any(p.requires_grad for p in e.parameters()))
        if (layer := next(trained, None)) is not None:
            self._has_warned = True
            warnings.warn(
                f"'{names.get(layer) or type(layer).__name__}' has trainable weights, but stays in "
                "eval mode, since other layers of the model are in training mode. Its dropout is "
                "off, and its BatchNorm statistics stand still. If that is not meant, as for a "
                "model from from_pretrained, call model.train() first.",
                ModtrainWarning,
                stacklevel=2,
            )

    @contextmanager
    def without_batch_effects(self) -> Iterator[None]:
        """Within `with`, the model trains, but for its dropout and its BatchNorm layers."""
        with self.held(True):
            before = self.flags()
            try:
                for layer in self._layers:
                    layer.training &= not (is_batch_norm(layer) or "Drop" in type(layer).__name__)
                yield
            finally:
                self._set(before)

    @contextmanager
    def _holding(self, training: bool) -> Iterator[None]:
        outer, self._held = self._held, training
        try:
            self._switch(training)
            yield
        finally:
            self._held = outer
            self._note_users()
            if outer is not None:
                self._switch(outer)
            else:
                users = [self._users.get(layer, training) for layer in self._layers]
                if self._has_override and users[0] != training:
                    self._model.train(users[0])
                self._set(users)

    def _note_users(self) -> bool:
        """Take any modes that are not as they were left for the user's."""
        if is_changed := (flags := self.flags()) != self._as_left:
            self._users, self._as_left = dict(zip(self._layers, flags, strict=True)), flags
            # `model.eval()` in a callback says nothing of which layers are to train.
            if any(flags):
                self._stay_in_eval = [layer for layer in self._layers if not layer.training]
        return is_changed

    def _switch(self, training: bool) -> None:
        if self._has_override:
            self._model.train(training)
        else:
            self._set([training] * len(self._layers))
        for layer in self._stay_in_eval:
            layer.training = False
        self._as_left = self.flags()

    def _set(self, flags: list[bool]) -> None:
        for layer, training in zip(self._layers, flags, strict=True):
            if layer.training != training:
                layer.training = training
        self._as_left = flags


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
        shared = sharing.get()
        for layer in model.modules():
            is_shared = shared and (shared.every_layer or isinstance(layer, nn.SyncBatchNorm))
            if is_batch_norm(layer) and not is_shared:
                hooks.enter_context(layer.register_forward_pre_hook(use_running_statistics))
        try:
            yield
        finally:
            for layer in switched:
                layer.training = True
