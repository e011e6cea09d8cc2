"""`pair_reduce`, `pool` and `gather`, on the motorcycle in Morton order with a `Table`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from benchmarks import points
from benchmarks.case import Case, Take, Workload, features, normal, with_each_scatter
from jaxknn import Table

_Inputs = dict[str, jax.Array]
_CHUNKS, _SAMPLE = 20, 512


def _cloud(count: int | None, k: int) -> tuple[np.ndarray, Table]:
    cloud = points.in_morton_order(points.scan())[:count]
    return cloud, Table(points.nearest(cloud, k), len(cloud))


def _workload(
    inputs: _Inputs, table: Table, ours: Callable[..., jax.Array], plain: dict[str, Any], heads: int
) -> Workload:
    def reference(x: _Inputs, table: Table) -> jax.Array:
        return ours(x, Table(table.indices[:_SAMPLE], table.num_keys), implementation="reference")

    forms = with_each_scatter(plain, inputs["value"].dtype.name)
    checked = (lambda *x: ours(*x)[:_SAMPLE]), reference
    return Workload(inputs, table, ours, forms, checked, heads * table.indices.size, fused=False)


def _vector_attention(small: bool) -> Workload:
    cloud, table = _cloud(20_480 if small else 327_680, 16)
    dtype = "float32" if small else "bfloat16"
    inputs = features((len(cloud), 96), dtype)
    shapes = {
        "position_0": (3, 96),
        "position_1": (96, 96),
        "logit_0": (96, 12),
        "logit_1": (12, 12),
    }
    inputs |= {k: normal(3 + i, x, dtype) * x[0] ** -0.5 for i, (k, x) in enumerate(shapes.items())}
    cloud = cloud / np.abs(cloud[np.asarray(table.indices)] - cloud[:, None]).mean()

    def layer(x: _Inputs, query: Any, key: Any, _: Any = None) -> tuple[jax.Array, jax.Array]:
        def mlp(name: str, y: jax.Array) -> jax.Array:
            return jax.nn.relu(y @ x[f"{name}_0"]) @ x[f"{name}_1"]

        position = mlp("position", (key[0] - query[0]).astype(dtype))
        message = key[2] + position
        return mlp("logit", key[1] - query[1] + position), message.reshape(
            *message.shape[:-1], 12, 8
        )

    def ours(x: _Inputs, table: Table, **options: Any) -> jax.Array:
        query = [y[: len(table.indices)] for y in (cloud, x["query"])]
        return jaxknn.pair_reduce(
            functools.partial(layer, x), query, (cloud, x["key"], x["value"]), table, **options
        )

    def chunked(take: Take, x: _Inputs, table: Table) -> jax.Array:
        @jax.checkpoint
        def chunk(rows: tuple[jax.Array, ...]) -> jax.Array:
            *query, indices = rows
            key = jnp.asarray(cloud)[indices], take(x["key"], indices), take(x["value"], indices)
            logits, messages = layer(x, [y[:, None] for y in query], key)
            return (
                (jax.nn.softmax(logits.astype("f"), 1)[..., None] * messages).sum(1).astype(dtype)
            )

        rows = tuple(y.reshape(_CHUNKS, -1, y.shape[1]) for y in (cloud, x["query"], table.indices))
        return jax.lax.map(chunk, rows).reshape(-1, 12, 8)

    return _workload(inputs, table, ours, {"chunked": chunked}, 12)


def _pool(small: bool) -> Workload:
    cloud, table = _cloud(13_000 if small else None, 20)

    def ours(x: _Inputs, table: Table, **options: Any) -> jax.Array:
        return jaxknn.pool(x["value"], table, **options)

    def plain(take: Take, x: _Inputs, table: Table) -> jax.Array:
        return take(x["value"], table.indices).max(1)

    return _workload(
        {"value": normal(0, (len(cloud), 1, 128), "float32")}, table, ours, {"max": plain}, 1
    )


def _gather(small: bool) -> Workload:
    cloud, table = _cloud(16_384 if small else 327_680, 16)
    value = normal(0, (len(cloud), 4, 32), "float32" if small else "bfloat16")

    def ours(x: _Inputs, table: Table, **options: Any) -> jax.Array:
        return jaxknn.gather(x["value"], table, **options)

    def plain(take: Take, x: _Inputs, table: Table) -> jax.Array:
        return take(x["value"], table.indices)

    return _workload({"value": value}, table, ours, {"take": plain}, 4)


CASES = [
    Case(
        "P1",
        "`pair_reduce`: vector attention, 327,680 points, 16 neighbors, 12x8 bfloat16",
        _vector_attention,
    ),
    Case("P2", "`pool`: the maximum of 20 neighbors on the motorcycle, 1x128 float32", _pool),
    Case("P4", "`gather`: P1's table, 4x32 bfloat16", _gather),
]
