"""Writes what users store, with the installed jaxknn: `python tests/stored/make.py FOLDER`."""

import functools
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx, serialization

import jaxknn
from jaxknn import Edges, Table, Window

FEATURES = np.cos(np.arange(12, dtype=np.float32)).reshape(3, 4)
IMAGE = np.cos(np.arange(48, dtype=np.float32)).reshape(6, 2, 4)


def neighborhoods():
    table, edges = Table([[0, 2], [1, -1], [2, 2]], 3), Edges([0, 2, 1, 7], [1, 1, 0, 0], (3, 2))
    return table, edges, Window((3, 2), dilation=(2, 1), causal=(False, True))


def layers():
    """Each layer's keywords, and the arguments of its call."""
    table, _, window = neighborhoods()
    return {
        "KNNAttention": ({"num_kv_heads": 1}, (FEATURES, table)),
        "EdgeAttention": ({}, (FEATURES, Edges([0, 2, 1], [1, 1, 0], 3))),
        "NeighborhoodAttention": ({"window": window, "use_position_bias": True}, (IMAGE,)),
        "MatchAttention": ({"radius": 0, "gated": True}, (IMAGE, IMAGE[..., None, :2] + 1)),
    }


def others():
    return jaxknn.knn(FEATURES, 2), functools.partial(jaxknn.knn_attention, scale=2.0)


def main(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or the export holds file paths
    checkpoints, pickled = {}, {}
    for name, (keywords, arguments) in layers().items():
        linen = getattr(jaxknn.linen, name)(2, **keywords)
        params = linen.init(jax.random.key(0), *arguments)["params"]
        params = jax.tree.map(lambda x: x + np.sin(np.arange(x.size)).reshape(x.shape), params)
        checkpoints[name] = {
            "params": params,
            "output": linen.apply({"params": params}, *arguments),
        }
        # Flax's default initializer is a closure, which pickle refuses.
        keywords = keywords | {"kernel_init": jax.nn.initializers.zeros}
        layer = getattr(jaxknn.nnx, name)(2, 4, **keywords, rngs=nnx.Rngs(0))
        nnx.update(layer, params)
        pickled[name] = layer
    export = jax.export.export(jax.jit(jaxknn.morton_order), disabled_checks=jaxknn.export_checks())
    for name, data in {
        "neighborhoods.pickle": pickle.dumps(neighborhoods()),
        "others.pickle": pickle.dumps(others()),
        "layers.pickle": pickle.dumps(pickled),
        "layers.msgpack": serialization.to_bytes(checkpoints),
        "order.export": export(FEATURES[:, :3]).serialize(),
    }.items():
        (folder / name).write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
