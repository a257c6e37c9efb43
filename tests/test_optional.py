"""Importing a CUDA build of MXNet, whose libraries lie in NVIDIA's wheels or on the system.

That build takes gigabytes and a driver. Here the real linker loads tiny libraries that have the
sonames, the links and the folders of the real ones, each in a process of its own.
"""

import ctypes.util
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]

CUDNN_PARTS = ["ops_infer", "ops_train", "cnn_infer", "cnn_train", "adv_infer", "adv_train"]
# As NVIDIA's wheels lay them out.
FOLDERS = {
    "libcudart.so.11.0": "cuda_runtime",
    "libcublasLt.so.11": "cublas",
    "libcublas.so.11": "cublas",
    "libcufft.so.10": "cufft",
    "libcurand.so.10": "cu13",
    "libcusolver.so.11": "cusolver",
    "libnvrtc.so.11.2": "cuda_nvrtc",
    "libnvToolsExt.so.1": "nvtx",
    "libnccl.so.2": "nccl",
    "libcudnn.so.8": "cudnn",
    **{f"libcudnn_{part}.so.8": "cudnn" for part in CUDNN_PARTS},
}
LINKS = {
    "libcublas.so.11": ["libcublasLt.so.11"],
    "libcusolver.so.11": ["libcublas.so.11"],
    "libcudnn_cnn_train.so.8": ["libcudnn_ops_train.so.8", "libcudnn_cnn_infer.so.8"],
}
DRIVER = "libcuda.so.1"
LINKED_BY_MXNET = [DRIVER, *(name for name in FOLDERS if "Lt" not in name and "nn_" not in name)]

PACKAGE = """
import ctypes, os
ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libmxnet.so"))
"""
SCRIPT = """
import modtrain
try:
    {}
except modtrain.errors.MissingDependencyError as error:
    raise SystemExit(error)
print(open("/proc/self/maps").read())
"""
ENGINE = "modtrain._optional.import_mxnet()"

needs_no_cuda = pytest.mark.skipif(
    sys.platform != "linux"
    or not shutil.which("gcc")
    or torch.version.cuda is not None
    or any(map(ctypes.util.find_library, ["cuda", "cudnn", "cublas", "nccl"]))
    or any(package.name.endswith("-cu11") for package in distributions()),
    reason="needs Linux and gcc, and no real CUDA library to take the place of a tiny one",
)


def build(path, links=(), *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", f"-Wl,--no-as-needed,-soname,{path.name}", *options, *links]
    subprocess.run([*command, "-o", path, "-x", "c", os.devnull], check=True)


def in_wheel(root, soname):
    return root / "site" / "nvidia" / FOLDERS[soname] / "lib" / soname


def build_mxnet(root, sonames, *options):
    links = [root / "system" / soname for soname in sonames]
    build(root / "site" / "mxnet" / "libmxnet.so", links, *options)
    (root / "site" / "mxnet" / "__init__.py").write_text(PACKAGE)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("cuda")
    for soname in [DRIVER, *FOLDERS]:
        build(root / "system" / soname, [root / "system" / link for link in LINKS.get(soname, [])])
    for soname in FOLDERS:
        in_wheel(root, soname).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "system" / soname, in_wheel(root, soname))
    (root / "driver").mkdir()
    shutil.copy(root / "system" / DRIVER, root / "driver")
    build_mxnet(root, LINKED_BY_MXNET)
    return root


@pytest.fixture
def root(built, tmp_path):
    """MXNet and the wheels in `site`, the driver in `driver`, and all of CUDA 11 in `system`."""
    return shutil.copytree(built, tmp_path / "root")


def run(root, statement=ENGINE, library_path="driver", before=""):
    paths = {"PYTHONPATH": str(root / "site"), "LD_LIBRARY_PATH": str(root / library_path)}
    command = [sys.executable, "-c", before + SCRIPT.format(statement)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | paths, capture_output=True, text=True)


def loaded(root, *args, **options):
    """The folder under `root` from which each library came."""
    result = run(root, *args, **options)
    assert result.returncode == 0, result.stderr
    paths = {Path(word) for word in result.stdout.split() if word.startswith(str(root))}
    assert len(paths) == len({path.name for path in paths})
    return {path.name: path.relative_to(root).parts[0] for path in paths}


def all_from(folder, driver):
    return dict.fromkeys(FOLDERS, folder) | {DRIVER: driver, "libmxnet.so": "site"}


def complaints(root, *args, **options):
    """The error's line for each library."""
    result = run(root, *args, **options)
    assert result.returncode == 1
    return {match[1]: match[0] for match in re.finditer(r"^  (lib[\w.]+).*", result.stderr, re.M)}


@pytest.mark.once
@needs_no_cuda
class TestCudaBuild:
    @pytest.mark.parametrize("statement", [ENGINE, "import mxnet"])
    def test_it_finds_its_libraries_in_the_wheels(self, root, statement):
        assert loaded(root, statement) == all_from("site", "driver")

    def test_it_finds_a_system_wide_cuda(self, root):
        shutil.rmtree(root / "site" / "nvidia")
        assert loaded(root, library_path="system") == all_from("system", "system")

    def test_the_wheels_are_not_mixed_with_a_system_wide_cuda(self, root):
        assert loaded(root, library_path="system") == all_from("site", "system")

    def test_it_may_have_a_search_path_of_its_own(self, root):
        shutil.rmtree(root / "site" / "nvidia")
        build_mxnet(root, LINKED_BY_MXNET, f"-Wl,--disable-new-dtags,-rpath,{root / 'system'}")
        assert loaded(root)["libcudnn.so.8"] == "system"

    def test_it_shares_a_library_that_is_already_loaded(self, root):
        before = f"import ctypes; ctypes.CDLL('{root}/system/libnccl.so.2')"
        expected = all_from("site", "driver") | {"libnccl.so.2": "system"}
        assert loaded(root, before=before) == expected

    def test_its_libraries_stay_out_of_the_global_scope(self, root):
        symbol = "-Wl,--defsym,only_in_cuda_11=1"
        build(in_wheel(root, "libcufft.so.10"), [], symbol)
        has = "hasattr(ctypes.CDLL({!r}), 'only_in_cuda_11')".format
        check = f"import ctypes, mxnet; assert {has('libcufft.so.10')} and not {has(None)}"
        assert "libcufft.so.10" in loaded(root, check)

    @pytest.mark.parametrize("statement", [ENGINE, "import mxnet"])
    def test_one_error_names_each_missing_library_and_its_source(self, root, statement):
        sources = {
            "libcublas.so.11": "nvidia-cublas-cu11",  # cuSOLVER is there, and only waits for it.
            "libnvrtc.so.11.2": "nvidia-cuda-nvrtc-cu11",
            "libnccl.so.2": "nvidia-nccl-cu13",
        }
        for soname in sources:
            in_wheel(root, soname).unlink()
        sources[DRIVER] = "NVIDIA driver"
        lines = complaints(root, statement, library_path="nowhere")
        assert lines.keys() == sources.keys()
        for soname, source in sources.items():
            assert "is missing" in lines[soname] and source in lines[soname]

    def test_a_part_that_cudnn_opens_later_is_missed_at_once(self, root):
        in_wheel(root, "libcudnn_adv_train.so.8").unlink()
        assert list(complaints(root)) == ["libcudnn_adv_train.so.8"]

    def test_a_damaged_library_is_not_called_missing(self, root):
        in_wheel(root, "libcufft.so.10").write_text("cut short")
        (line,) = complaints(root).values()
        assert str(in_wheel(root, "libcufft.so.10")) in line and "missing" not in line

    def test_only_what_it_links_is_needed(self, root):
        build_mxnet(root, ["libcudart.so.11.0"])
        assert loaded(root, library_path="nowhere").keys() == {"libmxnet.so", "libcudart.so.11.0"}

    def test_nothing_is_loaded_until_it_is_imported(self, root):
        assert not loaded(root, "import importlib.util; assert importlib.util.find_spec('mxnet')")

    def test_a_cpu_build_loads_none_of_the_wheels(self, root):
        build_mxnet(root, [])
        assert list(loaded(root)) == ["libmxnet.so"]

    def test_a_damaged_mxnet_is_named(self, root):
        (root / "site" / "mxnet" / "libmxnet.so").write_bytes(b"\x7fELF")
        assert "MXNet cannot be imported" in (error := run(root).stderr) and "libmxnet.so" in error


@pytest.mark.mxnet
def test_a_script_can_import_real_mxnet_after_modtrain():
    script = "import modtrain, mxnet; assert mxnet.nd.ones(3).sum() == 3"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
