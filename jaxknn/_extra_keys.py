"""Keys that every query sees beside its window: in the same pass on sm_90, else in a second."""

import dataclasses
import functools
import math
from typing import cast

import jax
import jax.numpy as jnp

from jaxknn import _fused, _native, _sharding, reference
from jaxknn._checks import FusedImplementation
from jaxknn._fused import Outputs, Saved
from jaxknn._geometry import Pattern
from jaxknn._grid import GridGeometry
from jaxknn._merge import merge_attention
from jaxknn._operands import Arrays, batch_shape, with_equal_rank
from jaxknn._primitive import Operation, Results
from jaxknn._window import Window

_EXTRAS = "extra_key", "extra_value"
_FEATURES = "query", "key", "value", *_EXTRAS


def _count_runs(queries: int, keys: int, most: float = math.inf) -> int:
    """Queries are cut into runs, or the few keys' gradients would occupy few cores."""
    runs = int(max(min(queries // max(512, 4 * keys), most), 1))
    return next((n for n in range(runs, runs // 2, -1) if queries % n == 0), runs)


def add_second_pass(own: Outputs, x: Arrays, implementation: FusedImplementation) -> Outputs:
    """Merges dense attention to the extra keys, as a window that covers them all, into `own`."""
    *batch, queries, heads, dim = x["query"].shape
    keys = x["extra_key"].shape[-3]
    runs = _count_runs(queries, keys)
    length = -(-queries // runs)
    padding = [(0, 0)] * len(batch) + [(0, runs * length - queries), (0, 0), (0, 0)]
    inputs = {
        "query": jnp.pad(x["query"], padding).reshape(*batch, runs, length, heads, dim),
        "key": jnp.expand_dims(x["extra_key"], -4),
        "value": jnp.expand_dims(x["extra_value"], -4),
        "scale": x["scale"][..., None],
    }
    geometry = GridGeometry((reference.Axis(length, keys, keys),))
    pattern = Pattern({}, geometry, implementation == "kernel")
    output, logsumexp = _fused.attention(pattern, inputs, implementation)
    rows = (*output.shape[:-4], runs * length, heads)
    output, logsumexp = output.reshape(*rows, output.shape[-1]), logsumexp.reshape(rows)
    extra = output[..., :queries, :, :], logsumexp[..., :queries, :]
    return merge_attention(*zip(own, extra, strict=True))


def _count_copies(x: Arrays) -> int:
    """Of the extra keys, one for each run. About 64,000 of their rows fill a card."""
    keys, key_heads, _ = x["extra_key"].shape[-3:]
    return _count_runs(x["query"].shape[-3], keys, 2**16 / (keys * key_heads))


def suit_one_pass(window: Window, x: Arrays) -> bool:
    """Whether the sm_90 kernels take these, within the limits of their `can_tile`."""
    dims = x["query"].shape[-1], x["value"].shape[-1]
    return (
        _native.has_hopper_kernels()
        and x.keys().isdisjoint({"position_bias", "key_mask"})
        and x["query"].dtype.itemsize == 2
        and all(dim % 8 == 0 and dim <= 256 for dim in dims)
        and not any(window.periodic)
        and max(window.dilation) <= 8
        and x["query"].shape[-3] % _count_copies(x) == 0
    )


def _in_two_passes(pattern: Pattern, x: Arrays) -> Outputs:
    geometry = cast(GridGeometry, pattern.geometry)
    alone = dataclasses.replace(pattern, geometry=GridGeometry(geometry.axes))
    own = _fused.attention(alone, {k: x[k] for k in ("query", "key", "value", "scale")}, None)
    first_copy = {name: x[name][..., : geometry.extra_keys, :, :] for name in _EXTRAS}
    return add_second_pass(own, x | first_copy, None)


def _forward_definition(pattern: Pattern, x: Arrays) -> Arrays:
    # `vjp` leaves only primitives, which unlike a `custom_vjp` function have a JVP.
    (output, logsumexp), _ = jax.vjp(functools.partial(_in_two_passes, pattern), x)
    return {"output": output, "logsumexp": logsumexp}


def _backward_results(pattern: Pattern, x: Arrays, with_scale: bool) -> Results:
    results: Results = {f"d_{name}": (x[name].shape[-3:], x[name].dtype) for name in _FEATURES}
    if with_scale:
        results["d_scale"] = x["query"].shape[-3:-1], x["scale"].dtype
    return results


def _backward_definition(pattern: Pattern, x: Arrays, with_scale: bool) -> Arrays:
    """Its shares for the copies and the rows differ from the kernel's, but have the same sums."""
    batch, rows = batch_shape(x), x["query"].shape[-3:-1]
    varied = {name: jnp.broadcast_to(x[name], batch + x[name].shape[-3:]) for name in _FEATURES}
    varied["scale"] = jnp.broadcast_to(x["scale"], batch)
    gradients = _fused.pull_back(functools.partial(_in_two_passes, pattern), varied, x)
    return gradients | {"d_scale": gradients["d_scale"][..., None, None] / math.prod(rows)}


_FORWARD = Operation(
    "attention_forward", _fused.forward_results, _forward_definition, only_on_hopper=True
)
_BACKWARD = Operation(
    "attention_backward",
    _backward_results,
    _backward_definition,
    _fused.backward_workspace,
    only_on_hopper=True,
)
_FORWARD.derive_jvp_from_definition()
_BACKWARD.derive_jvp_from_definition()


def _gradients(saved: Saved, operands: Arrays) -> Arrays:
    copies = _count_copies(saved.inputs)
    for name in _EXTRAS:
        *batch, keys, heads, dim = operands[name].shape
        copied = jnp.broadcast_to(
            jnp.expand_dims(operands[name], -4), (*batch, copies, keys, heads, dim)
        )
        operands[name] = copied.reshape(*batch, copies * keys, heads, dim)
    gradients = _BACKWARD(saved.pattern, operands, with_scale="scale" in saved.perturbed)
    for name in _EXTRAS:
        parts = gradients[f"d_{name}"]
        gradients[f"d_{name}"] = parts.reshape(
            *parts.shape[:-3], copies, keys, *parts.shape[-2:]
        ).sum(-4)
    return gradients


_one_pass = _fused.with_vjp(_FORWARD, _gradients)


@jax.jit
def attend_in_one_pass(pattern: Pattern, inputs: Arrays) -> Outputs:
    axes = cast(GridGeometry, pattern.geometry).axes
    geometry = GridGeometry(axes, inputs["extra_key"].shape[-3])
    inputs = _sharding.vary_alike(with_equal_rank(inputs))
    return _one_pass(dataclasses.replace(pattern, geometry=geometry), inputs)
