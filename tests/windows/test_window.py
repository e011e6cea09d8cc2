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
    """Length, size, dilation, stride, causal, periodic, clipped and before."""
    modes = "plain", "causal", "periodic", "clipped"
    for length, mode in itertools.product(range(1, longest + 1), modes):
        flags = [mode == x for x in modes[1:]]
        for size, dilation in itertools.product(range(1, length + 3), repeat=2):
            may_be_short = mode in ("causal", "clipped") and (length < 8 or size * dilation < 20)
            for stride in range(1, size + 1):
                whole = mode != "periodic" or length % (stride * dilation) == 0
                if whole and (size * dilation <= length or may_be_short):
                    is_free = stride == 1 and mode in ("periodic", "clipped")
                    for before in range(size) if is_free else [size // 2]:
                        yield length, size, dilation, stride, *flags, before


def with_frames(axes):
    """Adds the number of queries, the entry's length and the offset: the usual ones, and others."""
    random = np.random.default_rng(0)
    for axis in axes:
        keys, size, dilation, stride, causal, periodic, clipped, _ = axis
        yield *axis, keys, keys, 0
        least = 0 if causal or clipped else size * dilation
        length = random.choice([0, *range(least, keys + 1, stride * dilation if periodic else 1)])
        length -= length % (stride * dilation) * periodic
        queries, offset = (keys, 0) if periodic else random.integers([1, -3], keys + 2)
        yield *axis, queries, length * (length >= least), offset


def by_definition(_, size, dilation, stride, causal, periodic, clipped, before, *frame):
    """(query, slot, key, bias index) for every slot that is not empty."""
    queries, length, offset = frame
    for query in (i for i in range(queries) if 0 <= i + offset < length):
        place, group = divmod(query + offset, dilation)
        count = len(range(group, length, dilation))
        leader = place // stride * stride + (stride - 1 if causal else stride // 2)
        if periodic or clipped:
            first = leader - before
        elif causal:
            first = max(min(leader, count - 1) - size + 1, 0)
        else:
            first = min(max(min(leader, count - 1) - size // 2, 0), count - size)
        for slot, seen in enumerate(range(first, first + size)):
            if periodic or 0 <= seen <= (place if causal else count - 1):
                yield query, slot, group + dilation * (seen % count), seen - place + size - 1


@pytest.mark.emulator
def test_the_kernels_geometry_both_ways_on_every_small_axis():
    axes = list(with_frames(small_axes(18)))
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
        _, size, dilation, stride, causal, periodic, clipped, before = axis
        window = Window(
            [size],
            dilation=dilation,
            stride=stride,
            causal=causal,
            periodic=periodic,
            border="clip" if clipped else "shift",
            before=None if before == size // 2 else before,
        )
        keys, offsets = (
            np.asarray(window.indices([length])),
            np.asarray(window.bias_indices([length])),
        )
        found = [(q, s, keys[q, s], offsets[q, s]) for q, s in np.argwhere(keys != -1)]
        assert found == list(by_definition(*axis, length, length, 0)), axis


def test_a_prefix_has_the_last_slots_and_counts_once():
    indices = Window((3,), causal=True, prefix=2).indices((12,))
    assert indices[np.array([0, 3, 9])].tolist() == [
        [0, -1, -1, -1, -1],
        [1, 2, 3, 0, -1],
        [7, 8, 9, 0, 1],
    ]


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


CLIPPED, PREFIX = Window((3,), border="clip"), Window((3,), causal=True, prefix=2)
ERRORS = {
    r"size is 7; expected a tuple.*\(7, 7\)": lambda: attend(7),
    r"1 to 3 ints": lambda: Window((1, 1, 1, 1)),
    r"size on axis 1 is 0": lambda: Window((3, 0)),
    r"size on axis 0 is 2\.5": lambda: Window((2.5,)),
    r"dilation is \(1, 2, 3\).*2 axes": lambda: Window((3, 3), dilation=(1, 2, 3)),
    r"stride on axis 1 is 4; expected at most size, 3": lambda: Window((5, 3), stride=4),
    r"causal on axis 0 is 'yes'": lambda: Window((3,), causal="yes"),
    r"Axis 0 is both causal and periodic": lambda: Window((3,), causal=True, periodic=True),
    r"border on axis 0 is 'wrap'": lambda: Window((3,), border="wrap"),
    r"both clipped and periodic": lambda: Window((3,), border="clip", periodic=True),
    r"before on axis 0 is 3; expected less": lambda: Window((3,), border="clip", before=3),
    r"before on axis 0 is -1": lambda: Window((3,), border="clip", before=-1),
    r"before on axis 1 is 1, but needs": lambda: Window((3, 3), border=("clip", "shift"), before=1),
    r"before on axis 0 is 0, but": lambda: Window((3,), border="clip", stride=2, before=0),
    r"before on axis 0 is 2, but": lambda: Window((3,), border="clip", causal=True, before=2),
    r"prefix is 2, but needs a causal": lambda: Window((3,), prefix=2),
    r"prefix is 1, but needs": lambda: Window((3,), causal=True, dilation=2, prefix=1),
    r"position_bias does not go with a prefix": lambda: attend(PREFIX, position_bias=ones(2, 5)),
    r"segment_ids do not go with a prefix": lambda: attend(PREFIX, segment_ids=np.arange(8)),
    r'shifts at the borders of axis 0.*border="clip".*lengths': lambda: attend(
        segment_ids=np.arange(8)
    ),
    r"segment_ids has shape \(7,\)": lambda: attend(CLIPPED, segment_ids=np.arange(7)),
    r"segment_ids has 4294967296": lambda: attend(CLIPPED, segment_ids=np.full(8, 2**32)),
    r"lengths has shape \(3,\).*lengths\[\.\.\., None\]": lambda: attend(lengths=[3, 4, 5]),
    r"lengths has 9 on axis 0; expected 0 to .* 8": lambda: attend(lengths=[9]),
    r"lengths has -1 on axis 0": lambda: attend(CLIPPED, lengths=np.int32([[4], [-1]])),
    r"lengths has 2 on axis 0, less than": lambda: attend(lengths=[[8], [2]]),
    r"lengths has 5 on axis 0; being periodic": lambda: attend(
        Window((3,), stride=2, periodic=True), lengths=[5]
    ),
    r"lengths has shape \(3, 1\).*broadcast": lambda: attend(
        query=(2, 8, 2, 4), lengths=[[3], [4], [5]]
    ),
    r"query_offset has shape \(\); expected \[\.\.\., 2\]": lambda: attend(
        (3, 3), (4, 4, 1, 2), query_offset=1
    ),
    r"query has shape \(0, 2, 4\).*1 or more": lambda: attend(
        query=(0, 2, 4), key=(8, 2, 4), query_offset=0
    ),
    r"has length 0; expected 1 or more": lambda: attend(CLIPPED, (0, 2, 4)),
    r"axis_name does not go with lengths": lambda: attend(lengths=[4], axis_name="x"),
    r"axis_name does not go with query_offset": lambda: attend(query_offset=0, axis_name="x"),
    r"axis_name does not go with a prefix": lambda: attend(PREFIX, axis_name="x"),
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


@pytest.mark.parametrize("name", ["key_mask", "segment_ids", "lengths", "query_offset"])
def test_no_placement_is_a_float(name):
    with pytest.raises(TypeError, match=f"{name} has dtype float32"):
        attend(CLIPPED, **{name: ones(8)})
