"""Extra keys as a pass of their own: dense attention, as a window that covers them all."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxknn import _fused, reference
from jaxknn._checks import FusedImplementation
from jaxknn._fused import Outputs
from jaxknn._geometry import Pattern
from jaxknn._grid import GridGeometry
from jaxknn._merge import merge_attention
from jaxknn._operands import QUERIES, Arrays, axes


@dataclasses.dataclass(frozen=True)
class Runs:
    """Queries are cut into a batch of runs, or the few keys' gradients would occupy few cores."""

    queries: int
    keys: int
    count: int

    @classmethod
    def of(cls, x: Arrays) -> "Runs":
        """Equal runs if there are such. About 64,000 rows of keys fill a card."""
        queries, (keys, key_heads, _) = x["query"].shape[-3], x["extra_key"].shape[-3:]
        most = max(min(queries // max(512, 4 * keys), 2**16 // (keys * key_heads)), 1)
        count = next((n for n in range(most, most // 2, -1) if queries % n == 0), most)
        return cls(queries, keys, count)

    @property
    def _length(self) -> int:
        return math.ceil(self.queries / self.count)

    def pattern(self, strict: bool) -> Pattern:
        axis = reference.Axis(self._length, self.keys, self.keys)
        return Pattern({}, GridGeometry((axis,)), strict)

    def inputs(self, x: Arrays, *by_query: str) -> Arrays:
        """The pass's operands. `x` has its extra keys once, or a copy for each run."""

        def split(name: str, length: int, rows: int) -> jax.Array:
            array, axis = x[name], x[name].ndim - len(axes(name))
            padding = [(0, (rows - n) * (i == axis)) for i, n in enumerate(array.shape)]
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            return jnp.pad(array, padding).reshape(*before, rows // length, length, *after)

        rows, key_rows = self.count * self._length, x["extra_key"].shape[-3]
        inputs = {name: split(name, self._length, rows) for name in ("query", *by_query)}
        inputs |= {name: split(f"extra_{name}", self.keys, key_rows) for name in ("key", "value")}
        return inputs | {"scale": x["scale"][..., None]}

    def joined(self, results: Arrays) -> Arrays:
        """The pass's results with the runs end to end, and no padding."""

        def join(name: str, x: jax.Array) -> jax.Array:
            axis = x.ndim - len(axes(name)) - 1
            x = jax.lax.collapse(x, axis, axis + 2)
            is_padded = axes(name)[0] == QUERIES
            return jax.lax.slice_in_dim(x, 0, self.queries, axis=axis) if is_padded else x

        return {name: join(name, x) for name, x in results.items()}


def merge_into(own: Outputs, x: Arrays, implementation: FusedImplementation) -> Outputs:
    """Adds the extra keys to any attention. JAX differentiates the merge."""
    runs = Runs.of(x)
    pattern = runs.pattern(implementation == "kernel")
    output, logsumexp = _fused.attention(pattern, runs.inputs(x), implementation)
    extra = runs.joined({"output": output, "logsumexp": logsumexp})
    return merge_attention(*zip(own, extra.values(), strict=True))
