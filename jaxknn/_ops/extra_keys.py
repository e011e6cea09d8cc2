"""Keys that every query sees: a second pass, as a window that covers them all, and a merge."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._base.checks import FusedImplementation
from jaxknn._base.types import Arrays, real_dtype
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

    def pattern(self, strict: bool) -> Pattern:
        keys = self.x["extra_key"].shape[-3]
        return Pattern({}, GridGeometry((reference.Axis(self._shape[1], keys, keys),)), strict)

    def operands(self) -> Arrays:
        def split(name: str, x: jax.Array) -> jax.Array:
            axis, rows = x.ndim - len(axes(name)), math.prod(self._shape)
            padding = [(0, rows - n if i == axis else 0) for i, n in enumerate(x.shape)]
            x = jnp.pad(sharding.unsplit(x, axis), padding)
            return sharding.reshape(x, axis - x.ndim, axis - x.ndim + 1, self._shape)

        by_query = "query", "output", "d_output", "logsumexp", "d_logsumexp"
        found = {name: split(name, x) for name, x in self.x.items() if name in by_query}
        found |= {name: jnp.expand_dims(self.x[f"extra_{name}"], -4) for name in ("key", "value")}
        return found | {"scale": self.x["scale"][..., None]}

    def joined(self, results: Arrays) -> Arrays:
        """The pass's results with the runs end to end and no padding, or for the keys, summed."""

        def join(name: str, x: jax.Array) -> jax.Array:
            axis = -len(axes(name))
            if axes(name)[0] != QUERIES:
                return x.sum(axis - 1)
            x = sharding.reshape(x, axis - 1, axis + 1, (math.prod(self._shape),))
            return jax.lax.slice_in_dim(x, 0, self.x["query"].shape[-3], axis=axis)

        return {name: join(name, x) for name, x in results.items()}


@jax.jit
def merge(values: list[jax.Array], sums: list[jax.Array]) -> fused.Outputs:
    """One softmax's output and log-sum-exp, from those of its parts."""
    dtype, real = values[0].dtype, real_dtype(values[0].dtype)
    shape = jnp.broadcast_shapes(*(x.shape for x in values), *((*x.shape, 1) for x in sums))
    parts = sharding.broadcast_alike([*values, *(x[..., None] for x in sums)], shape[:-1])
    values, stacked = (
        parts[: len(values)],
        jnp.stack([x.astype(real) for x in parts[len(values) :]]),
    )
    weights, logsumexp = reference.softmax(stacked, axis=0)
    terms = [
        weights[i] * jnp.where(stacked[i] == -jnp.inf, 0, x).astype(real)
        for i, x in enumerate(values)
    ]
    return sum(terms[1:], terms[0]).astype(dtype), logsumexp[..., 0]


def merge_into(own: fused.Outputs, x: Arrays, implementation: FusedImplementation) -> fused.Outputs:
    """Adds the extra keys to any attention. JAX differentiates the merge."""
    runs = _Runs(x)
    found = fused.attention(
        runs.pattern(implementation == "kernel"), runs.operands(), implementation
    )
    extra = runs.joined({"output": found[0], "logsumexp": found[1]})
    return merge([own[0], extra["output"]], [own[1], extra["logsumexp"]])


def _window_alone(x: Arrays) -> Arrays:
    return {name: array for name, array in x.items() if not name.startswith("extra_")}


def _forward(pattern: Pattern, x: Arrays) -> Arrays:
    runs, own = _Runs(x), fused.forward(pattern, _window_alone(x))
    extra = runs.joined(fused.forward(runs.pattern(pattern.strict), runs.operands()))
    output, logsumexp = merge(*([own[k], extra[k]] for k in ("output", "logsumexp")))
    results = {"output": output, "logsumexp": logsumexp}
    if "lse_lo" in own:
        parts = [logsumexp, own["logsumexp"], own["lse_lo"], extra["logsumexp"]]
        parts = [jax.lax.stop_gradient(y)[..., None] for y in parts]
        whole, first, low, second = sharding.broadcast_alike(parts, logsumexp.shape)
        rest = jnp.logaddexp(first - whole + low, second - whole)
        results["lse_lo"] = jnp.where(whole == -jnp.inf, 0, rest)[..., 0]
    return results


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _backward(pattern: Pattern, x: Arrays, perturbed: frozenset[str]) -> Arrays:
    """Both passes get the whole softmax's output and log-sum-exp, so no cotangent is rounded."""
    runs, gradients = _Runs(x), functools.partial(fused.gradients, is_part=True)
    found = gradients(pattern, _window_alone(x), perturbed)
    extra = gradients(runs.pattern(pattern.strict), runs.operands(), perturbed & {"scale"})
    extra = runs.joined(extra)
    found |= {"d_extra_key": extra["d_key"], "d_extra_value": extra["d_value"]}
    for name in sorted(extra.keys() & {"d_query", "d_scale"}):
        own, other = sharding.broadcast_alike([found[name], extra[name]], found[name].shape[:-1])
        found[name] = own + other
    if "d_scale" in found and "d_logsumexp" in x:
        # Each pass took it from its excess.
        found["d_scale"] += vjp.scale_sums(excess=x["d_logsumexp"])
    return vjp.input_cotangents(found, x, perturbed)


@_backward.defjvp
def _backward_jvp(perturbed: frozenset[str], primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    """The passes' own rules would each recompute a softmax over their keys alone."""
    pattern, operands = primals
    saved = {"output", "d_output", "logsumexp", "d_logsumexp", "lse_lo"}

    def define(x: Arrays) -> Arrays:
        inputs = {name: x[name] for name in x if name not in saved}
        varied = {name: x[name] for name in perturbed}
        gradients = vjp.pull_back(lambda y: _forward(pattern, inputs | y), varied, x)
        return {name: gradients[f"d_{name}"] for name in perturbed}

    return _backward(pattern, operands, perturbed), jax.jvp(define, (operands,), tangents[1:])[1]


_with_vjp = vjp.with_vjp(_forward, _backward)


@jax.jit
def attention(pattern: Pattern, inputs: Arrays) -> fused.Outputs:
    """`fused.attention` on the kernels, with `extra_key` and `extra_value` among the inputs."""
    results = _with_vjp(*vjp.made_alike(pattern, inputs))
    return results["output"], results["logsumexp"]
