"""Times one whole step of each example, on the kernels and on the reference."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from benchmarks import measure
from examples import crystals, denoise, digits, gpt2, language, photos, stereo, weather


def _compile(example: Any, implementation: str) -> tuple[Any, Any]:
    if example is language:  # top-64 attention on 1,024 tokens, in a model of distilgpt2's shape
        given = gpt2.Model.random(6, 768, 50257, 1024), jax.numpy.arange(1024)
        return language.logits.lower(
            *given, language.top_k, 64, False, implementation
        ).compile(), given
    training = example.training(100, implementation)
    state = training.optimizer.init(training.parameters)
    arguments = jax.device_put((training.parameters, state, *next(iter(training.batches))))
    return jax.jit(lambda *x: training.step(*x)).lower(*arguments).compile(), arguments


def main() -> None:
    with ThreadPoolExecutor() as pool:
        programs = {
            f"{example.__name__}, {choice}": pool.submit(_compile, example, choice)
            for example in (denoise, photos, digits, stereo, weather, crystals, language)
            for choice in ("kernel", "reference")
        }
    for name, future in programs.items():
        program, arguments = future.result()
        used = program.memory_analysis()
        peak = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
        print(f"{name}: {measure.milliseconds(program, *arguments):.3g} ms, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
