import jax
import numpy as np
import pytest
from backends import CPU, CUDA, HOPPER, LARGE_WINDOW_KERNEL, ON_GPU
from helpers import attend, attend_in, grid_problem, normal, table_problem, with_gradients

import jaxknn
from jaxknn import Window
from jaxknn._runtime import native


def test_each_call_is_listed_once_even_if_the_function_ran_before():
    function, problem = jax.jit(with_gradients(attend)), table_problem()
    function(*problem)
    for _ in range(2):
        calls = jaxknn.explain(function, *problem)
        assert sorted(x.operation for x in calls) == [
            "attention_backward",
            "attention_forward",
            "transpose",
        ]
        assert ("attention_forward", "gather", "") in calls
        function(*problem)


def test_a_loop_lists_each_turn_and_a_branch_only_what_ran():
    inputs, indices = table_problem()

    def step(query, does_attend):
        def run():
            return attend(inputs | {"query": query}, indices)[0]

        return jax.lax.cond(does_attend, run, lambda: query), None

    calls = jaxknn.explain(jax.lax.scan, step, inputs["query"], np.array([True, False, True]))
    assert [x.kernel for x in calls] == ["gather"] * 2


def test_the_reference_runs_no_kernel_and_a_fallback_says_why(monkeypatch):
    assert jaxknn.explain(attend, *table_problem(), "reference") == []
    monkeypatch.setattr(native, "obstacle", lambda platform: "No kernels.")
    with jax.default_device(jax.devices("cpu")[0]):
        calls = jaxknn.explain(attend, *table_problem())
    assert calls[0].operation == "attention_forward"
    assert {x[1:] for x in calls} == {("reference", "No kernels.")}


def test_tracing_is_refused():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda *x: jaxknn.explain(attend, *x))(*table_problem())


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("window", "dtype", "options", "kernel", "reason"),
    [
        (Window((65,)), "bfloat16", {}, LARGE_WINDOW_KERNEL, ""),
        (Window((65,)), "bfloat16", {"bias": True, "dim": 136}, "window_sm80", "position bias"),
        (Window((9,), dilation=9), "bfloat16", {}, "window_sm80", "dilation"),
        (Window((65,)), "float32", {}, "window_sm80", "16-bit"),
        (Window((3,)), "float32", {"dim": 520}, "gather", "512 in float32"),
    ],
)
def test_a_window_says_what_keeps_it_from_a_faster_kernel(window, dtype, options, kernel, reason):
    problem = grid_problem(window, (190,), dtype, **{"heads": 1, "dim": 96} | options)
    (call,) = jaxknn.explain(HOPPER.run, attend_in(window), *problem)
    assert call.kernel == kernel
    assert reason in call.reason


@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)
@pytest.mark.parametrize(("shape", "kernel"), [((20, 3), "brute_force"), ((9000, 2), "tree")])
def test_a_search_names_its_method(backend, shape, kernel):
    def search(points, implementation):
        queries = points if ON_GPU or backend is CPU else points[:20]
        return jaxknn.knn(points, 2, queries=queries, implementation=implementation)

    backend.run_on([kernel], search, normal(0, shape))
