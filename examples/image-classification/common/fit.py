"""A training run, from its flags to its last checkpoint."""

import importlib
import inspect
import logging
import math
import pkgutil
import random
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import symbols

import modtrain as mx

from . import augmentation, checkpoints, data, devices, metrics, schedule, workers
from .checkpoints import Model
from .cli import AMOUNT, COUNT, SWITCH, WHOLE, Parser, UsageError, blame, number

_INITIALIZERS: dict[str, Callable[[], mx.init.Initializer]] = {
    "default": partial(mx.init.Xavier, rnd_type="gaussian", factor_type="in", magnitude=2),
    "xavier": mx.init.Xavier,
    "msra": mx.init.MSRAPrelu,
    "orthogonal": mx.init.Orthogonal,
    "normal": mx.init.Normal,
    "uniform": mx.init.Uniform,
    "one": mx.init.One,
    "zero": mx.init.Zero,
}
# As in MXNet's example. No BatchNorm scales these networks' pixels down, so weights start smaller.
_DEFAULT_INITIALIZERS = {"alexnet": "normal", "vgg": "xavier"}


def make_parser(description: str | None = None, **defaults: Any) -> Parser:
    """A parser of all the flags of a training run, with a script's own `defaults`."""
    parser = Parser(description)
    files = [module.name for module in pkgutil.iter_modules(symbols.__path__)]
    networks = [name for name in files if not name.startswith("_")]

    add = parser.add_argument_group("network").add_argument
    add("--network", choices=networks, help="a file in symbols/")
    add("--num-layers", type=COUNT, help="the depth of resnet, resnext or vgg")
    add("--num-classes", type=COUNT, help="the number of classes")
    add("--initializer", choices=_INITIALIZERS, default="default", help="the first weights")

    add = parser.add_argument_group("training").add_argument
    add("--num-epochs", type=COUNT, default=100, help="the epoch to stop at")
    add("--optimizer", default="sgd", help="a name from mx.optimizer, such as sgd, nag or adam")
    add("--mom", type=AMOUNT, default=0.9, help="the momentum, if the optimizer has one")
    add("--wd", type=AMOUNT, default=0.0001, help="the weight decay")
    add(
        "--seed",
        type=number(int, 0, 2**31),
        help="makes a run repeat; by default a new one, or 0 in several processes",
    )
    add("--test-io", type=SWITCH, default=0, help="1 reads an epoch and logs the speed")

    add = parser.add_argument_group("checkpoints").add_argument
    add("--model-prefix", help="save as PREFIX-symbol.json and PREFIX-0001.params, and so on")
    add("--save-period", type=COUNT, default=1, help="save every so many epochs")
    add("--load-epoch", type=WHOLE, help="go on from the checkpoint with this number")

    for part in (schedule, devices, workers, data, augmentation, metrics):
        part.add_flags(parser)
    data.add_training_flags(parser)
    parser.set_defaults(**defaults)
    return parser


def named_network(args: Namespace, image_shape: tuple[int, ...]) -> Model:
    """The network of --network, with the parameters of --load-epoch if that is given."""
    get_symbol = importlib.import_module(f"symbols.{args.network}").get_symbol
    if "num_layers" in args.given and "num_layers" not in inspect.signature(get_symbol).parameters:
        logging.warning("--num-layers has no effect on --network %s", args.network)
    with blame(f"--network {args.network}"):
        network = get_symbol(
            num_classes=args.num_classes,
            num_layers=args.num_layers,
            image_shape=",".join(map(str, image_shape)),
        )
    with blame(f"--network {args.network} cannot take images of shape {image_shape}"):
        network.infer_shape(data=(1, *image_shape))
    return (
        Model(network, {}, {}) if args.load_epoch is None else resumed(args, image_shape, network)
    )


def resumed(
    args: Namespace, image_shape: tuple[int, ...], network: mx.sym.Symbol | None = None
) -> Model:
    """The checkpoint of --model-prefix and --load-epoch, in `network` or else in its own."""
    if not args.model_prefix:
        raise UsageError("--load-epoch needs --model-prefix, to say which checkpoint")
    if args.load_epoch >= args.num_epochs:
        raise UsageError(
            f"nothing is left to train: --num-epochs {args.num_epochs} counts from the start of "
            f"the first run, so it must be above --load-epoch {args.load_epoch}"
        )
    model = checkpoints.load(args.model_prefix, args.load_epoch)
    if network is not None:
        model = model._replace(network=network)
    checkpoints.check(model, image_shape)
    return model


def train(
    args: Namespace, make_model: Callable[[Namespace, tuple[int, ...]], Model] = named_network
) -> None:
    """Train the model that `make_model` gives for the shape of the images."""
    begin_epoch = args.load_epoch or 0
    kvstore = workers.join(args)
    _seed(args, begin_epoch)
    augmentation.settle(args)
    images = data.for_training(args)
    if args.test_io:
        _time_reading(images, args.disp_batches)
        return

    model = make_model(args, images.shape)
    validation = None if args.benchmark else data.for_validation(args, images.classes)
    devices.module(args, model.network).fit(
        images.batches,
        eval_data=validation.batches if validation else None,
        eval_metric=metrics.create(args),
        kvstore=kvstore,
        optimizer=args.optimizer,
        optimizer_params=_optimizer_params(args, images, begin_epoch),
        initializer=initializer(args),
        arg_params=model.arg_params,
        aux_params=model.aux_params,
        allow_missing=True,
        begin_epoch=begin_epoch,
        num_epoch=args.num_epochs,
        batch_end_callback=mx.callback.Speedometer(images.batch_size, args.disp_batches),
        epoch_end_callback=_saver(args),
    )


def initializer(args: Namespace) -> mx.init.Initializer:
    """That of --initializer, whose default depends on the network."""
    if args.initializer == "default":
        return _INITIALIZERS[_DEFAULT_INITIALIZERS.get(args.network, "default")]()
    return _INITIALIZERS[args.initializer]()


def _seed(args: Namespace, begin_epoch: int) -> None:
    if args.seed is None:
        # Workers that each drew a seed could not be made to repeat with one number.
        args.seed = random.randrange(10**6) if args.num_workers == 1 else 0
    logging.info("The seed is %d", args.seed)
    # Each worker, and a run that goes on, gets shuffles of its own.
    args.seed = ((args.seed + begin_epoch) * args.num_workers + args.rank) % 2**32
    # That is what this warning asks for.
    warnings.filterwarnings("ignore", "begin_epoch is .* DALI", mx.errors.ModtrainWarning)
    mx.random.seed(args.seed)


def _optimizer_params(args: Namespace, images: data.Images, begin_epoch: int) -> dict[str, Any]:
    examples = args.num_examples if "num_examples" in args.given else images.count
    if examples != images.count and not args.benchmark:
        logging.warning(
            "The learning rate follows epochs of --num-examples %d, but an epoch has %d images",
            examples,
            images.count,
        )
    warnings.filterwarnings("ignore", ".*schedule begins at its first step")  # Ours counts on.
    rates = schedule.Schedule(args, math.ceil(examples / images.batch_size), begin_epoch)
    params = {"learning_rate": args.lr, "lr_scheduler": rates, "wd": args.wd}
    with blame("--optimizer"):
        if hasattr(mx.optimizer.create(args.optimizer), "momentum"):
            params["momentum"] = args.mom
    return params


def _saver(args: Namespace) -> Callable[..., None] | None:
    if not args.model_prefix:
        return None
    Path(f"{args.model_prefix}-symbol.json").parent.mkdir(parents=True, exist_ok=True)
    return mx.callback.do_checkpoint(args.model_prefix, args.save_period)


def _time_reading(images: data.Images, period: int) -> None:
    start = since = time.perf_counter()
    samples = logged = 0
    for count, batch in enumerate(images.batches, 1):
        for shard in batch if isinstance(batch, list) else [batch]:
            for array in (*shard.data, *shard.label):
                array.wait_to_read()
            samples += shard.data[0].shape[0] - (shard.pad or 0)
        if count % period == 0:
            now = time.perf_counter()
            logging.info(
                "Batch [%d]\tSpeed: %.2f samples/sec", count, (samples - logged) / (now - since)
            )
            since, logged = now, samples
    speed = samples / (time.perf_counter() - start)
    logging.info("Read %d samples\tSpeed: %.2f samples/sec", samples, speed)
