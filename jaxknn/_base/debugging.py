"""Makes `jax_debug_nans` and `jax_debug_infs` look at a public function's results alone.

JAX checks whatever any operation returns, and inside a function `-inf` marks what is empty.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp

_P = ParamSpec("_P")
_R = TypeVar("_R")


def checks_only_results(function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def checked(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if not (jax.debug_nans.value or jax.debug_infs.value):
            return function(*arguments, **keywords)
        with jax.debug_nans(False), jax.debug_infs(False):
            results = function(*arguments, **keywords)
        try:
            return jax.tree.map(jnp.negative, jax.tree.map(jnp.negative, results))
        except FloatingPointError as error:
            kind = "a NaN" if "(nan)" in str(error) else "an infinity"
            raise FloatingPointError(f"The result of {function.__name__} has {kind}.") from None

    return checked
