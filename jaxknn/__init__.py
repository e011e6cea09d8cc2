"""Attention over a neighborhood, for JAX."""

from importlib.metadata import version as _version

from jaxknn import compat
from jaxknn._knn_attention import knn_attention
from jaxknn._merge import merge_attention
from jaxknn._native import backend, export_checks
from jaxknn._neighborhood_attention import neighborhood_attention
from jaxknn._steps import aggregate, scores, softmax
from jaxknn._table import Table
from jaxknn._window import Window

__version__ = _version("jaxknn")

__all__ = [
    "Table",
    "Window",
    "aggregate",
    "backend",
    "compat",
    "export_checks",
    "knn_attention",
    "merge_attention",
    "neighborhood_attention",
    "scores",
    "softmax",
]
