"""The manual's code runs and is right, and its generated parts are current."""

import collections
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, with_gradients

import jaxknn
from benchmarks import recipes, report
from benchmarks.__main__ import CASES
from docs.pages import run
from jaxknn.__main__ import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_lead_somewhere(page):
    assert bool(run(page)) == ("```python" in page.read_text())
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_generated_pages_are_current():
    listed = re.findall(r":: (\w+)", (ROOT / "docs/api.md").read_text())
    assert {*jaxknn.__all__, *jaxknn.nnx.__all__} - {*listed} == {"compat"}
    assert report.PAGE.read_text() == report.page(CASES), "run `make figures`"
    assert report.README.read_text() == report.readme(CASES), "run `make figures`"


def test_the_installation_check(capsys):
    assert main() == 0
    assert "uses cpu; the check passed" in capsys.readouterr().out


def dense(query, key, value, sees, bias=0, soft_cap=None, sinks=-np.inf):
    key, value = (np.repeat(x, query.shape[-2] // x.shape[-2], -2) for x in (key, value))
    logits = np.einsum("...qhd,...khd->...qkh", query, key) / np.sqrt(query.shape[-1])
    logits = soft_cap * np.tanh(logits / soft_cap) if soft_cap else logits
    terms = np.exp(logits + bias) * sees[..., None]
    weights = terms / (terms.sum(-2, keepdims=True) + np.exp(sinks) + 1e-30)
    return np.einsum("...qkh,...khd->...qhd", weights, value)


def test_the_windows_of_language_models():
    page = run(ROOT / "docs/sequences.md")
    arrays, ids = [np.asarray(page[name]) for name in ("query", "key", "value")], page["ids"]
    i, j = np.indices((48, 48))
    window = (j <= i) & (i - j < 16)
    same = np.asarray((ids[:, :, None] == ids[:, None]) & (ids[:, None] >= 0))
    want = {
        "gemma": dense(*arrays, window, soft_cap=50),
        "gpt_oss": dense(*arrays, window, sinks=np.asarray(page["sinks"])),
        "modern_bert": jax.nn.dot_product_attention(*arrays, local_window_size=(8, 8)),
        "packed": dense(*arrays, window & same),
        "decoded": jax.nn.dot_product_attention(*arrays, is_causal=True, local_window_size=(15, 0)),
        "streaming": dense(*arrays, window | ((j <= i) & (j < 4))),
    }
    assert_close({name: page[name] for name in want}, want)


def test_the_windows_of_models_on_grids():
    page = run(ROOT / "docs/windows.md")
    x, places = np.asarray(page["x"]).reshape(2, -1, 4, 16), np.indices((12, 24)).reshape(2, -1)
    cells = (places + 2) // 4
    want = dense(x, x, x, (cells[:, :, None] == cells[:, None]).all(0))
    assert_close(page["swin"].reshape(x.shape), want)

    sizes, size = np.asarray(page["sizes"])[..., None], np.array([[5], [7]])
    first = np.clip(places - size // 2, 0, sizes - size)
    apart = places[:, None] - first[..., None]
    sees = ((apart >= 0) & (apart < size[..., None]) & (places < sizes)[..., None]).all(1)
    assert_close(page["images"].reshape(x.shape), dense(x, x, x, sees))

    i, j = np.indices((200, 200))
    sees, slots = np.abs(j - (i // 32 * 32 + 15.5)) < 64, (j - i // 32 * 32 + 48) % 128
    atoms, bias = np.asarray(page["atoms"]), np.asarray(page["pair_bias"])[i, slots]
    assert_close(page["folded"], dense(atoms, atoms, atoms, sees, bias))


def test_top_k_attention_from_search_to_output():
    page = run(ROOT / "docs/search.md")
    query, key, value = (np.asarray(page[name]) for name in ("query", "key", "value"))
    scores = np.where(np.tri(200), np.einsum("qhd,khd->hqk", query, key), -np.inf)
    sees = (scores >= np.sort(scores)[..., -16, None]) & (scores > -np.inf)
    bias = np.where(sees, 0, -np.inf).transpose(1, 2, 0)
    assert_close(page["output"], dense(query, key, value, np.tri(200), bias))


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
