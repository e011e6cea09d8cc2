"""A `Table` or an `Edges` whose leaves were changed never gives a finite wrong number."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, random_indices, with_gradients

import jaxknn
from jaxknn import Edges, Table


def attend(x, neighborhood, implementation=None):
    function = jaxknn.knn_attention if isinstance(neighborhood, Table) else jaxknn.edge_attention
    return function(x, x, x, neighborhood, return_logsumexp=True, implementation=implementation)


def in_steps(x, neighborhood, **options):
    weights = jaxknn.softmax(jaxknn.scores(x, x, neighborhood, **options), neighborhood, **options)
    return jaxknn.aggregate(weights, x, neighborhood, **options)


def renewed(x):
    return (
        Table(x.indices, x.num_keys)
        if isinstance(x, Table)
        else Edges(x.senders, x.receivers, x.num_nodes)
    )


@pytest.mark.parametrize("how", ["tree_at", "map", "traced"])
def test_replaced_indices(kernels, how):
    def gradient(value, table, implementation):
        if how == "traced":
            table = equinox.tree_at(lambda t: t.indices, table, table.indices * 0)
        return jax.grad(
            lambda v: jaxknn.knn_attention(v, v, v, table, implementation=implementation).sum()
        )(value)

    table = Table([[0], [1], [2]], 3)
    if how == "tree_at":
        table = equinox.tree_at(lambda t: t.indices, table, jnp.zeros((3, 1), jnp.int32))
    elif how == "map":
        table = jax.tree.map(jnp.zeros_like, table)
    value = np.float32([1, 2, 3]).reshape(3, 1, 1)
    assert np.isnan(kernels.run(gradient, value, table)).all()
    if how != "traced":
        assert kernels.run(gradient, value, renewed(table)).ravel().tolist() == [3, 0, 0]


@pytest.mark.parametrize("function", [attend, in_steps])
@pytest.mark.parametrize("kind", ["table", "edges"])
def test_one_changed_word_in_any_leaf(backend, kind, function):
    """Entry i of a batch has leaf i changed, in its last chunk. The last entry is intact."""
    indices = random_indices((2, 4200), 300)
    whole = Table(indices[0].reshape(300, 14), 300) if kind == "table" else Edges(*indices, 300)
    leaves, structure = jax.tree.flatten(whole)
    stacked = [np.stack([x] * (len(leaves) + 1)) for x in leaves]
    for i, x in enumerate(stacked):
        x[i].flat[-1] ^= 1
    changed, x = structure.unflatten(stacked), normal(0, (len(leaves) + 1, 300, 1, 2))
    both = with_gradients(function)
    got, want = (backend.run(both, x, given) for given in (changed, renewed(changed)))
    assert all(np.isfinite(x).any() for x in jax.tree.leaves(want))
    assert_close(*(jax.tree.map(lambda x: x[-1], x) for x in (got, want)))
    assert_close(jax.tree.map(lambda a, b: np.where(np.isnan(a), b, a), got, want), want)
    assert backend.implementation == "reference" or np.isnan(got[1][:-1]).all()


def test_edges_stacked_with_zero_padding(kernels):
    def pad(*leaves):
        return np.stack(
            [
                np.pad(x, [(0, n - m) for n, m in zip(leaves[0].shape, x.shape, strict=True)])
                for x in leaves
            ]
        )

    long, short = Edges([0, 1, 2, 1], [1, 1, 0, 2], 3), Edges([2, 1], [0, 2], 3)
    x = normal(0, (3, 2, 16))

    def per_edge(bias, edges, implementation):
        options = {"implementation": implementation}
        d_bias = jax.grad(lambda b: jaxknn.edge_attention(x, x, x, edges, bias=b, **options).sum())(
            bias
        )
        return jaxknn.scores(x, x, edges, **options), d_bias

    got = kernels.run(per_edge, np.zeros((2, 4, 2), "f"), jax.tree.map(pad, long, short))
    assert_close([x[0] for x in got], list(kernels.run(per_edge, np.zeros((4, 2), "f"), long)))
    assert all(np.isnan(x[1]).all() for x in got)


@pytest.mark.parametrize(
    "build", [lambda: Table([[0], [1]], 2), lambda: Edges([0], [1], 2)], ids=["table", "edges"]
)
def test_what_shows_while_tracing_is_refused(build):
    x = normal(0, (2, 1, 2))
    for dtype in "float32", "bfloat16", "int16":
        with pytest.raises(TypeError, match=f"from int32 to {dtype}. Cast only the float leaves"):
            attend(x, jax.tree.map(lambda leaf, dtype=dtype: leaf.astype(dtype), build()))
    for change in (lambda leaf: jnp.pad(leaf, 1)), (lambda leaf: leaf.ravel()[0]):
        with pytest.raises(ValueError, match=r"no longer belong together.*build it again"):
            attend(x, jax.tree.map(change, build()))
