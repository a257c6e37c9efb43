import subprocess
import sys
from pathlib import Path

import pytest

import modtrain as mx
from modtrain.errors import MissingDependencyError, UnsupportedError
from tests.conftest import AVAILABLE
from tests.models import mlp


def test_the_argument_comes_before_the_environment_and_that_before_the_symbol(mxnet, monkeypatch):
    def engines(**options):
        return [mx.mod.Module(mlp(lib), **options)._engine.name for lib in (mx, mxnet)]

    monkeypatch.delenv("MODTRAIN_ENGINE", raising=False)
    assert engines() == ["torch", "mxnet"]
    monkeypatch.setenv("MODTRAIN_ENGINE", "mxnet")
    assert engines() == ["mxnet", "mxnet"]
    assert engines(engine="torch") == ["torch", "torch"]


def test_an_unknown_engine_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("MODTRAIN_ENGINE", "caffe")
    with pytest.raises(ValueError, match="MODTRAIN_ENGINE.*'caffe'"):
        mx.mod.Module(mlp())


def test_mxnet_refuses_a_precision_that_it_would_ignore():
    with pytest.raises(UnsupportedError, match="precision='bfloat16'"):
        mx.mod.Module(mlp(), engine="mxnet", precision="bfloat16")


@pytest.mark.skipif(AVAILABLE["mxnet"], reason="needs an environment without MXNet")
def test_a_missing_mxnet_says_what_to_install():
    with pytest.raises(MissingDependencyError, match="'mxnet' extra"):
        mx.mod.Module(mlp(), engine="mxnet")


def test_training_imports_no_optional_package():
    script = """
import sys
from tests.models import *
ready(mlp(), (8, 6), 2).fit(mx.io.NDArrayIter(*samples(8), 8), num_epoch=5)
print(sorted({"mxnet", "nvidia.dali", "cv2", "sympy", "torch._dynamo"} & sys.modules.keys()))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "[]\n"
