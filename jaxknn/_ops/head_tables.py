"""Spells out a neighborhood that varies by key head, as a table of tokens for each head.

That is how blocks get their reference, their steps and their higher derivatives. Each
head is a batch entry, and not each group, so that any split of the heads over devices holds.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base.types import Arrays
from jaxknn._neighborhoods import tables
from jaxknn._ops import bilinear
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.schema import HEADS, KEY_HEADS, axes


def _as_batch(name: str, x: jax.Array, group: int) -> jax.Array:
    if not {HEADS, KEY_HEADS} & {*axes(name)}:
        return x[..., None]
    tokens = x.ndim - len(axes(name))
    x = jnp.swapaxes(x, tokens, tokens + 1)
    return jnp.expand_dims(x.repeat(group, tokens) if KEY_HEADS in axes(name) else x, tokens + 2)


def _as_heads(name: str, x: jax.Array, key_heads: int) -> jax.Array:
    tokens = x.ndim - len(axes(name))
    x = jnp.swapaxes(x.squeeze(tokens + 1), tokens - 1, tokens)
    if KEY_HEADS not in axes(name):
        return x
    return x.reshape(*x.shape[:-2], key_heads, x.shape[-2] // key_heads, x.shape[-1]).sum(-2)


def with_keys_for_each_head(pattern: Pattern, x: Arrays) -> Arrays:
    """By a step, which knows how devices share a key head. XLA would gather a repeat's gradient."""
    keys, heads = pattern.geometry.num_keys, x["query"].shape[-2]
    own = tables.of_indices(jnp.arange(keys, dtype=jnp.int32)[:, None], keys)
    ones = jnp.ones((1, 1, heads), x["key"].dtype)
    return x | {name: bilinear.aggregate(own, ones, x[name]) for name in ("key", "value")}


def where_needed(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Lets a `function(pattern, operands, **options)` of tables take such a neighborhood too."""

    @functools.wraps(function)
    def run(pattern: Pattern, x: Arrays, **options: Any) -> Arrays:
        if not pattern.geometry.varies_by_head:
            return function(pattern, x, **options)
        key_heads = x["key"].shape[-2]
        group = x["query"].shape[-2] // key_heads
        indices = pattern.reference().indices
        indices = indices.repeat(x["query"].shape[-2] // indices.shape[-3], -3)
        table = tables.of_indices(indices, pattern.geometry.num_keys)
        table = dataclasses.replace(table, strict=pattern.strict, hooks=pattern.hooks)
        given = {k: _as_batch(k, y, group) for k, y in x.items() if k not in pattern.arrays}
        return {k: _as_heads(k, y, key_heads) for k, y in function(table, given, **options).items()}

    return run
