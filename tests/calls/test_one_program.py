"""A call outside `jit` is one compiled program, and computes nothing that is not used."""

import jax
import numpy as np
import pytest
from helpers import assert_close, launches, normal

import jaxknn
from benchmarks.calls import CALLS


@pytest.mark.parametrize("name", [x for x in CALLS if CALLS[x].is_one_call and "packed" not in x])
def test_an_eager_call_compiles_once_for_a_new_shape(name, caplog):
    function, arrays = CALLS[name].make(256)
    function(*arrays)
    function, arrays = CALLS[name].make(272)
    with jax.log_compiles():
        function(*arrays)
        function(*arrays)
    assert caplog.text.count("Finished XLA compilation") <= 1


def test_numpy_scalars_are_still_settings():
    x, centers = normal(0, (4, 4, 2, 8)), normal(1, (4, 4, 1, 2))
    assert_close(
        jaxknn.neighborhood_attention(x, x, x, (np.int32(2), 3), return_logsumexp=np.True_),
        jaxknn.neighborhood_attention(x, x, x, (2, 3), return_logsumexp=True),
    )
    want = jaxknn.match_attention(x, x, x, centers, 1)
    assert_close(jaxknn.match_attention(x, x, x, centers, np.int32(1)), want)


def test_an_error_names_an_array_as_such():
    x = normal(0, (4, 2, 8))
    with pytest.raises(ValueError, match="edges is an array; expected Edges"):
        jaxknn.edge_attention(x, x, x, np.zeros((2, 5), np.int32))


def test_unused_counts_are_not_found():
    def results(*fields):
        def search(x):
            found = jaxknn.radius_neighbors(x, 1.0, 4)
            return [getattr(found, name) for name in fields]

        lowered = jax.jit(search).lower(normal(0, (777, 3)))
        assert launches(lowered) == ["neighbors"]
        return next(x for x in lowered.as_text().splitlines() if "@jaxknn" in x).split("->")[-1]

    assert "777xi32" in results("indices", "counts")
    assert "777xi32" not in results("indices")
