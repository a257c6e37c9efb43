"""When a shape is compiled, and when it is captured: as CUDA graphs, or as a CPU graph.

Only shapes and step counts decide, never the clock, so a seeded run repeats.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

# A shape has to run this many times in a row. An epoch's last batch never does.
STREAK = 3

# Compiling fuses element-wise work, so it gains in proportion to the activations. A step needs
# this many to gain at all.
_WORTH_COMPILING = 1e7

# It takes about a minute, which a trial of a few steps is spared. On a CPU it serves only where
# there is no graph, and gains little, so it waits for this many activations in all.
_COMPILES_ON_A_GPU_AT = 20
_COMPILES_ON_A_CPU_AFTER = 2e11

# Tracing a user's model takes a second or more, and a CPU's eager step is not slow.
_TRACES_ON_A_CPU_AT = 16

# The CPU kernels cost a pass to trace, and seconds to build the first time. So they wait for this
# many steps, and this many activations in all; but a step of some size waits no longer than this.
_WORTH_KERNELS = (8, 5e7)
_KERNELS_AT_THE_LATEST = (24, 2e4)

# A graph without them is made only if they are this many steps' activations away.
_REPAYS_TRACING = 40

# A model that changes is captured again at once, the first time. After that its last graph must
# have served for this many steps, or it runs eagerly for as long. That grows fourfold each time.
_FIRST_PATIENCE = 20

# A graph that has served for this many steps has repaid all that.
_SETTLED = 1000

# How many activations the graphs of one model's buckets may keep on a device.
BUCKET_ACTIVATIONS = 3.2e7

_NO_KERNELS = "the CPU kernels need Linux with AVX2, and no float16 or buckets"


class Speedups(NamedTuple):
    """What the policy has chosen for a step."""

    compiled: bool = False
    captured: bool = False
    with_kernels: bool = False


@dataclass(frozen=True)
class _Backoff:
    """Keeps a model that changes, or cannot be traced, from being traced at every step."""

    patience: int = 0
    paused_until: int = 0
    graph: str | None = None
    """The fingerprint of the one in use."""
    graph_since: int = 0
    cause: str = ""
    """That of the pause."""

    def paused(self, step: int, cause: str) -> "_Backoff":
        steps = self.patience or _FIRST_PATIENCE
        return _Backoff(4 * steps, step + steps, cause=cause)

    def after_a_change(self, step: int) -> "_Backoff":
        if (served := step - self.graph_since) >= _SETTLED:
            return _Backoff()
        if served < self.patience:
            return self.paused(step, "the model's settings keep changing")
        return _Backoff(4 * self.patience or _FIRST_PATIENCE)


class Policy:
    """Counts the steps of one shape, in training or in inference.

    The `usual` shape is the one that the module was bound to. `kernels` says if ours may serve it,
    and `is_traced` if it is a user's Python.
    """

    def __init__(
        self,
        compile: bool | str,
        on_gpu: bool,
        activations: int,
        usual: bool,
        kernels: bool,
        is_traced: bool = False,
    ) -> None:
        self._compile, self._on_gpu = compile, on_gpu
        self._steps = 0
        self._streak = STREAK if usual and compile is True else 0
        self._compiled = self._captured = False
        self._backoff = _Backoff()
        self.chosen = Speedups()
        self._compile_at = self._capture_at = self._kernels_at = math.inf
        if compile is False:
            return
        if compile is True:
            self._compile_at = 0
        elif activations >= _WORTH_COMPILING:
            on_cpu = _COMPILES_ON_A_CPU_AFTER / activations
            self._compile_at = _COMPILES_ON_A_GPU_AT if on_gpu else on_cpu
        if on_gpu:
            self._capture_at = 0
        elif compile == "auto":
            capture_at, kernels_at = _cpu_schedule(activations)
            earliest = _TRACES_ON_A_CPU_AT if is_traced else 0
            self._capture_at = max(capture_at, earliest)
            self._kernels_at = max(kernels_at, earliest) if kernels else math.inf

    def count_step(self) -> Speedups | None:
        """Count a step that is about to run, and give its speed-ups if they are new."""
        self._steps = steps = self._steps + 1
        self._streak += 1
        if self._streak >= STREAK:
            self._compiled |= steps >= self._compile_at
            self._captured |= steps >= self._capture_at and steps >= self._backoff.paused_until
        speedups = (self._compiled, self._captured, self._captured and steps >= self._kernels_at)
        if speedups == self.chosen:
            return None
        self.chosen = Speedups(*speedups)
        return self.chosen

    def interrupt(self) -> None:
        """Another shape has run."""
        self._streak = 0

    @property
    def had_graph(self) -> bool:
        """Whether the last step ran a graph of a user's model, in this run or in one it resumes."""
        return self._backoff.graph is not None

    def note_graph(self, fingerprint: str) -> bool:
        """The model has been traced. Tells whether that graph may run."""
        if self._backoff.graph not in (None, fingerprint):
            self.invalidate()  # It has changed since the checkpoint.
        if self._captured and self._backoff.graph is None:
            self._backoff = replace(self._backoff, graph=fingerprint, graph_since=self._steps)
        return self._captured

    def invalidate(self) -> None:
        """The model has changed, so that its graph no longer holds."""
        self._back_off(self._backoff.after_a_change(self._steps))

    def refuse(self, cause: str) -> None:
        """The model cannot be traced as it is now."""
        if self.had_graph:
            self.invalidate()
        if self._captured:
            self._back_off(self._backoff.paused(self._steps, cause))

    def explain(self, used: Speedups) -> str:
        """Why no more has been chosen for a step that has these speed-ups."""
        if self._steps < self._backoff.paused_until:
            return self._backoff.cause
        due, streak = [], STREAK - self._streak
        if not self.chosen.captured:
            due.append((max(self._capture_at - self._steps, streak), "is captured"))
        if is_cpu_graph := used.captured and not self._on_gpu:
            if not self.chosen.with_kernels:
                due.append((self._kernels_at - self._steps, "gets the CPU kernels"))
        elif not self.chosen.compiled:
            due.append((max(self._compile_at - self._steps, streak), "is compiled"))
        steps, what = min(due, default=(math.inf, ""))
        if steps < math.inf:
            count = max(math.ceil(steps), 1)
            return f"the step {what} after {count:,} more batch{'es' * (count > 1)} of this shape"
        if self._on_gpu or self.chosen.with_kernels:
            return ""
        if self._compile is True:
            return "compile=True rules out CPU graphs, which are often faster"
        return _NO_KERNELS if is_cpu_graph else ""

    def state_dict(self) -> tuple[Any, ...]:
        return self._steps, self._streak, self._compiled, self._captured, astuple(self._backoff)

    def load_state_dict(
        self,
        steps: int,
        streak: int,
        compiled: bool,
        captured: bool | None = False,
        backoff: Sequence[Any] = (),
    ) -> None:
        """Count on from another run's `state_dict`, and have its speed-ups from the next step."""
        self._steps, self._streak, self._backoff = (
            steps,
            max(streak, self._streak),
            _Backoff(*backoff),
        )
        self._compiled = compiled and self._compile_at < math.inf
        self._captured = bool(captured) and self._capture_at <= steps

    def _back_off(self, backoff: _Backoff) -> None:
        self._backoff = backoff
        if self._steps < backoff.paused_until:
            self._captured, self.chosen = False, Speedups(self.chosen.compiled)


def _cpu_schedule(activations: int) -> tuple[float, float]:
    """The steps at which it is captured, and at which it gets the kernels."""
    (earliest, in_all), (latest, least) = _WORTH_KERNELS, _KERNELS_AT_THE_LATEST
    repaid_at = max(earliest, in_all / max(activations, 1))
    kernels_at = min(repaid_at, latest) if activations >= least else repaid_at
    return 0 if repaid_at > _REPAYS_TRACING else kernels_at, kernels_at
