"""What attention over a table and over edges share: both list their pairs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxknn._api import pair_options
from jaxknn._api.options import Options
from jaxknn._base import checks
from jaxknn._ops import fused
from jaxknn._runtime.geometry import Pattern


def attention(
    as_pattern: Callable[..., Pattern],
    name: str,
    neighborhood: Any,
    features: dict[str, Any],
    *,
    pair_key: Any,
    pair_value: Any,
    score: Any,
    bias: Any,
    scale: Any,
    return_logsumexp: bool,
    implementation: checks.FusedImplementation,
    **further: Any,
) -> Any:
    checks.implementation(implementation, "steps")
    inputs = checks.features(
        1, **features, **pair_options.arrays_among(pair_key=pair_key, pair_value=pair_value)
    )
    query, key = inputs["query"], inputs["key"]
    checks.query_and_key(query, key)
    checks.key_and_value(("key", key), ("value", inputs["value"]))
    pattern = as_pattern(name, neighborhood, implementation == "kernel", query, ("key", key))
    shapes = {k: (inputs[k].shape, 3) for k in features}
    if bias is not None:
        pairs = pattern.geometry.pair_axes(pattern.arrays)
        words = ("edges",) if len(pairs) == 1 else ("queries", "slots")
        bias = checks.bias(
            bias, dict(zip(words, pairs, strict=True)) | {"heads": query.shape[-2]}, query.dtype
        )
        inputs["bias"] = bias[..., None, :, :] if len(pairs) == 1 else bias
        shapes["bias"] = bias.shape, len(pairs) + 1
    for side, given in {"key": pair_key, "value": pair_value}.items():
        own, own_shapes = pair_options.pair_inputs(side, given, inputs, pattern)
        inputs, shapes = inputs | own, shapes | own_shapes
    if pair_key is pair_value and "pair_key" in inputs:  # then its gradient is formed once
        inputs["pair_both"], _ = inputs.pop("pair_key"), inputs.pop("pair_value")
    vector, slope = pair_options.score_inputs(score, query)
    inputs |= vector | {"scale": checks.scale(1 if vector and scale is None else scale, query)}
    options = Options.checked(query, **further)
    batch = checks.batch(shapes | pattern.batch_shapes(name) | options.batch_shapes())
    inputs |= options.seeds(batch + query.shape[-3:-1])
    hooks = dataclasses.replace(options.hooks, negative_slope=slope)
    found = fused.attention(dataclasses.replace(pattern, hooks=hooks), inputs, implementation)
    found = options.with_sinks(found)
    return (found["output"], found["logsumexp"]) if return_logsumexp else found["output"]
