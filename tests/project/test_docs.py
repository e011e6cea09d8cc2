"""The manual's code runs and is right, and its generated parts are current."""

import collections
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal

from benchmarks import report
from benchmarks.__main__ import CASES
from docs import make_api
from jaxknn.__main__ import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@functools.cache
def run(page):
    names = {}
    for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        exec(compile(code, page.name, "exec"), names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_lead_somewhere(page):
    assert bool(run(page)) == ("```python" in page.read_text())
    for target in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        assert (page.parent / target).exists()


def test_generated_pages_are_current():
    assert make_api.PAGE.read_text() == make_api.page(), "run `make docs`"
    assert report.PAGE.read_text() == report.page(CASES), "run `make docs`"
    assert report.README.read_text() == report.readme(CASES), "run `make docs`"


def test_the_installation_check(capsys):
    assert main() == 0
    assert "uses cpu; the check passed" in capsys.readouterr().out


@pytest.fixture
def graphs():
    return collections.namedtuple("Page", ["names", "edges"])(
        names := run(ROOT / "docs/graphs.md"), names["edges"]
    )


def weighted_sums(logits, terms, receivers):
    """A softmax over each node's edges, as a dense mask."""
    mask = (receivers == np.arange(10)[:, None])[..., None]
    weights = jax.nn.softmax(jnp.where(mask, logits, -1e30), 1) * mask
    return jnp.einsum("neh,ehd->nhd", weights, terms)


def test_transformer_conv(graphs):
    (query, key, value), extra = normal(0, (3, 10, 2, 4)), normal(1, (40, 2, 4))
    senders, receivers = graphs.edges.senders, graphs.edges.receivers
    logits = (query[receivers] * (key[senders] + extra)).sum(-1) / 2
    got = graphs.names["transformer_conv"](query, key, value, extra, graphs.edges)
    assert_close(got, weighted_sums(logits, value[senders] + extra, receivers))


def test_grouped_vector_attention(graphs):
    query, key, value = normal(0, (3, 10, 6))
    senders, receivers = graphs.edges.senders, graphs.edges.receivers
    encode = functools.partial(np.matmul, normal(1, (3, 6)))
    logits = encode((key[senders] - query[receivers]).T).T
    got = graphs.names["grouped_vector_attention"](
        query, key, value, lambda x: encode(x.T).T, graphs.edges
    )
    assert_close(
        got, weighted_sums(logits, value[senders].reshape(40, 3, 2), receivers).reshape(10, 6)
    )


def test_a_padded_graphs_tuple(graphs):
    graph = collections.namedtuple("GraphsTuple", ["nodes", "senders", "receivers"])
    senders, receivers, nodes = graphs.edges.senders, graphs.edges.receivers, normal(0, (11, 2, 4))
    ends = (np.pad(x, (0, 200), constant_values=10) for x in (senders, receivers))
    got = graphs.names["attend_in_graphs"](graph(nodes.reshape(11, 8), *ends), 2).nodes[:10]
    logits = (nodes[receivers] * nodes[senders]).sum(-1) / 2
    assert_close(got, weighted_sums(logits, nodes[senders], receivers).reshape(10, 8))


def test_the_gradient_of_a_loss_on_forces(graphs):
    senders, receivers = graphs.edges.senders, graphs.edges.receivers

    def energy(positions, x):
        squared = jnp.square(positions[senders] - positions[receivers]).sum(-1, keepdims=True)
        logits = (x[receivers] * x[senders]).sum(-1) * 8**-0.5 - squared
        return jnp.tanh(weighted_sums(logits, x[senders], receivers)).sum()

    want = jax.grad(lambda x: jnp.square(jax.grad(energy)(graphs.names["positions"], x)).mean())
    assert_close(graphs.names["gradient"], jax.jit(want)(graphs.names["x"]))
