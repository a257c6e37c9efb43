"""Passing a batch's inputs to a model as its author would: by name where it has those names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..batch.tree import NamedArrays

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Signature:
    """That of a model's `forward`, less the `reserved` parameters, which the engine fills in."""

    def __init__(self, forward: Callable[..., Any], reserved: Sequence[str] = ()) -> None:
        try:
            found = list(inspect.signature(forward).parameters.values())
        except ValueError:  # TorchScript's has none.
            found = []
        found = [each for each in found if each.name not in reserved]
        self._places = [p.name for p in found if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.names = {p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._required = [p.name for p in found if p.name in self._places and p.default is p.empty]
        self._takes_any_place = not found or any(p.kind is p.VAR_POSITIONAL for p in found)
        self._takes_any_name = any(p.kind is p.VAR_KEYWORD for p in found)

    @property
    def only_passes_on(self) -> bool:
        """Whether it is a wrapper's `forward(*args, **kwargs)`."""
        return self._takes_any_place and self._takes_any_name and not self.names

    def for_inputs(self, inputs: Mapping[str, Any]) -> Arguments:
        """Those whose names it lacks take its other parameters, in order."""
        if len(inputs) == 1 and not self._has_any(inputs):
            (value,) = inputs.values()
            if isinstance(value, Mapping) and self._has_all(value):
                return (), value
            if isinstance(value, (list, tuple)) and len(self._required) > 1:
                return value, {}
            return (value,), {}

        keywords = {name: value for name, value in inputs.items() if name in self.names}
        others = [(name, value) for name, value in inputs.items() if name not in keywords]
        positional = []
        for place in self._places:
            if not others:
                break
            positional.append(keywords.pop(place) if place in keywords else others.pop(0)[1])
        if self._takes_any_name and not self._takes_any_place:
            return positional, keywords | dict(others)
        return positional + [value for _, value in others], keywords

    def for_batch(self, batch: Any) -> Arguments:
        """A dict goes as keywords and a tuple by position, unless it takes the batch in one."""
        if isinstance(batch, NamedArrays):
            return self.for_inputs(batch)
        takes_one = len(self._places) == 1 and not self._takes_any_place
        if isinstance(batch, Mapping):
            is_one = len(self._required) == 1 and not self._has_any(batch)
            return ((batch,), {}) if is_one else ((), batch)
        if isinstance(batch, (list, tuple)) and not (takes_one and len(batch) > 1):
            return batch, {}
        return (batch,), {}

    def _has_all(self, keywords: Mapping[str, Any]) -> bool:
        if not self._has_any(keywords) or not all(name in keywords for name in self._required):
            return False
        return self._takes_any_name or all(name in self.names for name in keywords)

    def _has_any(self, keywords: Mapping[str, Any]) -> bool:
        return any(name in self.names for name in keywords)
