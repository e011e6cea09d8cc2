"""Keys that every query sees: a second pass, as a window that covers them all, and a merge."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._base.checks import FusedImplementation
from jaxknn._base.types import Arrays, real_dtype, without
from jaxknn._neighborhoods.grids import GridGeometry
from jaxknn._ops import fused, vjp
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.schema import QUERIES, axes


@dataclasses.dataclass(frozen=True)
class _Runs:
    """Queries are cut into a batch of runs, or the few keys' gradients would occupy few cores."""

    x: Arrays

    @property
    def _shape(self) -> tuple[int, int]:
        """Equal runs if there are such. About 64,000 rows of keys fill a device."""
        queries, (keys, key_heads, _) = self.x["query"].shape[-3], self.x["extra_key"].shape[-3:]
        most = max(min(queries // max(512, 4 * keys), 2**16 // (keys * key_heads)), 1)
        count = next((n for n in range(most, most // 2, -1) if queries % n == 0), most)
        return count, math.ceil(queries / count)

    def pattern(self, strict: bool, hooks: reference.Hooks) -> Pattern:
        keys = self.x["extra_key"].shape[-3]
        geometry = GridGeometry((reference.Axis(self._shape[1], keys, keys),))
        return Pattern({}, geometry, strict, hooks)

    def operands(self) -> Arrays:
        def split(name: str, x: jax.Array) -> jax.Array:
            axis, rows = x.ndim - len(axes(name)), math.prod(self._shape)
            padding = [(0, rows - n if i == axis else 0) for i, n in enumerate(x.shape)]
            x = jnp.pad(sharding.unsplit(x, axis), padding)
            return sharding.reshape(x, axis - x.ndim, axis - x.ndim + 1, self._shape)

        by_query = (
            "query",
            "output",
            "d_output",
            "logsumexp",
            "d_logsumexp",
            "lse_lo",
            "prior_excess",
        )
        found = {name: split(name, x) for name, x in self.x.items() if name in by_query}
        if "extra_seeds" in self.x:
            found["dropout_seeds"] = split("extra_seeds", self.x["extra_seeds"])
        found |= {name: jnp.expand_dims(self.x[f"extra_{name}"], -4) for name in ("key", "value")}
        return found | {"scale": self.x["scale"][..., None]}

    def joined(self, results: Arrays) -> Arrays:
        """The pass's results without the runs' axis, and with no padding."""

        def join(name: str, x: jax.Array) -> jax.Array:
            axis = -len(axes(name))
            if axes(name)[0] != QUERIES:
                return x.squeeze(axis - 1)
            x = sharding.reshape(x, axis - 1, axis + 1, (math.prod(self._shape),))
            return jax.lax.slice_in_dim(x, 0, self.x["query"].shape[-3], axis=axis)

        return {name: join(name, x) for name, x in results.items()}


@jax.jit
def merge(parts: list[Arrays]) -> Arrays:
    """One softmax's `output`, `logsumexp` and `lse_lo`. Its parts may lack the last."""
    dtype = parts[0]["output"].dtype
    real, count = real_dtype(dtype), len(parts)
    arrays = [x["output"] for x in parts] + [
        jnp.asarray(x.get(name, 0), real)[..., None]
        for name in ("logsumexp", "lse_lo")
        for x in parts
    ]
    arrays = sharding.broadcast_alike(arrays, jnp.broadcast_shapes(*(x.shape for x in arrays))[:-1])
    sums, lows = jnp.stack(arrays[count : 2 * count]), jnp.stack(arrays[2 * count :])
    # Beside a huge log-sum-exp, its low part would be lost again.
    top = jax.lax.stop_gradient(sums.max(0))
    top = jnp.where(jnp.isfinite(top), top, 0)  # an empty part stays empty beside a NaN
    weights, rest, _ = reference.softmax(sums - top[None] + jax.lax.stop_gradient(lows), axis=0)
    terms = [
        weights[i] * jnp.where(sums[i] == -jnp.inf, 0, x).astype(real)
        for i, x in enumerate(arrays[:count])
    ]
    finite = jax.lax.stop_gradient(jnp.where(rest == -jnp.inf, 0, rest))
    return {
        "output": sum(terms[1:], terms[0]).astype(dtype),
        "logsumexp": (top + rest)[..., 0],
        "lse_lo": (top - (top + finite) + finite)[..., 0],
    }


def alone(x: Arrays, hooks: reference.Hooks, implementation: FusedImplementation) -> Arrays:
    """The extra keys' part, for a merge that JAX differentiates."""
    runs = _Runs(x)
    pattern = runs.pattern(implementation == "kernel", hooks)
    return runs.joined(fused.attention(pattern, runs.operands(), implementation))


def _window_alone(x: Arrays) -> Arrays:
    return {name: array for name, array in x.items() if not name.startswith("extra_")}


def _forward(pattern: Pattern, x: Arrays) -> Arrays:
    runs, own = _Runs(x), fused.forward(pattern, _window_alone(x))
    extra = fused.forward(runs.pattern(pattern.strict, pattern.hooks), runs.operands())
    return merge([own, runs.joined(extra)])


def _extra_gradients(x: Arrays, own: Pattern, perturbed: frozenset[str]) -> Arrays:
    runs = _Runs(x)
    pattern = runs.pattern(own.strict, own.hooks)
    return runs.joined(fused.gradients(pattern, runs.operands(), perturbed, True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _backward(pattern: Pattern, x: Arrays, perturbed: frozenset[str]) -> Arrays:
    """Both passes get the whole softmax's output and log-sum-exp, so no cotangent is rounded.

    Each needs the other's d_logits for a row's excess, so the extra keys' are summed beforehand.
    """
    scale, prior = perturbed & {"scale"}, {}
    if fused.has_excess(x, perturbed):
        prior["prior_excess"] = _extra_gradients(x, pattern, scale)["excess"]
    found = fused.gradients(pattern, _window_alone(x) | prior, perturbed, is_part=True)
    if prior:
        whole, first, d_logsumexp = _alike(
            found["excess"], prior["prior_excess"], x.get("d_logsumexp", 0)
        )
        prior["prior_excess"] = whole - first - d_logsumexp
    by_key = {name.removeprefix("extra_") for name in perturbed if name.startswith("extra_")}
    extra = _extra_gradients(x | prior, pattern, scale | by_key)
    found |= {f"d_extra_{name}": extra[f"d_{name}"] for name in by_key}
    for name in sorted(extra.keys() & {"d_query", "d_scale"}):
        own, other = _alike(found[name], extra[name])
        found[name] = own + other
    return vjp.input_cotangents(found, x, perturbed)


def _alike(first: jax.Array, *others: Any) -> list[jax.Array]:
    arrays = [jnp.asarray(x, first.dtype)[..., None] for x in (first, *others)]
    return [x[..., 0] for x in sharding.broadcast_alike(arrays, first.shape)]


@_backward.defjvp
def _backward_jvp(perturbed: frozenset[str], primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    """The passes' own rules would each recompute a softmax over their keys alone."""
    pattern, operands = primals
    saved = {"output", "d_output", "logsumexp", "d_logsumexp", "lse_lo"}

    def define(x: Arrays) -> Arrays:
        inputs = without(x, *saved)
        varied = {name: x[name] for name in perturbed}
        gradients = vjp.pull_back(lambda y: _forward(pattern, inputs | y), varied, x)
        return {name: gradients[f"d_{name}"] for name in perturbed}

    return _backward(pattern, operands, perturbed), jax.jvp(define, (operands,), tangents[1:])[1]


_fused = vjp.Fused(_forward, _backward)


@jax.jit
def attention(pattern: Pattern, inputs: Arrays) -> Arrays:
    """`fused.attention` on the kernels, with `extra_key` and `extra_value` among the inputs."""
    return _fused(*vjp.made_alike(pattern, inputs))
