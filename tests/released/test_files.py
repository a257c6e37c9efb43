"""Stored files lead to the results that their writer reached. See `write.py`."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import modtrain as mx
from tests.released import pickles, runs, sharded, states

HERE = Path(__file__).parent

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")


def case(name, needs):
    return pytest.param(name, marks=[getattr(pytest.mark, each) for each in needs or ["once"]])


def prepare(request, needs):
    for name in needs:
        request.getfixturevalue("quick_jax" if name == "jax" else name)


@pytest.mark.parametrize("name", [case(name, spec.needs) for name, spec in runs.RUNS.items()])
def test_a_run_resumes_in_mid_epoch_and_ends_as_the_unbroken_one(name, tmp_path, request):
    spec = runs.RUNS[name]
    prepare(request, spec.needs)
    if spec.dali_version and request.getfixturevalue("dali").__version__ != spec.dali_version:
        pytest.skip(f"only DALI {spec.dali_version} reads this checkpoint")
    runs.check_resume(name, tmp_path)


@pytest.mark.parametrize("name", [case(name, states.NEEDS.get(name)) for name in states.SETUPS])
def test_training_goes_on_from_a_states_file(name, tmp_path, request):
    prepare(request, states.NEEDS.get(name, ()))
    with zipfile.ZipFile(HERE / "states" / f"{name}.zip") as archive:
        archive.extractall(tmp_path)
    module = states.ready(name)
    module.load_params(tmp_path / "saved.params")
    module.load_optimizer_states(tmp_path / "saved.states")
    with np.load(tmp_path / "weights.npz") as expected:
        runs.assert_same_arrays(states.train(module, states.BATCHES[3:]), dict(expected))


@pytest.mark.model_zoo  # For the environment with the current PyTorch.
def test_a_sharded_run_goes_on_in_one_process(tmp_path):
    with zipfile.ZipFile(sharded.FILE) as archive:
        archive.extractall(tmp_path)
    saving = mx.callback.Checkpoint(tmp_path / "run")
    reached = sharded.fit(runs.network(), 0, 1, num_epoch=2, callbacks=[saving])
    with np.load(tmp_path / "weights.npz") as expected:
        runs.assert_same_arrays(reached, dict(expected))


def roughly(value):
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, rel=1e-5, abs=1e-6) if isinstance(value, float) else value


@pytest.mark.filterwarnings("ignore:numpy.core:DeprecationWarning")
@pytest.mark.parametrize("name", pickles.CASES)
def test_a_pickle_loads_and_works(name):
    with zipfile.ZipFile(HERE / "pickles.zip") as archive:
        loaded = pickle.loads(archive.read(f"{name}.pickle"))
        expected = json.loads(archive.read(f"{name}.json"))
    _, use = pickles.CASES[name]
    assert use(loaded) == roughly(expected)
