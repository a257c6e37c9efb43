"""The base of all layers and networks."""

from __future__ import annotations

import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from .. import ndarray
from .._files import StrPath
from ..errors import CallOrderError, ModtrainWarning
from ..ndarray.interop import as_tensor
from ..symbol.summary import Layer, Summary, Weight
from . import nesting
from .naming import BlockScope
from .parameter import DEFAULT_INITIALIZER, Parameter
from .parameter_dict import ParameterDict, bare_name, load, read_named

Hook = Callable[..., Any]


class HookHandle:
    """Takes a hook off its block: by `detach`, or at the end of `with`."""

    def __init__(self, hooks: dict[HookHandle, Hook], hook: Hook) -> None:
        self._hooks, hooks[self] = hooks, hook

    def detach(self) -> None:
        self._hooks.pop(self, None)

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


class Block:
    """A function of arrays, with parameters. A subclass defines `forward`.

    Blocks and parameters that are assigned to its attributes become its own. Those that are made
    within `name_scope()` have its prefix before their names.

    Args:
        prefix: by default its class's name and a number, as in `dense0_`.
        params: another block's `params` or `collect_params()`, to share those of the same names.
    """

    def __init__(self, prefix: str | None = None, params: ParameterDict | None = None) -> None:
        self._scope = BlockScope(prefix, params, self._alias())
        self._prefix, self._params = self._scope.prefix, self._scope.params
        self._children: dict[str, Block] = {}
        self._reg_params: dict[str, Parameter] = {}
        self._forward_pre_hooks: dict[HookHandle, Hook] = {}
        self._forward_hooks: dict[HookHandle, Hook] = {}

    def forward(self, *args: Any) -> Any:
        """What a call computes. A subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hook in list(self._forward_pre_hooks.values()):
            hook(self, args)
        result = self.forward(*args, **kwargs)
        for hook in list(self._forward_hooks.values()):
            hook(self, args, result)
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        for kind in (Block, Parameter):
            if isinstance(vars(self).get(name), kind) and not isinstance(value, kind):
                raise TypeError(f"'{name}' is a {kind.__name__}, and cannot become {value!r}")
        if isinstance(value, (Block, Parameter)) and "_children" not in vars(self):
            raise CallOrderError(f"call super().__init__() before assigning '{name}'")
        if isinstance(value, Block):
            self.register_child(value, name)
        elif isinstance(value, Parameter):
            self._reg_params[name] = value
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        lines = (f"({key}): {child!r}" for key, child in self._children.items())
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)" if body else f"{type(self).__name__}()"

    # Names, and what it is made of

    @property
    def prefix(self) -> str:
        """What its parameters' names start with."""
        return self._prefix

    @property
    def name(self) -> str:
        """The prefix, less its last underscore."""
        return self._prefix.removesuffix("_")

    @property
    def params(self) -> ParameterDict:
        """Its own parameters, without its children's."""
        return self._params

    def name_scope(self) -> AbstractContextManager[None]:
        """Within `with`, new blocks and symbols are numbered afresh, behind this block's prefix."""
        return self._scope.entered()

    def collect_params(self, select: str | None = None) -> ParameterDict:
        """Its parameters and its descendants'; with `select`, those whose names match that."""
        self._warn_of_stray_blocks()
        found = ParameterDict(self._params.prefix)
        found.update({n: param for n, param in self.params.items() if re.match(select or "", n)})
        for child in self._children.values():
            found.update(child.collect_params(select))
        return found

    def register_child(self, block: Block, name: str | None = None) -> None:
        """Make `block` a child, as setting an attribute does. The default name is a number."""
        if not isinstance(block, Block):
            raise TypeError(f"a block's child must be a Block, but is {block!r}")
        self._children[str(len(self._children)) if name is None else name] = block

    def register_forward_pre_hook(self, hook: Hook) -> HookHandle:
        """Have each call begin with `hook(block, inputs)`."""
        return HookHandle(self._forward_pre_hooks, hook)

    def register_forward_hook(self, hook: Hook) -> HookHandle:
        """Have each call end with `hook(block, inputs, output)`."""
        return HookHandle(self._forward_hooks, hook)

    def apply(self, fn: Callable[[Block], Any]) -> Block:
        """Call `fn` on each descendant, children before their parents, and on this block."""
        for child in self._children.values():
            child.apply(fn)
        fn(self)
        return self

    # Its values

    def initialize(
        self,
        init: Any = DEFAULT_INITIALIZER,
        ctx: Any = None,
        verbose: bool = False,
        force_reinit: bool = False,
    ) -> None:
        """`collect_params().initialize`: draw all values, and put them on one context or a list."""
        self.collect_params().initialize(init, ctx, verbose, force_reinit)

    def cast(self, dtype: Any) -> None:
        """Convert all parameters. BatchNorm's stay in float32 for float16."""
        for child in self._children.values():
            child.cast(dtype)
        for param in self.params.values():
            param.cast(dtype)

    def hybridize(self, active: bool = True, **kwargs: Any) -> None:
        """`HybridBlock.hybridize` for the descendants that have it."""
        for child in self._children.values():
            child.hybridize(active, **kwargs)

    def save_parameters(self, filename: StrPath, deduplicate: bool = False) -> None:
        """Write all values under their paths, such as "features.0.weight", which no prefix changes.

        With `deduplicate`, a shared parameter is written under one of its paths only.
        """
        params = self._collect_params_with_prefix()
        if deduplicate:
            params = {path: param for param, path in {p: n for n, p in params.items()}.items()}
        ndarray.save(filename, {path: param._reduce() for path, param in params.items()})

    def load_parameters(
        self,
        filename: StrPath,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Take all values from a file of `save_parameters`, `save_params` or `export`; or none.

        Args:
            ctx: where to put them. By default where the parameters are, or else on the CPU.
            allow_missing: leave a parameter as it is if the file lacks it.
            ignore_extra: pass over values that no parameter is for.
            cast_dtype: accept values of another type than their parameter's.
            dtype_source: which of the two types is then kept, the "current" or the "saved".
        """
        values, params = read_named(filename), self._collect_params_with_prefix()
        if not (any("." in name for name in values) or values.keys() <= params.keys()):
            params, names = dict(self.collect_params()), list(map(bare_name, values))
            prefix = self._prefix if params.keys().isdisjoint(names) else ""
            values = {prefix + n: array for n, array in zip(names, values.values(), strict=True)}
        load(params, values, filename, ctx, allow_missing, ignore_extra, cast_dtype, dtype_source)

    def save_params(self, filename: StrPath) -> None:
        """The older `save_parameters`, which writes the names less this block's prefix."""
        self.collect_params().save(filename, strip_prefix=self._prefix)

    def load_params(
        self,
        filename: StrPath,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
    ) -> None:
        """An older name of `load_parameters`."""
        self.load_parameters(filename, ctx, allow_missing, ignore_extra)

    def summary(self, *inputs: Any) -> None:
        """Call it on `inputs`, and print a table of the blocks that ran."""
        layers: list[Layer] = []

        def note(block: Block, _: Any, output: Any) -> None:
            if block.params.keys() or not block._children:
                shapes = tuple(each.shape for each in nesting.flatten(output)[0])
                weights = tuple(map(_as_weight, block.params.values()))
                layers.append(Layer(block.name, type(block).__name__, shapes, weights))

        with ExitStack() as stack:
            for block in dict.fromkeys(self._descendants()):
                stack.enter_context(block.register_forward_hook(note))
                stack.enter_context(block._unhybridized())
            self(*inputs)
        print(Summary(layers))

    def _alias(self) -> str:
        """What its default prefix starts with."""
        return type(self).__name__.lower()

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        """All parameters by their paths through attributes and children."""
        start = f"{prefix}." if prefix else ""
        found = {start + name: param for name, param in self._reg_params.items()}
        for name, child in self._children.items():
            found |= child._collect_params_with_prefix(start + name)
        return found

    def _descendants(self) -> Iterator[Block]:
        yield self
        for child in self._children.values():
            yield from child._descendants()

    def _unhybridized(self) -> AbstractContextManager[Any]:
        return ExitStack()

    def _warn_of_stray_blocks(self) -> None:
        children = set(map(id, self._children.values()))
        for name, value in vars(self).items():
            if any(id(block) not in children for block in _blocks_in(value)):
                warnings.warn(
                    f"{type(self).__name__}.{name} holds blocks that are not its children, so "
                    "their parameters are neither trained nor saved. Put them in a Sequential, or "
                    "call register_child on each.",
                    ModtrainWarning,
                    stacklevel=3,
                )


def _blocks_in(value: Any) -> Iterator[Block]:
    if isinstance(value, Block):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _blocks_in(each)


def _as_weight(param: Parameter) -> Weight:
    role = (
        "trained" if param.grad_req != "null" else "fixed" if param._differentiable else "auxiliary"
    )
    return Weight(param.name, param.shape, role, as_tensor(param.list_data()[0]).itemsize)  # type: ignore[arg-type]
