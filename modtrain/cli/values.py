"""Checks on the values of options, and on the paths that a command is about to write."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Sequence


def number_between(kind: type, low: float, high: float) -> Callable[[str], float]:
    """An argparse type for an int or a float in a closed range."""

    def parse(text: str) -> float:
        if not low <= (number := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, but is {text}")
        return number

    parse.__name__ = kind.__name__  # argparse names the type in its own error.
    return parse


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"[(\[]?[1-9]\d*([,x] ?[1-9]\d*)*,?[)\]]?", sizes):
        raise argparse.ArgumentTypeError(f"expected the like of data=1,3,224,224, but got '{text}'")
    return name or "data", tuple(map(int, re.findall(r"\d+", sizes)))


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a run's folder, for its best or else its latest; a .safetensors; or MXNet's PREFIX",
    )
    parser.add_argument(
        "--raw", action="store_true", help="take the weights themselves, and not their average"
    )


def check_outputs(outputs: Sequence[str], inputs: Iterable[str], *, may_replace: bool) -> None:
    """Refuse, before any work is done, to write where that would fail or destroy something."""
    if len({os.path.realpath(output) for output in outputs}) < len(outputs):
        raise ValueError(f"two of the outputs are one file: {', '.join(outputs)}")
    for output in outputs:
        if not os.path.isdir(folder := os.path.dirname(output) or "."):
            raise ValueError(f"cannot write '{output}': there is no folder '{folder}'")
        if os.path.exists(output) and not os.path.isfile(output):
            raise ValueError(f"cannot write '{output}': it exists, and is not a file")
    if not (existing := {_identity(path): path for path in outputs if os.path.exists(path)}):
        return
    for path in filter(os.path.exists, inputs):
        if clash := existing.get(_identity(path)):
            raise ValueError(f"'{clash}' is one of the inputs: choose another name for the output")
    if not may_replace:
        raise ValueError(f"'{next(iter(existing.values()))}' exists: add --force to replace it")


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
