"""How an iterator's images are prepared, less all that is random. A checkpoint keeps this."""

from dataclasses import fields
from typing import Any

import numpy as np

from .augment import ImageTransform
from .geometry import AT_RANDOM
from .normaliser import Normaliser

# A model that has seen random windows is shown this share of the shorter side, by custom.
_CENTRE_SHARE = 0.875


def preparation(transform: Any, normaliser: Normaliser) -> dict[str, Any] | None:
    """The arguments with which `ImageFolderIter` gives new images as the model knows them."""
    if not isinstance(transform, ImageTransform):
        return None
    geometry = transform.geometry
    settings = _changed(geometry, "resize", "pad", "fill_value", "rotate", "mirror", "inter_method")
    if geometry.inter_method == AT_RANDOM:
        del settings["inter_method"]
    if geometry.draws_windows:
        settings["resize"] = round(max(geometry.size) / _CENTRE_SHARE)
    elif geometry.max_crop_size != -1:
        settings |= dict.fromkeys(("min_crop_size", "max_crop_size"), int(geometry.max_crop_size))
    if transform.reduced_decode is not None:
        settings["reduced_decode"] = bool(transform.reduced_decode)
    values = [f"{kind}_{channel}" for kind in ("mean", "std") for channel in "rgba"]
    return {
        "data_shape": [normaliser.channels, *geometry.size],
        "dtype": np.dtype(normaliser.dtype).name,
        **settings,
        **_changed(normaliser, *values, "scale"),
    }


def _changed(stage: Any, *names: str) -> dict[str, Any]:
    """Those of these fields that are not at their defaults, as plain numbers."""
    defaults = {each.name: each.default for each in fields(stage)}
    values = {name: np.asarray(getattr(stage, name)).item() for name in names}
    return {name: value for name, value in values.items() if value != defaults[name]}
