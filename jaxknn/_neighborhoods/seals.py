"""Checksums that tie a `Table`'s or an `Edges`' sorted orders to the indices that they came from.

Both are pytrees, so `jax.tree.map` or `equinox.tree_at` can replace any leaf, also where the values
are traced. The kernels compare, and give NaN if anything differs: see csrc/common/seal.h.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn import reference
from jaxknn._base.types import Arrays, Shape
from jaxknn._runtime.schema import axes

_CHUNK_WORDS, _MOST_CHUNKS = 4096, 256


def _chunks(pairs: int) -> int:
    return jax.core.min_dim(pairs // _CHUNK_WORDS + 1, _MOST_CHUNKS)


def _checksums(name: str, array: jax.Array, chunks: int) -> jax.Array:
    batch = array.shape[: array.ndim - len(axes(name))]
    count = math.prod(array.shape[len(batch) :])
    length = (count + chunks - 1) // chunks
    x = array.reshape(*batch, count)
    places = jax.lax.broadcasted_iota(jnp.int32, x.shape, len(batch))
    x = reference.scramble(reference.advanced(x, places + 1))
    x = jnp.pad(x, [(0, 0)] * len(batch) + [(0, chunks * length - count)])
    return x.reshape(*batch, chunks, length).sum(-1, dtype=jnp.uint32).astype(jnp.int32)


def of(arrays: Arrays, pairs: int) -> jax.Array:
    """`[..., arrays, chunks]`, for arrays with equal batch axes."""
    return jnp.stack([_checksums(name, x, _chunks(pairs)) for name, x in arrays.items()], -2)


def shape_of(arrays: int, pairs: int) -> Shape:
    return arrays, _chunks(pairs)


def check_leaves(what: str, leaves: dict[str, Any], shapes: list[Shape], remedy: str) -> None:
    """What can be seen while tracing. `shapes` follow the batch, in all leaves but the first."""
    for name, x in leaves.items():
        if (dtype := getattr(x, "dtype", type(x).__name__)) != np.int32:
            raise TypeError(
                f"{what} whose leaf {name} has been changed from int32 to {dtype}. Cast only the "
                f"float leaves of a pytree, or {remedy}."
            )
    rank, (first, *others) = len(axes(next(iter(leaves)))), (x.shape for x in leaves.values())
    if len(first) < rank or others != [(*first[:-rank], *shape) for shape in shapes]:
        raise ValueError(
            f"{what} whose arrays, of shapes {[first, *others]}, no longer belong together. Only "
            f"its batch axes can be stacked, sliced or mapped; for anything else, {remedy}."
        )
