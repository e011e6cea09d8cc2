"""Tells XLA's automatic partitioner how to split a custom call, which it would otherwise gather.

This is the only module that reaches into JAX's internals. If they change, results stay right and
only the partitioning, or a hit in the compilation cache, is lost.
"""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxknn._base.types import Arrays, exactly
from jaxknn._runtime.schema import HEADS, KEY_HEADS
from jaxknn._runtime.sharding import Plan, ShardFunction, extents, labels

_IDENTITY = "jaxknn_call"


def _is_exported(context: Any) -> bool:
    parameters = getattr(context.module_context, "lowering_parameters", None)
    return getattr(parameters, "for_export", False)


def _stand_ins(context: Any) -> tuple[Any, ...]:
    """As many devices as the program has, or none if its calls cannot be partitioned.

    Shardings go by position, so any devices serve. A primitive that asked JAX for the true ones
    could not be lowered on an `AbstractMesh`, as the gradient of an exported function is.
    """
    module = context.module_context
    count = getattr(module.axis_context, "num_devices", 1)
    # The rule is a Python callback, which an exported function cannot keep.
    if count == 1 or _is_exported(context) or not hasattr(module.axis_context, "device_assignment"):
        return ()
    with contextlib.suppress(RuntimeError):  # lowering for a platform needs no such device
        devices = (
            module.backend.devices() if module.backend else jax.devices(module.platforms[0])
        )[:count]
        return tuple(devices) if len(devices) == count else ()
    return ()


def _shard_numbers(array: Any) -> list[np.ndarray]:
    """For each of an array's axes, which shard each position in the program's devices holds."""
    sharding = array.sharding and array.sharding._to_xla_hlo_sharding(array.ndim)
    if sharding is None or not sharding.is_tiled():
        return []
    places = np.argsort(sharding.tile_assignment_devices())
    return list(np.unravel_index(places, sharding.tile_assignment_dimensions())[: array.ndim])


def _as_mesh(
    arrays: Mapping[str, Any], devices: Sequence[Any]
) -> tuple[Mesh, dict[str, PartitionSpec]]:
    """The coarsest mesh that describes XLA's shardings, and their specs on it."""
    count = len(devices)
    numbers = {name: _shard_numbers(x) for name, x in arrays.items()}
    # A mesh axis begins at each stride where some shard number stops rising evenly.
    strides = [1]
    for stride in (n for n in range(2, count) if count % n == 0):
        last = strides[-1]
        each = itertools.chain(*numbers.values())
        if stride % last == 0 and any(x[stride] != x[last] * (stride // last) for x in each):
            strides.append(stride)
    sizes = {str(a): b // a for a, b in itertools.pairwise([*strides, count])}
    mesh = Mesh(
        np.reshape(devices, [*sizes.values()][::-1]), [*sizes][::-1], (AxisType.Auto,) * len(sizes)
    )

    def entry(x: np.ndarray) -> tuple[str, ...] | None:
        own = sorted((s for s in strides if x[s] > 0), key=lambda s: -x[s])
        return tuple(map(str, own)) or None

    return mesh, {name: PartitionSpec(*map(entry, x)) for name, x in numbers.items()}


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
    description: str,
) -> Arrays:
    """Inside a lowering rule, runs `function` on whichever shards XLA settles on."""
    if not (devices := _stand_ins(context)):
        return function(operands, options)

    def plan(arrays: Mapping[str, Any]) -> Plan:
        ordered = {name: arrays[name] for name in (*operands, *results) if name in arrays}
        mesh, specs = _as_mesh(ordered, devices)
        return Plan.following(mesh, {**operands, **results}, specs, by_query)

    def shardings(chosen: Plan, arrays: Mapping[str, Any]) -> dict[str, NamedSharding]:
        return jax.tree.map(lambda spec: NamedSharding(chosen.mesh, spec), chosen.specs(arrays))

    def split(_: Any, arguments: tuple[Arrays], outputs: Arrays) -> tuple[Any, ...]:
        chosen = plan(arguments[0] | outputs)

        def run_shard(shard: Arrays) -> Arrays:
            # In the caller's explicit mesh, JAX would add constraints that XLA no longer removes.
            with exactly(shard), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return chosen.run_shard(function, shard, options)

        return chosen.mesh, run_shard, shardings(chosen, results), (shardings(chosen, operands),)

    def infer(_: Any, arguments: tuple[Arrays], __: Any) -> dict[str, NamedSharding]:
        return shardings(plan(arguments[0]), results)

    def run_whole(whole: Arrays) -> Arrays:
        return function(whole, options)

    partitioned = custom_partitioning(run_whole)
    partitioned.def_partition(
        split,
        infer_sharding_from_operands=infer,
        decode_shardings=False,
        sharding_rule=_propagation_rule(operands, results, by_query),
    )
    # JAX hashes the program before XLA calls back, when the kernel's call is not yet in it. So the
    # program gets a digest of that whole call, attributes and workspace included.
    identity = f"{description} {by_query} {jax.make_jaxpr(run_whole)(operands)}"
    with set_xla_metadata(**{_IDENTITY: _digest(identity)}):
        return partitioned(operands)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _name_callback(context: Any, attributes: Any) -> None:
    """JAX names a callback by its address, with which no other process finds a cached program."""
    try:
        from jax._src.custom_partitioning import _sharding_callbacks as callbacks
    except ImportError:
        return
    if "mhlo.frontend_attributes" not in attributes or _IDENTITY not in str(
        attributes["mhlo.frontend_attributes"]
    ):
        return
    module = context.module_context
    program = module.platforms, module.axis_context.num_devices
    name = _digest(f"{attributes['mhlo.frontend_attributes']} {program}")
    if callback := callbacks.get(ir.StringAttr(attributes["backend_config"]).value.encode()):
        module.add_keepalive(callbacks.setdefault(name.encode(), callback))
        attributes["backend_config"] = ir.StringAttr.get(name)


def lower(function: Callable[..., Any], context: Any, values: Sequence[Any]) -> Any:
    """Lowers a function that may be one call of `partition`."""
    if not (devices := _stand_ins(context)):
        return mlir.lower_fun(function, multiple_results=True)(context, *values)
    module = context.module_context
    with_devices = dataclasses.replace(
        module.axis_context, device_assignment=devices, abstract_mesh=None
    )
    inner = context.replace(module_context=module.replace(axis_context=with_devices))
    results = mlir.lower_fun(function, multiple_results=True)(inner, *values)
    _name_callback(context, getattr(results[0].owner, "attributes", {}))
    return results
