"""Real processes on `torch.distributed`."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import ModtrainWarning, UnsupportedError, WorkerError
from tests.conftest import AVAILABLE
from tests.distributed import jobs
from tests.distributed.launching import ROOT, torchrun
from tests.models import assert_same_weights
from tests.runs import long_run
from tests.simulated_gpus.machine import machine

JOBS = ["-m", "tests.distributed.jobs"]


@pytest.mark.once
def test_two_processes_of_two_devices_are_one_of_four(tmp_path):
    engines = ["mxnet", "torch"] if AVAILABLE["mxnet"] else ["torch"]
    first, second = torchrun("equal", tmp_path, *engines)
    for name in jobs.CASES:
        expected, history = jobs.fit_case(name, slice(0, 4), "local")
        for engine in engines:
            assert_same_weights(first[engine, name][0], expected)
            assert_same_weights(second[engine, name][0], first[engine, name][0], tolerance=0)
            assert first[engine, name][1] == [pytest.approx(r, rel=1e-5) for r in history]
            assert second[engine, name][1] == first[engine, name][1]

    assert (first["local"], first["global"], second["global"]) == (8, 21, 21)
    assert first["rows"] == second["rows"] == 43 + 16
    assert first["stopped"] == second["stopped"]
    assert [record["step"] for record in first["stopped"]] == [3]
    written = {path.name for pattern in ("*.params", "*.states") for path in tmp_path.glob(pattern)}
    assert written == {"alone-0001.params", "alone-0001.states", "rank0-0001.params"}


def test_flax_and_pytorch_models_weigh_workers_by_their_valid_labels(jax, tmp_path, monkeypatch):
    from tests.distributed import segmenters

    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    first, second = torchrun("networks", tmp_path)
    for kind in ("flax", "torch"):
        expected, history = segmenters.fit(kind, None, "local")
        assert_same_weights(first[kind][0], expected)
        assert_same_weights(second[kind][0], first[kind][0], tolerance=0)
        assert first[kind][1] == [pytest.approx(record, rel=1e-5) for record in history]


@pytest.mark.model_zoo
def test_losses_that_know_their_weight_train_as_one_loop_over_all_rows(tmp_path):
    from tests.distributed import own_losses

    first, second = torchrun("losses", tmp_path)
    for name in own_losses.CASES:
        expected, record = own_losses.by_hand(name)
        for found, history in (first[name], second[name]):
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
            assert {key: history[0][key] for key in record} == pytest.approx(record, rel=1e-5)


def assert_own_masks_and_one_model(first, second):
    masks = np.concatenate(first["masks"] + second["masks"])
    assert len(np.unique(masks, axis=0)) == 12
    assert_same_weights(first["weights"], second["weights"], tolerance=0)
    # Workers may rely on this to shuffle alike.
    assert first["next"] == second["next"]


@pytest.mark.once
def test_workers_that_are_seeded_alike_draw_masks_of_their_own(tmp_path):
    assert_own_masks_and_one_model(*torchrun("draws", tmp_path, "cpu"))


@pytest.mark.gpu(count=2)
def test_a_worker_on_each_gpu_sums_through_nccl_and_keeps_to_its_gpu(gpus_in_children, tmp_path):
    workers = torchrun("on_gpus", tmp_path, "gpu")
    expected, history = jobs.fit_on([mx.cpu(0), mx.cpu(1)], slice(0, 2), "local")
    network = jobs.fit_network([mx.cpu(0), mx.cpu(1)], slice(0, 2), "local")
    for rank, worker in enumerate(workers):
        assert_same_weights(worker["network"], network, 1e-4)
        assert_same_weights(worker["weights"], expected, 1e-4)
        assert worker["history"] == [pytest.approx(record, rel=1e-4) for record in history]
        if machine.is_installed:
            assert worker["touched"] == {rank}
            assert worker["launches"][rank, "nccl.all_reduce"] >= 16
    assert_own_masks_and_one_model(*(worker["draws"] for worker in workers))


@pytest.mark.once
def test_torchrun_restarts_resume_bit_for_bit_and_one_process_can_take_over(tmp_path):
    for worker in torchrun("restarted", tmp_path, restarts=2):
        assert worker["steps"] == list(range(13, 19))
        assert_same_weights(worker["resumed"][0], worker["unbroken"][0], tolerance=0)
        assert worker["resumed"][1] == [pytest.approx(r, rel=1e-12) for r in worker["unbroken"][1]]

    for path in sorted(tmp_path.glob("run/*"))[4:]:
        path.unlink()
    with pytest.warns(ModtrainWarning, match="from 2 worker.*epoch 1 starts over"):
        module, history = long_run(mx.callback.Checkpoint(tmp_path / "run"), num_epoch=2)
    assert module._optimizer.num_update == history[-1]["step"] == 8 + 6


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGSTOP"])
@pytest.mark.once
def test_a_dead_or_silent_worker_ends_the_other_with_an_error(tmp_path, ending):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    workers = [
        subprocess.Popen(
            [sys.executable, *JOBS, "abandoned", tmp_path, ending],
            cwd=ROOT,
            env={**os.environ, **job, "WORLD_SIZE": "2", "RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        _, log = workers[0].communicate(timeout=200)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert workers[0].returncode == 1
    assert "WorkerError: worker 0 of 2 has lost the others" in log


def test_without_torchrun_it_says_how_to_start(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(WorkerError, match="torchrun --nproc-per-node"):
        mx.kv.create("dist_sync")


def test_dist_async_is_refused_with_the_reason():
    with pytest.raises(UnsupportedError, match="parameter server.*'dist_sync'"):
        mx.kv.create("dist_async")
