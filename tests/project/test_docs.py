"""The manual's code runs and is right, and its generated parts are current."""

import collections
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, with_gradients

from benchmarks import recipes, report
from benchmarks.__main__ import CASES
from docs import make_api
from docs.pages import run
from jaxknn.__main__ import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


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


def weighted_sums(logits, terms, receivers):
    """A softmax over each node's edges, as a dense mask."""
    mask = (receivers == np.arange(10)[:, None])[..., None]
    weights = jax.nn.softmax(jnp.where(mask, logits, -1e30), 1) * mask
    return jnp.einsum("neh,ehd->nhd", weights, terms)


def test_a_padded_graphs_tuple():
    page = run(ROOT / "docs/graphs.md")
    graph = collections.namedtuple("GraphsTuple", ["nodes", "senders", "receivers"])
    senders, receivers, nodes = (
        page["edges"].senders,
        page["edges"].receivers,
        normal(0, (11, 2, 4)),
    )
    ends = (np.pad(x, (0, 200), constant_values=10) for x in (senders, receivers))
    got = page["attend_in_graphs"](graph(nodes.reshape(11, 8), *ends), 2).nodes[:10]
    logits = (nodes[receivers] * nodes[senders]).sum(-1) / 2
    assert_close(got, weighted_sums(logits, nodes[senders], receivers).reshape(10, 8))


@pytest.mark.parametrize("name", recipes.NAMES)
def test_a_recipe_is_its_papers_formula(name):
    arguments, functions = recipes.problem(name, 12, 3, 8)
    assert_close(*(jax.jit(with_gradients(f))(arguments) for f in functions))


def test_training_on_forces_takes_under_a_tenth_of_the_memory():
    with jax.default_device(jax.devices("cpu")[0]):
        ours, plain = recipes.temporary_bytes("force_loss")
    assert ours < plain / 10
