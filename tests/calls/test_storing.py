"""Pickles, and Flax's and Orbax's checkpoints. `stored/1` was written by commit 84e9e7a."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint
import pytest
from flax import nnx, serialization
from helpers import assert_close, assert_same_bits
from stored.make import FEATURES, layers, neighborhoods, others

import jaxknn
from jaxknn import Edges, Table, Window

STORED = Path(__file__).parents[1] / "stored" / "1"


def assert_whole(found):
    assert jax.tree.structure(found) == jax.tree.structure(neighborhoods())
    assert_same_bits(found, neighborhoods())


def test_pickles_of_format_1():
    assert_whole(pickle.loads((STORED / "neighborhoods.pickle").read_bytes()))


def test_results_and_functions_in_pickles_of_format_1():
    found, function = pickle.loads((STORED / "others.pickle").read_bytes())
    assert type(found) is jaxknn.Neighbors
    assert_close(found, others()[0])
    assert (function.func, function.keywords) == (jaxknn.knn_attention, {"scale": 2.0})


@pytest.mark.parametrize("name", layers())
def test_layers_of_format_1(name):
    keywords, arguments = layers()[name]
    stored = serialization.msgpack_restore((STORED / "layers.msgpack").read_bytes())[name]
    linen = getattr(jaxknn.linen, name)(2, **keywords)
    updated = getattr(jaxknn.nnx, name)(2, 4, **keywords, rngs=nnx.Rngs(0))
    nnx.update(updated, jax.tree.map(jax.numpy.asarray, stored["params"]))
    pickled = pickle.loads((STORED / "layers.pickle").read_bytes())[name]
    for layer in linen.bind({"params": stored["params"]}), updated, pickled:
        assert_close(layer(*arguments), stored["output"])


def test_an_export_of_format_1_is_refused_with_the_remedy():
    exported = jax.export.deserialize(bytearray((STORED / "order.export").read_bytes()))
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(Exception, match="Export it again"),
    ):
        jax.block_until_ready(exported.call(FEATURES[:, :3]))


def test_new_pickles_hold_no_private_name():
    data = pickle.dumps((neighborhoods(), others()))
    assert not re.search(rb"jaxknn\.|_geometry|_arrays|key_order", data)


def test_pickles_and_copies():
    assert_whole(pickle.loads(pickle.dumps(neighborhoods())))
    assert_whole(copy.deepcopy(neighborhoods()))


def test_flax_serialization():
    targets = Table([[0]], 1), Edges([0], [0], 1), Window((1,))
    assert_whole(serialization.from_bytes(targets, serialization.to_bytes(neighborhoods())))


@pytest.mark.parametrize(
    "window",
    [
        Window((3, 4), border=("shift", "clip"), before=(None, 0)),
        Window((3,), causal=True, prefix=2),
    ],
    ids=["border", "prefix"],
)
def test_every_rule_of_a_window_is_stored(window):
    assert pickle.loads(pickle.dumps(window)) == window
    assert serialization.from_bytes(Window((1,)), serialization.to_bytes(window)) == window


@pytest.mark.parametrize("imports", ["jaxknn, flax", "flax, jaxknn"])
def test_flax_serialization_needs_no_other_import(imports):
    program = f"import {imports}; assert flax.serialization.to_bytes(jaxknn.Table([[0]], 1))"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_orbax_checkpoints_and_the_upgrade_from_format_1(tmp_path):
    table, edges, window = neighborhoods()
    old = {
        "table": {
            "indices": table.indices,
            "key_offsets": np.int32([0, 1, 2, 5]),
            "key_order": np.int32([0, 2, 1, 4, 5, 3]),
        },
        "edges": {k: x for k, x in edges._arrays.items() if not k.endswith("seal")},
    }
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "new", {"table": table, "edges": edges})
        checkpointer.save(tmp_path / "old", old)
        checkpointer.wait_until_finished()
        new = checkpointer.restore(tmp_path / "new", {"table": table, "edges": edges})
        stored = checkpointer.restore(tmp_path / "old")
    assert_whole((new["table"], new["edges"], window))
    ends = stored["edges"]["senders"], stored["edges"]["receivers"]
    assert_whole((Table(stored["table"]["indices"], 3), Edges(*ends, (3, 2)), window))
