"""Every transformation is tested on every kind of neighborhood."""

import dataclasses
import itertools
from collections.abc import Callable

import jax.numpy as jnp
import pytest
from helpers import (
    attend,
    attend_blocks,
    attend_edges,
    attend_in,
    attend_match,
    attend_tiled,
    edge_problem,
    grid_problem,
    match_problem,
    normal,
    random_indices,
    table_problem,
)

from jaxknn import Window


@dataclasses.dataclass(frozen=True)
class Kind:
    attend: Callable  # (inputs, structure, implementation) -> (output, logsumexp)
    # (dtype, batch, seed, heads, key_heads) -> the float inputs by name, and the other arrays
    problem: Callable
    operation: str = "attention"
    forward_mode: str = "steps"


def _table(dtype="float32", batch=(), seed=0, heads=2, key_heads=1):
    inputs, indices = table_problem(dtype, 5, 4, 3, heads, key_heads, 2, 3, bias=True)
    inputs = {
        name: normal((seed, i), (batch if x.ndim else ()) + x.shape, dtype)
        for i, (name, x) in enumerate(inputs.items())
    }
    indices = random_indices(batch + indices.shape, 4, seed)
    indices[..., 0] %= 4  # finite differences need a finite log-sum-exp
    return inputs, indices


def _blocks(dtype="float32", batch=(), seed=0, heads=2, key_heads=1):
    inputs, _ = _table(dtype, batch, seed, heads, key_heads)
    indices = random_indices((*batch, 3, 1, 2), 2, seed)
    indices[..., 0] = 0  # every query sees the first key
    return {name: x for name, x in inputs.items() if name != "bias"}, indices


def _tiled(*arguments, **options):
    inputs, indices = _table(*arguments, **options)
    return {name: x for name, x in inputs.items() if name != "bias"}, indices


_WINDOW = Window((2, 2), causal=(True, False))


def _window(dtype="float32", batch=(), seed=0, heads=2, key_heads=1):
    options = {"bias": True, "mask": True, "batch": batch, "seed": seed}
    inputs, mask = grid_problem(_WINDOW, (2, 3), dtype, heads, key_heads, 2, 3, **options)
    mask[..., 0, 1] = True  # every query sees this key
    return inputs, mask


def _edges(dtype="float32", batch=(), seed=0, heads=2, key_heads=1):
    inputs, ends = edge_problem(dtype, 3, 4, 7, heads, key_heads, 2, 3, batch=batch, seed=seed)
    ends[..., :3] = [0, 1, 2]  # every receiver has an edge
    return inputs, ends


def _match(dtype="float32", batch=(), seed=0, heads=2, key_heads=1):
    inputs = match_problem(dtype, (2, 4), (3,), heads, key_heads, None, 2, 3, batch, seed)
    inputs["centers"][..., 0] %= 1
    return inputs, random_indices((*batch, 3, 1, 2), 1, seed) * [0, 1]


def _attend_match(inputs, shifts, implementation=None):
    """Whole shifts of the centers stand for the structure, and the weights give a second result."""
    ranks = {"query": 3, "key": 4, "value": 4, "centers": 3}
    batch_rank = max(shifts.ndim - 3, *(inputs[name].ndim - n for name, n in ranks.items()))
    inputs = inputs | {"centers": inputs["centers"] + shifts}
    for name, rank in ranks.items():
        inputs[name] = jnp.expand_dims(inputs[name], range(batch_rank + rank - inputs[name].ndim))
    output, weights = attend_match((0, 1))(inputs, implementation)
    return output, jnp.square(weights).sum(-2)


KINDS = {
    "blocks": Kind(attend_blocks((2, 3), causal=True, query_offset=0), _blocks),
    "edges": Kind(attend_edges, _edges),
    "match": Kind(_attend_match, _match, "match", "reference"),
    "table": Kind(attend, _table),
    "tiled": Kind(attend_tiled, _tiled),
    "window": Kind(attend_in(_WINDOW), _window),
}


def _all_pairs(items):
    """Few of a test's cases, among which any two values of any two parameters still meet."""

    def pairs(item):
        return set(itertools.combinations(sorted((k, repr(x)) for k, x in _given(item).items()), 2))

    missing, chosen = set().union(*map(pairs, items)), []
    while missing:
        chosen.append(max(items, key=lambda item: len(pairs(item) & missing)))
        missing -= pairs(chosen[-1])
    return [item for item in items if item in chosen] or items


def _given(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def pytest_collection_modifyitems(config, items):
    def applies(item):
        given = _given(item)
        lacks = {"match": ("implementation", "steps")} | dict.fromkeys(
            ("blocks", "tiled"), ("mapped", "bias")
        )
        name, value = lacks.get(given.get("kind"), (None, ""))
        return given.get(name) != value

    items[:] = filter(applies, items)
    if not config.getoption("--exhaustive"):
        groups = (list(x) for _, x in itertools.groupby(items, lambda item: item.function))
        items[:] = [y for x in groups for y in (_all_pairs(x) if "kind" in _given(x[0]) else x)]


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(params=["kernel", "steps"])
def implementation(request):
    return request.param
