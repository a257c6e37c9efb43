"""Checking the arguments that modules and executor groups share."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .._validation import whole_number
from ..context import Context, as_context
from ..errors import lacking

_UNSUPPORTED = {
    "group2ctxs": "placing parts of one graph on different devices",
    "compression_params": "gradient compression",
    "sparse_row_id_fn": "sparse storage",
}


def refuse(**given: Any) -> None:
    """Raise for any of these MXNet arguments that is set."""
    for name, value in given.items():
        if value:
            raise lacking(f"{name} is set, but modtrain does not support {_UNSUPPORTED[name]}")


def check_length(num_epoch: int | None, max_steps: int | None) -> None:
    """Refuse a run that has no end."""
    if max_steps is not None:
        whole_number("max_steps", max_steps, 0)
    elif num_epoch is None:
        raise ValueError("fit needs num_epoch, the epoch before which it stops, or max_steps")


def given(**keywords: Any) -> dict[str, Any]:
    """Those that are not None."""
    return {name: value for name, value in keywords.items() if value is not None}


def as_list(value: Any) -> list[Any]:
    """One item, a list or tuple of them, or None, as a list."""
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def as_names(names: Any) -> list[str]:
    """One name, None or any collection of them, such as a dict's keys, as a list."""
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def contexts(context: Any) -> list[Context]:
    """One context or several, as a list of ours."""
    if not (found := [as_context(each) for each in as_list(context)]):
        raise ValueError("a module needs at least one context, such as cpu(0) or gpu(0)")
    return found


def workload(loads: Sequence[float] | None, devices: Sequence[Context]) -> tuple[float, ...]:
    """Each device's share of a batch; equal by default."""
    if loads is None:
        return (1,) * len(devices)
    if len(loads) != len(devices):
        raise ValueError(f"work_load_list has {len(loads)} entries for {len(devices)} device(s)")
    if min(loads) < 0 or not 0 < sum(loads) < math.inf:
        raise ValueError(f"work_load_list needs shares of 0 or more, not all 0, but is {loads}")
    return tuple(loads)


def check_names(names: Collection[str], arg_names: Sequence[str], role: str) -> None:
    """Refuse a name that is not an argument of the symbol."""
    if unknown := [name for name in names if name not in arg_names]:
        likely = [n for n in arg_names if not n.endswith(("_weight", "_bias", "_gamma", "_beta"))]
        raise ValueError(
            f"{role} lists {unknown}, which the symbol does not have. "
            f"Its arguments are {list(arg_names) if 'param' in role else likely}."
        )


def grad_req(
    given: str | Sequence[str] | Mapping[str, str],
    arg_names: Sequence[str],
    trained: Collection[str],
    data: Collection[str],
) -> dict[str, str]:
    """What each argument's gradient is for: "write", "add" or "null".

    Only `trained` parameters and the inputs in `data` can have one.
    """
    if isinstance(given, str):
        wanted = dict.fromkeys(arg_names, given)
    elif isinstance(given, Mapping):
        check_names(given, arg_names, "grad_req, a dict of parameters,")
        wanted = dict.fromkeys(arg_names, "write") | dict(given)
    elif len(given) == len(arg_names):
        wanted = dict(zip(arg_names, given, strict=True))
    else:
        raise ValueError(f"grad_req has {len(given)} entries for the arguments {list(arg_names)}")
    if invalid := set(wanted.values()) - {"write", "add", "null"}:
        raise ValueError(f"grad_req must be 'write', 'add' or 'null', but has {invalid.pop()!r}")
    return {n: req if n in trained or n in data else "null" for n, req in wanted.items()}
