"""The options of attention over tables and edges that give each pair features of its own."""

import dataclasses
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxknn._api.options import static_number
from jaxknn._base import checks
from jaxknn._base.types import Arrays, Shape, real_dtype
from jaxknn._neighborhoods import storing
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projected:
    """A pair key or value that stands for `einsum("...f,fhd->...hd", features, kernel)`.

    That product is never formed, and its dtypes never widen the output. It is a pytree.

    Args:
      features: `[..., queries, slots, f]`, or `[..., edges, f]`. For a linear layer's bias, add a
        column of ones.
      kernel: `[f, key_heads, dim]`.
    """

    features: ArrayLike
    kernel: ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Additive:
    """The score `sum(vector[h] * leaky_relu(query + key))` of GATv2, and with `dim` 1 of GAT.

    It is a pytree whose one leaf has a gradient, and never widens the output.

    Args:
      vector: `[heads, dim]`.
      negative_slope: a Python number. The derivative at 0 is 1.
    """

    vector: ArrayLike
    negative_slope: float = dataclasses.field(default=0.2, metadata={"static": True})


storing.tell_export(Projected, list, tuple)
storing.tell_export(Additive, list, tuple)


def arrays_among(**given: Any) -> dict[str, Any]:
    """Those that are features, and so take part in choosing the dtype."""
    return {k: x for k, x in given.items() if x is not None and not isinstance(x, Projected)}


def _of_pairs(
    name: str, x: jax.Array, pattern: Pattern, later: list[Shape], words: str
) -> jax.Array:
    """With the primitives' two axes of pairs. `later` lists the shapes that may follow them."""
    pairs, count = pattern.geometry.pair_axes(pattern.arrays), len(later[0])
    if x.shape[-len(pairs) - count :] not in [pairs + shape for shape in later]:
        raise ValueError(
            f"{name} has shape {x.shape}; expected [..., {', '.join(map(str, pairs))}, {words}]."
        )
    return sharding.reshape(x, -len(pairs) - count, -count, pattern.pair_shape())


def pair_inputs(
    side: str, given: Any, x: Arrays, pattern: Pattern
) -> tuple[Arrays, dict[str, tuple[Shape, int]]]:
    """The inputs for a pair `"key"` or `"value"`, and their shapes for `checks.batch`."""
    name, (key_heads, dim) = f"pair_{side}", x[side].shape[-2:]
    rank, real = len(pattern.geometry.pair_axes(pattern.arrays)), real_dtype(x[side].dtype)
    if given is None:
        return {}, {}
    if not isinstance(given, Projected):
        rows = _of_pairs(
            name, x[name], pattern, [(key_heads, dim), (1, dim)], f"{key_heads} or 1, {dim}"
        )
        return {name: rows}, {name: (x[name].shape, rank + 2)}
    features = checks.floats(f"{name}.features", given.features)
    kernel = checks.floats(f"{name}.kernel", given.kernel)
    if kernel.shape[1:] != (key_heads, dim) or kernel.shape[0] == 0:
        rule = f"the kernel must be [f, {key_heads}, {dim}], with f at least 1."
        raise checks.mismatch((side, x[side].shape), (f"{name}.kernel", kernel.shape), rule)
    checks.within_limit(
        f"heads * f of {name}", x["query"].shape[-2] * kernel.shape[0], checks.MAX_FEATURES
    )
    rows = _of_pairs(
        f"{name}.features", features, pattern, [kernel.shape[:1]], f"{kernel.shape[0]}"
    )
    inputs = {f"{side}_features": rows.astype(real), f"{side}_kernel": kernel.astype(real)}
    return inputs, {f"{name}.features": (features.shape, rank + 1)}


def score_inputs(score: Any, query: jax.Array) -> tuple[Arrays, float]:
    """The vector of an additive score, and its slope."""
    if isinstance(score, str) and score == "dot":
        return {}, 0
    if not isinstance(score, Additive):
        shown = repr(score) if isinstance(score, str) else checks.kind_of(score)
        raise ValueError(f'score is {shown}; expected "dot" or Additive(vector).')
    vector = checks.floats("score.vector", score.vector)
    if vector.shape != query.shape[-2:]:
        rule = "the vector must be [heads, dim]."
        raise checks.mismatch(("query", query.shape), ("score.vector", vector.shape), rule)
    slope = static_number("score.negative_slope", score.negative_slope, -1e30, 1e30)
    return {"vector": vector.astype(real_dtype(query.dtype))}, slope
