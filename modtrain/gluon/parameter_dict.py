"""Parameters by name, and loading them from a file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import initializer, ndarray
from .._files import StrPath
from ..context import Context
from ..errors import FormatError, ParameterError
from ..ndarray import NDArray
from ..ops.dtypes import as_dtype
from .parameter import DEFAULT_INITIALIZER, Constant, Parameter


class ParameterDict(Mapping[str, Parameter]):
    """Parameters under their full names, in the order in which they were made.

    `get` puts `prefix` before a name, and takes a parameter from `shared` rather than make one.
    """

    def __init__(self, prefix: str = "", shared: ParameterDict | None = None) -> None:
        self._prefix, self._shared = prefix, shared
        self._params: dict[str, Parameter] = {}

    @property
    def prefix(self) -> str:
        """What `get` puts before a name."""
        return self._prefix

    def __getitem__(self, name: str) -> Parameter:
        return self._params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __bool__(self) -> bool:
        return True  # Scripts write `params or ...` of one that is yet to be filled.

    def __repr__(self) -> str:
        lines = "\n".join(f"  {param!r}" for param in self.values())
        return f"{self._prefix} (\n{lines}\n)".lstrip()

    def get(self, name: str, **kwargs: Any) -> Parameter:  # type: ignore[override]
        """The parameter `prefix + name`. It is made from `kwargs`, or else has to fit them."""
        if (param := self._find(name)) is None:
            self._params[self._prefix + name] = param = Parameter(self._prefix + name, **kwargs)
            return param
        for key, wanted in kwargs.items():
            own = getattr(param, key, None)
            if wanted is None or (own is None and key not in ("init", "shape")):
                continue
            if own is None or key == "shape":
                setattr(param, key, wanted)
            elif as_dtype(own) is not as_dtype(wanted) if key == "dtype" else _differ(own, wanted):
                raise ParameterError(
                    f"parameter '{param.name}' exists with {key}={own!r}, and not {wanted!r}"
                )
        return param

    def get_constant(self, name: str, value: Any = None) -> Parameter:
        """The `Constant` called `prefix + name`. It is made from `value`, or has to equal it."""
        if (param := self._find(name)) is None:
            if value is None:
                raise KeyError(f"there is no constant '{self._prefix + name}': give its value")
            self._params[self._prefix + name] = param = Constant(self._prefix + name, value)
        elif value is not None and not (
            isinstance(param, Constant) and np.array_equal(param.value, ndarray.array(value))
        ):
            raise ParameterError(f"'{param.name}' exists, and is not a constant of this value")
        return param

    def update(self, other: Mapping[str, Parameter]) -> None:
        """Add the parameters of `other`."""
        for name, param in other.items():
            if self._params.get(name, param) is not param:
                raise ParameterError(
                    f"two parameters are called '{name}'. Give their blocks other prefixes, or "
                    "make the blocks within their parent's name_scope()."
                )
        self._params.update(other)

    def initialize(
        self,
        init: Any = DEFAULT_INITIALIZER,
        ctx: Any = None,
        verbose: bool = False,
        force_reinit: bool = False,
    ) -> None:
        """`Parameter.initialize` for each, where `init` serves those without their own."""
        if verbose:
            init = initializer.create(init).set_verbosity(True)
        for param in self.values():
            param.initialize(None, ctx, init, force_reinit)

    def zero_grad(self) -> None:
        """Fill every gradient with zeros."""
        for param in self.values():
            param.zero_grad()

    def reset_ctx(self, ctx: Any) -> None:
        """Move every parameter to this context, or to each of a list."""
        for param in self.values():
            param.reset_ctx(ctx)

    def list_ctx(self) -> list[Context]:
        """The contexts that any parameter is on."""
        return list({context: None for param in self.values() for context in param.list_ctx()})

    def setattr(self, name: str, value: Any) -> None:
        """Set an attribute of every parameter, such as "grad_req" or "lr_mult"."""
        for param in self.values():
            setattr(param, name, value)

    def save(self, filename: StrPath, strip_prefix: str = "") -> None:
        """Write the values under their names, less `strip_prefix`."""
        self._check_prefix(strip_prefix)
        values = {name.removeprefix(strip_prefix): each._reduce() for name, each in self.items()}
        ndarray.save(filename, values)

    def load(
        self,
        filename: StrPath,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """`load_dict` from a file of `save`, of `export` or of a module."""
        options = restore_prefix, filename, cast_dtype, dtype_source
        self.load_dict(read_named(filename), ctx, allow_missing, ignore_extra, *options)

    def load_dict(
        self,
        param_dict: Mapping[str, NDArray],
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        filename: StrPath | None = None,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Take values by name, with `restore_prefix` before each. See `Block.load_parameters`."""
        self._check_prefix(restore_prefix)
        values = {restore_prefix + bare_name(name): array for name, array in param_dict.items()}
        load(self, values, filename, ctx, allow_missing, ignore_extra, cast_dtype, dtype_source)

    def _find(self, name: str) -> Parameter | None:
        name = self._prefix + name
        if name not in self._params and self._shared is not None and name in self._shared:
            self._params[name] = self._shared[name]
        return self._params.get(name)

    def _check_prefix(self, prefix: str) -> None:
        if others := [name for name in self if not name.startswith(prefix)]:
            raise ParameterError(
                f"parameter '{others[0]}' does not start with '{prefix}'. Its block may have been "
                "made outside name_scope(); save_parameters and load_parameters need no prefix."
            )


def bare_name(name: str) -> str:
    """A name in a module's checkpoint, without its "arg:" or "aux:"."""
    return re.sub("^(arg|aux):", "", name)


def read_named(filename: StrPath) -> dict[str, NDArray]:
    values = ndarray.load(filename)
    if values and not isinstance(values, dict):
        raise FormatError(f"'{filename}' holds a list of arrays, and not parameters by name")
    return dict(values)  # type: ignore[arg-type]


def load(
    params: Mapping[str, Parameter],
    values: Mapping[str, NDArray],
    filename: StrPath | None,
    ctx: Any,
    allow_missing: bool,
    ignore_extra: bool,
    cast_dtype: bool,
    dtype_source: str,
) -> None:
    """Give each parameter the value of its name: all of them or, if one does not fit, none."""
    if dtype_source not in ("current", "saved"):
        raise ValueError(f"dtype_source must be 'current' or 'saved', but is {dtype_source!r}")
    source = "the dict" if filename is None else f"'{filename}'"
    found = {params[name]: array for name, array in values.items() if name in params}
    missing = [name for name, param in params.items() if param not in found]
    if missing and not allow_missing:
        raise ParameterError(
            f"{source} has no value for {_some(missing)}. It has {_some(list(values))}. Pass "
            "allow_missing=True to leave such parameters as they are."
        )
    if (extra := [name for name in values if name not in params]) and not ignore_extra:
        raise ParameterError(
            f"{source} has {_some(extra)}, which the block lacks. Pass ignore_extra=True to pass "
            "over such."
        )
    for param, array in found.items():
        param._check_load(array, cast_dtype)
    for param, array in found.items():
        param._load_init(array, ctx, cast_dtype, dtype_source)


def _differ(own: Any, wanted: Any) -> bool:
    """An initializer may be given by its name."""
    if any(isinstance(each, initializer.Initializer) for each in (own, wanted)):
        own, wanted = map(initializer.create, (own, wanted))
    return own != wanted


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")
