"""Running a `torch.nn.Module` only to learn about it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from .... import random
from ...._torch_private import observing_ops, versions
from ....errors import UnsupportedError
from ....symbol.labels import ClassLabel
from ....symbol.summary import Layer, Role, Weight
from ...network import named_outputs
from .state import ModuleState

aten = torch.ops.aten


@contextmanager
def without_side_effects(*models: Any) -> Iterator[None]:
    """After `with`, the generators are as before, and so are the attributes of all layers."""
    modules = [m for model in models if isinstance(model, nn.Module) for m in model.modules()]
    attributes, drawn = [dict(vars(module)) for module in modules], random.get_state()
    try:
        yield
    finally:
        random.set_state(drawn)
        for module, before in zip(modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(before)


def check_reach(loss: Tensor, params: Mapping[str, Tensor]) -> None:
    """Refuse a loss that reaches the model's own `params` while others are swapped in."""
    seen, nodes = set(), [loss.grad_fn]
    names = {id(param): name for name, param in params.items()}
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        if name := names.get(id(getattr(node, "variable", None))):
            raise UnsupportedError(
                f"the model or the loss keeps '{name}' in a list or a variable of its own, which "
                "would not follow training. Look it up each time, as layer.weight or "
                "model.parameters() do."
            )


@contextmanager
def listing_layers(model: nn.Module, state: ModuleState) -> Iterator[list[Layer]]:
    """Within `with`, the list gains each layer that has weights or no layers of its own."""
    weights: dict[nn.Module, list[Weight]] = {}
    roles: list[tuple[Role, Any]] = [("trained", state.params), ("auxiliary", state.aux)]
    for role, kind in roles:
        for name, refs in kind.items():
            for ref in refs:
                weights.setdefault(ref.owner, []).append(Weight(name, (*ref.tensor.shape,), role))
    names = {module: name or "model" for name, module in model.named_modules()}
    layers: list[Layer] = []
    starts: list[int] = []
    seen: set[nn.Module] = set()

    def before(module: nn.Module, _: Any) -> None:
        starts.append(len(layers))

    def after(module: nn.Module, _: Any, outputs: Any) -> None:
        start = starts.pop()
        seen.add(module)
        # Attention, for one, uses the weights of a layer inside it without calling that.
        unseen = [module, *(inner for inner in module.modules() if inner not in seen)]
        held = tuple(weight for each in unseen for weight in weights.get(each, ()))
        seen.update(unseen)
        if held or start == len(layers):
            shapes = tuple(tuple(output.shape) for _, output in named_outputs(outputs))
            # Where it began, so that a container's own weights are not taken for the last layer.
            layers.insert(start, Layer(names[module], type(module).__name__, shapes, held))

    with ExitStack() as undo:
        # A Transformer's fast path passes its layers by, or gives them tensors without a shape.
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for module, name in names.items():
            # TorchScript takes no hooks, and a parametrization is a part of its layer.
            is_hidden = isinstance(module, torch.jit.ScriptModule)
            if not (is_hidden or "parametrizations" in name.split(".")):
                undo.enter_context(module.register_forward_pre_hook(before))
                undo.enter_context(module.register_forward_hook(after))
        yield layers
    if model not in seen:
        layers += [Layer(names[m], "ScriptModule", (), tuple(held)) for m, held in weights.items()]


class IndexFinder:
    """Finds the `labels` that reach a kernel as class indices: whole, in any shape and type.

    On a GPU, an index that is out of range ends in an assertion, after which CUDA is unusable.
    """

    def __init__(self, labels: Mapping[str, Tensor]) -> None:
        self.found: list[ClassLabel] = []
        self._copies = [(name, label, versions([label])) for name, label in labels.items()]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(ImportError):  # A bad label then gets PyTorch's own error.
                stack.enter_context(observing_ops(self._observe))
            yield

    def _observe(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if op.__name__ in ("_to_copy.default", "clone.default") and (name := self._name(args[0])):
            self._copies.append((name, result, versions([result])))
        elif op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
            scores, indices, _, _, ignored = args
            self._note(indices, scores.shape[min(1, scores.ndim - 1)], ignored)
        elif op in (aten.gather.default, aten.scatter_.value, aten.scatter.value):
            self._note(args[2], args[0].shape[args[1]], None)

    def _note(self, indices: Tensor, classes: int, ignored: int | None) -> None:
        if (name := self._name(indices)) and all(name != each.name for each in self.found):
            self.found.append(ClassLabel(name, classes, ignored))

    def _name(self, tensor: Tensor) -> str | None:
        for name, copy, version in self._copies:
            is_all = tensor.untyped_storage() is copy.untyped_storage() and (
                tensor.numel() == copy.numel()
            )
            if is_all and version and versions([copy]) == version:
                return name
        return None
