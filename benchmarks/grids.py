"""`neighborhood_attention`, and the two steps of `compat.natten`."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from benchmarks.case import Case, Function, Take, Workload, features, normal, with_each_scatter
from jaxknn import Window
from jaxknn.compat import natten

_Inputs = dict[str, jax.Array]


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], -1, *x.shape[-2:])


def _slots(window: Window, x: _Inputs, rows: Any = slice(None)) -> tuple[jax.Array, jax.Array]:
    """The keys of some queries, and their bias."""
    grid, count = x["query"].shape[1:-2], math.prod(window.size)
    indices = window.indices(grid).reshape(-1, count)[rows]
    bias = jnp.where(indices < 0, -jnp.inf, 0)[..., None]
    if "position_bias" in x:
        table = x["position_bias"].reshape(len(x["position_bias"]), -1).T.astype("f")
        bias += table[window.bias_indices(grid).reshape(-1, count)[rows]]
    return indices, bias


def _by_gather(window: Window, x: _Inputs, _: None) -> jax.Array:
    indices, bias = _slots(window, x)
    query, key, value = (_flat(x[name]) for name in ("query", "key", "value"))
    logits = (query[:, :, None].astype("f") * key[:, indices]).sum(-1)
    weights = jax.nn.softmax(logits * query.shape[-1] ** -0.5 + bias, 2)
    return (
        (weights[..., None] * value[:, indices])
        .sum(2)
        .astype(value.dtype)
        .reshape(x["query"].shape)
    )


def _line(window: Window, axis: int) -> Window:
    given = dataclasses.asdict(window).items()
    own: Any = {k: v[axis : axis + 1] if isinstance(v, tuple) else v for k, v in given}
    return Window(**own)


@functools.cache
def _keys_on(line: Window, length: int) -> np.ndarray:
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(jax.jit(lambda: line.indices([length])).lower().compile()())


def _by_tiles(window: Window, take: Take, x: _Inputs, _: None) -> jax.Array:
    """Matrix products between each tile of queries and the box of keys around it, under a mask."""
    grid = x["query"].shape[1:-2]
    query, key, value = x["query"], x["key"], x["value"]
    tiles, masks, offsets = [], [], []
    for axis, length in enumerate(grid):
        line = _line(window, axis)
        keys = _keys_on(line, length)
        step = line.dilation[0]
        most = max((64, 8, 4)[len(grid) - 1], line.stride[0])
        extent = next(n for n in range(most, 0, -1) if length // step % n == 0)
        own = np.arange(length).reshape(-1, step).T.reshape(-1, extent)
        lowest, highest = np.where(keys < 0, length, keys).min(1)[own], keys.max(1)[own]
        if line.periodic[0]:
            lowest = keys[own, 0] - length * (keys[own, 0] > own)
            highest = lowest + step * (line.size[0] - 1)
        first = lowest.min(1)
        width = ((highest.max(1) - first) // step).max() + 1
        seen = first[:, None] + step * np.arange(width)
        tiles.append((own, seen % length))
        masks.append((lowest[..., None] <= seen[:, None]) & (seen[:, None] <= highest[..., None]))
        offsets.append(
            np.clip(
                (seen[:, None] - own[..., None]) // step + line.size[0] - 1, 0, 2 * line.size[0] - 2
            )
        )

    def combine(parts: list[Any], extents: Any) -> jax.Array:
        """Flat indices whose every axis joins that axis of all the parts."""
        total = jnp.zeros((1,) * parts[0].ndim, int)
        for part, extent in zip(parts, extents, strict=True):
            shape = np.multiply(total.shape, part.shape)
            total = jnp.expand_dims(total, range(1, 2 * part.ndim, 2)) * extent
            total = (total + np.expand_dims(part, tuple(range(0, 2 * part.ndim, 2)))).reshape(shape)
        return total

    queries, boxes = (combine(list(parts), grid) for parts in zip(*tiles, strict=True))
    bias = jnp.where(combine([~mask for mask in masks], [1] * len(grid)) > 0, -jnp.inf, 0)[:, None]
    if "position_bias" in x:
        table = x["position_bias"].astype("f")
        bias += table.reshape(len(table), -1)[:, combine(offsets, table.shape[1:])].swapaxes(0, 1)
    product = functools.partial(jnp.einsum, precision="highest")
    logits = product(
        "btqhd,btkhd->bthqk",
        take(_flat(query), np.s_[:, queries]),
        take(_flat(key), np.s_[:, boxes]),
        preferred_element_type="f",
    )
    weights = jax.nn.softmax(logits * query.shape[-1] ** -0.5 + bias).astype(value.dtype)
    output = product("bthqk,btkhd->btqhd", weights, take(_flat(value), np.s_[:, boxes]))
    return take(_flat(output), np.s_[:, jnp.argsort(queries.ravel())]).reshape(query.shape)


def grid_workload(
    shape: tuple[int, ...], window: Window, dtype: str, bias: bool = False
) -> Workload:
    inputs = features(shape, dtype)
    if bias:
        inputs["position_bias"] = normal(3, (shape[-2], *(2 * n - 1 for n in window.size)), dtype)
    tokens, slots = math.prod(shape[1:-2]), math.prod(window.size)
    rows = np.unique(np.linspace(0, tokens - 1, max(2**14 // slots, 8)).astype(int))

    def ours(x: dict[str, Any], places: Any) -> jax.Array:
        return jaxknn.neighborhood_attention(**x, window=window, **places or {})

    def reference(x: _Inputs, _: None) -> jax.Array:
        indices, bias = _slots(window, x, rows)
        arrays = _flat(x["query"])[:, rows], _flat(x["key"]), _flat(x["value"])
        return jaxknn.knn_attention(*arrays, indices, bias=bias, implementation="reference")

    pairs = math.prod(shape[:-1]) * slots
    plain: dict[str, Function] = {}
    on_cpu = jax.default_backend() == "cpu"
    if pairs < (2**28 if on_cpu else 2**31):  # beyond that the scores alone outgrow the memory
        plain |= with_each_scatter({"tiles": functools.partial(_by_tiles, window)}, dtype)
    if on_cpu and pairs * shape[-1] <= 2**28:
        plain["gather"] = functools.partial(_by_gather, window)
    checked = (lambda *x: _flat(ours(*x))[:, rows]), reference
    return Workload(inputs, None, ours, plain, checked, pairs)


def _with_rivals(work: Workload, window: Window) -> Workload:
    """cuDNN can say a causal window on a sequence, and FlexAttention any."""

    def cudnn(x: _Inputs, _: None) -> jax.Array:
        return jax.nn.dot_product_attention(
            *(x[name] for name in ("query", "key", "value")),
            is_causal=True,
            local_window_size=(window.size[0] - 1, 0),
            implementation="cudnn",
        )

    shape = work.inputs["query"].shape
    rows = np.linspace(0, math.prod(shape[1:-2]) - 1, 8).astype(int)
    places = np.transpose(np.unravel_index(rows, shape[1:-2]))
    keys = [_keys_on(_line(window, axis), length) for axis, length in enumerate(shape[1:-2])]
    flex: dict[str, Any] = {"shape": shape, "window": dataclasses.asdict(window)}
    flex["rows"] = {
        int(row): [own[at][own[at] >= 0].tolist() for own, at in zip(keys, place, strict=True)]
        for row, place in zip(rows, places, strict=True)
    }
    return dataclasses.replace(work, cudnn=cudnn if window.causal == (True,) else None, flex=flex)


def _case(
    name: str,
    shape: tuple[int, ...],
    window: Window,
    dtype: str,
    peer: str = "",
    bias: bool = False,
) -> Case:
    def build(small: bool) -> Workload:
        if not small:
            work = grid_workload(shape, window, dtype, bias)
            return _with_rivals(work, window) if peer and dtype == "bfloat16" else work
        # The batch, then the heads, then the grid shrink, to about 2^26 gathered numbers.
        cut, least = list(shape), [1, *np.multiply(window.size, window.dilation), 1]
        for axis in itertools.chain(
            [0] * 8, [len(least) - 1] * 4, list(range(1, len(least) - 1)) * 8
        ):
            if math.prod(cut) * math.prod(window.size) > 2**26 and cut[axis] // 2 >= least[axis]:
                cut[axis] //= 2
        return grid_workload(tuple(cut), window, "float32", bias)

    def times(numbers: tuple[int, ...]) -> str:
        return "x".join(map(str, numbers))

    options = [f"window {times(window.size)}"]
    options += [
        f"{k} {times(v)}"
        for k, v in (("dilation", window.dilation), ("stride", window.stride))
        if max(v) > 1
    ]
    options += ["causal"] * any(window.causal) + ["position bias"] * bias
    options += ["the last axis periodic"] * window.periodic[-1]
    return Case(
        name, ", ".join([times(shape[:-2]), f"{times(shape[-2:])} {dtype}", *options]), build, peer
    )


def _two_steps(small: bool) -> Workload:
    inputs = features((4 if small else 64, 2, 56, 56, 32), "float32" if small else "float16")
    inputs["rpb"] = normal(3, (2, 13, 13), inputs["query"].dtype)

    def steps(
        x: _Inputs, _: None, implementation: Any = None, batch: Any = slice(None)
    ) -> jax.Array:
        query, key, value = (x[name][batch] for name in ("query", "key", "value"))
        logits = natten.natten_qkrpb(query, key, x["rpb"], implementation=implementation)
        weights = jax.nn.softmax(logits * 32**-0.5)
        return natten.natten_av(weights, value, implementation=implementation)

    checked = (
        (lambda *x: steps(*x)[-1:]),
        functools.partial(steps, implementation="reference", batch=slice(-1, None)),
    )
    return Workload(inputs, None, steps, {}, checked, inputs["query"].size // 32 * 49, fused=False)


def _nearby(name: str, shape: tuple[int, ...], size: tuple[int, ...]) -> Case:
    """A size near the main cases', to compare their times per pair."""
    case = _case(name, shape, Window(size), "bfloat16")
    return dataclasses.replace(
        case, build=lambda small: dataclasses.replace(case.build(small), plain={})
    )


def _with_extra_keys(small: bool) -> Workload:
    grid = (18, 24, 24) if small else (30, 48, 80)
    row, dtype = ((1, 128), "float32") if small else ((8, 128), "bfloat16")
    inputs = features((1, *grid, *row), dtype)
    inputs |= {
        f"extra_{k}": normal(4 + i, (1, 256, *row), dtype) for i, k in enumerate(("key", "value"))
    }
    tokens, slots = math.prod(grid), math.prod(_VIDEO.size)
    rows = np.linspace(0, tokens - 1, 8).astype(int)

    def ours(x: dict[str, Any], _: None) -> jax.Array:
        return jaxknn.neighborhood_attention(**x, window=_VIDEO)

    def reference(x: _Inputs, _: None) -> jax.Array:
        indices = jnp.hstack([_slots(_VIDEO, x, rows)[0], np.tile(tokens + np.arange(256), (8, 1))])
        key, value = (jnp.hstack([_flat(x[k]), x[f"extra_{k}"]]) for k in ("key", "value"))
        return jaxknn.knn_attention(
            _flat(x["query"])[:, rows], key, value, indices, implementation="reference"
        )

    checked = (lambda *x: _flat(ours(*x))[:, rows]), reference
    return Workload(inputs, None, ours, {}, checked, tokens * row[0] * (slots + 256))


_VIDEO = Window((18, 24, 24), stride=(16, 8, 8))
_SEVEN = Window((7, 7))
# fmt: off
CASES = [
    _case("G1", (64, 56, 56, 2, 32), _SEVEN, "bfloat16", "NATTEN 0.338 / 1.74"),
    _case("G1b", (64, 56, 56, 2, 32), _SEVEN, "float16", "NATTEN 0.12: 0.431 / 1.54", bias=True),
    Case("G1c", "G1b through `natten_qkrpb`, a softmax and `natten_av`", _two_steps,
         "NATTEN 0.12: 0.431 / 1.54"),
    _case("G2", (64, 56, 56, 2, 32), Window((7, 7), dilation=8), "bfloat16",
          "NATTEN 0.136 / 0.558"),
    _case("G3", (128, 14, 14, 8, 32), _SEVEN, "bfloat16", "NATTEN 0.128 / 0.601"),
    _case("G4", (4, 256, 256, 4, 64), _SEVEN, "bfloat16", "NATTEN 0.979 / 4.99"),
    _case("G4s", (4, 80, 82, 4, 64), _SEVEN, "bfloat16"),
    _case("G5", (8, 128, 128, 4, 64), Window((13, 13)), "bfloat16", "NATTEN 0.636 / 2.47"),
    _case("G6", (4, 32768, 8, 64), Window((256,), causal=True), "bfloat16",
          "cuDNN 0.368 / FlexAttention 1.72"),
    _case("G7", (1, 16, 64, 64, 8, 64), Window((5, 7, 7)), "bfloat16", "NATTEN 1.20 / 4.35"),
    _case("G8", (1, 30, 48, 80, 8, 128), _VIDEO, "bfloat16", "NATTEN 8.86 / 56.6"),
    Case("G8x", "G8 with 256 extra keys, which add 2.5% to its pairs", _with_extra_keys),
    _case("G9", (64, 56, 56, 2, 32), _SEVEN, "float32", "NATTEN 0.972 / 6.16"),
    _case("L2", (1, 8, 180, 360, 8, 64), Window((5, 7, 7), periodic=(False, False, True)),
          "bfloat16"),
    _case("L3", (4, 128, 128, 4, 64), Window((33, 33)), "bfloat16", bias=True),
    _nearby("W1", (64, 56, 56, 2, 32), (5, 9)),
    _nearby("W2", (64, 50, 66, 2, 32), (7, 7)),
    _nearby("W3", (64, 56, 56, 3, 32), (7, 7)),
    _nearby("W4", (4, 256, 256, 4, 48), (7, 7)),
    _nearby("W5", (4, 256, 256, 4, 96), (7, 7)),
    _nearby("W6", (8, 120, 136, 3, 64), (11, 15)),
]
# fmt: on
