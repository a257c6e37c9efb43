"""A sequence as one array or symbol, or as a list with one for each step."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ... import ndarray, symbol
from ...errors import ShapeError
from ...ndarray import NDArray
from ...symbol import Symbol


def namespace_of(value: Any) -> Any:
    """`mx.sym` or `mx.nd`, for a sequence in either form."""
    first = value[0] if isinstance(value, (list, tuple)) else value
    if not isinstance(first, (NDArray, Symbol)):
        raise TypeError(f"expected NDArrays or Symbols, but got a {type(first).__name__}")
    return symbol if isinstance(first, Symbol) else ndarray


class Steps(NamedTuple):
    """How a sequence of `length` steps is laid out, and how much of each row is `valid`."""

    F: ModuleType
    length: int
    layout: str
    valid: Any

    @property
    def axis(self) -> int:
        return self.layout.index("T")

    def split(self, sequence: Any) -> list[Any]:
        if isinstance(sequence, (list, tuple)):
            steps = list(sequence)
        else:
            count = sequence.shape[self.axis] if isinstance(sequence, NDArray) else self.length
            parts = self.F.split(sequence, axis=self.axis, num_outputs=count, squeeze_axis=True)
            steps = [parts] if count == 1 else list(parts)
        if self.length not in (None, len(steps)):
            raise ShapeError(
                f"{self.length} steps were asked for, but the inputs have {len(steps)}"
            )
        return steps

    def merge(self, sequence: Any) -> Any:
        is_merged = not isinstance(sequence, (list, tuple))
        return sequence if is_merged else self.F.stack(*sequence, axis=self.axis)

    def arranged(self, sequence: Any, merge: bool | None) -> Any:
        """With None, it stays in the form that it has."""
        return (
            sequence if merge is None else self.merge(sequence) if merge else self.split(sequence)
        )

    def masked(self, sequence: Any) -> Any:
        """With zeros past each row's valid length. It is merged if there are any such."""
        if self.valid is None:
            return sequence
        merged = self.merge(sequence)
        return self.F.SequenceMask(merged, self.valid, use_sequence_length=True, axis=self.axis)

    def last(self, steps: Sequence[Any]) -> Any:
        """Each row's value at its last valid step."""
        if self.valid is None:
            return steps[-1]
        return self.F.SequenceLast(self.F.stack(*steps), self.valid, use_sequence_length=True)

    def reversed(self, steps: Sequence[Any]) -> list[Any]:
        """Each row's valid steps in reverse."""
        if self.valid is None:
            return list(steps[::-1])
        turned = self.F.SequenceReverse(self.F.stack(*steps), self.valid, use_sequence_length=True)
        return self._replace(layout="TNC").split(turned)
