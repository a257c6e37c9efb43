"""The symbol: some outputs of a graph."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._files import StrPath, atomic_write
from ..attribute import checked_attrs, scoped_attrs
from ..errors import ArgumentError
from ..name import node_name
from ..ops import OPERATORS
from ..ops.calls import name_inputs, public_name, sort_arguments
from ..ops.methods import Operand
from .base import SymbolGraph
from .executor import Executor, bind, simple_bind
from .graph import NODE_KEYS, Entry, Node, operator_node, stored_attrs, substitute, walk
from .json_format import read_json, write_json
from .rewrites import without_amp_casts


class Symbol(SymbolGraph, Operand):
    """One or more outputs of a graph of variables and operators. It holds no values."""

    __slots__ = ("__weakref__",)

    _broadcasts = False

    # Names and attributes

    @property
    def name(self) -> str | None:
        """The name of the node that gives the outputs; None for a group of several nodes."""
        node = self._only_node()
        return node.name if node else None

    def attr(self, key: str) -> str | None:
        """An attribute of this symbol's node, or None."""
        return self.list_attr().get(key) if self._only_node() else None

    def list_attr(self) -> dict[str, str]:
        """The attributes of this symbol's node."""
        return _listed_attrs(self._heads[0].node)

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """The attributes of every node in the graph that has any, by the node's name."""
        return {node.name: _listed_attrs(node) for node in walk(self._heads) if node.attrs}

    def _set_attr(self, **attrs: str) -> None:
        """Annotate this symbol's node. Scripts call this for `mirror_stage` and `lr_mult`."""
        if (node := self._only_node()) is None:
            raise ValueError("attributes cannot be set on a group of symbols")
        merged = node.attrs | stored_attrs(checked_attrs(attrs))
        node.op, node.attrs = node.op.parse(merged) if node.op else None, merged

    def _only_node(self) -> Node | None:
        nodes = {head.node for head in self._heads}
        return nodes.pop() if len(nodes) == 1 else None

    def __repr__(self) -> str:
        names = ", ".join(head.node.name for head in self._heads)
        return f"<Symbol {self.name or f'group [{names}]'}>"

    # Parts of the graph

    def __len__(self) -> int:
        return len(self._heads)

    def __iter__(self) -> Iterator[Symbol]:
        return (Symbol([head]) for head in self._heads)

    def __getitem__(self, key: int | str | slice) -> Symbol:
        """An output by position or by name, or a group of outputs."""
        if isinstance(key, slice):
            if not self._heads[key]:
                raise IndexError(f"{key} selects none of the symbol's {len(self)} outputs")
            return Symbol(self._heads[key])
        if isinstance(key, str):
            names = self.list_outputs()
            if names.count(key) != 1:
                count = "several outputs" if key in names else "no output"
                raise ValueError(f"the symbol has {count} called '{key}': {', '.join(names)}")
            key = names.index(key)
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"the symbol has {len(self)} outputs, so none at index {key}")
        return Symbol([self._heads[key]])

    def get_internals(self) -> Symbol:
        """A group of every variable and every operator's outputs, to pick from by name."""
        return Symbol(entry for node in walk(self._heads) for entry in node.outputs)

    def get_children(self) -> Symbol | None:
        """A group of the inputs of this symbol's nodes; None for a variable."""
        nodes = dict.fromkeys(head.node for head in self._heads)
        inputs = [entry for node in nodes for entry in node.inputs]
        return Symbol(inputs) if inputs else None

    # Building on it

    def __call__(self, *args: Symbol, name: str | None = None, **kwargs: Symbol) -> Symbol:
        """A copy with symbols in the place of variables, which are picked by position or name."""
        if args and kwargs:
            raise TypeError("give the symbols to compose either by position or by name, not both")
        variables = [node for node in walk(self._heads) if node.op is None]
        names = [node.name for node in variables]
        if len(args) > len(names):
            raise TypeError(f"got {len(args)} symbols for the {len(names)} variables {names}")
        if unknown := [key for key in kwargs if key not in names]:
            raise ArgumentError(
                f"the symbol has no variable '{unknown[0]}', only {', '.join(names)}"
            )
        given = dict(zip(names, args, strict=False)) | kwargs
        replacements = {
            node: _only_output(given[node.name], f"the variable '{node.name}'")
            for node in variables
            if node.name in given
        }
        result = Symbol(substitute(self._heads, replacements))
        if name and (node := result._only_node()):
            renamed = replace(node, name=name)
            return Symbol(Entry(renamed, head.output) for head in result._heads)
        return result

    def reshape(self, *args: Any, **kwargs: Any) -> Symbol:
        """Gives the values another shape, written with the codes 0, -1, -2, -3 and -4."""
        return self._apply("reshape", *args, **kwargs)

    def astype(self, *args: Any, **kwargs: Any) -> Symbol:
        """Converts each value to `dtype`."""
        return self._apply("cast", *args, **kwargs)

    def _apply(self, operator: str, /, *args: Any, **kwargs: Any) -> Symbol:
        return apply_operator(operator, self, *args, **kwargs)

    def _as_operand(self, other: Any) -> Symbol | None:
        return other if isinstance(other, Symbol) else None

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value to be true or false; compare with `is None`")

    # Running it

    def bind(
        self,
        ctx: Any,
        args: Any,
        args_grad: Any = None,
        grad_req: Any = "write",
        aux_states: Any = None,
        group2ctx: Any = None,
        shared_exec: Executor | None = None,
    ) -> Executor:
        """An executor on these arrays, each kind a dict by name or a list in the symbol's order.

        `grad_req` is "write", "add" or "null": one for all `args_grad`, a list or a dict.
        """
        return bind(self, ctx, args, args_grad, grad_req, aux_states, group2ctx)

    def simple_bind(
        self,
        ctx: Any,
        grad_req: Any = "write",
        type_dict: Mapping[str, Any] | None = None,
        stype_dict: Mapping[str, str] | None = None,
        group2ctx: Any = None,
        shared_arg_names: Sequence[str] | None = None,
        shared_exec: Executor | None = None,
        shared_buffer: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Executor:
        """An executor on new arrays of zeros, whose shapes follow from those in `kwargs`.

        It takes `shared_arg_names` and the auxiliary states from `shared_exec`, and reuses the
        memory in `shared_buffer` for other arguments.
        """
        shared = shared_arg_names, shared_exec, shared_buffer
        return simple_bind(self, ctx, kwargs, grad_req, type_dict, stype_dict, group2ctx, *shared)

    def eval(self, ctx: Any = None, **kwargs: Any) -> list[Any]:
        """The outputs for these arrays, given by name."""
        return self.bind(ctx, kwargs).forward()

    # Saving and copying

    def tojson(self, remove_amp_cast: bool = True) -> str:
        """The graph in MXNet's JSON. The casts that its mixed precision inserts are left out."""
        return write_json(without_amp_casts(self._heads) if remove_amp_cast else self._heads)

    def save(self, fname: StrPath, remove_amp_cast: bool = True) -> None:
        """Write `tojson()` to a file, whole or not at all."""
        with atomic_write(fname) as file:
            file.write(self.tojson(remove_amp_cast).encode())

    def __copy__(self) -> Symbol:
        return Symbol(substitute(self._heads, {}))

    def __deepcopy__(self, memo: Any) -> Symbol:
        return self.__copy__()

    def __getstate__(self) -> str:
        return self.tojson(remove_amp_cast=False)

    def __setstate__(self, state: str) -> None:
        self._heads = tuple(read_json(state, "the pickled symbol"))


def apply_operator(
    operator: str,
    /,
    *args: Any,
    name: str | None = None,
    attr: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Symbol:
    """A new node for the operator of that name or alias."""
    cls = OPERATORS[operator]
    inputs, attrs = sort_arguments(cls, args, kwargs, Symbol)
    # Unlike a variable, an operator takes any value in MXNet, and keeps its text.
    attrs = stored_attrs(attrs | scoped_attrs({k: str(v) for k, v in (attr or {}).items()}))
    op = cls.parse(attrs)
    given = {
        key: _only_output(value, f"{op.name}'s input '{key}'")
        for key, value in name_inputs(op, inputs).items()
    }
    name = node_name(name, public_name(operator).lower())
    return Symbol(operator_node(op, name, attrs, given).outputs)


def _only_output(symbol: Symbol, place: str) -> Entry:
    if not isinstance(symbol, Symbol):
        raise TypeError(f"{place} takes a Symbol, but got a {type(symbol).__name__}")
    if len(symbol) != 1:
        raise ArgumentError(
            f"{place} takes one output, but {symbol} has {len(symbol)}; pick one, as in symbol[0]"
        )
    return symbol._heads[0]


def _listed_attrs(node: Node) -> dict[str, str]:
    """As in MXNet, `__lr_mult__` and its like are listed under their bare names too."""
    stored = node.attrs
    return stored | {key: stored[f"__{key}__"] for key in NODE_KEYS if f"__{key}__" in stored}
