"""Spells out a neighborhood that varies by key head, as a batch of tables of tokens.

That is how blocks get their reference, their steps and their higher derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base.types import Arrays
from jaxknn._neighborhoods import tables
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.schema import HEADS, KEY_HEADS, axes


def _as_batch(name: str, x: jax.Array, key_heads: int) -> jax.Array:
    if not {HEADS, KEY_HEADS} & {*axes(name)}:
        return x[..., None]
    tokens = x.ndim - len(axes(name))
    heads = key_heads, x.shape[tokens + 1] // key_heads
    return x.reshape(*x.shape[: tokens + 1], *heads, *x.shape[tokens + 2 :]).swapaxes(
        tokens, tokens + 1
    )


def _as_heads(name: str, x: jax.Array) -> jax.Array:
    tokens = x.ndim - len(axes(name))
    return jax.lax.collapse(jnp.swapaxes(x, tokens - 1, tokens), tokens, tokens + 2)


def where_needed(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Lets a `function(pattern, operands, **options)` of tables take such a neighborhood too."""

    @functools.wraps(function)
    def run(pattern: Pattern, x: Arrays, **options: Any) -> Arrays:
        if not pattern.geometry.varies_by_head:
            return function(pattern, x, **options)
        table = tables.of_indices(pattern.reference().indices, pattern.geometry.num_keys)
        table = dataclasses.replace(table, strict=pattern.strict, hooks=pattern.hooks)
        given = {k: _as_batch(k, x[k], x["key"].shape[-2]) for k in x if k not in pattern.arrays}
        return {k: _as_heads(k, y) for k, y in function(table, given, **options).items()}

    return run
