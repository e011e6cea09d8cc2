"""Prints what is installed and what each device will use, and runs a small check there."""

import functools
import importlib
import platform
import sys
from importlib import metadata
from typing import Any

import jax
import numpy as np

import jaxknn
from jaxknn._runtime import native


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _results(features: jax.Array, implementation: Any) -> Any:
    """A search, and the gradient of three kinds of attention."""
    points = features.reshape(64, 2, 16)[:, 0, :3]
    distances, indices = jaxknn.knn(points, 5, implementation=implementation)

    def total(x: jax.Array) -> jax.Array:
        flat, options = x.reshape(64, 2, 16), {"implementation": implementation}
        outputs = (
            jaxknn.knn_attention(flat, flat, flat, indices, implementation=implementation),
            jaxknn.neighborhood_attention(x, x, x, (3, 3), **options),
            jaxknn.match_attention(x, x, x, 4 + features[..., :2], 1, **options),
        )
        return jax.numpy.stack([(y**2).sum() for y in outputs]).sum()

    return distances, jax.grad(total)(features)


def _check(device: Any) -> str | None:
    """What went wrong, if anything."""
    features = jax.device_put(np.random.default_rng(0).standard_normal((8, 8, 2, 16), "f"), device)
    try:
        got, want = (
            jax.device_get(jax.jit(functools.partial(_results, implementation=choice))(features))
            for choice in (None, "reference")
        )
    except RuntimeError as error:
        return str(error)
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(got, want, strict=True)]
    return None if np.max(errors) < 1e-4 else f"{np.max(errors):.1e} away from the reference"


def _layers_work() -> bool:
    """Flax is optional, so only one that is installed can fail."""
    if _version("flax") == "not installed":
        return True
    try:
        for name in "linen", "nnx":
            importlib.import_module(f"jaxknn.{name}")
    except ImportError as error:
        print("Flax layers: FAILED:", error)
        return False
    print("Flax layers: imported")
    return True


def main() -> int:
    """1 if a device fails its check, 3 if only Flax cannot be imported, and else 0."""
    print(f"Python {platform.python_version()}")
    for package in ("jaxknn", "jax", "jaxlib", "flax"):
        print(package, _version(package))
    cpu, cuda = native.cpu, native.cuda
    print(
        f"CPU kernels: {8 * cpu.vector_bytes()}-bit vectors, built on jaxlib {cpu.jaxlib_version}"
    )
    print("CUDA kernels:", f"architectures {cuda.architectures}, and PTX" if cuda else "not built")
    failed = False
    for device in dict.fromkeys([*jax.local_devices(), jax.local_devices(backend="cpu")[0]]):
        backend, fault = jaxknn.backend(device), _check(device)
        outcome = f"FAILED: {fault}" if fault else "passed"
        print(f"{device} ({device.device_kind}) uses {backend}; the check {outcome}")
        if backend == "reference":
            print(" ", native.obstacle(native.platform_of(device)))
        failed |= fault is not None
    layers_work = _layers_work()
    return 1 if failed else 0 if layers_work else 3


if __name__ == "__main__":
    sys.exit(main())
