"""GPT-2's forward pass, with any attention."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

HEAD_DIM = 64
# (query, key, value, the layer's state) -> (output, its next state), on `[tokens, heads, dim]`
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    outer: dict[str, jax.Array]
    layers: list[dict[str, jax.Array]]

    @classmethod
    def from_checkpoint(cls, given: dict[str, Any]) -> "Model":
        arrays = {k.removeprefix("transformer."): jnp.asarray(x) for k, x in given.items()}

        def under(prefix: str) -> dict[str, jax.Array]:
            return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}

        count = sum(name.endswith("ln_1.bias") for name in arrays)
        outer = {name: x for name, x in arrays.items() if not name.startswith("h.")}
        return cls(outer, [under(f"h.{i}.") for i in range(count)])

    @classmethod
    def random(cls, layers: int, width: int, vocabulary: int, tokens: int) -> "Model":
        """For tests and timings."""
        sizes = {
            "attn.c_attn": (1, 3),
            "attn.c_proj": (1, 1),
            "mlp.c_fc": (1, 4),
            "mlp.c_proj": (4, 1),
        }
        shapes = {
            f"h.{i}.{k}": [width * n for n in x] for k, x in sizes.items() for i in range(layers)
        }
        shapes |= {f"h.{i}.ln_{n}": [width] for n in (1, 2) for i in range(layers)}
        shapes |= {"ln_f": [width], "wte": [vocabulary, width], "wpe": [tokens, width]}
        arrays: dict[str, jax.Array] = {}
        for seed, (name, shape) in enumerate(shapes.items()):
            noise = jax.random.normal(jax.random.key(seed), shape) / width**0.5
            arrays |= {
                f"{name}.weight": noise + ("ln_" in name),
                f"{name}.bias": jnp.zeros(shape[-1]),
            }
        return cls.from_checkpoint(arrays)

    def __call__(
        self, tokens: jax.Array, attends: list[Attend], states: list[Any], start: Any = 0
    ) -> tuple[jax.Array, list[Any]]:
        """The logits, and each layer's next state. `start` is the first token's position."""
        places = start + jnp.arange(len(tokens))
        x, found = self.outer["wte.weight"][tokens] + self.outer["wpe.weight"][places], []
        for own, attend, state in zip(self.layers, attends, states, strict=True):
            mixed = _linear(own, "attn.c_attn", _norm(own, "ln_1", x))
            query, key, value = jnp.unstack(mixed.reshape(len(x), 3, -1, HEAD_DIM), axis=1)
            seen, state = attend(query, key, value, state)
            x += _linear(own, "attn.c_proj", seen.reshape(x.shape))
            x += _linear(
                own, "mlp.c_proj", jax.nn.gelu(_linear(own, "mlp.c_fc", _norm(own, "ln_2", x)))
            )
            found.append(state)
        return _norm(self.outer, "ln_f", x) @ self.outer["wte.weight"].T, found


def _linear(own: dict[str, jax.Array], name: str, x: jax.Array) -> jax.Array:
    return x @ own[f"{name}.weight"] + own[f"{name}.bias"]


def _norm(own: dict[str, jax.Array], name: str, x: jax.Array) -> jax.Array:
    normal = jax.nn.standardize(x, epsilon=1e-5)
    return normal * own[f"{name}.weight"] + own[f"{name}.bias"]
