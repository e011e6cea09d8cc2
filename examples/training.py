"""The training loop that the examples share."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import optax
from tqdm import tqdm


class Training(NamedTuple):
    loss: Callable[..., jax.Array]  # of the parameters and a batch's arrays
    parameters: Any
    optimizer: optax.GradientTransformation
    batches: Iterable[tuple[Any, ...]]

    def step(self, parameters: Any, state: Any, *batch: Any) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(self.loss)(parameters, *batch)
        updates, state = self.optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, loss

    def run(self, steps: int) -> Any:
        """The trained parameters."""
        step = jax.jit(lambda *arguments: self.step(*arguments))
        parameters, state = self.parameters, self.optimizer.init(self.parameters)
        batches = itertools.islice(self.batches, steps)
        for batch in (bar := tqdm(batches, "training", steps, disable=jax.process_index() > 0)):
            parameters, state, loss = step(parameters, state, *batch)
            bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
        return parameters


def adam(rate: float, steps: int) -> optax.GradientTransformation:
    """With a short warm-up, and then a cosine decay."""
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 20, steps + 1)
    return optax.adam(schedule, b2=0.95)
