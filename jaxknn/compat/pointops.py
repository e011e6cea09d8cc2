"""The interface of Pointcept's `pointops`.

`offset` holds each cloud's running end. A concrete one must end at the number of points. A traced
one may end earlier, since `jit` needs fixed shapes: the points past it are padding.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxknn._api import pooling, search, search_checks, steps
from jaxknn._base import checks
from jaxknn._base.types import real_dtype
from jaxknn._neighborhoods import edge_lists
from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn.compat._arguments import shaped
from jaxknn.compat._sums import sum_into_rows

__all__ = [
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "farthest_point_sampling",
    "grouping",
    "interpolation",
    "knn_query",
    "subtraction",
]


def attention_relation_step(
    query: ArrayLike,
    key: ArrayLike,
    weight: ArrayLike,
    index_target: ArrayLike,
    index_refer: ArrayLike,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`[m, g]`: the sum over `c` of `query[target[m], g, c] * key[refer[m], g, c] * weight[c]`."""
    query, key, weight, receivers, senders = shaped(
        query=(query, "n, g, c"),
        key=(key, "keys, g, c"),
        weight=(weight, "c"),
        index_target=(index_target, "int m"),
        index_refer=(index_refer, "int m"),
    )
    real = real_dtype(query.dtype)
    weighted = (query.astype(real) * weight.astype(real)[None, None]).astype(query.dtype)
    return steps.scores(
        weighted,
        key,
        Edges(senders, receivers, (len(key), len(query))),
        implementation=implementation,
    )


def attention_fusion_step(
    weight: ArrayLike,
    value: ArrayLike,
    index_target: ArrayLike,
    index_refer: ArrayLike,
    *,
    num_rows: int | None = None,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`weight[m, g] * value[refer[m], g]`, summed into row `target[m]` of `[num_rows, g, c]`.

    There are `len(value)` rows by default. A target past them is refused, or if traced gives NaN.
    """
    weight, value, *_ = shaped(
        weight=(weight, "m, g"),
        value=(value, "n, g, c"),
        index_target=(index_target, "int m"),
        index_refer=(index_refer, "int m"),
    )
    targets = "index_target", index_target
    return sum_into_rows(weight, value, index_refer, targets, num_rows, implementation)


def aggregation(
    input: ArrayLike,
    position: ArrayLike,
    weight: ArrayLike,
    idx: ArrayLike,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """The sum over `j` of `(input[idx[n, j], c] + position[n, j, c]) * weight[n, j, c % w_c]`.

    The result is `[n, c]`. A slot whose index is out of range adds nothing.
    """
    rows, position, weight, idx = shaped(
        input=(input, "points, c"),
        position=(position, "n, k, c"),
        weight=(weight, "n, k, w_c"),
        idx=(idx, "int n, k"),
    )
    channels, heads = rows.shape[-1], weight.shape[-1]
    if heads == 0:
        raise ValueError(f"weight has shape {weight.shape}; w_c must be at least 1.")

    def by_head(x: jax.Array) -> jax.Array:
        """`[..., c // w_c, w_c]`."""
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -channels % heads)])
        return x.reshape(*x.shape[:-1], x.shape[-1] // heads, heads)

    gathered = steps.aggregate(weight, by_head(rows).mT, idx, implementation=implementation).mT
    filled = ((idx >= 0) & (idx < len(rows)))[..., None]
    real = real_dtype(rows.dtype)
    terms = (
        by_head(jnp.where(filled, position, 0)).astype(real)
        * jnp.where(filled, weight, 0).astype(real)[:, :, None]
    )
    total = gathered.astype(real) + terms.sum(1)
    return total.reshape(len(total), total.shape[1] * heads)[:, :channels].astype(rows.dtype)


def _rows(x: jax.Array, idx: jax.Array, implementation: checks.Implementation) -> jax.Array:
    return pooling.gather(x[:, None], idx, implementation=implementation)[:, :, 0]


def grouping(
    idx: ArrayLike,
    feat: ArrayLike,
    xyz: ArrayLike,
    new_xyz: ArrayLike | None = None,
    with_xyz: bool = False,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`feat[idx]`, `[m, nsample, c]`. `with_xyz` puts `xyz[idx] - new_xyz` before it.

    Both are 0 where `idx` is -1. `new_xyz` defaults to `xyz`.
    """
    given = {"idx": (idx, "int m, nsample"), "feat": (feat, "n, c")}
    if with_xyz:
        given |= {"xyz": (xyz, "n, 3"), "new_xyz": (xyz if new_xyz is None else new_xyz, "m, 3")}
    idx, feat, *points = shaped(**given)
    grouped = _rows(feat, idx, implementation)
    if not with_xyz:
        return grouped
    steps = _rows(points[0], idx, implementation) - points[1][:, None]
    filled = ((idx >= 0) & (idx < len(feat)))[..., None]
    return jnp.concatenate([jnp.where(filled, steps, 0), grouped], -1)


def subtraction(
    input1: ArrayLike,
    input2: ArrayLike,
    idx: ArrayLike,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`input1[n] - input2[idx[n, j]]`, `[n, nsample, c]`. An empty slot subtracts nothing."""
    own, others, idx = shaped(
        input1=(input1, "n, c"), input2=(input2, "points, c"), idx=(idx, "int n, nsample")
    )
    return own[:, None] - _rows(others, idx, implementation)


def interpolation(
    xyz: ArrayLike,
    new_xyz: ArrayLike,
    feat: ArrayLike,
    offset: ArrayLike,
    new_offset: ArrayLike,
    k: int = 3,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """`[m, c]`: the mean of `feat` at the `k` nearest of `xyz`, by `1 / (distance + 1e-8)`."""
    (feat,) = shaped(feat=(feat, "n, c"))
    idx, dist = knn_query(k, xyz, offset, new_xyz, new_offset, implementation=implementation)
    if len(feat) != np.shape(xyz)[0]:
        rule = "their numbers of points must be equal."
        raise checks.mismatch(("xyz", np.shape(xyz)), ("feat", feat.shape), rule)
    weights = jax.nn.softmax(-jnp.log(dist + 1e-8), where=idx >= 0)[..., None]
    return steps.aggregate(weights, feat[:, None], idx, implementation=implementation)[:, 0]


def _segments(name: str, offset: Any, count: int, what: str) -> jax.Array:
    """Each point's cloud; -1 past the last."""
    ends = edge_lists.checked_offsets(name, offset, count, what)
    if ends.ndim != 1:
        raise ValueError(f"{name} has shape {ends.shape}; expected [clouds].")
    clouds = edge_lists.owners(ends, count)
    return jnp.where(clouds < len(ends), clouds, -1)


def _clouds(name: str, offset: Any, points_name: str, points: Any) -> jax.Array:
    """The same for points, which concrete offsets must cover."""
    shape = checks.array(points_name, points).shape
    if len(shape) != 2:
        raise ValueError(f"{points_name} has shape {shape}; expected [n, 3].")
    clouds = _segments(name, offset, shape[0], "points")
    if (
        not isinstance(offset, jax.core.Tracer)
        and (end := np.max(np.asarray(offset), initial=0)) != shape[0]
    ):
        raise ValueError(
            f"{name} ends at {end}, but {points_name} has shape {shape}; expected each cloud's "
            f"running end, up to {shape[0]}. For the clouds' sizes, pass their cumsum."
        )
    return clouds


def _same_clouds(offset: Any, new_offset: Any) -> None:
    if np.shape(offset) != np.shape(new_offset):
        rule = "their numbers of clouds must be equal."
        raise checks.mismatch(
            ("offset", np.shape(offset)), ("new_offset", np.shape(new_offset)), rule
        )


def knn_query(
    nsample: int,
    xyz: ArrayLike,
    offset: ArrayLike,
    new_xyz: ArrayLike | None = None,
    new_offset: ArrayLike | None = None,
    *,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`(idx, dist)`, both `[m, nsample]`: the nearest in the same cloud, or -1 and 1e5."""
    if (new_xyz is None) != (new_offset is None):
        raise ValueError("Give both new_xyz and new_offset, or neither.")
    options: dict[str, Any] = {"segment_ids": _clouds("offset", offset, "xyz", xyz)}
    if new_xyz is not None:
        ids = _clouds("new_offset", new_offset, "new_xyz", new_xyz)
        _same_clouds(offset, new_offset)
        options |= {"queries": new_xyz, "query_segment_ids": ids}
    k = checks.count("nsample", nsample, search_checks.MAX_NEIGHBORS)
    found = search.knn(xyz, k, **options, implementation=implementation)
    return found.indices, jnp.where(found.indices < 0, 1e5, found.distances)


def farthest_point_sampling(
    xyz: ArrayLike,
    offset: ArrayLike,
    new_offset: ArrayLike,
    num_samples: int | None = None,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """The indices of each cloud's samples, whose running ends are `new_offset`.

    `num_samples`, the result's length, is needed only where `new_offset` is traced.
    """
    if num_samples is None:
        if isinstance(new_offset, jax.core.Tracer):
            raise ValueError(
                "new_offset is traced, so the result's length is unknown. Pass num_samples."
            )
        num_samples = int(np.max(np.asarray(new_offset), initial=0))
    count = checks.count("num_samples", num_samples)
    ids = _clouds("offset", offset, "xyz", xyz)
    sample_ids = _segments("new_offset", new_offset, count, "samples")
    _same_clouds(offset, new_offset)
    return search.farthest_point_sample(
        xyz, count, segment_ids=ids, sample_segment_ids=sample_ids, implementation=implementation
    )
