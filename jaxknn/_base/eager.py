"""Makes a call of a public function one compiled program, with its checks run once for a shape."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, cast

import jax
import numpy as np

_P = ParamSpec("_P")
_R = TypeVar("_R")
_NARROW = frozenset(map(jax.numpy.dtype, ("bool", "int32", "float32", "bfloat16", "float16")))
_NUMBERS = "scale", "soft_cap", "dropout_rate"  # all but the first are settings


def _is_traceable(x: Any) -> bool:
    """Whether `jit` passes it on unchanged, and no check reads its values."""
    if not isinstance(x, jax.Array | np.ndarray | np.generic):
        return False
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return True
    if x.dtype.kind in "bi" and x.shape in ((), (1,), (2,), (3,)):  # perhaps a size or a flag
        return False
    return x.dtype in _NARROW or (x.dtype == np.float64 and bool(jax.enable_x64.value))


def _is_list_of_numbers(x: Any) -> bool:
    return isinstance(x, list) and not (x and _is_traceable(x[0]))


def _same_arrays(keywords: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """`jit` would hide that two keywords are one array."""
    pairs = itertools.combinations(sorted(keywords), 2)
    return tuple(
        (b, a) for a, b in pairs if keywords[a] is keywords[b] and _is_traceable(keywords[a])
    )


def as_one_program(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Any argument but arrays, settings and a scale leaves the call to run step by step."""

    def run(tree: Any, settings: tuple[Any, ...], same: Any, arrays: list[Any]) -> Any:
        leaves = [x if own is None else own[1] for own, x in zip(settings, arrays, strict=True)]
        arguments, keywords = tree.unflatten(leaves)
        return function(*arguments, **keywords | {name: keywords[first] for name, first in same})

    run.__name__ = run.__qualname__ = function.__name__
    compiled = jax.jit(run, static_argnums=(0, 1, 2))

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        offset = keywords.get("query_offset")
        if type(offset) is int and abs(offset) < 2**31:  # or each token would compile anew
            keywords["query_offset"] = np.int32(offset)
        leaves, tree = jax.tree.flatten((arguments, keywords), _is_list_of_numbers)
        settings, arrays = [], []
        for x in leaves:
            is_named = {name for name in _NUMBERS if type(x) is float and x is keywords.get(name)}
            is_setting = isinstance(x, str | int) or bool(is_named - {"scale"})
            is_key = isinstance(x, jax.Array) and x is keywords.get("dropout_rng")
            is_offset = x is keywords.get("query_offset") and getattr(x, "dtype", None) == np.int32
            is_checked = x is keywords.get("lengths") and not isinstance(x, jax.core.Tracer)
            if is_checked or not (
                is_setting or is_named or is_key or is_offset or _is_traceable(x)
            ):
                return function(*arguments, **keywords)
            settings.append((type(x), x) if is_setting else None)
            arrays.append(None if is_setting else x)
        return cast(_R, compiled(tree, tuple(settings), _same_arrays(keywords), arrays))

    return call
