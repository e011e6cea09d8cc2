"""One softmax over several sets of keys, from attention over each set."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn import _checks, reference
from jaxknn._checks import Implementation
from jaxknn._operands import real_dtype


def merge_attention(
    outputs: Sequence[ArrayLike],
    logsumexps: Sequence[ArrayLike],
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Merges attention over several sets of keys into attention over all of them.

    Args:
      outputs: each part's output, `[..., queries, heads, dim]`. Batch axes broadcast.
      logsumexps: each part's log-sum-exp, `[..., queries, heads]`. Where it is `-inf`, the part
        is empty and its output is ignored.
      implementation: as for `scores`. Nothing is gathered here, so XLA's own fusion serves all.

    Returns:
      The output and the log-sum-exp of one softmax over the keys of all parts.
    """
    _checks.implementation(implementation)
    for name, parts in {"outputs": outputs, "logsumexps": logsumexps}.items():
        if not isinstance(parts, Sequence):
            raise ValueError(
                f"{name} is a {type(parts).__name__}; expected a list or tuple with one array for "
                f"each part. If the parts are stacked on the first axis, pass list({name})."
            )
    if len(outputs) != len(logsumexps) or not outputs:
        raise ValueError(
            f"outputs has {len(outputs)} parts and logsumexps has {len(logsumexps)}; expected "
            "the same number, at least 1."
        )
    values = _checks.features(1, **{f"outputs[{i}]": x for i, x in enumerate(outputs)})
    logits = {f"logsumexps[{i}]": x for i, x in enumerate(logsumexps)}
    sums = {name: _checks.floats(name, x) for name, x in logits.items()}
    first = values["outputs[0]"]
    for (name, value), (sum_name, logsumexp) in zip(values.items(), sums.items(), strict=True):
        if value.shape[-3:] != first.shape[-3:]:
            rule = "their queries, heads and dim must be equal."
            raise _checks.mismatch(("outputs[0]", first.shape), (name, value.shape), rule)
        if logsumexp.shape != value.shape[:-1]:
            rule = f"expected {value.shape[:-1]} for the second."
            raise _checks.mismatch((name, value.shape), (sum_name, logsumexp.shape), rule)
    _checks.batch({name: (x.shape, 3) for name, x in values.items()})

    real = real_dtype(first.dtype)
    shape = jnp.broadcast_shapes(*(x.shape for x in values.values()))
    stacked = jnp.stack([jnp.broadcast_to(x.astype(real), shape[:-1]) for x in sums.values()])
    weights, logsumexp = reference.softmax(stacked, axis=0)
    terms = [
        weight[..., None]
        * jnp.where(part[..., None] == -jnp.inf, 0, jnp.broadcast_to(x, shape)).astype(real)
        for weight, part, x in zip(weights, stacked, values.values(), strict=True)
    ]
    return sum(terms[1:], terms[0]).astype(first.dtype), logsumexp
