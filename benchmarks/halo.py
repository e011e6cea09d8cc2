"""Times one of eight shards of a weather grid beside the whole, on one device.

A copy stands in for each transfer, so this measures a device's work and not the network.
"""

import functools
from typing import Any
from unittest import mock

import jax

import jaxknn
from benchmarks import measure
from benchmarks.case import features

WINDOW = jaxknn.Window((5, 7, 7), periodic=(False, False, True))
SPLITS = {"whole": {}, "longitude": {2: 8}, "latitude": {1: 8}, "both": {1: 2, 2: 4}}


def _attend(shards: dict[int, int], x: dict[str, jax.Array], index: jax.Array) -> jax.Array:
    with mock.patch.multiple(
        jax.lax,
        axis_size=lambda name: shards[int(name)],
        axis_index=lambda name: index,
        ppermute=lambda halo, *_: jax.lax.optimization_barrier(halo),
    ):
        names = [str(axis) if axis in shards else None for axis in range(3)]
        return jaxknn.neighborhood_attention(
            x["query"], x["key"], x["value"], WINDOW, axis_name=names
        )


def main() -> None:
    grid = (8, 720, 1440) if measure.on_gpu() else (8, 64, 128)
    whole: list[float] = []
    for name, shards in SPLITS.items():
        own = [length // shards.get(axis, 1) for axis, length in enumerate(grid)]
        inputs, attend = features((1, *own, 4, 64), "bfloat16"), functools.partial(_attend, shards)
        passes: list[Any] = [
            (attend, inputs, 1),
            (measure.with_backward(attend), inputs, 1, inputs["query"]),
        ]
        times = [
            measure.milliseconds(jax.jit(function), *given, gpu_runs=1)
            for function, *given in passes
        ]
        whole = whole or times
        ratios = " / ".join(f"{8 * a / b:.2f}" for a, b in zip(times, whole, strict=True))
        print(
            f"{name}: {times[0]:.2f} / {times[1]:.2f} ms",
            f"{ratios} times an eighth" * bool(shards),
        )


if __name__ == "__main__":
    main()
