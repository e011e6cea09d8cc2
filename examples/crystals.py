"""Trains an interatomic potential for copper-nickel alloys, and then runs a simulation with it.

The energies, forces and stresses to learn come from ASE's effective medium theory (EMT). That is a
simple model, not a measurement or a quantum calculation. Units are eV and angstroms.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ase.build
import ase.units
import jax
import jax.numpy as jnp
import numpy as np
from ase.calculators.emt import EMT
from matplotlib.figure import Figure

import jaxknn
from examples.training import Training, adam

ELEMENTS, CUTOFF, MOST_NEIGHBORS, WIDTH = ("Cu", "Ni"), 5.0, 72, 16
WEIGHTS = {"energy": 3.0, "forces": 1.0, "stress": 10.0}  # of each error in the loss
FEMTOSECONDS = 2.0  # of a step of the simulation


class Crystal(NamedTuple):
    positions: Any
    cell: Any
    kinds: Any  # [atoms, elements], one-hot


Energy = Callable[[Any, Crystal, jaxknn.PeriodicNeighbors], jax.Array]  # of the parameters too


def alloy(random: np.random.Generator, repeats: int, disorder: float) -> tuple[Any, Crystal]:
    """Slanted face-centered cells, which are smaller than the cutoff, strained and shaken."""
    atoms = ase.build.bulk("Cu", a=3.55).repeat(repeats)
    kinds = (random.random(len(atoms)) < random.random()).astype(int)
    atoms.symbols = [ELEMENTS[kind] for kind in kinds]
    strain = random.normal(0, 0.03, (3, 3)) + random.normal(0, 0.015) * np.eye(3)
    atoms.set_cell(atoms.cell @ (np.eye(3) + disorder * strain), scale_atoms=True)
    atoms.rattle(0.1 * disorder, rng=random)
    arrays = atoms.positions, atoms.cell.array, np.eye(len(ELEMENTS))[kinds]
    return atoms, Crystal(*(x.astype(np.float32) for x in arrays))


@functools.cache
def labelled(seed: int, count: int) -> tuple[Crystal, dict[str, np.ndarray]]:
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        atoms, crystal = alloy(random, 2, random.random())
        atoms.calc = EMT()
        labels = (
            atoms.get_potential_energy() / len(atoms),
            atoms.get_forces(),
            atoms.get_stress(False),
        )
        found.append((crystal, dict(zip(WEIGHTS, labels, strict=True))))
    return jax.tree.map(lambda *x: np.stack(x).astype(np.float32), *found)


def smooth_basis(distance: jax.Array) -> jax.Array:
    """Bumps that reach 0 at the cutoff, with their slopes."""
    envelope = (1 + jnp.cos(jnp.pi * jnp.minimum(distance / CUTOFF, 1))) / 2
    return envelope * jnp.exp(-3 * jnp.square(distance - jnp.linspace(1.6, 4.8, 9)))


def network(weights: Any, crystal: Crystal, near: Any, implementation: Any = None) -> jax.Array:
    """Each atom sums a message from every image, and a small network makes an energy of that."""

    def message(own: jax.Array, other: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.einsum("a,b,r,abrw->w", own, other, smooth_basis(distance), weights["pair"])

    kinds, options = crystal.kinds, {"pair": near.distances, "implementation": implementation}
    density = jaxknn.pair_reduce(message, kinds, kinds, near.indices, reduce="sum", **options)
    hidden = jax.nn.silu(density + kinds @ weights["own"])
    return (hidden @ weights["out"] + kinds @ weights["rest"]).sum()


def lennard_jones(weights: jax.Array, crystal: Crystal, near: Any) -> jax.Array:
    """The baseline, which is linear in its ten weights."""
    sixth = (2.5 / jnp.minimum(near.distances, CUTOFF)) ** 6 - (2.5 / CUTOFF) ** 6
    kinds, terms = crystal.kinds, jnp.stack([sixth, sixth**2], -1)
    pairs = jnp.einsum(
        "ia,ijb,ijt,abt->", kinds, kinds[near.indices], terms, weights[2:].reshape(2, 2, 2)
    )
    return pairs + (kinds @ weights[:2]).sum()


def predict(energy: Energy, weights: Any, crystal: Crystal, **options: Any) -> dict[str, jax.Array]:
    """Forces and stress are the energy's derivatives in the positions and in a strain."""

    def strained(positions: jax.Array, strain: jax.Array) -> jax.Array:
        moved = (x + jnp.matmul(x, strain, precision="highest") for x in (positions, crystal.cell))
        near = jaxknn.periodic_neighbors(
            next(moved), next(moved), CUTOFF, MOST_NEIGHBORS, **options
        )
        total = energy(weights, crystal, near)
        return total * jnp.where(near.counts.max() > MOST_NEIGHBORS, jnp.nan, 1)

    total, slopes = jax.value_and_grad(strained, (0, 1))(crystal.positions, jnp.zeros((3, 3)))
    stress = slopes[1] / jnp.abs(jnp.linalg.det(crystal.cell))
    return {"energy": total / len(crystal.kinds), "forces": -slopes[0], "stress": stress}


def residuals(energy: Energy, weights: Any, crystals: Crystal, labels: Any, **options: Any) -> Any:
    """The loss is the sum of their squares."""
    found = jax.vmap(lambda crystal: predict(energy, weights, crystal, **options))(crystals)
    parts = [x * (found[k] - labels[k]).ravel() / labels[k].size ** 0.5 for k, x in WEIGHTS.items()]
    return jnp.concatenate(parts)


def training(steps: int, implementation: Any = None) -> Training:
    data, random = labelled(0, 256), np.random.default_rng(0)
    shapes = {"pair": (2, 2, 9, WIDTH), "own": (2, WIDTH), "out": (WIDTH,), "rest": (2,)}
    weights = {name: random.normal(0, 0.1, shape).astype("f") for name, shape in shapes.items()}
    energy = functools.partial(network, implementation=implementation)

    def loss(weights: Any, crystals: Crystal, labels: Any) -> jax.Array:
        return jnp.square(
            residuals(energy, weights, crystals, labels, implementation=implementation)
        ).sum()

    def batches() -> Iterator[tuple[Any, ...]]:
        while True:
            chosen = random.choice(256, 16 if jaxknn.backend() == "cpu" else 256, False)
            yield jax.tree.map(lambda x, chosen=chosen: x[chosen], data)

    return Training(loss, weights, adam(0.03, steps), batches())


@jax.jit
def fitted_baseline(crystals: Crystal, labels: Any) -> jax.Array:
    """The least of the same loss."""
    errors = functools.partial(residuals, lennard_jones, crystals=crystals, labels=labels)
    return -jnp.linalg.lstsq(jax.jacfwd(errors)(jnp.zeros(10)), errors(jnp.zeros(10)), 1e-6)[0]


def simulate(weights: Any, steps: int, kelvin: float = 800) -> tuple[jax.Array, jax.Array]:
    """An atom's mean potential and kinetic energy, by leapfrog, with a search in each step."""
    random = np.random.default_rng(2)
    atoms, crystal = alloy(random, 4, 0.0)
    masses, dt = atoms.get_masses()[:, None], FEMTOSECONDS * ase.units.fs
    velocities = random.normal(size=(len(atoms), 3)) * np.sqrt(ase.units.kB * kelvin / masses)

    def step(state: Any, _: None) -> Any:
        positions, half = state  # the velocities are half a step behind
        found = predict(network, weights, crystal._replace(positions=positions))
        kick = dt * found["forces"] / masses
        kinetic = (masses * jnp.square(half + kick / 2)).sum() / 2 / len(masses)
        return (positions + dt * (half + kick), half + kick), (found["energy"], kinetic)

    return jax.lax.scan(step, (crystal.positions, velocities.astype("f")), length=steps)[1]


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--picture", default="crystals.png")
    options = parser.parse_args(arguments)

    print(f"256 crystals of 8 atoms, on the {jaxknn.backend()} backend")
    weights, (crystals, labels) = training(options.steps).run(options.steps), labelled(1, 48)
    models: dict[str, tuple[Energy, Any]] = {
        "Lennard-Jones": (lennard_jones, fitted_baseline(*labelled(0, 256))),
        "model": (network, weights),
    }
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    (parity, history), errors = figure.subplots(1, 2), {}
    print("Mean errors on held-out crystals, in meV an atom, meV/A and meV/A^3:")
    for name, model in models.items():
        found = jax.jit(jax.vmap(functools.partial(predict, *model)))(crystals)
        own = {key: 1000 * float(np.abs(found[key] - labels[key]).mean()) for key in WEIGHTS}
        print(f"  {name:15}", *(f"{key} {error:5.1f} " for key, error in own.items()))
        errors[name] = own["forces"]
        parity.plot(
            labels["forces"].ravel(), found["forces"].ravel(), ".", markersize=3, label=name
        )
    parity.set(title="Held-out forces, in eV/A", xlabel="EMT", ylabel="predicted")

    with jax.default_matmul_precision("highest"):
        potential, kinetic = (1000 * (x - x[0]) for x in simulate(weights, 500))
    errors["drift"] = float(jnp.abs(potential + kinetic).max())
    print(
        f"In {len(kinetic) * FEMTOSECONDS:g} fs, 64 atoms trade {jnp.ptp(kinetic):.0f} meV each, "
        f"and their total energy strays by {errors['drift']:.2f} meV."
    )
    for name, x in {
        "potential": potential,
        "kinetic": kinetic,
        "total": potential + kinetic,
    }.items():
        history.plot(FEMTOSECONDS * np.arange(len(x)), x, label=name)
    history.set(title="A simulation's energies", xlabel="fs", ylabel="change, in meV an atom")
    parity.legend()
    history.legend()
    figure.savefig(options.picture, dpi=110)
    print(f"Wrote {options.picture}")
    return errors


if __name__ == "__main__":
    main()
