"""A model under FSDP2's `fully_shard`, on a CPU mesh, against a hand-written loop without it."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import modtrain as mx
from modtrain.errors import FormatError, ModtrainWarning
from tests.distributed import sharded_jobs as jobs
from tests.distributed.launching import torchrun
from tests.networks import classify, own_loop, vectors

pytestmark = [
    pytest.mark.model_zoo,  # For the environment with the current PyTorch.
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
]


def by_hand(name):
    model, batches = jobs.network(), vectors(5, rows=9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = jobs.ADAMW["optimizer"](model.parameters()) if name == "torch" else optimizer
    for step in [batches[:2], batches[2:4], batches[4:]] * 3:
        data, labels = map(torch.cat, zip(*step, strict=True))
        optimizer.zero_grad()
        F.cross_entropy(model(data), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return model


def assert_trained(name, values, history):
    torch.testing.assert_close(values, dict(by_hand(name).state_dict()), rtol=0, atol=1e-5)
    unsharded = jobs.fit(jobs.network(), name, 0, 1)[2]
    assert history == [pytest.approx(record, rel=1e-4) for record in unsharded]


def test_it_trains_saves_and_resumes_on_two_workers_on_three_and_in_one_process(tmp_path):
    for rank, worker in enumerate(workers := torchrun("first_epochs", tmp_path, of="sharded_jobs")):
        for name in jobs.SETTINGS:
            assert_trained(name, *worker[name])
            torch.testing.assert_close(
                worker[name, "resumed"], worker[name, "unbroken"], rtol=0, atol=0
            )
        data, labels = map(torch.cat, zip(*jobs.share(rank, 2, seed=1), strict=True))
        scores = by_hand("ours")(data).detach()
        np.testing.assert_allclose(worker["predicted"], scores, atol=1e-5)
        assert worker["scores"] == [
            ("loss", pytest.approx(F.cross_entropy(scores, labels).item(), rel=1e-4))
        ]
        assert worker["out_grads"] == pytest.approx([6] * 4)
        assert_filler_counts_for_nothing(rank, *worker["idle"])
        causes = ["not sharded", "context='auto'", "dist_sync", "LAMB", "before fully_shard"]
        assert all(cause in said for cause, said in zip(causes, worker["refused"], strict=True))

    assert (tmp_path / "idle-0001.states").exists()
    assert_stored_as_shards(tmp_path / "ours", workers[0]["best"])
    for name in jobs.SETTINGS:
        saving = mx.callback.Checkpoint(
            shutil.copytree(tmp_path / name, tmp_path / f"{name}-alone")
        )
        assert_trained(name, *jobs.fit(jobs.network(), name, 0, 1, saving)[1:])
        saving = mx.callback.Checkpoint(tmp_path / f"{name}-plain")
        jobs.fit(jobs.network(), name, 0, 1, saving, num_epoch=2)
    for worker in torchrun("last_epoch", tmp_path, of="sharded_jobs", workers=3):
        for run, (values, history) in worker.items():
            assert_trained(run.split("-")[0], values, history)
    assert_damage_is_found(tmp_path / "ours")


def assert_filler_counts_for_nothing(rank, weights, statistics):
    own_loop(model := jobs.Normalised(), vectors(), classify)
    if rank == 1:
        model[4].reset_running_stats()
    torch.testing.assert_close(weights | statistics, dict(model.state_dict()), rtol=0, atol=1e-5)


def assert_stored_as_shards(folder, best):
    from safetensors import safe_open

    files = sorted(folder.glob("*.safetensors"))
    assert len(files) == 3 and len(list(folder.glob("shards-*"))) <= 3
    assert not [key for key in safe_open(files[-1], "pt").keys() if key.startswith("arg/")]  # noqa: SIM118
    (module := mx.mod.Module(jobs.network())).load_params(files[0], averaged=True)
    for name, array in module.get_params()[0].items():
        np.testing.assert_array_equal(array.asnumpy(), best[name])


def assert_damage_is_found(folder):
    shard = max(folder.glob("shards-00000009-*/*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(FormatError, match="does not match its checksum"):
        mx.mod.Module(jobs.network()).load_params(folder / "step-00000009.safetensors")
    shard.unlink()
    with pytest.warns(ModtrainWarning, match="missing or truncated.*the one before is used"):
        assert_trained(
            "ours", *jobs.fit(jobs.network(), "ours", 0, 1, mx.callback.Checkpoint(folder))[1:]
        )
