"""Makes a JAX primitive of a kernel: shapes, batching, sharding and each platform's lowering."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxknn import _checks, _native, _partitioning, _sharding
from jaxknn._geometry import Geometry, Pattern
from jaxknn._operands import Arrays, Buffers, Shape, batch_shape, exactly, with_equal_rank

# Each result's shape after the batch axes, and its dtype.
Results = dict[str, tuple[Shape, Any]]


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about one use of an operation: the primitive's only parameter."""

    names: tuple[str, ...]
    geometry: Geometry
    strict: bool
    options: tuple[tuple[str, Any], ...]

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def pattern(self, operands: Arrays) -> Pattern:
        return Pattern(self.geometry.own_arrays(operands), self.geometry, self.strict)

    def describe(self) -> str:
        """All of it, and the same in every process, which the order of a set is not."""
        options = [(k, sorted(x) if isinstance(x, frozenset) else x) for k, x in self.options]
        return repr(dataclasses.replace(self, options=tuple(options)))

    @property
    def by_query(self) -> bool:
        """Whether devices can share the queries out."""
        has_queries = not {"query", "pairs", "queries"}.isdisjoint(self.names)
        return has_queries and self.geometry.has_separate_queries


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class Operation:
    """A kernel on named arrays, whose batch axes broadcast.

    Args:
      name: one of `_native.OPERATIONS`.
      results: `(pattern, operands, **options) -> Results`, from shapes and dtypes alone.
      definition: `(pattern, operands, **options) -> Arrays`, the same function in other terms.
        It runs on platforms without kernels, and may leave batch axes unbroadcast.
      workspace: `(platform, pattern, operands) -> Buffers`, the kernel's scratch memory. The
        results' types stand among the operands.
      by_key: whether the kernel gathers by key.
      has_kernel: `(platform, pattern, operands) -> bool`, for a kernel that only some cards have.
      substitute: like `definition`, but from other operations' kernels. It runs where
        `has_kernel` is false, and in an exported function.
    """

    def __init__(
        self,
        name: str,
        results: Callable[..., Results],
        definition: Callable[..., Arrays],
        workspace: Callable[[str, Pattern, Arrays], Buffers] = lambda *_: {},
        by_key: bool = False,
        has_kernel: Callable[[str, Pattern, Arrays], bool] = lambda *_: True,
        substitute: Callable[..., Arrays] | None = None,
    ) -> None:
        self._name = name
        self._by_key = by_key
        self._has_kernel = has_kernel
        self._substitute = substitute
        self._results = results
        self.definition = definition
        self._workspace = workspace

        self.primitive = primitive = Primitive(f"jaxknn_{name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)

    def __call__(self, pattern: Pattern, operands: Arrays, **options: Any) -> Arrays:
        operands = with_equal_rank(operands | pattern.arrays)
        call = Call(tuple(operands), pattern.geometry, pattern.strict, tuple(options.items()))
        return self.bind(call, operands)

    def bind(self, call: Call, operands: Arrays) -> Arrays:
        plan = self.explicit_plan(call, [jax.typeof(operands[name]) for name in call.names])
        alike = _sharding.vary_alike(plan.reshard(operands) if plan else operands)
        results = self.primitive.bind(*(alike[name] for name in call.names), call=call)
        return dict(zip(self._result_types(call, operands), results, strict=True))

    def explicit_plan(self, call: Call, avals: Sequence[Any]) -> _sharding.Plan | None:
        operands = call.named(avals)
        return _sharding.explicit_plan(operands, self._result_types(call, operands), call.by_query)

    def _on_shards(self, plan: _sharding.Plan, call: Call, *values: jax.Array) -> list[jax.Array]:
        """Left until after `vmap`, which in JAX 0.10 gathers the operands of a `shard_map`."""

        def bind_shard(shard: Arrays, options: dict[str, Any]) -> Arrays:
            return self.bind(dataclasses.replace(call, options=tuple(options.items())), shard)

        operands = call.named(values)
        types = self._result_types(call, operands)
        found = plan.run_explicit(bind_shard, operands, types, dict(call.options))
        return [found[name] for name in types]

    def derive_jvp_from_definition(self) -> None:
        ad.primitive_jvps[self.primitive] = self._jvp_of_definition

    def _result_types(self, call: Call, operands: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        batch = batch_shape(operands)
        # `vmap` adds batch axes after the public functions have checked theirs.
        _checks.within_limit(f"The size of the batch {batch}", math.prod(batch))
        results = self._results(call.pattern(operands), operands, **dict(call.options))
        return {
            name: jax.ShapeDtypeStruct((*batch, *shape), dtype)
            for name, (shape, dtype) in results.items()
        }

    def _abstract_eval(self, *avals: Any, call: Call) -> list[Any]:
        plan, types = self.explicit_plan(call, avals), self._result_types(call, call.named(avals))
        return [_sharding.result_aval(avals[0], plan, name, x) for name, x in types.items()]

    def _batch(
        self, values: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
    ) -> tuple[list[jax.Array], list[int]]:
        # Kernels read an axis of length 1 with stride 0, so a shared operand is not copied.
        with exactly(values):
            values = [
                x[None] if dim is None else jnp.moveaxis(x, dim, 0)
                for x, dim in zip(values, dims, strict=True)
            ]
            results = self.bind(call, call.named(values))
        return list(results.values()), [0] * len(results)

    def _define(self, call: Call, *values: jax.Array) -> list[jax.Array]:
        return self._evaluate(self.definition, call, *values)

    def _evaluate(
        self, form: Callable[..., Arrays], call: Call, *values: jax.Array
    ) -> list[jax.Array]:
        operands = call.named(values)
        results = form(call.pattern(operands), operands, **dict(call.options))
        return [
            jnp.broadcast_to(results[name], x.shape).astype(x.dtype)
            for name, x in self._result_types(call, operands).items()
        ]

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
        obstacle = _native.obstacle(platform)
        if plan := self.explicit_plan(call, context.avals_in):
            function = functools.partial(self._on_shards, plan, call)
        elif obstacle is None:
            function = functools.partial(self._launch, platform, context, call)
            types = call.named(context.avals_in)
            if self._substitute and (
                _partitioning.is_exported(context)
                or not self._has_kernel(platform, call.pattern(types), types)
            ):
                function = functools.partial(self._evaluate, self._substitute, call)
        elif call.strict:
            raise RuntimeError(f'implementation="kernel" is not available: {obstacle}')
        else:
            if platform == "cuda":
                _warn_once(f"{obstacle} Using the slower reference implementation.")
            function = functools.partial(self._define, call)
        with exactly(context.avals_in):
            return _partitioning.lower(function, context, values)

    def _launch(
        self, platform: str, context: Any, call: Call, *values: jax.Array
    ) -> list[jax.Array]:
        def launch_shard(shard: Arrays, options: dict[str, Any]) -> Arrays:
            local = dataclasses.replace(call, options=tuple(options.items()))
            types = self._result_types(local, shard)
            pattern = local.pattern(shard)
            read = {name: x for name, x in shard.items() if name not in pattern.arrays}
            if pattern.arrays:
                by_query = pattern.geometry.by_query
                read |= pattern.transposed().arrays if self._by_key else by_query(pattern.arrays)
            buffers: dict[str, Any] = types | shard
            results = _native.call(
                self._name,
                call.geometry.describe(),
                len(batch_shape(shard)),
                read,
                types | self._workspace(platform, pattern, buffers),
            )
            return {name: results[name] for name in types}

        operands = call.named(values)
        types = self._result_types(call, operands)
        results = _partitioning.partition(
            context,
            launch_shard,
            operands,
            types,
            dict(call.options),
            call.by_query,
            call.describe(),
        )
        return [results[name] for name in types]
