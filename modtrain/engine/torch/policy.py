"""When a shape is compiled, and when it is captured: as CUDA graphs, or as tapes on the CPU.

Only shapes and step counts decide, never the clock, so a seeded run repeats.
"""

import math
from typing import NamedTuple

import torch

# A shape has to run this many times in a row. An epoch's last batch never does.
_STREAK = 3

# Compiling fuses element-wise work, so it gains in proportion to the activations. A step needs the
# first figure of them to gain at all, and a run the second before the gain is worth the wait.
_WORTH_COMPILING = {"cpu": (1e7, 2e11), "cuda": (1e7, 2e12)}

# Up to this many activations, a tape gains by the overhead that it saves.
_SMALL = 4e6

# A larger step gains only by modtrain's kernels, which have to write this share of its values.
_SHARE_OF_KERNELS = 0.15

# They cost a pass to record, and seconds to build the first time. So they wait for this many
# steps, and this many activations in all.
_WORTH_KERNELS = (8, 5e7)

# A tape without them is made only if it will serve for this many steps.
_REPAYS_RECORDING = 40

# A model whose settings change again within this many steps is not worth capturing anew.
_SETTLED = 20

# How many activations the tapes of one model's buckets may keep on a device.
RECORDED_IN_ALL = 3.2e7


class Work(NamedTuple):
    """What is known of a step before it runs."""

    device: torch.device
    activations: int
    usual: bool
    """Whether this is the shape that the module was bound to."""
    has_kernels: bool


class Form(NamedTuple):
    """What a step has earned."""

    compiled: bool = False
    captured: bool = False
    with_kernels: bool = False


class Policy:
    """Counts the steps of one shape, in training or in inference."""

    def __init__(self, compile: bool | str, work: Work) -> None:
        device, activations, usual, has_kernels = work
        self._steps = 0
        self._streak = _STREAK if usual and compile is True else 0
        self._compiled = False
        self._captured: bool | None = False  # None once that has been given up.
        self._taken = Form()
        self._outdated_at = -math.inf
        self._compile_at = self._capture_at = self._kernels_at = math.inf
        if compile is False:
            return
        per_step, in_all = _WORTH_COMPILING[device.type]
        if compile is True:
            self._compile_at = 0
        elif activations >= per_step:
            self._compile_at = in_all / activations
        if device.type == "cuda":
            self._capture_at = 0
        elif compile == "auto":
            if has_kernels:
                steps, in_all = _WORTH_KERNELS
                self._kernels_at = max(steps, in_all / max(activations, 1))
            is_early = is_worth_replaying(activations) and self._kernels_at > _REPAYS_RECORDING
            self._capture_at = 0 if is_early else self._kernels_at

    def count_step(self) -> Form | None:
        """Count a step that is about to run, and give its form if that is not the last one's."""
        self._steps = steps = self._steps + 1
        self._streak += 1
        if self._streak >= _STREAK:
            self._compiled |= steps >= self._compile_at
            if self._captured is False:
                self._captured = steps >= self._capture_at
        captured = bool(self._captured)
        form = (self._compiled, captured, captured and steps >= self._kernels_at)
        if form == self._taken:
            return None
        self._taken = Form(*form)
        return self._taken

    def progress(self) -> tuple[int, int, bool, bool | None]:
        return self._steps, self._streak, self._compiled, self._captured

    def resume(
        self, steps: int, streak: int, compiled: bool, captured: bool | None = False
    ) -> None:
        """Count on from another run's `progress`, and take its form from the next step."""
        self._steps, self._streak = steps, max(streak, self._streak)
        self._compiled = compiled and self._compile_at < math.inf
        self._captured = captured and self._capture_at <= steps

    def outdate(self) -> None:
        """The model has changed, so that its step has to be captured again."""
        if self._taken.captured:
            if self._steps - self._outdated_at < _SETTLED:
                self._captured = None
            self._outdated_at, self._taken = self._steps, Form(self._taken.compiled)

    def interrupt(self) -> None:
        """Another shape has run."""
        self._streak = 0


def is_worth_replaying(activations: int, share_of_kernels: float = 0) -> bool:
    return activations <= _SMALL or share_of_kernels >= _SHARE_OF_KERNELS
