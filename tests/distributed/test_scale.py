"""Workers that share statistics, overlap their all-reduce, read PyTorch's loaders, lose a link."""

import subprocess
import time

import pytest
import torch
from torch import nn

import modtrain as mx
from benchmarks.hosts import Hosts, can_make_hosts
from tests import resnets
from tests.distributed import scale_jobs
from tests.distributed.launching import ROOT, results, torchrun
from tests.models import assert_same_weights
from tests.networks import classify, mlp, own_loop, vectors

BUCKET = 10_000  # No message has as many numbers.


def assert_like_one_device(workers):
    for kind in ("symbol", "converted"):
        expected = resnets.trained(kind, resnets.lists(None), mx.cpu())
        assert_same_weights(workers[0][kind], expected, 1e-4)
        assert_same_weights(workers[1][kind], workers[0][kind], 0)
    torch.manual_seed(0)
    own_loop(model := mlp(nn.BatchNorm1d(8)), scale_jobs.partly_labelled(), classify)
    for worker in workers:
        torch.testing.assert_close(worker["unlabelled"], model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.once
def test_synchronised_batch_norm_over_uneven_workers_is_one_devices(tmp_path):
    assert_like_one_device(torchrun("synchronised", tmp_path, "cpu", of="scale_jobs"))


@pytest.mark.gpu(count=3)
def test_so_it_is_on_gpus_of_which_auto_is_the_workers_own(gpus_in_children, tmp_path):
    workers = torchrun("synchronised", tmp_path, "gpu", of="scale_jobs")
    assert_like_one_device(workers)
    assert [worker["auto"] for worker in workers] == [[mx.gpu(0)], [mx.gpu(1)]]


@pytest.mark.once
def test_overlap_loaders_and_signals(tmp_path):
    """They share their processes, which take longer to start than to run."""
    for worker in torchrun("overlapped", tmp_path, of="scale_jobs"):
        for key in [("symbol", 1), ("torch", 1), ("torch", 2), ("reentrant", 1)]:
            found, log = worker[key]
            alone = scale_jobs.fit_wide(key[0], vectors(6), "local", accumulate=key[1])
            assert_same_weights(found, alone)
            assert_overlapped(log, accumulate=key[1])
        assert worker["frozen"] == "'0.bias' is frozen on some workers, and trained on others"

        assert worker["rows"] == 7 + 7
        same, apart = "all 2 workers read the same data", "each trains a model of its own"
        assert all(same in worker["warned"][source] for source in ("loader", "arrays", "list"))
        assert apart in worker["warned"]["no kvstore"]
        assert worker["warned"]["halves"] == worker["warned"]["local"] == ""

        assert worker["heard"] == [2, 5]
    saved = sorted(path.name for path in (tmp_path / "signalled").iterdir())
    assert saved == [f"step-0000000{step}.safetensors" for step in (2, 5, 6)]
    assert [path.name for path in (tmp_path / "starved").iterdir()] == ["step-00000003.safetensors"]


def assert_overlapped(log, accumulate):
    """In each of six batches, eager or replayed."""
    starts = [index for index, (event, _) in enumerate(log) if event == "forward"]
    assert len(starts) == 6
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=True), 1):
        events = log[start:end]
        update = events.index(("update", 0))
        early = [size for event, size in events[:update] if event == "start" and size > BUCKET]
        assert len(early) >= 2 if number % accumulate == 0 else not early
        if end is not None:
            # The poll for signals and the count of the next batch's samples are only sent.
            sent = [event for event, _ in events[update:]]
            assert sent[-1] == "start" and (number % accumulate or sent[-2] == "start")


@pytest.mark.once
@pytest.mark.skipif(not can_make_hosts(), reason="needs the rights to make network namespaces")
def test_four_hosts_end_at_a_cut_link_and_resume_to_one_processs_weights(tmp_path):
    job = ["-m", "tests.distributed.scale_jobs", "hosts", tmp_path]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Hosts(4) as hosts:
        with hosts.workers([*job, "waits"], cwd=ROOT, **pipes) as workers:
            for worker in workers:
                assert worker.stdout.readline(), worker.stderr.read()
            hosts.connect(2, is_connected=False)
            deadline = time.monotonic() + 120
            for worker in workers:
                print(file=worker.stdin, flush=True)
            for worker in workers:
                _, log = worker.communicate(timeout=deadline - time.monotonic())
                assert worker.returncode and "WorkerError" in log, log

        hosts.connect(2, is_connected=True)
        with hosts.workers(job, cwd=ROOT, **pipes) as workers:
            for worker in workers:
                _, log = worker.communicate(timeout=300)
                assert worker.returncode == 0, log

    expected, history = scale_jobs.on_a_host(None, "local")
    for found, records, steps in results("hosts", tmp_path, 4):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
        assert records == [pytest.approx(record) for record in history]
        assert steps == list(range(9, 19))
