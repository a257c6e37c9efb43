"""Writes those of this folder's files that are missing, and are in the library's format version.

Version 1, the signatures and the pickles come from the release, commit 5604260. From the
repository's root, with a checkout of the release in RELEASE:

    PYTHONPATH=RELEASE python tests/released/write.py

A later version's files are written by the working tree that introduces it.

Run it in the oldest environment first, since newer libraries read older ones' pickles, and then in
one with JAX. A file that is there is a promise, and is never written again.
"""

import importlib.util
import io
import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import modtrain as mx

HERE = Path(__file__).resolve().parent


def pack(path, contents):
    """Compressed, as most of a small checkpoint is the random generators' state in decimal."""
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_LZMA)
    print("wrote", path.relative_to(HERE))


def npz(arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def is_installed(needs):
    names = ["nvidia.dali" if name == "dali" else name for name in needs]
    return all(map(importlib.util.find_spec, names))


def write_runs(scratch, version):
    from tests.released import runs

    for name, spec in runs.RUNS.items():
        path = runs.FILES / f"{name}.zip"
        if path.exists() or spec.version != version or not is_installed(spec.needs):
            continue
        if spec.dali_version not in (None, importlib.import_module("nvidia.dali").__version__):
            continue
        unbroken, resumed = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
        saving = {"directory": unbroken / "run", "every": spec.step, "keep": None}
        weights, log = runs.train(name, unbroken, seed=1, **saving)
        at, following = log["steps"][spec.step - 1 : spec.step + 1]
        assert at[1] == following[1] == 1, "save within the second epoch"
        file = unbroken / "run" / f"step-{spec.step:08}.safetensors"
        stored = {"weights.npz": npz(weights), "log.json": json.dumps(log)}
        pack(path, {file.name: file.read_bytes(), **stored})
        try:
            runs.check_resume(name, resumed)
        except BaseException:
            path.unlink()  # What the release cannot do itself is no promise.
            raise


def write_states(scratch, version):
    from tests.released import states

    for name in states.SETUPS:
        path = HERE / "states" / f"{name}.zip"
        if path.exists() or states.VERSIONS.get(name, 1) != version:
            continue
        if not is_installed(states.NEEDS.get(name, ())):
            continue
        mx.random.seed(1)
        states.train(module := states.ready(name), states.BATCHES[:3])
        files = [scratch / "saved.params", scratch / "saved.states"]
        module.save_params(files[0])
        module.save_optimizer_states(files[1])
        stored = {"weights.npz": npz(states.train(module, states.BATCHES[3:]))}
        pack(path, {file.name: file.read_bytes() for file in files} | stored)


def write_pickles():
    from tests.released.pickles import CASES

    contents = {}
    for name, (make, use) in CASES.items():
        np.random.seed(1)
        contents[f"{name}.pickle"] = pickled = pickle.dumps(make(), protocol=4)
        contents[f"{name}.json"] = json.dumps(use(pickle.loads(pickled)))
    pack(HERE / "pickles.zip", contents)


def main():
    is_release = not Path(mx.__file__).resolve().is_relative_to(HERE.parents[1])
    version = 1 if is_release else importlib.import_module("modtrain.checkpoint.archive").VERSION
    print("writing with", mx.__file__)
    # The release has a `tests` of its own, which lacks this folder.
    sys.path.insert(0, str(HERE.parents[1]))
    from tests.released import surface

    if is_installed(["mxnet"]):  # Its own import needs np.bool.
        importlib.import_module("modtrain._optional").import_mxnet()
    if is_release and not (HERE / "signatures.txt").exists():
        (HERE / "signatures.txt").write_text(surface.describe())
    with tempfile.TemporaryDirectory() as scratch:
        write_runs(Path(scratch), version)
        write_states(Path(scratch), version)
    if is_release and not (HERE / "pickles.zip").exists():
        write_pickles()


if __name__ == "__main__":
    main()
