import jax
import numpy as np
import pytest
from backends import oracle
from helpers import assert_close, assert_same_bits, normal, with_gradients

import jaxknn
from jaxknn.compat import natten


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_todays_functions(rank):
    query, key, value = (normal(seed, (2, *[6] * rank, 2, 4)) for seed in range(3))
    extras = normal(3, (2, 3, 2, 4)), normal(4, (2, 3, 2, 4))
    got = getattr(natten, f"na{rank}d")(query, key, value, 3, 1, 2, True, 0.3, *extras, True)
    window = jaxknn.Window((3,) * rank, dilation=2, causal=True)
    options = {
        "extra_key": extras[0],
        "extra_value": extras[1],
        "scale": 0.3,
        "return_logsumexp": True,
    }
    assert_same_bits(got, jaxknn.neighborhood_attention(query, key, value, window, **options))


def test_the_two_steps_of_2022_make_attention_with_a_bias(backend):
    inputs = {name: normal(i, (2, 3, 5, 6, 4)) for i, name in enumerate("qkv")} | {
        "rpb": normal(3, (3, 5, 5))
    }

    def steps(x, **options):
        return natten.natten_av(
            jax.nn.softmax(natten.natten_qkrpb(x["q"], x["k"], x["rpb"], **options)),
            x["v"],
            **options,
        )

    def fused(x, **options):
        arrays = (jax.numpy.moveaxis(x[name], 1, -2) for name in "qkv")
        output = jaxknn.neighborhood_attention(
            *arrays, (3, 3), position_bias=x["rpb"], scale=1, **options
        )
        return jax.numpy.moveaxis(output, -2, 1)

    assert_close(backend.run(with_gradients(steps), inputs), oracle(with_gradients(fused), inputs))


def test_errors_speak_of_its_own_arguments():
    x = np.ones((1, 2, 4, 4, 3), np.float32)
    with pytest.raises(ValueError, match=r"rpb has shape \(2, 4, 4\); rpb must be \[2, 2 \* k - 1"):
        natten.natten_qkrpb(x, x, np.ones((2, 4, 4)))
    with pytest.raises(ValueError, match=r"Axis 0 .* of query \(1, 2, 4, 4, 3\) has length 4"):
        natten.natten_qkrpb(x, x, np.ones((2, 9, 9)))
    with pytest.raises(ValueError, match=r"attn has shape .* must be a square"):
        natten.natten_av(x, x)
    with pytest.raises(ValueError, match=r"kernel_size is \(3,\); na2d"):
        natten.na2d(x, x, x, (3,))


@pytest.mark.parametrize(("keys", "is_causal"), [(150, True), (150, None), (7, False)])
def test_dense_attention(keys, is_causal):
    arrays = normal(0, (2, 150, 4, 8)), *normal(1, (2, 2, keys, 2, 8))
    with jax.default_matmul_precision("highest"):
        want = jax.nn.dot_product_attention(*arrays, is_causal=bool(is_causal), scale=0.3)
    assert_close(natten.attention(*arrays, is_causal, 0.3, backend="cutlass-fmha"), want)


def test_merged_parts_are_the_whole():
    query, key = normal(0, (2, 2, 9, 2, 4))
    parts = [natten.attention(query, x, x, return_lse=True) for x in (key[:, :4], key[:, 4:])]
    whole = natten.attention(query, key, key, return_lse=True)
    assert_close(natten.merge_attentions(*zip(*parts, strict=True)), whole)
    with pytest.raises(ValueError, match="as many queries as keys"):
        natten.attention(query, key[:, :4], key[:, :4], is_causal=True)


def test_only_tuning_is_ignored():
    x = normal(0, (1, 9, 2, 4))
    tuned = natten.na1d(x, x, x, 3, is_causal=None, backend="flex-fna", q_tile_shape=(64,))
    assert_same_bits(tuned, natten.na1d(x, x, x, 3))
    with pytest.raises(TypeError, match="seqlens_Q"):
        natten.attention(x, x, x, seqlens_Q=[9])
