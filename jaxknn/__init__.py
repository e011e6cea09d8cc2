"""Attention over a neighborhood, for JAX."""

import importlib as _importlib
from importlib.metadata import version as _version
from typing import TYPE_CHECKING as _TYPE_CHECKING

from jaxknn import _migration, compat
from jaxknn._api.block_attention import block_attention
from jaxknn._api.edge_attention import edge_attention
from jaxknn._api.explain import explain
from jaxknn._api.knn_attention import knn_attention
from jaxknn._api.match_attention import match_attention
from jaxknn._api.merge import merge_attention
from jaxknn._api.neighborhood_attention import neighborhood_attention
from jaxknn._api.pair_options import Additive, Projected
from jaxknn._api.pair_reduce import pair_reduce
from jaxknn._api.periodic_neighbors import PeriodicNeighbors, periodic_neighbors
from jaxknn._api.pooling import gather, pool
from jaxknn._api.search import (
    Neighbors,
    RadiusNeighbors,
    farthest_point_sample,
    knn,
    morton_order,
    radius_neighbors,
)
from jaxknn._api.steps import aggregate, scores, softmax
from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn._neighborhoods.tables import Table
from jaxknn._neighborhoods.windows import Window
from jaxknn._runtime.native import backend, export_checks

__version__ = _version("jaxknn")

__all__ = [
    "Additive",
    "Edges",
    "Neighbors",
    "PeriodicNeighbors",
    "Projected",
    "RadiusNeighbors",
    "Table",
    "Window",
    "aggregate",
    "backend",
    "block_attention",
    "compat",
    "edge_attention",
    "explain",
    "export_checks",
    "farthest_point_sample",
    "gather",
    "knn",
    "knn_attention",
    "match_attention",
    "merge_attention",
    "morton_order",
    "neighborhood_attention",
    "pair_reduce",
    "periodic_neighbors",
    "pool",
    "radius_neighbors",
    "scores",
    "softmax",
]

# Pickles then name these by their public path, so that moving a module touches none.
_public = {name: globals()[name] for name in __all__ if name != "compat"}
for _thing in _public.values():
    _thing.__module__ = __name__
_migration.install(_public)

if _TYPE_CHECKING:
    from jaxknn import linen as linen
    from jaxknn import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        # These two need Flax, which is optional and slow to import.
        if name in ("nnx", "linen"):
            return _importlib.import_module(f"jaxknn.{name}")
        raise AttributeError(f"module 'jaxknn' has no attribute {name!r}")
