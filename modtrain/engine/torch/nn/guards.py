"""A user's Python as a graph of tensor operations, which holds for as long as PyTorch's guards do.

TorchDynamo, the front end of `torch.compile`, traces the code and guards all that it read: layers,
attributes, globals, closures and hooks. Code that changes anything but tensors is refused, so the
guards can be asked at any time, and a replay leaves nothing out.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...._torch_private import (
    Guards,
    Untraceable,
    compiled,
    global_module_hooks,
    guarded_only,
    python_side_effects,
    strict_tracing,
)
from ...._trees import branches
from ...outputs import named_outputs, without_arrays
from ..runners.base import Ineligible

# Those of torch 2.6 miss cached functions and some aliases. This is the oldest known to hold.
HAS_TIGHT_GUARDS = torch.__version__ >= (2, 11)  # type: ignore[operator]

_METHODS = FunctionType, property, classmethod, staticmethod


class ChangesPython(Ineligible):
    """The code writes to an attribute, a list or the like, which a replay would leave out."""


class GuardedGraph:
    """What `function(*args)` computes, without having run it.

    `graph` takes the tensors that `inputs` finds, and returns the arrays of the function's result.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        if not HAS_TIGHT_GUARDS:
            raise Ineligible("graphs of a PyTorch model need torch 2.11")
        self._function, self._backend = function, _Backend()
        self._hooks = global_module_hooks()
        if any(self._hooks):
            raise Ineligible("there is a hook on all layers, on which PyTorch keeps no guard")
        # Dynamo keeps its guards on a code object, and its graphs among the globals.
        entry = FunctionType(_entry.__code__.replace(), dict(globals()))
        try:
            with strict_tracing():
                traced = compiled(entry, backend=self._backend, fullgraph=True)
                result = traced(function, *args)
        except Untraceable as error:
            raise Ineligible(f"torch.compile cannot trace {error}") from None
        traces, given = self._backend.traces, self._backend.take_inputs()
        if result is None or not traces:
            raise Ineligible("torch.compile is turned off, or the model computes nothing")
        graph, guards = traces.pop()
        self._methods = _methods_of(guards.classes())
        self._check = guarded_only(entry)
        self._form = self._form_of(result, [])

        self.skeleton = without_arrays(result[0])
        self.graph = _returning(graph, self._backend.tokens, result[0])
        if not all(isinstance(each, Tensor) for each in given):
            raise Ineligible("the model's code computes on an object that is no tensor")
        self.has_own_backward = "autograd_function_apply" in self.graph.code
        """Whether it applies a `torch.autograd.Function`."""
        described = repr((self.graph.code, guards.numbers()))
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
        """The same in any process, for the same graph and the same numbers among its guards."""

    def inputs(self, *args: Any) -> list[Tensor] | None:
        """The tensors that the function would now compute on; or None, if it would do otherwise."""
        if any(self._hooks) or any(get(cls) != then for cls, get, then in self._methods):
            return None
        if (result := self._check(self._function, *args)) is None:
            return None
        # What the code only passes on, such as a coefficient to be logged, has no guard.
        given = self._backend.take_inputs()
        return given if self._form_of(result, given) == self._form else None

    def _form_of(self, tree: Any, passed_on: list[Tensor]) -> Any:
        """What has to stay the same of a result. `passed_on` gains its other tensors."""
        if isinstance(tree, Tensor):
            if (position := self._backend.tokens.get(id(tree))) is None:
                passed_on.append(tree)
                return tree.shape, tree.dtype
            return (position,)
        if isinstance(tree, (int, float, str)):
            return tree
        if isinstance(tree, tuple):
            return [self._form_of(child, passed_on) for child in tree]
        if (children := branches(tree)) is None:
            return type(tree)
        return {key: self._form_of(child, passed_on) for key, child in children.items()}


def _entry(function: Callable[..., Any], *args: Any) -> tuple[Any] | None:
    """Where a guard fails, this runs as plain Python, and so gives None."""
    return (function(*args),) if torch.compiler.is_dynamo_compiling() else None


class _Backend:
    """A backend for `torch.compile` that computes nothing: it notes the inputs, and gives tokens.

    Dynamo keeps every backend for good, so this one holds on to no tensor and no graph.
    """

    def __init__(self) -> None:
        self.traces: list[tuple[fx.GraphModule, Guards]] = []
        self.tokens: dict[int, int] = {}
        """The position of each output, by the id of the tensor that stands for it."""
        self._inputs: Sequence[Tensor] = ()

    def __call__(self, graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
        if (changed := python_side_effects()) is not None:
            raise ChangesPython(f"the model's code changes {changed}, which a graph would not")
        for node in graph.graph.nodes:
            if node.op in ("call_function", "call_method"):
                _check_call(node)
        tokens = tuple(torch.empty(0, device="cpu") for _ in _output_of(graph).args[0])
        self.tokens = {id(token): at for at, token in enumerate(tokens)}
        self.traces.append((graph, Guards()))

        def note(*inputs: Tensor) -> Sequence[Tensor]:
            self._inputs = inputs
            return tokens

        return note

    def take_inputs(self) -> list[Tensor]:
        inputs, self._inputs = self._inputs, ()
        return list(inputs)


def _methods_of(classes: Iterable[type]) -> list[tuple[type, Callable[[type], Any], Any]]:
    """Each with what looks its own methods up, and those. Dynamo takes them for granted."""
    found: list[Any] = []
    for cls in classes:
        bases = [base for base in cls.__mro__ if base not in (nn.Module, Tensor)]
        members = (member for base in bases for member in vars(base).items())
        names = {name for name, value in members if isinstance(value, _METHODS)}
        if names and not cls.__module__.startswith("modtrain."):
            found.append((cls, get := attrgetter("__call__", *names), get(cls)))
    return found


def _returning(traced: fx.GraphModule, tokens: dict[int, int], result: Any) -> fx.GraphModule:
    """A copy of `traced` that gives the arrays in `result`. One that is no token is a new input."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    computed: Any = graph.graph_copy(traced.graph, copies)
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    outputs = []
    for name, array in named_outputs(result):
        if not isinstance(array, Tensor):
            raise Ineligible(f"the model's '{name}' is no tensor")
        with graph.inserting_before(first_call):
            is_computed = id(array) in tokens
            outputs.append(
                computed[tokens[id(array)]] if is_computed else graph.placeholder("kept")
            )
    graph.output(tuple(outputs))
    for number, node in enumerate(graph.nodes):
        # Dynamo's notes hold its fake tensors, and its names may hold addresses.
        node.meta, node.type, node.name = {}, None, f"value{number}"
        node.target = node.name if node.op == "placeholder" else node.target
    module = fx.GraphModule(traced, graph)
    _hoist_constants(module)
    return module


def _hoist_constants(module: fx.GraphModule) -> None:
    """Make each `torch.tensor([...])` once, as a graph cannot copy from Python's values."""
    graph = module.graph
    for node in graph.nodes:
        if node.target in (torch.tensor, torch.as_tensor) and not node.all_input_nodes:
            name = f"constant_{node.name}"
            module.register_buffer(name, node.target(*node.args, **node.kwargs))
            with graph.inserting_before(node):
                node.target, node.args, node.kwargs = torch.clone, (graph.get_attr(name),), {}
    module.recompile()


def _check_call(node: fx.Node) -> None:
    name = str(node.target)
    if "checkpoint" in name:
        raise Ineligible("a graph would keep the activations that the model checkpoints")
    if "register_hook" in name:
        raise Ineligible("the model's code hooks a tensor's gradient, which a graph would not")
    if "tensor_split" in name and len(node.all_input_nodes) > 1:
        raise Ineligible("the shapes that tensor_split gives depend on values")


def _output_of(module: fx.GraphModule) -> Any:
    return next(iter(reversed(module.graph.nodes)))
