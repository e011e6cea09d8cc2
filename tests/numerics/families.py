"""Each kernel family as a function of flat features, with the dense mask that it stands for."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from backends import (
    CPU,
    CUDA,
    HOPPER,
    LARGE_BLOCK_KERNEL,
    LARGE_WINDOW_KERNEL,
    REFERENCE,
    STEPS,
    Backend,
)

import jaxknn
from jaxknn import Window


@dataclasses.dataclass(frozen=True)
class Family:
    attend: Callable  # (inputs, implementation) -> output, all of `[tokens, heads, dim]`
    sees: np.ndarray  # [queries, keys]
    reads: np.ndarray | None = None  # if that is more

    def results(self, x, implementation):
        """The output and the inputs' gradients. The `cotangent` is among the arguments."""
        inputs = {name: x[name] for name in x.keys() - {"cotangent"}}
        output, pullback = jax.vjp(lambda x: self.attend(x, implementation), inputs)
        return pullback(x["cotangent"])[0] | {"output": output}

    def exact(self, x):
        """The same from dense matrices in float64, for the features alone."""
        names = "query", "key", "value", "cotangent"
        query, key, value, cotangent = (x[k].astype(np.float64).swapaxes(0, 1) for k in names)
        scale = float(x.get("scale", query.shape[-1] ** -0.5))
        logits = np.where(self.sees, scale * (query @ key.mT), -np.inf)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        d_weights = cotangent @ value.mT
        d_logits = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        found = {
            "output": weights @ value,
            "query": scale * d_logits @ key,
            "key": scale * d_logits.mT @ query,
            "value": weights.mT @ cotangent,
        }
        return {name: y.swapaxes(0, 1) for name, y in found.items()}


def _band(tokens, size):
    behind = np.subtract.outer(np.arange(tokens), np.arange(tokens))
    return (behind >= 0) & (behind < size)


def _square(grid, size):
    before = (size - 1) // 2
    lines = [np.clip(np.arange(n) - before, 0, n - size)[:, None] - np.arange(n) for n in grid]
    return np.kron(*((x <= 0) & (x > -size) for x in lines))


def table(tokens, size, tiled=False, slots=None):
    places = np.arange(slots or size)
    indices = np.where(places < size, np.arange(tokens)[:, None] - places, -1)

    def attend(x, implementation):
        given = jaxknn.Table(indices, tokens).tiled() if tiled else indices
        return jaxknn.knn_attention(**x, indices=given, implementation=implementation)

    return Family(attend, _band(tokens, size))


def grouped(queries, size, group):
    """Each of a query's heads is a token of the family."""
    indices = np.arange(queries)[:, None] * size // 2 + np.arange(size)

    def attend(x, implementation):
        heads, dim = x["query"].shape[1:]
        query = x["query"].reshape(queries, group, heads, dim).swapaxes(1, 2)
        x = x | {"query": query.reshape(queries, -1, dim)}
        output = jaxknn.knn_attention(**x, indices=indices, implementation=implementation)
        return output.reshape(query.shape).swapaxes(1, 2).reshape(-1, heads, dim)

    sees = (indices[..., None] == np.arange(indices.max() + 1)).any(1)
    return Family(attend, sees.repeat(group, 0))


def blocks(tokens, size, count):
    """Causal. A block of queries lists the key block of its first query, and those before."""
    indices = (np.arange(0, tokens, size[0]) // size[1])[:, None, None] - np.arange(count)

    def attend(x, implementation):
        options = {"causal": True, "implementation": implementation}
        return jaxknn.block_attention(**x, indices=indices, block_size=size, **options)

    places = np.arange(tokens)
    listed = (indices[places // size[0]] == (places // size[1])[:, None]).any(-1)
    return Family(attend, listed & _band(tokens, tokens))


def edges(tokens, size):
    receivers, senders = np.nonzero(_band(tokens, size))

    def attend(x, implementation):
        found = jaxknn.Edges(senders, receivers, tokens)
        return jaxknn.edge_attention(**x, edges=found, implementation=implementation)

    return Family(attend, _band(tokens, size))


def line(tokens, size, extras=0):
    """Any extra keys come last."""

    def attend(x, implementation):
        if extras:
            x = x | {f"extra_{name}": x[name][tokens:] for name in ("key", "value")}
            x |= {name: x[name][:tokens] for name in ("key", "value")}
        window = Window((size,), causal=True)
        return jaxknn.neighborhood_attention(**x, window=window, implementation=implementation)

    return Family(attend, np.hstack([_band(tokens, size), np.ones((tokens, extras), bool)]))


def _on_grid(grid, size, function):
    def attend(x, implementation):
        images = {k: y.reshape(*grid, *y.shape[1:]) if y.ndim else y for k, y in x.items()}
        return function(**images, implementation=implementation).reshape(x["value"].shape)

    return Family(attend, _square(grid, size))


def image(grid, size):
    return _on_grid(grid, size, lambda **x: jaxknn.neighborhood_attention(**x, window=(size, size)))


def match(grid, radius):
    """At its own pixel. It also reads the next row and column, to which it gives no weight."""
    centers = np.moveaxis(np.indices(grid, np.float32), 0, -1)[:, :, None]

    def attend(**x):
        return jaxknn.match_attention(**x, centers=centers, radius=radius, metric="dot")

    family = _on_grid(grid, 2 * radius + 1, attend)
    return dataclasses.replace(family, reads=_square(grid, 2 * radius + 2))


@dataclasses.dataclass(frozen=True)
class Route:
    family: Family
    backend: Backend
    kernel: str | None
    dim: int

    def run(self, inputs):
        if self.kernel is None:
            return self.backend.run(self.family.results, inputs)
        return self.backend.run_on([self.kernel], self.family.results, inputs)

    def features(self, dtype, mean=0, heads=1):
        random, (queries, keys) = np.random.default_rng(0), self.family.sees.shape
        shapes = {"query": (0, queries), "key": (mean, keys), "value": (mean, keys)}
        shapes["cotangent"] = shapes["query"]
        return {
            name: random.normal(center, 1, (tokens, heads, self.dim)).astype(jnp.dtype(dtype))
            for name, (center, tokens) in shapes.items()
        }


# Rows of 150 links are long enough to be split, and `window_sm90` has other code past dim 128.
ROUTES = {
    "reference": Route(line(90, 20, extras=3), REFERENCE, None, 16),
    "steps": Route(line(90, 20, extras=3), STEPS, None, 16),
    "cpu-table": Route(table(90, 20), CPU, "gather", 32),
    "cpu-edges": Route(edges(190, 150), CPU, "gather", 24),
    "cpu-blocks": Route(blocks(90, (4, 8), 3), CPU, "gather", 32),
    "cpu-wide_blocks": Route(blocks(90, (20, 40), 2), CPU, "blocks", 32),
    "cpu-grouped_heads": Route(grouped(6, 16, 9), CPU, "grouped_heads", 24),
    "cpu-line": Route(line(190, 70), CPU, "window", 64),
    "cpu-image": Route(image((11, 13), 5), CPU, "window", 16),
    "cpu-extra_keys": Route(line(90, 20, extras=3), CPU, None, 32),
    "cpu-match": Route(match((7, 9), 1), CPU, "match", 32),
    "cuda-table": Route(table(90, 20), CUDA, "gather", 32),
    "cuda-wide_table": Route(table(30, 9), CUDA, "gather", 528),
    "cuda-edges": Route(edges(190, 150), CUDA, "gather", 24),
    "cuda-edges_with_terms": Route(edges(190, 150), CUDA, "gather", 80),
    "cuda-tiled": Route(table(90, 20, tiled=True), CUDA, "table_sm80", 32),
    "cuda-blocks": Route(blocks(90, (20, 40), 2), CUDA, "table_sm80", 64),
    "cuda-split_blocks": Route(blocks(50, (8, 16), 17), CUDA, "table_sm80", 16),
    "cuda-narrow_blocks": Route(blocks(30, (1, 2), 9), CUDA, "table_sm80", 136),
    "cuda-wide_heads": Route(grouped(6, 16, 33), CUDA, "table_gemm", 136),
    "cuda-line": Route(line(90, 20), CUDA, "window_sm80", 32),
    "cuda-wide_line": Route(line(50, 9), CUDA, "window_sm80", 264),
    "cuda-image": Route(image((11, 13), 5), CUDA, "window_sm80", 16),
    "cuda-extra_keys": Route(line(90, 20, extras=3), CUDA, "window_sm80", 32),
    "cuda-match": Route(match((7, 9), 1), CUDA, "match", 32),
    "hopper-line": Route(line(500, 128), HOPPER, LARGE_WINDOW_KERNEL, 64),
    "hopper-blocks": Route(blocks(300, (128, 128), 2), HOPPER, LARGE_BLOCK_KERNEL, 64),
    "hopper-tiled": Route(table(150, 40, True, 512), HOPPER, LARGE_BLOCK_KERNEL, 64),
    "hopper-image": Route(image((23, 24), 13), HOPPER, LARGE_WINDOW_KERNEL, 128),
    "hopper-wide_line": Route(line(250, 128), HOPPER, LARGE_WINDOW_KERNEL, 192),
    "hopper-extra_keys": Route(line(250, 128, extras=70), HOPPER, LARGE_WINDOW_KERNEL, 80),
}
