"""Each recipe of docs/recipes.md beside its paper's formula, and the memory that both take."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from docs import pages

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
BATCH, _GROUPS, _BINS = 2, 4, 8
Array = jax.Array


@dataclasses.dataclass(frozen=True)
class Formulas:
    """All on `[batch, nodes, k, ...]`. A graph has the same edges in each entry."""

    indices: np.ndarray  # [batch, nodes, k], with no empty slot
    offsets: np.ndarray  # [batch, nodes, k, 3]

    def near(self, x: Array) -> Array:
        return x[np.arange(BATCH)[:, None, None], self.indices]

    def senders(self, x: Array) -> Array:
        return x[:, self.indices[0]]

    def transformer_conv(self, q: Array, k: Array, v: Array, pairs: Array, kernel: Array) -> Array:
        own = jnp.tensordot(pairs.reshape(*self.indices.shape, -1), kernel, 1)
        logits = (q[:, :, None] * (self.senders(k) + own)).sum(-1) / q.shape[-1] ** 0.5
        return _attend(logits, self.senders(v) + own)

    def gat(self, x: Array, first: Array, second: Array) -> Array:
        both = jnp.concatenate(jnp.broadcast_arrays(x[:, :, None], self.senders(x)), -1)
        logits = (both * jnp.concatenate([first, second], -1)).sum(-1)
        return _attend(jax.nn.leaky_relu(logits, 0.2), self.senders(x))

    def gatv2(self, left: Array, right: Array, vector: Array) -> Array:
        hidden = jax.nn.leaky_relu(left[:, :, None] + self.senders(right), 0.2)
        return _attend((hidden * vector).sum(-1), self.senders(right))

    def point_transformer(
        self, p: Array, q: Array, k: Array, v: Array, theta: Any, gamma: Any
    ) -> Array:
        delta = _mlp(theta, p[:, :, None] - self.near(p))
        weights = jax.nn.softmax(_mlp(gamma, q[:, :, None] - self.near(k) + delta), 2)
        return (weights[..., np.arange(v.shape[-1]) % _GROUPS] * (self.near(v) + delta)).sum(2)

    def point_transformer_v2(self, p: Array, q: Array, k: Array, v: Array, *networks: Any) -> Array:
        factor, delta = (_mlp(x, self.near(p) - p[:, :, None]) for x in networks[:2])
        logits = _mlp(networks[2], (self.near(k) - q[:, :, None]) * factor + delta)
        weights = jax.nn.softmax(logits, 2).repeat(v.shape[-1] // _GROUPS, -1)
        return (weights * (self.near(v) + delta)).sum(2)

    def edge_conv(self, x: Array, theta: Array, phi: Array) -> Array:
        return jax.nn.relu((self.near(x) - x[:, :, None]) @ theta + x[:, :, None] @ phi).max(2)

    def set_abstraction(self, centers: Array, p: Array, x: Array, weights: Any) -> Array:
        grouped = jnp.concatenate([self.near(p) - centers[:, :, None], self.near(x)], -1)
        return _mlp(weights, grouped).max(2)

    def stratified(self, q: Array, k: Array, v: Array, tables: Any) -> Array:
        rows = [sum(x[a][self.offsets[..., a]] for a in range(3)) for x in tables]
        q, k = q[:, :, None], self.senders(k)
        return _attend((q * (k + rows[0]) + k * rows[1]).sum(-1), self.senders(v) + rows[2])

    def force_loss(self, p: Array, x: Array, weights: Any, true_forces: Array) -> Array:
        def energy(p: Array) -> Array:
            r = jnp.linalg.norm(self.near(p) - p[:, :, None], axis=-1, keepdims=True)
            filters = _mlp(
                weights, jnp.exp(-4 * (r - np.linspace(0, 2, _BINS)[None, None, None]) ** 2)
            )
            cutoff = jnp.where(r < 2, jnp.cos(np.pi * r / 4) ** 2, 0)
            return jnp.tanh((cutoff * filters * self.near(x)).sum(2)).sum()

        return jnp.square(jax.grad(energy)(p) + true_forces).mean()


def _mlp(weights: Any, x: Array) -> Array:
    return jax.nn.silu(x @ weights[0]) @ weights[1]


def _attend(logits: Array, values: Array) -> Array:
    return (jax.nn.softmax(logits, 2)[..., None] * values).sum(2)


def _shapes(nodes: int, k: int, channels: int) -> dict[str, list[Any]]:
    """Of each recipe's float arguments."""
    row, points, flat = (_GROUPS, channels // _GROUPS), (BATCH, nodes, 3), (BATCH, nodes, channels)
    x, square = (BATCH, nodes, *row), (channels, channels)
    position, logit = [(3, channels), square], [square, (channels, _GROUPS)]
    return {
        "transformer_conv": [x, x, x, (BATCH, nodes * k, 3), (3, *row)],
        "gat": [x, row, row],
        "gatv2": [x, x, row],
        "point_transformer": [points, flat, flat, flat, position, logit],
        "point_transformer_v2": [points, flat, flat, flat, position, position, logit],
        "edge_conv": [flat, square, square],
        "set_abstraction": [points, points, flat, [(3 + channels, channels), square]],
        "stratified": [x, x, x, [(3, _BINS, *row)] * 3],
        "force_loss": [points, flat, [(_BINS, channels), square], points],
    }


NAMES = list(_shapes(1, 1, _GROUPS))


def problem(
    name: str, nodes: int, k: int, channels: int
) -> tuple[Any, list[Callable[[Any], Array]]]:
    """The float arguments, and the recipe and the formula as functions of them."""
    random = np.random.default_rng(0)
    shapes = _shapes(nodes, k, channels)[name]
    arguments = jax.tree.map(
        lambda x: random.standard_normal(x, np.float32) / 2,
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )
    steps = random.integers(1, nodes // k, (BATCH, nodes, k)).cumsum(-1)  # no repeat, and no loop
    indices = ((np.arange(nodes)[:, None] + steps) % nodes).astype(np.int32)
    formulas = Formulas(indices, random.integers(0, _BINS, (*indices.shape, 3), np.int32))
    edges = jaxknn.Edges(indices[0].ravel(), np.arange(nodes * k) // k, nodes)
    rest: tuple[Any, ...] = (edges,) if name.startswith(("transformer", "gat")) else (indices,)
    if name == "stratified":
        rest = formulas.offsets.reshape(BATCH, -1, 3), edges
    recipe, formula = pages.run(PAGE)[name], getattr(formulas, name)
    return arguments, [lambda x: recipe(*x, *rest), lambda x: formula(*x)]


def temporary_bytes(name: str) -> list[int]:
    """The recipe's and the formula's."""
    arguments, functions = problem(name, 8192, 16, 128)
    losses = (jax.value_and_grad(lambda x, f=f: jnp.square(f(x)).sum()) for f in functions)
    programs: list[Any] = [jax.jit(loss).lower(arguments).compile() for loss in losses]
    return [program.memory_analysis().temp_size_in_bytes for program in programs]


if __name__ == "__main__":
    print("| recipe | jaxknn, MB | plain, MB |\n| --- | --- | --- |")
    for recipe_name in NAMES:
        figures = (f"{x / 1e6:.0f}" for x in temporary_bytes(recipe_name))
        print(f"| `{recipe_name}` | {' | '.join(figures)} |", flush=True)
