"""Windows that an sm_90 card gives to its own kernels, against the float64 reference."""

import jax
import numpy as np
import pytest
from backends import CPU, CUDA, HOPPER, ON_GPU, oracle
from helpers import (
    assert_close,
    assert_same_bits,
    attend_in,
    grid_problem,
    launches,
    normal,
    with_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxknn import Window, _native
from jaxknn._second_pass import Runs

pytestmark = pytest.mark.cuda
# Between them these reach every build of the three kernels.
CASES = {
    "causal_1d": (Window((128,), causal=True), (500,), {"dim": 64}),
    "wide_1d": (Window((65,)), (250,), {"dim": 128}),
    "lines_of_14": (Window((7, 7)), (47, 24), {"dim": 56, "value_dim": 40}),
    "lines_of_20": (Window((13, 13)), (31, 24), {"dim": 64}),
    "shared_keys": (Window((9, 11), dilation=(2, 1)), (47, 15), {"dim": 48, "heads": 2}),
    "strided_3d": (Window((3, 8, 8), stride=(2, 4, 4)), (5, 12, 12), {"dim": 96}),
    "two_videos": (Window((3, 5, 5), causal=(True, False, False)), (7, 8, 8), {"batch": (2,)}),
    "whole_line": (Window((240,)), (240,), {"dim": 64}),
    "whole_grid": (Window((16, 16)), (16, 16), {"dim": 72, "value_dim": 128}),
    "three_panels": (Window((9, 9)), (17, 15), {"dim": 136, "value_dim": 192}),
    "four_panels": (Window((70,), causal=True), (150,), {"dim": 256, "value_dim": 200, "heads": 2}),
    "wide_extra_keys": (Window((33,)), (100,), {"dim": 8, "value_dim": 256, "extras": 40}),
    "extra_keys": (Window((97,)), (250,), {"dim": 64, "extras": 70}),
    "extra_keys_in_runs": (Window((5, 9)), (32, 33), {"dim": 72, "value_dim": 8, "extras": 3}),
    "shared_extra_keys": (
        Window((9,)),
        (70,),
        {"dim": 16, "heads": 2, "batch": (2,), "extras": 130},
    ),
}


def problem(case, dtype="bfloat16"):
    window, grid, options = CASES[case]
    options = {"heads": 1, "key_heads": 1, "dim": 80} | options
    return with_gradients(attend_in(window)), grid_problem(window, grid, dtype, **options)[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(case, dtype):
    function, inputs = problem(case, dtype)
    assert_close(HOPPER.run(function, inputs, None), oracle(function, inputs, None), dtype)


@pytest.mark.parametrize("case", CASES)
def test_the_cases_take_other_kernels_than_with_a_mask(case):
    window, grid, _ = CASES[case]
    inputs, attend = problem(case)[1], attend_in(window)
    plain, masked = (HOPPER.run(attend, inputs, mask) for mask in (None, np.ones(grid, bool)))
    assert_close(plain, masked, "bfloat16")
    with HOPPER.context():
        assert (plain[0] != masked[0]).any() == _native.has_hopper_kernels()


@pytest.mark.parametrize("scale", [0, -0.5, 1e-30, 300, 1e7, -1e7])
def test_any_scale(scale):
    function, inputs = problem("lines_of_14")
    inputs["scale"] = np.float32(scale)
    (output, logsumexp), gradients = HOPPER.run(function, inputs, None)
    (want, want_logsumexp), want_gradients = oracle(function, inputs, None)
    assert_close((output, gradients["value"]), (want, want_gradients["value"]), "bfloat16")
    assert_close(logsumexp, want_logsumexp)


def test_items_long_enough_for_a_block_each(monkeypatch):
    monkeypatch.setattr(Runs, "of", lambda _: Runs(4300, 3, 1))
    window = Window((2,))
    inputs = grid_problem(window, (4300,), "bfloat16", heads=1, dim=72, extras=3)
    function = with_gradients(attend_in(window))
    assert_close(HOPPER.run(function, *inputs), oracle(function, *inputs), "bfloat16")


def test_batch_axes_broadcast():
    window = Window((65,))
    inputs, _ = grid_problem(window, (190,), "bfloat16", heads=1, dim=96, batch=(2, 1))
    inputs["key"] = normal(0, (2, 190, 1, 96), "bfloat16")
    inputs["value"] = inputs["value"][0, 0]
    function = with_gradients(attend_in(window))
    assert_close(HOPPER.run(function, inputs, None), oracle(function, inputs, None), "bfloat16")


def test_cotangents_share_one_forward_pass():
    inputs, attend = problem("three_panels")[1], attend_in(CASES["three_panels"][0])

    def gradients(x, cotangents, implementation):
        return jax.vmap(jax.vjp(lambda x: attend(x, None, implementation)[0], x)[1])(cotangents)

    arguments = inputs, normal(0, (2, *inputs["value"].shape), "bfloat16")
    assert_close(HOPPER.run(gradients, *arguments), oracle(gradients, *arguments), "bfloat16")


@pytest.mark.parametrize("case", ["extra_keys", "extra_keys_in_runs"])
def test_extra_keys_take_one_pass_with_every_transformation(case):
    function, inputs = problem(case, "float16")
    with HOPPER.context():
        lowered = jax.jit(lambda x: function(x, None)).lower(inputs)
        calls = lowered.as_text().count("callback") if not ON_GPU else len(launches(lowered))
        assert calls == (2 if _native.has_hopper_kernels() else 4)

    def second_order(x, _, implementation):
        def gradients(x):
            found = function(x, None, implementation=implementation)[1]
            return found["query"], found["extra_key"], found["scale"] / 64

        return with_gradients(gradients)(x)

    def mapped(x, _, implementation):
        def run(extra_key):
            return function(x | {"extra_key": extra_key}, None, implementation=implementation)

        return jax.vmap(run)(jax.numpy.stack([x["extra_key"], -x["extra_key"]]))

    for transformed in (second_order, mapped):
        want = oracle(transformed, inputs, None)
        assert_close(HOPPER.run(transformed, inputs, None), want, "bfloat16")


@pytest.mark.parametrize("sharded", [False, True])
def test_extra_keys_run_on_the_cpu_beside_a_hopper_card(monkeypatch, sharded):
    function, inputs = problem("shared_extra_keys")
    want = oracle(function, inputs, None)
    monkeypatch.setattr(_native, "has_hopper_kernels", lambda platform="cuda": platform == "cuda")
    if sharded:
        mesh = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])
        inputs = {
            k: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*["batch"][: x.ndim])))
            for k, x in inputs.items()
        }
    assert_close(CPU.run(function, inputs, None), want, "bfloat16")


def test_nan_stays_in_its_batch_entry():
    function, inputs = problem("two_videos")
    (want, _), want_gradients = HOPPER.run(function, inputs, None)
    for name in ("query", "key", "value"):
        inputs[name][1] = np.nan
    (output, _), gradients = HOPPER.run(function, inputs, None)
    assert_same_bits(output[0], want[0])
    for name in ("query", "key", "value"):
        assert_same_bits(gradients[name][0], want_gradients[name][0])


@settings(max_examples=15 if ON_GPU else 6)
@given(st.integers(0, 2**16))
def test_random_windows(seed):
    random = np.random.default_rng(seed)
    rank = random.integers(1, 4)
    size = random.integers([60, 8, 4][rank - 1], [200, 15, 7][rank - 1], rank)
    stride = np.where(random.random(rank) < 0.5, 1, random.integers(1, size + 1))
    dilation = 1 + (np.arange(rank) == random.integers(0, 2 * rank))
    grid = size * dilation + random.integers(0, [200, 12, 4][rank - 1], rank)
    window = Window(
        list(size),
        dilation=list(dilation),
        stride=list(stride),
        causal=list(random.random(rank) < 0.3),
    )
    dtype, dim = ["bfloat16", "float16"][seed % 2], 8 * random.integers(7, 33)
    inputs = grid_problem(window, tuple(grid), dtype, heads=1, dim=dim)
    function = with_gradients(attend_in(window))
    assert_close(HOPPER.run(function, *inputs), oracle(function, *inputs), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_many_items_for_each_block_give_each_entry_its_own_bits(case):
    function, inputs = problem(case)

    def many(inputs, mask, implementation):
        copies = jax.tree.map(lambda x: jax.numpy.broadcast_to(x, (400, *x.shape)), inputs)
        return jax.vmap(lambda x: function(x, mask, implementation=implementation))(copies)

    got, want = (CUDA.run(f, inputs, None) for f in (many, function))
    assert_close(jax.tree.map(lambda x: x[0], got), want, "bfloat16")
    for x in (*got[0], *(got[1][name] for name in ("query", "key", "value"))):
        assert (x == x[0]).all()
