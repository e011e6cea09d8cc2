"""Gathers a chunk's operands, and adds its results to the whole: in place, in a fixed order."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base import checks
from jaxknn._base.types import Shape
from jaxknn._neighborhoods import tables
from jaxknn._ops import bilinear

SHARED, ROWS = "shared", "rows"
Role = str | int  # or the place of the operand that indexes it, in which -1 is nothing

_NONE = checks.MAX_COUNT


def like(aval: Any, shape: Shape, dtype: Any = None) -> Any:
    """A type that is whole on every device, and varies like `aval` under `shard_map`."""
    sharding = aval.sharding.update(spec=jax.P())
    return jax.core.ShapedArray(
        shape, dtype or aval.dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type
    )


def filled(aval: Any, shape: Shape, value: Any = 0, dtype: Any = None) -> jax.Array:
    array, varying = jnp.full(shape, value, dtype or aval.dtype), aval.manual_axis_type.varying
    if aval.sharding.mesh.explicit_axes:
        array = jax.sharding.reshard(array, aval.sharding.update(spec=jax.P()))
    return jax.lax.pcast(array, tuple(sorted(varying, key=str)), to="varying") if varying else array


def _flat_places(shape: Shape, index: jax.Array, rank: int) -> jax.Array:
    """Where an index points in an array whose batch axes and next axis are flattened."""
    checks.within_limit(f"The number of rows in a batch {shape}", math.prod(shape[: rank + 1]))
    entries = jnp.arange(math.prod(shape[:rank]), dtype=jnp.int32) * shape[rank]
    return jnp.where(
        index < 0, _NONE, index + entries.reshape(*shape[:rank], *[1] * (index.ndim - rank))
    )


def take(x: jax.Array, index: jax.Array, rank: int) -> jax.Array:
    flat = x.reshape(math.prod(x.shape[: rank + 1]), *x.shape[rank + 1 :])
    # A gather that XLA has fused with the arithmetic of its index can take ten times as long.
    places = jax.lax.optimization_barrier(_flat_places(x.shape, index, rank))
    return flat.at[places].get(mode="clip", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Sums:
    """The state is each result so far, and for each index scratch with a number for each row."""

    results: Sequence[tuple[Role, Any]]
    rank: int

    def _group(self, role: Role, aval: Any) -> str:
        return f"{role} {aval.shape[: self.rank + 1]}"

    def _flat(self, aval: Any) -> Shape:
        return math.prod(aval.shape[: self.rank + 1]), math.prod(aval.shape[self.rank + 1 :])

    def _places(
        self, index: jax.Array, aval: Any, part: jax.Array, numbers: jax.Array
    ) -> jax.Array:
        fresh = (
            numbers.reshape(*[1] * self.rank, numbers.size, *[1] * (index.ndim - self.rank - 1))
            >= 0
        )
        places = _flat_places(aval.shape, jnp.where(fresh, index, -1), self.rank)
        return jnp.broadcast_to(places, part.shape[: index.ndim]).ravel()

    def start(self) -> Any:
        totals, scratch = [], {}
        for role, aval in self.results:
            wide = aval.dtype if role == ROWS or aval.dtype.itemsize >= 4 else jnp.float32
            totals.append(
                filled(aval, self._flat(aval) if isinstance(role, int) else aval.shape, 0, wide)
            )
            if isinstance(role, int):
                scratch[self._group(role, aval)] = filled(aval, self._flat(aval)[:1], 0, jnp.int32)
        return totals, scratch

    def add(
        self,
        state: Any,
        found: list[jax.Array],
        operands: list[jax.Array],
        start: jax.Array,
        numbers: jax.Array,
    ) -> Any:
        totals, scratch, groups = [], dict(state[1]), {}
        for (role, aval), total, part in zip(self.results, state[0], found, strict=True):
            if isinstance(role, int):
                if (name := self._group(role, aval)) not in groups:
                    places = self._places(operands[role], aval, part, numbers)
                    groups[name], scratch[name] = _Repeats.among(places, scratch[name])
                totals.append(groups[name].add(total, part))
                continue
            shared = [i for i in range(self.rank) if aval.shape[i] == 1]
            part = part.astype(total.dtype).sum(shared, keepdims=True)
            if role == ROWS:
                totals.append(jax.lax.dynamic_update_slice_in_dim(total, part, start, self.rank))
            else:
                totals.append(total + part)
        return totals, scratch

    def finish(self, state: Any) -> list[jax.Array]:
        pairs = zip(state[0], self.results, strict=True)
        return [x.reshape(aval.shape).astype(aval.dtype) for x, (_, aval) in pairs]


@dataclasses.dataclass(frozen=True)
class _Repeats:
    """XLA's scatter adds in no fixed order, so the first of equal places brings their sum."""

    firsts: jax.Array  # the distinct places and then none, so that the rows with work lie together
    to_firsts: Any  # a table

    @classmethod
    def among(cls, places: jax.Array, scratch: jax.Array) -> tuple["_Repeats", jax.Array]:
        own = jnp.arange(places.size, dtype=jnp.int32)
        scratch = scratch.at[places].set(_NONE, mode="drop").at[places].min(own, mode="drop")
        first = scratch.at[places].get(mode="fill", fill_value=-1)
        numbers = jnp.where(first < 0, -1, jnp.cumsum(first == own, dtype=jnp.int32)[first] - 1)
        targets = jnp.where(first == own, numbers, _NONE)
        firsts = jnp.full_like(places, _NONE).at[targets].set(places, mode="drop")
        return cls(firsts, tables.of_indices(numbers[:, None], places.size).transposed()), scratch

    def _sums(self, rows: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(rows):
            return jax.lax.complex(self._sums(rows.real), self._sums(rows.imag))
        return bilinear.sum_to_keys(self.to_firsts, rows[:, None])[:, 0]

    def add(self, total: jax.Array, part: jax.Array) -> jax.Array:
        if total.size == 0:
            return total
        checks.within_limit("The size of one row of a leaf", total.shape[1], checks.MAX_FEATURES)
        # The kernel adds in float32 and rounds once, as a product does for a chunk's parameters.
        part = part if part.dtype == jnp.bfloat16 else part.astype(total.dtype)
        sums = self._sums(part.reshape(self.firsts.size, total.shape[1]))
        return total.at[self.firsts].add(sums.astype(total.dtype), mode="drop")


class Maxima(Sums):
    """Of indexed results that hold no NaN, each followed by the first row that has it."""

    def start(self) -> Any:
        values = [-jnp.inf, _NONE] * (len(self.results) // 2)
        return [
            filled(x, self._flat(x), y) for (_, x), y in zip(self.results, values, strict=True)
        ], {}

    def add(
        self,
        state: Any,
        found: list[jax.Array],
        operands: list[jax.Array],
        start: jax.Array,
        numbers: jax.Array,
    ) -> Any:
        totals = []
        # Computed twice, a number might round in two ways.
        for i, part in enumerate(jax.lax.optimization_barrier(found)):
            (role, aval), (top, first) = self.results[2 * i], state[0][2 * i : 2 * i + 2]
            index = operands[int(role)]
            places = self._places(index, aval, part, numbers)
            rows = jnp.broadcast_to(numbers, part.shape[: index.ndim]).reshape(places.size, 1)
            part = part.reshape(places.size, top.shape[1])
            top = top.at[places].max(part, mode="drop")
            rows = jnp.where(part == top.at[places].get(mode="clip"), rows, _NONE)
            totals += [top, first.at[places].min(rows, mode="drop")]
        return totals, {}
