"""JAX's checks for NaN and infinity are silent while the public results are finite."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax.experimental import checkify

import jaxknn
from jaxknn import Edges, Table

X = normal(0, (4, 2, 3))
INDICES = np.int32([[0, 1], [-1, -1], [2, 4], [3, 3]])
MASK = np.array([False, False, True, True])


def edges():
    return Edges([0, 1, 9], [2, 2, 0], 4)


def in_steps(x, neighborhood):
    return jaxknn.aggregate(
        jaxknn.softmax(jaxknn.scores(x, x, neighborhood), neighborhood), x, neighborhood
    )


# Each has a query that sees nothing, or an empty slot.
CALLS = {
    "table": lambda x: jaxknn.knn_attention(x, x, x, INDICES),
    "reference": lambda x: jaxknn.knn_attention(x, x, x, INDICES, implementation="reference"),
    "edges": lambda x: jaxknn.edge_attention(x, x, x, edges()),
    "window": lambda x: jaxknn.neighborhood_attention(x, x, x, (2,), key_mask=MASK),
    "extra_keys": lambda x: jaxknn.neighborhood_attention(
        x, x, x, (2,), key_mask=MASK, extra_key=x, extra_value=x
    ),
    "match": lambda x: jaxknn.match_attention(
        *[x.reshape(2, 2, 2, 3)] * 3, np.ones((2, 2, 1, 2)), 0, metric="dot"
    ),
    "table_steps": lambda x: in_steps(x, Table(INDICES, 4)),
    "edge_steps": lambda x: in_steps(x, edges()),
    "knn": lambda x: jaxknn.knn(x[:, 0], 6).distances,
    "radius": lambda x: jaxknn.radius_neighbors(x[:, 0], 1, 3, box=[np.inf, 9, 9]).distances,
    "images": lambda x: jaxknn.periodic_neighbors(x[:, 0], np.eye(3), 1, 30).distances,
}


@contextlib.contextmanager
def debugging():
    with jax.debug_nans(), jax.debug_infs():
        yield


@pytest.mark.parametrize("name", CALLS)
def test_finite_results_raise_nothing(name):
    def loss(x):
        return CALLS[name](x).sum()

    with debugging():
        for function in CALLS[name], jax.grad(loss), jax.grad(jax.jit(loss)):
            assert np.isfinite(function(X)).all()


@pytest.mark.parametrize("name", CALLS)
def test_checkify_finds_nothing(name):
    error, _ = jax.jit(checkify.checkify(CALLS[name], checkify.float_checks))(X)
    assert error.get() is None


@pytest.mark.parametrize("name", ["table", "window", "match", "edge_steps"])
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, jax.grad, lambda f: jax.grad(jax.jit(f))],
    ids=["eager", "jit", "grad", "grad_of_jit"],
)
def test_logits_that_overflow_are_reported(name, transform):
    huge = jnp.full(X.shape, 1e30)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jax.block_until_ready(transform(lambda x: CALLS[name](x).sum())(huge))


def test_an_infinite_result_is_reported_by_its_function():
    with jax.debug_infs(), pytest.raises(FloatingPointError, match="knn_attention has an infinity"):
        jaxknn.knn_attention(X, X, X, INDICES, return_logsumexp=True)
