"""Seeded random cases: a few by default, and as many as `--cases` says."""

import backends
import numpy as np
import pytest


def pytest_generate_tests(metafunc):
    first = metafunc.config.getoption("--first-case")
    metafunc.parametrize("seed", range(first, first + metafunc.config.getoption("--cases")))
    metafunc.parametrize("device", [backends.CPU, backends.HOPPER], ids=lambda x: x.name)


@pytest.fixture
def random(seed, request):
    """Each test has a stream of its own."""
    return np.random.default_rng([seed, *request.node.originalname.encode()])
