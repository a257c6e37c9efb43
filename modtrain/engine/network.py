"""What the engines share that run a network: a PyTorch or a Flax model, with a loss beside it.

A network has no graph to infer shapes from. A shape probe runs it on a few rows instead, which also
tells where its outputs keep their rows, and which types its inputs need.
"""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch

from ..batch.normalise import InputSpec
from ..batch.rows import count_rows
from ..errors import ModtrainError, ShapeError
from ..io import DataDesc
from ..symbol.labels import ClassLabel
from ..symbol.outline import Shape
from ..symbol.rows import RowAxis, RowFlow, with_rows
from ..symbol.summary import Layer, Summary
from .base import Engine
from .losses import LossSpec, LossTerm, class_axis
from .shape_plan import ShapePlan

T = TypeVar("T")

# Few, so that a probe is cheap; and two, to see what grows with the batch.
_PROBE_ROWS = (2, 3)


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: torch.dtype


TensorSpecs = tuple[TensorSpec, ...]


class ShapeProbe(NamedTuple):
    """What a model did with zeros, in inference."""

    outputs: dict[str, Shape]
    layers: Sequence[Layer]
    """In the order in which they ran, each with its own parameters and states."""


class LossProbe(NamedTuple):
    """What a loss did with zeros."""

    shape: Shape | None
    """Of its value, or None if that is no array."""
    indices: tuple[ClassLabel, ...] = ()
    """The labels that it handed to a kernel as class indices, if that kernel checks no range."""


class NetworkEngine(Engine):
    """A network's parameters have names and shapes only once `prepare` has seen its inputs."""

    usual_class_axis: ClassVar[int]
    gives_logits = True

    def __init__(self, model: Any, loss: LossSpec | None) -> None:
        self.model, self.loss = model, loss
        self.averages_loss = loss is not None
        self.data_names: list[str] = []
        self.label_names: list[str] = []
        self.arg_names, self.aux_names, self.output_names = [], [], []
        self._states: dict[str, Shape] = {}
        self._hints: dict[str, Any] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._layers: Sequence[Layer] = ()
        self.is_behind = False
        """Whether there have been updates since the model was last given the module's values."""
        self._probed_model = lru_cache(maxsize=64)(self._probe_model)
        self._probed_loss = lru_cache(maxsize=64)(self._probe_loss)

    @abstractmethod
    def _probe_model(self, data: TensorSpecs) -> ShapeProbe:
        """Run the model on zeros, with no side effect but to make the parameters that it lacks."""

    @abstractmethod
    def _probe_loss(self, data: TensorSpecs, labels: TensorSpecs) -> LossProbe:
        """Likewise in training, with the loss."""

    @abstractmethod
    def own_values(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The model's parameters and auxiliary states, each with at least one axis."""

    @abstractmethod
    def publish(self, params: Mapping[str, torch.Tensor], aux: Mapping[str, torch.Tensor]) -> None:
        """Put these values into the user's model."""

    def edited(self) -> list[str]:
        """What the user has changed in the model since the last `publish`."""
        return []

    def is_written(self) -> bool:
        """Whether a glance, cheap enough for every step, shows that something is `edited`."""
        return False

    def frozen(self) -> list[str]:
        """The parameters that the model itself marks as not to be trained."""
        return []

    def flattened(self, given: Mapping[Any, Any]) -> Mapping[str, Any]:
        """Values by name, from any other arrangement that the framework keeps them in."""
        return given

    def variables(self, params: Mapping[str, torch.Tensor], aux: Mapping[str, torch.Tensor]) -> Any:
        """These values in that arrangement."""
        raise TypeError("a PyTorch model holds its own weights: see its state_dict()")

    def name_inputs(self, data_names: Sequence[str], label_names: Sequence[str]) -> None:
        """The model takes the data in this order, and the loss the labels."""
        self.data_names, self.label_names = list(data_names), list(label_names) if self.loss else []
        self.arg_names = self.data_names + self.label_names

    def prepare(self, data: Sequence[DataDesc], labels: Sequence[DataDesc]) -> None:
        """Learn the model's parameters and outputs, from inputs like these."""
        described = InputSpec.described_by(data, labels)
        self._hints = {desc.name: desc.dtype for desc in (*data, *labels)}
        shapes = {desc.name: desc.shape for desc in data}
        rows = count_rows(shapes, described)
        try:
            probe = self._probes(shapes, described, rows)[0][1]
        except ShapeError as error:
            inputs = " and ".join(f"'{name}' of shape {shape}" for name, shape in shapes.items())
            raise ShapeError(f"the model does not fit its input {inputs}: {error}") from error
        params, aux = self.own_values()
        if clashes := [name for name in self.data_names + self.label_names if name in params]:
            raise ValueError(f"'{clashes[0]}' names both an input and a parameter of the model")
        self._states = {name: tuple(value.shape) for name, value in (params | aux).items()}
        self.arg_names = [*self.data_names, *params, *self.label_names]
        self.aux_names, self.output_names = list(aux), list(probe.outputs)
        self._layers = probe.layers

    def plan(
        self,
        given: Mapping[str, Shape],
        usual: Mapping[str, Shape],
        described: InputSpec,
        input_names: Collection[str],
    ) -> ShapePlan:
        inputs = {name: given[name] for name in self.data_names}
        rows = count_rows(inputs, described)
        probes = self._probes(inputs, described, rows)
        few, probe = probes[0]
        if len(probes) == 1:
            axes = [RowAxis(0) if s[0] == rows else None for s in probe.outputs.values()]
            flow = RowFlow(tuple(axes), "the model takes only one batch size", fixed_size=True)
        else:
            more = probes[1][1].outputs
            flow = RowFlow(tuple(_row_axis(s, more[name]) for name, s in probe.outputs.items()))
        outputs = tuple(
            with_rows(shape, axis.axis, shape[axis.axis] // few * rows) if axis else shape
            for shape, axis in zip(probe.outputs.values(), flow.outputs, strict=True)
        )

        classes: list[ClassLabel] = []
        indices: tuple[ClassLabel, ...] = ()
        if self.loss and all(name in given for name in self.label_names):
            shapes = [given[name] for name in self.label_names]
            shapes = self.loss.label_shapes(shapes, outputs[0], self.usual_class_axis)
            inputs |= dict(zip(self.label_names, shapes, strict=True))
            if shapes and self.loss.takes_indices(shapes[0], outputs[0]):
                count = outputs[0][class_axis(shapes[0], outputs[0], self.usual_class_axis)]
                classes.append(ClassLabel(self.label_names[0], count, self.loss.ignore_label))
            indices = self._check_loss(_resized(inputs, described, few), bool(classes))
            # A contrastive loss, for one, has as many classes as rows.
            for more_rows, _ in probes[1:] if indices else ():
                again = self._check_loss(_resized(inputs, described, more_rows), False)
                indices = tuple(label for label in indices if label in again)

        elements = sum(math.prod(shape or ()) for layer in probe.layers for shape in layer.shapes)
        return ShapePlan(
            inputs=inputs,
            states=self._states,
            outputs=outputs,
            rows=flow,
            class_labels=tuple(classes),
            activations=elements * rows // few,
            dtypes={name: self._dtypes[name] for name in inputs},
            batch_rows=rows,
            loss_indices=indices,
        )

    def loss_term(self, plan: ShapePlan, inputs: Mapping[str, torch.Tensor]) -> LossTerm | None:
        """For an executor with these input buffers; None if it has no loss or lacks the labels."""
        if self.loss is None or any(name not in inputs for name in self.label_names):
            return None
        device = inputs[self.data_names[0]].device
        if not plan.class_labels:
            return LossTerm(device, plan.batch_rows, None, self.loss)
        labels = inputs[self.label_names[0]]
        return LossTerm(device, labels.numel(), labels, self.loss)

    def last_layer(self, param_names: Collection[str]) -> list[str]:
        trained = [layer for layer in self._layers if layer.params]
        return [weight.name for layer in trained[-1:] for weight in layer.weights]

    def summarise(
        self, inputs: Mapping[str, Shape], param_names: Sequence[str], fixed: Collection[str]
    ) -> Summary:
        probe = self._probed_model(
            tuple(TensorSpec(inputs[n], self._dtypes[n]) for n in self.data_names)
        )
        layers = [Layer(name, "input", (inputs[name],)) for name in self.data_names]
        for layer in probe.layers:
            weights = (w._replace(role="fixed") if w.name in fixed else w for w in layer.weights)
            layers.append(layer._replace(weights=tuple(weights)))
        return Summary(layers)

    def _probes(
        self, data: Mapping[str, Shape], described: InputSpec, rows: int
    ) -> list[tuple[int, ShapeProbe]]:
        """The model at two batch sizes; or at `rows` alone, if it takes no other."""

        def attempt(count: int) -> tuple[int, ShapeProbe]:
            shapes = _resized({name: data[name] for name in self.data_names}, described, count)
            return count, self._with_fitting_types(shapes, self._probed_model)

        try:
            return [attempt(count) for count in _PROBE_ROWS]
        except ShapeError:
            return [attempt(rows)]

    def _check_loss(
        self, inputs: Mapping[str, Shape], takes_indices: bool
    ) -> tuple[ClassLabel, ...]:
        """Refuse a loss that fails, and give its `LossProbe.indices`."""
        assert self.loss is not None
        if not callable(self.loss.function):
            self._dtypes[self.label_names[0]] = torch.int64 if takes_indices else torch.float32
        count = len(self.data_names)
        try:
            shape, indices = self._with_fitting_types(
                inputs, lambda specs: self._probed_loss(specs[:count], specs[count:])
            )
        except ShapeError as error:
            raise ShapeError(f"the loss, or the model in training, failed: {error}") from error
        if shape not in ((), (1,)):
            found = "no array" if shape is None else f"the shape {shape} for {_PROBE_ROWS[0]} rows"
            raise ShapeError(
                f"the loss must return a scalar, the mean over its rows, but returned {found}"
            )
        return indices

    def _with_fitting_types(
        self, shapes: Mapping[str, Shape], attempt: Callable[[TensorSpecs], T]
    ) -> T:
        """`attempt`, on the first types for these inputs that it accepts. They are then kept.

        MXNet's iterators give everything as float32, class and token numbers too.
        """
        failures = []
        for dtypes in itertools.product(*map(self._candidates, shapes)):
            try:
                result = attempt(tuple(map(TensorSpec, shapes.values(), dtypes)))
            except (ModtrainError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                failures.append(error)
            else:
                self._dtypes |= dict(zip(shapes, dtypes, strict=True))
                return result
        reason = next(iter(str(failures[0]).strip().splitlines()), "")
        raise ShapeError(f"{type(failures[0]).__name__}: {reason}") from failures[0]

    def _candidates(self, name: str) -> list[torch.dtype]:
        if name in self._dtypes:
            return [self._dtypes[name]]
        kind = np.dtype(self._hints.get(name, np.float32))
        given = {"b": torch.bool, "i": torch.int64, "u": torch.int64}.get(kind.kind, torch.float32)
        first = torch.uint8 if kind == np.uint8 else given
        return list(dict.fromkeys([first, torch.float32, torch.int64, torch.bool]))


def named_outputs(outputs: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays in what a model returns: `output`; `output0`, `output1`; or a dict's keys."""
    if is_dataclass(outputs) and not isinstance(outputs, Mapping):
        outputs = {field.name: getattr(outputs, field.name) for field in fields(outputs)}
    if isinstance(outputs, Mapping):
        for key, value in outputs.items():
            yield from named_outputs(value, f"{name}.{key}" if name else str(key))
    elif isinstance(outputs, (list, tuple)):
        keys = getattr(outputs, "_fields", None)
        for number, value in enumerate(outputs):
            plain = f"{name}.{number}" if name else f"output{number}"
            yield from named_outputs(value, plain if keys is None else keys[number])
    elif hasattr(outputs, "shape"):
        yield name or "output", outputs


def _resized(shapes: Mapping[str, Shape], described: InputSpec, rows: int) -> dict[str, Shape]:
    return {name: with_rows(shape, described.axis(name), rows) for name, shape in shapes.items()}


def _row_axis(few: Shape, more: Shape) -> RowAxis | None:
    growing = [
        axis for axis, sizes in enumerate(zip(few, more, strict=False)) if len(set(sizes)) > 1
    ]
    if len(growing) == 1 and few[growing[0]] * _PROBE_ROWS[1] == more[growing[0]] * _PROBE_ROWS[0]:
        return RowAxis(growing[0])
    return None
