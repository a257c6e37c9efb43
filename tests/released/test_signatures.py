"""Every call that the release took is still taken, and means the same."""

from pathlib import Path

import numpy as np
import pytest

import modtrain as mx
from tests.released.surface import broken_calls, broken_promises

RELEASED = Path(__file__).with_name("signatures.txt").read_text()


def test_the_released_surface_is_all_there():
    broken = list(broken_promises(RELEASED))
    assert not broken, "\n".join(broken)


def test_a_bound_module_has_the_attributes_that_scripts_reach_for():
    net = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc"))
    module = mx.mod.Module(mx.sym.SoftmaxOutput(net, name="softmax"))
    seen = []
    batches = mx.io.NDArrayIter(np.eye(4), np.zeros(4), 4)
    module.fit(batches, num_epoch=1, batch_end_callback=lambda at: seen.extend(at.locals))
    assert {"self", "data_batch", "train_data", "eval_metric"} <= set(seen)
    for holder, names in [
        (module, "binded for_training inputs_need_grad params_initialized optimizer_initialized"),
        (module, "_arg_params _aux_params _optimizer _params_dirty _preload_opt_states"),
        (module, "_data_names _label_names _output_names _state_names _param_names _aux_names"),
        (module, "_data_shapes _label_shapes"),
        (module._exec_group, "param_names param_arrays grad_arrays aux_arrays"),
        (module._exec_group, "slices data_arrays label_arrays input_grad_arrays"),
        (module._exec_group.execs[0], "arg_dict grad_dict aux_dict outputs"),
    ]:
        assert [name for name in names.split() if not hasattr(holder, name)] == []


@pytest.mark.parametrize(
    ("released", "current", "complaint"),
    [
        ("(a, b=1)", "(a=0, b=1, c=2, *, d=3)", None),
        ("(*, a=1, b=2)", "(b=2, a=1)", None),
        ("(a, /)", "(b)", None),
        ("(*args, **kwargs)", "(a=1, *, b=2)", None),
        ("(a, b)", "(b, a)", "'a' is no longer parameter 1"),
        ("(a, b=1)", "(a, *, b=1)", "'b' is no longer parameter 2"),
        ("(a)", "(a, /)", "'a' is no longer parameter 1"),
        ("(a=1)", "(a=2)", "the default of 'a' was 1 and is 2"),
        ("(*, a=None)", "(*, a)", "the default of 'a' was None and is gone"),
        ("(*, a=1)", "(**kwargs)", "'a' is gone"),
        ("(a)", "(a, *, b)", "'b' is new and has no default"),
        ("(*args)", "(a=1, *args)", "*args no longer takes what it took"),
        ("(*args)", "()", "*args no longer takes what it took"),
        ("(a, **kwargs)", "(a)", "**kwargs is gone"),
    ],
)
def test_signatures_are_compared_by_the_calls_they_take(released, current, complaint):
    assert next(broken_calls(released, current), None) == complaint


@pytest.mark.parametrize(
    ("owner", "name", "value", "complaint"),
    [
        (mx.model, "load_params", None, "model.load_params is gone"),
        (mx, "mod", mx.model, "mod is no longer module"),
        (mx.random, "seed", lambda seed_state, ctx=0: 0, "random.seed: the default of 'ctx'"),
        (mx.mod.Module, "fit", lambda self, data: 0, "module.Module.fit: 'train_data' is no"),
        (mx.mod.Module, "symbol", lambda self: 0, "module.Module.symbol was an attribute"),
        (mx.mod.SequentialModule, "META_TAKE_LABELS", "x", "META_TAKE_LABELS was 'take_labels'"),
        (mx.errors, "ShapeError", KeyError, "errors.ShapeError no longer derives from ValueError"),
    ],
)
def test_a_change_to_the_package_is_noticed(monkeypatch, owner, name, value, complaint):
    if value is None:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, value)
    assert complaint in "\n".join(broken_promises(RELEASED))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("class io.DataBatch\n    weights", "io.DataBatch.weights is gone"),
        ("$ modtrain serve", "modtrain serve is gone"),
        ("$ modtrain plot\n    --log nargs=0", "modtrain plot --log is gone"),
        ("$ modtrain plot\n    --by choice=hour", "modtrain plot --by was"),
        ("$ modtrain plot\n    -o default='a.png'", "modtrain plot -o was"),
        ("$ modtrain plot", "modtrain plot <1> is new and required"),
    ],
)
def test_a_promise_that_is_not_kept_is_noticed(text, complaint):
    assert complaint in "\n".join(broken_promises(text))
