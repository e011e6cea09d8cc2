"""The names that kernels know their buffers by, and each one's axes after the batch."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

Arrays = dict[str, jax.Array]
Buffers = dict[str, jax.ShapeDtypeStruct]
Named = tuple[str, jax.Array]  # an argument, for error messages
Shape = tuple[int, ...]

QUERIES = "queries"
HEADS = "heads"
KEY_HEADS = "key_heads"

_QUERY_ROWS = (QUERIES, HEADS)
_PAIRS = ("queries", "slots", HEADS)
_AXES: dict[str, tuple[str, ...]] = {
    "query": (*_QUERY_ROWS, "dim"),
    "key": ("keys", KEY_HEADS, "dim"),
    "value": ("keys", KEY_HEADS, "value_dim"),
    "extra_key": ("extra_keys", KEY_HEADS, "dim"),
    "extra_value": ("extra_keys", KEY_HEADS, "value_dim"),
    "output": (*_QUERY_ROWS, "value_dim"),
    "key_sample": ("first_key", KEY_HEADS, "first_column"),
    "centers": (*_QUERY_ROWS, "axes"),
    "scale": (),
    "bias": _PAIRS,
    "position_bias": (HEADS, "offsets"),
    "pairs": _PAIRS,
    "logsumexp": _QUERY_ROWS,
    "residue": _QUERY_ROWS,
    "key_mask": ("keys",),
    "indices": ("queries", "slots"),
    **dict.fromkeys(["query_seal", "key_seal"], ("sealed_arrays", "chunks")),
    "key_offsets": ("key_bounds",),
    "query_offsets": ("query_bounds",),
    **dict.fromkeys(["key_order", "query_order", "senders", "receivers"], ("pairs",)),
    **dict.fromkeys(["sorted_senders", "sorted_receivers"], ("pairs",)),
    "points": ("points", "axes"),
    "queries": ("queries", "axes"),
    "box": ("axes",),
    "radius": (),
    **dict.fromkeys(["segment_ids", "order"], ("points",)),
    **dict.fromkeys(["query_segment_ids", "counts"], ("queries",)),
    **dict.fromkeys(["distances", "neighbors"], ("queries", "slots")),
    **dict.fromkeys(["vectors", "images"], ("queries", "slots", "axes")),
    **dict.fromkeys(["sample_segment_ids", "samples", "sample_places", "run_starts"], ("samples",)),
}
_AXES |= {f"d_{name}": axes for name, axes in _AXES.items()}
_AXES["d_scale"] = (*_QUERY_ROWS, "sums")  # each row's share, as `ScaleShare` in problem.h


def axes(name: str) -> tuple[str, ...]:
    return _AXES[name]


def batch_shape(arrays: Mapping[str, Any]) -> Shape:
    """The batch axes, broadcast together."""
    return jnp.broadcast_shapes(
        *(x.shape[: x.ndim - len(axes(name))] for name, x in arrays.items())
    )


def with_equal_rank(arrays: Arrays) -> Arrays:
    """Gives every array as many batch axes as the others, without repeating any data."""
    rank = len(batch_shape(arrays))
    return {
        name: jax.lax.expand_dims(x, range(rank + len(axes(name)) - x.ndim))
        for name, x in arrays.items()
    }


def exactly(*arrays: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX keeps these arrays' float64, which a search has with x64 off too."""
    is_wide = any(x.dtype == jnp.float64 for x in jax.tree.leaves(arrays))
    return jax.enable_x64() if is_wide else contextlib.nullcontext()


def real_dtype(dtype: Any) -> Any:
    """The dtype that sums of such features run in."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def with_aligned_rows(arrays: Arrays, for_patches: bool = False) -> Arrays:
    """On a GPU, pads the features with zeros to a multiple of 16 bytes.

    The CUDA kernels take other rows one element at a time, which costs more than this copy. Only
    the gathers have a build for short 16-bit rows of a multiple of 8 bytes.
    """
    names = "query", "key", "value", "extra_key", "extra_value"
    features = {name: arrays[name] for name in names if name in arrays}
    dtype, widest = jnp.result_type(*features.values()), max(x.shape[-1] for x in features.values())
    if jax.default_backend() != "gpu" or dtype == jnp.float64 or widest <= 8:
        return arrays
    # The limit of `with_layout` in choice.cuh.
    multiple = 8 if dtype.itemsize == 2 and widest <= 32 and not for_patches else 16
    return arrays | {
        name: jax.lax.pad(x, jnp.zeros((), dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, missing, 0)])
        for name, x in features.items()
        if (missing := -x.shape[-1] % (multiple // dtype.itemsize))
    }
