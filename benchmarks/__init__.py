"""Checks and times jaxknn beside plain `jax.numpy`. Run `python -m benchmarks --help`."""
