"""Trains a forecast on a latitude-longitude grid whose periodic axis is split over processes.

The fields are synthetic: random waves that a jet stream carries around the globe. The processes
run on this machine's CPU, and find each other on the loopback address.
"""

import argparse
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxknn
from examples.training import Training, adam

LATITUDES, LONGITUDES, HEADS, DIM = 24, 48, 2, 8
WINDOW = jaxknn.Window((3, 7), periodic=(False, True))
BY_LONGITUDE = P(None, None, "longitude")  # of [batch, latitude, longitude]


def fields(seed: int, sharding: NamedSharding) -> Iterator[tuple[jax.Array, ...]]:
    """Batches of today's and tomorrow's field. Every process draws the same, and keeps its part."""
    random, waves = np.random.default_rng(seed), np.arange(1, 7)[:, None, None, None]
    latitude = np.linspace(-1.5, 1.5, LATITUDES)[:, None]
    longitude = np.arange(LONGITUDES) * (2 * np.pi / LONGITUDES)
    while True:
        tilt, phase = random.normal(0, 3, (2, len(waves), 4, 1, 1))
        days = (
            np.sin(
                waves * (longitude - day * 0.3 * np.cos(latitude)) + tilt * latitude + phase
            ).mean(0)
            for day in range(2)
        )
        yield tuple(jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in days)


class Forecast(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(1, HEADS * DIM, rngs=rngs)
        self.latitude = nnx.Param(jax.random.normal(rngs(), (LATITUDES, 1, HEADS * DIM)) / 4)
        self.qkv = nnx.LinearGeneral(HEADS * DIM, (3, HEADS, DIM), rngs=rngs)
        self.position_bias = nnx.Param(jax.random.normal(rngs(), (HEADS, 5, 13)))
        self.head = nnx.LinearGeneral((HEADS, DIM), 1, axis=(-2, -1), rngs=rngs)

    def __call__(self, today: jax.Array) -> jax.Array:
        """On one process's longitudes."""
        hidden = self.embed(today[..., None]) + self.latitude[...]
        query, key, value = jnp.unstack(self.qkv(hidden), axis=-3)
        seen = jaxknn.neighborhood_attention(
            query,
            key,
            value,
            WINDOW,
            position_bias=self.position_bias[...],
            axis_name=(None, "longitude"),
        )
        return today + self.head(seen * jax.nn.sigmoid(query))[..., 0]


def train(steps: int) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("longitude",), (AxisType.Auto,))
    graph, parameters = nnx.split(Forecast(nnx.Rngs(0)))

    @jax.shard_map(mesh=mesh, in_specs=(P(), BY_LONGITUDE, BY_LONGITUDE), out_specs=P())
    def loss(parameters: Any, today: jax.Array, tomorrow: jax.Array) -> jax.Array:
        errors = jnp.square(nnx.merge(graph, parameters)(today) - tomorrow)
        return jax.lax.pmean(errors.mean(), "longitude")

    sharding = NamedSharding(mesh, BY_LONGITUDE)
    parameters = Training(loss, parameters, adam(0.03, steps), fields(0, sharding)).run(steps)
    today, tomorrow = next(fields(1, sharding))
    errors = jnp.square(today - tomorrow).mean(), jax.jit(loss)(parameters, today, tomorrow)
    if jax.process_index() == 0:
        print(f"Mean square error on held-out fields, from {jax.process_count()} processes:")
        print(f"  no change  {errors[0]:.6g}\n  model      {errors[1]:.6g}")


def launch(processes: int, arguments: list[str], seconds: float) -> int:
    """Starts the processes, and ends them all if one fails or the time runs out."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "examples.split_grid", *arguments, f"--port={port}"]
    workers = [subprocess.Popen([*command, f"--index={i}"]) for i in range(processes)]
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            codes = [worker.poll() for worker in workers]
            if any(codes) or None not in codes:
                return int(any(codes))
            time.sleep(0.1)
        print(f"Stopped after {seconds:g} seconds.", file=sys.stderr)
        return 1
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2, choices=(1, 2, 3, 4))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--timeout", type=float, default=3600, help="in seconds")
    for name in ("--index", "--port"):
        parser.add_argument(name, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.index is None:
        sys.exit(launch(options.processes, sys.argv[1:], options.timeout))
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{options.port}"
    jax.distributed.initialize(
        address,
        options.processes,
        options.index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    train(options.steps)


if __name__ == "__main__":
    main()
