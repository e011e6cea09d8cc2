"""One random problem's inputs and options, and the comparison of its results with the oracle's."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from backends import ON_GPU
from helpers import TOLERANCE


class Case:
    """The float inputs, and the oracle's results as it fills them in, one head at a time."""

    def __init__(self, random, device, queries, keys, keeps_batch_axes=False, group=None):
        self.random, self.device = random, device
        self.dtype = random.choice(["float32", "bfloat16", "bfloat16", "float16", "float64"])
        self.real = "float64" if self.dtype == "float64" else "float32"
        self.batch = [(), (), (2,), (2, 3)][random.integers(4)]
        self.keeps_batch_axes = keeps_batch_axes
        self.key_heads, self.group = random.choice([1, 1, 2, 3], 2)
        self.group = group or self.group
        self.heads = self.key_heads * self.group
        dims = [1, 3, 8, 16, 20, 32, 40, 64, 64, 72, 128] + [136, 256, 300] * ON_GPU
        self.dim = random.choice(dims)
        self.value_dim = self.dim if random.random() < 0.6 else random.choice(dims)
        scale = self.dim**-0.5 * random.choice([1, 1, 0.3, -1, 0])
        self.inputs = {"scale": np.asarray(scale, self.real)}
        self.want, self.spread, self.cancelled, self.options = {}, 0, 0, {}
        self.pairs = None  # their axes, in a table or edges
        self.add("query", (*queries, self.heads, self.dim), whole=True)
        self.mean = random.choice([0, 0, 4, -2])
        shared = self.shared_batch(0.3) if random.random() < 0.5 else None
        self.add("key", (*keys, self.key_heads, self.dim), batch=shared)
        self.add("value", (*keys, self.key_heads, self.value_dim), batch=shared)
        self.poison = random.choice([np.nan, np.inf, -np.inf]) if random.random() < 0.3 else None
        if self.poison is not None:
            poisoned = self.inputs[random.choice(["key", "value"])]
            poisoned.flat[random.integers(poisoned.size)] = self.poison
        self.d_output = self.cotangent((*queries, self.heads, self.value_dim))

    def add_options(self):
        """Any mix of them in half of the cases, from a stream of their own."""
        (random,) = self.random.spawn(1)
        has_cap, has_sinks, drops = random.random(3) < random.choice([0, 0.7])
        if has_cap:
            self.options["soft_cap"] = float(random.choice([0.5, 5, 1e4]))
        if has_sinks:
            sinks = 2 * random.standard_normal((*self.batch[random.integers(3) :], self.heads))
            sinks[random.random(sinks.shape) < 0.2] = -np.inf
            self.inputs["sinks"] = sinks.astype(self.real)
        if drops:
            self.options["dropout_rate"] = float(random.choice([0.1, 0.5]))
            self.options["dropout_rng"] = jax.random.key(random.integers(2**31))

    def add_pair_options(self, pairs):
        """Pair keys and values, as arrays or projected, and an additive score."""
        (random,) = self.random.spawn(1)
        self.pairs, chance = pairs, random.choice([0, 0.7])
        for side, dim in {"key": self.dim, "value": self.value_dim}.items():
            shapes, batch = {}, self.batch[random.integers(3) :]
            if random.random() < chance / 2:
                shapes = {
                    f"pair_{side}": (*batch, *pairs, random.choice([1, *[self.key_heads] * 3]), dim)
                }
            elif random.random() < chance:
                count = random.choice([1, 5, 12])
                shapes = {
                    f"{side}_features": (*batch, *pairs, count),
                    f"{side}_kernel": (count, self.key_heads, dim),
                }
            for name, shape in shapes.items():
                self.inputs[name] = (random.standard_normal(shape) / 2).astype(
                    jnp.dtype(self.dtype)
                )
        if random.random() < chance / 2:
            self.inputs["vector"] = random.standard_normal((self.heads, self.dim)).astype(self.real)

    def pair_rows(self, side, entry, head, places):
        """What the filled slots add to one side, and a function that takes its gradient."""
        name = f"pair_{side}" if f"pair_{side}" in self.inputs else f"{side}_features"
        if name not in self.inputs:
            return 0, lambda _: None
        arrays = self.wide[name], self.want[f"d_{name}"]
        if name == f"pair_{side}":
            rows, d_rows = (self.rows(x, entry, head, len(self.pairs)) for x in arrays)
            return rows[places], lambda x: np.add.at(d_rows, places, x)
        rows, d_rows = (self.rows(x[..., None, :], entry, 0, len(self.pairs)) for x in arrays)
        kernel, d_kernel = (
            x[:, head // self.group]
            for x in (self.wide[f"{side}_kernel"], self.want[f"d_{side}_kernel"])
        )

        def add(x):
            np.add.at(d_rows, places, x @ kernel.T)
            np.add(d_kernel, rows[places].T @ x, out=d_kernel)

        return rows[places] @ kernel, add

    def shared_batch(self, chance=0.7):
        """Some of the batch's axes."""
        batch = tuple(n if self.random.random() < chance else 1 for n in self.batch)
        return batch if self.keeps_batch_axes else batch[self.random.integers(2) :]

    def add(self, name, shape, dtype=None, whole=False, batch=None):
        batch = self.batch if whole else self.shared_batch() if batch is None else batch
        numbers = self.random.standard_normal(batch + shape)
        numbers += self.mean if name.endswith(("key", "value")) else 0
        self.inputs[name] = numbers.astype(jnp.dtype(dtype or self.dtype))

    def cotangent(self, shape):
        """In eighths, which every dtype holds."""
        return np.round(8 * self.random.standard_normal(self.batch + shape)) / 8

    @staticmethod
    def entry_of(array, entry, core):
        """A view of what one entry of the batch reads."""
        batch = array.shape[: array.ndim - core]
        return array[
            tuple(i % n for i, n in zip(entry[len(entry) - len(batch) :], batch, strict=True))
        ]

    def rows(self, array, entry, head, token_axes):
        """A view of one head, `[tokens, dim]`."""
        one = self.entry_of(array, entry, token_axes + 2)
        head = head * one.shape[-2] // self.heads
        return one.reshape(math.prod(one.shape[:-2]), *one.shape[-2:])[:, head]

    def each_head(self):
        self.wide = {name: np.asarray(x, np.float64) for name, x in self.inputs.items()}
        # The oracle's NaNs then show all that an infinity may reach.
        self.wide |= {
            k: np.where(np.isinf(x), np.nan, x)
            for k, x in self.wide.items()
            if k in ("key", "value")
        }
        self.want |= {f"d_{name}": np.zeros(x.shape) for name, x in self.inputs.items()}
        for name in self.inputs.keys() & {"key", "bias", "position_bias"}:
            self.want[f"variance_{name}"] = np.zeros(self.inputs[name].shape)
        return [(entry, head) for entry in np.ndindex(self.batch) for head in range(self.heads)]

    def add_scale_terms(self, terms):
        self.want["d_scale"] += terms.sum()
        self.spread += np.square(terms).sum()

    def check(self, function, cotangents, structure, implementations):
        """`function(inputs, structure, implementation)` gives results like `cotangents`."""

        def with_gradients(inputs, structure, implementation):
            results, pullback = jax.vjp(lambda x: function(x, structure, implementation), inputs)
            (gradients,) = pullback(
                {k: jnp.asarray(cotangents[k], x.dtype) for k, x in results.items()}
            )
            return results | {f"d_{name}": x for name, x in gradients.items()}

        implementation = str(self.random.choice(implementations))
        with jax.enable_x64(self.dtype == "float64"):
            device = dataclasses.replace(self.device, implementation=implementation)
            got = device.run(with_gradients, self.inputs, structure)
        assert got["output"].dtype == self.dtype
        shapes = {name: x.shape for name, x in self.inputs.items()}
        if self.poison is not None and np.isnan(self.poison):
            found, want = (
                np.isnan(np.asarray(x["output"], float)).any(-1) for x in (got, self.want)
            )
            # A dropped value need not be read.
            assert (found <= want if "dropout_rate" in self.options else found == want).all()
        # Sums round at the features' size. 16 bits get no such allowance: their sums are wider.
        unit = math.hypot(1, self.mean) if self.dtype == self.real else 1
        for name, found in got.items():
            reached = np.isnan(self.want[name])
            found, want = (
                np.where(reached, 0, np.asarray(x, float)) for x in (found, self.want[name])
            )
            largest = np.abs(want[np.isfinite(want)]).max(initial=unit)
            # A bias's gradient is a small difference of two products, one with the rounded output.
            variance = np.nan_to_num(self.want.get(f"variance_{name[2:]}", 0))
            # So is a key's, summed over its queries. That must be rid of the 16-bit rounding.
            eps = jnp.finfo(str(self.real if name == "d_key" else self.dtype)).eps
            rounding = float(eps) * math.sqrt(np.max(variance, initial=0))
            if name == "d_scale" and not reached:
                # One sum of every pair's term, so its error goes by the terms' size, not its own.
                largest = max(largest, math.sqrt(self.spread))
                # A weight and its cotangent are each rounded about four times, by eps / 2.
                rounding = 4 * float(np.finfo(self.real).eps) * math.sqrt(self.cancelled)
            np.testing.assert_allclose(
                found,
                want,
                rtol=0,
                atol=TOLERANCE[self.dtype] * largest + rounding,
                equal_nan=False,
                err_msg=f"{name} of {implementation} in {self.dtype} on {shapes}",
            )
