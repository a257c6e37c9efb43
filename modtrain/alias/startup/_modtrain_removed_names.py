"""Names that Python and NumPy have removed since MXNet's scripts were written, put back.

A module gets them when the script imports it, so that nothing is imported earlier than it was.
"""

import collections.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_NUMPY_NAMES = {
    "Inf": "inf",
    "Infinity": "inf",
    "NaN": "nan",
    "PINF": "inf",
    "alltrue": "all",
    "bool8": "bool_",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "infty": "inf",
    "int0": "intp",
    "mat": "asmatrix",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "string_": "bytes_",
    "trapz": "trapezoid",
    "unicode_": "str_",
}


def _in_numpy(np: Any) -> dict[str, Any]:
    from_text = np.fromstring

    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        if sep:
            return from_text(string, dtype, count, sep=sep)
        return np.frombuffer(
            string.encode() if isinstance(string, str) else string, dtype, count
        ).copy()

    np.fromstring = fromstring
    return {
        **{kind.__name__: kind for kind in (bool, int, float, complex, object, str)},
        **{old: vars(np)[new] for old, new in _NUMPY_NAMES.items() if new in vars(np)},
        "long": int,
        "unicode": str,
        "NINF": -np.inf,
        "asscalar": lambda array: array.item(),
        "asfarray": lambda values, dtype=float: np.asarray(values, dtype),
        "in1d": lambda values, *args, **kwargs: np.isin(np.ravel(values), *args, **kwargs),
    }


def _in_inspect(inspect: Any) -> dict[str, Any]:
    spec = collections.namedtuple("ArgSpec", "args varargs keywords defaults")  # type: ignore[name-match]
    return {"getargspec": lambda function: spec(*inspect.getfullargspec(function)[:4])}


_REMOVED: dict[str, Callable[[Any], dict[str, Any]]] = {
    "collections": lambda _: {n: getattr(collections.abc, n) for n in collections.abc.__all__},
    "fractions": lambda fractions: {"gcd": fractions.math.gcd},
    "inspect": _in_inspect,
    "numpy": _in_numpy,
    "time": lambda time: {"clock": time.process_time},
}


def _restore(module: Any) -> None:
    for name, value in _REMOVED[module.__name__](module).items():
        vars(module).setdefault(name, value)


class _AfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _REMOVED else None
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _restore(module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install() -> None:
    __import__("time")  # It is built in, where no finder on the path would see it.
    for name in _REMOVED.keys() & sys.modules.keys():
        _restore(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport())
