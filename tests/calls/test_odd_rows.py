"""On a GPU, rows that are not a multiple of 16 bytes are padded to one."""

import jax
import pytest
from backends import CUDA, oracle
from helpers import (
    assert_close,
    attend,
    attend_in,
    attend_match,
    grid_problem,
    match_problem,
    table_problem,
    with_gradients,
)

import jaxknn
from jaxknn import Window

pytestmark = pytest.mark.cuda
WINDOW, DIMS = Window((3, 4)), {"dim": 29, "value_dim": 3}


def in_steps(inputs, indices, implementation=None):
    options = {"implementation": implementation}
    scores = jaxknn.scores(inputs["query"], inputs["key"], indices, **options)
    return scores, jaxknn.aggregate(inputs["bias"], inputs["value"], indices, **options)


def lowered(function, problem):
    with CUDA.context():
        return jax.jit(lambda *x: function(*x)).lower(*problem).as_text()


KINDS = {
    "steps": (in_steps, lambda dtype: table_problem(dtype, bias=True, dim=29, value_dim=13)),
    "table": (attend, lambda dtype: table_problem(dtype, bias=True, **DIMS)),
    "window": (attend_in(WINDOW), lambda dtype: grid_problem(WINDOW, (5, 6), dtype, **DIMS)),
    "match": (attend_match(1), lambda dtype: [match_problem(dtype, **DIMS)]),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kind", KINDS)
def test_padding_changes_no_result(kind, dtype):
    function, problem = with_gradients(KINDS[kind][0]), KINDS[kind][1](dtype)
    assert "x2x32x" in lowered(function, problem)
    assert_close(CUDA.run(function, *problem), oracle(function, *problem), dtype)


@pytest.mark.parametrize(("kind", "padded"), [("steps", 20), ("table", 20), ("window", 24)])
def test_short_rows_of_a_gather_need_only_8_bytes(kind, padded):
    function = with_gradients(KINDS[kind][0])
    if kind == "window":
        problem = grid_problem(WINDOW, (5, 6), "float16", dim=18)
    else:
        problem = table_problem("float16", bias=True, dim=18, slots=8)
    assert f"x2x{padded}x" in lowered(function, problem)
    assert_close(CUDA.run(function, *problem), oracle(function, *problem), "float16")


def test_the_cpu_pads_nothing_even_beside_a_gpu():
    traced = jax.jit(attend).trace(*table_problem(**DIMS))
    assert "x2x32x" not in traced.lower(lowering_platforms=("cpu",)).as_text()
