"""What libraries on top of Gluon take from MXNet's inside gives what it gives there."""

import pickle
import random
from multiprocessing.pool import ThreadPool
from operator import attrgetter

import numpy as np
import pytest

import modtrain as mx
from modtrain.alias.internals import _IMPORTED
from modtrain.alias.names import counterpart
from tests.oracle import normal, on_both


def test_what_a_module_imports_in_mxnet_can_be_imported_from_it(mxnet):
    for module, paths in _IMPORTED.items():
        short = module.removeprefix("modtrain.")
        for path in paths.split():
            name, theirs = path.rpartition(".")[2], getattr(mxnet, short)
            files = [theirs, getattr(theirs, short, None)]
            assert attrgetter(path)(mxnet) in [getattr(each, name, None) for each in files]
            assert getattr(getattr(mx, short), name) is attrgetter(path)(mx)


def test_interpolations_are_chosen_alike(mxnet):
    def choices(choose):
        random.seed(0)
        sizes = [(1, 1, 2, 2), (2, 2, 1, 1), (2, 1, 1, 2), (2, 2, 2, 3)]
        return [choose(9), *(choose(interp, each) for interp in (0, 9, 10) for each in sizes)]

    ours = counterpart("mxnet.image.image._get_interp_method")
    assert choices(ours) == choices(mxnet.image.image._get_interp_method)


def test_files_are_sought_in_the_same_mirror(mxnet, monkeypatch):
    monkeypatch.setenv("MXNET_GLUON_REPO", "file:///mirror")

    def urls(mx):
        return [mx.gluon.utils._get_repo_url(), mx.gluon.utils._get_repo_file_url("a/b", "c.zip")]

    assert urls(mx) == urls(mxnet)


def test_nested_arrays_are_flattened_regrouped_and_moved(mxnet):
    def run(mx):
        nested = [mx.nd.ones(1), [mx.nd.ones(2), mx.nd.ones(3)]]
        leaves, structure = mx.gluon.block._flatten(nested, "input")
        moved = mx.gluon.data.dataloader._as_in_context(nested, mx.cpu(1))
        doubled = mx.gluon.block._regroup([each * 2 for each in leaves], structure)
        return doubled, moved, str(moved[1][0].context), isinstance(moved[0], mx.gluon.tensor_types)

    on_both(mxnet, run)


@pytest.mark.parametrize("hybridize", [False, True])
def test_a_parameter_may_stand_in_for_another_and_change_what_the_block_reads(mxnet, hybridize):
    """As weight dropout does."""

    def run(mx):
        class Halved(mx.gluon.Parameter):
            def data(self, ctx=None):
                return self._check_and_get(self._data, ctx) / 2

        layer = mx.gluon.nn.Dense(2, in_units=3, use_bias=False)
        layer.initialize(mx.init.One())
        old, new = layer.weight, Halved(layer.weight.name, shape=(2, 3))
        layer._reg_params["weight"] = layer.params._params[old.name] = new
        for name in ("_data", "_grad", "_ctx_list", "_ctx_map", "_trainer"):
            setattr(new, name, getattr(old, name))
        layer.hybridize(hybridize)
        with mx.autograd.record():
            output = layer(mx.nd.array(normal(0, 4, 3)))
        output.backward()
        return output, new.grad(), old._grad, str(old._ctx_list)

    on_both(mxnet, run)


def pickled_batch(positions):
    return pickle.dumps(mx.nd.array(positions))


def test_a_loaders_own_pool_gives_its_batches_in_order():
    class Batches(mx.gluon.data.dataloader._MultiWorkerIter):
        def _push_next(self):
            if (positions := next(self._iter, None)) is not None:
                sent = self._worker_pool.apply_async(self._worker_fn, [positions])
                self._data_buffer[self._sent_idx] = sent
                self._sent_idx += 1

    with ThreadPool(2) as pool:
        batches = Batches(pool, None, [[0, 1], [2, 3], [4]], worker_fn=pickled_batch, prefetch=0)
        batches._push_next()
        assert [each.asnumpy().tolist() for each in batches] == [[0, 1], [2, 3], [4]]


def test_moving_a_parameter_without_values_is_a_value_error():
    with pytest.raises(ValueError, match="has no values"):
        mx.gluon.Parameter("weight", shape=(2,)).reset_ctx(mx.cpu(1))


def test_an_operators_attributes_may_be_any_objects(mxnet):
    def run(mx):
        given = {"__init__": mx.init.Xavier(), "lr_mult": 0.5}
        layer = mx.sym.FullyConnected(data := mx.sym.var("x"), num_hidden=2, name="fc", attr=given)
        block = mx.gluon.SymbolBlock(layer, data)
        block.initialize(mx.init.One())
        return block(mx.nd.array(np.eye(2))), layer.attr("__lr_mult__")

    on_both(mxnet, run)
