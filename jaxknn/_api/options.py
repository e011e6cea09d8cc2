"""The options that fused attention has over every neighborhood: soft cap, sinks and dropout."""

import dataclasses
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._base import checks
from jaxknn._base.types import Arrays, Shape
from jaxknn._ops import extra_keys

_CAPS = 1e-30, 1e30  # both a cap and its inverse must fit in float32


def _random_key(value: Any) -> jax.Array:
    if value is None:
        raise ValueError("dropout_rate is above 0 and dropout_rng is None; pass a JAX random key.")
    dtype = getattr(value, "dtype", None)
    if dtype is not None and dtype == jnp.uint32 and value.ndim > 0:
        value = jax.random.wrap_key_data(value)
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"dropout_rng is {checks.kind_of(value)}; expected a key, as from jax.random.key(0)."
        )
    if value.shape != ():
        raise ValueError(f"dropout_rng holds keys of shape {value.shape}; expected one. Use vmap.")
    return jnp.asarray(value)


def static_number(name: str, value: Any, low: float, high: float) -> float:
    """A Python number in `[low, high)`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= float(value) < high):
        raise ValueError(
            f"{name} is {value if is_number else checks.kind_of(value)}; expected a Python number, "
            f"at least {low:g} and below {high:g}, that is known while tracing."
        )
    return float(value)


@dataclasses.dataclass(frozen=True)
class Options:
    hooks: reference.Hooks
    sinks: jax.Array | None
    random_key: jax.Array | None  # if dropout is active

    @classmethod
    def checked(
        cls, query: jax.Array, soft_cap: Any, sinks: Any, dropout_rate: Any, dropout_rng: Any
    ) -> "Options":
        cap = 0 if soft_cap is None else static_number("soft_cap", soft_cap, *_CAPS)
        rate = static_number("dropout_rate", dropout_rate, 0, 1)
        if sinks is not None:
            sinks = checks.floats("sinks", sinks)
            if sinks.shape[-1:] != query.shape[-2:-1]:
                rule = "sinks must be [..., heads]."
                raise checks.mismatch(("query", query.shape), ("sinks", sinks.shape), rule)
        return cls(reference.Hooks(cap, rate), sinks, _random_key(dropout_rng) if rate else None)

    def batch_shapes(self) -> dict[str, tuple[Shape, int]]:
        return {} if self.sinks is None else {"sinks": (self.sinks.shape, 1)}

    def seeds(self, rows: Shape, mesh_axes: Sequence[Hashable] = ()) -> Arrays:
        """`dropout_seeds`, one for each (query, head), if dropout is active."""
        if (key := self.random_key) is None:
            return {}
        for name in mesh_axes:
            key = jax.random.fold_in(key, jax.lax.axis_index(name))
        return {"dropout_seeds": jax.random.bits(key, rows, jnp.uint32).astype(jnp.int32)}

    def with_sinks(self, found: Arrays) -> Arrays:
        """A sink is one more part of the softmax, whose output is 0."""
        if self.sinks is None:
            return found
        nothing = jnp.zeros(found["output"].shape[-1:], found["output"].dtype)
        return extra_keys.merge([found, {"output": nothing, "logsumexp": self.sinks[..., None, :]}])
