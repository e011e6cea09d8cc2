"""Windows that an sm_90 device gives to its own kernels, against the float64 reference."""

import jax
import numpy as np
import pytest
from backends import CUDA, HOPPER, LARGE_WINDOW_KERNEL, ON_GPU, oracle
from helpers import (
    assert_close,
    assert_same_bits,
    attend_in,
    documents,
    grid_problem,
    normal,
    with_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxknn import Window
from jaxknn._ops import extra_keys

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
    "extra_keys": (Window((97,)), (250,), {"dim": 64, "extras": 70}),
    "shared_extra_keys": (Window((97,)), (250,), {"heads": 2, "batch": (2,), "extras": 130}),
}


def problem(case, dtype="bfloat16"):
    window, grid, options = CASES[case]
    options = {"heads": 1, "key_heads": 1, "dim": 80} | options
    return with_gradients(attend_in(window)), grid_problem(window, grid, dtype, **options)[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(case, dtype):
    function, inputs = problem(case, dtype)
    got = HOPPER.run_on([LARGE_WINDOW_KERNEL], function, inputs, None)
    assert_close(got, oracle(function, inputs, None), dtype)


def in_runs(*shape):
    return np.cumsum(normal(0, shape).ravel() > 2.2, dtype=np.int32).reshape(shape) % 4 - 1


_LINE, _BIAS = Window((100,), border="clip", before=70), {"bias": True}
# The window, its grid, the problem's options, and further keywords.
OPTIONS = {
    "mask": (Window((9, 11), dilation=(2, 1)), (47, 15), {"mask": True, "dim": 48}, {}),
    "wide_mask": (_LINE, (250,), {"mask": True, "dim": 136}, {}),
    "segments": (
        Window((3, 7, 7), border="clip"),
        (4, 12, 16),
        {"heads": 2},
        {"segment_ids": in_runs(4, 12, 16)},
    ),
    "skipped_documents": (
        Window((600,), causal=True),
        (900,),
        {"batch": (2,)},
        {"segment_ids": np.stack([documents(70, 300, -400, 130), documents(200, 300, 400) % 2])},
    ),
    "short_line": (Window((500,), causal=True), (190,), {"dim": 128}, {"lengths": np.int32([150])}),
    "periodic": (Window((19, 19), periodic=True), (24, 31), {"dim": 96, "mask": True}, {}),
    "whole_period": (Window((130,), periodic=True, dilation=2, stride=5), (260,), {}, {}),
    "periodic_planes": (
        Window((3, 7, 7), periodic=(True, False, True)),
        (5, 8, 16),
        {"batch": (2,)},
        {},
    ),
    "cap": (_LINE, (250,), {"dim": 128, "heads": 2}, {"soft_cap": 30.0}),
    "low_cap": (Window((13, 13)), (31, 24), {"dim": 64, "mask": True}, {"soft_cap": 1.5}),
    "bias": (Window((13, 13)), (31, 24), _BIAS | {"dim": 64, "heads": 2, "batch": (2,)}, {}),
    "line_bias": (Window((128,), causal=True), (500,), _BIAS | {"dim": 64}, {}),
    "odd_bias": (Window((31, 3)), (170, 3), _BIAS | {"dim": 128}, {}),
    "wide_bias": (_LINE, (250,), _BIAS | {"dim": 128, "mask": True}, {}),
    "everything": (
        Window(
            (3, 7, 6),
            periodic=(False, True, False),
            border=("clip", "shift", "clip"),
            stride=(1, 1, 2),
        ),
        (4, 12, 16),
        _BIAS | {"heads": 2, "dim": 64},
        {"soft_cap": 2.0, "segment_ids": in_runs(4, 12, 16)},
    ),
}


def with_options(case, dtype="bfloat16"):
    window, grid, options, keywords = OPTIONS[case]
    inputs, mask = grid_problem(
        window, grid, dtype, **{"heads": 1, "key_heads": 1, "dim": 80} | options
    )
    return (
        lambda x, mask, implementation: attend_in(window)(
            x, keywords | {"key_mask": mask}, implementation
        ),
        inputs,
        mask,
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", OPTIONS)
def test_options(case, dtype):
    attend, *arguments = with_options(case, dtype)
    got = HOPPER.run_on([LARGE_WINDOW_KERNEL], with_gradients(attend), *arguments)
    assert_close(got, oracle(with_gradients(attend), *arguments), dtype)


@pytest.mark.parametrize("case", ["cap", "low_cap", "bias", "line_bias", "wide_bias"])
def test_the_leaner_paths_for_a_fixed_scale(case):
    attend, inputs, mask = with_options(case, "float16")
    del inputs["scale"]
    got = HOPPER.run_on([LARGE_WINDOW_KERNEL], with_gradients(attend), inputs, mask)
    assert_close(got, oracle(with_gradients(attend), inputs, mask), "float16")


def test_a_bias_on_a_last_axis_of_one_place():
    window = Window((65, 1), dilation=(1, 2))
    inputs, _ = grid_problem(window, (250, 3), "bfloat16", heads=1, dim=128, bias=True)
    function = with_gradients(attend_in(window))
    got = HOPPER.run_on(["window_sm80"], function, inputs, None)
    assert_close(got, oracle(function, inputs, None), "bfloat16")


def test_a_fixed_bias_that_hides_keys_and_all_of_a_head():
    attend, inputs, _ = with_options("bias")
    bias = inputs.pop("position_bias")
    bias[0, :9] = bias[1] = -np.inf
    function = with_gradients(lambda x, **given: attend(x | {"position_bias": bias}, None, **given))
    got = HOPPER.run_on([LARGE_WINDOW_KERNEL], function, inputs)
    assert_close(got, oracle(function, inputs), "bfloat16")


@pytest.mark.parametrize("fixed", [(), ("scale",)])
@pytest.mark.parametrize("case", ["wide_bias", "low_cap", "periodic"])
def test_hidden_keys_may_hold_anything(case, fixed):
    attend, inputs, mask = with_options(case)
    inputs = {name: x for name, x in inputs.items() if name not in fixed}
    want = oracle(with_gradients(attend), inputs, mask)
    inputs["key"][~mask], inputs["value"][~mask] = np.nan, np.inf
    assert_close(HOPPER.run(with_gradients(attend), inputs, mask), want, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("case", OPTIONS)
def test_options_in_a_large_batch_give_the_same_bits_each_time(case):
    attend, inputs, mask = with_options(case)
    function = with_gradients(attend)

    def many(inputs, mask, implementation):
        copies = jax.tree.map(lambda x: jax.numpy.broadcast_to(x, (150, *x.shape)), inputs)
        return jax.vmap(lambda x: function(x, mask, implementation=implementation))(copies)

    got, again, want = (CUDA.run(f, inputs, mask) for f in (many, many, function))
    assert_close(jax.tree.map(lambda x: x[-1], got), want, "bfloat16")
    assert_same_bits(got, again)


@pytest.mark.parametrize("scale", [0, -0.5, 1e-30, 300, 1e7, -1e7])
def test_any_scale(scale):
    function, inputs = problem("lines_of_14")
    inputs["scale"] = np.float32(scale)
    got, want = HOPPER.run(function, inputs, None), oracle(function, inputs, None)
    assert_close(got, want, "bfloat16")
    assert_close(got[0][1], want[0][1])


@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (0.0, {"soft_cap": 5.0}),
        (-0.5, {"soft_cap": 5.0}),
        (1e-20, {"soft_cap": 1e29}),  # their ratio underflows
        (1e10, {"soft_cap": 1e-30}),  # or overflows
        (1e7, {"soft_cap": 1e20}),
        (1e7, {"position_bias": normal(0, (1, 25, 25))}),
    ],
)
def test_any_fixed_scale_with_a_cap_or_a_bias(scale, options):
    inputs = problem("lines_of_20")[1]
    del inputs["scale"]
    attend, keywords = attend_in(CASES["lines_of_20"][0]), options | {"scale": scale}
    function = with_gradients(lambda x, **given: attend(x, keywords, **given))
    got = HOPPER.run_on([LARGE_WINDOW_KERNEL], function, inputs)
    assert_close(got, oracle(function, inputs), "bfloat16")


@pytest.mark.parametrize("soft_cap", [None, 5.0])
def test_work_tiles_long_enough_for_a_block_each(monkeypatch, soft_cap):
    monkeypatch.setattr(extra_keys._Runs, "_shape", (1, 4300))
    window = Window((65,))
    inputs = grid_problem(window, (4300,), "bfloat16", heads=1, dim=72, extras=64)[0]
    keywords = {"soft_cap": soft_cap}
    function = with_gradients(lambda x, **given: attend_in(window)(x, keywords, **given))
    got = HOPPER.run_on([LARGE_WINDOW_KERNEL], function, inputs)
    assert_close(got, oracle(function, inputs), "bfloat16")


_LONG = Window((3300,), causal=True)
LONG = {
    "causal": (_LONG, (4001,), {"dim": 128, "heads": 2}, {}),
    "documents": (_LONG, (9000,), {}, {"segment_ids": documents(4100, -300, 4000, 600)}),
    "mask": (_LONG, (4001,), {"dim": 64}, {"key_mask": np.arange(4001) % 1500 < 1400}),
    "cap": (_LONG, (4001,), {"dim": 128}, {"soft_cap": 5.0}),
    "bias": (Window((3301,), border="clip"), (4001,), _BIAS, {}),
    "periodic": (Window((3301,), periodic=True, dilation=2), (7002,), {"dim": 64}, {}),
    "video": (Window((8, 24, 24), stride=(4, 8, 8)), (13, 37, 40), {"dim": 128}, {}),
    "image": (Window((63, 63), periodic=(False, True)), (75, 83), {"dim": 64}, {}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", LONG)
def test_long_windows_whose_inner_tiles_need_no_mask(case):
    """The reference would take gigabytes, so the float32 kernels stand in for it."""
    window, grid, options, keywords = LONG[case]
    options = {"heads": 1, "key_heads": 1, "dim": 80} | options
    inputs, _ = grid_problem(window, grid, "float16", **options)
    del inputs["scale"]
    function = with_gradients(lambda x, **given: attend_in(window)(x, keywords, **given))
    wide = {name: x.astype(np.float32) for name, x in inputs.items()}
    want = CUDA.run_on(["window_sm80"], function, wide)
    assert_close(HOPPER.run_on([LARGE_WINDOW_KERNEL], function, inputs), want, "float16")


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


def test_extra_keys_with_every_transformation():
    function, inputs = problem("extra_keys", "float16")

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
        assert_close(HOPPER.run(transformed, inputs, None), want, "float16")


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
    mode = random.integers(0, 4, rank)
    grid += -grid % (stride * dilation) * (mode == 2)
    window = Window(
        list(size),
        dilation=list(dilation),
        stride=list(stride),
        causal=list(mode == 1),
        periodic=list(mode == 2),
        border=["clip" if x == 3 else "shift" for x in mode],
    )
    dtype, dim = ["bfloat16", "float16"][seed % 2], 8 * random.integers(7, 33)
    inputs = grid_problem(
        window, tuple(grid), dtype, heads=1, dim=dim, bias=seed % 3 == 0, mask=seed % 5 < 2
    )
    function = with_gradients(attend_in(window))
    assert_close(HOPPER.run(function, *inputs), oracle(function, *inputs), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_many_work_tiles_for_each_block_give_each_entry_its_own_bits(case):
    function, inputs = problem(case)

    def many(inputs, mask, implementation):
        copies = jax.tree.map(lambda x: jax.numpy.broadcast_to(x, (400, *x.shape)), inputs)
        return jax.vmap(lambda x: function(x, mask, implementation=implementation))(copies)

    got, want = (CUDA.run(f, inputs, None) for f in (many, function))
    assert_close(jax.tree.map(lambda x: x[0], got), want, "bfloat16")
    for x in (*got[0], *(got[1][name] for name in ("query", "key", "value"))):
        assert (x == x[0]).all()
