"""Attention in three steps, for dropout, vector attention and anything else in between."""

import jax
from jax.typing import ArrayLike

from jaxknn import _bilinear, _checks, _table
from jaxknn._checks import Implementation
from jaxknn._operands import real_dtype
from jaxknn._table import Table

_NAME = "neighborhood"


def scores(
    query: ArrayLike,
    key: ArrayLike,
    neighborhood: ArrayLike | Table,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """The dot product of each query with each key that it sees, unscaled.

    Args:
      query: `[..., queries, heads, dim]`.
      key: `[..., keys, key_heads, dim]`, where `key_heads` divides `heads`.
      neighborhood: a `Table`, or its indices, `[..., queries, slots]`.
      implementation: `"kernel"`, `"reference"`, or `None` for the kernels wherever there are any.

    Returns:
      `[..., queries, slots, heads]` in float32 (float64 for float64), with 0 in empty slots.
    """
    _checks.implementation(implementation)
    arrays = _checks.features(query=query, key=key)
    query, key = arrays["query"], arrays["key"]
    _checks.query_and_key(query, key)
    pattern = _table.as_pattern(_NAME, neighborhood, ("key", key), implementation)
    _table.check_queries(_NAME, pattern, query)
    _table.check_batch(_NAME, pattern, arrays)
    if implementation == "reference":
        return pattern.reference().scores(query, key)
    return _bilinear.scores(pattern, query, key)


def softmax(
    logits: ArrayLike, neighborhood: Table, *, implementation: Implementation = None
) -> jax.Array:
    """The softmax over each query's slots.

    Args:
      logits: `[..., queries, slots, heads]`. A logit of `-inf` empties its slot.
      neighborhood: a `Table`. Plain indices are refused, since padding such as scipy's (the
        number of points) cannot be seen without the number of keys.
      implementation: as for `scores`. Nothing is gathered here, so XLA's own fusion serves all.

    Returns:
      Weights of the logits' shape and dtype: 0 in empty slots, and in a query that has no others.
    """
    _checks.implementation(implementation)
    logits = _checks.floats("logits", logits)
    pattern = _table.as_pattern(_NAME, neighborhood, None, implementation)
    _table.check_pairs(_NAME, pattern, "logits", logits)
    _table.check_batch(_NAME, pattern, {"logits": logits})
    weights, _ = pattern.reference().softmax(logits.astype(real_dtype(logits.dtype)))
    return weights.astype(logits.dtype)


def aggregate(
    weights: ArrayLike,
    value: ArrayLike,
    neighborhood: ArrayLike | Table,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """The weighted sum of the values that each query sees.

    Args:
      weights: `[..., queries, slots, heads]`. Those of empty slots are ignored, and a weight of
        exactly 0 hides its value, even a NaN.
      value: `[..., keys, key_heads, dim]`, where `key_heads` divides `heads`.
      neighborhood: a `Table`, or its indices, `[..., queries, slots]`.
      implementation: as for `scores`.

    Returns:
      `[..., queries, heads, dim]` in the value's dtype.
    """
    _checks.implementation(implementation)
    value = _checks.features(value=value)["value"]
    weights = _checks.floats("weights", weights).astype(real_dtype(value.dtype))
    pattern = _table.as_pattern(_NAME, neighborhood, ("value", value), implementation)
    _table.check_pairs(_NAME, pattern, "weights", weights)
    heads = weights.shape[-1]
    _checks.grouped_heads("weights", weights.shape, heads, "value", value)
    _checks.within_limit("heads * dim of the result", heads * value.shape[-1], _checks.MAX_FEATURES)
    _table.check_batch(_NAME, pattern, {"weights": weights, "value": value})
    if implementation == "reference":
        return pattern.reference().aggregate(weights, value)
    return _bilinear.aggregate(pattern, weights, value)
