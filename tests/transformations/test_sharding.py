"""Batch and heads stay sharded, on eight simulated CPU devices."""

import contextlib
import functools

import jax
import pytest
from helpers import assert_close, collectives, with_gradients
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P


def make_mesh(axis_type):
    return jax.make_mesh((2, 4), ("batch", "heads"), (axis_type,) * 2, devices=jax.devices("cpu"))


def specs(inputs, structure, batched):
    """The batch over one mesh axis, and the heads over the other wherever they divide."""

    def spec(name, x):
        entries = [None] * x.ndim
        axis = {"bias": -1, "position_bias": 0}.get(name, -2)
        if x.ndim and name != "structure" and x.shape[axis] % 4 == 0:
            entries[axis] = "heads"
        if name in batched and x.ndim and name != "position_bias":
            entries[0] = "batch"
        return P(*entries)

    return {name: spec(name, x) for name, x in inputs.items()}, spec("structure", structure)


def problem(kind, key_heads, shared):
    inputs, structure = kind.problem(batch=(4,), heads=8, key_heads=key_heads)
    single, single_structure = kind.problem(heads=8, key_heads=key_heads)
    inputs |= {name: single[name] for name in shared if name in single}
    arguments = inputs, single_structure if "structure" in shared else structure
    return arguments, specs(*arguments, {*inputs, "structure"} - set(shared))


@functools.cache
def on_one_device(kind, key_heads, shared, implementation=None):
    arguments, _ = problem(kind, key_heads, shared)
    return jax.jit(with_gradients(kind.attend), static_argnums=2)(*arguments, implementation)


def place(mesh, arguments, specs):
    return jax.device_put(arguments, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


@pytest.mark.parametrize("mode", ["automatic", "explicit", "explicit_without_context"])
@pytest.mark.parametrize(
    ("key_heads", "shared"),
    [(8, ()), (4, ("structure",)), (2, ()), (1, ()), (8, ("key", "value", "structure"))],
    ids=str,
)
def test_no_all_gather(kind, implementation, mode, key_heads, shared):
    arguments, layout = problem(kind, key_heads, shared)
    mesh = make_mesh(AxisType.Auto if mode == "automatic" else AxisType.Explicit)
    want = on_one_device(kind, key_heads, shared, "reference")
    function = functools.partial(kind.attend, implementation=implementation)
    with jax.set_mesh(mesh) if mode == "explicit" else contextlib.nullcontext():
        placed = place(mesh, arguments, layout)
        compiled = jax.jit(with_gradients(function)).lower(*placed).compile()
        (output, _), _ = got = compiled(*placed)
        assert collectives(jax.jit(function).lower(*placed).compile()) == set()
    assert collectives(compiled) <= {"all-reduce"}  # the gradients of what is shared
    assert output.sharding.is_equivalent_to(placed[0]["query"].sharding, output.ndim)
    assert_close(got, want)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_eagerly_and_under_vmap(kind, axis_type):
    arguments, layout = problem(kind, 4, ("structure",))
    mesh = make_mesh(axis_type)
    want = on_one_device(kind, 4, ("structure",))
    axes = {name: 0 if "batch" in spec else None for name, spec in layout[0].items()}
    with jax.set_mesh(mesh):
        placed = place(mesh, arguments, layout)
        assert_close(with_gradients(kind.attend)(*placed), want)
        mapped = jax.jit(with_gradients(jax.vmap(kind.attend, (axes, None))))
        assert collectives(mapped.lower(*placed).compile()) <= {"all-reduce"}
        assert_close(mapped(*placed), want)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_second_order(kind, axis_type):
    arguments, layout = problem(kind, 4, ("structure",))
    second = with_gradients(lambda *x: with_gradients(kind.attend)(*x)[1])
    want = jax.jit(second)(*arguments)
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(second)(*place(mesh, arguments, layout)), want)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_tokens_are_gathered_and_right(kind, axis_type):
    inputs, structure = kind.problem()
    want = with_gradients(kind.attend)(inputs, structure)
    mesh = make_mesh(axis_type)
    layout = {name: P("batch") if name == "key" else P() for name in inputs}, P()
    with jax.set_mesh(mesh):
        placed = place(mesh, (inputs, structure), layout)
        assert_close(jax.jit(with_gradients(kind.attend))(*placed), want)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", [{"batch", "heads"}, {"batch"}], ids=["whole", "partial"])
def test_shard_map(kind, implementation, check_vma, manual):
    arguments, layout = problem(kind, 4, ("key", "structure"))
    want = on_one_device(kind, 4, ("key", "structure"))
    mesh = make_mesh(AxisType.Auto)

    def keep(spec):
        return P(*(entry if entry in manual else None for entry in spec))

    query = keep(layout[0]["query"])
    function = jax.shard_map(
        functools.partial(kind.attend, implementation=implementation),
        mesh=mesh,
        in_specs=jax.tree.map(keep, layout),
        out_specs=(query, P(*query[:-1])),
        axis_names=manual,
        check_vma=check_vma,
    )
    assert_close(jax.jit(with_gradients(function))(*place(mesh, arguments, layout)), want)
