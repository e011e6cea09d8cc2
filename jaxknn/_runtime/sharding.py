"""Splits an operation over the mesh axes that shard its batch, heads and queries."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxknn._base.types import Arrays, Shape
from jaxknn._runtime.schema import HEADS, KEY_HEADS, QUERIES, axes, batch_shape, with_equal_rank

# An operation on one shard's arrays, with its options.
ShardFunction = Callable[[Arrays, dict[str, Any]], Arrays]
MeshAxes = tuple[str, ...]


def labels(name: str, array: Any) -> list[int | str]:
    """What each axis is: a batch axis's number, or the name of a later one."""
    return [*range(array.ndim - len(axes(name))), *axes(name)]


def extents(arrays: Mapping[str, Any], by_query: bool) -> dict[int | str, int]:
    """The length of each axis that may be split."""
    found: dict[int | str, int] = dict(enumerate(batch_shape(arrays)))
    for name, array in arrays.items():
        for label, length in zip(labels(name, array), array.shape, strict=True):
            if label in (HEADS, KEY_HEADS) or (by_query and label == QUERIES):
                found[label] = max(found.get(label, 1), length)
    return found


def _mesh_axes(entry: Any) -> MeshAxes:
    if entry is None:
        return ()
    return (entry,) if isinstance(entry, str) else tuple(entry)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The mesh axes that split each axis. All other axes are whole on every device."""

    mesh: Any
    splits: dict[int | str, MeshAxes]
    extents: dict[int | str, int]

    @classmethod
    def following(
        cls,
        mesh: Any,
        arrays: Mapping[str, Any],
        specs: Mapping[str, PartitionSpec],
        by_query: bool,
    ) -> "Plan":
        """Keeps as much of the given shardings as the kernels allow; earlier ones win."""
        lengths = extents(arrays, by_query)
        splits: dict[int | str, MeshAxes] = {}
        for name, spec in specs.items():
            for label, entry in zip(labels(name, arrays[name]), spec, strict=False):
                label = HEADS if label == KEY_HEADS else label
                wanted = _mesh_axes(entry)
                taken = {axis for split in splits.values() for axis in split}
                if not wanted or label not in lengths or label in splits or taken & set(wanted):
                    continue
                shards = math.prod(mesh.shape[axis] for axis in wanted)
                key_heads = lengths.get(KEY_HEADS, 1) if label == HEADS else 1
                nested = key_heads % shards == 0 or shards % key_heads == 0
                if lengths[label] % shards == 0 and nested:
                    splits[label] = wanted
        return cls(mesh, splits, lengths)

    @property
    def _head_shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.splits.get(HEADS, ()))

    @property
    def _shares_key_heads(self) -> bool:
        """Whether several shards of the query heads use one key head."""
        return self.extents.get(KEY_HEADS, self._head_shards) % self._head_shards != 0

    def spec(self, name: str, array: Any) -> PartitionSpec:
        def entry(label: int | str, length: int) -> MeshAxes | None:
            if label == KEY_HEADS:
                return None if self._shares_key_heads else self.splits.get(HEADS)
            return self.splits.get(label) if length == self.extents.get(label) else None

        return PartitionSpec(*map(entry, labels(name, array), array.shape))

    def specs(self, arrays: Mapping[str, Any]) -> dict[str, PartitionSpec]:
        return {name: self.spec(name, array) for name, array in arrays.items()}

    def reshard(self, arrays: Arrays) -> Arrays:
        return _reshard(arrays, self.mesh, tuple(self.specs(arrays).items()))

    def run_explicit(
        self,
        function: ShardFunction,
        operands: Arrays,
        results: Mapping[str, Any],
        options: dict[str, Any],
    ) -> Arrays:
        """Runs `function` on the shards of operands that `reshard` has laid out."""
        on_shards = jax.shard_map(
            lambda shard: self.run_shard(function, shard, options),
            mesh=self.mesh,
            in_specs=(self.specs(operands),),
            out_specs=self.specs(results),
            axis_names=set(self.mesh.explicit_axes),
        )
        return jax.jit(on_shards)(operands)

    def run_shard(self, function: ShardFunction, shard: Arrays, options: dict[str, Any]) -> Arrays:
        results = self._run_own_heads(function, shard, options)
        rank = len(batch_shape(shard))

        def complete(name: str, x: jax.Array) -> jax.Array:
            """Some of the queries, heads or entries that share keys give a partial sum."""
            own = {HEADS if label == KEY_HEADS else label for label in axes(name)}
            lacks: list[int | str] = [label for label in (QUERIES, HEADS) if label not in own]
            lacks += [rank + i for i in options.get("summed", ()) if KEY_HEADS in axes(name)]
            over = tuple(axis for label in lacks for axis in self.splits.get(label, ()))
            return jax.lax.psum(x, over) if over else x

        return {name: complete(name, x) for name, x in results.items()}

    def _run_own_heads(
        self, function: ShardFunction, shard: Arrays, options: dict[str, Any]
    ) -> Arrays:
        if KEY_HEADS in options:
            options = options | {KEY_HEADS: max(options[KEY_HEADS] // self._head_shards, 1)}
        if not self._shares_key_heads:
            return function(shard, options)

        # Each shard picks its key head, and the shards' results for the keys add up.
        key_heads, over = self.extents[KEY_HEADS], self.splits[HEADS]
        own = jax.lax.axis_index(over) // (self._head_shards // key_heads)

        def pick(name: str, x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, own, 1, -2) if KEY_HEADS in axes(name) else x

        def add_up(name: str, x: jax.Array) -> jax.Array:
            if KEY_HEADS not in axes(name):
                return x
            is_own = jnp.expand_dims(jnp.arange(key_heads) == own, (*range(x.ndim - 2), -1))
            return jax.lax.psum(jnp.where(is_own, x, 0), over)

        results = function({name: pick(name, x) for name, x in shard.items()}, options)
        return {name: add_up(name, x) for name, x in results.items()}


@functools.partial(jax.jit, static_argnames=("mesh", "specs"))
def _reshard(arrays: Arrays, mesh: Any, specs: tuple[tuple[str, PartitionSpec], ...]) -> Arrays:
    return jax.sharding.reshard(arrays, {k: NamedSharding(mesh, spec) for k, spec in specs})


def _is_split(array: jax.Array) -> bool:
    return any(entry is not None for entry in jax.typeof(array).sharding.spec)


def unsplit(array: jax.Array, *whole_axes: int) -> jax.Array:
    """Gathers some axes of an explicitly sharded array, where JAX would refuse to go on."""
    sharding, whole = jax.typeof(array).sharding, {axis % array.ndim for axis in whole_axes}
    if all(sharding.spec[axis] is None for axis in whole):
        return array
    spec = PartitionSpec(*(None if i in whole else x for i, x in enumerate(sharding.spec)))
    return _reshard({"x": array}, sharding.mesh, (("x", spec),))["x"]


def split_like(arrays: list[jax.Array], others: Sequence[jax.Array]) -> list[jax.Array]:
    """Splits the first axis of whole arrays, if that of any of the others is split explicitly."""
    for sharding in (jax.typeof(x).sharding for x in others):
        if sharding.spec[0] is not None:
            target = sharding.update(spec=PartitionSpec(sharding.spec[0]))
            return [jax.sharding.reshard(x, target) for x in arrays]
    return arrays


def broadcast_alike(arrays: list[jax.Array], shape: Shape) -> list[jax.Array]:
    """Broadcasts all axes but the last to `shape`, sharded like the first array that is split."""
    arrays = [jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in arrays]
    for first in filter(_is_split, arrays):
        sharding = jax.typeof(first).sharding
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[:-1], None))
        return [jax.sharding.reshard(x, sharding) for x in arrays]
    return arrays


def reshape(array: jax.Array, start: int, stop: int, new: Shape) -> jax.Array:
    """Puts `new` in place of the axes from `start` up to `stop`, which are negative.

    Only a split of the first of them can survive, and only if the first new length allows it.
    """
    old, sharding = array.shape[start:stop], jax.typeof(array).sharding
    if old == new:
        return array
    shards = math.prod(sharding.mesh.shape[axis] for axis in _mesh_axes(sharding.spec[start]))
    survives = bool(old and new) and (shards == 1 or new[0] % shards == 0)
    array = unsplit(array, *range(start + survives, stop))
    shape = *array.shape[:start], *new, *array.shape[stop:]
    if not _is_split(array):
        return array.reshape(shape)
    spec = jax.typeof(array).sharding.spec
    entries = [spec[start] if survives and i == 0 else None for i in range(len(new))]
    target = sharding.update(spec=PartitionSpec(*spec[:start], *entries, *spec[stop:]))
    return jax.lax.reshape(array, shape, out_sharding=target)


def on_mesh_of(array: jax.Array) -> Any:
    """A context that indexing needs for its gradient, if the array is sharded explicitly."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.sharding.use_abstract_mesh(mesh) if _is_split(array) else contextlib.nullcontext()


def automatic(function: Callable[[Arrays], Arrays], operands: Arrays, by_query: bool) -> Arrays:
    """Runs plain `jax.numpy`, whose indexing and sorting JAX cannot type on an explicit mesh.

    XLA chooses the shardings inside, and the results get those that a kernel's would have.
    """
    operands = with_equal_rank(operands)
    avals = {name: jax.typeof(x) for name, x in operands.items()}
    # Not only split arrays count: `vmap` hides a split of its own axis.
    mesh = next((x.sharding.mesh for x in avals.values() if x.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(operands)
    bare = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in avals.items()}
    results = jax.eval_shape(function, bare)
    specs = {name: x.sharding.spec for name, x in avals.items()}
    plan = Plan.following(mesh, results | avals, specs, by_query)
    shardings = {name: NamedSharding(mesh, spec) for name, spec in plan.specs(results).items()}
    run = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return jax.jit(run)(operands)


def explicit_plan(
    avals: Mapping[str, Any], results: Mapping[str, Any], by_query: bool
) -> Plan | None:
    """None unless the operands' types say that they are sharded."""
    shardings = {name: x.sharding for name, x in avals.items() if any(x.sharding.spec)}
    if not shardings:
        return None
    specs = {name: x.spec for name, x in shardings.items()}
    mesh = next(iter(shardings.values())).mesh
    return Plan.following(mesh, {**avals, **results}, specs, by_query)


def vary_alike(arrays: Arrays) -> Arrays:
    """Under `shard_map`, marks every array as varying over the axes that any of them does."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    union = frozenset().union(*varying.values())
    return {
        name: x
        if varying[name] == union
        else jax.lax.pcast(x, tuple(sorted(union - varying[name], key=str)), to="varying")
        for name, x in arrays.items()
    }


def result_aval(operand: Any, plan: Plan | None, name: str, result: jax.ShapeDtypeStruct) -> Any:
    """The type of a primitive's result: sharded by the plan, and varying like its operand."""
    mesh = plan.mesh if plan else operand.sharding.mesh
    return jax.core.ShapedArray(
        result.shape,
        result.dtype,
        sharding=NamedSharding(mesh, plan.spec(name, result) if plan else PartitionSpec()),
        manual_axis_type=operand.manual_axis_type,
    )


def sum_to(cotangent: jax.Array, like: Any) -> jax.Array:
    """The cotangent of an operand of type `like`, from that of its broadcast."""
    if shared := [i for i, n in enumerate(like.shape) if n == 1 and cotangent.shape[i] != 1]:
        cotangent = jnp.sum(cotangent, shared, keepdims=True)
    cotangent = jnp.broadcast_to(cotangent.astype(like.dtype), like.shape)
    if jax.typeof(cotangent).sharding.spec == like.sharding.spec:
        return cotangent
    mesh = jax.typeof(cotangent).sharding.mesh if like.sharding.mesh.empty else like.sharding.mesh
    return jax.sharding.reshard(cotangent, NamedSharding(mesh, like.sharding.spec))
