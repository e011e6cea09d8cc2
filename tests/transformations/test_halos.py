"""Grids split over four and eight simulated CPU devices."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from helpers import assert_close, attend_in, collectives, grid_problem, normal, with_gradients
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxknn
from jaxknn import Window


def make_mesh(axis_type=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=devices
    )


def split(window, axis_name, mesh, inputs, mask, implementation=None, check_vma=True):
    """The function on shards, and its arguments in place. They have one batch axis."""
    grid = P(None, *axis_name)
    specs = {name: grid if name in ("query", "key", "value") else P() for name in inputs}
    specs = specs, jax.tree.map(lambda _: grid, mask)

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=grid, check_vma=check_vma)
    def function(inputs, mask):
        options = mask if isinstance(mask, dict) else {"key_mask": mask}
        return attend_in(window)(inputs, options | {"axis_name": axis_name}, implementation)

    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return function, jax.device_put((inputs, mask), shardings)


EVERYTHING = {"bias": True, "mask": True, "extras": 3, "key_heads": 1, "dim": 4, "batch": (2,)}


@pytest.mark.parametrize(
    ("window", "grid", "axis_name", "sizes", "options"),
    [
        (Window((7,)), (32,), ("x",), {"x": 8}, {}),
        (
            Window((6,), dilation=2, stride=2, causal=True),
            (32,),
            (("x", "y"),),
            {"x": 2, "y": 2},
            {},
        ),
        (Window((3, 4), periodic=(False, True)), (48, 32), ("x", "y"), {"x": 4, "y": 2}, {}),
        (
            Window((4, 3), stride=(3, 1), dilation=(1, 2)),
            (6, 16),
            ("y", "x"),
            {"x": 4, "y": 2},
            {"implementation": "steps"},
        ),
        (
            Window((2, 3, 3), periodic=True),
            (3, 4, 8),
            (None, "y", "x"),
            {"x": 4, "y": 1},
            {"check_vma": False},
        ),
        (
            Window((2, 3, 2), causal=(True, False, False)),
            (4, 4, 4),
            ("x", "y", "z"),
            {"x": 2, "y": 2, "z": 2},
            {"implementation": "reference"},
        ),
    ],
    ids=["1d", "two_mesh_axes", "2d", "steps", "unchecked", "3d"],
)
def test_results_and_gradients_equal_the_whole_grids(window, grid, axis_name, sizes, options):
    arguments = grid_problem(window, grid, **EVERYTHING)
    function, placed = split(window, axis_name, make_mesh(**sizes), *arguments, **options)
    compiled = jax.jit(with_gradients(function)).lower(*placed).compile()
    assert_close(compiled(*placed), jax.jit(with_gradients(attend_in(window)))(*arguments))
    assert collectives(compiled) == {"collective-permute", "all-reduce"}


def test_borders_and_segments():
    window = Window((4, 5), border=("clip", "shift"), periodic=(False, True), before=(3, 1))
    inputs, mask = grid_problem(window, (48, 8), **EVERYTHING)
    ids = np.cumsum(normal(0, mask.shape) > 1.5, 1, dtype=np.int32) % 3 - 1
    arguments = inputs, {"key_mask": mask, "segment_ids": ids}
    function, placed = split(window, ("x", "y"), make_mesh(x=2, y=2), *arguments)
    want = jax.jit(with_gradients(attend_in(window)))(*arguments)
    assert_close(jax.jit(with_gradients(function))(*placed), want)


def test_an_explicit_mesh_and_second_order():
    window, mesh = Window((3, 3)), make_mesh(AxisType.Explicit, x=4)
    arguments = grid_problem(window, (3, 8), **EVERYTHING)

    def second(function):
        return jax.jit(with_gradients(lambda *x: with_gradients(function)(*x)[1]))

    want = second(attend_in(window))(*arguments)
    with jax.set_mesh(mesh):
        function, placed = split(window, (None, "x"), mesh, *arguments)
        assert_close(second(function)(*placed), want)


def test_only_halos_travel():
    window = Window((3, 7), dilation=(1, 2), periodic=(False, True))
    arguments = grid_problem(window, (5, 240), batch=(1,))
    function, placed = split(window, (None, "x"), make_mesh(x=4), *arguments)
    compiled = jax.jit(function).lower(*placed).compile()
    assert collectives(compiled) == {"collective-permute"}
    sent = re.findall(r"= f32\[([\d,]+)\]\S* collective-permute", compiled.as_text())
    assert sent == ["1,5,6,2,16"] * 4


@pytest.mark.parametrize("kind", ["plain", "causal", "periodic", "clip"])
@pytest.mark.parametrize(("shards", "own"), [(2, 6), (4, 6), (3, 72)])
def test_every_small_window_that_is_accepted_is_right(kind, shards, own):
    mesh, accepted = make_mesh(x=shards), []
    inputs, _ = grid_problem(Window((1,)), (shards * own,), heads=1, dim=2, batch=(1,))
    arrays = [inputs[name] for name in ("query", "key", "value")]

    def attend(windows, axis_name, *arrays):
        return [jaxknn.neighborhood_attention(*arrays, x, axis_name=axis_name) for x in windows]

    def on_shards(windows):
        function = functools.partial(attend, windows, "x")
        return jax.shard_map(function, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x"))

    for size, (stride, dilation) in itertools.product(range(1, 13), [(1, 1), (2, 1), (3, 2)]):
        if stride <= size <= shards * own // dilation:
            flags = {"plain": {}, "clip": {"border": "clip"}}.get(kind, {kind: True})
            window = Window((size,), stride=stride, dilation=dilation, **flags)
            try:
                jax.eval_shape(on_shards([window]), *arrays)
                accepted.append(window)
            except ValueError as error:
                assert "less than the halo" in str(error) and size * dilation > own
    got = jax.jit(on_shards(accepted))(*arrays)
    assert_close(got, jax.jit(functools.partial(attend, accepted, None))(*arrays))


@pytest.mark.parametrize(
    ("window", "axis_name", "message"),
    [
        (
            Window((3, 9)),
            (None, "x"),
            "split 4 ways over 'x', has length 4, less than the halo of 5",
        ),
        (
            Window((3, 3), dilation=(1, 3)),
            (None, "x"),
            "has length 4; that must be a multiple of stride * dilation, 1 * 3",
        ),
        (Window((3, 17)), (None, "x"), "has length 16, less than the window's size * dilation"),
        (Window((3, 3)), "x", "for each of the grid's 2 axes"),
        (Window((3, 3)), ("x", "x"), "a mesh axis can split only one grid axis"),
        (Window((3, 3)), (None, "y"), "axis_name has 'y', which is not a mesh axis here"),
    ],
)
def test_errors(window, axis_name, message):
    def attend(x):
        return jaxknn.neighborhood_attention(x, x, x, window, axis_name=axis_name)

    function = jax.shard_map(
        attend, mesh=make_mesh(x=4), in_specs=P(None, "x"), out_specs=P(None, "x")
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(function, np.zeros((4, 16, 1, 2), "f"))
