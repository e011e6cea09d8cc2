"""What a benchmark case consists of."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

# (the inputs that get gradients, by name; the other arrays) -> results
Function = Callable[[dict[str, jax.Array], Any], Any]
Take = Callable[[jax.Array, Any], jax.Array]  # (x, index) -> x[index]


@dataclasses.dataclass(frozen=True)
class Workload:
    inputs: dict[str, jax.Array]
    fixed: Any
    ours: Function
    plain: Mapping[str, Function]  # the forms in `jax.numpy` that are worth trying
    # Two functions that must agree, gradients included: one on the kernels, at full size, and one
    # on the reference. They may return a sample of the results, to keep the reference affordable.
    checked: tuple[Function, Function] | None
    pairs: int  # (query, key, head) triples
    stored_slots: int = 0  # those of an index table or edge list
    differentiable: bool = True
    host: Callable[[], Any] | None = None  # another library, for a CPU with no plain form
    fused: bool = True  # whether the bound on temporary memory applies
    further_bytes: int = 0  # what that bound allows for an option
    unread_bytes: int = 0  # of the inputs, which the floor leaves out
    cudnn: Function | None = None
    flex: dict[str, Any] | None = None  # the problem, for flex.py


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    description: str
    # Takes whether to cut the case down to what `jax.numpy` can do on a CPU.
    build: Callable[[bool], Workload]
    # The fastest other library on an H100, measured apart from this program. It ends with the ms.
    peer: str = ""


def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


def features(shape: tuple[int, ...], dtype: Any) -> dict[str, jax.Array]:
    return {name: normal(i, shape, dtype) for i, name in enumerate(("query", "key", "value"))}


def _take_in_float32(x: jax.Array, index: Any) -> jax.Array:
    return x.astype("float32")[index].astype(x.dtype)


def with_each_scatter(forms: Mapping[str, Callable[..., Any]], dtype: str) -> dict[str, Function]:
    """Gives each form its first argument, a `Take`. Its gradient is a scatter, and XLA's is often
    several times as fast in float32 as in 16 bits."""
    takes: dict[str, Take] = {"": lambda x, index: x[index]}
    if dtype != "float32":
        takes[", float32 scatter"] = _take_in_float32
    return {
        name + suffix: functools.partial(form, take)
        for name, form in forms.items()
        for suffix, take in takes.items()
    }
