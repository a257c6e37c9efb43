"""Recording, and gradients of imperative code. Each operator's are in tests/ops/test_table.py."""

import gc
import threading
import weakref

import numpy as np
import pytest

import modtrain as mx
from modtrain import autograd, nd
from modtrain.errors import CallOrderError, ModtrainWarning, ShapeError, UnsupportedError
from tests.oracle import normal, on_both


def variable(values=(1, 2, 3), mx=mx, grad_req="write"):
    array = mx.nd.array(values)
    array.attach_grad(grad_req)
    return array


def grad(array):
    return array.grad.asnumpy().tolist()


METHODS = {
    "copy": lambda mx, x: x.copy(),
    "copyto": lambda mx, x: x.copyto(mx.cpu(1)),
    "as_in_context": lambda mx, x: x.as_in_context(mx.cpu(1)) * 2,
    "astype": lambda mx, x: x.astype("float64"),
    "T": lambda mx, x: x.T,
    "reshape": lambda mx, x: x.reshape(0, -1),
    "expand_dims": lambda mx, x: x.expand_dims(1).flatten(),
    "broadcast_to": lambda mx, x: x[:, :1].broadcast_to((3, 5, 2)),
    "row": lambda mx, x: x[1],
    "rows": lambda mx, x: x[1:],
    "value": lambda mx, x: x[1, 2, 0],
    "column": lambda mx, x: x[:, 2],
    "backwards": lambda mx, x: x[::-1, ::2],
    "listed": lambda mx, x: x[[0, 2, 0]],
    "indexed": lambda mx, x: x[mx.nd.array([2, 2]), mx.nd.array([1, 1])],
    "iterated": lambda mx, x: sum(row * row for row in x),
    "array": lambda mx, x: mx.nd.array(x * x),
    "moveaxis": lambda mx, x: mx.nd.moveaxis(x, 0, 2),
    "signs": lambda mx, x: (2 - x) ** 2 / (abs(x) + 1) - x * (x > 0),
    "detach": lambda mx, x: x * x.detach(),
    "split": lambda mx, x: x.split(2, axis=1)[1],
    "boolean_mask": lambda mx, x: mx.nd.contrib.boolean_mask(x, mx.nd.array([1, 0, 1])),
}


@pytest.mark.parametrize("method", METHODS)
def test_array_methods_have_mxnets_gradients(mxnet, method):
    def run(mx):
        x = variable(normal(0, 3, 4, 2), mx)
        with mx.autograd.record():
            y = METHODS[method](mx, x)
        y.backward(mx.nd.array(normal(1, *y.shape), y.context, y.dtype))
        return y, x.grad

    on_both(mxnet, run)


def scenario(function):
    SCENARIOS[function.__name__] = function


SCENARIOS = {}


@scenario
def write_replaces_and_add_accumulates(mx):
    written, added, ignored = (variable(mx=mx, grad_req=req) for req in ("write", "add", "null"))
    for _ in range(2):
        with mx.autograd.record():
            y = written * added * ignored
        y.backward()
    return written.grad, added.grad, ignored.grad


@scenario
def a_variable_behind_a_blocked_gradient_gets_zeros(mx):
    x, unused = variable(mx=mx), variable(mx=mx)
    x.grad[:], unused.grad[:] = 7, 7
    with mx.autograd.record():
        y = mx.nd.BlockGrad(x * x)
    y.backward()
    return x.grad, unused.grad, bool(x._fresh_grad), bool(unused._fresh_grad)


@scenario
def a_result_is_a_constant_after_its_backward_pass(mx):
    x = state = variable(mx=mx)
    for _ in range(3):
        with mx.autograd.record():
            state = state * x
        state.backward()
    return x.grad


@scenario
def a_retained_graph_serves_again(mx):
    x = variable(mx=mx, grad_req="add")
    with mx.autograd.record():
        trunk = x * x
        first, second = trunk * 2, trunk * x
    first.backward(retain_graph=True)
    second.backward()
    return x.grad


@scenario
def several_heads_with_and_without_gradients(mx):
    x = variable(mx=mx)
    with mx.autograd.record():
        heads = [x * x, x.exp()]
    mx.autograd.backward(heads, [None, mx.nd.array([1, 0, 2])])
    return x.grad


@scenario
def attaching_a_gradient_cuts_the_graph(mx):
    x = variable(mx=mx)
    with mx.autograd.record():
        y = x * x
        y.attach_grad()
        z = y * x
    z.backward()
    return x.grad, y.grad


@scenario
def nothing_is_recorded_in_a_pause(mx):
    x = variable(mx=mx)
    with mx.autograd.record():
        with mx.autograd.pause():
            constant = x * x
        y = constant * x
    y.backward()
    return x.grad


@scenario
def marked_variables_use_the_given_arrays(mx):
    x, gradient = mx.nd.array([1, 2]), mx.nd.ones(2)
    mx.autograd.mark_variables([x], [gradient], "add")
    with mx.autograd.record():
        y = x * x
    y.backward()
    return gradient


@scenario
def third_order(mx):
    x = variable(mx=mx)
    with mx.autograd.record():
        y = mx.nd.sin(x)
        for _ in range(2):
            (y,) = mx.autograd.grad(y, [x], create_graph=True)
    untouched = x.grad.copy()
    y.backward()
    return y, untouched, x.grad


@scenario
def weights_are_updated_in_place_between_steps(mx):
    w = variable(mx=mx)
    for step in range(3):
        with mx.autograd.record():
            loss = (w * w).sum()
        loss.backward()
        if step:
            w -= 0.1 * w.grad
        else:
            w[:] = w - 0.1 * w.grad
    return w, w.grad


@scenario
def a_fresh_array_is_filled_while_recording(mx):
    x, filled = variable(mx=mx), mx.nd.zeros(3)
    with mx.autograd.record():
        filled[:] = x * x
        y = filled * 2
    y.backward()
    return x.grad


@scenario
def a_loss_head_ignores_the_gradient_that_reaches_it(mx):
    x = variable(normal(0, 2, 3), mx)
    with mx.autograd.record():
        y = 5 * mx.nd.SoftmaxOutput(x * 2, mx.nd.array([0, 2]))
    y.backward()
    return y, x.grad


@scenario
def statistics_move_in_each_backward_pass_that_trains(mx):
    x, seen = variable(normal(0, 4, 2), mx), []
    scale_and_shift, states = (mx.nd.ones(2), mx.nd.zeros(2)), (mx.nd.zeros(2), mx.nd.ones(2))

    def note(*more):
        mx.nd.waitall()
        seen.append([each.asnumpy() for each in (*states, *more)])

    with mx.autograd.record():
        y = mx.nd.BatchNorm(x, *scale_and_shift, *states) * x
    note(y)
    for _ in range(2):
        y.backward(retain_graph=True)
        note(x.grad)
    with mx.autograd.record(train_mode=False):
        y = mx.nd.Dropout(mx.nd.BatchNorm(x, *scale_and_shift, *states))
    y.backward(train_mode=False)
    note(y, x.grad)
    return seen


@scenario
def the_modes_nest(mx):
    ag, seen = mx.autograd, []

    def note():
        seen.append([bool(ag.is_recording()), bool(ag.is_training())])

    for outer in (ag.record, ag.pause, ag.train_mode, lambda: ag.record(False)):
        for inner in (ag.record, ag.pause, ag.predict_mode, lambda: ag.pause(True)):
            with outer():
                with inner():
                    note()
                note()
    seen.append([bool(ag.set_training(True)), bool(ag.set_training(False))])
    note()
    return seen


@scenario
def a_function_has_its_own_gradient(mx):
    class Scaled(mx.autograd.Function):
        def forward(self, x, y):
            self.save_for_backward(x, y)
            return x * y, x + mx.autograd.is_recording()

        def backward(self, first, second):
            x, y = self.saved_tensors
            return first * y * 10 + second, first * x

    x, y = variable(mx=mx), variable([4, 5, 6], mx)
    with mx.autograd.record():
        product, same = Scaled()(x * 2, y)
        total = product + same * 3
    total.backward()
    return total, x.grad, y.grad


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_behaves_as_mxnet(mxnet, name):
    on_both(mxnet, SCENARIOS[name])


def test_writes_that_mxnet_refuses_while_recording_have_the_true_gradient():
    x, rows = variable(), nd.zeros((2, 3))
    with autograd.record():
        y = x * 2
        y += x
        y *= x
        y[0] = 0
        rows[1], rows[0, ::-1] = y, x
        nd.square(rows, out=(squares := nd.zeros((2, 3))))
        joined = nd.concatenate([squares, rows])
    joined.backward()
    # Row 0 is x reversed, and row 1 is 3 * x ** 2 but for its first value.
    assert grad(x) == [2 * v + 1 + (36 * v**3 + 6 * v) * (v > 1) for v in (1, 2, 3)]


def test_a_write_that_would_spoil_a_gradient_is_an_error():
    x = variable()
    with autograd.record():
        with pytest.raises(CallOrderError, match="cannot be written to while autograd"):
            x += 1
        y = x * 2
        z = y * y
        y[:] = 0
    with pytest.raises(CallOrderError, match="overwritten after it had been used"):
        z.backward()


def test_a_backward_pass_without_a_graph_says_what_to_do():
    x = variable()
    with pytest.raises(CallOrderError, match=r"not computed within autograd.record\(\)"):
        (x * 2).backward()
    with autograd.record():
        constant, trunk = nd.ones(2) * 2, x * x
        first, second = trunk * 2, trunk * 3
    with pytest.raises(CallOrderError, match=r"call attach_grad\(\)"):
        constant.backward()
    with pytest.raises(ShapeError, match=r"has shape \(3,\), but its gradient has \(1,\)"):
        first.backward(nd.ones(1))
    first.backward()
    for head in (first, second):
        with pytest.raises(CallOrderError, match="retain_graph=True"):
            head.backward()
    assert grad(x) == [4, 8, 12]


def test_grad_names_a_variable_that_it_cannot_serve():
    x, other = variable(), variable()
    with autograd.record():
        y = x * x
    with pytest.raises(CallOrderError, match=r"attach_grad\(\) on variable 1"):
        autograd.grad(y, [x, y])
    with pytest.raises(CallOrderError, match="not made from variable 1"):
        autograd.grad(y, [x, other])


def test_integers_get_a_warning_for_their_gradient_of_zero():
    with pytest.warns(ModtrainWarning, match="int32 is 0"):
        nd.array([1], dtype="int32").attach_grad()


def test_a_function_serves_one_call_and_one_order():
    class Double(autograd.Function):
        def forward(self, x):
            return x * 2

        def backward(self, gradient):
            return gradient * 2

    x, double = variable(), Double()
    with autograd.record():
        y = double(x)
        with pytest.raises(CallOrderError, match="make one for each call"):
            double(x)
        with pytest.raises(UnsupportedError, match="create_graph"):
            autograd.grad(y, x, create_graph=True)


def test_dropout_follows_the_training_mode_and_its_gradient_the_mask():
    x = variable(np.ones(200))
    with autograd.record():
        y = nd.Dropout(x, p=0.5)
    y.backward()
    assert set(grad(x)) == {0, 2}
    assert grad(x) == y.asnumpy().tolist()
    with autograd.train_mode():
        assert nd.Dropout(x, p=0.5).min() == 0
    assert nd.Dropout(x, p=0.5).min() == 1


def test_a_custom_operator_is_differentiated_and_its_own_code_is_not_recorded():
    class Cube(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], in_data[0] ** 3 + autograd.is_recording())

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], 3 * in_data[0] ** 2 * out_grad[0])

    @mx.operator.register("recorded_cube")
    class CubeProp(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Cube()

    x = variable()
    with autograd.record():
        y = nd.Custom(x, op_type="recorded_cube") * 2
    y.backward()
    assert (y.asnumpy().tolist(), grad(x)) == ([2, 16, 54], [6, 24, 54])


def test_each_thread_has_its_own_modes():
    seen = []
    with autograd.record():
        (thread := threading.Thread(target=lambda: seen.append(autograd.is_recording()))).start()
        thread.join()
    assert seen == [False]


def test_a_long_graph_is_freed_without_the_collector():
    gc.disable()
    try:
        y = x = variable()
        with autograd.record():
            for _ in range(3000):
                y = y + x
        y.backward(retain_graph=True)
        gradient, kept = grad(x), weakref.ref(x.grad)
        del x, y
        assert (gradient, kept()) == ([3001] * 3, None)
    finally:
        gc.enable()


def test_a_head_that_is_given_twice_gets_both_gradients():
    """MXNet keeps only the last."""
    x = mx.nd.ones(1)
    x.attach_grad()
    with mx.autograd.record():
        y = x * 2
    mx.autograd.backward([y, y], [mx.nd.array([1]), mx.nd.array([10])])
    assert x.grad.asscalar() == 22
