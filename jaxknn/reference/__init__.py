"""Every operation in plain `jax.numpy`, at the highest precision and independent of the kernels.

It is the tests' oracle and the path for platforms without kernels. It is not public: reach it
with `implementation="reference"`.
"""

from jaxknn.reference import blocks, pooling
from jaxknn.reference.edges import EdgeNeighbors
from jaxknn.reference.hooks import Hooks, advanced, scramble
from jaxknn.reference.match import Match
from jaxknn.reference.rows import Softmax, softmax
from jaxknn.reference.table import TableNeighbors
from jaxknn.reference.window import Axis, WindowNeighbors

__all__ = [
    "Axis",
    "EdgeNeighbors",
    "Hooks",
    "Match",
    "Softmax",
    "TableNeighbors",
    "WindowNeighbors",
    "advanced",
    "blocks",
    "pooling",
    "scramble",
    "softmax",
]
