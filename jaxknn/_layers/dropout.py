"""Attention with dropout on its weights, from the steps. The arguments have been checked."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._api import steps
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.types import real_dtype
from jaxknn._neighborhoods.windows import Window


@dataclasses.dataclass(frozen=True)
class Dropout:
    rate: float
    random_key: jax.Array
    scale: Any
    implementation: Any

    def drop(self, weights: jax.Array) -> jax.Array:
        kept = jax.random.bernoulli(self.random_key, 1 - self.rate, weights.shape)
        return jnp.where(kept, weights / ((1 - self.rate) or 1), 0)

    @property
    def _steps_options(self) -> dict[str, Any]:
        return {"implementation": None if self.implementation == "steps" else self.implementation}

    def _logits(self, query: jax.Array, key: jax.Array, neighborhood: Any, bias: Any) -> jax.Array:
        scores = steps.scores(query, key, neighborhood, **self._steps_options)
        return reference.logits(scores, checks.scale(self.scale, query), bias)

    def over_pairs(
        self, query: jax.Array, key: jax.Array, value: jax.Array, neighborhood: Any, bias: Any
    ) -> jax.Array:
        logits = self._logits(query, key, neighborhood, bias)
        weights = self.drop(steps.softmax(logits, neighborhood, **self._steps_options))
        return steps.aggregate(weights, value, neighborhood, **self._steps_options)

    @checks_only_results
    def over_window(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        window: Window,
        position_bias: jax.Array | None = None,
        key_mask: Any = None,
        extra_key: Any = None,
        extra_value: Any = None,
    ) -> jax.Array:
        rank, heads = len(window.size), query.shape[-2]
        grid, slots = query.shape[-2 - rank : -2], math.prod(window.size)
        indices = window.indices(grid)
        seen, bias = indices >= 0, jnp.zeros(())
        if position_bias is not None:
            bias = position_bias.reshape(heads, -1).T[window.bias_indices(grid)]
        if key_mask is not None:
            mask = jnp.asarray(key_mask)
            seen &= mask.reshape(*mask.shape[:-rank], math.prod(grid))[..., indices]
            key, value = (jnp.where(mask[..., None, None], x, 0) for x in (key, value))
        logits = self._logits(query, key, window, jnp.where(seen[..., None], bias, -jnp.inf))
        if extra_key is not None:
            extra_key, extra_value = (
                jnp.expand_dims(jnp.repeat(x, heads // x.shape[-2], -2), range(-3 - rank, -3))
                for x in (extra_key, extra_value)
            )
            scores = _product("...hd,...khd->...kh", query, extra_key)
            parts = logits, reference.logits(scores, checks.scale(self.scale, query))
            rows = jnp.broadcast_shapes(*(x.shape[:-2] for x in parts))
            logits = jnp.concatenate([jnp.broadcast_to(x, rows + x.shape[-2:]) for x in parts], -2)
        weights = self.drop(reference.softmax(logits, -2)[0])
        output = steps.aggregate(weights[..., :slots, :], value, window, **self._steps_options)
        if extra_key is None:
            return output
        extras = _product("...kh,...khd->...hd", weights[..., slots:, :], extra_value)
        return (output + extras).astype(output.dtype)

    def over_match(
        self, weights: jax.Array, value: jax.Array, centers: Any, radius: tuple[int, int], rank: int
    ) -> tuple[jax.Array, jax.Array]:
        """The output and the dropped weights. `rank` is the number of the queries' axes."""
        weights = self.drop(weights)
        *batch, rows, columns, key_heads, dim = value.shape
        centers = jnp.asarray(centers, real_dtype(value.dtype))
        pixels, _ = reference.Match("dot", (rows, columns), radius).window(centers)

        # Each head has a table of its own, so heads go into the batch.
        def heads_first(x: jax.Array) -> jax.Array:
            queries = math.prod(x.shape[-2 - rank : -2])
            return jnp.moveaxis(x.reshape(*x.shape[: -2 - rank], queries, *x.shape[-2:]), -1, -3)

        value = value.reshape(*batch, rows * columns, key_heads, dim)
        value = jnp.repeat(value, weights.shape[-1] // key_heads, -2).swapaxes(-2, -3)
        output = steps.aggregate(
            heads_first(weights)[..., None],
            value[..., None, :],
            heads_first(pixels),
            **self._steps_options,
        )
        shape = (*weights.shape[:-2], weights.shape[-1], dim)
        return output[..., 0, :].swapaxes(-2, -3).reshape(shape), weights


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(
        subscripts, a, b, precision="highest", preferred_element_type=real_dtype(b.dtype)
    )
