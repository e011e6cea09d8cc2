"""Refines a coarse disparity map through the gradient of `match_attention` in its centers."""

import argparse
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from skimage.data import stereo_motorcycle  # credited in motorcycle.py

import jaxknn
from examples.training import Training, adam

SHRINK = 4  # the coarse map comes from images this many times smaller
MAX_DISPARITY = 64
SHARPNESS, SMOOTHNESS = 1.0, 0.02


def blur(x: jax.Array, size: int) -> jax.Array:
    """The mean over a square, on the first two axes."""
    for axis in range(2):
        padding = [(size // 2,) * 2 if a == axis else (0, 0) for a in range(x.ndim)]
        window = [size if a == axis else 1 for a in range(x.ndim)]
        x = jax.lax.reduce_window(jnp.pad(x, padding, "edge"), 0.0, jax.lax.add, window) / size
    return x


def describe(image: jax.Array) -> jax.Array:
    """`[rows, cols, 8]`: how much brighter each of a pixel's eight neighbors is, squashed."""
    gray = image.mean(-1)
    steps = [(y, x) for y in (-1, 0, 1) for x in (-2, 0, 2) if y or x]
    return jnp.tanh(jnp.stack([jnp.roll(gray, step, (0, 1)) - gray for step in steps], -1) / 8)


@jax.jit
def coarse_disparity(left: jax.Array, right: jax.Array) -> jax.Array:
    """Block matching in whole pixels of the small images."""
    small = (left.shape[0] // SHRINK, left.shape[1] // SHRINK, 3)
    first, second = (describe(jax.image.resize(x, small, "linear")) for x in (left, right))
    shifts = range(MAX_DISPARITY // SHRINK + 1)
    costs = jnp.stack([jnp.abs(first - jnp.roll(second, n, 1)).sum(-1) for n in shifts], -1)
    return jax.image.resize(SHRINK * 1.0 * blur(costs, 5).argmin(-1), left.shape[:2], "nearest")


def training(steps: int, implementation: Any = None) -> Training:
    def cost(disparity: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        """How far each pixel's description is from what it sees at its match, plus roughness."""
        rows, columns = jnp.indices(disparity.shape)
        centers = jnp.stack([rows, columns - disparity], -1)[:, :, None]
        query, key = left[:, :, None], right[:, :, None]
        total = SMOOTHNESS * sum(jnp.hypot(jnp.diff(disparity, axis=a), 0.1).sum() for a in (0, 1))
        # Radius 1 lets a pixel find its match from a little further away; radius 0 pins it down.
        for radius in ((0, 0), (0, 1)):
            seen = jaxknn.match_attention(
                query, key, key, centers, radius, scale=SHARPNESS, implementation=implementation
            )
            total += jnp.abs(seen - query).mean(-1).sum()
        return jnp.divide(total, disparity.size)

    # Pooling the gradient moves whole patches, which single pixels could not agree on. One
    # blur alone would flip the sign of some patterns.
    pool = optax.stateless(lambda gradient, _: blur(blur(gradient, 5), 5) * gradient.size)
    left, right = (jnp.asarray(image, jnp.float32) for image in stereo_motorcycle()[:2])
    batches = itertools.repeat((describe(left), describe(right)))
    return Training(
        cost, coarse_disparity(left, right), optax.chain(pool, adam(0.15, steps)), batches
    )


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--picture", default="stereo.png")
    options = parser.parse_args(arguments)

    truth, refinement = stereo_motorcycle()[2], training(options.steps)
    print(f"{truth.size:,} pixels, on the {jaxknn.backend()} backend")
    maps = {"coarse": refinement.parameters}
    maps["coarse, blurred"] = blur(maps["coarse"], 9)
    maps["refined"] = refinement.run(options.steps)

    print("Error against the ground truth, in pixels:")
    figure = Figure(figsize=(12, 9), layout="constrained")
    medians = {}
    for axes, (name, found) in zip(
        figure.subplots(2, 2).flat, (maps | {"truth": truth}).items(), strict=True
    ):
        if name in maps:
            errors = np.abs(found - truth)[np.isfinite(truth)]
            medians[name] = float(np.median(errors))
            name += f": median {medians[name]:.2f}, mean {errors.mean():.2f}"
            name += f", {(errors > 1).mean():.0%} above 1"
            print(" ", name)
        axes.imshow(found, vmin=0, vmax=MAX_DISPARITY)
        axes.set_title(name)
        axes.set_axis_off()
    figure.suptitle("Middlebury motorcycle: disparity, and its error in pixels")
    figure.savefig(options.picture, dpi=110)
    print(f"Wrote {options.picture}")
    return medians


if __name__ == "__main__":
    main()
