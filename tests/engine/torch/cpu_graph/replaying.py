"""Functions of tensors, run from a CPU graph and by autograd in float64."""

import shutil

import pytest
import torch

from modtrain.engine.torch.cpu_graph.graph import trace, views
from modtrain.engine.torch.cpu_graph.kernels import build
from modtrain.engine.torch.cpu_graph.kernels.fusion import with_kernels
from modtrain.engine.torch.cpu_graph.runner import CpuGraphRunner
from modtrain.engine.torch.runners.eager import EagerRunner
from modtrain.symbol.lowering import Program

KERNEL_MARKS = [
    pytest.mark.once,
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
    pytest.mark.skipif(
        not (build.is_supported() and shutil.which("g++")), reason="needs Linux, AVX2 and g++"
    ),
]


def channels_last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


class Replayed:
    """`function`, traced on ones. It returns a tuple, which is differentiated by `varied`."""

    def __init__(self, function, varied, fixed=()):
        self.function, self.varied, self.fixed = function, varied, fixed
        self.held = [torch.ones_like(tensor) for tensor in (*varied, *fixed)]
        self.grads = [torch.full_like(tensor, torch.nan) for tensor in varied]
        names = [str(index) for index in range(len(self.held))]
        wants = (True,) * len(function(*self.held))
        program = Program(tuple(names), lambda *x: (function(*x), (), (), ()), (), wants, 0, 0)
        step = EagerRunner(
            program,
            program.function,
            dict(zip(names, self.held, strict=True)),
            dict(zip(names, self.grads, strict=False)),
            dict.fromkeys(names, "write"),
            torch.device("cpu"),
            torch.float32,
        )
        self.graph = with_kernels(trace(step))
        self.step = CpuGraphRunner(step, self.graph)
        self.names = [name for name, _ in self.step.forward_calls + self.step.backward_calls]

    def passes_over(self, like):
        """The names of the calls that read or write an array as large as this."""
        calls = zip(self.graph.forward + self.graph.backward, self.names, strict=False)
        return [
            name
            for call, name in calls
            if any(
                view.block.size >= like.nbytes
                for view in views((call.args, call.kwargs, call.results))
            )
        ]

    def check(self, tolerance=1e-5, exact=torch.float64):
        """Outputs, gradients and what is written to `fixed`, relative to each array's largest."""
        copies = [tensor.to(exact, copy=True) for tensor in (*self.varied, *self.fixed)]
        leaves = [tensor.requires_grad_() for tensor in copies[: len(self.varied)]]
        outputs = self.function(*copies)
        seeds = [torch.randn(output.shape) for output in outputs]
        roots = [(out * seed).sum() for out, seed in zip(outputs, seeds, strict=True)]
        grads = torch.autograd.grad(sum(roots), leaves)
        expected = [*outputs, *grads, *copies]
        # Twice, as a replay must not build on what the one before it left.
        for _ in range(2):
            torch._foreach_copy_(self.held, [*self.varied, *self.fixed])
            outputs = self.step.forward()
            self.step.backward(seeds)
            for ours, theirs in zip([*outputs, *self.grads, *self.held], expected, strict=True):
                bound = tolerance * float(theirs.detach().nan_to_num().abs().max())
                torch.testing.assert_close(
                    ours.to(exact), theirs, rtol=0, atol=bound, equal_nan=True
                )
        return self
