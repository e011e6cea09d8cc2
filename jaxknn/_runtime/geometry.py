"""What the shared plumbing needs to know about a kind of neighborhood."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from jaxknn._base.types import Arrays, Shape, without
from jaxknn._runtime import sharding
from jaxknn._runtime.schema import NEIGHBORHOOD_ARRAYS, axes
from jaxknn.reference import Hooks, TableNeighbors

Join = Callable[[jax.Array, int], jax.Array]


class Geometry(abc.ABC):
    """The static half of a call, which is hashable. Its arrays travel as operands."""

    # Whether any run of the queries, with its rows of the arrays, is a problem of its own.
    has_separate_queries: ClassVar[bool] = False
    # The axis of a per-pair array that grows with the queries.
    pair_axis: ClassVar[int] = -3
    # Whether each key head sees keys of its own. Then its reference has them as a last batch axis.
    varies_by_head: ClassVar[bool] = False

    @abc.abstractmethod
    def describe(self) -> str:
        """The handler's `geometry` attribute."""

    @abc.abstractmethod
    def lengths(self, operands: Arrays) -> dict[str, Any]:
        """Those of the results' axes, by their names in the schema, that the operands may lack."""

    def joined(self, arrays: Arrays, count: Any, join: Join) -> "tuple[Geometry, Arrays] | None":
        """One problem with the queries of `count` entries end to end, or None if there is none.

        `join(array, axis)` puts the entries end to end along an axis, counted from the last.
        """
        return None

    def transposed(self, arrays: Arrays, strict: bool) -> Arrays:
        """The arrays, with whatever a gather by key needs beside them."""
        return arrays

    def for_kernel(self, arrays: Arrays, strict: bool, by_key: bool) -> Arrays:
        """What one device's kernel gets, from its shard of the arrays."""
        return self.transposed(arrays, strict) if by_key else arrays


class Neighborhood(Geometry):
    """A geometry that says which keys each query sees."""

    num_keys: Any

    @abc.abstractmethod
    def pair_shape(self, arrays: Arrays) -> Shape:
        """The two axes of the primitives' per-pair arrays between the batch and the heads."""

    @abc.abstractmethod
    def query_axes(self, arrays: Arrays) -> Shape:
        """The axes that the user's queries have between the batch and the heads."""

    @abc.abstractmethod
    def pair_axes(self, arrays: Arrays) -> Shape:
        """The same for the user's per-pair arrays."""

    @abc.abstractmethod
    def reference(self, arrays: Arrays) -> TableNeighbors:
        """The same neighborhood in plain `jax.numpy`."""

    def with_pairs_as_keys(self, arrays: Arrays) -> "tuple[Neighborhood, Arrays]":
        """The same slots, but each pair has a key of its own: its place among the flat pairs."""
        raise NotImplementedError

    def lengths(self, operands: Arrays) -> dict[str, Any]:
        (rows, slots), keys = self.pair_shape(operands), self.num_keys
        tokens = {"queries": math.prod(self.query_axes(operands)), "keys": keys}
        return tokens | {
            "key_bounds": keys + 1,
            "pair_rows": rows,
            "slots": slots,
            "pairs": rows * slots,
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """A checked neighborhood, as the public functions hand it to the primitives."""

    arrays: Arrays
    geometry: Any = dataclasses.field(metadata={"static": True})
    # Whether a platform without kernels is an error, and not a reason to use the reference.
    strict: bool = dataclasses.field(metadata={"static": True})
    hooks: Hooks = dataclasses.field(default=Hooks(), metadata={"static": True})

    @classmethod
    def among(cls, operands: Arrays, geometry: Geometry, strict: bool, hooks: Hooks) -> "Pattern":
        own = {name: x for name, x in operands.items() if name in NEIGHBORHOOD_ARRAYS}
        return cls(own, geometry, strict, hooks)

    def transposed(self) -> "Pattern":
        return dataclasses.replace(self, arrays=self.geometry.transposed(self.arrays, self.strict))

    def with_pairs_as_keys(self) -> "Pattern":
        geometry, arrays = self.geometry.with_pairs_as_keys(self.arrays)
        return dataclasses.replace(self, geometry=geometry, arrays=arrays)

    def pair_shape(self) -> Shape:
        return self.geometry.pair_shape(self.arrays)

    def batch_shapes(self, name: str) -> dict[str, tuple[Shape, int]]:
        """For `checks.batch`: the shape of the user's indices, and how many axes are no batch."""
        leaf = next((k for k in ("indices", "senders") if k in self.arrays), None)
        return {name: (self.arrays[leaf].shape, len(axes(leaf)))} if leaf else {}

    def reference(self) -> TableNeighbors:
        return self.geometry.reference(self.arrays)

    def plainly(self, function: "Callable[[Pattern, Arrays], Arrays]", operands: Arrays) -> Arrays:
        """Runs a function in plain `jax.numpy`, such as the reference, on any mesh."""

        def run(x: Arrays) -> Arrays:
            pattern = Pattern.among(x, self.geometry, self.strict, self.hooks)
            return function(pattern, without(x, *pattern.arrays))

        by_query = self.geometry.has_separate_queries
        return sharding.automatic(run, operands | self.arrays, by_query)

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
    return sharding.reshape(x, -later_axes - old_axes, -later_axes, new)
