import functools

import jax
from helpers import assert_close, attend, table_problem, with_gradients
from jax import export

import jaxknn


def round_trip(function, *arguments, order=0):
    exported = export.export(jax.jit(function), disabled_checks=jaxknn.export_checks())(*arguments)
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
