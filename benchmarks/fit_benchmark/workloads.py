"""What is trained, and for how long."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

RATE, MOMENTUM = 0.01, 0.9

# The width, the number of blocks and the first stride of each stage.
RESNET20_STAGES = ((16, 3, 1), (32, 3, 2), (64, 3, 2))
RESNET50_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))

_SHORT_RUNS, _LONGER = (5, 20, 100, 500), (20, 100, 500, 2500)

Weights = dict[str, np.ndarray]
"""In PyTorch's order and shapes, under names such as `Conv_0.weight`."""


@dataclass(frozen=True)
class Workload:
    name: str
    network: str
    """Its name in `symbols`, `torch_networks` and `flax_networks`, or else in its `package`."""
    shape: tuple[int, ...]
    batch_size: int
    batches: int
    """How many different ones there are. Each stretch of steps goes round them from the first."""
    round_steps: int
    checked_step: int = 24
    """After which the losses are compared."""
    short_runs: tuple[int, ...] = _SHORT_RUNS
    precision: str = "float32"
    rate: float = RATE
    package: str | None = None
    vocabulary: int = 0
    """Set if the samples are rows of tokens."""

    @property
    def title(self) -> str:
        return self.name if self.precision == "float32" else f"{self.name}, {self.precision}"

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """A noisy pattern for each of ten classes, so that there is something to learn."""
        rng, rows = np.random.default_rng(0), self.batch_size * self.batches
        if self.vocabulary:
            # Each token follows from the one before it, and the first hundred are the most common.
            tokens = np.minimum(rng.geometric(0.01, (rows, *self.shape)), self.vocabulary - 2)
            return tokens, tokens + 1
        labels = rng.integers(10, size=rows)
        patterns = rng.standard_normal((10, *self.shape), dtype=np.float32)
        if len(self.shape) == 3:
            # A network that ends in global pooling is slow to see anything but a tint.
            patterns += rng.standard_normal((10, self.shape[0], 1, 1), dtype=np.float32)
        data = rng.standard_normal((rows, *self.shape), dtype=np.float32)
        data += 0.2 * patterns[labels]
        return data, labels

    def tiny(self) -> "Workload":
        """Enough to see that everything runs."""
        return replace(
            self,
            shape=tuple(min(side, 64) for side in self.shape) if self.shape[1:] else self.shape,
            batch_size=8,
            batches=2,
            round_steps=2,
            checked_step=4,
            short_runs=(2, 4),
        )


@dataclass(frozen=True)
class Job:
    """All that a contender is told. The arrays are in files, which take only NumPy to read."""

    workload: Workload
    gpu: bool
    folder: Path

    def write(self, weights: Weights) -> None:
        np.savez(self.folder / "weights.npz", **weights)  # type: ignore[arg-type]
        np.savez(self.folder / "samples.npz", *self.workload.samples())

    def first_weights(self) -> Weights:
        with np.load(self.folder / "weights.npz") as arrays:
            return dict(arrays)

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        with np.load(self.folder / "samples.npz") as arrays:
            data, labels = arrays.values()
        return data, labels


# Rounds start after the checked step, by which `compile="auto"` has made its last choice.
ON_CPU = {
    "mlp": Workload(
        "MLP",
        "mlp",
        (784,),
        64,
        batches=200,
        round_steps=200,
        short_runs=_LONGER,
    ),
    "lenet": Workload("LeNet", "lenet", (1, 28, 28), 64, batches=40, round_steps=40),
    "resnet20": Workload(
        "ResNet-20", "resnet20", (3, 32, 32), 128, batches=3, round_steps=3, short_runs=(5, 20, 60)
    ),
    "resnet50": Workload(
        "ResNet-50", "resnet50", (3, 224, 224), 32, batches=2, round_steps=2, short_runs=(5, 20)
    ),
}


def _published(name: str, package: str, network: str, **changes: Any) -> Workload:
    usual = Workload(name, network, (3, 112, 112), 32, batches=2, round_steps=2, package=package)
    return replace(usual, **changes)


PUBLISHED = {
    "tv-resnet18": _published("torchvision ResNet-18", "torchvision", "resnet18"),
    "tv-resnet50": _published("torchvision ResNet-50", "torchvision", "resnet50"),
    # At the usual rate, rounding soon takes two runs of this or EfficientNet far apart.
    "mobilenetv2": _published("torchvision MobileNetV2", "torchvision", "mobilenet_v2", rate=1e-3),
    "timm-resnet18": _published("timm ResNet-18", "timm", "resnet18"),
    "vit-tiny": _published("timm ViT-tiny", "timm", "vit_tiny_patch16_224"),
    "efficientnet": _published("timm EfficientNet-B0", "timm", "efficientnet_b0", rate=1e-3),
    "convnext": _published("timm ConvNeXt-atto", "timm", "convnext_atto"),
    "gpt2": _published(
        "transformers GPT-2", "transformers", "gpt2", shape=(128,), batch_size=8, vocabulary=8192
    ),
}
ON_CPU |= PUBLISHED

_FULL_SIZE: dict[str, Any] = {"shape": (3, 224, 224), "batch_size": 256, "round_steps": 20}


def _in_bfloat16(name: str, /, **changes: Any) -> Workload:
    return replace(ON_CPU[name], precision="bfloat16", short_runs=_SHORT_RUNS, **changes)


# Rounds are longer, as each is a call of `fit`, which ends by copying the weights to the host.
ON_GPU = {
    "mlp": replace(ON_CPU["mlp"], batches=1000, round_steps=1000),
    "lenet": replace(ON_CPU["lenet"], batches=500, round_steps=500),
    "resnet20": _in_bfloat16("resnet20", batches=200, round_steps=200),
    "resnet50": _in_bfloat16("resnet50", **_FULL_SIZE),
    "tv-resnet50": _in_bfloat16("tv-resnet50", **_FULL_SIZE),
    "vit-b": _in_bfloat16(
        "vit-tiny", **_FULL_SIZE, name="timm ViT-B", network="vit_base_patch16_224"
    ),
}
