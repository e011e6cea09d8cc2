"""On a GPU, tokens whose rows outgrow L2 are taken in an order of the kernels' choice."""

import jax
import numpy as np
import pytest
from backends import CPU, CUDA, ON_GPU
from helpers import assert_close, assert_same_bits, attend, attend_edges, normal, with_gradients

from jaxknn._runtime import native, schema

pytestmark = pytest.mark.cuda
# The emulator's L2 is tiny.
TOKENS, DIM = (130_001, 128) if ON_GPU else (401, 4)
SLOTS = 8


def ring(shuffled=True):
    """Each token's neighbors on a ring. Some slots, and one whole row, are empty."""
    names = np.random.default_rng(0).permutation(TOKENS) if shuffled else np.arange(TOKENS)
    indices = np.empty((TOKENS, SLOTS), np.int32)
    indices[names] = names[(np.arange(TOKENS)[:, None] + np.arange(SLOTS) - 3) % TOKENS]
    indices[::5, -1], indices[7] = -1, TOKENS
    return indices


def reorderings(tables):
    """Whether each table is reordered, and the order."""

    def scores(features, indices, implementation):
        operands = {"query": features, "key": features, "indices": indices}
        results = {"pairs": jax.ShapeDtypeStruct((*indices.shape, 1), "float32")}
        results |= schema.workspace("scores", "table", operands | results, on_gpu=True)
        return native.call("scores", "table", 1, operands, results)["workspace"]

    workspace = CUDA.run(scores, normal(0, (1, TOKENS, 1, DIM)), np.stack(tables))
    words = workspace[: len(tables) * (3 * TOKENS + 2)].reshape(len(tables), -1)
    return words[:, 0].tolist(), words[:, 2 : 2 + TOKENS]


def test_only_a_shuffled_cloud_is_reordered():
    shuffled = ring()
    at_random = np.random.default_rng(0).integers(0, TOKENS, shuffled.shape, np.int32)
    chosen, orders = reorderings([ring(shuffled=False), shuffled, at_random])
    assert chosen == [0, 1, 0]
    assert np.array_equal(np.sort(orders[1]), np.arange(TOKENS))
    rows = shuffled[orders[1]]
    assert (rows[1:, :, None] == rows[:-1, None, :-1]).any((1, 2)).mean() > 0.7


@pytest.mark.parametrize("queries", [TOKENS, TOKENS * 2 // 3])
@pytest.mark.parametrize("kind", ["table", "steps", "edges"])
def test_a_reordered_cloud_gives_the_cpus_results_and_the_same_bits_each_time(kind, queries):
    indices = ring()[:queries]
    indices[:200, 0] = TOKENS - 1  # a key with a long row
    inputs = {name: normal(len(name), (TOKENS, 1, DIM)) for name in ("key", "value")}
    inputs["query"] = normal(0, (queries, 1, DIM))
    ends = np.stack([indices.ravel(), np.arange(indices.size, dtype=np.int32) // SLOTS])
    function, pairs = {
        "table": (attend, indices),
        "steps": (lambda *x, **_: attend(*x, implementation="steps"), indices),
        "edges": (attend_edges, ends),
    }[kind]
    # The order itself changes from run to run.
    got, again, want = (x.run(with_gradients(function), inputs, pairs) for x in (CUDA, CUDA, CPU))
    assert_same_bits(got, again)
    assert_close(got, want)
