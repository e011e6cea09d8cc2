"""The `custom_vjp` that every fused operation has: a forward kernel, and a backward one."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxknn._base.types import Arrays
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.schema import with_equal_rank

Forward = Callable[[Pattern, Arrays], Arrays]
# From the inputs, results and cotangents, the cotangents of the inputs that are named.
Backward = Callable[[Pattern, Arrays, frozenset[str]], Arrays]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    pattern: Pattern
    inputs: Arrays
    results: Arrays
    # Empty, with a length of 1 for each perturbed input. It cannot be a static field: JAX keeps
    # a trace for each choice of perturbed inputs, but the tree structure of only the latest.
    marks: jax.Array


def _with_logsumexp_as(kind: str, results: Arrays) -> Arrays:
    """Saved as bits, or `jax_debug_infs` would stop at an empty row's in a `jit`'s results."""
    cast = jax.lax.bitcast_convert_type
    return {
        name: cast(x, f"{kind}{8 * x.dtype.itemsize}") if name == "logsumexp" else x
        for name, x in results.items()
    }


def _public(results: Arrays) -> Arrays:
    return {name: x for name, x in results.items() if name != "lse_lo"}


def with_vjp(forward: Forward, backward: Backward, saves_results: bool = True) -> Forward:
    def save(pattern: Any, inputs: Any) -> tuple[Arrays, _Saved]:
        marks = jnp.zeros((0, *(int(inputs[name].perturbed) for name in sorted(inputs))), bool)
        pattern, inputs = custom_vjp_primal_tree_values((pattern, inputs))
        results = forward(pattern, inputs)
        kept = _with_logsumexp_as("int", results) if saves_results else {}
        return _public(results), _Saved(pattern, inputs, kept, marks)

    def pull(saved: _Saved, cotangents: Any) -> tuple[None, dict[str, Any]]:
        given = {f"d_{k}": x for k, x in cotangents.items() if not isinstance(x, SymbolicZero)}
        if "d_output" not in given:
            given["d_output"] = jnp.zeros(cotangents["output"].shape, cotangents["output"].dtype)
        operands = saved.inputs | _with_logsumexp_as("float", saved.results) | given
        perturbed = frozenset(itertools.compress(sorted(saved.inputs), saved.marks.shape[1:]))
        return None, dict.fromkeys(saved.inputs) | backward(saved.pattern, operands, perturbed)

    fused = jax.custom_vjp(lambda pattern, inputs: _public(forward(pattern, inputs)))
    fused.defvjp(save, pull, symbolic_zeros=True)
    return fused


def made_alike(pattern: Pattern, inputs: Arrays) -> tuple[Pattern, Arrays]:
    """Gives all their arrays equally many batch axes, and the same axes to vary over."""
    arrays = sharding.vary_alike(with_equal_rank(inputs | pattern.arrays))
    pattern = dataclasses.replace(pattern, arrays={name: arrays[name] for name in pattern.arrays})
    return pattern, {name: arrays[name] for name in inputs}


def gradients_of(names: frozenset[str]) -> frozenset[str]:
    return frozenset(f"d_{name}" for name in names)


def scale_sums(share: Any = 0, excess: Any = 0, mean_score: Any = 0) -> jax.Array:
    """The three sums for each row in which the kernels give its share of the scale's gradient."""
    return jnp.stack(jnp.broadcast_arrays(share, excess, mean_score), -1)


def input_cotangents(gradients: Arrays, x: Arrays, names: frozenset[str]) -> Arrays:
    """From a backward kernel's results, which are for the whole batch."""
    if "d_scale" in gradients:
        # The excess is the rounding error in delta, which entered the share times the mean score.
        share, excess, mean_score = jnp.unstack(gradients["d_scale"], axis=-1)
        gradients = gradients | {"d_scale": (share - excess * mean_score).sum((-2, -1))}
    return {k: sharding.sum_to(gradients[f"d_{k}"], jax.typeof(x[k])) for k in sorted(names)}


def pull_back(forward: Callable[[Arrays], Arrays], varied: Arrays, x: Arrays) -> Arrays:
    """The gradients of `varied`, from the cotangents among a backward pass's operands `x`."""
    results, pullback = jax.vjp(forward, varied)
    cotangents = {name: jnp.zeros_like(y) + x.get(f"d_{name}", 0) for name, y in results.items()}
    return {f"d_{name}": gradient for name, gradient in pullback(cotangents)[0].items()}
