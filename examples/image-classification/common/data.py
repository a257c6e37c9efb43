"""The images of a run: from record files, image folders, MNIST-format files or noise."""

import logging
import math
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import modtrain as mx

from . import augmentation, devices, mnist
from .cli import COUNT, SWITCH, Parser, UsageError, blame, flag, list_of, number


class Images(NamedTuple):
    """This worker's batches. `count`, an epoch's images, and `batch_size` cover all workers."""

    batches: Any
    count: int
    batch_size: int
    shape: tuple[int, ...]
    classes: list[str] | None = None


def add_flags(parser: Parser) -> None:
    """The flags that scoring and training share."""
    parser.set_defaults(rank=0, num_workers=1)
    add = parser.add_argument_group("data").add_argument
    add("--data-val", help="the validation images: a .rec file, a folder per class, or a .lst")
    add("--data-val-idx", help="that .rec's index; by default the .idx beside it, if any")
    add("--data-dir", type=Path, help="instead, a folder of MNIST-format files, plain or .gz")
    add("--batch-size", type=COUNT, default=128, help="a batch, over all devices of a process")
    add("--image-shape", "--image_shape", type=_shape, help="the input: channels,height,width")
    add("--resize", type=COUNT, help="first bring each image's shorter side to this length")
    add("--rgb-mean", type=_colour, default="123.68,116.779,103.939", help="taken off each pixel")
    add("--rgb-std", type=_deviations, default="1,1,1", help="then divides each pixel")
    add("--data-nthreads", type=COUNT, default=4, help="the threads that decode, in all")
    add("--disable-dali", "--disable_dali", action="store_true", help="use the native loader")


def add_training_flags(parser: Parser) -> None:
    add = parser.add_argument_group("training data").add_argument
    add("--data-train", help="the training images: a .rec file, a folder per class, or a .lst")
    add("--data-train-idx", help="that .rec's index; by default the .idx beside it, if any")
    add("--benchmark", type=SWITCH, default=0, help="1 trains on noise that is on the devices")
    add(
        "--num-examples",
        type=COUNT,
        help="an epoch's images, for --benchmark and the learning rate; real ones are counted",
    )


def for_training(args: Namespace) -> Images:
    """Shuffled and augmented images."""
    if args.benchmark:
        return _noise(args)
    if args.data_dir:
        return _mnist_files(args, training=True)
    if not args.data_train:
        raise UsageError(
            "there is no data, and none is downloaded. Pass --data-train with a .rec file or an "
            "image folder, --data-dir with a folder of MNIST-format files, or --benchmark 1"
        )
    return _encoded(args, "data_train", training=True)


def for_validation(args: Namespace, classes: list[str] | None = None) -> Images | None:
    """Images cropped at the centre, if there are any. A folder's labels follow `classes`."""
    if args.data_dir:
        return _mnist_files(args, training=False)
    return _encoded(args, "data_val", classes, training=False) if args.data_val else None


def _encoded(
    args: Namespace, name: str, classes: list[str] | None = None, *, training: bool
) -> Images:
    path, idx = Path(getattr(args, name)), getattr(args, f"{name}_idx")
    if not path.exists():
        raise UsageError(
            f"{flag(name)}: there is no '{path}', and nothing is downloaded. "
            "Pass a .rec file, a folder with a folder for each class, or a .lst"
        )
    source: dict[str, Any]
    if path.is_dir() or path.suffix.lower() == ".lst":
        if idx:
            raise UsageError(f"{flag(name)}-idx is for a .rec file, which '{path}' is not")
        native = mx.io.ImageFolderIter
        source = {"root": path, "classes": classes if path.is_dir() else None}
    else:
        native = mx.io.ImageRecordIter
        source = {"path_imgrec": path, "path_imgidx": Path(idx or path.with_suffix(".idx"))}

    settings = source | _settings(args, training)
    with blame(flag(name)):
        part = _opened(args, path, native, settings | _part(args))
        # Parts differ in length, and every worker must derive the same learning rates.
        whole = part if args.num_workers == 1 else native(**settings)
    if not part.provide_label:
        raise UsageError(f"{flag(name)}: '{path}' has no class folders, such as 'cat/1.jpg'")
    batch_size = args.batch_size * args.num_workers
    return Images(part, whole.num_samples, batch_size, args.image_shape, part.classes)


def _opened(
    args: Namespace, path: Path, native: Callable[..., Any], settings: dict[str, Any]
) -> Any:
    """Both loaders take the same arguments. DALI is the first choice."""
    reason = "--disable-dali was given"
    if not args.disable_dali:
        try:
            batches = mx.dali.ImageIter(**settings)
        except (mx.errors.MissingDependencyError, mx.errors.UnsupportedError) as error:
            reason = str(error).partition(". ")[0]
        else:
            count = len(settings["context"])
            logging.info("Reading %s with %d DALI pipeline(s), one per device", path, count)
            return batches
    logging.info("Reading %s with the native loader: %s", path, reason)
    return native(**settings)


def _part(args: Namespace) -> dict[str, int]:
    return {"num_parts": args.num_workers, "part_index": args.rank}


def _settings(args: Namespace, training: bool) -> dict[str, Any]:
    """The arguments of either loader."""
    return {
        "data_shape": args.image_shape,
        "batch_size": args.batch_size,
        "context": devices.contexts(args),
        "preprocess_threads": args.data_nthreads,
        "shuffle": training,
        "seed": args.seed,
        "resize": args.resize or -1,
        **dict(zip(("mean_r", "mean_g", "mean_b"), args.rgb_mean, strict=True)),
        **dict(zip(("std_r", "std_g", "std_b"), args.rgb_std, strict=True)),
        **(augmentation.arguments(args) if training else {}),
    }


def _mnist_files(args: Namespace, *, training: bool) -> Images:
    if others := args.given & {"data_train", "data_train_idx", "data_val", "data_val_idx"}:
        raise UsageError(f"pass --data-dir or {flag(min(others))}, not both")
    if changes := (args.given & {"resize"}) | (augmentation.asked_for(args) if training else set()):
        raise UsageError(
            f"{flag(min(changes))} does not apply to --data-dir, whose images are used as they "
            "are. Pack them with pack_mnist.py, and pass the record files"
        )
    pixels, labels = mnist.read(args.data_dir, "train" if training else "t10k")
    shape = args.image_shape if "image_shape" in args.given else pixels.shape[1:]
    if shape[1:] != pixels.shape[2:]:
        raise UsageError(
            f"--image-shape is {shape}, but the images in '{args.data_dir}' are {pixels.shape[1:]}"
        )
    # Every script scales these files from 0 to 1, so that score.py agrees with all the others.
    mean = args.rgb_mean if "rgb_mean" in args.given else (0, 0, 0)
    std = args.rgb_std if "rgb_std" in args.given else (255, 255, 255)
    mean, std = np.array([mean, std], np.float32)[:, : shape[0], None, None]
    logging.info("Holding %d images from %s in memory, unaugmented", len(labels), args.data_dir)
    part = slice(args.rank, None, args.num_workers)
    data = (pixels[part] - mean) / std
    batches = mx.io.NDArrayIter(data, labels[part], args.batch_size, shuffle=training)
    return Images(batches, len(labels), args.batch_size * args.num_workers, shape)


def _noise(args: Namespace) -> Images:
    if args.num_examples is None or args.num_classes is None:
        raise UsageError("--benchmark 1 needs --num-examples and --num-classes")
    logging.info("Training on noise: no file is read")
    contexts, generator = devices.contexts(args), np.random.default_rng(args.seed)
    labels = generator.integers(args.num_classes, size=args.batch_size)
    shards = []
    for context, part in zip(contexts, np.array_split(labels, len(contexts)), strict=True):
        noise = generator.uniform(-1, 1, (len(part), *args.image_shape))
        shards.append(mx.io.DataBatch([mx.nd.array(noise, context)], [mx.nd.array(part, context)]))
    batch_size = args.batch_size * args.num_workers
    steps = math.ceil(args.num_examples / batch_size)
    return Images([shards] * steps, steps * batch_size, batch_size, args.image_shape)


def _shape(text: str) -> tuple[int, ...]:
    shape = list_of(COUNT)(text)
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ArgumentTypeError(f"expected 1,height,width or 3,height,width, but got {text!r}")
    return shape


def _colour(text: str) -> tuple[float, ...]:
    """Red, green and blue. Grey images take the first."""
    values = list_of(number(float))(text)
    if len(values) not in (1, 3):
        raise ArgumentTypeError(f"expected one number or three, but got {text!r}")
    return values * (3 // len(values))


def _deviations(text: str) -> tuple[float, ...]:
    if min(values := _colour(text)) <= 0:
        raise ArgumentTypeError(f"expected numbers above 0, but got {text!r}")
    return values
