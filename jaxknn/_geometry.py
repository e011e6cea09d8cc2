"""What the shared plumbing needs to know about a kind of neighborhood."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Protocol

import jax

from jaxknn import _sharding
from jaxknn._operands import Arrays, Buffers, Shape, batch_shape
from jaxknn.reference import Neighbors


class Geometry(Hashable, Protocol):
    """The static half of a neighborhood. Its arrays, if it has any, travel as operands."""

    @property
    def num_keys(self) -> int: ...

    @property
    def has_long_rows(self) -> bool:
        """Whether a token may have far more pairs than the others."""

    @property
    def has_patches(self) -> bool:
        """Whether its fused passes have kernels that take a patch of queries at once."""

    @property
    def has_separate_queries(self) -> bool:
        """Whether any run of the queries, with its rows of the arrays, is a problem of its own."""

    def describe(self) -> str:
        """The handler's `geometry` attribute."""

    def own_arrays(self, operands: Arrays) -> Arrays:
        """Those of an operation's operands that belong to the neighborhood."""

    def pair_shape(self, arrays: Arrays) -> Shape:
        """The two axes of the primitives' per-pair arrays between the batch and the heads."""

    def query_axes(self, arrays: Arrays) -> Shape:
        """The axes that the user's queries have between the batch and the heads."""

    def pair_axes(self, arrays: Arrays) -> Shape:
        """The same for the user's per-pair arrays."""

    def transposed(self, arrays: Arrays, strict: bool) -> Arrays:
        """The arrays, with whatever a gather by key needs beside them."""

    def by_query(self, arrays: Arrays) -> Arrays:
        """The arrays that a gather by query reads. XLA drops the sorts that made the others."""

    def reference(self, arrays: Arrays) -> Neighbors:
        """The same neighborhood in plain `jax.numpy`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """A checked neighborhood, as the public functions hand it to the primitives."""

    arrays: Arrays
    geometry: Geometry = dataclasses.field(metadata={"static": True})
    # Whether a platform without kernels is an error, and not a reason to use the reference.
    strict: bool = dataclasses.field(metadata={"static": True})

    def transposed(self) -> "Pattern":
        return dataclasses.replace(self, arrays=self.geometry.transposed(self.arrays, self.strict))

    def pair_shape(self) -> Shape:
        return self.geometry.pair_shape(self.arrays)

    def reference(self) -> Neighbors:
        return self.geometry.reference(self.arrays)

    def plainly(self, function: "Callable[[Pattern, Arrays], Arrays]", operands: Arrays) -> Arrays:
        """Runs a function in plain `jax.numpy`, such as the reference, on any mesh."""

        def run(x: Arrays) -> Arrays:
            own = self.geometry.own_arrays(x)
            others = {name: array for name, array in x.items() if name not in own}
            return function(dataclasses.replace(self, arrays=own), others)

        by_query = self.geometry.has_separate_queries
        return _sharding.automatic(run, operands | self.arrays, by_query)

    # Between the user's layouts and the primitives', whose tokens are one axis and pairs two.

    def flat_tokens(self, x: jax.Array) -> jax.Array:
        axes = x.shape[-2 - len(self.geometry.query_axes(self.arrays)) : -2]
        return _reshape(x, len(axes), (math.prod(axes),), 2)

    def user_queries(self, x: jax.Array, later_axes: int = 2) -> jax.Array:
        return _reshape(x, 1, self.geometry.query_axes(self.arrays), later_axes)

    def flat_pairs(self, x: jax.Array) -> jax.Array:
        return _reshape(x, len(self.geometry.pair_axes(self.arrays)), self.pair_shape(), 1)

    def user_pairs(self, x: jax.Array) -> jax.Array:
        return _reshape(x, 2, self.geometry.pair_axes(self.arrays), 1)


def _reshape(x: jax.Array, old_axes: int, new: Shape, later_axes: int) -> jax.Array:
    return _sharding.reshape(x, -later_axes - old_axes, -later_axes, new)


def _turn_words(pattern: Pattern) -> int:
    """What `Turns` in turns.h takes. With under three pairs a token, reordering never pays."""
    queries = math.prod(pattern.geometry.query_axes(pattern.arrays))
    tokens = jax.core.max_dim(queries, pattern.geometry.num_keys)
    return jax.core.min_dim(3 * tokens + 2, math.prod(pattern.pair_shape()))


def gather_workspace(
    platform: str, pattern: Pattern, operands: Arrays, in_pieces: bool = True
) -> Buffers:
    """Room for the CUDA kernels to reorder the tokens, and to sum long rows in pieces."""
    if platform == "cpu" or not pattern.geometry.has_long_rows:
        return {}
    batch = batch_shape(operands)
    shapes = {"turns": (*batch, _turn_words(pattern))}
    if in_pieces:
        pairs = math.prod(batch) * math.prod(pattern.pair_shape())
        shapes["workspace"] = (jax.core.min_dim(2 * pairs, 2**20),)
    return {name: jax.ShapeDtypeStruct(shape, "int32") for name, shape in shapes.items()}


def by_query_workspace(platform: str, pattern: Pattern, operands: Arrays) -> Buffers:
    """The same for kernels that go by query, where only edges have long rows."""
    return gather_workspace(platform, pattern, operands, in_pieces="query_offsets" in operands)
