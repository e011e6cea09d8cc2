"""Pickles, and Flax's and Orbax's checkpoints. `stored/1` was written by commit 84e9e7a."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint
import pytest
from flax import serialization
from helpers import assert_same_bits

from jaxknn import Edges, Table, Window

STORED = Path(__file__).parents[1] / "stored" / "1"


def neighborhoods():
    table, edges = Table([[0, 2], [1, -1], [2, 2]], 3), Edges([0, 2, 1, 7], [1, 1, 0, 0], (3, 2))
    return table, edges, Window((3, 2), dilation=(2, 1), causal=(False, True))


def assert_whole(found):
    assert jax.tree.structure(found) == jax.tree.structure(neighborhoods())
    assert_same_bits(found, neighborhoods())


def test_pickles_of_format_1():
    assert_whole(pickle.loads((STORED / "neighborhoods.pickle").read_bytes()))


def test_pickles_and_copies():
    assert_whole(pickle.loads(pickle.dumps(neighborhoods())))
    assert_whole(copy.deepcopy(neighborhoods()))


def test_flax_serialization():
    others = Table([[0]], 1), Edges([0], [0], 1), Window((1,))
    assert_whole(serialization.from_bytes(others, serialization.to_bytes(neighborhoods())))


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
