"""Lets `flax.serialization` and `jax.export` store a neighborhood."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_STAMP = b"2 "  # an exported function holds a neighborhood's private leaves


def _packed(x: Any) -> Any:
    """Flax packs arrays and strings, but no tuples."""
    if isinstance(x, tuple) and not all(isinstance(each, int) for each in x):
        return json.dumps(x)
    return np.asarray(x) if isinstance(x, int | tuple) else x


def _state(neighborhood: Any) -> dict[str, Any]:
    return {name: _packed(x) for name, x in neighborhood._arguments().items()}


def _restore(target: Any, state: dict[str, Any]) -> Any:
    static = {name for name, x in target._arguments().items() if isinstance(x, int | tuple)}

    def unpacked(x: Any) -> Any:
        return json.loads(x) if isinstance(x, str) else np.asarray(x).tolist()

    return getattr(target, "_rebuilt_like", type(target))(
        **{k: unpacked(x) if k in static else x for k, x in state.items()}
    )


@functools.cache
def tell_flax(kind: type) -> None:
    """Left until the first instance is built, since Flax is optional and slow to import."""
    # A Flax that is missing, or broken on this JAX, has nothing to store.
    with contextlib.suppress(ImportError, AttributeError):
        from flax import serialization

        serialization.register_serialization_state(kind, _state, _restore, override=True)


def tell_export(kind: type, static: Callable[[Any], Any], rebuild: Callable[[Any], Any]) -> None:
    """`static` gives a pytree's static part in JSON's terms, and `rebuild` undoes that."""

    def load(data: bytes) -> Any:
        if not data.startswith(_STAMP):
            raise ValueError(
                f"This function takes a {kind.__name__} and was exported by another version of "
                "jaxknn. Export it again."
            )
        return rebuild(json.loads(data.removeprefix(_STAMP)))

    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jaxknn.{kind.__name__}",
        serialize_auxdata=lambda part: _STAMP + json.dumps(static(part)).encode(),
        deserialize_auxdata=load,
    )
