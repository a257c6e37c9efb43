"""The pipeline of one device. Importing this module needs DALI."""

from typing import Any

import numpy as np
from nvidia.dali import fn, math, pipeline_def, types
from nvidia.dali.auto_aug import augmentations
from nvidia.dali.auto_aug.core import select

from ...io.images.geometry import AREA, CUBIC, LANCZOS, NEAREST
from ...io.images.normaliser import Normaliser
from ...io.images.rand_augment import ADJUSTMENTS, ENHANCEMENT, ENHANCEMENTS, FILL, FULL_MAGNITUDE
from .inputs import SampleInputs

_METHODS = {NEAREST: types.INTERP_NN, CUBIC: types.INTERP_CUBIC, LANCZOS: types.INTERP_LANCZOS3}
_TYPES = {np.float32: types.FLOAT, np.float16: types.FLOAT16, np.uint8: types.UINT8}

# From the least signed magnitude to the greatest.
_RANGES = {
    **dict.fromkeys(ENHANCEMENTS, (-ENHANCEMENT, ENHANCEMENT)),
    "posterize": (12, 4),
    "solarize": (512, 0),
}


# With a queue of one, each `schedule_run` takes one batch of inputs, whatever has gone before.
@pipeline_def(enable_conditionals=True, prefetch_queue_depth=1)
def images(inputs: SampleInputs, normaliser: Normaliser, names: list[str], decoder: str) -> Any:
    """NHWC images, from the `Inputs` that are fed under these names."""
    given = {name: fn.external_source(name=name) for name in names}
    pixels = _decoded(inputs, given, decoder)
    if inputs.has_canvas:
        pixels = _on_canvas(inputs, given, pixels)
    window = {"roi_start": given["start"], "roi_end": given["end"], "size": inputs.size}
    pixels = fn.flip(_resized(inputs, given, pixels, window), horizontal=given["mirror"])
    if not inputs.transform.colour.is_neutral:
        pixels = _recoloured(inputs, given, pixels)
    if inputs.transform.policy.count:
        pixels = _rand_augmented(inputs, given, pixels)
    mean, factor = normaliser.constants
    return fn.crop_mirror_normalize(
        pixels,
        mean=mean.tolist(),
        std=(1 / factor).tolist(),
        dtype=_TYPES[normaliser.dtype],
        output_layout="HWC",
    )


def _decoded(inputs: SampleInputs, given: dict[str, Any], decoder: str) -> Any:
    settings = {"device": decoder, "output_type": types.GRAY if inputs.channels == 1 else types.RGB}
    if inputs.decodes_window:
        window = {"start": given["corner"], "shape": given["extent"], "axis_names": "HW"}
        return fn.decoders.image_slice(given["file"], **window, **settings)
    return fn.decoders.image(given["file"], **settings)


def _resized(inputs: SampleInputs, given: dict[str, Any], pixels: Any, to: dict[str, Any]) -> Any:
    """Smoothed where the native loader would have decoded the image at a reduced size."""
    method = inputs.transform.geometry.inter_method
    settings = {"interp_type": _METHODS.get(method, types.INTERP_LINEAR), **to}
    if given["smooths"]:
        pixels = fn.resize(pixels, antialias=True, **settings)
    else:
        pixels = fn.resize(pixels, antialias=method == AREA, **settings)
    return pixels


def _on_canvas(inputs: SampleInputs, given: dict[str, Any], pixels: Any) -> Any:
    geometry = inputs.transform.geometry
    if "resized" in given:
        pixels = _resized(inputs, given, pixels, {"size": given["resized"]})
    if "warp" in given:
        pixels = fn.warp_affine(
            pixels,
            matrix=given["warp"],
            size=given["warped"],
            inverse_map=False,
            fill_value=geometry.fill_value,
            interp_type=types.INTERP_NN
            if geometry.inter_method == NEAREST
            else types.INTERP_LINEAR,
        )
    if "padded" in given:
        pixels = fn.slice(
            pixels,
            start=[-geometry.pad] * 2,
            shape=given["padded"],
            axis_names="HW",
            out_of_bounds_policy="pad",
            fill_values=geometry.fill_value,
        )
    return pixels


def _recoloured(inputs: SampleInputs, given: dict[str, Any], pixels: Any) -> Any:
    """In one order, where the native loader draws one. That matters only to what is clipped."""
    if "brightness" in given:
        pixels = _as_bytes(pixels * given["brightness"])
    if "contrast" in given:
        mean = fn.reductions.mean(_grey(inputs, pixels))
        pixels = _as_bytes(mean + (pixels - mean) * given["contrast"])
    if "saturation" in given:
        grey = fn.cast(_grey(inputs, pixels), dtype=types.FLOAT)
        pixels = _as_bytes(grey + (pixels - grey) * given["saturation"])
    if "noise" in given:
        pixels = _as_bytes(pixels + given["noise"])
    return pixels


def _grey(inputs: SampleInputs, pixels: Any) -> Any:
    """As BGR, though the pixels are RGB, since MXNet has it so."""
    if inputs.channels == 1:
        return pixels
    blue_first = fn.reshape(pixels, layout="HWC")
    return fn.color_space_conversion(blue_first, image_type=types.BGR, output_type=types.GRAY)


def _as_bytes(values: Any) -> Any:
    return fn.reshape(fn.cast(math.clamp(values, 0, 255), dtype=types.UINT8), layout="HWC")


def _rand_augmented(inputs: SampleInputs, given: dict[str, Any], pixels: Any) -> Any:
    adjustments = [_adjustment(name) for name in ADJUSTMENTS]
    if inputs.channels == 1:  # DALI's operators take colour.
        pixels = fn.color_space_conversion(pixels, image_type=types.GRAY, output_type=types.RGB)
    for number in range(inputs.transform.policy.count):
        pixels = select(
            adjustments,
            given[f"adjustment{number}"],
            data=fn.warp_affine(pixels, matrix=given[f"warp{number}"], fill_value=FILL),
            magnitude_bin=given[f"bin{number}"],
            num_magnitude_bins=2 * FULL_MAGNITUDE + 1,
        )
    return pixels[:, :, :1] if inputs.channels == 1 else pixels


def _adjustment(name: str) -> Any:
    own = getattr(augmentations, name)
    if name not in _RANGES:
        return own
    return own.augmentation(mag_range=_RANGES[name], randomly_negate=False)
