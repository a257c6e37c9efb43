"""What the engines share that run a network: a PyTorch or a Flax model, with a loss beside it.

A network has no graph to infer shapes from. A shape probe runs it on a few rows instead, which also
tells where its outputs keep their rows, and which types and shapes its inputs need. Trees are not
probed: they reach the model as they come, and its outputs are taken as they turn out.
"""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch

from ..batch.normalise import InputSpec
from ..batch.rows import count_rows
from ..batch.tree import TreeReader, TreeType
from ..errors import ModtrainError, ShapeError
from ..io import DataDesc
from ..symbol.labels import ClassLabel
from ..symbol.outline import Shape
from ..symbol.rows import RowAxis, RowFlow, with_rows
from ..symbol.summary import Layer, Summary
from .base import Engine
from .losses import LossTerm, class_axis
from .objective import Objective, ShardForm
from .shape_plan import ShapePlan

T = TypeVar("T")

# Few, so that a probe is cheap; and two, to see what grows with the batch.
_PROBE_ROWS = (2, 3)

# A model that has taken this many lengths or sizes of image is trusted with any other.
_PROBED_SIZES = 4

# How many choices of integers among a batch's arrays are tried: all, for five arrays.
_MOST_TYPINGS = 32

LossPlacement = Literal["each device", "gathered", "unsplit"]
"""Where the loss is computed: on each shard, on the first device from all shards' outputs, or with
the whole batch on that device."""


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: torch.dtype


Specs = tuple[tuple[str, TensorSpec | TreeType], ...]
"""Inputs by name."""


class ShapeProbe(NamedTuple):
    """What a model did with zeros, in inference."""

    outputs: dict[str, Shape]
    layers: Sequence[Layer]
    """In the order in which they ran, each with its own parameters and states."""


class LossProbe(NamedTuple):
    """What a loss did with zeros."""

    shapes: Sequence[Shape]
    """Of all that it computed on the way."""
    indices: tuple[ClassLabel, ...] = ()
    """The labels that it handed to a kernel as class indices, if that kernel checks no range."""


class DryPass(NamedTuple):
    """What a model and its loss made of some real rows, with as little randomness as they allow."""

    returned: Any
    """With tensors for its arrays."""
    term: LossTerm | None
    gradient: torch.Tensor | None
    """That of some parameters of each layer, as one vector."""
    is_random: bool


class NetworkEngine(Engine):
    """A network's parameters have names and shapes only once `prepare` has seen its inputs."""

    gives_logits = True
    can_probe = True
    trees: TreeReader

    def __init__(self, model: Any, objective: Objective) -> None:
        self.model, self.objective, self.loss = model, objective, objective.loss
        self.averages_loss = self.loss is not None
        self.trees = TreeReader(whole=self.loss is not None and self.loss.is_models_own)
        self.arg_names, self.aux_names, self.output_names = [], [], []
        self.is_probed = True
        """Whether its plans tell the outputs' names and batch axes."""
        self.refuses_zeros = False
        """If so, it may read lengths, and its outputs' shapes follow from their values."""
        self.loss_placement: LossPlacement | None = None
        """None until a batch has been split between devices."""
        self.gather_axes: dict[str, RowAxis | None] = {}
        """Along which the outputs are joined for the loss. Those with None are averaged."""
        self._states: dict[str, Shape] = {}
        self._hints: dict[str, Any] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._layers: Sequence[Layer] | None = None
        self._probed_sizes: dict[Any, Any] = {}
        self._probed_model = lru_cache(maxsize=64)(self._probe_model)
        self._probed_loss = lru_cache(maxsize=64)(self._probe_loss)

    @abstractmethod
    def _start(self, data: Specs) -> None:
        """Have the model make the parameters that it lacks, for inputs like these."""

    @abstractmethod
    def _probe_model(self, data: Specs) -> ShapeProbe:
        """Run the model on zeros, with no side effect."""

    @abstractmethod
    def _probe_loss(self, inputs: Specs, form: ShardForm) -> LossProbe:
        """Likewise in training, with the loss."""

    @abstractmethod
    def dry_pass(
        self, inputs: Mapping[str, Any], form: ShardForm, *, loss: bool, is_trial: bool = False
    ) -> DryPass:
        """Likewise on real `inputs`, which lie on the first device.

        A trial has the loss's `gradient`, and where it can, constants for random numbers.
        """

    @abstractmethod
    def gathered_loss(
        self, returned: Any, labels: Mapping[str, Any], plan: ShapePlan, rows: int, training: bool
    ) -> tuple[LossTerm, Callable[[Any], None]]:
        """The loss of these tensors, and what sends a factor times its gradient back."""

    @property
    @abstractmethod
    def has_values(self) -> bool:
        """Whether the model holds all its weights itself, even before it has seen any input."""

    @abstractmethod
    def own_values(self) -> tuple[Mapping[str, torch.Tensor], Mapping[str, torch.Tensor]]:
        """The model's parameters and auxiliary states, each with at least one axis."""

    @abstractmethod
    def assign(self, values: Mapping[str, torch.Tensor]) -> None:
        """Give these to a model that `has_values`, while it is not bound."""

    def loss_reads_side_state(self, inputs: Mapping[str, Any], form: ShardForm) -> bool:
        """Whether the loss reads something that the model computes and does not return."""
        return False

    def frozen(self) -> list[str]:
        """The parameters that the model itself marks as not to be trained, at this moment."""
        return []

    def untrainable(self) -> list[str]:
        """Those that never can be."""
        return []

    def flattened(self, given: Mapping[Any, Any]) -> Mapping[str, Any]:
        """Values by name, from any other arrangement that the framework keeps them in."""
        return given

    def variables(self, params: Mapping[str, torch.Tensor], aux: Mapping[str, torch.Tensor]) -> Any:
        """These values in that arrangement."""
        raise TypeError("a PyTorch model holds its own weights: see its state_dict()")

    @property
    def loss_decomposes(self) -> bool:
        """Whether the loss of a batch is known to follow from its shards' losses and weights."""
        return self.loss is None or self.loss.is_built_in or self.loss.weight is not None

    @property
    def gathers_loss(self) -> bool:
        if self.loss_placement is not None or len(self.replicas) < 2:
            return self.loss_placement == "gathered"
        return not (self.loss_decomposes or self.objective.model_sees_labels)

    @property
    def runs_unsplit(self) -> bool:  # type: ignore[override]
        return self.loss_placement == "unsplit"

    def name_inputs(self, data_names: Sequence[str], label_names: Sequence[str]) -> None:
        """The model takes the data, and the loss the labels, in this order."""
        labels = label_names if self.loss and not self.loss.is_models_own else ()
        self.objective.data_names, self.objective.label_names = tuple(data_names), tuple(labels)
        self.arg_names = list(dict.fromkeys([*data_names, *labels]))

    def prepare(self, data: Sequence[DataDesc], labels: Sequence[DataDesc]) -> None:
        """Learn the model's parameters and outputs, from inputs like these."""
        described = InputSpec.described_by(data, labels)
        self._hints = {desc.name: desc.dtype for desc in (*data, *labels)}
        shapes = {desc.name: desc.shape for desc in data}
        self.is_probed = self.can_probe and not any(map(self._is_tree, shapes))
        try:
            if self.is_probed:
                probes = self._probes(shapes, described, count_rows(shapes, described))
                # A detector, for one, returns a list with an entry for each row.
                self.is_probed = probes[0][1].outputs.keys() == probes[-1][1].outputs.keys()
                self.output_names[:], self._layers = probes[0][1].outputs, probes[0][1].layers
            elif self.can_probe:
                self._find_integer_arrays(data[0].name)
                self._with_fitting_types(shapes, self._start)
        except ShapeError as error:
            inputs = " and ".join(f"'{name}' of shape {shape}" for name, shape in shapes.items())
            raise ShapeError(f"the model does not fit its input {inputs}: {error}") from error
        params, aux = self.own_values()
        if clashes := [name for name in self.arg_names if name in params]:
            raise ValueError(f"'{clashes[0]}' names both an input and a parameter of the model")
        self._data_shapes = shapes
        self._states = {name: tuple(value.shape) for name, value in params.items()}
        self.arg_names = list(dict.fromkeys([*self.objective.data_names, *params, *self.arg_names]))
        self.aux_names = list(aux)

    def plan(
        self,
        given: Mapping[str, Shape],
        usual: Mapping[str, Shape],
        described: InputSpec,
        input_names: Collection[str],
    ) -> ShapePlan:
        names = [*self.objective.data_names]
        if all(name in given for name in self.objective.label_names):
            names += self.objective.label_names
        inputs = {name: given[name] for name in names}
        rows = count_rows(inputs, described)
        if not self.is_probed:
            return self._unprobed_plan(inputs, rows)
        if any(len(usual.get(name, ())) != len(shape) for name, shape in inputs.items()):
            return self._probed_plan(inputs, described, rows)

        # What a shape's execution mode follows from must not depend on which others came first.
        like_usual = _resized({name: usual[name] for name in inputs}, described, rows)
        if inputs == like_usual:
            return self._probed_plan(inputs, described, rows)
        plan = self._probed_plan(like_usual, described, rows)
        first = self.objective.data_names[0]
        work = plan.activations * math.prod(inputs[first]) // math.prod(like_usual[first])
        sizes, seen = tuple(_resized(inputs, described, 1).values()), self._probed_sizes
        if len(seen) < _PROBED_SIZES or sizes in seen or len(set(seen.values())) > 1:
            plan = self._probed_plan(inputs, described, rows)
            seen[sizes] = plan.checked_labels or next(iter(seen.values()), ())
        return replace(plan, inputs=inputs, activations=work)

    def last_layer(self, param_names: Collection[str]) -> list[str]:
        if self._layers is None:
            self._layers = self._with_fitting_types(self._data_shapes, self._probed_model).layers
        trained = [layer for layer in self._layers if layer.params]
        return [weight.name for layer in trained[-1:] for weight in layer.weights]

    def summarise(
        self, inputs: Mapping[str, Shape], param_names: Sequence[str], fixed: Collection[str]
    ) -> Summary:
        data = {name: inputs[name] for name in self.objective.data_names}
        layers = [Layer(name, "input", (shape,)) for name, shape in data.items()]
        fixed = {*fixed, *self.frozen()}
        for layer in self._with_fitting_types(data, self._probed_model).layers:
            weights = (w._replace(role="fixed") if w.name in fixed else w for w in layer.weights)
            layers.append(layer._replace(weights=tuple(weights)))
        return Summary(layers)

    def _find_integer_arrays(self, name: str) -> None:
        """With `loss="model"`, do for a `DataBatch` what `_with_fitting_types` does for inputs."""
        typings = TreeType.of(self._hints[name]).typings() if self.trees.whole else ()
        for positions, tree in itertools.islice(typings, _MOST_TYPINGS):
            with suppress(Exception):
                self._start(((name, tree),))
                self._probe_loss(((name, tree),), ShardForm(2))
                self.trees.integer_arrays, self._hints[name] = positions, tree
                return

    def _unprobed_plan(self, inputs: Mapping[str, Shape], rows: int) -> ShapePlan:
        arrays = [name for name in inputs if not self._is_tree(name)]
        return ShapePlan(
            inputs=dict(inputs),
            states=self._states,
            outputs=(),
            rows=RowFlow(()),
            class_labels=(),
            activations=0,
            batch_rows=rows,
            dtypes={name: self._candidates(name)[0] for name in arrays},
            trees=tuple(name for name in inputs if name not in arrays),
        )

    def _probed_plan(
        self, inputs: Mapping[str, Shape], described: InputSpec, rows: int
    ) -> ShapePlan:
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
        labels = self.objective.label_names
        has_loss = self.loss and all(n in inputs and not self._is_tree(n) for n in labels)
        counts = [count for count, _ in probes]
        try:
            of_labels = self._plan_labels(inputs, described, counts, outputs) if has_loss else {}
        except ShapeError:
            if not self.refuses_zeros:
                raise
            self.is_probed = False
            return self._unprobed_plan(inputs, rows)
        elements = sum(math.prod(shape or ()) for layer in probe.layers for shape in layer.shapes)
        plan = self._unprobed_plan(inputs, rows)
        return replace(
            plan, outputs=outputs, rows=flow, activations=elements * rows // few, **of_labels
        )

    def _plan_labels(
        self,
        inputs: Mapping[str, Shape],
        described: InputSpec,
        counts: Sequence[int],
        outputs: Sequence[Shape],
    ) -> dict[str, Any]:
        """The fields of a plan that say how the loss takes its labels. Refuses one that fails."""
        loss = self.loss
        assert loss is not None
        names, usual_axis = self.objective.label_names, self.objective.usual_class_axis
        output = next(
            (s for n, s in zip(self.output_names, outputs, strict=False) if n != "loss"), ()
        )
        given = [inputs[name] for name in names]
        fitting = loss.label_shapes(given, output, usual_axis)

        def probe(rows: int, reshapes: bool) -> LossProbe:
            shapes, form = _resized(inputs, described, rows), ShardForm(rows, reshapes)
            try:
                return self._with_fitting_types(shapes, lambda s: self._probed_loss(s, form))
            except ShapeError as error:
                raise ShapeError(f"the loss, or the model in training, failed: {error}") from error

        if loss.is_built_in:
            takes_indices = loss.takes_indices(fitting[0], output)
            if names[0] not in self.objective.data_names:
                self._dtypes[names[0]] = torch.int64 if takes_indices else self._float_types()[0]
            probe(counts[0], False)
            classes = output[class_axis(fitting[0], output, usual_axis)] if takes_indices else 0
            label = ClassLabel(names[0], classes, loss.ignore_label)
            return {"class_labels": (label,) * takes_indices}

        reshapes = fitting != given and _needs_reshaping(probe, counts[-1])
        indices = probe(counts[0], reshapes).indices
        # A contrastive loss, for one, has as many classes as rows.
        again = probe(counts[-1], reshapes).indices if indices else ()
        return {
            "reshapes_labels": reshapes,
            "loss_indices": tuple(i for i in indices if i in again),
        }

    def _probes(
        self, inputs: Mapping[str, Shape], described: InputSpec, rows: int
    ) -> list[tuple[int, ShapeProbe]]:
        """The model at two batch sizes; or at `rows` alone, if it takes no other."""
        data = {name: inputs[name] for name in self.objective.data_names}

        def attempt(count: int) -> tuple[int, ShapeProbe]:
            shapes = _resized(data, described, count)
            return count, self._with_fitting_types(shapes, self._probed_model)

        try:
            return [attempt(count) for count in _PROBE_ROWS]
        except ShapeError:
            return [attempt(rows)]

    def _with_fitting_types(self, shapes: Mapping[str, Shape], attempt: Callable[[Specs], T]) -> T:
        """`attempt`, on the first types for these inputs that it accepts. They are then kept.

        MXNet's iterators give everything as float32, class and token numbers too.
        """
        choices: list[list[Any]] = [
            [TreeType.of(self._hints[name])]
            if self._is_tree(name)
            else [TensorSpec(shape, dtype) for dtype in self._candidates(name)]
            for name, shape in shapes.items()
        ]
        failures = []
        for specs in itertools.product(*choices):
            try:
                result = attempt(named := tuple(zip(shapes, specs, strict=True)))
            except (ModtrainError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                failures.append(error)
            else:
                if self.is_probed:
                    self._dtypes |= {n: s.dtype for n, s in named if isinstance(s, TensorSpec)}
                return result
        reason = next(iter(str(failures[0]).strip().splitlines()), "")
        raise ShapeError(f"{type(failures[0]).__name__}: {reason}") from failures[0]

    def _candidates(self, name: str) -> list[torch.dtype]:
        if name in self._dtypes:
            return [self._dtypes[name]]
        kind, floats = np.dtype(self._hints.get(name, np.float32)), self._float_types()
        given = {"b": torch.bool, "i": torch.int64, "u": torch.int64}.get(kind.kind, floats[0])
        first = torch.uint8 if kind == np.uint8 else given
        return list(dict.fromkeys([first, *floats, torch.int64, torch.bool]))

    def _float_types(self) -> list[torch.dtype]:
        """Those in which the model may want its inputs, the likeliest first."""
        return [torch.float32]

    def _is_tree(self, name: str) -> bool:
        return TreeType.describes(self._hints.get(name))


def _needs_reshaping(probe: Callable[[int, bool], LossProbe], rows: int) -> bool:
    """Whether, with labels as they come, a loss fails or broadcasts the batch against itself."""

    def squares(reshapes: bool) -> float:
        try:
            return sum(shape.count(rows) > 1 for shape in probe(rows, reshapes).shapes)
        except ShapeError:
            return math.inf

    return (as_given := squares(False)) > 0 and squares(True) < as_given


def _resized(shapes: Mapping[str, Shape], described: InputSpec, rows: int) -> dict[str, Shape]:
    return {name: with_rows(shape, described.axis(name), rows) for name, shape in shapes.items()}


def _row_axis(few: Shape, more: Shape) -> RowAxis | None:
    growing = [
        axis for axis, sizes in enumerate(zip(few, more, strict=False)) if len(set(sizes)) > 1
    ]
    if len(growing) == 1 and few[growing[0]] * _PROBE_ROWS[1] == more[growing[0]] * _PROBE_ROWS[0]:
        return RowAxis(growing[0])
    return None
