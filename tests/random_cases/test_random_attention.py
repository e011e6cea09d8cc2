"""Attention of random shapes, dtypes and options against NumPy, with every gradient."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpy_oracle
from backends import ON_GPU
from cases import Case
from helpers import with_pair_options

import jaxknn


def expect_softmax(case, token_axes, pairs_of, bias_of, slots=0, real_queries=None):
    """Fills in the oracle's results, and gives the cotangents.

    `pairs_of(entry, head)` is the queries, keys, places and numbers of the filled slots.
    Those of extra keys start at `slots`, and `real_queries(entry)` see them.
    `bias_of(arrays, entry, head, prefix, places)` is a flat view of the bias or its gradient and an
    index, or None.
    """
    cotangents = {
        "output": case.d_output,
        "logsumexp": case.cotangent(case.d_output.shape[len(case.batch) : -1]),
    }
    case.want = {name: np.zeros(x.shape) for name, x in cotangents.items()}
    if rate := case.options.get("dropout_rate"):
        seeds = jax.random.bits(case.options["dropout_rng"], case.d_output.shape[:-1], "uint32")
        seeds = np.asarray(seeds)[..., None]
    for entry, head in case.each_head():

        def rows(array, axes=token_axes, entry=entry, head=head):
            return case.rows(array, entry, head, axes)

        def with_extras(arrays, name):
            extra = name.replace("key", "extra_key").replace("value", "extra_value")
            return [rows(arrays[name]), *([rows(arrays[extra], 1)] if extra in arrays else [])]

        i, j, places, numbers = pairs_of(entry, head)
        bias = bias_of(case.wide, entry, head, "", places)
        logits = np.zeros(len(i)) if bias is None else bias[0][bias[1]]
        kept = np.flatnonzero(logits > -np.inf)
        query, (own_keys, *extra) = rows(case.wide["query"]), with_extras(case.wide, "key")
        everyone, extras = np.indices((len(query), len(extra[0]) if extra else 0)).reshape(2, -1)
        if real_queries:
            everyone, extras = np.stack([everyone, extras])[
                :, np.isin(everyone, real_queries(entry))
            ]
        queries = np.r_[i[kept], everyone]
        options = {"soft_cap": case.options.get("soft_cap")}
        if rate:
            numbers = np.r_[numbers[kept], slots + extras]
            options["kept"] = numpy_oracle.dropout(rows(seeds)[queries, 0], numbers, rate)
        if "sinks" in case.inputs:
            options["sink"] = case.entry_of(case.wide["sinks"], entry, 1)[head]
        adders = {}
        for side in ("key", "value") if case.pairs else ():
            flat = np.ravel_multi_index(places, case.pairs)[kept]
            options[f"pair_{side}"], adders[side] = case.pair_rows(side, entry, head, flat)
        if "vector" in case.inputs:
            options["additive"] = case.wide["vector"][head], 0.2
        found = numpy_oracle.attention(
            query,
            np.concatenate([own_keys, *extra]),
            np.concatenate(with_extras(case.wide, "value")),
            (queries, np.r_[j[kept], extras + len(own_keys)]),
            case.wide["scale"],
            np.r_[logits[kept], 0 * extras],
            rows(cotangents["output"]),
            rows(cotangents["logsumexp"][..., None])[:, 0],
            **options,
        )
        for side, add in adders.items():
            add(found[f"d_pair_{side}"])
        if "vector" in case.inputs:
            case.want["d_vector"][head] += found["d_vector"]
        if options.get("sink", -np.inf) > -np.inf:
            case.entry_of(case.want["d_sinks"], entry, 1)[head] += found["d_sink"].sum()
        rows(case.want["output"])[:] = found["output"]
        rows(case.want["logsumexp"][..., None])[:, 0] = found["logsumexp"]
        rows(case.want["d_query"])[:] = found["d_query"]
        for name in "d_key", "d_value":
            for view, part in zip(
                with_extras(case.want, name), np.split(found[name], [len(own_keys)]), strict=False
            ):
                view += part
        rows(case.want["variance_key"])[:] += found["variance_key"][: len(own_keys)]
        case.add_scale_terms(found["d_scale"])
        # A row's errors are alike, since they share its delta.
        case.cancelled += np.square(np.bincount(queries, np.abs(found["cancelled"]))).sum()
        if bias is not None:
            for prefix in "d_", "variance_":
                view, index = bias_of(case.want, entry, head, prefix, places)
                np.add.at(view, index[kept], found[f"{prefix}bias"][: len(kept)])
    return cotangents


def add_pair_bias(case, pair_shape):
    """Perhaps adds a bias with some axes of length 1, and gives `bias_of`."""
    random = case.random
    if random.random() < 0.4:
        return lambda *_: None
    shape = tuple(n if random.random() < 0.8 else 1 for n in (*pair_shape, case.heads))
    case.add("bias", shape, random.choice([case.dtype, case.real]))
    case.inputs["bias"][random.random(case.inputs["bias"].shape) < 0.1] = -np.inf

    def bias_of(arrays, entry, head, prefix, places):
        index = (
            np.ravel_multi_index((*places, head), shape, mode="wrap")
            if places[0].size
            else places[0]
        )
        return case.entry_of(arrays[f"{prefix}bias"], entry, len(shape)).reshape(-1), index

    return bias_of


def random_count(random):
    return random.choice([1, 2, 7, 33, 70] + [300, 1500] * ON_GPU)


def random_indices(random, shape, count):
    """With empty slots, and sometimes a hub."""
    indices = random.integers(-1, count + 1, shape)
    return np.where(random.random(shape) < random.choice([0, 0, 0.6]), count // 2, indices).astype(
        np.int32
    )


def in_steps(x, neighborhood, implementation):
    options = {"implementation": implementation}
    scores = jaxknn.scores(x["query"], x["key"], neighborhood, **options)
    bias = x.get("bias", jnp.zeros((), scores.dtype)).astype(scores.dtype)
    weights = jaxknn.softmax(x["scale"] * scores + bias, neighborhood, **options)
    return {"output": jaxknn.aggregate(weights, x["value"], neighborhood, **options)}


def check_listed(case, fused, neighborhood_of, structure, pairs_of, pairs):
    """A table or edges, fused or through the three public steps."""
    bias_of = add_pair_bias(case, pairs)
    # The public steps add the bias to the scores, and NaN plus -inf is NaN.
    uses_steps = case.random.random() < 0.3 and (case.poison is None or "bias" not in case.inputs)

    def function(x, structure, implementation):
        if uses_steps:
            return in_steps(x, neighborhood_of(structure), implementation)
        options = with_pair_options(x) | case.options | {"implementation": implementation}
        features = [options.pop(name) for name in ("query", "key", "value")]
        results = fused(*features, neighborhood_of(structure), **options, return_logsumexp=True)
        return dict(zip(("output", "logsumexp"), results, strict=True))

    if uses_steps:  # they give no log-sum-exp
        case.cotangent = lambda shape: np.zeros(case.batch + shape)
    else:
        case.add_options()
        case.add_pair_options(pairs)
    cotangents = expect_softmax(case, 1, pairs_of, bias_of)
    case.check(
        function,
        cotangents,
        structure,
        ["kernel"] * 4 + ["reference"] + ["steps"] * (not uses_steps),
    )


def table_pairs(case, indices, keys):
    def pairs_of(entry, head):
        table = case.entry_of(indices, entry, 2)
        places = np.nonzero((table >= 0) & (table < keys))
        return places[0], table[places], places, places[1]

    return pairs_of


def test_tables(random, device):
    queries, keys, slots = random_count(random), random_count(random), random.choice([1, 3, 16, 37])
    case = Case(random, device, (queries,), (keys,))
    indices = random_indices(random, (*case.shared_batch(), queries, slots), keys)
    check_listed(
        case,
        jaxknn.knn_attention,
        lambda x: jaxknn.Table(x, keys),
        indices,
        table_pairs(case, indices, keys),
        (queries, slots),
    )


def check_options(case, attend, structure, pairs_of):
    """`attend(inputs and options, structure)`, with the options that every neighborhood has."""

    def function(x, structure, implementation):
        options = case.options | {"return_logsumexp": True, "implementation": implementation}
        return dict(zip(("output", "logsumexp"), attend(x | options, structure), strict=True))

    case.add_options()
    cotangents = expect_softmax(case, 1, pairs_of, lambda *_: None)
    case.check(function, cotangents, structure, ["kernel"] * 8 + ["steps", "reference"])


def test_tiled_tables_and_grouped_heads(random, device):
    is_tiled = random.random() < 0.5
    group = None if is_tiled else random.choice([4, 5, 8] + [16, 17, 40] * ON_GPU)
    queries = random_count(random) if is_tiled else random.choice([1, 2, 7] + [33] * ON_GPU)
    keys, slots = random_count(random), random.choice([1, 16, 130] if is_tiled else [45, 130, 270])
    slots = min(slots, 16) if queries > 300 else slots  # the oracle's time
    case = Case(random, device, (queries,), (keys,), group=group)
    indices = random_indices(random, (*case.shared_batch(), queries, slots), keys)

    def attend(x, indices):
        return jaxknn.knn_attention(
            **x, indices=jaxknn.Table(indices, keys).tiled() if is_tiled else indices
        )

    check_options(case, attend, indices, table_pairs(case, indices, keys))


def test_blocks(random, device):
    queries, keys = (min(random_count(random), 300) for _ in "qk")
    size = tuple(int(random.choice([1, 1, 2, 5, 16, 48, 100])) for _ in "qk")
    if ON_GPU and random.random() < 0.3:  # as the Hopper kernels need
        size, queries = (128, 128), queries + 127
    case = Case(random, device, (queries,), (keys,), group=random.choice([1, 2, 3, 5]))
    shape = -(-queries // size[0]), random.choice([1, case.key_heads]), random.choice([1, 3, 7])
    indices = random_indices(random, (*case.shared_batch(), *shape), -(-keys // size[1]))
    causal, offsets = bool(random.random() < 0.6), None
    if causal and random.random() < 0.6:
        offsets = random.integers(-queries, keys + 1, case.shared_batch()).astype(np.int32)

    def pairs_of(entry, head):
        listed = case.rows(indices, entry, head, 1)[np.arange(queries) // size[0]]
        table = (listed[..., None] * size[1] + np.arange(size[1])).reshape(queries, -1)
        offset = keys - queries if offsets is None else case.entry_of(offsets, entry, 0)
        last = np.arange(queries)[:, None] + offset if causal else keys
        places = np.nonzero((table >= 0) & (table < keys) & (table <= last))
        return places[0], table[places], places, places[1]

    def attend(x, structure):
        return jaxknn.block_attention(**x, **structure, block_size=size, causal=causal)

    check_options(case, attend, {"indices": indices, "query_offset": offsets}, pairs_of)


def test_edges(random, device):
    queries, keys, count = random_count(random), random_count(random), 9 * random_count(random)
    case = Case(random, device, (queries,), (keys,))
    ends = [random_indices(random, (*case.shared_batch(), count), n) for n in (keys, queries)]

    def pairs_of(entry, head):
        j, i = (case.entry_of(x, entry, 1) for x in ends)
        places = np.nonzero((i >= 0) & (i < queries) & (j >= 0) & (j < keys))
        return i[places], j[places], places, places[0]

    check_listed(
        case,
        jaxknn.edge_attention,
        lambda x: jaxknn.Edges(*x, (keys, queries)),
        ends,
        pairs_of,
        (count,),
    )


def random_axis(random, most):
    """A length, and the window's arguments."""
    size = int(random.integers(1, most // 2 + 1))
    dilation = int(random.choice([1, 1, 2, 3])) if 3 * size <= most else 1
    stride = int(random.integers(1, size + 1)) if random.random() < 0.3 else 1
    mode = random.choice(["shift", "clip", "causal", "periodic"])
    causal, periodic = mode == "causal", mode == "periodic"
    is_free = stride == 1 and mode in ("clip", "periodic") and random.random() < 0.5
    border, before = (
        "clip" if mode == "clip" else "shift",
        int(random.integers(size)) if is_free else None,
    )
    axis = [most, size, dilation, stride, bool(causal), bool(periodic), border, before]
    return random_length(random, axis, most + stride * dilation * periodic), *axis[1:]


def random_length(random, axis, most):
    _, size, dilation, stride, causal, periodic, border, _ = axis
    least = 1 if causal or border == "clip" else size * dilation
    unit = stride * dilation if periodic else 1
    return int(random.choice([n for n in range(least, most + 1) if n % unit == 0]))


def test_windows(random, device):
    rank = random.integers(1, 4)
    longest = ([400, 26, 9] if ON_GPU else [90, 12, 6])[rank - 1]
    axes, prefix = [random_axis(random, longest) for _ in range(rank)], 0
    if rank == 1 and random.random() < 0.3:
        axes, prefix = (
            [(*axes[0][:2], 1, 1, True, False, "shift", None)],
            int(random.integers(1, 12)),
        )
    grid, size, *rest = zip(*axes, strict=True)
    names = "dilation", "stride", "causal", "periodic", "border", "before"
    window = jaxknn.Window(size, **dict(zip(names, rest, strict=True)), prefix=prefix)
    has_bias, has_mask, has_ids, has_lengths, has_offset = random.random(5) < random.choice(
        [0, 0.5, 0.5]
    )
    queries = tuple(int(random.integers(1, n + 2)) for n in grid) if has_offset else grid
    case = Case(random, device, queries, grid)
    if has_bias and not prefix:
        case.add("position_bias", (case.heads, *(2 * n - 1 for n in size)), case.real, batch=())
    if random.random() < 0.3:
        extras = random.choice([1, 5, 40])
        case.add("extra_key", (extras, case.key_heads, case.dim))
        case.add("extra_value", (extras, case.key_heads, case.value_dim))

    def for_each_entry(make):
        batch = case.shared_batch()
        return np.reshape([make() for _ in np.ndindex(batch)], (*batch, *np.shape(make())))

    places = {}
    if has_mask:
        places["key_mask"] = for_each_entry(lambda: random.random(grid) < 0.7)
    if has_ids and not prefix and all(x[4] or x[5] or x[6] == "clip" for x in axes):
        places["segment_ids"] = for_each_entry(
            lambda: np.cumsum(random.random(grid) < 0.1).reshape(grid) % 4 - 1
        )
    if has_lengths:
        places["lengths"] = for_each_entry(
            lambda: [random_length(random, x, x[0]) * (random.random() < 0.95) for x in axes]
        )
    if has_offset:
        places["query_offset"] = for_each_entry(lambda: random.integers(-1, grid))

    @functools.cache
    def pairs_in(entry):
        def own(name, core, default):
            return case.entry_of(places[name], entry, core).ravel() if name in places else default

        frame = own("lengths", 1, grid), own("query_offset", 1, [0] * rank)
        *pairs, stands = numpy_oracle.window_pairs(axes, queries, *frame, prefix)
        ids = own("segment_ids", rank, np.zeros(math.prod(grid)))
        real = ids[stands] >= 0
        seen = real & (ids[stands] == ids[pairs[1]]) & own("key_mask", rank, ids == ids)[pairs[1]]
        return np.array(pairs)[:, seen], np.unique(pairs[0][real])

    def bias_of(arrays, entry, head, prefix, places):
        bias = arrays.get(f"{prefix}position_bias")
        return None if bias is None else (bias[head].reshape(-1), places)

    def function(x, places, implementation):
        options = places | {"return_logsumexp": True, "implementation": implementation}
        if has_offset and rank == 1:
            options["query_offset"] = places["query_offset"][..., 0]
        results = jaxknn.neighborhood_attention(**x, window=window, **options, **case.options)
        return dict(zip(("output", "logsumexp"), results, strict=True))

    case.add_options()
    slots = math.prod(size) + prefix
    cotangents = expect_softmax(
        case, rank, lambda entry, _: pairs_in(entry)[0], bias_of, slots, lambda x: pairs_in(x)[1]
    )
    case.check(function, cotangents, places, ["kernel"] * 6 + ["steps", "reference"])


def test_matches(random, device):
    radius, metric = random.integers(0, 3, 2).tolist(), str(random.choice(["l1", "l2", "dot"]))
    image = tuple(int(random.integers(2 * r + 2, 12)) for r in radius)
    queries = [(random_count(random),), image][random.integers(2)]
    case = Case(random, device, queries, image, keeps_batch_axes=True)
    shape = (*case.shared_batch(), *queries, random.choice([1, case.heads]), 2)
    case.inputs["centers"] = random.uniform(-1, np.add(image, 1), shape).astype(case.real)
    slots = math.prod(2 * r + 2 for r in radius)
    cotangents = {"output": case.d_output, "weights": case.cotangent((*queries, slots, case.heads))}
    # With the heads before the slots, the weights are rows like any others.
    weights = np.zeros((*case.batch, *queries, case.heads, slots))
    case.want = {"output": np.zeros(case.d_output.shape), "weights": weights.swapaxes(-1, -2)}
    token_axes = {"query": len(queries), "key": 2, "value": 2, "centers": len(queries)}
    for entry, head in case.each_head():
        given = [case.rows(case.wide[name], entry, head, n) for name, n in token_axes.items()]
        by_query = (
            case.d_output,
            cotangents["weights"].swapaxes(-1, -2),
            case.want["output"],
            weights,
        )
        *own_cotangents, output, own_weights = (
            case.rows(x, entry, head, len(queries)) for x in by_query
        )
        rest = image, radius, case.wide["scale"], metric, *own_cotangents
        found = numpy_oracle.match(*given, *rest)
        # A NaN in one sub-window may reach all of that query's slots.
        if (reached := np.isnan(found["output"]).any(-1, keepdims=True)).any():
            found = numpy_oracle.match(np.where(reached, np.nan, given[0]), *given[1:], *rest)
        output[:], own_weights[:] = found["output"], found["weights"]
        for name, n in token_axes.items():
            case.rows(case.want[f"d_{name}"], entry, head, n)[:] += found[f"d_{name}"]
        case.add_scale_terms(found["d_scale"])

    def function(x, _, implementation):
        options = {"metric": metric, "return_weights": True, "implementation": implementation}
        results = jaxknn.match_attention(**x, radius=radius, **options)
        return dict(zip(("output", "weights"), results, strict=True))

    case.check(function, cotangents, None, ["kernel"] * 5 + ["reference"])
