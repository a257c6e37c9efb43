import pickle
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import FormatError, UnsupportedError
from modtrain.optimizer.flat import FlatUpdater, Slot
from modtrain.optimizer.mxnet_states import read_mxnet_states

NAMES = ["fc_weight", "fc_bias", "bn_gamma", "bn_beta"]
# MXNet 1.9.1 wrote this after one step of SGD(learning_rate=1, momentum=0.9, rescale_grad=1) on two
# devices, for a FullyConnected of one unit, rows [1, 2] and [3, 4], and its output as the loss.
KEPT = Path(__file__).with_name("momentum.states")


def trained(mxnet, devices=1, kvstore="local", fixed=None, optimizer="adam", dtype="f4", **rule):
    net = mxnet.sym.Cast(mxnet.sym.Variable("data"), np.dtype(dtype).name)
    if dtype == "f4":
        net = mxnet.sym.FullyConnected(net, num_hidden=3, name="fc")
        net = mxnet.sym.BatchNorm(net, fix_gamma=False, name="bn")
    else:
        net = mxnet.sym.broadcast_mul(net, mxnet.sym.Variable("fc_weight", shape=(2,), dtype=dtype))
    net = mxnet.sym.SoftmaxOutput(mxnet.sym.Cast(net, "float32"), name="softmax")
    contexts = [mxnet.cpu(i) for i in range(devices)]
    module = mxnet.mod.Module(net, context=contexts, fixed_param_names=fixed)
    data = np.random.RandomState(0).randn(24, 2)
    batches = mxnet.io.NDArrayIter(data, data[:, 0] > 0, 12)
    module.fit(batches, kvstore=kvstore, optimizer=optimizer, optimizer_params=rule, num_epoch=1)
    return module, module._updater or module._kvstore._updater


def values(state):
    if isinstance(state, tuple):
        return tuple(map(values, state))
    return None if state is None else state.asnumpy().tolist()


@pytest.mark.parametrize(("devices", "on_kvstore"), [(1, 1), (2, 1), (2, 0), (3, 0)])
@pytest.mark.parametrize("fixed", [[], NAMES[:2], NAMES[2:], NAMES[1:]])
def test_each_state_finds_its_parameter(mxnet, tmp_path, monkeypatch, devices, on_kvstore, fixed):
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", str(on_kvstore))
    module, updater = trained(mxnet, devices, fixed=fixed)
    module.save_optimizer_states(tmp_path / "a.states")
    expected = {
        name: values(updater.states[name if module._update_on_kvstore else index * devices])
        for index, name in enumerate(NAMES)
        if name not in fixed
    }
    states, counts, num_update = read_mxnet_states(tmp_path / "a.states", NAMES)
    assert {name: values(state) for name, state in states.items()} == expected
    assert (counts, num_update) == ({}, None)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(("devices", "kvstore"), [(1, "local"), (2, "local"), (2, None)])
def test_a_saved_optimizer_gives_the_counts(mxnet, tmp_path, protocol, devices, kvstore):
    schedule = mxnet.lr_scheduler.FactorScheduler(5, np.float64(0.5))
    _, updater = trained(mxnet, devices, kvstore, lr_scheduler=schedule, begin_num_update=5)
    # Python 2 writes protocol 0, with the module names that protocols 0 to 2 keep to this day.
    path = tmp_path / "a.states"
    path.write_bytes(pickle.dumps((updater.states, updater.optimizer), protocol))
    states, counts, num_update = read_mxnet_states(path, NAMES)
    assert [state[0].shape for state in states.values()] == [(3, 2), (3,), (3,), (3,)]
    assert (counts, num_update) == (dict.fromkeys(NAMES, 7), 7)


@pytest.mark.parametrize(
    ("name", "rule", "position"),
    [("sgd", {}, 0), ("sgd", {"momentum": 0.9}, 0), ("adam", {}, 1)],
)
def test_a_master_copy_is_dropped_on_loading(mxnet, tmp_path, name, rule, position):
    module, theirs = trained(mxnet, optimizer=name, dtype="f2", multi_precision=True, **rule)
    module.save_optimizer_states(tmp_path / "a.states")
    state = read_mxnet_states(tmp_path / "a.states", ["fc_weight"]).states["fc_weight"]
    optimizer = mx.optimizer.create(name, multi_precision=True, **rule)
    ours = FlatUpdater(optimizer, [Slot(0, 0, (2,), (1,))])
    ours.load_states({0: state})
    assert values(ours.states[0]) == values(theirs.states[0][position])


def test_a_kept_file_is_read_without_mxnet():
    states = read_mxnet_states(KEPT, NAMES[:2]).states
    assert list(map(values, states.values())) == [[[-4, -6]], [-2]]


def test_python_2s_strings_and_first_array_format_are_read(tmp_path):
    raw = np.int32([1, 1, 1, 0, 0]).tobytes() + np.float32(2).tobytes()
    (tmp_path / "a.states").write_bytes(
        b"(dp0\nS'fc_bias'\np1\ncmxnet.ndarray\nNDArray\np2\n(Ntp3\nRp4\n(dp5\nS'handle'\np6\n"
        b"c__builtin__\nbytearray\np7\n(V" + raw + b"\np8\nS'latin-1'\np9\ntp10\nRp11\nsbs."
    )
    assert values(read_mxnet_states(tmp_path / "a.states", NAMES).states["fc_bias"]) == [2]


def test_another_models_file_is_refused(tmp_path):
    with pytest.raises(FormatError, match="momentum.states.*fc_weight"):
        read_mxnet_states(KEPT, ["conv_weight", "fc_bias"])
    (tmp_path / "a.states").write_bytes(pickle.dumps({0: None, 1: None, 7: None}))
    with pytest.raises(FormatError, match="a.states.*3 optimizer states.*4 parameters"):
        read_mxnet_states(tmp_path / "a.states", NAMES)


def test_code_in_a_file_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "made",)

    (tmp_path / "a.states").write_bytes(pickle.dumps({0: MakesFolder()}))
    with pytest.raises(FormatError, match="a.states.*pathlib.*not allowed"):
        read_mxnet_states(tmp_path / "a.states", NAMES)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"PK\x03\x04",
        pickle.dumps([1, 2]),
        pickle.dumps({0: torch.ones(1)}),
        pickle.dumps({0: None, "fc_bias": None}),
        b"Nr\xff\xff\xff\x7f.",
        b"\x8e" + (2**50).to_bytes(8, "little"),
        b"}N" + b"\x85" * 100_000 + b"Ns.",
        b"}K\x00]q\x00h\x00as.",
        b"}K\x00N" + (b"q\x00\x85(" + b"h\x00" * 200 + b"t\x86") * 7 + b"s.",
        b"}K\x00cmxnet.ndarray\nNDArray\n)R}Vhandle\ncbuiltins\nbytearray\n(I99999999999\ntRsbs.",
    ],
    # Numbered, as a tensor's pickle has its address, which differs between pytest's workers.
    ids=lambda _: "pickle",
)
def test_a_foreign_or_hostile_file_is_named(tmp_path, data):
    (tmp_path / "a.states").write_bytes(data)
    with pytest.raises(FormatError, match="a.states"):
        read_mxnet_states(tmp_path / "a.states", NAMES)


def test_any_cut_or_changed_byte_gives_states_or_our_error(tmp_path):
    whole, path = KEPT.read_bytes(), tmp_path / "a.states"
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(FormatError, match="a.states"):
            read_mxnet_states(path, NAMES)
        for byte in np.random.RandomState(place).bytes(4):
            path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            with suppress(FormatError, UnsupportedError):
                read_mxnet_states(path, NAMES)
