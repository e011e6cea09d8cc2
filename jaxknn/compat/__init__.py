"""Other libraries' names, layouts and argument orders, as thin adapters."""

from jaxknn.compat import fused_knn_attn, match_attention, natten, pointops, pointops2

__all__ = ["fused_knn_attn", "match_attention", "natten", "pointops", "pointops2"]
