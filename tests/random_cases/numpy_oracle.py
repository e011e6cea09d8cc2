"""Every family in float64 NumPy, written from the manual's formulas, with gradients by hand.

It shares nothing with the package or with JAX. Each function takes one batch entry, and attention
one head, as a list of (query, key) pairs.
"""

import itertools
import math

import numpy as np
from scipy.sparse import csr_array


def _sum_by(index, terms, count):
    """As `np.add.at` would, which is many times slower on wide rows."""
    size = len(index)
    return csr_array((np.ones(size), (index, np.arange(size))), (count, size)) @ terms


def _scores(metric, query, key):
    """With their derivatives in the query and in the key."""
    if metric == "dot":
        return (query * key).sum(-1), key, query
    step = query - key
    if metric == "l1":
        return -np.abs(step).sum(-1), -np.sign(step), np.sign(step)
    length = np.linalg.norm(step, axis=-1)
    direction = step / np.where(length == 0, 1, length)[:, None]
    return -length, -direction, direction


def dropout(seeds, slots, rate):
    """Each pair's factor, from its row's random word and its slot's number."""
    x = (seeds.astype(np.uint64) + slots.astype(np.uint64) * 0x9E3779B9) % 2**32
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = (x ^ x >> shift) * factor % 2**32
    return (x >> 8 >= int(rate * 2**24)) / (1 - rate)


@np.errstate(invalid="ignore")
def attention(
    query,
    key,
    value,
    pairs,
    scale,
    bias,
    d_output,
    d_logsumexp,
    d_weights=0,
    metric="dot",
    soft_cap=None,
    sink=-np.inf,
    kept=1,
    pair_key=0,
    pair_value=0,
    additive=None,
):
    """`pairs` is (queries, keys), without empty slots. `d_scale` has a term for each pair."""
    i, j = pairs
    keys, values = key[j] + pair_key, value[j] + pair_value
    scores, by_query, by_key = _scores(metric, query[i], keys)
    by_vector = 0
    if additive:
        (vector, negative_slope), sums = additive, query[i] + keys
        slopes = np.where(sums < 0, negative_slope, 1)
        by_vector, by_query, by_key = slopes * sums, slopes * vector, slopes * vector
        scores = by_vector @ vector
    capped = soft_cap * np.tanh(scale * scores / soft_cap) if soft_cap else scale * scores
    slope = 1 - np.square(capped / soft_cap) if soft_cap else 1
    logits, logsumexp = capped + bias, np.full(len(query), sink)
    np.logaddexp.at(logsumexp, i, logits)
    weights = np.exp(logits - logsumexp[i])
    d_weights = d_weights + kept * (d_output[i] * values).sum(-1)
    delta = _sum_by(i, weights * d_weights, len(query)) - d_logsumexp
    d_logits = weights * (d_weights - delta[i])
    d_scores, dropped = (scale * slope * d_logits)[:, None], (kept * weights)[:, None]
    output = _sum_by(i, dropped * values, len(query))
    variance = weights * np.square(d_output * output).sum(-1)[i]
    return {
        "output": output,
        "logsumexp": logsumexp,
        "weights": weights,
        "d_weights": d_weights,
        "d_query": _sum_by(i, d_scores * by_query, len(query)),
        "d_key": _sum_by(j, d_scores * by_key, len(key)),
        "d_value": _sum_by(j, dropped * d_output[i], len(value)),
        "d_scale": slope * d_logits * scores,
        "d_sink": -np.exp(sink - logsumexp) * delta,
        "d_bias": d_logits,
        "d_pair_key": d_scores * by_key,
        "d_pair_value": dropped * d_output[i],
        "d_vector": (d_scores * by_vector).sum(0),
        # Each term is a difference of products of about this size.
        "cancelled": weights * d_weights * scores,
        # Of what d_bias gains from errors of the output's own size. A row's pairs share them, and
        # these add up to at least the variance of any sum over its slots.
        "variance_bias": variance,
        "variance_key": _sum_by(j, variance[:, None] * np.square(scale * by_key), len(key)),
    }


def _axis_slots(i, length, size, dilation, stride, causal, periodic, border, before):
    """The key, the bias index and the number of each filled slot of the query at place i."""
    group, place = i % dilation, i // dilation
    count = math.ceil((length - group) / dilation)
    if causal:
        first = max(min(place // stride * stride + stride - 1, count - 1) - size + 1, 0)
    elif periodic or border == "clip":
        first = place // stride * stride + stride // 2 - (size // 2 if before is None else before)
    else:
        center = min(place // stride * stride + stride // 2, count - 1)
        first = min(max(center - size // 2, 0), count - size)
    last = place if causal else count - 1
    seen = [a for a in range(first, first + size) if periodic or 0 <= a <= last]
    return [(group + dilation * (a % count), a - place + size - 1, a - first) for a in seen]


def window_pairs(axes, queries, lengths, offsets, prefix=0):
    """Flat queries, keys, bias indices and slots, and last each query's place among the keys.

    Each axis is the key's length and then the window's arguments.
    """
    flat = np.zeros((1, 5), int)
    for (keys, size, *rest), count, length, offset in zip(
        axes, queries, lengths, offsets, strict=True
    ):
        real = [(i, i + offset) for i in range(count) if 0 <= i + offset < length]
        own = [(i, *slot, at) for i, at in real for slot in _axis_slots(at, length, size, *rest)]
        own += [
            (i, j, 0, size + j, at) for i, at in real for j in range(min(prefix, at - size + 1))
        ]
        own = np.array(own, int).reshape(-1, 5)
        flat = (flat[:, None] * [count, keys, 2 * size - 1, size, keys] + own).reshape(-1, 5)
    return flat.T


def match(query, key, value, centers, image, radius, scale, metric, d_output, d_weights):
    """Keys and values are the flattened image."""
    radius, image = np.array(radius), np.array(image)
    clipped = np.clip(centers, radius, image - 1 - radius)
    floor = np.minimum(np.floor(clipped), image - 2 - radius).astype(int)
    later, size, rows = clipped - floor, 2 * radius + 2, np.arange(len(query))
    found = {"weights": np.zeros(d_weights.shape), "d_centers": np.zeros(centers.shape)}
    for corner in itertools.product((0, 1), repeat=2):
        shares = np.where(corner, later, 1 - later)
        share = shares.prod(-1)
        offsets = np.indices(size - 1).reshape(2, -1).T + corner
        pixels = (floor - radius)[:, None] + offsets
        i, j = rows.repeat(len(offsets)), (pixels @ [image[1], 1]).ravel()
        slots = np.tile(offsets @ [size[1], 1], len(query))
        own = attention(
            query, key, value, (i, j), scale, 0, d_output, 0, d_weights[i, slots], metric
        )
        found["weights"][i, slots] += share[i] * own["weights"]
        d_share = _sum_by(i, own["weights"] * own["d_weights"], len(query))
        found["d_centers"] += d_share[:, None] * shares[:, ::-1] * np.where(corner, 1, -1)
        found["output"] = found.get("output", 0) + share[:, None] * own["output"]
        cotangents = share[:, None] * d_output, 0, share[i] * d_weights[i, slots]
        own = attention(query, key, value, (i, j), scale, 0, *cotangents, metric)
        for name in "d_query", "d_key", "d_value", "d_scale":
            found[name] = found.get(name, 0) + own[name]
    found["d_centers"] *= clipped == centers
    return found


def distances(queries, points, box, metric):
    """All of them: NaN for an invalid point."""
    with np.errstate(invalid="ignore"):
        if metric == "dot":
            products = queries @ points.T
            return np.where(np.isfinite(products), -products, np.nan)
        if metric == "cosine":
            queries, points = (x / np.linalg.norm(x, axis=-1)[:, None] for x in (queries, points))
            return 1 - queries @ points.T
        apart = np.abs(queries[:, None] - points) % box
        return np.linalg.norm(np.minimum(apart, box - apart), axis=-1)


def farthest_samples(points, segments, wanted):
    nearest = np.where(np.isfinite(points).all(-1) & (segments >= 0), np.inf, -1)
    samples = []
    for segment in wanted:
        candidates = np.where(segments == segment, nearest, -1)
        samples.append(candidates.argmax() if candidates.max(initial=-1) >= 0 else -1)
        if samples[-1] >= 0:
            away = np.square(points - points[samples[-1]]).sum(-1)
            nearest = np.where(segments == segment, np.fmin(nearest, away), nearest)
            nearest[samples[-1]] = -1
    return samples
