"""Trains a small KNN attention network to remove range noise from a real scan."""

import argparse
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.colors import LightSource
from matplotlib.figure import Figure

import jaxknn
from examples import motorcycle
from examples.training import Training, adam

NOISE = 0.004  # metres along each point's ray, and the network's unit of length
NEIGHBORS, LAYERS, HEADS, DIM = 24, 3, 4, 8
WIDTH = HEADS * DIM
CPU_CROP = ((185, 320), (315, 480))  # the engine, as the first and last (row, column)


class Cloud(NamedTuple):
    ranges: jax.Array  # [points], noisy
    table: jaxknn.Table
    geometry: jax.Array  # [points, neighbors, 4]: where each neighbor lies


def describe(points: jax.Array) -> Cloud:
    indices = jaxknn.knn(points, NEIGHBORS).indices
    ranges = jnp.linalg.norm(points, axis=-1)
    along = ranges[indices] - ranges[:, None]
    across = jnp.square(points[indices] - points[:, None]).sum(-1) - along**2
    geometry = jnp.stack(
        [along, jnp.abs(along), jnp.log1p(along**2), jnp.log1p(jnp.abs(across))], -1
    )
    return Cloud(ranges, jaxknn.Table(indices, len(points)), geometry)


def initial_layer(key: jax.Array) -> dict[str, jax.Array]:
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "bias": (4, HEADS), "mix": (2 * WIDTH, WIDTH)}
    keys = jax.random.split(key, len(shapes))
    layer = {
        name: jax.random.normal(key, shape) * shape[0] ** -0.5
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    return layer | {"offset": jnp.zeros(WIDTH), "step": jnp.zeros(WIDTH)}


def network(
    layers: list[dict[str, jax.Array]], cloud: Cloud, implementation: Any = None
) -> jax.Array:
    """Each layer looks at a point's neighbors, and then moves the point along its ray."""
    ranges = cloud.ranges
    hidden = jnp.zeros((len(ranges), WIDTH))
    for layer in layers:
        query, key, value = jnp.unstack((hidden @ layer["qkv"]).reshape(-1, 3, HEADS, DIM), axis=1)
        # One channel of each head carries the range, and comes back as a shift from the own one.
        value = value.at[..., 0].set(ranges[:, None])
        bias = (cloud.geometry[..., None] * layer["bias"]).sum(-2)
        seen = jaxknn.knn_attention(
            query, key, value, cloud.table, bias=bias, implementation=implementation
        )
        seen = seen.at[..., 0].add(-ranges[:, None]).reshape(-1, WIDTH)
        hidden += jax.nn.gelu(jnp.hstack([hidden, seen]) @ layer["mix"] + layer["offset"])
        ranges += (hidden * layer["step"]).sum(-1)
    return ranges


def noisy_scan() -> tuple[np.ndarray, ...]:
    """The points and their pixels, their true and noisy ranges, and which are held out."""
    points, pixels = motorcycle.points()
    if jax.default_backend() == "cpu":
        inside = ((pixels >= CPU_CROP[0]) & (pixels < CPU_CROP[1])).all(-1)
        points, pixels = points[inside], pixels[inside]
    truth = np.linalg.norm(points, axis=-1) / NOISE
    noisy = truth + np.random.default_rng(0).standard_normal(len(points), np.float32)
    points = points / NOISE * (noisy / truth)[:, None]
    left, right = np.quantile(pixels[:, 1], [0.55, 0.8])
    held_out = (pixels[:, 1] >= left) & (pixels[:, 1] < right)
    # Attention is fastest when near points are near in memory too.
    order = np.asarray(jax.jit(jaxknn.morton_order)(points))
    return tuple(x[order] for x in (points, pixels, truth, noisy, held_out))


def training(steps: int, implementation: Any = None) -> Training:
    def loss(layers: Any, cloud: Cloud, truth: jax.Array, used: jax.Array) -> jax.Array:
        return jnp.square(network(layers, cloud, implementation) - truth).mean(where=used)

    points, _, truth, _, held_out = noisy_scan()
    batch = jax.jit(describe)(points), jnp.asarray(truth), jnp.asarray(~held_out)
    layers = [initial_layer(key) for key in jax.random.split(jax.random.key(0), LAYERS)]
    return Training(loss, layers, adam(0.02, steps), itertools.repeat(batch))


def draw(path: str, pixels: np.ndarray, panels: dict[str, Any], held_out: np.ndarray) -> None:
    rows, columns = (pixels - pixels.min(0)).T
    figure = Figure(figsize=(12, 9), layout="constrained")
    for axes, (title, ranges) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        surface = np.full((rows.max() + 1, columns.max() + 1), np.nan)
        surface[rows, columns] = -np.asarray(ranges)
        axes.imshow(LightSource().hillshade(surface), cmap="gray")
        axes.axvspan(columns[held_out].min(), columns[held_out].max(), fill=False, color="orange")
        axes.set_title(title)
        axes.set_axis_off()
    figure.suptitle("Middlebury motorcycle. The framed strip is held out from training.")
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--picture", default="denoised.png")
    options = parser.parse_args(arguments)

    points, pixels, truth, noisy, held_out = noisy_scan()
    print(f"{len(points):,} points, on the {jaxknn.backend()} backend")
    layers = training(options.steps).run(options.steps)
    cloud = jax.jit(describe)(points)
    estimates = {
        "noisy": noisy,
        "mean of neighbors": noisy[cloud.table.indices].mean(-1),
        "model": np.asarray(jax.jit(network)(layers, cloud)),
    }
    errors = {
        name: 1e3 * NOISE * float(np.sqrt(np.square(ranges - truth)[held_out].mean()))
        for name, ranges in estimates.items()
    }
    print(f"Root mean square error on {held_out.sum():,} held-out points:")
    for name, error in errors.items():
        print(f"  {name:18}{error:.2f} mm")
    panels = {f"{name}: {errors[name]:.2f} mm": ranges for name, ranges in estimates.items()}
    draw(options.picture, pixels, panels | {"truth": truth}, held_out)
    print(f"Wrote {options.picture}")
    return errors


if __name__ == "__main__":
    main()
