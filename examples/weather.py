"""Forecasts next month's sea-surface temperatures with a graph transformer.

The data are the Met Office's OSTIA analysis of the equatorial oceans, from April 2006 to September
2010, as `iris-sample-data` has them: British Crown copyright, under the Open Government Licence.
The last twelve months are held out. In them an El Nino turns into a La Nina.
"""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import iris_sample_data
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from matplotlib.figure import Figure

import jaxknn
from examples.training import Training, adam

HELD_OUT, WIDTH, HEADS, LAYERS = 12, 32, 2, 2
NEAR, FAR, LANDMARKS = 5, 6, 96  # a node's neighbors among all nodes, and among a few


@dataclasses.dataclass(frozen=True)
class Ocean:
    is_sea: np.ndarray  # [latitudes, longitudes]
    places: np.ndarray  # [nodes, 2]: latitude and longitude, in radians
    kelvin: np.ndarray  # [months, nodes]

    @property
    def known(self) -> int:
        return len(self.kelvin) - HELD_OUT

    def climate(self, month: int, target: int) -> np.ndarray:
        """The training years' mean for that season, without the year around the target."""
        years = [m for m in range(month % 12, self.known, 12) if abs(m - target) > 6]
        return self.kelvin[years].mean(0)

    def inputs(self, target: int) -> np.ndarray:
        """`[nodes, 4]`, from the two months before the target."""
        usual = [self.climate(target - back, target) for back in range(3)]
        anomalies = [self.kelvin[target - back] - usual[back] for back in (1, 2)]
        return np.stack([*anomalies, usual[0] - usual[1], usual[1] - usual[2]], -1)

    def baselines(self, target: int) -> dict[str, np.ndarray]:
        last, usual = self.kelvin[target - 1], self.climate(target, target)
        kept = usual + self.inputs(target)[:, 0]
        return {"persistence": last, "climatology": usual, "persistent anomaly": kept}


@functools.cache
def ocean() -> Ocean:
    with h5py.File(Path(iris_sample_data.path, "ostia_monthly.nc")) as file:
        kelvin = file["surface_temperature"][:]
        places = np.meshgrid(file["latitude"][:], file["longitude"][:], indexing="ij")
    is_sea = (kelvin < 1000).all(0)  # land holds 1e20
    return Ocean(is_sea, np.radians(np.stack(places, -1))[is_sea], kelvin[:, is_sea])


def graph(places: np.ndarray) -> tuple[jaxknn.Edges, jax.Array]:
    """Short edges for detail and long ones for the basin, and each edge's step and length."""
    box = np.array([np.inf, 2 * np.pi])  # longitude wraps around
    landmarks = jaxknn.farthest_point_sample(places, LANDMARKS)
    far = landmarks[jaxknn.knn(places[landmarks], FAR, queries=places, box=box).indices]
    senders = np.concatenate([jaxknn.knn(places, NEAR, box=box).indices, far], 1).ravel()
    receivers = np.arange(len(places)).repeat(NEAR + FAR)
    steps = 10 * ((places[senders] - places[receivers] + np.pi) % (2 * np.pi) - np.pi)
    features = jnp.column_stack([steps, jnp.linalg.norm(steps, axis=-1)])
    return jaxknn.Edges(senders, receivers, len(places)), features


class Forecast(nnx.Module):
    def __init__(self, implementation: Any, rngs: nnx.Rngs) -> None:
        options: Any = {"in_pair_features": 3, "implementation": implementation, "rngs": rngs}
        self.embed = nnx.Linear(4, WIDTH, rngs=rngs)
        self.layers = nnx.List(
            jaxknn.nnx.EdgeAttention(HEADS, WIDTH, **options) for _ in range(LAYERS)
        )
        self.mixers = nnx.List(nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(LAYERS))
        self.head = nnx.Linear(WIDTH, 1, kernel_init=jax.nn.initializers.zeros, rngs=rngs)

    def __call__(self, inputs: jax.Array, edges: jaxknn.Edges, steps: jax.Array) -> jax.Array:
        """The change since last month."""
        x = self.embed(inputs)
        for attention, mixer in zip(self.layers, self.mixers, strict=True):
            x += attention(x, edges, inputs_pair=steps)
            x += jnp.tanh(mixer(x)) / 4
        return self.head(x)[..., 0]


def training(steps: int, implementation: Any = None) -> Training:
    data, random = ocean(), np.random.default_rng(0)
    structure, parameters = nnx.split(Forecast(implementation, nnx.Rngs(0)))
    inputs = np.stack([data.inputs(month) for month in range(2, data.known)])
    changes, edges = np.diff(data.kelvin, axis=0)[1 : data.known - 1], graph(data.places)

    def loss(parameters: Any, inputs: jax.Array, changes: jax.Array, edges: Any) -> jax.Array:
        return jnp.square(nnx.merge(structure, parameters)(inputs, *edges) - changes).mean()

    def batches() -> Iterator[tuple[Any, ...]]:
        while True:
            months = random.choice(len(inputs), 4 if jaxknn.backend() == "cpu" else 32, False)
            signs = random.choice(
                np.array([-1, 1], np.float32), (len(months), 1)
            )  # the months are so few
            yield signs[..., None] * inputs[months], signs * changes[months], edges

    return Training(loss, parameters, adam(0.005, steps), batches())


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--picture", default="weather.png")
    options = parser.parse_args(arguments)

    data, model = ocean(), Forecast(None, nnx.Rngs(0))
    print(f"{len(data.places):,} nodes at sea, on the {jaxknn.backend()} backend")
    nnx.update(model, training(options.steps).run(options.steps))
    months = range(data.known, len(data.kelvin))
    forecasts = jax.tree.map(lambda *x: np.stack(x), *map(data.baselines, months))
    inputs = jnp.stack([data.inputs(month) for month in months])
    changes = nnx.jit(Forecast.__call__)(model, inputs, *graph(data.places))
    forecasts["model"], truth = forecasts["persistence"] + changes, data.kelvin[months]

    print("Root mean square error on the held-out year:")
    errors = {name: float(np.sqrt(np.square(x - truth).mean())) for name, x in forecasts.items()}
    for name, error in errors.items():
        print(f"  {name:20}{error:.3f} K")
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    *panels, by_month = figure.subplots(3)
    maps = {"measured change": truth - forecasts["persistence"], "forecast change": changes}
    for axes, (name, kelvin) in zip(panels, maps.items(), strict=True):
        grid = np.full(data.is_sea.shape, np.nan)
        grid[data.is_sea] = kelvin[-1]
        shown = axes.imshow(
            grid[::-1], "RdBu_r", vmin=-2, vmax=2, extent=(0, 360, -5, 5), aspect="auto"
        )
        axes.set(title=f"{name}, August to September 2010", ylabel="latitude", facecolor="gray")
    axes.set_xlabel("longitude")
    figure.colorbar(shown, ax=panels, label="K")
    for name, x in forecasts.items():
        by_month.plot(range(1, HELD_OUT + 1), np.sqrt(np.square(x - truth).mean(1)), label=name)
    by_month.set(xlabel="held-out month", ylabel="error, K")
    by_month.legend(ncols=4)
    figure.suptitle("Sea-surface temperature (Met Office OSTIA)")
    figure.savefig(options.picture, dpi=110)
    print(f"Wrote {options.picture}")
    return errors


if __name__ == "__main__":
    main()
