"""The interface of Stratified Transformer's `pointops2`.

`index0` holds the receivers and `index1` the senders. `n_max` is accepted and limits nothing. With
a table `[L, heads, dim, 3]`, `T(m)` is the sum over `a` of `table[rel_idx[m, a], :, :, a]`, in
which an index outside `[0, L)` adds nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn._api import steps
from jaxknn._base import checks
from jaxknn._neighborhoods.edge_lists import Edges, are_filled
from jaxknn.compat._arguments import shaped
from jaxknn.compat._sums import sum_into_rows

__all__ = [
    "attention_step1",
    "attention_step1_v2",
    "attention_step2",
    "attention_step2_with_rel_pos_value_v2",
    "dot_prod_with_idx_v3",
]


def _rows(
    name: str, offsets: Any, senders: jax.Array, count: int, receivers: int | None = None
) -> Edges:
    shape = checks.array(name, offsets).shape
    if len(shape) != 1 or (receivers is not None and shape[0] != receivers + 1):
        raise ValueError(
            f"{name} has shape {shape}; expected [{'n' if receivers is None else receivers} + 1]."
        )
    return Edges.from_offsets(offsets, senders, count)


def _to_table(
    edges: Edges, side: int, rel_idx: jax.Array, table: jax.Array
) -> tuple[Edges, jax.Array]:
    """The table as `3 * L` senders, and three edges from them for each edge's end on one side."""
    ends, length = (edges.senders, edges.receivers), len(table)
    filled = are_filled(*ends, edges.num_nodes)
    wanted = filled[:, None] & (rel_idx >= 0) & (rel_idx < length)
    senders = jnp.where(wanted, rel_idx + length * jnp.arange(3, dtype=jnp.int32)[None], -1)
    rows = jnp.moveaxis(table, -1, 0).reshape(3 * length, *table.shape[1:3])
    return Edges(
        senders.ravel(), jnp.repeat(ends[side], 3), (3 * length, edges.num_nodes[side])
    ), rows


def attention_step1(
    q: ArrayLike,
    k: ArrayLike,
    index0: ArrayLike,
    index1: ArrayLike,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`[m, heads]`: each edge's dot product."""
    q, k, index0, index1 = shaped(
        q=(q, "n, heads, dim"),
        k=(k, "keys, heads, dim"),
        index0=(index0, "int m"),
        index1=(index1, "int m"),
    )
    return steps.scores(
        q, k, Edges(index1, index0, (len(k), len(q))), implementation=implementation
    )


def attention_step1_v2(
    q: ArrayLike,
    k: ArrayLike,
    index1: ArrayLike,
    index0_offsets: ArrayLike,
    n_max: Any,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """The same for edges sorted by receiver, whose offsets are `[n + 1]`."""
    q, k, index1 = shaped(
        q=(q, "n, heads, dim"), k=(k, "keys, heads, dim"), index1=(index1, "int m")
    )
    return steps.scores(
        q,
        k,
        _rows("index0_offsets", index0_offsets, index1, len(k), len(q)),
        implementation=implementation,
    )


def attention_step2(
    attn: ArrayLike,
    v: ArrayLike,
    index0: ArrayLike,
    index1: ArrayLike,
    *,
    num_rows: int | None = None,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`attn[m] * v[index1[m]]`, summed into row `index0[m]` of `num_rows`, by default `len(v)`.

    A receiver past those rows is refused. If it is traced, the result is NaN.
    """
    attn, v, *_ = shaped(
        attn=(attn, "m, heads"),
        v=(v, "n, heads, dim"),
        index0=(index0, "int m"),
        index1=(index1, "int m"),
    )
    return sum_into_rows(attn, v, index1, ("index0", index0), num_rows, implementation)


def dot_prod_with_idx_v3(
    q: ArrayLike,
    index_q_offsets: ArrayLike,
    n_max: Any,
    k: ArrayLike,
    index_k: ArrayLike,
    table_q: ArrayLike,
    table_k: ArrayLike,
    rel_idx: ArrayLike,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`[m, heads]`: `q . Tq(m) + k . Tk(m)` for each edge."""
    q, k, index_k, table_q, table_k, rel_idx = shaped(
        q=(q, "n, heads, dim"),
        k=(k, "keys, heads, dim"),
        index_k=(index_k, "int m"),
        table_q=(table_q, "L, heads, dim, 3"),
        table_k=(table_k, "L, heads, dim, 3"),
        rel_idx=(rel_idx, "int m, 3"),
    )
    edges = _rows("index_q_offsets", index_q_offsets, index_k, len(k), len(q))

    def term(x: jax.Array, side: int, table: jax.Array) -> jax.Array:
        tripled, rows = _to_table(edges, side, rel_idx, table)
        products = steps.scores(x, rows, tripled, implementation=implementation)
        return products.reshape(len(rel_idx), 3, x.shape[1]).sum(1)

    return term(q, 1, table_q) + term(k, 0, table_k)


def attention_step2_with_rel_pos_value_v2(
    attn: ArrayLike,
    v: ArrayLike,
    index0_offsets: ArrayLike,
    n_max: Any,
    index1: ArrayLike,
    table: ArrayLike,
    rel_idx: ArrayLike,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`[n, heads, dim]`: `attn[m] * (v[index1[m]] + T(m))`, summed over each receiver's edges."""
    attn, v, index1, table, rel_idx = shaped(
        attn=(attn, "m, heads"),
        v=(v, "keys, heads, dim"),
        index1=(index1, "int m"),
        table=(table, "L, heads, dim, 3"),
        rel_idx=(rel_idx, "int m, 3"),
    )
    edges = _rows("index0_offsets", index0_offsets, index1, len(v))
    tripled, rows = _to_table(edges, 1, rel_idx, table)
    values = steps.aggregate(attn, v, edges, implementation=implementation)
    return values + steps.aggregate(
        jnp.repeat(attn, 3, 0), rows, tripled, implementation=implementation
    )
