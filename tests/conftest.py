"""Which tests can run here, and the fixtures that all folders share.

`MODTRAIN_TEST_REQUIRE=mxnet,dali` turns a missing package from a skip into a failure.
"""

import gc
import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest

import modtrain as mx
from modtrain._optional import import_dali, import_mxnet
from modtrain.engine.torch.nn.guards import HAS_TIGHT_GUARDS

pytest_plugins = ["tests.gpus"]


def _installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

AVAILABLE = {
    "mxnet": _installed("mxnet"),
    "dali": _installed("nvidia.dali"),
    "jax": all(map(_installed, ("jax", "flax", "optax"))),
    "model_zoo": all(
        map(_installed, ("torchvision", "timm", "transformers", "peft", "torchmetrics"))
    ),
    "onnx": all(map(_installed, ("onnxscript", "onnxruntime"))),
    "model_graphs": HAS_TIGHT_GUARDS,
    "fashion_mnist": FASHION_MNIST.is_dir(),
}


def pytest_configure(config):
    os.environ["MODTRAIN_CACHE"] = str(config.rootpath / ".pytest_cache" / "modtrain")
    # Whichever test starts JAX decides for all of them.
    os.environ["JAX_NUM_CPU_DEVICES"] = "4"
    required = os.environ.get("MODTRAIN_TEST_REQUIRE", "").replace(",", " ").split()
    if missing := [name for name in required if not AVAILABLE[name]]:
        raise pytest.UsageError(f"required for this test run, but missing: {', '.join(missing)}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent / "engine" / "torch" / "nn"):
            item.add_marker("pytorch_models")
        for name, available in AVAILABLE.items():
            if name in item.fixturenames:
                item.add_marker(name)
            if item.get_closest_marker(name) and not available:
                item.add_marker(pytest.mark.skip(reason=f"needs {name}"))


def pytest_collection_finish():
    # Or each full collection would go through all that has been imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    # A new generator, since shuffles follow NumPy's for good once a test has called np.random.seed.
    np.random.set_bit_generator(np.random.MT19937(0))
    mx.random.seed(0)


@pytest.fixture
def traced_early(monkeypatch):
    """A PyTorch model gets its CPU graph as soon as a symbol does, so that short runs test it."""
    monkeypatch.setattr("modtrain.engine.torch.runners.policy._TRACES_ON_A_CPU_AT", 0)


@pytest.fixture(scope="session")
def mxnet():
    """Real MXNet. Asking for it marks the test."""
    return import_mxnet()


@pytest.fixture(scope="session")
def dali():
    """`nvidia.dali`. Asking for it marks the test."""
    return import_dali()


@pytest.fixture(scope="session")
def jax():
    """JAX, beside which are Flax and Optax. Asking for it marks the test."""
    return importlib.import_module("jax")


@pytest.fixture
def quick_jax(jax, tmp_path_factory):
    """For models that XLA takes far longer to compile than to run: it does so plainly, and once."""
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    settings = {
        "jax_disable_most_optimizations": True,
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "xla"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }

    def swap():
        for name, value in settings.items():
            settings[name] = jax.config.values[name]
            jax.config.update(name, value)
        reset_cache()

    swap()
    yield jax
    swap()


@pytest.fixture(scope="session")
def fashion_mnist():
    """The folder of Debian's `dataset-fashion-mnist`. Asking for it marks the test."""
    return FASHION_MNIST


@pytest.fixture(params=["torch", pytest.param("mxnet", marks=pytest.mark.mxnet)])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def corpus():
    """A folder of models that other people saved with MXNet, where there is one."""
    folder = Path(__file__).parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("no corpus of saved models beside the checkout")
    return folder
