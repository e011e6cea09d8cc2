"""What the shared plumbing needs to know about a kind of neighborhood."""

import dataclasses
from collections.abc import Hashable
from typing import Protocol

import jax

from jaxknn._operands import Arrays, Shape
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
