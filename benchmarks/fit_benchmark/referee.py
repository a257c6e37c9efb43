"""Gives all contenders the same start, and tells whether they did the same work."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from . import torch_networks
from .results import Entry
from .workloads import Job, Weights, Workload

_JUDGED_VALUES = 2_000_000

# In float32 the libraries agree within 0.1%, and a rate that is 5% too high is off by over 1%.
_TOLERANCES = {"float32": 0.01, "bfloat16": 0.1}


@contextmanager
def prepared(workload: Workload, gpu: bool) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        job = Job(workload, gpu, Path(folder))
        job.write(torch_networks.weights_of(torch_networks.build(workload)))
        yield job


@torch.no_grad()
def loss(job: Job, weights: Weights) -> float:
    """The cross-entropy on the first samples, in float32 and with their own batch statistics.

    It is worked out here, so that it is the same sum for all, and costs them no time or memory.
    """
    data, labels = map(torch.from_numpy, job.samples())
    rows = max(_JUDGED_VALUES // (data[0].numel() * (job.workload.vocabulary or 1)), 2)
    network = torch_networks.build(job.workload)
    scores = torch_networks.with_weights(network, weights)(data[:rows])
    return torch_networks.cross_entropy(scores, labels[:rows]).item()


def check(job: Job, ours: Entry, peers: list[Entry]) -> None:
    """Exit unless each peer has our loss and our running accuracy.

    For the loss, the tolerance is a share of how far it has fallen, or of what is left if that is
    less. So neither a run that has hardly begun nor one that has converged passes unseen.
    """
    assert ours.loss is not None
    workload, at_first = job.workload, loss(job, job.first_weights())
    tolerance = _TOLERANCES[workload.precision]
    allowed = tolerance * min(at_first - ours.loss, ours.loss)
    # However few samples there are, rounding may tip a couple of them.
    allowed_accuracy = tolerance + 2 / (workload.checked_step * workload.batch_size)
    for peer in peers:
        assert peer.loss is not None
        lead = f"{workload.name}: '{ours.name}' and '{peer.name}' did not do the same work."
        if not abs(peer.loss - ours.loss) < allowed:
            raise SystemExit(
                f"{lead} In {workload.checked_step} steps they took the loss from {at_first:.4g} "
                f"to {ours.loss:.4g} and {peer.loss:.4g}. It has to fall, and may differ by "
                f"{max(allowed, 0):.2g}."
            )
        if not abs(peer.accuracy - ours.accuracy) < allowed_accuracy:
            raise SystemExit(
                f"{lead} Their running accuracies are {ours.accuracy:.3f} and {peer.accuracy:.3f}."
            )


def check_predictions(job: Job, ours: Entry, peers: list[Entry]) -> None:
    """Exit unless the outputs of each peer have the size of ours."""
    for peer in peers:
        if not abs(peer.accuracy / ours.accuracy - 1) < _TOLERANCES[job.workload.precision] / 10:
            raise SystemExit(
                f"{job.workload.name}: '{ours.name}' and '{peer.name}' did not do the same work. "
                f"Their outputs have the norms {ours.accuracy:.5g} and {peer.accuracy:.5g}."
            )
