import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, attend, launches, table_problem, with_gradients

import jaxknn


def stack(trees):
    return jax.tree.map(lambda *x: jnp.stack(x), *trees)


def flat(kind, implementation, **options):
    """The function of one dict of all arguments, and three such dicts."""

    def function(arguments):
        inputs = {name: x for name, x in arguments.items() if name != "structure"}
        return kind.attend(inputs, arguments["structure"], implementation)

    problems = [kind.problem(seed=seed, **options) for seed in range(3)]
    return function, [inputs | {"structure": structure} for inputs, structure in problems]


@pytest.mark.parametrize(
    "mapped",
    [
        "query",
        "key",
        "value",
        "scale",
        "bias",
        "structure",
        "key value",
        "query bias structure",
        "",
    ],
)
def test_any_subset_equals_a_loop(kind, implementation, mapped):
    function, entries = flat(kind, implementation)
    wanted = mapped.replace("bias", "bias centers").split() or [""]
    names = [name for name in entries[0] if any(x in name for x in wanted)]
    arguments = entries[0] | {name: stack([x[name] for x in entries]) for name in names}
    structure = arguments.pop("structure")

    def mapping(inputs):
        axes = {name: 0 if name in names else None for name in entries[0]}
        return jax.vmap(function, (axes,))(inputs | {"structure": structure})

    def loop(inputs):
        given = inputs | {"structure": structure}
        return jax.lax.map(lambda own: function(given | own), {k: given[k] for k in names})

    assert_close(*(jax.jit(with_gradients(f))(arguments) for f in (mapping, loop)))


def test_gradients_for_each_example(kind, implementation):
    inputs, structure = kind.problem()
    queries = kind.problem(batch=(3,))[0]["query"]

    @jax.jit
    def one(query):
        return with_gradients(kind.attend)(inputs | {"query": query}, structure, implementation)

    assert_close(jax.vmap(one)(queries), stack([one(query) for query in queries]))


def test_nested_and_on_inner_axes_in_one_launch_without_copies(kind):
    inputs, structure = kind.problem()
    queries = np.moveaxis(kind.problem(batch=(7,))[0]["query"], 0, 2)
    keys = kind.problem(batch=(11,))[0]["key"]

    def nested(queries, keys, value, implementation="kernel"):
        def one(query, key):
            given = inputs | {"query": query, "key": key, "value": value}
            return kind.attend(given, structure, implementation)

        return jax.vmap(jax.vmap(one, (None, 0)), (2, None))(queries, keys)

    arguments = queries, keys, inputs["value"]
    assert_close(nested(*arguments), nested(*arguments, "reference"))
    program = jax.jit(nested).lower(*arguments)
    assert [x for x in launches(program) if x != "transpose"] == [f"{kind.operation}_forward"]
    (operands,) = re.findall(r"@jaxknn_\w+_forward.* : \((.*)\) ->", program.as_text())
    batches = re.findall(r"tensor<(\d+x\d+)x", operands)
    assert sorted(set(batches)) == ["1x1", "1x11", "7x1"]


def test_tables_built_under_vmap_and_passed_to_it():
    inputs, indices = table_problem()
    indices = np.stack([indices, indices[::-1]])
    mapped = jax.vmap(functools.partial(with_gradients(attend), inputs))
    tables = jax.vmap(lambda x: jaxknn.Table(x, 13))(indices)
    assert_close(tables, jaxknn.Table(indices, 13))
    assert_close(mapped(tables), mapped(indices))
