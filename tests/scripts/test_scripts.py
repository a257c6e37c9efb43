"""Whole scripts that were written for MXNet give its results under `modtrain run`.

`logs/` holds what each printed under MXNet 1.9.1. `python -m tests.scripts.test_scripts` renews it.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import modtrain as mx
from tests.conftest import AVAILABLE

HERE = Path(__file__).parent
SCRIPTS = ["gan", "fine_tune", "margin_loss", "language_model", "dali_resnet"]
SCRIPTS += ["gluon_classifier", "gluon_gan", "gluon_language_model", "gluon_ssd"]

MODTRAIN = ["-m", "modtrain", "run"]
MXNET = ["-c", "import numpy, runpy, sys; numpy.bool = bool; runpy.run_path(sys.argv[1])"]
# MXNet's oneDNN kernels crash on the GAN's layers.
ENVIRONMENTS = {name: {"MXNET_MKLDNN_ENABLED": "0"} for name in ("gan", "gluon_gan")}

# Timings, and the remarks of MXNet and DALI on what needs no remark.
NOISE = re.compile(
    r"\s+Speed: \S+ samples/sec"
    r"|^.*(Time cost|discarded 0 sentences|overwritten by|does not support resetting).*\n"
    r"|^.*(threads for decoding|MXNET_CPU_WORKER_NTHREADS|loading recordio).*\n",
    re.M,
)
NUMBER = re.compile(r"\d+\.\d+")


def run(launcher, script, folder):
    """The script's log. Its checkpoints are left in `folder`."""
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (HERE, HERE.parents[1])))}
    done = subprocess.run(
        [sys.executable, *launcher, HERE / f"{script}.py"],
        cwd=folder,
        env=os.environ | paths | ENVIRONMENTS.get(script, {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return NOISE.sub("", done.stdout)


def assert_same_log(found, expected):
    assert NUMBER.sub("#", found) == NUMBER.sub("#", expected)
    numbers = (list(map(float, NUMBER.findall(log))) for log in (found, expected))
    np.testing.assert_allclose(*numbers, rtol=1e-4)


def saved_arrays(folder):
    files = {path.name: mx.nd.load(path) for path in folder.glob("*.params")}
    return {f"{file}/{k}": v.asnumpy() for file, arrays in files.items() for k, v in arrays.items()}


def assert_same_arrays(found, expected):
    assert found.keys() == expected.keys() != set()
    for name, values in expected.items():
        scale = np.abs(values).max()
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-4 * scale, err_msg=name)


def marks_of(script):
    """Of the slow ones, Gluon's classifier alone also runs with the current NumPy."""
    is_slow = script.startswith("gluon") or script in ("fine_tune", "language_model")
    is_once = is_slow and script != "gluon_classifier"
    return [pytest.mark.dali] * ("dali" in script) + [pytest.mark.once] * is_once


@pytest.mark.parametrize(
    "script", [pytest.param(script, marks=marks_of(script)) for script in SCRIPTS]
)
def test_a_script_logs_and_learns_what_it_does_under_mxnet(script, tmp_path_factory):
    ours, theirs = tmp_path_factory.mktemp("modtrain"), tmp_path_factory.mktemp("mxnet")
    log = run(MODTRAIN, script, ours)
    assert_same_log(log, (HERE / "logs" / f"{script}.txt").read_text())
    if AVAILABLE["mxnet"]:
        assert_same_log(log, run(MXNET, script, theirs))
        assert_same_arrays(saved_arrays(ours), saved_arrays(theirs))


@pytest.mark.dali
@pytest.mark.once
def test_a_gluon_resnet_under_horovods_calls_trains_on_two_workers_as_on_one(tmp_path_factory):
    alone, together = tmp_path_factory.mktemp("alone"), tmp_path_factory.mktemp("together")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    log = run([*torchrun, "--nproc-per-node=2", *MODTRAIN], "horovod_resnet", together)
    assert_same_log(log, run(MODTRAIN, "horovod_resnet", alone))
    assert float(NUMBER.findall(log)[-1]) > 0.5
    assert_same_arrays(saved_arrays(together), saved_arrays(alone))


if __name__ == "__main__":
    for script in sys.argv[1:] or SCRIPTS:
        with tempfile.TemporaryDirectory() as folder:
            (HERE / "logs" / f"{script}.txt").write_text(run(MXNET, script, folder))
