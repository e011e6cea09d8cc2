"""Bad arguments raise while tracing, with a message that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxknn


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def ints(*shape):
    return zeros(*shape, dtype=np.int32)


GOOD = {
    "query": zeros(5, 4, 8),
    "key": zeros(7, 2, 8),
    "value": zeros(7, 2, 3),
    "indices": ints(5, 6),
}


def raises(error, fragments, function, *arguments, **options):
    with pytest.raises(error) as caught:
        function(*arguments, **options)
    for fragment in fragments:
        assert fragment in str(caught.value)


@pytest.mark.parametrize("implementation", [None, "reference", "steps"])
@pytest.mark.parametrize(
    ("change", "error", "fragments"),
    [
        ({"query": zeros(5, 8)}, ValueError, ["query", "(5, 8)", "[..., None, :]"]),
        ({"key": zeros(7, 2, 9)}, ValueError, ["(5, 4, 8)", "(7, 2, 9)", "dim"]),
        ({"key": zeros(7, 3, 8)}, ValueError, ["(5, 4, 8)", "(7, 3, 8)", "multiple"]),
        ({"value": zeros(6, 2, 3)}, ValueError, ["(7, 2, 8)", "(6, 2, 3)"]),
        ({"value": zeros(7, 1, 3)}, ValueError, ["(7, 2, 8)", "(7, 1, 3)"]),
        ({"value": zeros(7, 2, 0)}, ValueError, ["value", "(7, 2, 0)", "at least 1"]),
        ({"indices": ints(4, 6)}, ValueError, ["(5, 4, 8)", "(4, 6)", "indices"]),
        ({"indices": ints(5)}, ValueError, ["indices", "(5,)"]),
        (
            {"query": zeros(2, 5, 4, 8), "indices": ints(3, 5, 6)},
            ValueError,
            ["(2, 5, 4, 8)", "(3, 5, 6)", "broadcast"],
        ),
        ({"bias": zeros(5, 6)}, ValueError, ["bias", "(5, 6)", "(5, 6, 4)", "bias[..., None]"]),
        ({"bias": zeros(5, 4, 6)}, ValueError, ["bias", "(5, 4, 6)", "(5, 6, 4)"]),
        ({"bias": 1.0}, ValueError, ["bias", "()"]),
        ({"scale": zeros(4)}, ValueError, ["scale", "(4,)", "scalar"]),
        ({"scale": "big"}, TypeError, ["scale", "'big'"]),
        ({"scale": 1j}, TypeError, ["scale", "complex"]),
        ({"query": ints(5, 4, 8)}, TypeError, ["query", "int32"]),
        ({"key": zeros(7, 2, 8, dtype=np.complex64)}, TypeError, ["key", "complex64"]),
        ({"key": zeros(7, 2, 8, dtype=jnp.float8_e4m3fn)}, TypeError, ["key", "float8"]),
        ({"value": None}, TypeError, ["value", "None"]),
        ({"bias": zeros(5, 6, 4, dtype=bool)}, TypeError, ["bias", "bool"]),
        ({"indices": zeros(5, 6)}, TypeError, ["indices", "float32"]),
        ({"indices": zeros(5, 6, dtype=bool)}, TypeError, ["indices", "bool"]),
        ({"indices": [[0], [1, 2]]}, TypeError, ["indices", "list"]),
        ({"implementation": "cuda"}, ValueError, ["implementation", "'cuda'", "'steps'"]),
    ],
)
def test_knn_attention(implementation, change, error, fragments):
    arguments = GOOD | {"implementation": implementation} | change
    raises(error, fragments, jaxknn.knn_attention, **arguments)


@pytest.mark.parametrize("num_keys", [-1, 2.0, None, True, (3,)])
def test_num_keys_is_a_count(num_keys):
    raises(ValueError, ["num_keys", repr(num_keys)], jaxknn.Table, ints(5, 6), num_keys)


def test_num_keys_is_static():
    raises(ValueError, ["num_keys", "tracing"], jax.jit(jaxknn.Table), ints(5, 6), 7)


def test_a_table_must_fit_the_keys():
    arguments = GOOD | {"indices": jaxknn.Table(ints(5, 6), 8)}
    raises(ValueError, ["num_keys=8", "(7, 2, 8)"], jaxknn.knn_attention, **arguments)


def test_a_table_cannot_be_sliced_by_query():
    table = jax.tree.map(lambda x: x[:5], jaxknn.Table(ints(9, 6), 7))
    raises(ValueError, ["batch axes"], jaxknn.knn_attention, **GOOD | {"indices": table})


def test_steps():
    query, key, value, indices = GOOD.values()
    table = jaxknn.Table(indices, 7)
    raises(ValueError, ["Table(indices, num_keys)"], jaxknn.softmax, zeros(5, 6, 4), indices)
    raises(ValueError, ["(5, 6)", "logits[..., None]"], jaxknn.softmax, zeros(5, 6), table)
    raises(TypeError, ["logits", "int32"], jaxknn.softmax, ints(5, 6, 4), table)
    raises(ValueError, ["(5, 4, 8)", "(7, 2, 3)"], jaxknn.scores, query, value, table)
    raises(ValueError, ["(5, 4, 8)", "(4, 6)"], jaxknn.scores, query, key, ints(4, 6))
    raises(ValueError, ["'steps'"], jaxknn.scores, query, key, table, implementation="steps")
    raises(ValueError, ["(5, 7, 4)", "(5, 6)"], jaxknn.aggregate, zeros(5, 7, 4), value, table)
    raises(ValueError, ["(5, 6, 3)", "(7, 2, 3)"], jaxknn.aggregate, zeros(5, 6, 3), value, table)


def test_merge_attention():
    output, logsumexp = zeros(5, 4, 3), zeros(5, 4)
    merge = jaxknn.merge_attention
    raises(ValueError, ["outputs", "list or tuple"], merge, output, logsumexp)
    raises(ValueError, ["0 parts"], merge, [], [])
    raises(ValueError, ["2 parts", "has 1"], merge, [output, output], [logsumexp])
    raises(ValueError, ["(5, 4, 3)", "(4, 5)"], merge, [output], [logsumexp.T])
    raises(
        ValueError, ["(5, 4, 3)", "(5, 4, 1)"], merge, [output, output[..., :1]], [logsumexp] * 2
    )


@pytest.mark.parametrize(
    ("query", "key", "indices", "fragment"),
    [
        ((2**31, 1, 1), (1, 1, 1), (2**31, 1), "tokens in query"),
        ((1, 1, 1), (2**31, 1, 1), (1, 1), "tokens in key"),
        ((2**26, 1, 1), (1, 1, 1), (2**26, 32), "slots in indices"),
        ((2**16, 1, 1, 1, 1), (2**16, 1, 1, 1), (1, 1), "batch"),
        ((1, 4, 2**21), (1, 1, 2**21), (1, 1), "heads * dim"),
    ],
)
def test_sizes_past_the_limits(query, key, indices, fragment):
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (query, key, key)]
    arguments.append(jax.ShapeDtypeStruct(indices, np.int32))
    raises(ValueError, [fragment, "limit"], jax.eval_shape, jaxknn.knn_attention, *arguments)


def test_sizes_at_the_limits():
    most = 2**31 - 1
    features, indices = (
        jax.ShapeDtypeStruct((most, 1, 1), "f"),
        jax.ShapeDtypeStruct((most, 1), "i"),
    )
    gradient = jax.grad(lambda x, i: jaxknn.knn_attention(x, x, x, i).sum())
    assert jax.jit(gradient).lower(features, indices).out_info.shape == (most, 1, 1)


def test_vmap_meets_the_limit_of_a_batch():
    def attend(query, key):
        return jaxknn.knn_attention(query, key, key, ints(1, 1))

    many = jax.ShapeDtypeStruct((2**16, 1, 1, 1), np.float32)
    mapped = jax.vmap(jax.vmap(attend, (0, None)), (None, 0))
    raises(ValueError, ["batch (65536, 65536)", "limit"], jax.eval_shape, mapped, many, many)


def test_a_whole_search_result_as_indices():
    found = jaxknn.knn(zeros(5, 3), 6), jaxknn.radius_neighbors(zeros(5, 3), 1, 6)
    query, key, value, _ = GOOD.values()
    for result in found:
        raises(TypeError, [".indices"], jaxknn.knn_attention, query, key, value, result)
        raises(TypeError, [".indices"], jaxknn.scores, query, key, result)
        raises(TypeError, [".indices"], jaxknn.softmax, zeros(5, 6, 4), result)
        raises(TypeError, [".indices"], jaxknn.Table, result, 7)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_centers(dtype):
    x, centers = zeros(4, 4, 1, 2, dtype=dtype), zeros(4, 4, 1, 2, dtype=dtype)
    raises(
        TypeError, ["centers", "float32 before adding"], jaxknn.match_attention, x, x, x, centers, 1
    )
