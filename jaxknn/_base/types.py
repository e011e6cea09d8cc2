"""Type names and dtype rules that every layer shares."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

Arrays = dict[str, jax.Array]
Buffers = dict[str, jax.ShapeDtypeStruct]
Named = tuple[str, jax.Array]  # an argument, for error messages
Shape = tuple[int, ...]


def without(arrays: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in arrays.items() if name not in names}


def exactly(*arrays: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX keeps these arrays' float64, which a search has with x64 off too."""
    is_wide = any(x.dtype == jnp.float64 for x in jax.tree.leaves(arrays))
    return jax.enable_x64() if is_wide else contextlib.nullcontext()


def real_dtype(dtype: Any) -> Any:
    """The dtype that sums of such features run in."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)
