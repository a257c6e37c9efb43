"""What is trained, and for how long."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

RATE, MOMENTUM = 0.01, 0.9

# The width, the number of blocks and the first stride of each stage.
RESNET20_STAGES = ((16, 3, 1), (32, 3, 2), (64, 3, 2))
RESNET50_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))

Weights = dict[str, np.ndarray]
"""In PyTorch's order and shapes, under names such as `Conv_0.weight`."""


@dataclass(frozen=True)
class Workload:
    name: str
    network: str
    """Its name in `symbols`, `torch_networks` and `flax_networks`."""
    shape: tuple[int, ...]
    batch_size: int
    batches: int
    """How many different ones there are. Each stretch of steps goes round them from the first."""
    round_steps: int
    checked_step: int
    """After which the losses are compared."""
    tolerance: float
    """Of that comparison; see `referee.check`."""
    short_runs: tuple[int, ...]
    settling_steps: int = 0
    """More warm-up, where `compile="auto"` makes its last choice after the checked step."""
    precision: str = "float32"

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """A noisy pattern for each of ten classes, so that there is something to learn."""
        rng, rows = np.random.default_rng(0), self.batch_size * self.batches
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
            settling_steps=0,
        )


@dataclass(frozen=True)
class Job:
    """All that a contender is told. The arrays are in files, which take only NumPy to read."""

    workload: Workload
    gpu: bool
    folder: Path

    def write(self, weights: Weights) -> None:
        np.savez(self.folder / "weights.npz", **weights)
        np.savez(self.folder / "samples.npz", *self.workload.samples())

    def first_weights(self) -> Weights:
        with np.load(self.folder / "weights.npz") as arrays:
            return dict(arrays)

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        with np.load(self.folder / "samples.npz") as arrays:
            data, labels = arrays.values()
        return data, labels


# Each checked step lies well past the one at which `compile="auto"` turns to its own CPU kernels.
ON_CPU = {
    "mlp": Workload(
        "MLP",
        "mlp",
        shape=(784,),
        batch_size=64,
        batches=200,
        round_steps=200,
        checked_step=800,
        tolerance=0.01,
        short_runs=(20, 100, 500, 2000),
    ),
    "lenet": Workload(
        "LeNet",
        "lenet",
        shape=(1, 28, 28),
        batch_size=64,
        batches=40,
        round_steps=40,
        checked_step=60,
        tolerance=0.01,
        short_runs=(5, 20, 100, 500),
    ),
    "resnet20": Workload(
        "ResNet-20",
        "resnet20",
        shape=(3, 32, 32),
        batch_size=128,
        batches=3,
        round_steps=3,
        checked_step=20,
        tolerance=0.01,
        short_runs=(5, 20, 60),
    ),
    "resnet50": Workload(
        "ResNet-50",
        "resnet50",
        shape=(3, 224, 224),
        batch_size=32,
        batches=2,
        round_steps=2,
        checked_step=20,
        tolerance=0.01,
        short_runs=(5, 20),
    ),
}

# Rounds are longer, as each is a call of `fit`, which ends by copying the weights to the host.
ON_GPU = {
    "mlp": replace(ON_CPU["mlp"], batches=1000, round_steps=1000),
    "lenet": replace(ON_CPU["lenet"], batches=500, round_steps=500),
    "resnet20": replace(
        ON_CPU["resnet20"],
        round_steps=200,
        tolerance=0.1,
        short_runs=(5, 20, 100, 500),
        settling_steps=200,
        precision="bfloat16",
    ),
    "resnet50": replace(
        ON_CPU["resnet50"],
        batch_size=256,
        round_steps=50,
        tolerance=0.1,
        short_runs=(5, 20, 100, 500),
        settling_steps=400,
        precision="bfloat16",
    ),
}
