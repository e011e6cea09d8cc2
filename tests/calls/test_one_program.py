"""A call outside `jit` is one compiled program, and computes nothing that is not used."""

import jax
import pytest
from helpers import launches, normal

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
