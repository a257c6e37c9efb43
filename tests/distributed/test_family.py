"""Buckets, chains and a store's own keys, in two real processes."""

import pickle
import subprocess
import sys
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest

from tests import sequences
from tests.distributed.family_jobs import OPTIONS, bucket_batches, chain_samples
from tests.models import SGD, assert_same_weights, batch, mlp, ready


def buckets_in_one_process():
    """Each step's two batches, accumulated. A worker without one adds nothing."""
    module = sequences.bucketed(optimizer=None)
    module.init_optimizer(optimizer_params=SGD, accumulate=2, clip_norm=OPTIONS["clip_norm"])
    for pair in [*zip_longest(bucket_batches(0), bucket_batches(1))] * 2:
        for each in pair:
            module.forward_backward(each) if each else module._model_parts()[0].model.sit_out()
            module.update()
    return module


def chain_as_one_module():
    module = ready(mlp(), (8, 6), optimizer=None)
    pairs = (filter(None, pair) for pair in zip_longest(chain_samples(0), chain_samples(1)))
    module.fit([batch(*map(np.concatenate, zip(*pair, strict=True))) for pair in pairs], **OPTIONS)
    return module


@pytest.mark.once
def test_two_workers_compute_what_one_process_does(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "tests.distributed.family_jobs", tmp_path]
    subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[2], check=True, timeout=400
    )
    for rank in range(2):
        buckets, chained, (value, error) = pickle.loads((tmp_path / f"{rank}.pkl").read_bytes())
        assert_same_weights(buckets, buckets_in_one_process())
        assert_same_weights(chained, chain_as_one_module())
        assert value == [10 - 0.5 * (2 * 1 + 2 * 2)] * 2
        assert "worker 0 is at the push of [('a', (2,))]" in error
