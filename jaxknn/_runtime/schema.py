"""What follows from the declarations in csrc/ffi/schema.h: axes, results and workspaces."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base.types import Arrays, Buffers, Shape, real_dtype
from jaxknn._runtime.native import cpu

QUERIES, HEADS, KEY_HEADS = "queries", "heads", "key_heads"
PER_PAIR = QUERIES, "slots", HEADS

# Arrays that are batched and sharded like buffers, but that no kernel sees.
_OWN_AXES = {
    "extra_key": "extra_keys key_heads dim",
    "extra_value": "extra_keys key_heads value_dim",
    "key_kernel": "key_f key_heads dim",
    "value_kernel": "value_f key_heads value_dim",
    "extra_seeds": "queries heads",
    "key_sample": "first_key key_heads first_column",
    "images": "queries slots axes",
    "sample_places": "samples",
}


def _declared(name: str) -> tuple[str, str, str]:
    return cpu.buffers.get(name) or cpu.buffers[name.removeprefix("d_")]


def axes(name: str) -> tuple[str, ...]:
    """A buffer's axes after the batch."""
    return tuple((_OWN_AXES.get(name) or _declared(name)[2]).split())


def is_per_pair(name: str) -> bool:
    """Whether it has numbers for each pair, on the two axes that the neighborhood says."""
    return axes(name)[:3] == PER_PAIR or name.endswith("_features")


def operands_of(operation: str) -> list[str]:
    return cpu.operations[operation][0].replace("?", "").split()


NEIGHBORHOOD_ARRAYS = frozenset(
    name for name in operands_of("attention_backward") if _declared(name)[:2] == ("int32", "")
)

BY_KEY = NEIGHBORHOOD_ARRAYS - {*operands_of("attention_forward")}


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


def _lengths(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Per-pair arrays may broadcast, so they give only the heads, and only if no other does."""
    found: dict[str, Any] = {}
    for name, x in arrays.items():
        if axes(name) == PER_PAIR:
            found.setdefault(HEADS, x.shape[-1])
        else:
            own = axes(name)[2:] if is_per_pair(name) else axes(name)
            found.update(zip(own[::-1], x.shape[::-1], strict=False))
    return found


def column_dtype(feature: Any) -> Any:
    """That of ColumnOf in csrc/common/feature_columns.h."""
    return feature if feature == jnp.bfloat16 else real_dtype(feature)


def result_types(
    operation: str, operands: Mapping[str, Any], given: Mapping[str, Any], wanted: Collection[str]
) -> Buffers:
    """`given` are the lengths of axes that no operand has, and `wanted` the optional results."""
    batch, lengths = batch_shape(operands), _lengths(operands) | dict(given)
    if heads := lengths.get(HEADS, lengths.get(KEY_HEADS)):  # a pool's are equally many
        lengths = dict.fromkeys((HEADS, KEY_HEADS), heads) | lengths
    feature = next((operands[k].dtype for k in ("key", "query", "points") if k in operands), None)

    def type_of(name: str) -> jax.ShapeDtypeStruct:
        kind, shape = (
            _declared(name)[0],
            [int(x) if x.isdigit() else lengths[x] for x in axes(name)],
        )
        if is_per_pair(name):
            shape[0] = lengths.get("pair_rows", shape[0])
        kinds = {"feature": feature, "int32": jnp.int32, "column": column_dtype(feature)}
        dtype = kinds.get(kind, real_dtype(feature))
        # XLA sums the gradient of a bias that broadcasts, and needs it unrounded.
        if name == "d_bias" and list(operands["bias"].shape[-3:]) == shape:
            dtype = operands["bias"].dtype
        summed = given.get("summed", ()) if KEY_HEADS in axes(name) else ()
        own = [1 if i in summed else n for i, n in enumerate(batch, -len(batch))]
        return jax.ShapeDtypeStruct((*own, *shape), dtype)

    words = cpu.operations[operation][1].split()
    names = [word.rstrip("?") for word in words if word[-1] != "?" or word[:-1] in wanted]
    return {name: type_of(name) for name in names}


def workspace_bound(operation: str, buffers: Mapping[str, Any]) -> Any:
    """Words that are enough on any platform, as a polynomial in the lengths."""
    factors = dict.fromkeys(buffers, 1) | _lengths(buffers)
    terms = [term.split() for term in cpu.operations[operation][2].split("+")]
    each = sum(-(-int(n) // 4) * math.prod(factors.get(x, 0) for x in rest) for n, *rest in terms)
    return cpu.fixed_workspace // 4 + math.prod(batch_shape(buffers)) * each


def workspace(
    operation: str, geometry: str, buffers: Mapping[str, Any], on_gpu: bool, most_words: int = 2**60
) -> Buffers:
    """The one scratch buffer of a call with these operands and results."""
    if any(jax.export.is_symbolic_dim(n) for x in buffers.values() for n in x.shape):
        words = workspace_bound(operation, buffers)
    else:
        types = {name: (x.dtype.name, x.shape) for name, x in buffers.items()}
        rank = len(batch_shape(buffers))
        words = -(
            -cpu.workspace_bytes(operation, geometry, rank, types, on_gpu, 4 * most_words) // 4
        )
    return {"workspace": jax.ShapeDtypeStruct((words,), jnp.int32)}


def with_aligned_rows(operation: str, geometry: str, buffers: Mapping[str, Any]) -> Buffers:
    """The types of the features that the CUDA kernels want padded with zeros, after padding."""
    rows = {k: x for k, x in buffers.items() if axes(k)[-1:] in (("dim",), ("value_dim",))}
    widths = [x.shape[-1] for x in rows.values()]
    if not rows or any(map(jax.export.is_symbolic_dim, widths)):
        return {}
    size = min(x.dtype.itemsize for x in rows.values())
    has_tiles = geometry.startswith(("window", "blocks")) or "unions" in buffers
    multiple = (
        cpu.gpu_row_multiple(has_tiles and operation.startswith("attention"), size, max(widths))
        // size
    )
    if any(name.endswith("_features") for name in buffers):  # no other build has their columns
        multiple = 16 // size
    return {
        name: jax.ShapeDtypeStruct((*x.shape[:-1], x.shape[-1] + missing), x.dtype)
        for name, x in rows.items()
        if (missing := -x.shape[-1] % multiple)
    }
