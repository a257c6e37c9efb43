"""When a shape is compiled, and when it is captured."""

import pytest

from modtrain.engine.torch.runners.policy import Policy, Speedups


def steps_that_speed_up(policy, steps, in_a_row):
    found = {}
    for step in range(1, steps + 1):
        if speed_up := policy.count_step():
            found[step] = speed_up
        if step % in_a_row == 0:
            policy.interrupt()
    return found


@pytest.mark.parametrize(
    ("compile", "activations", "usual", "in_a_row", "step"),
    [
        (True, 100, True, 1, 1),
        (True, 100, False, 50, 3),
        (True, 100, False, 1, None),
        (False, 10**9, True, 50, None),
        ("auto", 10**9, True, 50, 200),
        ("auto", 10**9, False, 1, None),
        ("auto", 5 * 10**6, True, 50, None),
    ],
)
def test_shapes_and_step_counts_decide_when_to_compile(compile, activations, usual, in_a_row, step):
    policy = Policy(compile, False, activations, usual, kernels=False)
    found = steps_that_speed_up(policy, 500, in_a_row)
    assert next((at for at, speedups in found.items() if speedups.compiled), None) == step


@pytest.mark.parametrize(
    ("activations", "later"), [(10**6, {}), (10**7, {20: (True, True, False)})]
)
def test_a_gpu_captures_at_once_and_compiles_a_large_step_soon(activations, later):
    policy = Policy("auto", True, activations, usual=True, kernels=False)
    assert steps_that_speed_up(policy, 500, 50) == {3: CAPTURED, **later}


CAPTURED, WITH_KERNELS = Speedups(captured=True), Speedups(captured=True, with_kernels=True)


@pytest.mark.parametrize(
    ("activations", "in_a_row", "expected"),
    [
        (10**4, 50, {3: CAPTURED}),
        (10**6, 50, {3: CAPTURED, 24: WITH_KERNELS}),
        (2 * 10**6, 50, {24: WITH_KERNELS}),
        (10**8, 50, {8: WITH_KERNELS}),
        (10**6, 1, {}),
    ],
)
def test_a_shape_is_captured_and_then_gets_kernels_unless_rare(activations, in_a_row, expected):
    policy = Policy("auto", False, activations, usual=False, kernels=True)
    assert steps_that_speed_up(policy, 500, in_a_row) == expected


def test_a_changed_model_is_captured_again_at_once_unless_it_keeps_changing():
    policy = Policy("auto", False, 10**4, True, False)
    steps_that_speed_up(policy, 3, 99)
    for served, pause in ((1, 0), (5, 20), (80, 0), (300, 320), (1000, 0), (1, 0), (1, 20)):
        assert policy.note_graph("its fingerprint")
        steps_that_speed_up(policy, served, 9999)
        policy.invalidate()
        (resumed := Policy("auto", False, 10**4, True, False)).load_state_dict(*policy.state_dict())
        assert steps_that_speed_up(resumed, 400, 999) == {pause or 1: CAPTURED}
        assert steps_that_speed_up(policy, pause, 999) == ({pause: CAPTURED} if pause else {})
