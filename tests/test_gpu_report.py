"""`make gpu-report` runs where little is installed, and each part outlives the others."""

import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.once


def python_without(folder, *packages):
    """An environment with all that this one has, but for `packages`."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(package in entry.name for package in packages):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def test_a_tiny_report_needs_neither_mxnet_dali_simplejpeg_nor_an_install(tmp_path, monkeypatch):
    monkeypatch.delenv("MODTRAIN_TEST_REQUIRE", raising=False)
    # DALI lies in one folder with the libraries of a PyTorch for CUDA.
    nvidia = ["nvidia"] if torch.version.cuda is None else []
    python = python_without(tmp_path / "env", "mxnet", "simplejpeg", "modtrain", "jax", *nvidia)
    report = tmp_path / "report.md"
    command = ["make", "gpu-report", f"PYTHON={python}", f"ARGS=--tiny --output {report}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    text = report.read_text()
    assert done.returncode == 0, text
    for part in ("selftest", "tests-metric", "mlp"):
        assert f"\n- {part}: passed after " in text
    assert "\n- resnet50: not run\n" in text
    assert "mxnet is not installed" in text and "| **fit** " in text
    assert ("on simulated GPUs" in text) != torch.cuda.is_available()


def test_parts_outlive_a_failure_and_a_hang_and_later_runs_add_to_the_report(tmp_path, capsys):
    script = {"__file__": ROOT / "benchmarks" / "gpu_report.py", "__name__": "gpu_report"}
    exec(script["__file__"].read_text(), script)
    part, report = script["Part"], tmp_path / "report.md"
    script["_has_gpu"] = lambda: True
    script["PARTS"] = {
        "fails": part(["-c", "print('## not a heading'); raise SystemExit('the cause')"]),
        "hangs": part(["-c", "print('so far'); import time; time.sleep(1000)"]),
        "passes": part(["-c", "print('a figure')"]),
    }
    assert script["main"](["--output", str(report), "--seconds", "2"]) == 1
    script["PARTS"]["passes"] = part(["-c", "print('a newer figure')"])
    assert script["main"](["--output", str(report), "passes"]) == 0

    text = report.read_text()
    verdicts = [line.partition(" after")[0] for line in text.splitlines() if line[:2] == "- "]
    assert verdicts == ["- fails: FAILED", "- hangs: ran out of time", "- passes: passed"]
    for line in ("## not a heading", "the cause", "so far", "a newer figure"):
        assert f"\n    {line}\n" in text
    assert "    a figure" not in text

    script["_has_gpu"] = lambda: False
    with pytest.raises(SystemExit, match="2"):
        script["main"](["--output", str(report)])
    assert "PyTorch sees no GPU" in capsys.readouterr().err and report.read_text() == text
