"""`match_attention` with the `l1` metric and its weights, at a stereo pair's true matches."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from skimage.data import stereo_motorcycle

import jaxknn
from benchmarks.case import Case, Workload, features


def _centers(size: int, heads: int) -> np.ndarray:
    """`[2, size, size, heads, 2]`, with half a pixel of noise."""
    picked = np.linspace(0, 499, size).astype(int)
    disparity = np.nan_to_num(stereo_motorcycle()[2], posinf=0)[np.ix_(picked, picked)]
    matches = np.moveaxis(np.indices((size, size), float), 0, -1)
    matches[..., 1] -= disparity * (size / 500)
    return np.random.default_rng(0).normal(matches[:, :, None], 0.5, (2, size, size, heads, 2))


def match_workload(
    shape: tuple[int, ...], radius: int, dtype: str, one_pixel: bool = False
) -> Workload:
    """`shape` is that of one or two square images."""
    images, size, _, heads, dim = shape
    inputs, centers = features(shape, dtype), _centers(size, heads)[:images]
    inputs["centers"] = jnp.asarray(centers % 1 + size // 2 if one_pixel else centers, jnp.float32)

    def attend(implementation: Any, lines: slice = slice(None)) -> Any:
        def function(x: dict[str, Any], _: None) -> Any:
            own = {name: x[name][:, lines] for name in ("query", "centers")}
            return jaxknn.match_attention(
                **x | own, radius=radius, return_weights=True, implementation=implementation
            )

        return function

    lines = slice(None, None, size // 8)
    checked = (lambda *x: tuple(y[:, lines] for y in attend(None)(*x))), attend("reference", lines)
    pairs = inputs["query"].size // dim * (2 * radius + 2) ** 2
    return Workload(inputs, None, attend(None), {"gather": attend("reference")}, checked, pairs)


def _workload(size: int, dim: int, radius: int, small: bool, one_pixel: bool = False) -> Workload:
    size //= 4 if small else 1
    return match_workload(
        (2, size, size, 4, dim), radius, "float32" if small else "float16", one_pixel
    )


# fmt: off
CASES = [
    Case("M1", "2x384x384, 4x32 float16, radius 1", lambda small: _workload(384, 32, 1, small),
         "MatchAttention 2.06 / 38.6"),
    Case("M1h", "M1 with every center at one pixel",
         lambda small: _workload(384, 32, 1, small, one_pixel=True)),
    Case("M2", "2x96x96, 4x80 float16, radius 2", lambda small: _workload(96, 80, 2, small),
         "MatchAttention 0.62 / 10.7"),
]
# fmt: on
