"""The geometry of windows: the definition, and the kernels' closed forms in both directions."""

import itertools
import subprocess

import emulator
import jax
import numpy as np
import pytest
from helpers import normal

import jaxknn
from jaxknn import Window


def small_axes(longest):
    for length, mode in itertools.product(range(1, longest + 1), ["plain", "causal", "periodic"]):
        for size, dilation in itertools.product(range(1, length + 1), repeat=2):
            for stride in range(1, size + 1):
                whole = mode != "periodic" or length % (stride * dilation) == 0
                if size * dilation <= length and whole:
                    yield length, size, dilation, stride, mode == "causal", mode == "periodic"


def by_definition(length, size, dilation, stride, causal, periodic):
    """(query, slot, key, bias index) for every slot that is not empty."""
    for query in range(length):
        group, place = query % dilation, query // dilation
        count = len(range(group, length, dilation))
        leader = place // stride * stride + (stride - 1 if causal else stride // 2)
        if periodic:
            first = leader - size // 2
        elif causal:
            first = max(min(leader, count - 1) - size + 1, 0)
        else:
            first = min(max(min(leader, count - 1) - size // 2, 0), count - size)
        for slot, seen in enumerate(range(first, first + size)):
            if not (causal and seen > place):
                yield query, slot, group + dilation * (seen % count), seen - place + size - 1


@pytest.mark.emulator
def test_the_kernels_geometry_both_ways_on_every_small_axis():
    axes = list(small_axes(18))
    lines = "".join(" ".join(str(int(x)) for x in axis) + "\n" for axis in axes)
    program = emulator.program().with_name("window_links")
    found = subprocess.run([program], input=lines, capture_output=True, text=True, check=True)
    rows = [
        np.array(line.split(), int).reshape(-1, 4).tolist() for line in found.stdout.splitlines()
    ]
    for axis, by_query, by_key in zip(axes, rows[::2], rows[1::2], strict=True):
        assert by_query == sorted(by_key) == [list(x) for x in by_definition(*axis)], axis


@pytest.mark.parametrize("length", [1, 6, 7, 12])
def test_the_reference_on_every_small_axis(length):
    for axis in (axis for axis in small_axes(length) if axis[0] == length):
        _, size, dilation, stride, causal, periodic = axis
        window = Window([size], dilation=dilation, stride=stride, causal=causal, periodic=periodic)
        keys, offsets = (
            np.asarray(window.indices([length])),
            np.asarray(window.bias_indices([length])),
        )
        found = [(q, s, keys[q, s], offsets[q, s]) for q, s in np.argwhere(keys != -1)]
        assert found == list(by_definition(*axis)), axis


def test_an_even_window_has_more_keys_before_its_query():
    indices = Window((8,)).indices((9,))
    assert indices[:, 0].tolist() == [0, 0, 0, 0, 0, 1, 1, 1, 1]
    assert (indices[4] - 4).tolist() == [-4, -3, -2, -1, 0, 1, 2, 3]


def test_axes_combine_in_row_major_order():
    window = Window((2, 3), causal=(True, False))
    assert window.indices((3, 4))[2, 3].tolist() == [5, 6, 7, 9, 10, 11]
    assert window.indices((3, 4))[0, 0].tolist() == [0, 1, 2, -1, -1, -1]
    assert window.bias_indices((3, 4))[2, 3].tolist() == [0, 1, 2, 5, 6, 7]


def test_a_window_is_a_static_value():
    window = Window([3, np.int64(5)], dilation=2, causal=[True, False])
    assert window == Window((3, 5), dilation=(2, 2), causal=(True, False)) != Window((3, 5))
    assert len({window, Window((3, 5), dilation=2, causal=(True, False))}) == 1
    with pytest.raises(AttributeError):
        window.size = (1, 1)
    x = normal(0, (6, 10, 1, 2))
    np.testing.assert_array_equal(jax.jit(jaxknn.scores)(x, x, window), jaxknn.scores(x, x, window))
    np.testing.assert_array_equal(jaxknn.scores(x, x, (3, 5)), jaxknn.scores(x, x, Window((3, 5))))


def ones(*shape):
    return np.ones(shape, np.float32)


def attend(window=(3,), query=(8, 2, 4), key=None, value=None, **options):
    shapes = query, key or query, value or key or query
    arrays = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    return jax.eval_shape(lambda *x: jaxknn.neighborhood_attention(*x, window, **options), *arrays)


ERRORS = {
    r"size is 7; expected a tuple.*\(7, 7\)": lambda: attend(7),
    r"1 to 3 ints": lambda: Window((1, 1, 1, 1)),
    r"size on axis 1 is 0": lambda: Window((3, 0)),
    r"size on axis 0 is 2\.5": lambda: Window((2.5,)),
    r"dilation is \(1, 2, 3\).*2 axes": lambda: Window((3, 3), dilation=(1, 2, 3)),
    r"stride on axis 1 is 4; expected at most size, 3": lambda: Window((5, 3), stride=4),
    r"causal on axis 0 is 'yes'": lambda: Window((3,), causal="yes"),
    r"Axis 0 is both causal and periodic": lambda: Window((3,), causal=True, periodic=True),
    r"slots in \(5000, 5000\) is 25,000,000": lambda: Window((5000, 5000)),
    r"grid is \(4,\)": lambda: Window((3, 3)).indices((4,)),
    r"Axis 0 .* length 2, .* size \* dilation, 3 \* 1 = 3": lambda: attend(query=(2, 1, 4)),
    r"Axis 1 .*\(9, 8, 1, 4\) has length 8.* 3 \* 3 = 9": lambda: attend(
        Window((3, 3), dilation=3), (9, 8, 1, 4)
    ),
    r"length 8; being periodic.* 3 \* 1 = 3": lambda: attend(Window((3,), stride=3, periodic=True)),
    r"\(4, 2, 4\).*\(6, 2, 4\).*axis 0 the lengths are 4 and 6": lambda: attend(
        (3,), (4, 2, 4), (6, 2, 4)
    ),
    r"value has shape \(9, 2, 4\).*8 and 9": lambda: attend(value=(9, 2, 4)),
    r"\(3, 13, 13\); expected \[2, 13\]": lambda: attend((7,), position_bias=ones(3, 13, 13)),
    r"\(2, 4\); expected \[2, 5\].*axis 1": lambda: attend(position_bias=ones(2, 4)),
    r"key_mask has shape \(7,\).*8 and 7": lambda: attend(key_mask=np.ones(7, bool)),
    r"key_mask has shape \(3, 8\).*broadcast": lambda: attend(
        query=(2, 8, 2, 4), key_mask=np.ones((3, 8), bool)
    ),
    r"extra_value is None": lambda: attend(extra_key=ones(1, 2, 4)),
    r"extra_key has shape \(1, 2, 5\)": lambda: attend(
        extra_key=ones(1, 2, 5), extra_value=ones(1, 2, 4)
    ),
    r"X, Y, heads, dim.*Add a heads axis": lambda: attend((3, 3), (8, 8, 4)),
    r"length of axis 0.*limit is 1,073,741,824": lambda: attend(query=(2**30 + 1, 1, 1)),
    r"logits must be \[\.\.\., 8, 3, heads\]": lambda: jaxknn.softmax(ones(8, 4, 2), (3,)),
    r"weights must be \[\.\.\., 8, 3, heads\]": lambda: jaxknn.aggregate(
        ones(7, 3, 2), ones(8, 2, 4), (3,)
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


def test_a_mask_must_be_boolean():
    with pytest.raises(TypeError, match="key_mask has dtype float32"):
        attend(key_mask=ones(8))
