"""From a batch's inputs to a network's outputs and its loss, in either framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..symbol.outline import Shape
from .calling import Arguments, Signature
from .losses import LossSpec, LossTerm, no_scalar, split_loss
from .outputs import named_outputs, with_arrays
from .shape_plan import differ_by_unit_axes

_UNWATCHED = nullcontext()


class WeightFinder(Protocol):
    """Watches, within `with`, for calls of a framework's own losses."""

    def __enter__(self) -> Any: ...
    def __exit__(self, *error: Any) -> Any: ...
    def weight_of(self, value: Any, rows: int) -> Any:
        """`LossTerm.weight`, for a loss that has come out as `value`."""


class ShardForm(NamedTuple):
    """What the objective has to know of a shard, beyond its arrays."""

    rows: int
    reshapes_labels: bool = False
    """Whether the user's loss needs its labels in the shapes that `LossSpec.label_shapes` gives."""
    lone_row_shapes: tuple[tuple[str, Shape], ...] = ()
    """With one row, the outputs' due shapes. A model's `squeeze()` takes the batch axis too."""


@dataclass
class Objective:
    """`built_in(spec, output, label)` is the framework's "cross_entropy" and "mse"."""

    signature: Signature
    loss: LossSpec | None
    built_in: Callable[[LossSpec, Any, Any], LossTerm]
    usual_class_axis: int
    new_finder: Callable[[], WeightFinder] | None = None
    data_names: Sequence[str] = ()
    label_names: Sequence[str] = ()

    @property
    def model_sees_labels(self) -> bool:
        """Whether the model may be computing the loss, or a part of it."""
        is_own = self.loss is not None and self.loss.is_models_own
        return is_own or any(name in self.data_names for name in self.label_names)

    def arguments(self, inputs: Mapping[str, Any]) -> Arguments:
        if self.loss is not None and self.loss.is_models_own:
            return self.signature.for_batch(inputs[self.data_names[0]])
        return self.signature.for_inputs({name: inputs[name] for name in self.data_names})

    def __call__(
        self, model: Callable[..., Any], inputs: Mapping[str, Any], form: ShardForm, with_loss: bool
    ) -> tuple[Any, LossTerm | None]:
        """What `model` returns, and the loss if that is wanted. A model may give none."""
        args, kwargs = self.arguments(inputs)
        finder = self._finder() if with_loss else None
        with finder if finder is not None and self.model_sees_labels else _UNWATCHED:
            returned = model(*args, **kwargs)
        if form.lone_row_shapes:
            returned = _with_shapes(returned, dict(form.lone_row_shapes))
        return returned, self.term(returned, inputs, form, finder) if with_loss else None

    def term(
        self,
        returned: Any,
        inputs: Mapping[str, Any],
        form: ShardForm,
        finder: WeightFinder | None = None,
    ) -> LossTerm | None:
        """The loss of what the model has `returned` for `inputs`."""
        loss = self.loss
        assert loss is not None
        labels = [inputs[name] for name in self.label_names]
        if loss.is_built_in or form.reshapes_labels:
            output = _first_output(returned)
            given = [tuple(label.shape) for label in labels]
            shapes = loss.label_shapes(given, tuple(output.shape) or (1,), self.usual_class_axis)
            labels = [label.reshape(shape) for label, shape in zip(labels, shapes, strict=True)]
            if loss.is_built_in:
                return self.built_in(loss, output, labels[0])

        result, finder = returned, finder or self._finder()
        if callable(loss.function):
            with finder or _UNWATCHED:
                result = loss.function(returned, *labels)
        if (found := split_loss(result)) is None:
            if loss.is_models_own:
                return None
            raise no_scalar(result, "the loss")
        value, parts = found
        if callable(loss.weight):
            args, kwargs = self.arguments(inputs) if loss.is_models_own else (labels, {})
            weight = loss.weight(*args, **kwargs)
        elif finder is not None:
            weight = finder.weight_of(value, form.rows)
        else:
            weight = None if loss.weight == "sum" else form.rows
        return LossTerm(value.reshape(()), weight, parts)

    def _finder(self) -> WeightFinder | None:
        is_unknown = self.loss and self.loss.weight is None and not self.loss.is_built_in
        return self.new_finder() if is_unknown and self.new_finder else None


def _first_output(returned: Any) -> Any:
    if hasattr(returned, "shape"):
        return returned
    outputs = dict(named_outputs(returned))
    return next((out for name, out in outputs.items() if name != "loss"), None)


def _with_shapes(returned: Any, shapes: Mapping[str, Shape]) -> Any:
    def restored(name: str, output: Any) -> Any:
        wanted = shapes.get(name, ())
        is_squeezed = output.ndim < len(wanted) and differ_by_unit_axes(output.shape, wanted)
        return output.reshape(wanted) if is_squeezed else output

    return with_arrays(returned, [restored(*each) for each in named_outputs(returned)])
