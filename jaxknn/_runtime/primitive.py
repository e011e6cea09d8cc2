"""Makes a JAX primitive of a kernel: shapes, batching, sharding and each platform's lowering."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jaxknn._base import checks
from jaxknn._base.types import Arrays, Buffers, exactly, without
from jaxknn._runtime import native, partitioning, schema, sharding, shared_keys
from jaxknn._runtime.geometry import Geometry, Pattern
from jaxknn.reference import Hooks

# Optional results that cost time or memory, and on which no other depends.
_DROPPED_IF_UNUSED = frozenset({"counts", "lse_lo", "shifts", "vectors"})


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about one use of an operation: the primitive's only parameter."""

    names: tuple[str, ...]
    geometry: Geometry
    strict: bool
    hooks: Hooks
    options: tuple[tuple[str, Any], ...]

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def pattern(self, operands: Arrays) -> Pattern:
        return Pattern.among(operands, self.geometry, self.strict, self.hooks)

    def describe(self) -> str:
        """All of it, and the same in every process, which the order of a set is not."""
        options = [(k, sorted(x) if isinstance(x, frozenset) else x) for k, x in self.options]
        return repr(dataclasses.replace(self, options=tuple(options)))

    @property
    def by_query(self) -> bool:
        """Whether devices can share the queries out."""
        has_queries = not {"query", "key", "queries"}.isdisjoint(self.names)
        return has_queries and self.geometry.has_separate_queries


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def with_batch_axis(values: Sequence[jax.Array], dims: Sequence[int | None]) -> list[jax.Array]:
    """For `vmap`. Kernels read an axis of length 1 with stride 0, so nothing shared is copied."""
    return [
        x[None] if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(values, dims, strict=True)
    ]


class Operation:
    """A kernel on named arrays, whose batch axes broadcast.

    Args:
      name: an operation of csrc/ffi/schema.h. A call's options are `wanted`, the names of its
        optional results, `summed` for shared_keys.py, and the lengths of axes that only it knows.
      definition: `(pattern, operands, **options) -> Arrays`, the same function in other terms.
        It runs on platforms without kernels, and may leave batch axes unbroadcast.
    """

    def __init__(self, name: str, definition: Callable[..., Arrays]) -> None:
        self._name = name
        self.definition = definition
        self.primitive = primitive = Primitive(f"jaxknn_{name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        partial_eval.dce_rules[primitive] = self._drop_unused
        mlir.register_lowering(primitive, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)

    def __call__(self, pattern: Pattern, operands: Arrays, **options: Any) -> Arrays:
        operands = schema.with_equal_rank(operands | pattern.arrays)
        static = pattern.geometry, pattern.strict, pattern.hooks, tuple(options.items())
        call = Call(tuple(operands), *static)
        return self.bind(call, operands)

    def bind(self, call: Call, operands: Arrays) -> Arrays:
        plan = self.explicit_plan(call, [jax.typeof(operands[name]) for name in call.names])
        alike = sharding.vary_alike(plan.reshard(operands) if plan else operands)
        results = self.primitive.bind(*(alike[name] for name in call.names), call=call)
        return dict(zip(self._result_types(call, operands), results, strict=True))

    def explicit_plan(self, call: Call, avals: Sequence[Any]) -> sharding.Plan | None:
        operands = call.named(avals)
        return sharding.explicit_plan(operands, self._result_types(call, operands), call.by_query)

    def _on_shards(self, plan: sharding.Plan, call: Call, *values: jax.Array) -> list[jax.Array]:
        """Left until after `vmap`, which in JAX 0.10 gathers the operands of a `shard_map`."""

        def bind_shard(shard: Arrays, options: dict[str, Any]) -> Arrays:
            return self.bind(dataclasses.replace(call, options=tuple(options.items())), shard)

        operands = call.named(values)
        types = self._result_types(call, operands)
        found = plan.run_explicit(bind_shard, operands, types, dict(call.options))
        return [found[name] for name in types]

    def derive_jvp_from_definition(self) -> None:
        ad.primitive_jvps[self.primitive] = self._jvp_of_definition

    def _result_types(self, call: Call, operands: Arrays) -> Buffers:
        batch, options = schema.batch_shape(operands), dict(call.options)
        # `vmap` adds batch axes after the public functions have checked theirs.
        checks.within_limit(f"The size of the batch {batch}", math.prod(batch))
        lengths = call.geometry.lengths(operands) | options
        return schema.result_types(self._name, operands, lengths, options.get("wanted", ()))

    def _abstract_eval(self, *avals: Any, call: Call) -> list[Any]:
        plan, types = self.explicit_plan(call, avals), self._result_types(call, call.named(avals))
        return [sharding.result_aval(avals[0], plan, name, x) for name, x in types.items()]

    def _batch(
        self, values: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
    ) -> tuple[list[jax.Array], list[int]]:
        with exactly(values):
            results = self.bind(call, call.named(with_batch_axis(values, dims)))
        return list(results.values()), [0] * len(results)

    def _drop_unused(self, used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]  # what comes before it varies with JAX's version
        call = equation.params["call"]
        names = self._result_types(call, call.named([x.aval for x in equation.invars]))
        unused = _DROPPED_IF_UNUSED & {*itertools.compress(names, (not x for x in used))}
        options = tuple((k, x - unused if k == "wanted" else x) for k, x in call.options)
        kept = equation.replace(
            outvars=[x for k, x in zip(names, equation.outvars, strict=True) if k not in unused],
            params={"call": dataclasses.replace(call, options=options)},
        )
        return [any(used)] * len(equation.invars), kept if any(used) else None

    def _summing(
        self, function: Callable[[Call, Arrays], Arrays], call: Call, operands: Arrays
    ) -> Arrays:
        """Runs a function that knows nothing of the option `summed`."""
        options = dict(call.options)
        summed, types = options.pop("summed", ()), self._result_types(call, operands)

        def run(geometry: Geometry, x: Arrays) -> Arrays:
            static = geometry, call.strict, call.hooks, tuple(options.items())
            return function(Call(tuple(x), *static), x)

        return shared_keys.run(run, call.geometry, operands, types, summed)

    def _define(self, call: Call, *values: jax.Array) -> list[jax.Array]:
        def define(call: Call, operands: Arrays) -> Arrays:
            results = self.definition(call.pattern(operands), operands, **dict(call.options))
            return {
                name: jnp.broadcast_to(results[name], x.shape).astype(x.dtype)
                for name, x in self._result_types(call, operands).items()
            }

        return list(self._summing(define, call, call.named(values)).values())

    def _jvp_of_definition(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        varied = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
        plan = self.explicit_plan(call, [jax.typeof(x) for x in primals])

        def define(some: dict[int, jax.Array]) -> list[jax.Array]:
            values = (some.get(i, x) for i, x in enumerate(primals))
            return self._on_shards(plan, call, *values) if plan else self._define(call, *values)

        _, results = jax.jvp(define, ({i: primals[i] for i in varied},), (varied,))
        return self.primitive.bind(*primals, call=call), results

    def _lower(self, platform: str, context: Any, *values: Any, call: Call) -> Any:
        obstacle = native.obstacle(platform)
        if plan := self.explicit_plan(call, context.avals_in):
            function = functools.partial(self._on_shards, plan, call)
        elif obstacle is None:
            function = functools.partial(self._launch, platform, context, call)
        elif call.strict:
            raise RuntimeError(f'implementation="kernel" is not available: {obstacle}')
        else:
            if platform == "cuda":
                _warn_once(f"{obstacle} Using the slower reference implementation.")
            if native.explanation.value:
                native.records.append((self._name, "reference", obstacle))
            function = functools.partial(self._define, call)
        with exactly(context.avals_in):
            return partitioning.lower(function, context, values)

    def _launch(
        self, platform: str, context: Any, call: Call, *values: jax.Array
    ) -> list[jax.Array]:
        records = bool(native.explanation.value)  # XLA may call back from another thread

        def launch_shard(shard: Arrays, options: dict[str, Any]) -> Arrays:
            local = dataclasses.replace(call, options=tuple(options.items()))
            native_call = functools.partial(self._call_native, platform == "cuda", records)
            return self._summing(native_call, local, shard)

        operands = call.named(values)
        types = self._result_types(call, operands)
        results = partitioning.partition(
            context,
            launch_shard,
            operands,
            types,
            dict(call.options),
            call.by_query,
            call.describe(),
        )
        return [results[name] for name in types]

    def _call_native(self, on_gpu: bool, records: bool, call: Call, shard: Arrays) -> Arrays:
        name, types = self._name, self._result_types(call, shard)
        geometry = call.geometry.describe() + call.hooks.describe()
        pattern, known = call.pattern(shard), schema.operands_of(name)
        # XLA drops the sort that made an order by key, if no pass by key takes it.
        by_key = "key_order" in known and any(schema.KEY_HEADS in schema.axes(k) for k in types)
        arrays = call.geometry.for_kernel(pattern.arrays, call.strict, by_key)
        read = without(shard, *pattern.arrays, "key_sample")
        read |= {
            k: x for k, x in arrays.items() if k in known and (by_key or k not in schema.BY_KEY)
        }
        wide = schema.with_aligned_rows(name, geometry, read | types) if on_gpu else {}
        for k in sorted(read.keys() & wide):
            widths = [(0, a - b) for a, b in zip(wide[k].shape, read[k].shape, strict=True)]
            read[k] = jnp.pad(read[k], widths)
        written = {k: wide.get(k, x) for k, x in types.items()}
        written |= schema.workspace(name, geometry, read | written, on_gpu)
        read |= {} if on_gpu else native.ballast(*read.values(), *types.values())
        found = native.call(name, geometry, len(schema.batch_shape(shard)), read, written, records)
        return {
            k: found[k][..., : x.shape[-1]] if k in wide else found[k] for k, x in types.items()
        }
