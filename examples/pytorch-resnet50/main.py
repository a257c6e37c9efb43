"""Train a ResNet on DATA/train, and validate it on DATA/val. Each has a folder for each class."""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from resnet import ARCHITECTURES, ResNet

import modtrain as mx


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("--arch", choices=ARCHITECTURES, default="resnet50", help="the network")
    add("--width", type=int, default=64, help="the channels of its first layer")
    add("--pretrained", metavar="WEIGHTS", help="start from these, with a new last layer")
    add("--evaluate", metavar="WEIGHTS", help="score these, and do not train")
    add("--checkpoints", type=Path, default="checkpoints", help="the folder for them and the log")
    add("--resume", action="store_true", help="go on from the latest checkpoint, if there is one")

    add("--epochs", type=int, default=90, help="in all, with those before a --resume")
    add("--batch-size", type=int, default=256, help="of one process")
    add("--lr", type=float, default=0.1, help="the peak rate, for 256 images a step")
    add("--momentum", type=float, default=0.9, help="of SGD")
    add("--weight-decay", type=float, default=1e-4, help="on all parameters")
    add("--label-smoothing", type=float, default=0.1, help="of the cross-entropy")
    add("--precision", default="float32", help="or, for mixed precision, bfloat16 or float16")
    add("--seed", type=int, default=0, help="of the weights and the augmentation")

    add("--disable_dali", "--disable-dali", action="store_true", help="use the native loader")
    add("--workers", type=int, default=4, help="the threads that decode")
    add("--crop-size", type=int, default=224, help="the side of the network's input")
    add("--resize", type=int, help="validation's shorter side; None is 8/7 of --crop-size")
    add("--min-area", type=float, default=0.08, help="the least of an image in a random crop")

    args = parser.parse_args(argv)
    args.resize = args.resize or args.crop_size * 8 // 7
    if not 0 < args.crop_size <= args.resize:
        parser.error("--crop-size must be from 1 to --resize")
    if not 0 < args.min_area <= 1:
        parser.error("--min-area must be above 0, and at most 1")
    return args


def batches(folder: Path, args: argparse.Namespace, *, training: bool, **settings: Any) -> Any:
    """This process's share of the images, as bytes."""
    loader = mx.io.ImageFolderIter if args.disable_dali else mx.dali.ImageIter
    augmentation = {
        "shuffle": True,
        "random_resized_crop": True,
        "min_random_area": args.min_area,
        "min_aspect_ratio": 3 / 4,
        "max_aspect_ratio": 4 / 3,
        "rand_mirror": True,
    }
    try:
        return loader(
            folder,
            (3, args.crop_size, args.crop_size),
            args.batch_size,
            context=args.device,
            dtype="uint8",
            num_parts=args.world_size,
            part_index=args.rank,
            seed=args.seed,
            preprocess_threads=max(args.workers, 1),
            **(augmentation if training else {"resize": args.resize}) | settings,
        )
    except mx.errors.MissingDependencyError as error:
        raise SystemExit(f"{error} Or pass --disable_dali.") from None


def load(module: mx.mod.Module, weights: str, *, drop_last_layer: bool) -> None:
    """Take `weights` from a file, or from the Hugging Face model of that name."""
    if weights.endswith((".pth", ".pt")):
        state = torch.load(weights, map_location="cpu", weights_only=True)
        module.set_params(state, None, drop_last_layer=drop_last_layer)
        return
    if not (weights.endswith((".safetensors", ".params")) or os.path.isfile(weights)):
        from huggingface_hub import hf_hub_download

        weights = hf_hub_download(weights, "model.safetensors")
    module.load_params(weights, drop_last_layer=drop_last_layer)


def sgd_settings(args: argparse.Namespace, num_images: int) -> dict:
    """The rate grows with the batch. It warms up for a twentieth of the run, then falls to 0."""
    batch = args.batch_size * args.world_size
    steps, rate = args.epochs * math.ceil(num_images / batch), args.lr * batch / 256
    return {
        "learning_rate": rate,
        "lr_scheduler": mx.lr_scheduler.CosineScheduler(steps, rate, warmup_steps=steps // 20),
        "momentum": args.momentum,
        "wd": args.weight_decay,
    }


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    # torchrun starts one process for each device, and sets these variables.
    store = mx.kv.create("dist_sync" if "WORLD_SIZE" in os.environ else "local")
    args.rank, args.world_size = store.rank, store.num_workers
    args.device = mx.gpu(int(os.environ.get("LOCAL_RANK", 0))) if mx.num_gpus() else mx.cpu()
    mx.random.seed(args.seed * args.world_size + args.rank)

    train_data = batches(args.data / "train", args, training=True)
    classes = train_data.classes
    val_data = batches(args.data / "val", args, training=False, classes=classes)
    accuracy = mx.metric.Accuracy()
    metrics = ["loss", accuracy, mx.metric.TopKAccuracy(5)]

    module = mx.mod.Module(
        ResNet(args.arch, len(classes), args.width),
        loss="cross_entropy",
        label_smoothing=args.label_smoothing,
        precision=args.precision,
        context=args.device,
    )
    shape = (args.batch_size, 3, args.crop_size, args.crop_size)
    module.bind([mx.io.DataDesc("data", shape, "uint8")], [("softmax_label", shape[:1])])

    if args.evaluate:
        load(module, args.evaluate, drop_last_layer=False)
        scores = module.score(val_data, metrics, across_workers=True)
        if args.rank == 0:
            figures = (f"{name}={value:.4f}" for name, value in scores)
            print(f"{accuracy.num_inst} images:", *figures)
        return

    if args.pretrained:
        load(module, args.pretrained, drop_last_layer=True)
    # Parts differ in length, and all processes need the same schedule.
    images = mx.io.ImageFolderIter(args.data / "train", (3, 1, 1), 1).num_samples
    module.fit(
        train_data,
        val_data,
        metrics,
        kvstore=store,
        optimizer="sgd",
        optimizer_params=sgd_settings(args, images),
        num_epoch=args.epochs,
        callbacks=[
            mx.callback.Checkpoint(args.checkpoints, keep=2, best="accuracy", resume=args.resume),
            mx.callback.CSVLogger(args.checkpoints / "log.csv"),
            mx.callback.ProgressBar(),
        ],
    )


if __name__ == "__main__":
    main()
