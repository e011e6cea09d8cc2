"""Argument checks that the public functions share. Each error names the argument and the cause."""

import math
import operator
from collections.abc import Mapping
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn._base.types import Arrays, Named, Shape, real_dtype

Implementation = Literal["kernel", "reference"] | None
FusedImplementation = Literal["kernel", "reference", "steps"] | None

MAX_COUNT = 2**31 - 1  # tokens, slots or batch entries: the kernels index them with int32
MAX_FEATURES = 2**22  # heads * dim
MAX_AXIS = 2**30  # the length of one axis of a grid
MAX_SLOTS = 2**24  # of a window, or extra keys
_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)


def implementation(choice: Any, *further: str) -> None:
    allowed = (None, "kernel", "reference", *further)
    if not (choice is None or (isinstance(choice, str) and choice in allowed)):
        raise ValueError(f"implementation is {choice!r}; expected one of {allowed}.")


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def array(name: str, value: Any) -> Any:
    """A JAX or NumPy array, with the dtype that it came with."""
    if isinstance(value, jax.Array | np.ndarray):
        return value
    if isinstance(value, tuple) and "indices" in getattr(value, "_fields", ()):
        raise TypeError(
            f"{name} is a search's whole result, a {type(value).__name__}; pass its .indices or "
            ".distances."
        )
    try:
        found = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array; got a {type(value).__name__}.") from error
    if found.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers; got {value!r:.80}.")
    return found


def floats(name: str, value: Any) -> jax.Array:
    given = array(name, value)
    if given.dtype not in _FLOATS:
        raise TypeError(
            f"{name} has dtype {given.dtype}; expected float32, bfloat16, float16 or float64."
        )
    return jnp.asarray(given)


def booleans(name: str, value: Any) -> jax.Array:
    given = array(name, value)
    if given.dtype != bool:
        raise TypeError(f"{name} has dtype {given.dtype}; expected booleans.")
    return jnp.asarray(given)


def integers(name: str, value: Any) -> Any:
    given = array(name, value)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {given.dtype}; expected integers.")
    return given


def clipped(name: str, value: Any, bound: int) -> jax.Array:
    """As int32, in which an integer that does not fit stands at `bound` and never wraps."""
    given = integers(name, value)
    if given.dtype.itemsize >= 4:
        xp = np if isinstance(given, np.ndarray) else jnp
        given = xp.clip(given, max(np.iinfo(given.dtype).min, -bound), bound)
    return jnp.asarray(given.astype(np.int32))


def indices(name: str, value: Any) -> jax.Array:
    """As int32, in which an index that does not fit is negative and never wraps into range."""
    given = integers(name, value)
    if given.dtype.itemsize > 4:
        xp = np if isinstance(given, np.ndarray) else jnp
        given = xp.where((given >= 0) & (given <= MAX_COUNT), given.astype(np.int32), -1)
    return jnp.asarray(given.astype(np.int32))


def within_limit(what: str, count: Any, limit: int = MAX_COUNT) -> None:
    if not jax.export.is_symbolic_dim(count) and count > limit:
        raise ValueError(f"{what} is {count:,}; the limit is {limit:,}. Split the problem.")


def count(name: str, value: Any, limit: int = MAX_COUNT) -> int:
    """A static size."""
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if number < 0 or isinstance(value, bool):
        raise ValueError(
            f"{name} is {value!r}; expected an int, 0 or more, that is known while tracing."
        )
    within_limit(name, number, limit)
    return number


def features(token_axes: int, /, **given: Any) -> Arrays:
    """Arrays of `[..., tokens or *grid, heads, dim]`, promoted to one dtype."""
    tokens = "tokens" if token_axes <= 1 else ", ".join("XYZ"[:token_axes])
    arrays = {name: floats(name, value) for name, value in given.items()}
    for name, x in arrays.items():
        if x.ndim < token_axes + 2:
            remedy = f" Add a heads axis with {name}[..., None, :]." * (x.ndim == token_axes + 1)
            raise ValueError(
                f"{name} has shape {x.shape}; expected [..., {tokens}, heads, dim].{remedy}"
            )
        if x.shape[-2] == 0 or x.shape[-1] == 0:
            raise ValueError(f"{name} has shape {x.shape}; heads and dim must be at least 1.")
        within_limit(
            f"The number of tokens in {name} {x.shape}", math.prod(x.shape[-2 - token_axes : -2])
        )
        within_limit(f"heads * dim of {name} {x.shape}", x.shape[-2] * x.shape[-1], MAX_FEATURES)
    dtype = jnp.result_type(*(x.dtype for x in arrays.values()))
    return {name: x.astype(dtype) for name, x in arrays.items()}


def mismatch(first: tuple[str, Shape], second: tuple[str, Shape], rule: str) -> ValueError:
    return ValueError(
        f"{first[0]} has shape {first[1]} and {second[0]} has shape {second[1]}; {rule}"
    )


def grouped_heads(name: str, shape: Shape, heads: int, key_name: str, key: jax.Array) -> None:
    if heads % key.shape[-2] != 0 or heads == 0:
        rule = (
            f"the {heads} heads of {name} must be a multiple of the {key.shape[-2]} of {key_name}."
        )
        raise mismatch((name, shape), (key_name, key.shape), rule)


def query_and_key(query: jax.Array, key: jax.Array) -> None:
    if query.shape[-1] != key.shape[-1]:
        rule = "their dim (the last axis) must be equal."
        raise mismatch(("query", query.shape), ("key", key.shape), rule)
    grouped_heads("query", query.shape, query.shape[-2], "key", key)


def key_and_value(key: Named, value: Named, token_axes: int = 1) -> None:
    if key[1].shape[-2 - token_axes : -1] != value[1].shape[-2 - token_axes : -1]:
        rule = "their numbers of tokens and heads must be equal."
        raise mismatch((key[0], key[1].shape), (value[0], value[1].shape), rule)


def pairs(given: Named, axes: Shape, source: tuple[str, Shape]) -> None:
    """A per-pair array must have `axes`, which come from `source`, and then heads."""
    name, x = given
    if x.shape[-1 - len(axes) : -1] != axes:
        rule = f"{name} must be [..., {', '.join(map(str, axes))}, heads]."
        if x.shape[-len(axes) :] == axes:
            rule += f" Add a heads axis with {name}[..., None]."
        raise mismatch((name, x.shape), source, rule)


def batch(shapes: Mapping[str, tuple[Shape, int]]) -> Shape:
    """The batch, from each argument's shape and the number of its axes that follow the batch."""
    batches = {name: shape[: len(shape) - core] for name, (shape, core) in shapes.items()}
    for name, own in batches.items():
        for other, theirs in batches.items():
            if any(
                a != b and a != 1 and b != 1 for a, b in zip(own[::-1], theirs[::-1], strict=False)
            ):
                rule = f"their batch axes, {own} and {theirs}, do not broadcast."
                raise mismatch((name, shapes[name][0]), (other, shapes[other][0]), rule)
    shape = jnp.broadcast_shapes(*batches.values())
    within_limit(f"The size of the batch {shape}", math.prod(shape))
    return shape


def kind_of(value: Any) -> str:
    """For an error. An array that the user passed may be a tracer by now."""
    return "an array" if isinstance(value, jax.Array) else f"a {type(value).__name__}"


def scale(value: Any, query: jax.Array) -> jax.Array:
    dtype = real_dtype(query.dtype)
    if value is None:
        dim = query.shape[-1]
        if jax.export.is_symbolic_dim(dim):
            return jnp.asarray(dim, dtype) ** -0.5
        value = dim**-0.5
    given = array("scale", value)
    if not (jnp.issubdtype(given.dtype, jnp.floating) or jnp.issubdtype(given.dtype, jnp.integer)):
        raise TypeError(f"scale has dtype {given.dtype}; expected a real number.")
    if given.shape != ():
        raise ValueError(
            f"scale has shape {given.shape}; expected a scalar, shape (). "
            "For a scale per head, multiply the query by it."
        )
    return jnp.asarray(given, dtype)


def bias(value: Any, axes: Mapping[str, int], dtype: Any) -> jax.Array:
    """A bias for the named axes of a per-pair array, stored like the features or their sums."""
    given, lengths = floats("bias", value), tuple(axes.values())
    own = given.shape[-len(axes) :]
    if len(own) < len(axes) or any(n not in (1, m) for n, m in zip(own, lengths, strict=True)):
        lacks_heads = given.shape[1 - len(axes) :] == lengths[:-1]
        raise ValueError(
            f"bias has shape {given.shape}; expected [..., {', '.join(axes)}], which is {lengths} "
            "here, with all of those axes present and each that length or 1."
            + " Add a heads axis with bias[..., None]."
            * lacks_heads
        )
    return given if given.dtype == dtype else given.astype(real_dtype(dtype))
