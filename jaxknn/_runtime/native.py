"""Loads the compiled kernels, registers them with XLA, and calls them."""

import importlib
import importlib.util
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

_REBUILD = "run `pip install --force-reinstall --no-deps .` in a clone of jaxknn"
_OLDEST_CAPABILITY = 8.0


def _load(name: str) -> Any:
    """The extension module, or None if it was not built."""
    name = f"jaxknn.{name}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def check_jaxlib(built: str, running: str) -> None:
    """Handlers built on newer headers would make the process's first JAX call fail."""

    def release(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)[:3]]

    if release(running) < release(built):
        raise ImportError(
            f"jaxknn was built with jaxlib {built} and cannot run on the older jaxlib {running}. "
            f"Upgrade JAX, or {_REBUILD}."
        )


cpu = _load("_cpu")
if cpu is None:
    raise ImportError(
        "jaxknn's compiled kernels are missing. Inside a clone, the source folder hides an "
        "installed copy: leave that directory, or install with `pip install -e .`."
    )
check_jaxlib(cpu.jaxlib_version, jaxlib.__version__)
cuda = _load("_cuda")

RECORDING_TARGET = "jaxknn_explained"
for _platform, _module in {"cpu": cpu, "CUDA": cuda}.items():
    if _module is not None:
        jax.ffi.register_ffi_target(RECORDING_TARGET, _module.recording_handler, _platform)
        for _operation in cpu.operations:
            jax.ffi.register_ffi_target(f"jaxknn_{_operation}", _module.handler, _platform)


# Set by `explain`. It is part of the key of JAX's caches, so each explanation is lowered anew.
explanation = jax.make_user_context()
# The operation, kernel and reason of each explained call that no handler sees.
records: list[tuple[str, str, str]] = []


def take_records() -> list[tuple[str, str, str]]:
    found = records + [x for module in (cpu, cuda) if module for x in module.take_records()]
    records.clear()
    return found


def _cuda_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # lowering for CUDA needs no GPU
        return []


def platform_of(device: Any) -> str:
    return "cuda" if device in _cuda_devices() else device.platform


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _driver_needed(device: Any) -> int:
    """Machine code runs on any driver of the toolkit's major version, but PTX on no older one."""
    capability = round(10 * float(device.compute_capability))
    has_code = any(
        capability // 10 * 10 <= int(x) <= capability for x in cuda.architectures.split()
    )
    return cuda.toolkit_version // 1000 * 1000 if has_code else cuda.toolkit_version


def obstacle(platform: str) -> str | None:
    """Why the kernels cannot run on a platform, with the remedy; None if they can."""
    if platform == "cpu":
        return None
    if platform != "cuda":
        return "jaxknn has kernels for CPUs and NVIDIA GPUs only."
    if cuda is None:
        return f"jaxknn was built without its CUDA kernels. Set JAXKNN_CUDA=1 and {_REBUILD}."
    for device in _cuda_devices():
        if float(device.compute_capability) < _OLDEST_CAPABILITY:
            return (
                f"jaxknn's CUDA kernels need compute capability {_OLDEST_CAPABILITY} or newer, "
                f"and the {device.device_kind} has {device.compute_capability}."
            )
        if (needed := _driver_needed(device)) > (driver := cuda.driver_version()):
            return (
                f"jaxknn's CUDA kernels were built with CUDA {_dotted(cuda.toolkit_version)}. On "
                f"the {device.device_kind} they need a driver for CUDA {_dotted(needed)}, and this "
                f"one is for {_dotted(driver)}. Upgrade the driver, or put an nvcc that is no "
                f"newer than it on PATH, leave JAXKNN_CUDA unset, and {_REBUILD}."
            )
    return None


def backend(device: Any = None) -> str:
    """What `implementation=None` runs on a device: `"cuda"`, `"cpu"` or `"reference"`.

    Args:
      device: a `jax.Device`; by default the first of JAX's default backend.
    """
    device = jax.local_devices()[0] if device is None else device
    platform = platform_of(device)
    return "reference" if obstacle(platform) else platform


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs for a function that uses the kernels.

    JAX refuses custom calls from other packages unless they are named. The process that runs the
    exported function must import the same version of jaxknn.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(f"jaxknn_{x}") for x in cpu.operations]


def ballast(*buffers: Any) -> dict[str, jax.Array]:
    """An operand that no kernel reads, for all but tiny calls on the CPU.

    XLA counts no arithmetic in a custom call, and runs a program with under 1,000 operations on the
    caller's thread. That would make the call wait for its results, and hold back Ctrl-C.
    """
    if not any(jax.export.is_symbolic_dim(x.size) or x.size > 2**14 for x in buffers):
        return {}
    return {"ballast": jnp.square(jax.lax.optimization_barrier(jnp.zeros(1100, jnp.float32)))}


def call(
    operation: str,
    geometry: str,
    batch_rank: int,
    operands: Mapping[str, jax.Array],
    results: Mapping[str, jax.ShapeDtypeStruct],
    is_explained: bool = False,
) -> dict[str, jax.Array]:
    """One custom call. The handler finds each buffer by its name."""
    target = RECORDING_TARGET if is_explained else f"jaxknn_{operation}"
    outputs = jax.ffi.ffi_call(target, list(results.values()))(
        *operands.values(),
        format=np.int64(cpu.call_format),
        operation=operation,
        geometry=geometry,
        names=" ".join([*operands, *results]),
        batch_rank=np.int64(batch_rank),
    )
    return dict(zip(results, outputs, strict=True))
