"""Installed outside the checkout, the package trains."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]

SCRIPT = """
import numpy as np
import modtrain as mx

data = np.random.default_rng(0).normal(size=(200, 2))
batches = mx.io.NDArrayIter(data, data.argmax(1), 20)
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2), name="softmax")
module = mx.mod.Module(net, context=[mx.cpu(0), mx.cpu(1)])
module.fit(batches, num_epoch=5, optimizer_params={"learning_rate": 1})
print(mx.__file__, module.score(batches, "acc")[0][1])
"""


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("publish", [wheel, git_url])
@pytest.mark.once
def test_an_installed_copy_trains(publish, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "modtrain", source / "modtrain", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    run(*PIP, "install", *OFFLINE, "--target", site, publish(source))

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    location, accuracy = run(sys.executable, "-c", SCRIPT, **outside).rsplit(maxsplit=1)
    assert Path(location).is_relative_to(site)
    assert float(accuracy) > 0.95
    kernels = Path("modtrain", "engine", "torch", "cpu_graph", "kernels", "csrc")
    sources = [{f.name for f in (root / kernels).iterdir() if f.is_file()} for root in (site, ROOT)]
    assert sources[0] == sources[1]
    assert "im2rec" in run(site / "bin" / "modtrain", "--help", **outside)
