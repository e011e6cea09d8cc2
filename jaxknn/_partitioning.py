"""Tells XLA's automatic partitioner how to split a custom call, which it would otherwise gather.

This is the only module that reaches into JAX's internals. If they change, results stay right and
only the partitioning is lost.
"""

from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend.core import Primitive
from jax.sharding import NamedSharding

from jaxknn._operands import HEADS, KEY_HEADS, Arrays
from jaxknn._sharding import Plan, ShardFunction, extents, labels


def enable(primitive: Primitive) -> None:
    """Has JAX pass the devices to the primitive's lowering."""
    try:
        from jax._src.dispatch import prim_requires_devices_during_lowering
    except ImportError:
        return
    prim_requires_devices_during_lowering.add(primitive)


def is_exported(context: Any) -> bool:
    parameters = getattr(context.module_context, "lowering_parameters", None)
    return getattr(parameters, "for_export", False)


def _can_partition(context: Any) -> bool:
    module = context.module_context
    devices = getattr(module.axis_context, "device_assignment", None) or ()
    has_mesh = getattr(module.axis_context, "abstract_mesh", None) is not None
    # The rule is a Python callback, which an exported function cannot keep.
    return len(devices) > 1 and has_mesh and not is_exported(context)


def _propagation_rule(
    operands: Mapping[str, Any], results: Mapping[str, Any], by_query: bool
) -> SdyShardingRule:
    """Ties together the batch axes, heads and perhaps queries of all operands and results."""
    lengths = extents({**operands, **results}, by_query)
    # Tying grouped heads to their key heads could split a mesh axis, which JAX cannot describe.
    key_factor = HEADS if lengths.get(KEY_HEADS) == lengths.get(HEADS) else KEY_HEADS
    whole: list[str] = []

    def factor(name: str, label: int | str, length: int) -> str:
        if length == 1 or length != lengths.get(label):
            whole.append(f"{name}_{label}")
            return whole[-1]
        if isinstance(label, int):
            return f"batch_{label}"
        return key_factor if label == KEY_HEADS else label

    def mappings(arrays: Mapping[str, Any]) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(
                *(factor(name, *axis) for axis in zip(labels(name, x), x.shape, strict=True))
            )
            for name, x in sorted(arrays.items())
        )

    return SdyShardingRule(
        mappings(operands), mappings(results), need_replication_factors=tuple(whole)
    )


def partition(
    context: Any,
    function: ShardFunction,
    operands: Arrays,
    results: Mapping[str, Any],
    options: dict[str, Any],
    by_query: bool,
) -> Arrays:
    """Inside a lowering rule, runs `function` on whichever shards XLA settles on."""
    if not _can_partition(context):
        return function(operands, options)

    def plan(mesh: Any, arrays: Mapping[str, Any]) -> Plan:
        specs = {name: x.sharding.spec for name, x in arrays.items() if x.sharding is not None}
        ordered = {name: specs[name] for name in (*operands, *results) if name in specs}
        return Plan.following(mesh, {**operands, **results}, ordered, by_query)

    def shardings(chosen: Plan, arrays: Mapping[str, Any]) -> dict[str, NamedSharding]:
        return jax.tree.map(lambda spec: NamedSharding(chosen.mesh, spec), chosen.specs(arrays))

    def split(mesh: Any, arguments: tuple[Arrays], outputs: Arrays) -> tuple[Any, ...]:
        chosen = plan(mesh, arguments[0] | outputs)

        def run_shard(shard: Arrays) -> Arrays:
            return chosen.run_shard(function, shard, options)

        return mesh, run_shard, shardings(chosen, results), (shardings(chosen, operands),)

    def infer(mesh: Any, arguments: tuple[Arrays], _: Any) -> dict[str, NamedSharding]:
        return shardings(plan(mesh, arguments[0]), results)

    partitioned = custom_partitioning(lambda whole: function(whole, options))
    partitioned.def_partition(
        split,
        infer_sharding_from_operands=infer,
        sharding_rule=_propagation_rule(operands, results, by_query),
    )
    return partitioned(operands)
