"""What the shared plumbing needs to know about a kind of neighborhood."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Protocol

import jax

from jaxknn._operands import Arrays, Buffers, Shape, batch_shape
from jaxknn.reference import Neighbors


class Geometry(Hashable, Protocol):
    """The static half of a neighborhood. Its arrays, if it has any, travel as operands."""

    @property
    def num_keys(self) -> int: ...

    def describe(self) -> str:
        """The handler's `geometry` attribute."""

    def own_arrays(self, operands: Arrays) -> Arrays:
        """Those of an operation's operands that belong to the neighborhood."""

    def pair_shape(self, arrays: Arrays) -> Shape:
        """The axes of a per-pair array between the batch and the heads."""

    def transposed(self, arrays: Arrays, strict: bool) -> Arrays:
        """The arrays, with whatever a gather by key needs beside them."""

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


def pieces_workspace(platform: str, pattern: Pattern, operands: Arrays) -> Buffers:
    """Room for the partial sums of the rows that the CUDA kernels cut into pieces."""
    if platform == "cpu":
        return {}
    pairs = math.prod(batch_shape(operands)) * math.prod(pattern.pair_shape())
    return {"workspace": jax.ShapeDtypeStruct((jax.core.min_dim(2 * pairs, 2**22),), "int32")}
