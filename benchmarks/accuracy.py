"""Prints the errors of bfloat16 gradients beside plain JAX's, and on a GPU beside cuDNN's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from benchmarks import measure

SHAPE, SIZE = (1, 1024, 2, 128), 512


def _dense(*features: jax.Array, implementation: Any = "xla") -> jax.Array:
    options: Any = {"is_causal": True, "local_window_size": (SIZE - 1, 0)}
    return jax.nn.dot_product_attention(*features, **options, implementation=implementation)


def _gradients(function: Callable[..., jax.Array], arrays: list[Any]) -> list[np.ndarray]:
    *features, cotangent = arrays
    return [np.asarray(x, np.float64) for x in jax.vjp(function, *features)[1](cotangent)]


def main() -> None:
    window = jaxknn.Window((SIZE,), causal=True)
    functions: dict[str, Callable[..., jax.Array]] = {
        "jaxknn, window": functools.partial(jaxknn.neighborhood_attention, window=window),
        "jaxknn, table": functools.partial(
            jaxknn.knn_attention, indices=window.indices(SHAPE[1:2])
        ),
        "plain JAX": _dense,
    }
    if measure.on_gpu():
        functions["cuDNN"] = functools.partial(_dense, implementation="cudnn")
    print("| mean | implementation | dq | dk | dv |")
    for mean in 0, 4:
        random = np.random.default_rng(0)
        arrays = [jnp.asarray(random.normal(x, 1, SHAPE), jnp.bfloat16) for x in (0, mean, mean, 0)]
        with jax.default_matmul_precision("highest"):
            exact = _gradients(_dense, [x.astype(jnp.float32) for x in arrays])
        for name, function in functions.items():
            pairs = zip(_gradients(function, arrays), exact, strict=True)
            errors = (f"{np.linalg.norm(x - y) / np.linalg.norm(y):.2%}" for x, y in pairs)
            print(f"| {mean} | {name} | {' | '.join(errors)} |")


if __name__ == "__main__":
    main()
