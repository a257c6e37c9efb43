import faulthandler
import os
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import modtrain as mx
from modtrain.cli.selftest import checks, workload
from modtrain.cli.selftest.checks import CHECKS, Check
from modtrain.errors import ModtrainWarning
from tests.conftest import AVAILABLE
from tests.simulated_gpus.machine import machine


def table(printed):
    """The cells of each path's row."""
    rows = [line.split(maxsplit=1) for line in printed.splitlines()]
    return {row[0]: " ".join(row[1].split()) for row in rows if row and row[0] in CHECKS}


@pytest.mark.gpu(count=2)
@pytest.mark.dali
def test_every_path_that_is_installed_passes_on_two_gpus(gpus_in_children, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    command = [sys.executable, "-m", "modtrain", "selftest", "--gpus", "1,0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "without a CUDA graph" not in done.stderr
    rows = table(done.stdout)
    installed = {name for name in CHECKS if AVAILABLE.get(name, True)}
    if not machine.is_installed:
        installed -= {name for name, row in rows.items() if row.endswith("is CPU-only")}
    assert {name for name, row in rows.items() if row.startswith("passed")} == installed
    assert "\ngpu(1): " in done.stdout and f"modtrain {mx.__version__}, Python 3" in done.stdout


def test_without_a_gpu_it_says_so_and_tries_what_it_can(run, monkeypatch):
    monkeypatch.setattr("modtrain.cli.selftest.command.num_gpus", lambda: 0)
    done = run("selftest --only plain devices workers")
    assert done.code == 0 and "two CPU devices are tried instead" in done.out
    assert table(done.out)["plain"].endswith("needs a GPU")
    assert done.out.endswith("2 passed, 0 failed, 1 skipped, on no GPU\n")


def test_a_gpu_that_is_named_has_to_be_there(run):
    done = run("selftest --gpus 99")
    assert done.code == 2 and "error: gpu(99) " in done.err
    with pytest.raises(SystemExit, match="2"):
        run("selftest --gpus 0;1")


def differs(contexts):
    return 0.5


def gives_nan(contexts):
    return float("nan")


def falls_back(contexts):
    warnings.warn("running without CUDA graphs", ModtrainWarning, stacklevel=1)
    return 0.0


def crashes(contexts):
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def loses_a_worker(contexts):
    return time.sleep(1000) if os.environ["RANK"] == "0" else os._exit(3)


def test_each_way_to_fail_is_named_and_the_other_paths_still_run(run, monkeypatch):
    monkeypatch.setattr("modtrain.cli.selftest.command.num_gpus", lambda: 0)
    monkeypatch.setitem(CHECKS, "plain", Check(differs))
    monkeypatch.setitem(CHECKS, "captured", Check(gives_nan))
    monkeypatch.setitem(CHECKS, "compiled", Check(falls_back))
    monkeypatch.setitem(CHECKS, "nccl", Check(crashes))
    monkeypatch.setitem(CHECKS, "workers", Check(loses_a_worker, in_workers=True))
    done = run("selftest --only plain captured compiled nccl workers devices")
    rows = table(done.out)
    assert done.code == 1 and "1 passed, 5 failed" in done.out
    assert rows["plain"].startswith("FAILED 5.0e-01 1e-03")
    assert rows["captured"].startswith("FAILED nan")
    assert rows["compiled"].endswith("ModtrainWarning: running without CUDA graphs")
    assert rows["nccl"].endswith("its process died: Segmentation fault")
    assert rows["workers"].endswith("its process died: exit code 3")


def test_a_path_that_takes_too_long_is_ended(run):
    done = run("selftest --only devices --timeout 0.001")
    assert done.code == 1 and "had not ended after 0.001 seconds" in done.out


def test_the_comparison_sees_one_lost_step_at_every_limit():
    class LosesAStep(mx.mod.Module):
        steps = 0

        def update(self):
            self.steps += 1
            if self.steps != 2:
                super().update()

    found, expected = (
        workload.train(kind(workload.symbol()), workload.arrays())
        for kind in (LosesAStep, mx.mod.Module)
    )
    assert found.difference(expected) > max(check.limit for check in CHECKS.values())
    assert np.isnan(expected._replace(loss=float("nan")).difference(expected))


def test_a_lost_sample_fails():
    with pytest.raises(RuntimeError, match="of 587 samples, fit counted 299"):
        workload.train(mx.mod.Module(workload.symbol()), workload.arrays(96, 0, 2))


def test_a_step_that_was_not_captured_fails(simulated, monkeypatch):
    monkeypatch.setattr("modtrain.engine.torch.runners.cuda_graph._SHARE_OF_MEMORY", 0)
    with pytest.raises(RuntimeError, match="no step ran as CUDA graphs"):
        checks.captured([mx.gpu()])
