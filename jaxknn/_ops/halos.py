"""Grids that are split over devices.

Each device extends its shard by halos from its neighbors, runs the plain function on that, and
crops the result. At a border of the whole grid the shard lies at the extended one's border, so that
windows shift there as they would in the whole. Extending copies, so a long shard does all that
only for its two ends, and they mend what the plain function gives for the shard alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._base.types import Arrays, Shape
from jaxknn._neighborhoods.windows import Window, axes_on

MeshAxis = str | tuple[str, ...]
_BY_QUERY = "query", "dropout_seeds"  # which need no halos


@dataclasses.dataclass(frozen=True)
class _Split:
    """One split axis. Lengths are in tokens."""

    axis: int  # negative: counted from the arrays' last
    name: Hashable
    shards: int
    periodic: bool
    own: int
    before: int
    after: int
    end: int  # covers the windows of the queries that need a halo

    def _start(self) -> Any:
        """Where the shard lies in the extended one."""
        if self.periodic:
            return self.before
        index = jax.lax.axis_index(self.name)
        inner = jnp.where(index == self.shards - 1, self.before + self.after, self.before)
        return jnp.where(index == 0, 0, inner)

    def _receive(self, x: jax.Array, step: int) -> jax.Array:
        pairs = [(i, i + step) for i in range(self.shards)]
        moves = [(i, j % self.shards) for i, j in pairs if self.periodic or 0 <= j < self.shards]
        return jax.lax.ppermute(x, self.name, moves)

    def _extend(self, x: jax.Array, with_halos: bool) -> jax.Array:
        axis = self.axis

        def zeros(length: int) -> jax.Array:
            return jnp.zeros_like(jax.lax.slice_in_dim(x, 0, length, axis=axis))

        def halo(start: int, length: int, step: int) -> jax.Array:
            if not with_halos or length == 0:
                return zeros(length)
            return self._receive(jax.lax.slice_in_dim(x, start, start + length, axis=axis), step)

        parts = [halo(self.own - self.before, self.before, 1), x, halo(0, self.after, -1)]
        if self.periodic:
            return jnp.concatenate(parts, axis)
        wide = jnp.concatenate([zeros(self.after), *parts, zeros(self.before)], axis)
        margin = self.before + self.after
        return _slice(wide, margin - self._start(), margin + self.own, axis)

    def run(self, attend: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
        results = attend(
            {name: self._extend(x, name not in _BY_QUERY) for name, x in arrays.items()}
        )
        return {name: _slice(x, self._start(), self.own, self.axis) for name, x in results.items()}

    def run_at_ends(self, attend: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
        def ends(x: jax.Array) -> jax.Array:
            parts = [_slice(x, start, self.end, self.axis) for start in (0, self.own - self.end)]
            return jnp.concatenate(parts, self.axis)

        def mend(x: jax.Array, exact: jax.Array) -> jax.Array:
            first = _slice(exact, 0, self.before, self.axis)
            last = _slice(exact, 2 * self.end - self.after, self.after, self.axis)
            x = jax.lax.dynamic_update_slice_in_dim(x, first, 0, self.axis)
            return jax.lax.dynamic_update_slice_in_dim(x, last, self.own - self.after, self.axis)

        exact = dataclasses.replace(self, own=2 * self.end).run(attend, jax.tree.map(ends, arrays))
        return jax.tree.map(mend, attend(arrays), exact)


def _slice(x: jax.Array, start: Any, length: int, axis: int) -> jax.Array:
    if isinstance(start, int):
        return jax.lax.slice_in_dim(x, start, start + length, axis=axis)
    return jax.lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)


def _mesh_axes(axis_name: Any, rank: int) -> list[Any]:
    names = [axis_name] if rank == 1 and isinstance(axis_name, str) else axis_name
    if not isinstance(names, tuple | list) or len(names) != rank:
        raise ValueError(
            f"axis_name is {axis_name!r}; expected a tuple with a mesh axis or None for each of "
            f"the grid's {rank} axes."
        )
    used = [x for name in names for x in (name if isinstance(name, tuple) else [name]) if x]
    if len(set(used)) < len(used):
        raise ValueError(f"axis_name is {axis_name!r}; a mesh axis can split only one grid axis.")
    return list(names)


def _shard_count(name: Any) -> int:
    try:
        return 1 if name is None else jax.lax.axis_size(name)
    except NameError as error:
        raise ValueError(
            f"axis_name has {name!r}, which is not a mesh axis here. Call the function inside a "
            "jax.shard_map over that axis."
        ) from error


def _halo_lengths(axis: reference.Axis, own: int, where: str) -> tuple[int, int, int]:
    """Whole strides of every dilation group, so that the extended shard keeps their alignment."""
    unit = axis.stride * axis.dilation
    if own % unit != 0:
        raise ValueError(
            f"{where}; that must be a multiple of stride * dilation, {axis.stride} * "
            f"{axis.dilation} = {unit}."
        )
    before = axis.size - axis.stride if axis.causal else axis.keys_before - axis.stride // 2
    reach = [before, axis.size - axis.stride - before]
    if not (axis.causal or axis.periodic or axis.clipped):  # a window at a border shifts inwards
        reach = [max(x, axis.size - own // axis.dilation) for x in reach]
    before, after = (-(-x // axis.stride) * unit for x in reach)
    if max(before, after) > own:
        raise ValueError(
            f"{where}, less than the halo of {max(before, after)} that size {axis.size} with "
            f"dilation {axis.dilation} needs. Split this axis over fewer devices."
        )
    return before, after, before + after + unit


@dataclasses.dataclass(frozen=True)
class Halos:
    window: Window  # for the extended shard
    splits: tuple[_Split, ...]

    @classmethod
    def plan(cls, window: Window, grid: Shape, axis_name: Any, source: str) -> "Halos":
        if axis_name is None:
            return cls(window, ())
        names = _mesh_axes(axis_name, len(grid))
        counts = [_shard_count(name) for name in names]
        whole = [length * count for length, count in zip(grid, counts, strict=True)]
        splits = []
        for number, axis in enumerate(axes_on(window, whole, f" (all shards{source})")):
            own, name, shards = grid[number], names[number], counts[number]
            if shards > 1:
                where = (
                    f"Axis {number}{source}, split {shards} ways over {name!r}, has length {own}"
                )
                lengths = _halo_lengths(axis, own, where)
                splits.append(
                    _Split(number - len(grid) - 2, name, shards, axis.periodic, own, *lengths)
                )
        # The halos do the wrapping of a periodic axis that is split.
        opened = {len(grid) + 2 + split.axis for split in splits if split.periodic}
        periodic = tuple(x and i not in opened for i, x in enumerate(window.periodic))
        border = tuple("clip" if i in opened else x for i, x in enumerate(window.border))
        return cls(dataclasses.replace(window, periodic=periodic, border=border), tuple(splits))

    def run(self, attend: Callable[[Window, Arrays], Arrays], arrays: Arrays) -> Arrays:
        """`attend` on this device's part of the whole grid. Two axes follow every array's grid."""
        if not self.splits:
            return attend(self.window, arrays)
        # One axis after another, which brings the corners along.
        inner = functools.partial(Halos(self.window, self.splits[1:]).run, attend)
        split = self.splits[0]
        if split.before == split.after == 0:
            return inner(arrays)
        return (split.run_at_ends if split.own >= 4 * split.end else split.run)(inner, arrays)
