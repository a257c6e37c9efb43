"""The alias changes a whole process, so these tests start their own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import modtrain as mx
from modtrain.cli import main

ROOT = Path(__file__).parents[2]
ARGUMENTS = ["--", "--help", "-m", "two words", "--version"]

DALI = """
import modtrain
modtrain.alias_mxnet()
import nvidia.dali.plugin.mxnet as plugin
from nvidia.dali.plugin.mxnet import DALIClassificationIterator, DALIGluonIterator, LastBatchPolicy
from nvidia.dali.plugin import base_iterator
import mxnet
print(plugin is modtrain.dali, LastBatchPolicy is base_iterator.LastBatchPolicy)
print(mxnet.sym is modtrain.sym, DALIGluonIterator is modtrain.dali.DALIGluonIterator)
"""


def python(*line, path=ROOT):
    command = [sys.executable, *map(str, line)]
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text("import sys; sys.site_was_customised = True")
    done = python("-m", "modtrain", "run", ROOT / "tests/alias/script.py", *ARGUMENTS, path=site)
    assert done.returncode == 7, done.stderr
    return json.loads(done.stdout)


def test_the_script_gets_its_arguments_and_trains(found):
    assert found["argv"] == ARGUMENTS
    assert found["accuracy"] > 0.95


def test_every_form_of_import_gives_our_own_objects(found):
    assert found["different"] == found["copies"] == []
    assert found["spec"] == "modtrain.io"
    assert found["version"] == "1.9.1"


def test_workers_get_the_alias(found):
    assert found["workers"] == {"fork": "modtrain", "spawn": "modtrain"}


def test_other_children_import_no_torch_and_keep_their_sitecustomize(found):
    assert found["bystander"] == "False True"


def test_what_we_lack_is_an_error_only_when_used(found):
    errors = found["errors"]
    assert errors["nn"] is errors["zoo"] is None
    assert "mxnet.contrib.text.vocab.Vocabulary. Its docs/migrating.md" in errors["text"]
    assert errors["typo"].startswith("ModuleNotFoundError")
    assert errors["private"].startswith("ModuleNotFoundError")


def test_the_alias_is_not_taken_for_real_mxnet(found):
    assert not found["mistaken"]
    assert "needs real MXNet" in found["errors"]["engine"]


@pytest.mark.dali
def test_dalis_plugin_is_ours():
    done = python("-c", DALI)
    assert done.stdout.split() == ["True"] * 4, done.stderr


@pytest.mark.once
def test_torchruns_workers_get_the_alias(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from mxnet.io import DataBatch; print(DataBatch.__module__)")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = python("-m", "modtrain", "run", *torchrun, script)
    assert done.stdout.split() == [mx.io.DataBatch.__module__], done.stderr


def test_it_is_too_late_once_real_mxnet_is_imported(mxnet):
    with pytest.raises(mx.errors.CallOrderError, match="before the first `import mxnet`"):
        mx.alias_mxnet()
    assert sys.modules["mxnet"] is mxnet


@pytest.mark.parametrize(
    ("line", "cause"), [([], "name a script"), (["absent.py"], "'absent.py': No such file")]
)
def test_run_needs_a_script(line, cause, capsys):
    assert main(["run", *line]) == 2
    assert cause in capsys.readouterr().err


def test_two_copies_of_the_aliass_folder_on_the_path_run_the_users_sitecustomize_once(tmp_path):
    folders = [tmp_path / name for name in ("first", "second", "user")]
    for folder in folders[:2]:
        shutil.copytree(ROOT / "modtrain/alias/startup", folder)
    folders[2].mkdir()
    (folders[2] / "sitecustomize.py").write_text("print('customised')")
    done = python("-c", "", path=os.pathsep.join(map(str, folders)))
    assert (done.stdout, done.stderr) == ("customised\n", "")


FORKS = """
import multiprocessing, torch, modtrain
modtrain.alias_mxnet()
import mxnet as mx

def total():
    return float((mx.nd.ones(2**20) * 2).sum().asscalar())

torch.set_num_threads(2)
total()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(total).get(20), torch.get_num_threads())
"""


def test_a_forked_worker_computes_after_its_parent_has_on_several_threads():
    done = python("-c", FORKS)
    assert done.stdout.split() == [str(2.0**21), "2"], done.stderr
