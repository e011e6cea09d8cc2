"""The weighted sum over edges that `pointops` and `pointops2` share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn._api import steps
from jaxknn._base import checks
from jaxknn._neighborhoods.edge_lists import Edges


def sum_into_rows(
    weights: jax.Array,
    value: jax.Array,
    senders: Any,
    receivers: tuple[str, Any],
    num_rows: int | None,
    implementation: checks.Implementation,
) -> jax.Array:
    """The rows' number is only a guess by default, so a receiver past them is not padding.

    The ends are the caller's own arrays, which stay concrete inside a `jit` that closes over them.
    """
    rows = len(value) if num_rows is None else checks.count("num_rows", num_rows)
    ends = checks.integers("senders", senders), checks.integers(*receivers)
    xp: Any = jnp if checks.is_traced(ends) else np
    senders, targets = (xp.asarray(x) for x in ends)
    # A Python int that the dtype cannot hold would wrap.
    last_row, last_value = (
        min(n - 1, np.iinfo(x.dtype).max) for n, x in ((rows, targets), (len(value), senders))
    )
    is_lost = ((targets > last_row) & (senders >= 0) & (senders <= last_value)).any()
    if xp is np and is_lost:
        raise ValueError(
            f"{receivers[0]} goes up to {targets.max()}, but the result has {rows} rows, by "
            "default as many as the values. Pass num_rows, or mark padding with -1."
        )
    edges = Edges(*ends, (len(value), rows))
    output = steps.aggregate(weights, value, edges, implementation=implementation)
    return output if xp is np else output * jnp.where(is_lost, jnp.nan, 1)
