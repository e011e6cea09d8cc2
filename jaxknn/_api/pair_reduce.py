"""Any layer that is a function of one pair, and a reduction over each query's pairs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxknn._api.any_neighborhood import Neighborhood, check_reduce, kind_of
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.types import Shape
from jaxknn._neighborhoods import grids, tables
from jaxknn._neighborhoods.tables import Table
from jaxknn._ops import accumulators, chunks
from jaxknn._ops.pair_functions import Problem, Rows
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern

_Leaves = dict[str, jax.Array]


def _leaves(name: str, tree: Any) -> _Leaves:
    named = ((name + jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(tree))
    return {label: jnp.asarray(checks.array(label, x)) for label, x in named}


def _pattern(neighborhood: Any, keys: _Leaves) -> Pattern:
    kind, rank = kind_of(neighborhood)
    if kind is grids or (kind is tables and not isinstance(neighborhood, Table)):
        if not keys:
            remedy = (
                "the grid of a window"
                if kind is grids
                else "the number of keys; or pass Table(indices, num_keys)"
            )
            raise ValueError(f"key has no leaf, but is needed for {remedy}.")
        name, x = next(iter(keys.items()))
        if x.ndim < rank:
            raise ValueError(f"{name} has shape {x.shape}; expected {rank} leading axes of keys.")
        if kind is grids:
            window = grids.as_window(neighborhood)
            return grids.on_grid(window, x.shape[:rank], f" of {name} {x.shape}", False)
        rows: Any = name, jax.ShapeDtypeStruct((x.shape[0], 1, 1), jnp.float32)
        pattern = tables.as_pattern("neighborhood", neighborhood, False, keys=rows)
    else:
        pattern = kind.as_pattern("neighborhood", neighborhood, False)
    for shape, core in pattern.batch_shapes("neighborhood").values():
        if len(shape) > core:
            raise ValueError(
                f"neighborhood has shape {shape}, but may have no batch axes. Use vmap."
            )
    return pattern


def _reshaped(leaves: _Leaves, old: Shape, new: Shape, what: str) -> list[jax.Array]:
    for name, x in leaves.items():
        if x.shape[: len(old)] != old:
            raise ValueError(
                f"{name} has shape {x.shape}; it must start with the {what}' axes, {old}."
            )
    whole = (sharding.unsplit(x, *range(x.ndim)) for x in leaves.values())
    return [x.reshape(new + x.shape[len(old) :]) for x in whole]


def _messages(result: Any, reduce: str) -> Any:
    """Checks what `fn` returned."""
    message = result
    prefix: Shape = ()
    if reduce == "softmax":
        if not (
            isinstance(result, tuple | list)
            and len(result) == 2
            and isinstance(result[0], jax.Array | np.ndarray | np.generic | float)
        ):
            raise ValueError(
                f'fn returned {jax.tree.structure(result)}; with reduce="softmax", expected '
                "(logit, message), where the logit is an array."
            )
        message, prefix = result[1], checks.floats("fn's logit", jnp.asarray(result[0])).shape
        if 0 in prefix:
            raise ValueError(f"fn's logit has shape {prefix}; expected at least one number.")
    if not (leaves := _leaves("fn's message", message)):
        raise ValueError(f"fn's message is {message!r}; expected a pytree of float arrays.")
    for name, x in leaves.items():
        if checks.floats(name, x).shape[: len(prefix)] != prefix:
            raise checks.mismatch(
                ("fn's logit", prefix), (name, x.shape), "the second must start with the first."
            )
    return message


def _numbers(jaxpr: Jaxpr, varied: list[Any]) -> int:
    """How many numbers are computed from these variables, which is for each pair anew."""
    seen, count = {id(x) for x in varied}, sum(chunks.known_size(x.aval.shape) for x in varied)
    for equation in jaxpr.eqns:
        if seen.isdisjoint(map(id, equation.invars)):
            continue
        seen.update(map(id, equation.outvars))
        count += sum(chunks.known_size(getattr(x.aval, "shape", ())) for x in equation.outvars)
        inner = getattr(given := equation.params.get("jaxpr"), "jaxpr", given)
        if inner is not None and len(inner.invars) == len(equation.invars):
            pairs = zip(inner.invars, equation.invars, strict=True)
            count += _numbers(inner, [x for x, outer in pairs if id(outer) in seen])
    return count


@checks_only_results
def pair_reduce(
    fn: Callable[[Any, Any, Any], Any],
    query: Any,
    key: Any,
    neighborhood: Neighborhood,
    *,
    pair: Any = None,
    reduce: Literal["softmax", "sum", "mean", "max", "min"] = "softmax",
    implementation: checks.Implementation = None,
) -> Any:
    """Reduces `fn(query_i, key_j, pair_ij)` over each query's slots.

    It works through the pairs in chunks and computes them again for derivatives of any order, so it
    keeps no vector for a pair. Gradients sum in float32 or better, in a fixed order. An empty slot
    adds nothing to any result or gradient, even if `fn` is singular for zeros. There are no batch
    axes: use `vmap`. Outside `jit`, each call compiles anew.

    Args:
      fn: a JAX function of one pair. It may close over parameters, which get gradients. It returns
        a message, a pytree of float arrays. For a softmax it returns `(logit, message)`, and the
        shape of each of the message's leaves starts with the logit's.
      query: a pytree with leaves `[queries, ...]` of any dtype, or `None`.
      key: the same with `[keys, ...]`. A window or plain indices need at least one leaf.
      neighborhood: as for `scores`.
      pair: the same with `[queries, slots, ...]`.
      reduce: one of `pool`'s, or `"softmax"`: each logit has its own over the query's slots, in
        which `-inf` is an empty slot.
      implementation: `"reference"` takes all pairs at once.

    Returns:
      A pytree like the message, with leaves `[queries, ...]`. A query with no key gets 0.
    """
    checks.implementation(implementation)
    check_reduce(reduce, "softmax")
    if not callable(fn):
        raise TypeError(f"fn is {checks.kind_of(fn)}; expected a function of (query, key, pair).")
    keys = _leaves("key", key)
    pattern = _pattern(neighborhood, keys)
    checks.within_limit("The number of pairs", pattern.geometry.lengths(pattern.arrays)["pairs"])
    geometry, rows = pattern.geometry, Rows.of(pattern)
    query_axes, counts = geometry.query_axes(pattern.arrays), (rows.num_queries, rows.num_keys)
    key_axes = query_axes if isinstance(geometry, grids.GridGeometry) else counts[1:]
    groups = [
        _reshaped(_leaves("query", query), query_axes, counts[:1], "queries"),
        _reshaped(keys, key_axes, counts[1:], "keys"),
        _reshaped(
            _leaves("pair", pair), geometry.pair_axes(pattern.arrays), rows.keys.shape, "pairs"
        ),
    ]
    leaves, tree = jax.tree.flatten((rows.keys, rows.queries, groups))
    indices, owners, groups = jax.tree.unflatten(
        tree, sharding.vary_alike({str(i): x for i, x in enumerate(leaves)}).values()
    )
    rows = dataclasses.replace(rows, keys=indices, queries=owners)

    def of_one_pair(*leaves: jax.Array) -> tuple[Any, Any]:
        result = fn(*jax.tree.unflatten(jax.tree.structure((query, key, pair)), leaves))
        message = jax.tree.map(jnp.asarray, _messages(result, reduce))
        return jnp.asarray(result[0]) if reduce == "softmax" else None, message

    examples = [
        accumulators.like(jax.typeof(x), x.shape[axes:])
        for axes, group in zip((1, 1, 2), groups, strict=True)
        for x in group
    ]
    traced, types = jax.make_jaxpr(of_one_pair, return_shape=True)(*examples)
    evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    pair_bytes = 4 * _numbers(traced.jaxpr, traced.jaxpr.invars) + 16 * sum(
        chunks.known_size(x.shape) for x in jax.tree.leaves(types)
    )
    # A leaf that `fn` does not read would still get a gradient summed for it, of zeros.
    read = {id(x) for equation in traced.jaxpr.eqns for x in equation.invars} | {
        *map(id, traced.jaxpr.outvars)
    }
    variables = iter(traced.jaxpr.invars)
    groups = [
        [x if id(next(variables)) in read else jax.lax.stop_gradient(x) for x in group]
        for group in groups
    ]
    shared = [jnp.asarray(x) for x in traced.consts]
    problem = Problem(evaluate, jax.tree.leaves(types), pair_bytes, reduce, rows, shared, *groups)
    found = problem.solve(at_once=implementation == "reference")
    return jax.tree.unflatten(
        jax.tree.structure(types[1]), [x.reshape(query_axes + x.shape[1:]) for x in found]
    )
