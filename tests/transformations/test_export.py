import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import (
    assert_close,
    attend,
    collectives,
    launches,
    normal,
    random_indices,
    table_problem,
    with_gradients,
)
from jax import export
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxknn


def round_trip(function, *arguments, order=0, **options):
    checks = jaxknn.export_checks()
    exported = export.export(jax.jit(function), disabled_checks=checks, **options)(*arguments)
    return export.deserialize(exported.serialize(vjp_order=order)).call


def test_an_exported_function_and_its_gradient(kind, implementation):
    arguments = kind.problem()
    function = functools.partial(kind.attend, implementation=implementation)
    loaded = round_trip(function, *arguments, order=1)
    assert_close(with_gradients(loaded)(*arguments), with_gradients(function)(*arguments))


def test_a_table_as_an_argument():
    inputs, indices = table_problem()
    table = jaxknn.Table(indices, 13)
    assert_close(round_trip(attend, inputs, table)(inputs, table), attend(inputs, indices))


def test_symbolic_numbers_of_points(implementation):
    def gradient(inputs, indices):
        return jax.grad(lambda x: attend(x, indices, implementation)[0].sum())(inputs)

    shapes = {"query": "n, ...", "key": "m, ...", "value": "m, ...", "scale": ""}, "n, k"
    loaded = round_trip(gradient, *export.symbolic_args_specs(table_problem(), shapes))
    arguments = table_problem(queries=8, keys=30, slots=3)
    assert_close(loaded(*arguments), gradient(*arguments))


@pytest.mark.parametrize("kind", ["table", "edges"])
def test_pooling_and_pair_functions_with_symbolic_numbers_of_points(kind):
    def loss(x, indices):
        near = indices if kind == "table" else jaxknn.Edges(*indices.T, x.shape[0])
        mean = jaxknn.pair_reduce(lambda q, k, _: (0.0, q * k), x, x, near)
        return (mean * jaxknn.pool(x, near)).sum() + jnp.sin(jaxknn.gather(x, near)).sum()

    arguments = normal(0, (9, 2, 3)), random_indices((9, 2), 9)
    types = export.symbolic_args_specs(arguments, ("n, ...", "n, _"))
    assert_close(round_trip(jax.grad(loss), *types)(*arguments), jax.grad(loss)(*arguments))


def test_windows_and_edges_as_arguments_and_neighbors_as_results():
    def function(x, window, edges):
        output = jaxknn.neighborhood_attention(x, x, x, window) + jaxknn.edge_attention(
            x, x, x, edges
        )
        points = output[:, 0]
        images = jaxknn.periodic_neighbors(points, jnp.eye(3), 1, 2)
        return jaxknn.knn(points, 2), jaxknn.radius_neighbors(points, 1, 2), images

    window = jaxknn.Window((2,), dilation=2, causal=True)
    arguments = normal(0, (6, 1, 3)), window, jaxknn.Edges([0, 1], [2, 2], 6)
    assert_close(round_trip(function, *arguments)(*arguments), function(*arguments))


def on_mesh(kind, mesh):
    """A batch that is split over the mesh, and its types."""
    arguments = kind.problem(batch=(4,))
    specs = jax.tree.map(lambda x: P("batch") if x.shape[:1] == (4,) else P(), arguments)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    types = jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype, sharding=s),
        arguments,
        shardings,
    )
    return arguments, shardings, types


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_call_and_its_gradient(kind, axis_type):
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])
    arguments, shardings, _ = on_mesh(kind, mesh)
    want = with_gradients(kind.attend)(*arguments)
    with jax.set_mesh(mesh):
        placed = jax.device_put(arguments, shardings)
        loaded = round_trip(kind.attend, *placed, order=1, platforms=("cpu",))
        assert_close(jax.jit(with_gradients(loaded))(*placed), want)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_an_abstract_mesh(kind, axis_type):
    *_, types = on_mesh(kind, AbstractMesh((2,), ("batch",), (axis_type,)))
    with jax.default_device(jax.devices("cpu")[0]):
        traced = jax.jit(with_gradients(kind.attend)).trace(*types)
        lowered = traced.lower(lowering_platforms=("cpu",))
    compiled = lowered.compile(device_assignment=tuple(jax.devices("cpu")[4:6]))
    assert f"{kind.operation}_backward" in launches(compiled)
    assert collectives(compiled) <= {"all-reduce"}
    exported = export.export(
        jax.jit(kind.attend), platforms=("cpu",), disabled_checks=jaxknn.export_checks()
    )(*types)
    assert export.deserialize(exported.serialize(vjp_order=1)).nr_devices == 2
