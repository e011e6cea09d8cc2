"""What a benchmark case consists of."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

# (the inputs that get gradients, by name; the other arrays) -> results
Function = Callable[[dict[str, jax.Array], Any], Any]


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
    scipy: Callable[[], Any] | None = None  # on a CPU, it stands in for the plain forms
    fused: bool = True  # whether the bound on temporary memory applies


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    description: str
    # Takes whether to cut the case down to what `jax.numpy` can do on a CPU.
    build: Callable[[bool], Workload]
    # The fastest other library on an H100, in ms, measured apart from this program.
    peer: str = ""


def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


def features(shape: tuple[int, ...], dtype: Any) -> dict[str, jax.Array]:
    return {name: normal(i, shape, dtype) for i, name in enumerate(("query", "key", "value"))}
