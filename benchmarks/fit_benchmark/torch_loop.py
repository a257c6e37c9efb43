"""The loop that one would write in PyTorch."""

import torch

from . import torch_networks
from .trainer import Trainer, going_round
from .workloads import MOMENTUM, RATE, Job, Weights


class TorchTrainer(Trainer):
    def __init__(self, job: Job, rate: float, layout: torch.memory_format) -> None:
        super().__init__(job, rate)
        self.device = "cuda" if job.gpu else "cpu"
        network = getattr(torch_networks, self.workload.network)()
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
        return torch.nn.functional.cross_entropy(scores.float(), y), (scores.argmax(1) == y).sum()


class TorchLoop(TorchTrainer):
    """With the best ordinary settings: channels-last, fused SGD, and no wait for the GPU."""

    def __init__(self, job: Job, rate: float = RATE, compile: bool = False) -> None:
        super().__init__(job, rate, torch.channels_last)
        torch.backends.cudnn.benchmark = True
        self._optimizer = torch.optim.SGD(self.network.parameters(), rate, MOMENTUM, fused=True)
        self._forward = self.loss_and_hits
        if (precision := self.workload.precision) != "float32":
            self._forward = torch.autocast(self.device, getattr(torch, precision))(self._forward)
        if compile:
            # That mode runs the forward and the backward pass as CUDA graphs.
            mode = "reduce-overhead" if job.gpu else "default"
            self._forward = torch.compile(self._forward, mode=mode, fullgraph=True, dynamic=False)

    def train(self, steps: int) -> float:
        correct = torch.zeros((), dtype=torch.int64, device=self.device)
        for x, y in going_round(self.batches, steps):
            self._optimizer.zero_grad()
            loss, hits = self._forward(x, y)
            correct += hits
            loss.backward()
            self._optimizer.step()
        return correct.item() / (steps * self.workload.batch_size)
