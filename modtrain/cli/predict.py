"""Write the likeliest classes of each image in a folder as CSV.

The images are prepared as those were on which the model was validated.
"""

import argparse
import csv
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._files import atomic_write
from ..checkpoint.saved_model import SavedModel, read_model
from ..context import cpu, gpu, num_gpus, torch_device
from ..errors import MissingDependencyError, ParameterError, ShapeError
from ..export import to_torch
from ..io import ImageFolderIter
from ..io.images import class_names
from ..io.images.datasets import unlabelled_folder
from ..ndarray.interop import as_tensor
from .values import add_checkpoint, check_outputs, named_shape, number_between

_GIVE_PROBABILITIES = ("SoftmaxOutput", "SoftmaxActivation", "softmax", "LogisticRegressionOutput")

# What a spreadsheet would take for a formula; or for a number, a date or a truth value.
_NOT_TEXT = re.compile(r"\s*[=+\-@'].*|[\t\r].*|\.?\d[\d\s.,:/%e+-]*|true|false", re.I | re.S)
_SHOWN_AS_WRITTEN = re.compile(r"0|[1-9]\d{0,10}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    add, count = parser.add_argument, number_between(int, 1, 2**20)
    add("folder", metavar="FOLDER", help="the images, at any depth; or one image")
    add("-o", "--output", metavar="CSV", help="the file to write (default: standard output)")
    add("--model", metavar="NAME", help="timm's name for the model, unless that is a symbol")
    add("--top", type=count, default=5, metavar="K", help="how many classes (default: 5)")
    add("--classes", metavar="TXT", help="their names, one a line (default: the checkpoint's)")
    add("--batch-size", type=count, default=32, metavar="N", help="(default: 32)")
    add("--on-error", choices=("raise", "skip"), default="raise", help="what a bad image does")
    add("--force", action="store_true", help="replace the output if it exists")
    add = parser.add_argument_group("in the place of what the checkpoint says").add_argument
    add("--image-shape", type=lambda text: named_shape(text)[1], metavar="C,H,W")
    add("--resize", type=count, metavar="PIXELS", help="the shorter side, before the centre is cut")
    add("--rgb-mean", type=_colour, metavar="R,G,B", help="taken off pixels of 0 to 255")
    add("--rgb-std", type=_colour, metavar="R,G,B", help="then divides them")


def run(arguments: argparse.Namespace) -> int:
    saved = read_model(arguments.checkpoint, averaged=not arguments.raw)
    paths = [arguments.folder]
    if not os.path.isfile(arguments.folder):
        files = unlabelled_folder(arguments.folder)
        paths = list(map(files.given_path, range(len(files))))
    if arguments.output:
        check_outputs([arguments.output], [str(saved.path), *paths], may_replace=arguments.force)
    classes = class_names.read(arguments.classes) if arguments.classes else saved.classes

    settings = _preparation(saved, arguments)
    model = _network(saved, arguments.model, settings["data_shape"])
    context = gpu(0) if num_gpus() else cpu()
    batches = ImageFolderIter(
        paths,
        batch_size=min(arguments.batch_size, len(paths)),
        context=context,
        on_error=arguments.on_error,
        **settings,
    )
    rows = _rows(model.to(torch_device(context)), batches, classes, arguments.top)
    csv.writer(table := io.StringIO(), lineterminator="\n").writerows(rows)
    text = table.getvalue()
    if not arguments.output:
        sys.stdout.write(text)
        return 0
    with atomic_write(arguments.output) as file:
        # Without the mark, Excel reads UTF-8 as a local code page.
        file.write(text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))
    print(f"wrote {arguments.output}: {len(paths) - batches.skipped:,} image(s)")
    return 0


def _preparation(saved: SavedModel, arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of the iterator."""
    settings = dict(saved.description.get("preparation") or {})
    if not settings and not (arguments.image_shape and arguments.rgb_mean and arguments.rgb_std):
        raise ValueError(
            f"'{saved.path}' does not say how its images were prepared, as they did not come from "
            "an image iterator, or went through a transform. Give --image-shape, --rgb-mean and "
            "--rgb-std, and any --resize."
        )
    if arguments.rgb_mean or arguments.rgb_std:
        settings.pop("dtype", None)
    elif arguments.model and settings.get("dtype") == "uint8":
        raise ValueError(
            f"the model of '{saved.path}' took bytes, so it normalised them itself, which timm's "
            "do not. Give its --rgb-mean and --rgb-std."
        )
    if arguments.rgb_std:
        settings.pop("scale", None)
    for kind, values in (("mean", arguments.rgb_mean), ("std", arguments.rgb_std)):
        settings |= {f"{kind}_{c}": value for c, value in zip("rgb", values or (), strict=False)}
    given = {"data_shape": arguments.image_shape, "resize": arguments.resize}
    return settings | {name: value for name, value in given.items() if value}


def _network(saved: SavedModel, name: str | None, shape: Sequence[int]) -> nn.Module:
    """It gives a probability for each class."""
    if (symbol := saved.symbol) is None:
        if name is None:
            raise ValueError(f"'{saved.path}' holds no symbol: name its timm model, with --model")
        return nn.Sequential(_timm_model(saved, name, shape), nn.Softmax(1)).eval()
    if name is not None:
        raise ValueError(f"'{saved.path}' holds its own graph: leave --model out")
    network = to_torch(symbol[0], saved.arg | saved.aux)
    head = symbol._heads[0].node.op
    is_normalised = head is not None and head.name in _GIVE_PROBABILITIES
    return nn.Sequential(network, nn.Identity() if is_normalised else nn.Softmax(1)).eval()


def _timm_model(saved: SavedModel, name: str, shape: Sequence[int]) -> nn.Module:
    try:
        import timm
    except ImportError as error:
        raise MissingDependencyError(f"--model needs timm ({error}): pip install timm") from error
    if not timm.is_model(name):
        raise ValueError(f"timm has no model '{name}'; timm.list_models() names those that it has")
    config, weights = timm.get_pretrained_cfg(name), saved.state_dict()
    options: dict[str, Any] = {"in_chans": shape[0]}
    if config and config.fixed_input_size:
        options["img_size"] = tuple(shape[1:])
    heads = config and config.classifier
    if (head := f"{heads[0] if isinstance(heads, tuple) else heads}.weight") in weights:
        options["num_classes"] = len(weights[head])
    model = timm.create_model(name, **options)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise ParameterError(f"'{saved.path}' is not of timm's {name}: {cause}") from None
    return model


@torch.inference_mode()
def _rows(
    model: nn.Module, batches: ImageFolderIter, classes: Sequence[str] | None, top: int
) -> Iterator[list[str]]:
    for number, batch in enumerate(batches):
        samples = len(batch.paths) - batch.pad
        shares = model(as_tensor(batch.data[0]).float())[:samples].flatten(1)
        if classes and len(classes) > shares.shape[1]:
            raise ShapeError(f"there are {len(classes)} classes, but {shares.shape[1]} outputs")
        ranks = range(1, min(top, shares.shape[1]) + 1)
        if number == 0:
            yield ["file", *(f"{kind}_{n}" for n in ranks for kind in ("class", "probability"))]
        best = (each.tolist() for each in shares.topk(len(ranks)))
        for path, values, labels in zip(batch.paths, *best, strict=False):
            row = [_as_text(path)]
            for value, label in zip(values, labels, strict=True):
                name = classes[label] if classes and label < len(classes) else str(label)
                row += [_as_text(name), f"{value:.6f}"]
            yield row


def _as_text(name: str) -> str:
    """After an apostrophe, if a spreadsheet would run it or change it."""
    is_at_risk = _NOT_TEXT.fullmatch(name) and not _SHOWN_AS_WRITTEN.fullmatch(name)
    return f"'{name}" if is_at_risk else name


def _colour(text: str) -> list[float]:
    """Red, green and blue, or one number for all."""
    try:
        values = [float(each) for each in text.split(",")]
    except ValueError:
        values = []
    if len(values) not in (1, 3):
        raise argparse.ArgumentTypeError(f"expected one number or three, but got '{text}'")
    return values * (3 // len(values))
