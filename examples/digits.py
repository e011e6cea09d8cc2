"""Trains a two-level point network on packed clouds: handwritten digits, a point per inked pixel.

The data ships with scikit-learn: E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten
Digits", UCI Machine Learning Repository, 1998.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxknn
from examples.training import Training, adam

WIDTH, HEADS, NEIGHBORS, SAMPLES = 48, 3, 8, 8
ROOM = 36  # points for each cloud of a batch, on average; a digit has 16 to 42, and 33 on average
TRAINING_DIGITS = 1300


def pack(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All clouds in one array of `(row, column, ink)`, and each point's cloud; -1 is padding."""
    cloud, row, column = np.nonzero(images)
    points = np.stack([row / 2 - 1.75, column / 2 - 1.75, images[cloud, row, column] / 8 - 1], -1)
    spare = ROOM * len(images) - len(cloud)
    return np.pad(points, [(0, spare), (0, 0)]), np.pad(cloud, (0, spare), constant_values=-1)


class Block(nnx.Module):
    def __init__(self, implementation: Any, rngs: nnx.Rngs) -> None:
        self.attention = jaxknn.nnx.KNNAttention(
            HEADS, WIDTH, implementation=implementation, rngs=rngs
        )
        self.bias = nnx.Linear(2, HEADS, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up, self.down = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2))

    def __call__(
        self, x: jax.Array, seen: jax.Array, indices: jax.Array, offsets: jax.Array
    ) -> jax.Array:
        x += self.attention(x, indices, inputs_kv=seen, bias=self.bias(offsets))
        return x + self.down(jax.nn.relu(self.up(self.norm(x))))


class Classifier(nnx.Module):
    def __init__(self, implementation: Any, rngs: nnx.Rngs) -> None:
        self.implementation = implementation
        self.embed = nnx.Linear(3, WIDTH, rngs=rngs)
        self.fine, self.pool, self.coarse = (Block(implementation, rngs) for _ in range(3))
        self.head = nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, points: jax.Array, clouds: jax.Array) -> jax.Array:
        xy, count = points[:, :2], len(points) // ROOM
        sample_clouds = jnp.arange(count).repeat(SAMPLES)
        samples = jaxknn.farthest_point_sample(
            xy,
            count * SAMPLES,
            segment_ids=clouds,
            sample_segment_ids=sample_clouds,
            implementation=self.implementation,
        )
        fine, coarse = (xy, clouds), (xy[samples], sample_clouds)

        def neighbors(queries: Any, keys: Any) -> tuple[jax.Array, jax.Array]:
            indices = jaxknn.knn(
                keys[0],
                NEIGHBORS,
                queries=queries[0],
                segment_ids=keys[1],
                query_segment_ids=queries[1],
                implementation=self.implementation,
            ).indices
            return indices, keys[0][indices] - queries[0][:, None]

        x = jnp.sin(2 * self.embed(points))
        x = self.fine(x, x, *neighbors(fine, fine))
        x = self.pool(x[samples], x, *neighbors(coarse, fine))
        x = self.coarse(x, x, *neighbors(coarse, coarse))
        return self.head(x.reshape(count, SAMPLES, WIDTH).mean(1))


def batches(count: int) -> Iterator[tuple[np.ndarray, ...]]:
    digits, random = load_digits(), np.random.default_rng(0)
    while True:
        chosen = random.integers(TRAINING_DIGITS, size=count)
        points, clouds = pack(digits.images[chosen])
        # Each cloud is stretched and moved a little.
        stretch, shift = random.normal(0, 0.08, (2, count, 1, 2))[:, clouds, 0]
        points[:, :2] += stretch * points[:, :2] + 2 * shift
        yield points, clouds, digits.target[chosen]


def training(steps: int, implementation: Any = None) -> Training:
    graph, parameters = nnx.split(Classifier(implementation, nnx.Rngs(0)))

    def loss(parameters: Any, points: jax.Array, clouds: jax.Array, labels: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, parameters)(points, clouds)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    count = 64 if jax.default_backend() == "cpu" else 512
    return Training(loss, parameters, adam(0.004, steps), batches(count))


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--picture", default="digits.png")
    options = parser.parse_args(arguments)
    print(f"On the {jaxknn.backend()} backend")
    model = Classifier(None, nnx.Rngs(0))
    nnx.update(model, training(options.steps).run(options.steps))

    digits = load_digits()
    (known, images), (names, labels) = (
        np.split(x, [TRAINING_DIGITS]) for x in (digits.images, digits.target)
    )
    means = np.stack([known[names == digit].mean(0) for digit in range(10)])
    points, clouds = pack(images)
    guesses = {
        "nearest mean image": np.square(images[:, None] - means).sum((2, 3)).argmin(-1),
        "model": np.asarray(
            nnx.jit(Classifier.__call__)(model, *jax.device_put((points, clouds)))
        ).argmax(-1),
    }
    accuracies = {name: float((guess == labels).mean()) for name, guess in guesses.items()}
    print(f"Accuracy on {len(labels)} held-out digits:")
    for name, accuracy in accuracies.items():
        print(f"  {name:20}{accuracy:.1%}")

    figure = Figure(figsize=(12, 5), layout="constrained")
    for i, axes in enumerate(figure.subplots(3, 10).flat):
        row, column, ink = points[clouds == i].T
        right = guesses["model"][i] == labels[i]
        axes.scatter(column, -row, 40 * (ink + 1), "black" if right else "red")
        axes.set(title=guesses["model"][i], xlim=(-2, 2), ylim=(-2, 2), xticks=[], yticks=[])
    figure.suptitle("Held-out clouds and the model's answers, wrong ones in red")
    figure.savefig(options.picture, dpi=110)
    print(f"Wrote {options.picture}")
    return accuracies


if __name__ == "__main__":
    main()
