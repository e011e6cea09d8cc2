"""The reference for matches. It forms the gathered rows, `[queries, slots, heads, dim]`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn.reference.hooks import Hooks
from jaxknn.reference.rows import softmax


def _place(center: jax.Array, radius: int, extent: int) -> tuple[jax.Array, jax.Array]:
    """The first slot along one axis, and the share of the later sub-windows."""
    low, high = radius, extent - 1 - radius
    # `jnp.clip` would halve the gradient on its bounds.
    clipped = jax.lax.stop_gradient(jnp.clip(center, low, high))
    x = jnp.where(clipped == center, center, clipped)
    floor = jnp.minimum(jnp.floor(jnp.where(jnp.isnan(clipped), low, clipped)), high - 1)
    return floor.astype(jnp.int32) - radius, x - floor


def _score(metric: str, query: jax.Array, key: jax.Array) -> jax.Array:
    if metric == "dot":
        return (query * key).sum(-1)
    step = query - key
    if metric == "l1":
        return -(jnp.sign(step) * step).sum(-1)
    squared = (step * step).sum(-1)
    return -jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


@dataclasses.dataclass(frozen=True)
class Match:
    metric: str
    image: tuple[int, int]
    radius: tuple[int, int]

    @property
    def size(self) -> tuple[int, int]:
        return 2 * self.radius[0] + 2, 2 * self.radius[1] + 2

    def window(self, centers: jax.Array) -> tuple[jax.Array, list[tuple[jax.Array, np.ndarray]]]:
        """Each slot's pixel, `[..., queries, slots, heads]`, and each corner's share and slots."""
        (top, t_row), (left, t_column) = (
            _place(centers[..., None, :, axis], self.radius[axis], self.image[axis])
            for axis in range(2)
        )
        line, column = np.indices(self.size, np.int32).reshape(2, *[1] * (top.ndim - 2), -1, 1)
        rows = (1 - t_row, line < self.size[0] - 1), (t_row, line > 0)
        columns = (1 - t_column, column < self.size[1] - 1), (t_column, column > 0)
        corners = [(y[0] * x[0], y[1] & x[1]) for y in rows for x in columns]
        return (top + line) * self.image[1] + left + column, corners

    def attention(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        centers: jax.Array,
        scale: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Output and weights. All have equally many batch axes, and the image is flattened.

        `centers` is `[..., queries, heads, 2]`, and `scale` broadcasts to `[..., queries, heads]`.
        """
        real, heads = centers.dtype, query.shape[-2]
        pixels, corners = self.window(centers)
        *batch, queries, slots, _ = pixels.shape

        def gather(rows: jax.Array) -> jax.Array:
            rows = jnp.repeat(rows.astype(real), heads // rows.shape[-2], axis=-2)
            found = jnp.take_along_axis(rows, pixels.reshape(*batch, queries * slots, heads, 1), -3)
            return found.reshape(*found.shape[:-3], queries, slots, *found.shape[-2:])

        scores = _score(self.metric, query.astype(real)[..., None, :, :], gather(key))
        if self.metric != "dot":
            # What all distances share would only cancel in the scale's gradient, and round it.
            nearest = jax.lax.stop_gradient(scores).max(-2, keepdims=True)
            scores -= jnp.where(jnp.isfinite(nearest), nearest, 0)
        logits = Hooks().logits(scores, scale[..., None, :])
        first, *others = (
            share * softmax(jnp.where(has, logits, -jnp.inf), -2)[0] for share, has in corners
        )
        weights = sum(others, first)
        output = (weights[..., None] * gather(value)).sum(-3)
        return output.astype(value.dtype), weights.astype(value.dtype)
