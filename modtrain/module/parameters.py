"""Moving parameters between the user's dicts and the devices."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..engine.replica import Replica
from ..errors import ParameterError, ShapeError
from ..ndarray.interop import as_tensor

Values = dict[str, torch.Tensor]


def read(
    replicas: Sequence[Replica], param_names: Sequence[str], aux_names: Sequence[str]
) -> tuple[Values, Values]:
    """Host copies of the first device's parameters, and of the mean of all auxiliary states."""
    first = replicas[0]
    # One transfer for each buffer, not one for each array.
    params = first.params.flat.cpu()
    aux = mean([replica.aux.flat.cpu() for replica in replicas])
    return first.params.copies([params], param_names), first.aux.copies([aux], aux_names)


def mean(flats: Sequence[torch.Tensor]) -> torch.Tensor:
    """The mean of the devices' buffers. Where they agree, rounding does not move the value."""
    stacked = torch.stack(list(flats))
    return stacked[0].where((stacked == stacked[0]).all(0), stacked.mean(0))


def write(replicas: Sequence[Replica], params: Values, aux: Values) -> None:
    """Copy the values to every device, once all are known to fit."""
    for values, held in ((params, replicas[0].params), (aux, replicas[0].aux)):
        for name, value in values.items():
            if value.shape != held[name].shape:
                raise ShapeError(
                    f"'{name}' was given with shape {tuple(value.shape)}, but the model needs "
                    f"{tuple(held[name].shape)}. To fine-tune with a new last layer, pass "
                    "drop_last_layer=True. To start another layer afresh, leave it out and pass "
                    "allow_missing=True."
                )
    # A value may be a live array that an earlier copy would overwrite.
    params, aux = ({name: value.clone() for name, value in v.items()} for v in (params, aux))
    for replica in replicas:
        for values, held in ((params, replica.params), (aux, replica.aux)):
            for name, value in values.items():
                held[name].copy_(value)


def select(given: Mapping[str, Any] | None, names: Sequence[str]) -> Values:
    """Those of `names` that `given` has, as tensors."""
    found = {name: given[name] for name in names if given and name in given}
    return {name: torch.atleast_1d(as_tensor(value)) for name, value in found.items()}


def check_known(given: Mapping[str, Any] | None, names: Collection[str], kind: str) -> None:
    """Refuse a name that the model lacks."""
    if extra := [name for name in given or () if name not in names]:
        raise ParameterError(
            f"the model has no {kind} called {listed(extra)}. Pass allow_extra=True to ignore such."
        )


def listed(names: Sequence[str]) -> str:
    some = ", ".join(f"'{name}'" for name in names[:6])
    return some if len(names) <= 6 else f"{some} and {len(names) - 6} more"
