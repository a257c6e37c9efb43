"""`modtrain inspect` on scripts."""

from pathlib import Path

LACKING = """\
import mxnet as mx, horovod.mxnet as hvd
from mxnet import np as mnp, gluon, rtc
from mxnet.gluon.contrib.estimator import Estimator
from mxnet.io import *
raise SystemExit("never run")
layers = gluon.contrib.nn
class Net(gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        return F.contrib.foreach(F.relu(x).sum())
mnp.ones(2), mx.nd.sparse.csr_matrix(mx.nd.ones(2).asnumpy())
Estimator(layers.SparseEmbedding(1, 2), layers.Identity())
LibSVMIter(), NDArrayIter(), hvd.init(), hvd.alltoall()
"""


def test_it_lists_the_absent_names_that_a_script_uses_with_their_lines(run):
    Path("train.py").write_text(LACKING)
    result = run("inspect train.py")
    assert result.code == 1
    assert result.out.splitlines()[:-1] == [
        "train.py:9: mxnet.ndarray.contrib.foreach",
        "train.py:10: mxnet.nd.sparse.csr_matrix",
        "train.py:10: mxnet.np.ones",
        "train.py:11: mxnet.gluon.contrib.estimator.Estimator",
        "train.py:11: mxnet.gluon.contrib.nn.SparseEmbedding",
        "train.py:12: horovod.mxnet.alltoall",
        "train.py:12: mxnet.io.LibSVMIter",
    ]


def test_scripts_that_run_here_lack_nothing(run):
    result = run(f"inspect {Path(__file__).parents[1] / 'scripts'}")
    assert result.code == 0
    assert result.out.endswith("script(s) use nothing that modtrain lacks\n")


def test_a_folder_is_read_in_any_encoding_and_what_cannot_be_is_named(run):
    for folder in ("project/tools", "project/env"):
        Path(folder).mkdir(parents=True)
    Path("project/env/pyvenv.cfg").touch()
    Path("project/env/library.py").write_text(LACKING)
    Path("project/old.py").write_text("import mxnet\nprint 'hello'\n")
    Path("project/tools/a.py").write_bytes(
        "# coding: gbk\r\n# 训练\r\nimport mxnet\r\n".encode("gbk")
    )
    result = run("inspect project")
    assert result.code == 2
    assert result.out.startswith("project/old.py:2: not read, as it is not Python 3")
    assert result.out.endswith("1 script(s) use nothing that modtrain lacks\n")
    assert "No such file" in run("inspect absent.py").err
