"""Each kind of neighborhood beside its list of pairs, on which plain formulas can be written."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from helpers import random_indices

import jaxknn


@dataclasses.dataclass(frozen=True)
class Listed:
    build: Callable
    keys: np.ndarray  # of the per-pair shape; anything out of range is empty
    queries: np.ndarray
    query_axes: tuple
    key_axes: tuple

    @property
    def places(self):
        """Those of the filled slots, among the flat pairs."""
        ends = zip((self.keys, self.queries), (self.key_axes, self.query_axes), strict=True)
        return np.flatnonzero(np.all([(x >= 0) & (x < np.prod(n)) for x, n in ends], 0))

    def rows(self, x, side):
        """The rows of the filled slots."""
        axes = {"query": self.query_axes, "key": self.key_axes, "pair": self.keys.shape}[side]
        index = {"query": self.queries, "key": self.keys, "pair": np.arange(self.keys.size)}[side]
        return x.reshape(-1, *x.shape[len(axes) :])[index.ravel()[self.places]]

    def reduce(self, terms, reduce, logits=None):
        """Of the filled slots' terms, by a dense mask of queries x pairs."""
        mask = self.queries.ravel()[self.places] == np.arange(np.prod(self.query_axes))[:, None]
        mask = mask.reshape(mask.shape + (1,) * (terms.ndim - 1))
        if reduce == "softmax":
            logits = logits.reshape(logits.shape + (1,) * (terms.ndim - logits.ndim))
            found = (jax.nn.softmax(jnp.where(mask, logits, -1e30), 1) * mask * terms).sum(1)
        elif reduce in ("sum", "mean"):
            found = (mask * terms).sum(1) / (np.maximum(mask.sum(1), 1) if reduce == "mean" else 1)
        else:
            signed = jnp.where(mask, terms if reduce == "max" else -terms, -jnp.inf)
            found = jnp.take_along_axis(terms, signed.argmax(1), 0) * mask.any(1)
        return found.reshape(self.query_axes + terms.shape[1:])


def table(queries=11, keys=7, slots=5):
    indices = random_indices((queries, slots), keys)
    indices[1] = -1
    owners = np.indices(indices.shape)[0]
    return Listed(lambda: jaxknn.Table(indices, keys), indices, owners, (queries,), (keys,))


def edges(queries=11, keys=7, count=50):
    senders, receivers = random_indices(count, keys), random_indices(count, queries, 1)
    receivers[receivers == 1] = -1
    senders[::2], receivers[count // 2 :] = 4, 6  # hubs
    counts = (queries,), (keys,)
    return Listed(
        lambda: jaxknn.Edges(senders, receivers, (keys, queries)), senders, receivers, *counts
    )


def window(grid=(4, 5)):
    shape = jaxknn.Window((2, 3), causal=(True, False))
    indices = np.asarray(shape.indices(grid))
    owners = np.arange(indices.size).reshape(indices.shape) // 6
    return Listed(lambda: shape, indices, owners, grid, grid)


LISTS = {"table": table, "edges": edges, "window": window}
