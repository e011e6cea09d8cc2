"""Fused attention over a window on one device, with its masks, padding, offset and prefix."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn import reference
from jaxknn._base.checks import FusedImplementation
from jaxknn._base.types import Arrays, without
from jaxknn._neighborhoods import tables
from jaxknn._neighborhoods.blocks import BlockGeometry
from jaxknn._neighborhoods.grids import GridGeometry
from jaxknn._ops import extra_keys, fused
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern
from jaxknn.reference import window as definition
from jaxknn.reference.table import keep, with_rank

_HIDDEN_KEY, _PADDED_QUERY = -1, -2  # see MaskMod in csrc/common/hooks.h
_DECODED_QUERIES = 8  # as in csrc/cuda/choice.h
_PREFIX_BLOCK = 128
_PLACES = "key_mask", "segment_ids", "lengths", "query_offset"
_Axes = tuple[reference.Axis, ...]


def _frames(axes: _Axes, x: Arrays) -> jax.Array:
    keys, queries = np.array([(axis.keys, axis.queries) for axis in axes], np.int32).T
    lengths = x.get("lengths", jnp.asarray(keys))
    offset = x.get("query_offset", jnp.asarray(0 * keys))
    offset = jnp.clip(offset, *(with_rank(jnp.asarray(n), offset.ndim) for n in (-queries, keys)))
    parts = [sharding.unsplit(y, -1) for y in (lengths, offset)]
    parts = sharding.broadcast_alike(parts, jnp.broadcast_shapes(*(y.shape for y in parts))[:-1])
    padding = [(0, 0)] * (parts[0].ndim - 1) + [(3 - len(axes), 0)]
    return jnp.stack(
        [jnp.pad(y, padding, constant_values=n) for y, n in zip(parts, (1, 0), strict=True)], -2
    )


def _own_labels(pattern: Pattern, _: Arrays) -> Arrays:
    """Each query's is that of the key at its place."""
    points = [reference.Axis(axis.queries, axis.keys, 1) for axis in pattern.geometry.axes]
    places = definition.key_indices(points, {"frames": pattern.arrays["frames"]})
    labels = definition.take(pattern.arrays["key_labels"], places)
    return {"query_labels": keep(places >= 0, labels, _PADDED_QUERY)[..., 0]}


def _pattern(axes: _Axes, x: Arrays, strict: bool, hooks: reference.Hooks) -> tuple[Pattern, Any]:
    """And which queries are no padding, or None if all are real."""
    pattern = Pattern({}, GridGeometry(axes), strict, hooks)
    if not x:
        return pattern, None
    labels = ids = x.get("segment_ids", jnp.zeros(pattern.geometry.num_keys, jnp.int32))
    arrays = {}
    if x.keys() & {"lengths", "query_offset"}:
        arrays["frames"] = _frames(axes, x)
        framed = dataclasses.replace(pattern, arrays=arrays | {"key_labels": ids})
        labels = framed.plainly(_own_labels, {})["query_labels"]
    # Lengths that move no window are just padding, which every kernel takes.
    stays = all(axis.clipped or (axis.causal and axis.stride == 1) for axis in axes)
    if stays and "query_offset" not in x:
        arrays, ids = {}, labels
    if not arrays or x.keys() & {"key_mask", "segment_ids"}:
        shown = jnp.maximum(ids, _HIDDEN_KEY)
        arrays["key_labels"] = keep(x["key_mask"], shown, _HIDDEN_KEY) if "key_mask" in x else shown
        arrays["query_labels"] = jnp.where(labels < 0, _PADDED_QUERY, labels)
    real = None if x.keys() == {"key_mask"} else labels >= 0
    return dataclasses.replace(pattern, arrays=arrays), real


def _as_table(pattern: Pattern, x: Arrays, prefix: int) -> tuple[Pattern, Arrays]:
    def spell_out(own: Pattern, given: Arrays) -> Arrays:
        axes, arrays = own.geometry.axes, own.arrays
        found = {"indices": definition.key_indices(axes, arrays, prefix)}
        if given:
            found["bias"] = definition.pair_bias(axes, arrays.get("frames"), given["position_bias"])
        return found

    found = pattern.plainly(spell_out, {k: y for k, y in x.items() if k == "position_bias"})
    table = tables.of_indices(found.pop("indices"), pattern.geometry.num_keys, pattern.strict)
    others = without(x, "position_bias")
    return dataclasses.replace(table, hooks=pattern.hooks), others | found


def _prefix_part(pattern: Pattern, x: Arrays, prefix: int) -> tuple[Pattern, Arrays]:
    """The first keys are causal blocks, whose diagonal lies just behind the window."""
    (axis,), arrays = pattern.geometry.axes, pattern.arrays
    count = min(prefix, axis.keys)
    x = x | {k: sharding.unsplit(x[k], -3)[..., :count, :, :] for k in ("key", "value")}
    if "dropout_seeds" in x:
        x["dropout_seeds"] = reference.advanced(x["dropout_seeds"], axis.size)
    slots = jnp.zeros(1, jnp.int32)
    if "key_labels" in arrays:
        slots = keep(arrays["key_labels"][..., :count] >= 0, jnp.arange(count, dtype=jnp.int32), -1)
    geometry = BlockGeometry(axis.queries, count, (_PREFIX_BLOCK, count // slots.shape[-1]))
    offset = arrays["frames"][..., 1, -1] if "frames" in arrays else jnp.int32(0)
    last_keys = geometry.last_keys(offset - axis.size)
    shape = *slots.shape[:-1], last_keys.shape[-1], x["key"].shape[-2], slots.shape[-1]
    arrays = {
        "block_indices": jnp.broadcast_to(slots[..., None, None, :], shape),
        "last_keys": last_keys,
    }
    return dataclasses.replace(pattern, geometry=geometry, arrays=arrays), x


def _parts(
    pattern: Pattern, x: Arrays, prefix: int, has_offset: bool, is_plain: bool
) -> list[tuple[Pattern, Arrays]]:
    """The passes whose softmaxes merge into the window's."""
    # A few queries need their keys split to fill a device, as a table's are. And on a periodic
    # axis, a key's queries would be no single run.
    axes = pattern.geometry.axes
    is_few = math.prod(axis.queries for axis in axes) <= _DECODED_QUERIES
    if (has_offset and (is_few or any(axis.periodic for axis in axes))) or (prefix and is_plain):
        return [_as_table(pattern, x, prefix)]
    return [(pattern, x), *([_prefix_part(pattern, x, prefix)] if prefix else [])]


def _where_real(real: jax.Array, x: jax.Array, core: int, otherwise: float) -> jax.Array:
    return keep(jnp.expand_dims(real, range(1 - core, 0)), x, otherwise)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def attention(
    x: Arrays, axes: _Axes, prefix: int, hooks: reference.Hooks, implementation: FusedImplementation
) -> Arrays:
    """As `fused.attention`, on flat tokens. `x` may also have extra keys, and any of `_PLACES`."""
    is_plain = implementation in ("steps", "reference")
    places = {k: x[k] for k in _PLACES if k in x}
    extras = {name: y for name, y in x.items() if name.startswith("extra_")}
    x = without(x, *places, *extras)
    pattern, real = _pattern(axes, places, implementation == "kernel", hooks)
    # Extra keys and a prefix know of no padding.
    mends = real is not None and bool(extras or prefix)
    if mends:
        x["query"] = _where_real(real, x["query"], 3, 0)
    if extras and "dropout_seeds" in x:
        slots = math.prod(axis.size for axis in axes) + prefix
        extras["extra_seeds"] = reference.advanced(x["dropout_seeds"], slots)

    parts = _parts(pattern, x, prefix, "query_offset" in places, is_plain)
    if extras and not (is_plain or prefix or "query_offset" in places):
        found = extra_keys.attention(pattern, x | extras)
    else:
        each = [fused.attention(*part, implementation) for part in parts]
        each += [extra_keys.alone(x | extras, hooks, implementation)] if extras else []
        found = extra_keys.merge(each) if len(each) > 1 else each[0]
    if not mends:
        return found
    fills = {"output": (3, 0), "logsumexp": (2, -math.inf), "lse_lo": (2, 0)}
    return {name: _where_real(real, y, *fills[name]) for name, y in found.items()}
