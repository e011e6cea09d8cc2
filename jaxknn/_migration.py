"""Opens the pickles of format 1, which name private modules and hold private fields."""

import sys
import types
from collections.abc import Mapping
from typing import Any

from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn._neighborhoods.tables import Table
from jaxknn._neighborhoods.windows import Window

_MODULES = (
    "table edges window search knn_attention edge_attention neighborhood_attention "
    "match_attention steps merge native"
)


def _rebuilt(kind: type, arguments: Any) -> type:
    """A class whose instances turn into `kind` when pickle gives them their old fields."""

    def set_state(self: Any, fields: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", kind)
        self.__init__(**arguments(fields))

    return type(kind.__name__, (), {"__setstate__": set_state})


def _table(fields: dict[str, Any]) -> dict[str, Any]:
    return {"indices": fields["_arrays"]["indices"], "num_keys": fields["_geometry"].num_keys}


def _edges(fields: dict[str, Any]) -> dict[str, Any]:
    ends = {name: fields["_arrays"][name] for name in ("senders", "receivers")}
    return ends | {"num_nodes": (fields["_geometry"].num_keys, fields["_geometry"].num_queries)}


def install(public: Mapping[str, Any]) -> None:
    """`public` is for pickles that only name a function or a named tuple."""
    old = dict.fromkeys(["_TableGeometry", "_EdgeGeometry"], type("Fields", (), {}))
    for kind, arguments in {Table: _table, Edges: _edges, Window: dict}.items():
        old[kind.__name__] = _rebuilt(kind, arguments)
    for name in _MODULES.split():
        module = sys.modules[f"jaxknn._{name}"] = types.ModuleType(f"jaxknn._{name}")
        vars(module).update(public, **old)
