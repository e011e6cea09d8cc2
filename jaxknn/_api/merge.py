"""One softmax over several sets of keys, from attention over each set."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._ops import extra_keys


@checks_only_results
@as_one_program
def merge_attention(
    outputs: Sequence[ArrayLike],
    logsumexps: Sequence[ArrayLike],
    *,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Merges attention over several sets of keys into attention over all of them.

    Args:
      outputs: each part's output, `[..., queries, heads, dim]`. Batch axes broadcast.
      logsumexps: each part's log-sum-exp, which broadcasts to `[..., queries, heads]`. Where it is
        `-inf`, the part is empty and its output is ignored.
      implementation: as for `scores`. Nothing is gathered here, so XLA's own fusion serves all.

    Returns:
      The output and the log-sum-exp of one softmax over the keys of all parts.
    """
    checks.implementation(implementation)
    for name, parts in {"outputs": outputs, "logsumexps": logsumexps}.items():
        if not isinstance(parts, Sequence):
            raise ValueError(
                f"{name} is {checks.kind_of(parts)}; expected a list or tuple with one array for "
                f"each part. If the parts are stacked on the first axis, pass list({name})."
            )
    if len(outputs) != len(logsumexps) or not outputs:
        raise ValueError(
            f"outputs has {len(outputs)} parts and logsumexps has {len(logsumexps)}; expected "
            "the same number, at least 1."
        )
    values = checks.features(1, **{f"outputs[{i}]": x for i, x in enumerate(outputs)})
    logits = {f"logsumexps[{i}]": x for i, x in enumerate(logsumexps)}
    sums = {name: checks.floats(name, x) for name, x in logits.items()}
    first = values["outputs[0]"]
    for (name, value), (sum_name, logsumexp) in zip(values.items(), sums.items(), strict=True):
        if value.shape[-3:] != first.shape[-3:]:
            rule = "their queries, heads and dim must be equal."
            raise checks.mismatch(("outputs[0]", first.shape), (name, value.shape), rule)
        rows = zip(logsumexp.shape[::-1], value.shape[-2:-4:-1], strict=False)
        if any(own not in (1, expected) for own, expected in rows):
            rule = f"the second must broadcast to {value.shape[:-1]}."
            raise checks.mismatch((name, value.shape), (sum_name, logsumexp.shape), rule)
    shapes = {name: (x.shape, 3) for name, x in values.items()}
    checks.batch(shapes | {name: (x.shape, min(x.ndim, 2)) for name, x in sums.items()})
    pairs = zip(values.values(), sums.values(), strict=True)
    found = extra_keys.merge([{"output": x, "logsumexp": y} for x, y in pairs])
    return found["output"], found["logsumexp"]
