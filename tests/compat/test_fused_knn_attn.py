import numpy as np
import pytest
from helpers import assert_close, normal

from jaxknn.compat.fused_knn_attn import fused_knn_attention

Q, K, V = (normal(seed, (9, 5)) for seed in range(3))
IDX = np.random.default_rng(0).integers(0, 9, (9, 4))


def test_fused_knn_attention(fused_backend):
    terms = np.exp(0.3 * np.einsum("nc,nkc->nk", Q, K[IDX]))
    want = np.einsum("nk,nkc->nc", terms / terms.sum(-1, keepdims=True), V[IDX])
    assert_close(fused_backend.run(fused_knn_attention, Q, K, V, IDX, 0.3), want)


def test_errors_speak_of_its_own_arguments():
    with pytest.raises(ValueError, match=r"q has shape \(1, 9, 5\); expected \[N, C\]"):
        fused_knn_attention(Q[None], K, V, IDX, 1.0)
    with pytest.raises(ValueError, match=r"q has shape \(9, 5\) and idx has shape \(8, 4\)"):
        fused_knn_attention(Q, K, V, IDX[1:], 1.0)
