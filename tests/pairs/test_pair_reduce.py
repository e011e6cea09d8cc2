"""`pair_reduce` in several chunks, against formulas on the list of pairs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, REFERENCE, oracle
from helpers import assert_close, normal, with_gradients
from lists import LISTS, edges, table

import jaxknn
from jaxknn._ops import chunks


@pytest.fixture
def in_chunks(monkeypatch):
    """Of 4 rows, so that the last one overlaps."""
    own = chunks._chunk_rows
    monkeypatch.setattr(chunks, "_chunk_rows", lambda rows, most: own(rows, 4))


def layer(weight, reduce, query, key, pair):
    hidden = jnp.tanh((key["x"] - query) @ weight + pair) * key["kind"]
    message = {"a": jnp.outer(hidden[:2], key["x"]), "b": hidden[1:]}
    return (hidden[:2], message) if reduce == "softmax" else message


def problem(listed):
    shapes = {"query": listed.query_axes, "key": listed.key_axes, "pair": listed.keys.shape}
    inputs = {k: normal(i, (*x, 3)) for i, (k, x) in enumerate((shapes | {"weight": (3,)}).items())}
    kinds = 1 + np.arange(np.prod(listed.key_axes), dtype=np.int32).reshape(listed.key_axes) % 2

    def ours(reduce, x, implementation=None):
        fn, key = functools.partial(layer, x["weight"], reduce), {"x": x["key"], "kind": kinds}
        options = {"pair": x["pair"], "reduce": reduce, "implementation": implementation}
        return jaxknn.pair_reduce(fn, x["query"], key, listed.build(), **options)

    def plain(reduce, x, implementation=None):
        query, key, pair = (listed.rows(x[k], k) for k in shapes)
        key = {"x": key, "kind": listed.rows(kinds, "key")}
        found = jax.vmap(functools.partial(layer, x["weight"], reduce))(query, key, pair)
        logits, terms = found if reduce == "softmax" else (None, found)
        return {name: listed.reduce(y, reduce, logits) for name, y in terms.items()}

    return inputs, ours, plain


@pytest.mark.parametrize("device", [CPU, REFERENCE], ids=lambda x: x.name)
@pytest.mark.parametrize(
    ("kind", "reduce"),
    [(kind, x) for kind in ("table", "edges") for x in ("softmax", "max", "min", "mean", "sum")]
    + [("window", "softmax")],
)
def test_results_and_gradients(in_chunks, device, kind, reduce):
    inputs, *functions = problem(LISTS[kind]())
    ours, plain = (with_gradients(functools.partial(f, reduce)) for f in functions)
    assert_close(device.run(ours, inputs), oracle(plain, inputs))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", LISTS)
def test_on_the_gpu(kind):
    inputs, *functions = problem(LISTS[kind]())
    ours, plain = (with_gradients(functools.partial(f, "softmax")) for f in functions)
    assert_close(CUDA.run(ours, inputs), oracle(plain, inputs))


def penalty(function):
    return lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(x)))


DERIVATIVES = {
    "forward": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "reverse_twice": lambda f: jax.grad(penalty(jax.grad(penalty(f)))),
    "forward_over_reverse": lambda f: lambda x: jax.jvp(jax.grad(penalty(f)), (x,), (x,))[1],
    "for_each_example": lambda f: (
        lambda x: jax.vmap(lambda q: jax.grad(penalty(f))(x | {"query": q}))(
            jnp.stack([x["query"], -x["query"]])
        )
    ),
    "shared_by_a_batch": lambda f: jax.grad(
        penalty(
            lambda x: jax.vmap(lambda w: f(x | {"weight": w}))(
                jnp.stack([x["weight"], -x["weight"]])
            )
        )
    ),
}


@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.parametrize("kind", ["table", "edges"])
def test_transformations(in_chunks, x64, kind, name):
    inputs, *functions = problem(LISTS[kind]())
    inputs = jax.tree.map(np.float64, inputs)
    got, want = (
        jax.jit(DERIVATIVES[name](functools.partial(f, "softmax")))(inputs) for f in functions
    )
    assert_close(got, want, "float64")


def test_a_map_over_neighborhoods(in_chunks):
    ends = np.random.default_rng(0).integers(-1, 6, (3, 2, 10))

    def one(x, ends):
        return jaxknn.pair_reduce(lambda q, k, _: q * k, x, x, jaxknn.Edges(*ends, 6), reduce="max")

    mapped = with_gradients(lambda x: jax.vmap(one, (None, 0))(x, ends))
    loop = with_gradients(lambda x: jax.lax.map(functools.partial(one, x), ends))
    assert_close(*(jax.jit(f)(normal(0, (6, 2))) for f in (mapped, loop)))


@pytest.mark.parametrize("kind", ["table", "edges"])
def test_empty_slots_reach_nothing_through_a_singular_function(in_chunks, kind):
    indices = np.full((9, 2), -1)  # some chunks have no pair at all
    indices[0], indices[2, 1] = (1, 2), 0
    owners = np.arange(18) // 2
    near = indices if kind == "table" else jaxknn.Edges(indices.ravel(), owners, 9)
    pair = np.where(indices >= 0, 2.0, np.nan).reshape(-1 if kind == "edges" else (9, 2))

    def term(charge, a, b, factor):
        return charge * factor / jnp.linalg.norm(a - b)

    def ours(x, charge):
        return jaxknn.pair_reduce(
            functools.partial(term, charge), x, x, near, pair=pair, reduce="sum"
        ).sum()

    def plain(x, charge):
        return sum(term(charge, x[i], x[j], 2) for i, j in [(0, 1), (0, 2), (2, 0)])

    def derivatives(energy):
        return jax.value_and_grad(lambda *x: jnp.square(jax.grad(energy)(*x)).sum(), (0, 1))

    assert_close(*(jax.jit(derivatives(f))(normal(0, (9, 3)), 1.5) for f in (ours, plain)))


@pytest.mark.parametrize("senders", [[1, -1], [-1, -1]])
def test_a_device_with_no_pair_adds_nothing_to_a_shared_parameter(senders):
    mesh, x = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2]), np.arange(2.0)

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x")
    )
    def energies(charge, senders):
        near = jaxknn.Edges(senders, 0 * senders, 2)
        return jaxknn.pair_reduce(
            lambda a, b, _: charge / (b - a), 0 * x, x % 2 * (senders[0] > 0), near, reduce="sum"
        )

    with jax.set_mesh(mesh):
        placed = jax.device_put(np.array(senders), jax.P("x"))
        gradient = jax.jit(jax.grad(lambda charge: energies(charge, placed).sum()))(3.0)
    assert gradient == (senders[0] > 0)


@pytest.mark.parametrize("kind", ["table", "edges"])
def test_ties_nan_and_empty_logits(in_chunks, kind):
    indices = np.tile(np.arange(9), (3, 1))
    near = indices if kind == "table" else jaxknn.Edges(indices.ravel(), np.arange(27) // 9, (9, 3))
    pair = np.zeros((3, 9), np.float32)
    pair[0, [2, 3, 7]], pair[1], pair[2, [0, 5]] = 1, -np.inf, (np.inf, np.nan)

    def run(fn, reduce, pair):
        pair = pair if kind == "table" else pair.ravel()
        return jaxknn.pair_reduce(fn, None, np.arange(9.0), near, pair=pair, reduce=reduce)

    largest = functools.partial(run, lambda _, __, x: x, "max")
    found, gradient = jax.jit(lambda x: (largest(x), jax.grad(lambda x: largest(x).sum())(x)))(pair)
    np.testing.assert_array_equal(found, [1, -np.inf, np.nan])
    assert np.argwhere(gradient[:2]).tolist() == [[0, 2], [1, 0]]
    means = run(lambda _, key, x: (x, key + 0 * x), "softmax", pair)
    assert_close(means[:2], np.array([jax.nn.softmax(pair[0]) @ np.arange(9), 0]))


@pytest.mark.parametrize(
    "listed",
    [table(2, 1, 1024), table(2, 1, 2048), edges(7, 5, 4096)],
    ids=["wide", "wider", "hubs"],
)
def test_sums_do_not_stall_in_bfloat16(listed):
    def total(query, key, weight):
        found = jaxknn.pair_reduce(
            lambda q, k, _: q * k * weight, query, key, listed.build(), reduce="sum"
        )
        assert found.dtype == jnp.bfloat16
        return found.sum(dtype=jnp.float32)

    ones = [jnp.ones(x, jnp.bfloat16) for x in (listed.query_axes, listed.key_axes, ())]
    sums = jax.tree.map(
        lambda x: x.sum(dtype=jnp.float32), jax.jit(jax.value_and_grad(total, (0, 1, 2)))(*ones)
    )
    assert_close(jax.tree.leaves(sums), [len(listed.places)] * 4, "bfloat16")


def test_random_keys_complex_leaves_and_a_custom_vjp():
    @jax.custom_vjp
    def doubled_gradient(x):
        return x

    doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    listed, fn = table(), lambda key, z, _: doubled_gradient(jax.random.uniform(key) * jnp.abs(z))
    keys, z = jax.random.split(jax.random.key(0), 11), normal(0, 7) + 1j * normal(1, 7)

    def plain(z):
        return listed.reduce(
            jax.vmap(fn)(listed.rows(keys, "query"), listed.rows(z, "key"), None), "sum"
        )

    def ours(z):
        return jaxknn.pair_reduce(fn, keys, z, listed.build(), reduce="sum")

    got, want = (jax.jit(jax.grad(penalty(f)))(z) for f in (ours, plain))
    assert_close((got.real, got.imag), (want.real, want.imag))


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "export"])
def test_a_sharded_or_exported_batch(in_chunks, how):
    inputs, ours, _ = problem(edges())
    keys, weight = normal(5, (2, 7, 3)), inputs["weight"]

    def batched(keys, weight):
        return jax.vmap(lambda key: ours("softmax", inputs | {"key": key, "weight": weight}))(keys)

    want = jax.jit(with_gradients(lambda x: batched(*x)))((keys, weight))
    kind = jax.sharding.AxisType.Explicit if how == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    if how == "shard_map":
        batched = jax.shard_map(
            batched, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
        )
    if how == "export":
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 7, 3"), keys.dtype)
        exported = jax.export.export(jax.jit(batched), disabled_checks=jaxknn.export_checks())
        batched = exported(shape, weight).call
    else:
        keys = jax.device_put(keys, jax.NamedSharding(mesh, jax.P("x")))
    assert_close(jax.jit(with_gradients(lambda x: batched(*x)))((keys, weight)), want)


@pytest.mark.parametrize(("queries", "keys", "slots"), [(0, 4, 3), (3, 0, 3), (3, 4, 0)])
def test_no_pairs(queries, keys, slots):
    def function(key, implementation):
        indices = np.zeros((queries, slots), int)
        return jaxknn.pair_reduce(
            lambda _, k, __: (k[0], k), None, key, indices, implementation=implementation
        )

    for device in CPU, REFERENCE:
        found, gradient = device.run(with_gradients(function), normal(0, (keys, 2)))
        assert found.shape == (queries, 2) and not found.any() and not gradient.any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"fn": lambda q, k, p: k}, ValueError, "expected (logit, message)"),
        (
            {"fn": lambda q, k, p: (k, k[:2])},
            ValueError,
            "fn's logit has shape (3,) and fn's message has",
        ),
        ({"fn": lambda q, k, p: (k, {"n": k > 0})}, TypeError, "fn's message['n'] has dtype bool"),
        ({"fn": lambda q, k, p: None, "reduce": "sum"}, ValueError, "fn's message is None"),
        ({"fn": "sum"}, TypeError, "expected a function of (query, key, pair)"),
        ({"reduce": "prod"}, ValueError, "reduce is 'prod'"),
        (
            {"query": [np.ones(4)]},
            ValueError,
            "query[0] has shape (4,); it must start with the queries' axes, (5,)",
        ),
        ({"pair": np.ones((5, 3))}, ValueError, "it must start with the pairs' axes, (5, 2)"),
        ({"key": None}, ValueError, "key has no leaf, but is needed for the number of keys"),
        ({"key": None, "neighborhood": (3,)}, ValueError, "needed for the grid of a window"),
        ({"neighborhood": np.zeros((2, 5, 2), int)}, ValueError, "no batch axes. Use vmap"),
    ],
)
def test_errors(changes, error, message):
    given = {"fn": lambda q, k, p: (k, k), "query": None, "key": np.ones((4, 3), np.float32)}
    with pytest.raises(error, match=re.escape(message)):
        jaxknn.pair_reduce(**given | {"neighborhood": np.zeros((5, 2), int)} | changes)
