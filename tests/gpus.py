"""The GPU run: `pytest -m gpu`, on real GPUs if there are any, and else on simulated ones.

It takes the tests that are marked `gpu`, and those in `ON_GPUS_TOO`, whose modules then get a GPU
for each CPU context. `--simulate` passes real GPUs over.
"""

import os
import re
from pathlib import Path

import pytest
import torch

import modtrain as mx
from modtrain.context import torch_device
from modtrain.module import arguments
from tests.simulated_gpus import runtime
from tests.simulated_gpus.machine import FAULT_LOG, machine

TESTS = Path(__file__).parent

# A test in these that cannot hold on a GPU says why, with the mark `cpu_only`.
ON_GPUS_TOO = [
    "module",
    "training",
    "parallel",
    "metric",
    "optimizer",
    "checkpoint/test_params.py",
    "callback/test_checkpointing.py",
    "callback/test_guard.py",
    "dali",
    "io/test_training.py",
    "engine/torch/nn/test_models.py",
    "engine/torch/nn/test_live_model.py",
    "engine/torch/nn/test_calling.py",
    "engine/torch/nn/test_guards.py",
    "engine/jax/test_training.py",
    "engine/jax/test_losses.py",
    "engine/jax/test_optax.py",
]

_is_moving = False


def context(index=0):
    """For a test that makes its own arrays: a GPU in the GPU run, and else a CPU."""
    return mx.gpu(index % mx.num_gpus()) if _is_moving else mx.cpu(index)


def device(index=0):
    return torch_device(context(index))


def pytest_addoption(parser):
    parser.addoption("--simulate", action="store_true", help="with -m gpu: on simulated GPUs")


def pytest_configure(config):
    if _is_gpu_run(config) and (config.option.simulate or not torch.cuda.is_available()):
        runtime.install()


def pytest_report_header():
    return f"GPUs: {'simulated' if machine.is_installed else torch.cuda.device_count()}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "simulated" in item.fixturenames or _moves_to_gpus(item):
            item.add_marker("gpu")
        if "simulated" in item.fixturenames and not machine.is_installed:
            item.add_marker(pytest.mark.skip(reason="needs `-m gpu --simulate`"))
        elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or `-m gpu`"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Whatever the simulator has seen fails the test, even if all its numbers came out right."""
    yield
    if machine.is_installed and (faults := runtime.finish()):
        pytest.fail("on a real GPU this could go wrong:\n" + "\n".join(faults), pytrace=False)


@pytest.fixture(autouse=True)
def _gpus(request, monkeypatch):
    """`gpu(count=8)` asks for that many, and `gpu(waits=True)` lets the test's steps wait."""
    if (marker := request.node.get_closest_marker("gpu")) is None:
        return
    needed = marker.kwargs.get("count", 1)
    if machine.is_installed:
        runtime.finish()
        machine.start(max(needed, 4), waits=marker.kwargs.get("waits", False))
    elif mx.num_gpus() < needed:
        pytest.skip(f"needs {needed} GPUs")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if _moves_to_gpus(request.node):
        given = arguments.contexts
        monkeypatch.setitem(globals(), "_is_moving", True)
        monkeypatch.setattr(arguments, "contexts", lambda each: list(map(_moved, given(each))))
        # Some of them compare two runs bit for bit.
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def simulated():
    """The simulated machine, for what a real one cannot tell. Asking for it marks the test."""
    return machine


@pytest.fixture
def gpus_in_children(monkeypatch, tmp_path_factory):
    """The processes that the test starts have the GPUs that it has, and their faults are its."""
    log = tmp_path_factory.mktemp("faults") / "log"
    log.touch()
    if machine.is_installed:
        folders = [TESTS / "simulated_gpus" / "startup", TESTS.parent]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
        monkeypatch.setenv(FAULT_LOG, str(log))
    yield
    assert not log.read_text()


def _is_gpu_run(config):
    return re.match(r"gpu\b", config.option.markexpr) is not None


def _moves_to_gpus(item):
    """A test that is marked `gpu` names its own devices."""
    own = any(marker.name == "gpu" for marker in getattr(item.function, "pytestmark", ()))
    is_listed = any(item.path.is_relative_to(TESTS / path) for path in ON_GPUS_TOO)
    stays = own or item.get_closest_marker("cpu_only")
    return _is_gpu_run(item.config) and is_listed and not stays


def _moved(given):
    return context(given.device_id) if given.device_type == "cpu" else given
