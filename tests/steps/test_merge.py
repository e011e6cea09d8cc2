import jax.numpy as jnp
import numpy as np
import pytest
from backends import oracle
from helpers import assert_close, attend, normal, table_problem, with_gradients

import jaxknn


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_merged_parts_equal_the_whole(fused_backend, dtype):
    inputs, indices = table_problem(dtype)
    indices[0, :2] = indices[1] = -1

    def in_parts(inputs, indices, implementation):
        parts = [attend(inputs, part, implementation) for part in jnp.split(indices, 3, -1)]
        return jaxknn.merge_attention(*zip(*parts, strict=True))

    (output, logsumexp), _ = got = fused_backend.run(with_gradients(in_parts), inputs, indices)
    assert_close(got, oracle(with_gradients(attend), inputs, indices), dtype)
    assert (output.dtype, logsumexp.dtype) == (dtype, "float32")


def test_an_empty_part_is_ignored_and_large_sums_are_stable():
    output, logsumexp = normal(0, (3, 2, 4)), normal(1, (3, 2)) + 1000
    got = jaxknn.merge_attention([output * np.nan, output], [logsumexp - np.inf, logsumexp])
    assert_close(got, (output, logsumexp))


def test_batch_axes_broadcast():
    one, many = normal(0, (3, 2, 4)), normal(1, (5, 3, 2, 4))
    output, logsumexp = jaxknn.merge_attention([one, many], [one[..., 0] * 0, many[..., 0] * 0])
    assert_close((output, logsumexp), ((one + many) / 2, np.full((5, 3, 2), np.log(2))))


@pytest.mark.parametrize("shape", [(), (2,), (3, 1), (1, 2), (3, 2), (4, 1, 3, 2)], ids=str)
def test_a_logsumexp_broadcasts(shape):
    outputs, sums = (
        [normal(i, (5, 3, 2, 4)) for i in (0, 1)],
        [normal(2, shape), normal(3, (5, 3, 2))],
    )
    whole = np.broadcast_arrays(*sums)
    want = jaxknn.merge_attention(
        [np.broadcast_to(x, (*whole[0].shape, 4)) for x in outputs], whole
    )
    assert_close(jaxknn.merge_attention(outputs, sums), want)
