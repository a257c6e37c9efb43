"""The loop that one would write in PyTorch."""

import torch

from . import torch_networks
from .trainer import Trainer, going_round
from .workloads import MOMENTUM, Job, Weights


class TorchTrainer(Trainer):
    def __init__(self, job: Job, rate: float | None, layout: torch.memory_format) -> None:
        super().__init__(job, rate)
        self.device = "cuda" if job.gpu else "cpu"
        network = torch_networks.build(self.workload)
        torch_networks.with_weights(network, job.first_weights())
        self.network = network.to(self.device, memory_format=layout)
        data, labels = map(torch.from_numpy, job.samples())
        if data.ndim == 4:
            data = data.to(memory_format=layout)
        pieces = (each.to(self.device).split(self.workload.batch_size) for each in (data, labels))
        self.batches = list(zip(*pieces, strict=True))

    def weights(self) -> Weights:
        return torch_networks.weights_of(self.network)

    def loss_and_hits(self, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores = self.network(x)
        return torch_networks.cross_entropy(scores, y), (scores.argmax(-1) == y).sum()


class TorchLoop(TorchTrainer):
    """With the best ordinary settings: channels-last, fused SGD, and no wait for the GPU."""

    def __init__(self, job: Job, rate: float | None = None, compile: str | None = None) -> None:
        super().__init__(job, rate, torch.channels_last)
        torch.backends.cudnn.benchmark = True
        self._optimizer = torch.optim.SGD(
            self.network.parameters(), self.rate, MOMENTUM, fused=True
        )
        self._correct = torch.zeros((), dtype=torch.int64, device=self.device)
        self._forward = self.loss_and_hits
        if (precision := self.workload.precision) != "float32":
            self._forward = torch.autocast(self.device, getattr(torch, precision))(self._forward)
        if compile:
            self._forward = torch.compile(
                self._forward, mode=compile, fullgraph=True, dynamic=False
            )

    def train(self, steps: int) -> float:
        self._correct.zero_()
        for x, y in going_round(self.batches, steps):
            self._step(x, y)
        return self._correct.item() / (steps * y.numel())

    def _step(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self._optimizer.zero_grad()
        loss, hits = self._forward(x, y)
        self._correct += hits
        loss.backward()
        self._optimizer.step()


class CapturedLoop(TorchLoop):
    """Compiled, with the whole step in one CUDA graph: the update, at a fixed rate, included."""

    _EAGER_STEPS = 3

    def __init__(self, job: Job, rate: float | None = None) -> None:
        super().__init__(job, rate, compile="default")
        self._batch = [torch.empty_like(each) for each in self.batches[0]]
        self._graph, self._stream, self._steps = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0

    def _step(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self._batch[0].copy_(x)
        self._batch[1].copy_(y)
        self._steps += 1
        if self._steps <= self._EAGER_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                super()._step(*self._batch)
            torch.cuda.synchronize()
            return
        if self._steps == self._EAGER_STEPS + 1:
            with torch.cuda.graph(self._graph, stream=self._stream):
                super()._step(*self._batch)
        self._graph.replay()


class InferenceLoop(TorchTrainer):
    """It predicts, and gives the norm of its outputs in the place of an accuracy."""

    def __init__(self, job: Job) -> None:
        super().__init__(job, None, torch.channels_last)
        self.network.eval()

    def train(self, steps: int) -> float:
        precision = getattr(torch, self.workload.precision)
        casting = torch.autocast(self.device, precision, enabled=precision is not torch.float32)
        with torch.inference_mode(), casting:
            outputs = [self.network(x) for x, _ in going_round(self.batches, steps)]
        return torch.cat(outputs).float().norm().item()
