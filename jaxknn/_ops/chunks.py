"""A JAX function of some rows of pairs, run on one chunk of rows after another.

Each operand is shared by all rows, has one entry for each row, or is gathered by an index. Results
have the same three roles, and add up over the chunks. So the JVP and the transpose of such a map
are maps of the same kind: derivatives of any order recompute each chunk, and keep only operands.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxknn._base.types import exactly
from jaxknn._ops import accumulators
from jaxknn._ops.accumulators import ROWS, SHARED, Role
from jaxknn._runtime import sharding
from jaxknn._runtime.primitive import with_batch_axis

# Bytes of a chunk's intermediate values, before XLA fuses any. A CPU wants them in its caches, and
# an accelerator wants few launches.
_CPU_BUDGET, _BUDGET = 2**24, 9 * 2**29
_DERIVATIVE_BUDGET = _BUDGET // 3  # a derivative keeps more of them at once


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    # Takes each row's number and each operand's part, and gives each result's. It must ignore a row
    # whose number is -1.
    function: Callable[..., list[jax.Array]]
    roles: tuple[Role, ...]
    results: tuple[tuple[Role, Any], ...]  # with their types
    row_bytes: int
    batch_rank: int = 0  # the leading axes of every operand and result, which may have length 1
    # Whether the results are maxima instead, each followed by the first row that has it.
    takes_maxima: bool = False
    budget: int = _BUDGET  # unless the platform's is less

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        """On an explicit mesh, every device does all of it."""
        shardings = (jax.typeof(x).sharding for x in operands)
        if whole := next((x.update(spec=jax.P()) for x in shardings if x.mesh.explicit_axes), None):
            results = tuple((role, x.update(sharding=whole)) for role, x in self.results)
            given = jax.sharding.reshard(operands, whole)
            return list(_map.bind(*given, plan=dataclasses.replace(self, results=results)))
        return list(_map.bind(*operands, plan=self))


def _over_batch(function: Callable[..., Any], batch: Sequence[Any], parts: list[jax.Array]) -> Any:
    if not batch:
        return function(*parts)
    axes = [None if x.shape[0] == 1 else 0 for x in parts]
    given = [x[0] if axis is None else x for x, axis in zip(parts, axes, strict=True)]
    inner = jax.vmap(lambda *x: _over_batch(function, batch[1:], list(x)), axes, axis_size=batch[0])
    return inner(*given)


def _chunk_rows(rows: Any, most: int) -> tuple[Any, Any]:
    """The number of chunks, and their length."""
    count = (rows + most - 1) // most
    if jax.export.is_symbolic_dim(rows):
        return count, jax.core.min_dim(rows, most)
    # XLA pads a copy of the operands of a product whose long axis has no round length.
    length = -(-rows // count)
    length = min(length + -length % 256, rows) if length > 2048 else length
    return -(-rows // length), length


def known_size(shape: Sequence[Any]) -> int:
    """A symbolic length counts as 1."""
    return math.prod(n for n in shape if not jax.export.is_symbolic_dim(n))


def _run(plan: Map, budget: int, *operands: jax.Array) -> list[jax.Array]:
    rank, given = plan.batch_rank, list(zip(plan.roles, operands, strict=True))
    batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in operands))
    rows = next(x.shape[rank] for role, x in given if role == ROWS)
    totals = (accumulators.Maxima if plan.takes_maxima else accumulators.Sums)(plan.results, rank)
    indices = [operands[role] for role in plan.roles if isinstance(role, int)]
    if 0 in (rows, *batch, *(x.size for x in indices)) or any(
        x.shape[rank] == 0 for role, x in given if role != SHARED
    ):
        return totals.finish(totals.start())
    most = min(budget, plan.budget) // (plan.row_bytes * known_size(batch))
    count, length = _chunk_rows(rows, max(most, 1))

    # From the last rows to the first, so that among equal maxima the first row remains. The last
    # chunk is moved back to fit, and the next step overwrites the rows that it has too many.
    def step(done: jax.Array, state: Any) -> Any:
        first = (jnp.asarray(count, jnp.int32) - 1 - done) * length
        start = jnp.minimum(first, jnp.asarray(rows, jnp.int32) - length)
        numbers = start + jnp.arange(length, dtype=jnp.int32)
        numbers = jnp.where(numbers >= first, numbers, -1)
        parts = [
            jax.lax.dynamic_slice_in_dim(x, start, length, rank) if role == ROWS else x
            for role, x in given
        ]
        parts = [
            accumulators.take(x, parts[role], rank) if isinstance(role, int) else x
            for role, x in zip(plan.roles, parts, strict=True)
        ]
        found = _over_batch(functools.partial(plan.function, numbers), batch, parts)
        return totals.add(state, found, parts, start, numbers)

    return totals.finish(
        jax.lax.fori_loop(jnp.int32(0), jnp.asarray(count, jnp.int32), step, totals.start())
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, plan: Map) -> tuple[Any, Any]:
    varied = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]

    def function(numbers: jax.Array, *parts: jax.Array) -> list[jax.Array]:
        def of_varied(*some: jax.Array) -> list[jax.Array]:
            given = dict(enumerate(parts[: len(primals)])) | dict(zip(varied, some, strict=True))
            return plan.function(numbers, *given.values())

        return list(jax.jvp(of_varied, [parts[i] for i in varied], list(parts[len(primals) :]))[1])

    roles = *plan.roles, *(plan.roles[i] for i in varied)
    budget = min(plan.budget, _DERIVATIVE_BUDGET)
    linear = dataclasses.replace(plan, function=function, roles=roles, budget=budget)
    return plan(*primals), linear(*primals, *(tangents[i] for i in varied))


def _transpose(cotangents: Sequence[Any], *operands: Any, plan: Map) -> list[Any]:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    linear = list(itertools.compress(range(len(operands)), is_linear))
    known = [i for i in range(len(operands)) if i not in linear]
    given = [i for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]
    types, rank = [operands[i].aval for i in linear], plan.batch_rank

    def role_of(role: Role) -> Role:
        return known.index(role) if isinstance(role, int) else role

    def function(numbers: jax.Array, *parts: jax.Array) -> list[jax.Array]:
        fixed = dict(zip(known, parts, strict=False))

        def example(role: Role, aval: Any) -> jax.Array:
            rows = (
                () if role == SHARED else numbers.shape if role == ROWS else fixed[int(role)].shape
            )
            return accumulators.filled(aval, rows + aval.shape[rank + (role != SHARED) :])

        def of_linear(*some: jax.Array) -> list[jax.Array]:
            found = fixed | dict(zip(linear, some, strict=True))
            results = plan.function(numbers, *(found[i] for i in range(len(operands))))
            return [results[i] for i in given]

        examples = [example(plan.roles[i], aval) for i, aval in zip(linear, types, strict=True)]
        return list(jax.linear_transpose(of_linear, *examples)(list(parts[len(known) :])))

    roles = [*(plan.roles[i] for i in known), *(plan.results[i][0] for i in given)]
    results = tuple((role_of(plan.roles[i]), aval) for i, aval in zip(linear, types, strict=True))
    own_roles = tuple(role_of(x) for x in roles)
    transposed = dataclasses.replace(plan, function=function, roles=own_roles, results=results)
    found = iter(transposed(*(operands[i] for i in known), *(cotangents[i] for i in given)))
    return [next(found) if x else None for x in is_linear]


def _batch(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, plan: Map
) -> tuple[Any, Any]:
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    results = tuple((role, accumulators.like(x, (size, *x.shape))) for role, x in plan.results)
    batched = dataclasses.replace(plan, results=results, batch_rank=plan.batch_rank + 1)
    operands = with_batch_axis(operands, dims)
    return sharding.split_like(batched(*operands), operands), [0] * len(results)


def _lower(budget: int, context: Any, *operands: Any, plan: Map) -> Any:
    with exactly(context.avals_in):
        return mlir.lower_fun(functools.partial(_run, plan, budget), multiple_results=True)(
            context, *operands
        )


_map = Primitive("jaxknn_map_chunks")
_map.multiple_results = True
_map.def_impl(lambda *operands, plan: jax.jit(plan.__call__)(*operands))
_map.def_abstract_eval(lambda *_, plan: [x for _, x in plan.results])
ad.primitive_jvps[_map] = _jvp
ad.primitive_transposes[_map] = _transpose
batching.primitive_batchers[_map] = _batch
mlir.register_lowering(_map, functools.partial(_lower, _BUDGET))
mlir.register_lowering(_map, functools.partial(_lower, _CPU_BUDGET), "cpu")
