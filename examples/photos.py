"""Trains a small network of dilated neighborhood attention to denoise photographs.

They ship with scikit-image. The held-out one is NASA's portrait of the astronaut Eileen Collins.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter
from skimage import data

import jaxknn
from examples.training import Training, adam

NOISE, WIDTH, HEADS, CROP = 0.1, 32, 2, 32


class Block(nnx.Module):
    def __init__(self, dilation: int, implementation: Any, rngs: nnx.Rngs) -> None:
        self.attention = jaxknn.nnx.NeighborhoodAttention(
            HEADS,
            WIDTH,
            window=jaxknn.Window((5, 5), dilation=dilation),
            use_position_bias=True,
            implementation=implementation,
            rngs=rngs,
        )
        self.up, self.down = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2))

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(x)
        return x + self.down(jax.nn.relu(self.up(x)))


class Denoiser(nnx.Module):
    def __init__(self, implementation: Any, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Conv(3, WIDTH, (3, 3), padding="REFLECT", rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(n, implementation, rngs) for n in (1, 2, 1)))
        self.head = nnx.Linear(WIDTH, 3, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, noisy: jax.Array) -> jax.Array:
        return noisy + NOISE * self.head(self.blocks(self.embed(4 * noisy - 2)))


def crops(count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    photos = data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]
    random = np.random.default_rng(0)

    def crop(photo: np.ndarray) -> np.ndarray:
        top, left = random.integers(np.subtract(photo.shape[:2], CROP))
        return photo[top : top + CROP, left : left + CROP, random.permutation(3)]

    while True:
        clean = np.stack([crop(photos[i % len(photos)]) for i in range(count)]) / np.float32(255)
        yield clean + NOISE * random.standard_normal(clean.shape, np.float32), clean


def training(steps: int, implementation: Any = None) -> Training:
    graph, parameters = nnx.split(Denoiser(implementation, nnx.Rngs(0)))

    def loss(parameters: Any, noisy: jax.Array, clean: jax.Array) -> jax.Array:
        return jnp.square((nnx.merge(graph, parameters)(noisy) - clean) / NOISE).mean()

    count = 8 if jax.default_backend() == "cpu" else 256
    return Training(loss, parameters, adam(0.006, steps), crops(count))


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--picture", default="photos.png")
    options = parser.parse_args(arguments)
    print(f"On the {jaxknn.backend()} backend")
    model = Denoiser(None, nnx.Rngs(0))
    nnx.update(model, training(options.steps).run(options.steps))

    clean = data.astronaut() / np.float32(255)
    noisy = clean + NOISE * np.random.default_rng(1).standard_normal(clean.shape, np.float32)

    def decibels(image: np.ndarray) -> float:
        return float(-10 * np.log10(np.square(image.clip(0, 1) - clean).mean()))

    blurs = (gaussian_filter(noisy, (width, width, 0)) for width in np.arange(0.5, 2, 0.1))
    images = {
        "noisy": noisy,
        "best Gaussian blur": max(blurs, key=decibels),
        "model": np.asarray(nnx.jit(Denoiser.__call__)(model, noisy)),
    }
    scores = {name: decibels(image) for name, image in images.items()}
    print("Peak signal-to-noise ratio on the held-out photograph:")
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    for axes, (name, image) in zip(figure.subplots(1, 3), images.items(), strict=True):
        print(f"  {name:20}{scores[name]:.2f} dB")
        axes.imshow(image[:256, 96:352].clip(0, 1))
        axes.set_title(f"{name}: {scores[name]:.2f} dB")
        axes.set_axis_off()
    figure.savefig(options.picture, dpi=110)
    print(f"Wrote {options.picture}")
    return scores


if __name__ == "__main__":
    main()
