"""The augmentation flags, and the arguments of `mx.io.ImageRecordIter` that they stand for."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

from .cli import AMOUNT, SHARE, SWITCH, WHOLE, Parser, UsageError, flag, number


class _Flag(NamedTuple):
    argument: str
    type: Callable[[str], Any]
    neutral: float | None
    help: str


_LEVEL, _SIDE = number(int, 0, 255), number(int, -1)

_FLAGS = {
    "random_crop": _Flag("rand_crop", SWITCH, 0, "1 crops anywhere, not at the centre"),
    "random_mirror": _Flag("rand_mirror", SWITCH, 0, "1 flips half of the images"),
    "pad_size": _Flag("pad", WHOLE, 0, "the border to add before cropping"),
    "random_resized_crop": _Flag("random_resized_crop", SWITCH, 0, "1 resizes a random window"),
    "min_random_area": _Flag("min_random_area", SHARE, 1, "that window's least share of the image"),
    "max_random_area": _Flag("max_random_area", SHARE, 1, "its greatest share"),
    "min_random_aspect_ratio": _Flag("min_aspect_ratio", AMOUNT, None, "the least aspect ratio"),
    "max_random_aspect_ratio": _Flag(
        "max_aspect_ratio", AMOUNT, 0, "the greatest; without a least, the distance from 1"
    ),
    "min_random_scale": _Flag("min_random_scale", AMOUNT, 1, "the least factor to scale by"),
    "max_random_scale": _Flag("max_random_scale", AMOUNT, 1, "the greatest factor"),
    "min_crop_size": _Flag("min_crop_size", _SIDE, -1, "the least side of a square to cut out"),
    "max_crop_size": _Flag("max_crop_size", _SIDE, -1, "its greatest side"),
    "max_random_rotate_angle": _Flag("max_rotate_angle", number(int, 0, 360), 0, "in degrees"),
    "max_random_shear_ratio": _Flag("max_shear_ratio", SHARE, 0, "the greatest shear"),
    "max_random_h": _Flag("random_h", number(int, 0, 180), 0, "the greatest shift in hue"),
    "max_random_s": _Flag("random_s", _LEVEL, 0, "the greatest shift in saturation"),
    "max_random_l": _Flag("random_l", _LEVEL, 0, "the greatest shift in lightness"),
    "brightness": _Flag("brightness", SHARE, 0, "scale brightness by up to 1 +/- this"),
    "contrast": _Flag("contrast", SHARE, 0, "the same for contrast"),
    "saturation": _Flag("saturation", SHARE, 0, "the same for saturation"),
    "pca_noise": _Flag("pca_noise", SHARE, 0, "noise along ImageNet's principal colours"),
}

RESIZED_CROP = {
    "random_resized_crop": 1,
    "min_random_area": 0.08,
    "min_random_aspect_ratio": 3 / 4,
    "max_random_aspect_ratio": 4 / 3,
}
_IMAGENET = RESIZED_CROP | {
    "random_crop": 0,
    "random_mirror": 1,
    "brightness": 0.4,
    "contrast": 0.4,
    "saturation": 0.4,
    "pca_noise": 0.1,
    "rgb_mean": (123.68, 116.779, 103.939),
    "rgb_std": (58.393, 57.12, 57.375),
}
_OTHER_CROPS = (
    "random_crop",
    "min_random_scale",
    "max_random_scale",
    "min_crop_size",
    "max_crop_size",
)
_AREAS = ("min_random_area", "max_random_area")
_ASPECTS = ("min_random_aspect_ratio", "max_random_aspect_ratio")


def add_flags(parser: Parser) -> None:
    add = parser.add_argument_group("augmentation of the training images").add_argument
    for name, each in _FLAGS.items():
        add(flag(name), type=each.type, default=each.neutral, metavar="X", help=each.help)
    add("--fill-value", type=_LEVEL, default=127, metavar="X", help="the grey level of borders")
    add(
        "--use-imagenet-data-augmentation",
        type=SWITCH,
        default=0,
        metavar="X",
        help="1 for random resized crop, mirror, colour jitter, and ImageNet's mean and deviation",
    )


def settle(args: Namespace) -> None:
    """Make the defaults give way to the flags that were typed, and refuse what then conflicts."""
    if args.use_imagenet_data_augmentation:
        vars(args).update({k: v for k, v in _IMAGENET.items() if k not in args.given})

    typed = asked_for(args)
    if "random_resized_crop" in typed:
        _reset_defaults(args, *_OTHER_CROPS)
    elif typed.intersection(_OTHER_CROPS) or not args.random_resized_crop:
        _reset_defaults(args, *RESIZED_CROP)
    if args.given.intersection(_ASPECTS) == {"max_random_aspect_ratio"}:
        _reset_defaults(args, "min_random_aspect_ratio")

    for name in active(args):
        if args.random_resized_crop and name in _OTHER_CROPS:
            raise UsageError(f"pass --random-resized-crop 1 or {flag(name)}, not both")
        if not args.random_resized_crop and name in _AREAS:
            raise UsageError(f"{flag(name)} has no effect without --random-resized-crop 1")
    for names, (low, high) in ((_AREAS, area_range(args)), (_ASPECTS, aspect_range(args))):
        if not 0 < low <= high:
            raise UsageError(
                f"{' and '.join(map(flag, names))} must give a range above 0, "
                f"but give {low:g} to {high:g}"
            )


def active(args: Namespace) -> list[str]:
    """The names of the settings that change an image."""
    return [name for name, each in _FLAGS.items() if getattr(args, name) != each.neutral]


def asked_for(args: Namespace) -> set[str]:
    """Those of them that were typed, and the switch for ImageNet's if it is on."""
    preset = ["use_imagenet_data_augmentation"] if args.use_imagenet_data_augmentation else []
    return args.given.intersection(active(args) + preset)


def arguments(args: Namespace) -> dict[str, Any]:
    """The settings, as the loaders take them."""
    chosen = {_FLAGS[name].argument: getattr(args, name) for name in active(args)}
    return chosen | {"fill_value": args.fill_value}


def area_range(args: Namespace) -> tuple[float, float]:
    return args.min_random_area, args.max_random_area


def aspect_range(args: Namespace) -> tuple[float, float]:
    low, high = args.min_random_aspect_ratio, args.max_random_aspect_ratio
    return (1 - high, 1 + high) if low is None else (low, high)


def _reset_defaults(args: Namespace, *names: str) -> None:
    vars(args).update({name: _FLAGS[name].neutral for name in names if name not in args.given})
