import copy
import inspect
import pickle
from contextlib import suppress

import pytest

import modtrain as mx
from modtrain.alias.absent import StandIn
from modtrain.errors import UnsupportedError

USES = {
    "gluon.contrib.estimator.Estimator": lambda: mx.gluon.contrib.estimator.Estimator(None),
    "autograd.get_symbol": lambda: mx.autograd.get_symbol,
    "np.pi": lambda: 2 * mx.np.pi,
    "contrib.onnx.import_model": lambda: mx.contrib.onnx.import_model("a"),
    "ndarray.sparse.zeros": lambda: mx.nd.sparse.zeros("csr", (2, 2)),
    "io.LibSVMIter": lambda: mx.io.LibSVMIter("data.t"),
    "set_np_shape": lambda: mx.set_np_shape,
    "ndarray.NDArray.as_np_ndarray": lambda: mx.nd.ones(1).as_np_ndarray(),
    "symbol.Symbol.optimize_for": lambda: mx.sym.var("x").optimize_for("MKLDNN"),
    "symbol.Correlation": lambda: mx.sym.Correlation(),
    "Module._updater": lambda: mx.mod.Module(mx.sym.var("data"))._updater,
    "group2ctxs": lambda: mx.mod.Module(mx.sym.var("data"), group2ctxs={"a": mx.cpu()}),
    "group2ctx": lambda: mx.sym.var("x").simple_bind(mx.cpu(), group2ctx={"a": mx.cpu()}, x=(1,)),
    "csr": lambda: mx.nd.ones((1, 1)).tostype("csr"),
    "row_sparse": lambda: mx.sym.var("x", stype="row_sparse"),
    "compression": lambda: mx.kv.create().set_gradient_compression({"type": "2bit"}),
    "io.MXDataIter": lambda: type("Own", (mx.io.MXDataIter,), {})(),
}


@pytest.mark.parametrize("name", USES)
def test_using_what_we_lack_names_it_and_the_page(name):
    with pytest.raises(UnsupportedError, match=rf"{name}\b.*docs/migrating\.md"):
        USES[name]()


def test_importing_what_we_lack_is_no_error_but_a_typo_is():
    from modtrain.io import LibSVMIter

    assert not isinstance(mx.nd.ones(1), (mx.nd.sparse.CSRNDArray, LibSVMIter))
    with pytest.raises(UnsupportedError, match="LibSVMIter"):
        LibSVMIter("data.t")
    with pytest.raises(ImportError):
        from modtrain.io import LibSMVIter  # noqa: F401


def test_a_class_that_we_lack_can_be_named_in_except_and_isinstance():
    assert not isinstance(mx.nd.ones(1), mx.io.LibSVMIter)
    assert not issubclass(int, mx.nd.sparse.RowSparseNDArray)
    with pytest.raises(KeyError), suppress(mx.base.NotImplementedForSymbol):
        try:
            raise KeyError
        except mx.base.NotSupportedForSparseNDArray:
            pass


def test_hasattr_says_no():
    assert not hasattr(mx.io, "LibSVMIter")
    assert getattr(mx.sym.var("x"), "optimize_for", None) is None


@pytest.mark.parametrize("owner", [mx, mx.io, mx.dali, mx.nd.ones(1)], ids=type)
def test_a_name_that_mxnet_lacks_too_is_pythons_own_error(owner):
    with pytest.raises(AttributeError, match="has no attribute 'nonsense'") as caught:
        _ = owner.nonsense
    assert caught.type is AttributeError


def test_the_error_survives_the_way_back_from_a_worker():
    with pytest.raises(AttributeError) as caught:
        _ = mx.set_np_shape
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(copy.copy(caught.value))


@pytest.mark.parametrize(
    "path",
    [
        *("nd", "sym", "nd.contrib", "sym.contrib", "nd.random", "io", "mod", "model", "metric"),
        *("init", "optimizer", "callback", "kv", "recordio", "base", "img", "rnn", "test_utils"),
        *("autograd", "gluon", "gluon.nn", "gluon.utils", "gluon.data", "profiler", "util"),
    ],
)
def test_each_of_mxnets_functions_and_classes_is_here_or_explained(mxnet, path):
    ours, theirs = mx, mxnet
    for part in path.split("."):
        ours, theirs = getattr(ours, part), getattr(theirs, part)
    assert not isinstance(ours, StandIn)
    homes = (theirs.__name__, theirs.__name__.removeprefix("mxnet."))  # Operators say the latter.
    for name, value in inspect.getmembers(theirs, callable):
        is_public = not name.startswith(("_", "backward_"))
        if is_public and getattr(value, "__module__", "").startswith(homes):
            try:
                getattr(ours, name)
            except UnsupportedError as error:
                assert name in str(error)


def test_each_of_mxnets_modules_is_here_or_explained(mxnet):
    names = [name for name, _ in inspect.getmembers(mxnet, inspect.ismodule) if name[0] != "_"]
    missing = [name for name in names if not hasattr(mx, name)]
    assert missing == []
