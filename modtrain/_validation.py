"""Reading and checking the arguments that several layers share."""

import operator
from typing import Any


def whole_number(name: str, value: Any, minimum: int) -> int:
    """`value` as an int of at least `minimum`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {number}")
    return number


def part_of(count: int, num_parts: int, part_index: int) -> slice:
    """One of `num_parts` runs that cover `count` samples once and differ by at most one."""
    num_parts = whole_number("num_parts", num_parts, 1)
    part_index = whole_number("part_index", part_index, 0)
    if part_index >= num_parts:
        raise ValueError(f"part_index must be below num_parts ({num_parts}), but is {part_index}")
    return slice(count * part_index // num_parts, count * (part_index + 1) // num_parts)


def given(**keywords: Any) -> dict[str, Any]:
    """Those that are not None."""
    return {name: value for name, value in keywords.items() if value is not None}


def as_list(value: Any) -> list[Any]:
    """One item, a list or tuple of them, or None, as a list."""
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
