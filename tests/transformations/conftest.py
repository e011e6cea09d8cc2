"""Every transformation is tested on every kind of neighborhood."""

import dataclasses
from collections.abc import Callable

import pytest

from helpers import attend, normal, random_indices, table_problem


@dataclasses.dataclass(frozen=True)
class Kind:
    attend: Callable  # (inputs, structure, implementation) -> (output, logsumexp)
    # (dtype, batch, seed, heads, key_heads) -> the float inputs by name, and the other arrays
    problem: Callable


def _table(dtype="float32", batch=(), seed=0, heads=2, key_heads=1):
    inputs, indices = table_problem(dtype, 5, 4, 3, heads, key_heads, 2, 3, bias=True)
    inputs = {
        name: normal((seed, i), (batch if x.ndim else ()) + x.shape, dtype)
        for i, (name, x) in enumerate(inputs.items())
    }
    indices = random_indices(batch + indices.shape, 4, seed)
    indices[..., 0] %= 4  # finite differences need a finite log-sum-exp
    return inputs, indices


KINDS = {"table": Kind(attend, _table)}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(params=["kernel", "steps"])
def implementation(request):
    return request.param
