"""A NaN or infinity reaches only the queries that see it, and the gradients of their keys."""

import numpy as np
import pytest
from backends import CPU, CUDA, HOPPER
from families import Route, image, line
from helpers import assert_close

poisons = pytest.mark.parametrize(
    "poison",
    [("value", np.nan), ("key", np.inf), ("query", np.nan), ("cotangent", -np.inf)],
    ids=lambda x: x[0],
)


def check(route, dtype, name, number, token=None):
    sees = route.family.sees if route.family.reads is None else route.family.reads
    inputs = route.features(dtype, heads=2)
    want, token = route.family.exact(inputs), token or min(sees.shape) // 2 - 3
    inputs[name][token, 1, 1] = number
    got = route.run(inputs)

    queries = sees[:, token] if name in ("key", "value") else np.arange(len(sees)) == token
    if np.isnan(number):
        assert np.isnan(got["query"][queries, 1].astype(np.float32)).all()
        outputs = np.isnan(got["output"][queries, 1, 1].astype(np.float32))
        assert (outputs == (name != "cotangent")).all()
    reached = {"output": queries, "query": queries} | dict.fromkeys(
        ("key", "value"), sees[queries].any(0)
    )
    for result, rows in reached.items():
        assert_close(got[result][:, 0], want[result][:, 0], dtype)
        assert_close(got[result][~rows, 1], want[result][~rows, 1], dtype)


@poisons
def test_every_family(route, poison):
    check(route, "bfloat16", *poison)


@poisons
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)
def test_other_dtypes(backend, dtype, poison):
    check(Route(image((9, 10), 3), backend, None, 16), dtype, *poison)


@pytest.mark.parametrize(
    "backend", [CPU, pytest.param(HOPPER, marks=pytest.mark.gpu)], ids=lambda x: x.name
)
def test_a_long_causal_window(backend):
    check(Route(line(2048, 512), backend, None, 64), "bfloat16", "value", np.nan, 1003)
