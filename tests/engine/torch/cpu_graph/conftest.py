import pytest
import torch

from modtrain.engine.torch.cpu_graph.kernels import build


@pytest.fixture(params=[("own", 1), ("own", 3), ("other", 2)], ids=str)
def machine(request, monkeypatch):
    """A number of threads, and this CPU's vectors or the other kind, all as those of AVX2."""
    vectors, threads = request.param
    if vectors == "other":
        lanes = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
        monkeypatch.setattr(build, "_target", lambda: f"-DLANES={lanes} -mavx2 -mfma")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    yield
    torch.set_num_threads(before)
