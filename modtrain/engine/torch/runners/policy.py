"""When a shape is compiled, and when it is captured: as CUDA graphs, or as a CPU graph.

Only shapes and step counts decide, never the clock, so a seeded run repeats.
"""

import math
from typing import NamedTuple

# A shape has to run this many times in a row. An epoch's last batch never does.
_STREAK = 3

# Compiling fuses element-wise work, so it gains in proportion to the activations. A step needs the
# first figure of them to gain at all, and a run the second before the gain is worth the wait.
_WORTH_COMPILING = {"cpu": (1e7, 2e11), "cuda": (1e7, 2e12)}

# Up to this many activations, a CPU graph gains by the overhead that it saves.
_SMALL = 4e6

# A larger step gains only by modtrain's kernels, which have to write this share of its values.
_SHARE_OF_KERNELS = 0.15

# They cost a pass to trace, and seconds to build the first time. So they wait for this many
# steps, and this many activations in all.
_WORTH_KERNELS = (8, 5e7)

# A graph without them is made only if it will serve for this many steps.
_REPAYS_TRACING = 40

# A model whose settings change again within this many steps is not worth capturing anew.
_SETTLED = 20

# A graph may add this share to the memory of a model's own loop, or else this many bytes. Gaps in
# its arena and the kernels' scratch space come on top.
_EXTRA_MEMORY = (0.05, 32e6)

# How many activations the graphs of one model's buckets may keep on a device.
BUCKET_ACTIVATIONS = 3.2e7


class Speedups(NamedTuple):
    """What the policy has chosen for a step."""

    compiled: bool = False
    captured: bool = False
    with_kernels: bool = False


class Policy:
    """Counts the steps of one shape, in training or in inference.

    The `usual` shape is the one that the module was bound to. `kernels` says if ours may serve it.
    """

    def __init__(
        self, compile: bool | str, on_gpu: bool, activations: int, usual: bool, kernels: bool
    ) -> None:
        self._compile, self._on_gpu = compile, on_gpu
        self._steps = 0
        self._streak = _STREAK if usual and compile is True else 0
        self._compiled = False
        self._captured: bool | None = False  # None once that has been given up.
        self._chosen = Speedups()
        self._invalidated_at = -math.inf
        self._compile_at = self._capture_at = self._kernels_at = math.inf
        if compile is False:
            return
        per_step, in_all = _WORTH_COMPILING["cuda" if on_gpu else "cpu"]
        if compile is True:
            self._compile_at = 0
        elif activations >= per_step:
            self._compile_at = in_all / activations
        if on_gpu:
            self._capture_at = 0
        elif compile == "auto":
            if kernels:
                steps, in_all = _WORTH_KERNELS
                self._kernels_at = max(steps, in_all / max(activations, 1))
            is_early = is_worth_replaying(activations) and self._kernels_at > _REPAYS_TRACING
            self._capture_at = 0 if is_early else self._kernels_at

    def count_step(self) -> Speedups | None:
        """Count a step that is about to run, and give its speed-ups if they are new."""
        self._steps = steps = self._steps + 1
        self._streak += 1
        if self._streak >= _STREAK:
            self._compiled |= steps >= self._compile_at
            if self._captured is False:
                self._captured = steps >= self._capture_at
        captured = bool(self._captured)
        speedups = (self._compiled, captured, captured and steps >= self._kernels_at)
        if speedups == self._chosen:
            return None
        self._chosen = Speedups(*speedups)
        return self._chosen

    def explain(self, used: Speedups) -> str:
        """Why no more has been chosen for a step that has these speed-ups."""
        if self._captured is None:
            return "the model's settings keep changing"
        due, streak = [], _STREAK - self._streak
        if not self._chosen.captured:
            due.append((max(self._capture_at - self._steps, streak), "is captured"))
        if is_cpu_graph := used.captured and not self._on_gpu:
            if not self._chosen.with_kernels:
                due.append((self._kernels_at - self._steps, "gets the CPU kernels"))
        elif not self._chosen.compiled:
            due.append((max(self._compile_at - self._steps, streak), "is compiled"))
        steps, what = min(due, default=(math.inf, ""))
        if steps < math.inf:
            count = max(math.ceil(steps), 1)
            return f"the step {what} after {count:,} more batch{'es' * (count > 1)} of this shape"
        if self._on_gpu or self._chosen.with_kernels:
            return ""
        if self._compile is True:
            return "compile=True rules out CPU graphs, which are often faster"
        if is_cpu_graph:
            return "the CPU kernels need float32, Linux with AVX2, and a model without buckets"
        return "" if self._chosen.captured else "the step is too large to gain from a CPU graph"

    def state_dict(self) -> tuple[int, int, bool, bool | None]:
        return self._steps, self._streak, self._compiled, self._captured

    def load_state_dict(
        self, steps: int, streak: int, compiled: bool, captured: bool | None = False
    ) -> None:
        """Count on from another run's `state_dict`, and have its speed-ups from the next step."""
        self._steps, self._streak = steps, max(streak, self._streak)
        self._compiled = compiled and self._compile_at < math.inf
        self._captured = captured and self._capture_at <= steps

    def invalidate(self) -> None:
        """The model has changed, so that its step has to be captured again."""
        if self._chosen.captured:
            if self._steps - self._invalidated_at < _SETTLED:
                self._captured = None
            self._invalidated_at, self._chosen = self._steps, Speedups(self._chosen.compiled)

    def interrupt(self) -> None:
        """Another shape has run."""
        self._streak = 0


def is_worth_replaying(activations: int, share_of_kernels: float = 0) -> bool:
    return activations <= _SMALL or share_of_kernels >= _SHARE_OF_KERNELS


def is_worth_its_memory(activation_bytes: int, gradient_bytes: int) -> bool:
    """A graph keeps both, where autograd frees the activations as the gradients come."""
    share, least = _EXTRA_MEMORY
    # About half of what a forward pass computes is kept for the backward pass.
    extra, larger = sorted((activation_bytes / 2, gradient_bytes))
    weights = gradient_bytes
    return extra <= max(least, share * (weights + larger))
