"""The options of fused attention, all at once, under each kind of transformation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    attend,
    attend_edges,
    attend_in,
    edge_problem,
    grid_problem,
    normal,
    table_problem,
    with_gradients,
)
from jax.sharding import AxisType
from jax.test_util import check_grads

import jaxknn

_WINDOW, _CAUSAL = jaxknn.Window((3,)), jaxknn.Window((2,), causal=True)
_MIXES = {
    "table-fused": {"pair_key": (4, 3, 4, 2), "vector": (4, 2)},
    "edges-fused": {"pair_key": (9, 4, 2), "pair_value": (9, 4, 3), "vector": (4, 2)},
    "table-columns": {
        "key_features": (4, 3, 2),
        "key_kernel": (2, 2, 2),
        "value_features": (4, 3, 1),
        "value_kernel": (1, 2, 3),
    },
    "window": {},
    **{name: {} for name in ("lengths", "decoding", "prefix")},
    "table-steps": {"key_features": (4, 3, 2), "key_kernel": (2, 2, 2), "pair_value": (4, 3, 1, 3)},
    "edges-steps": {
        "pair_key": (9, 2, 2),
        "value_features": (9, 2),
        "value_kernel": (2, 2, 3),
        "vector": (4, 2),
    },
}


@pytest.fixture(params=_MIXES)
def problem(request):
    """A function of the inputs and an implementation, and inputs in which the query has a batch."""
    sizes = {"heads": 4, "dim": 2, "value_dim": 3, "bias": True}
    sizes["key_heads"] = 4 if "fused" in request.param else 2

    def placed(window, **places):
        problem = grid_problem(window, (4,), **sizes | {"bias": not window.prefix})
        return attend_in(window), (problem[0], places)

    function, (inputs, structure) = {
        "table": (attend, table_problem("float32", 4, 4, 3, **sizes)),
        "edges": (attend_edges, edge_problem("float32", 4, 4, 9, **sizes)),
        "window": (attend_in(_WINDOW), grid_problem(_WINDOW, (4,), extras=2, **sizes)),
        "lengths": placed(_WINDOW, lengths=np.int32([[3], [4]])),
        "decoding": placed(
            _CAUSAL, query_offset=np.int32([1, -1]), segment_ids=np.int32([0, 0, 1, 1])
        ),
        "prefix": placed(dataclasses.replace(_CAUSAL, prefix=1), key_mask=np.arange(4) != 2),
    }[request.param.partition("-")[0]]
    shapes = _MIXES[request.param] | {"sinks": (4,), "query": (2, 4, 4, 2)}
    inputs |= {name: normal(i, shape) for i, (name, shape) in enumerate(shapes.items())}

    def with_options(x, implementation=None):
        options = {"soft_cap": 1.5, "dropout_rate": 0.3, "dropout_rng": jax.random.key(0)}
        return function(x | options, structure, implementation)

    return with_options, inputs


def test_second_order_against_finite_differences(x64, problem):
    function, inputs = problem
    check_grads(jax.jit(function), (jax.tree.map(np.float64, inputs),), 2, ["rev"], eps=1e-6)


def test_forward_mode_in_steps(problem):
    function, inputs = problem

    def tangents(implementation):
        return jax.jvp(
            functools.partial(function, implementation=implementation), (inputs,), (inputs,)
        )

    assert_close(*(jax.jit(tangents, static_argnums=0)(x) for x in ("steps", "reference")))


def test_vmap_equals_a_loop(problem):
    function, inputs = problem
    mapped = {k: np.stack([x, x / 2]) for k, x in inputs.items() if k not in ("key", "value")}

    def one(x):
        return function(inputs | x)

    assert_close(
        *(
            jax.jit(with_gradients(f))(mapped)
            for f in (jax.vmap(one), functools.partial(jax.lax.map, one))
        )
    )


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [(AxisType.Auto, jax.P("x", "y")), (AxisType.Explicit, jax.P("x", None, "y"))],
    ids=["auto", "explicit"],
)
def test_a_mesh_drops_the_same_slots(problem, axis_type, spec):
    function, inputs = problem
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    placed = inputs | {"query": jax.device_put(inputs["query"], jax.NamedSharding(mesh, spec))}
    assert_close(*(jax.jit(with_gradients(function))(x) for x in (placed, inputs)))


def test_export_with_any_batch(problem):
    function, inputs = problem
    inputs["query"] = inputs["query"][:, None]
    shapes = inputs | {
        "query": jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 1, 4, 4, 2"), jnp.float32)
    }
    exported = jax.export.export(jax.jit(function), disabled_checks=jaxknn.export_checks())(shapes)
    assert_close(jax.export.deserialize(exported.serialize()).call(inputs), function(inputs))
