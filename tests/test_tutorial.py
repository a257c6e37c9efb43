"""The tutorial's scripts and commands, as they stand on the page."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from modtrain.checkpoint.saved_model import read_model

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()


@pytest.mark.model_zoo
@pytest.mark.parametrize("flag", [pytest.param("", marks=pytest.mark.dali), " --native"])
def test_it_ends_in_a_model_that_plain_pytorch_serves(flag, fashion_mnist, tmp_path):
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    for name, code in re.findall(r"Save this as `(\S+)`.*?```py\n(.*?)```", PAGE, re.S):
        (tmp_path / name).write_text(code)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    printed = ""
    for commands in re.findall(r"```sh\n(.*?)```", PAGE, re.S):
        done = subprocess.run(
            ["bash", "-ec", commands.replace("train.py", f"train.py{flag}")],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        printed += done.stdout

    assert re.search(r"trained: \d+ step\(s\): [12] epoch", printed)
    assert float(re.search(r"'accuracy', ([\d.]+)", printed)[1]) > 0.6
    assert read_model(tmp_path / "run" / "step-00000048.safetensors").run["epoch"] == 3
    with (tmp_path / "predictions.csv").open() as file:
        predicted = {row["file"]: row for row in csv.DictReader(file)}
    served = list(csv.reader((tmp_path / "served.csv").read_text().splitlines()))
    assert (len(predicted), len(served)) == (500, 10)
    for file, name, probability in served:
        assert name == predicted[file]["class_1"]
        # The two resize with other rounding.
        assert float(probability) == pytest.approx(
            float(predicted[file]["probability_1"]), abs=0.02
        )
    assert all((tmp_path / f"{name}.png").exists() for name in ("sheet", "curves", "confusion"))
