"""Runs a pretrained language model with sparse attention, and measures what that costs it.

The model is Hugging Face's distilgpt2 (Apache-2.0), and nothing is trained. The text is from the
Python Language Reference, which comes with Python. The first layer stays dense, because it spreads
its attention so evenly that it needs every key.
"""

import argparse
import functools
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxknn
from examples.gpt2 import HEAD_DIM, Model

MODEL, FILES = "distilbert/distilgpt2", ("model.safetensors", "tokenizer.json")
BLOCK, PREFIX = 8, 4


# Each of these gives its output, and as a check `[heads or 1, queries, keys]`: who sees whom.
def dense(query: Any, key: Any, value: Any, _: int, **options: Any) -> tuple[jax.Array, jax.Array]:
    output = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    return output, jnp.tri(len(key), dtype=bool)[None]


def window(query: Any, key: Any, value: Any, keys: int, **options: Any) -> tuple[jax.Array, ...]:
    prefix = PREFIX * (keys < len(key))
    own = jaxknn.Window((keys - prefix,), causal=True, prefix=prefix)
    i, j = jnp.indices((len(key), len(key)))
    sees = (j <= i) & ((i - j < keys - prefix) | (j < prefix))
    return jaxknn.neighborhood_attention(query, key, value, own, **options), sees[None]


def top_k(query: Any, key: Any, value: Any, keys: int, **options: Any) -> tuple[jax.Array, ...]:
    """Each head searches on its own, so heads become the batch."""
    query, key, value = (x.swapaxes(0, 1) for x in (query, key, value))
    picks = jaxknn.knn(key, keys, queries=query, metric="dot", causal=True, **options).indices
    query, key, value = (x[:, :, None] for x in (query, key, value))
    output = jaxknn.knn_attention(query, key, value, picks, **options)
    return output[:, :, 0].swapaxes(0, 1), _marked(picks, key.shape[1])


def blocks(query: Any, key: Any, value: Any, keys: int, **options: Any) -> tuple[jax.Array, ...]:
    """The first block, the query's own, and the earlier ones whose mean keys score best."""
    means = key.reshape(-1, BLOCK, *key.shape[1:]).mean(1)
    own, every = jnp.arange(len(key))[:, None, None] // BLOCK, jnp.arange(len(means))
    scores = jnp.where(every < own, jnp.einsum("qhd,bhd->qhb", query, means), -jnp.inf)
    scores = jnp.where((every == own) | (every == 0), jnp.inf, scores)
    picks = jax.lax.top_k(scores, keys // BLOCK)[1]
    output = jaxknn.block_attention(query, key, value, picks, (1, BLOCK), causal=True, **options)
    sees = _marked(picks.swapaxes(0, 1), len(means)).repeat(BLOCK, -1)
    return output, sees & jnp.tri(len(key), dtype=bool)


def _marked(picks: jax.Array, count: int) -> jax.Array:
    heads, queries, _ = jnp.indices(picks.shape, sparse=True)
    sees = jnp.zeros((*picks.shape[:2], count), bool)
    return sees.at[heads, queries, jnp.where(picks < 0, count, picks)].set(True, mode="drop")


VARIANTS = {"top-k": top_k, "blocks": blocks, "window with a prefix": window}


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def logits(
    model: Model, tokens: Any, variant: Any, keys: int, checks: bool, implementation: Any = None
) -> tuple[jax.Array, Any]:
    """And with `checks`, how far any layer's attention is from the plain masked form's."""

    def attend(variant: Any, keys: int, query: Any, key: Any, value: Any, _: None) -> Any:
        output, sees = variant(query, key, value, keys, implementation=implementation)
        if not checks:
            return output, 0
        plain = jax.nn.dot_product_attention(query, key, value, mask=sees)
        return output, jnp.abs(output - plain).max() / jnp.abs(plain).max()

    first = functools.partial(attend, dense if variant is dense else window, len(tokens))
    rest = [functools.partial(attend, variant, keys)] * (len(model.layers) - 1)
    found, errors = model(tokens, [first, *rest], [None] * len(model.layers))
    return found, jnp.array(errors).max()


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def generate(model: Model, prompt: Any, count: int, keys: int, choices: int = 10) -> jax.Array:
    """One call for the prompt, and then one for each token, against a cache."""
    length, layers = len(prompt) + count, len(model.layers)
    windows = [jaxknn.Window((length,), causal=True)]
    windows += [jaxknn.Window((keys - PREFIX,), causal=True, prefix=PREFIX)] * (layers - 1)

    def step(state: Any, _: None) -> Any:
        tokens, caches, start = state

        def attend(own: jaxknn.Window, query: Any, key: Any, value: Any, cache: Any) -> Any:
            new = zip(cache, (key, value), strict=True)
            cache = [jax.lax.dynamic_update_slice_in_dim(*x, start, 0) for x in new]
            return jaxknn.neighborhood_attention(
                query, cache[0], cache[1], own, query_offset=start
            ), cache

        attends: Any = [functools.partial(attend, x) for x in windows]
        found, caches = model(tokens, attends, caches, start)
        likely, which = jax.lax.top_k(found[-1], choices)
        token = which[jax.random.categorical(jax.random.key(start), likely)]
        return (token[None], caches, start + len(tokens)), token

    empty = jnp.zeros((length, len(model.outer["ln_f.bias"]) // HEAD_DIM, HEAD_DIM))
    state, first = step((prompt, [[empty, empty]] * layers, jnp.int32(0)), None)
    return jnp.append(first, jax.lax.scan(step, state, length=count - 1)[1])


def load(folder: Path | None) -> tuple[Model, Any]:
    """The model and its tokenizer."""
    import huggingface_hub
    import safetensors.numpy
    import tokenizers

    def fetch(name: str) -> str:
        try:
            return str(folder / name) if folder else huggingface_hub.hf_hub_download(MODEL, name)
        except OSError as error:
            sys.exit(
                f"Could not fetch {name} of {MODEL} from Hugging Face: {error}\nWithout a network, "
                f"pass a --folder that has {' and '.join(FILES)}."
            )

    weights, words = map(fetch, FILES)
    model = Model.from_checkpoint(safetensors.numpy.load_file(weights))
    return model, tokenizers.Tokenizer.from_file(words).compile()


def measure(model: Model, passages: np.ndarray, budgets: list[int]) -> dict[Any, float]:
    """Perplexities, by variant and keys seen. Each variant is checked at the second budget."""
    length = passages.shape[1]
    runs: list[tuple[str, Any, int]] = [("dense", dense, length), ("whole window", window, length)]
    runs += [(name, variant, keys) for name, variant in VARIANTS.items() for keys in budgets]
    errors: dict[str, float] = {}
    found, firsts = {}, []
    for name, variant, keys in tqdm(runs, "variants"):
        losses, checks = [], keys == budgets[1]
        for tokens in passages:
            predicted, error = logits(model, tokens, variant, keys, checks)
            losses.append(_loss(predicted, tokens))
            if checks:
                errors[name] = max(errors.get(name, 0.0), float(error))
        found[name, keys] = float(np.exp(np.mean(losses)))
        firsts += [predicted] * (keys == length)
    errors["whole window"] = float(jnp.abs(firsts[1] - firsts[0]).max() / jnp.abs(firsts[0]).max())
    print("Largest relative difference from plain attention:")
    for name, error in errors.items():
        print(f"  {name:22}{error:.1e}")
    if not all(error < 1e-4 for error in errors.values()):
        sys.exit("That is more than rounding explains.")
    return found


@jax.jit
def _loss(predicted: jax.Array, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predicted[:-1], tokens[1:]).mean()


def main(arguments: list[str] | None = None) -> dict[Any, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help=f"holds {' and '.join(FILES)} of any GPT-2")
    parser.add_argument("--tokens", type=int, default=1024, choices=(256, 512, 1024))
    parser.add_argument("--picture", default="language.png")
    options = parser.parse_args(arguments)

    model, tokenizer = load(options.folder)
    texts = (" ".join(topics[name].split()) for name in ("execmodel", "types"))
    passages = np.array([tokenizer.encode(text).ids[: options.tokens] for text in texts], np.int32)
    budgets = [options.tokens // part for part in (32, 16, 4)]
    print(
        f"{len(passages)} passages of {options.tokens:,} tokens, on the {jaxknn.backend()} backend"
    )
    with jax.default_matmul_precision("highest"):
        found = measure(model, passages, budgets)

    baseline = found["dense", options.tokens]
    print(f"Perplexity, which is {baseline:.2f} with dense attention, by keys seen:")
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name in VARIANTS:
        own = {keys: found[name, keys] for keys in budgets}
        print(
            f"  {name:22}", *(f"{k}: {x:6.2f} ({x / baseline - 1:+.1%}) " for k, x in own.items())
        )
        axes.semilogx(budgets, [*own.values()], "o-", label=name)
    axes.axhline(baseline, color="gray", linestyle="--", label="dense")
    axes.set(xlabel=f"keys seen, of up to {options.tokens:,}", ylabel="perplexity", title=MODEL)
    axes.set_xticks(budgets, [str(keys) for keys in budgets])
    axes.minorticks_off()
    axes.legend()
    figure.savefig(options.picture, dpi=110)

    prompt = tokenizer.encode("Scientists who study the ocean have found that").ids
    written = generate(model, jnp.array(prompt), 60, 32).tolist()
    print(f"With a cache and a window of 32:\n  {tokenizer.decode(prompt + written)}")
    print(f"Wrote {options.picture}")
    return found


if __name__ == "__main__":
    main()
