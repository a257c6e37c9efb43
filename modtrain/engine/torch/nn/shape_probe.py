"""Running a `torch.nn.Module` only to learn about it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from ...._torch_private import observing_ops, versions
from ....symbol.labels import ClassLabel
from ....symbol.outline import Shape
from ....symbol.summary import Layer, Role, Weight
from ...outputs import named_outputs
from ..runners.base import leaves
from .state import ModuleState

aten = torch.ops.aten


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


class LossWatcher:
    """Notes the `shapes` that a loss computes, and the `labels` that reach a kernel as `indices`.

    Those come whole, in any shape and type. On a GPU, an index that is out of range ends in an
    assertion, after which CUDA is unusable.
    """

    def __init__(self, labels: Mapping[str, Tensor]) -> None:
        self.shapes: list[Shape] = []
        self.indices: list[ClassLabel] = []
        self._copies = [(name, label, versions([label])) for name, label in labels.items()]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # PyTorch's of broadcasting, which may yet be avoided.
            with suppress(ImportError):  # A bad label then gets PyTorch's own error.
                stack.enter_context(observing_ops(self._observe))
            yield

    def _observe(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        self.shapes += [tuple(each.shape) for each in leaves(Tensor, result) if not each.is_nested]
        if op.__name__ in ("_to_copy.default", "clone.default") and (name := self._name(args[0])):
            self._copies.append((name, result, versions([result])))
        elif op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
            scores, indices, _, _, ignored = args
            self._note(indices, scores.shape[min(1, scores.ndim - 1)], ignored)
        elif op in (aten.gather.default, aten.scatter_.value, aten.scatter.value):
            self._note(args[2], args[0].shape[args[1]], None)

    def _note(self, indices: Tensor, classes: int, ignored: int | None) -> None:
        if (name := self._name(indices)) and all(name != each.name for each in self.indices):
            self.indices.append(ClassLabel(name, classes, ignored))

    def _name(self, tensor: Tensor) -> str | None:
        for name, copy, version in self._copies:
            is_all = tensor.untyped_storage() is copy.untyped_storage() and (
                tensor.numel() == copy.numel()
            )
            if is_all and version and versions([copy]) == version:
                return name
        return None


class SideStateFinder:
    """Tells if a loss reads a tensor that the model has computed and not returned.

    A hook may have kept it, or the model as an attribute. Gathering the outputs would miss it.
    """

    def __init__(self) -> None:
        self.has_found = False
        self._computed: set[torch.UntypedStorage] = set()
        self._is_in_loss = False

    def watching(self) -> Any:
        return observing_ops(self._note_results, self._check_operands)

    def start_loss(self, returned: Any) -> None:
        self._computed -= _storages([output for _, output in named_outputs(returned)])
        self._is_in_loss = True

    def _note_results(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._is_in_loss:
            self._computed |= _storages(result) - _storages((args, kwargs))

    def _check_operands(self, op: Any, args: Any, kwargs: Any) -> None:
        if self._is_in_loss and not self._computed.isdisjoint(_storages((args, kwargs))):
            self.has_found = True


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in leaves(Tensor, tree) if each.layout is torch.strided}
