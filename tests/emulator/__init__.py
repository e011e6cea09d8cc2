"""Runs the CUDA kernels' own source on the CPU, in a program built with AddressSanitizer."""

import contextlib
import fcntl
import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn._runtime import native
from jaxknn._runtime.primitive import Operation

SOURCE = Path(__file__).parent
BUILD = SOURCE.parents[1] / "build" / "emulator"


allowed = False  # by --emulator, so that the other tests never wait for its build


class Fault(Exception):
    pass


@functools.cache
def program():
    assert allowed, "a test that reaches the CUDA source needs the marker `cuda`"
    BUILD.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run = functools.partial(subprocess.run, check=True, env=os.environ | {"PATH": path})
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several test processes may get here at once
        run(["cmake", "-GNinja", "-S", SOURCE, "-B", BUILD])
        run(["cmake", "--build", BUILD])
    return BUILD / "emulator"


def run(operation, geometry, batch_rank, operands, results, records=False):
    """Like `native.call`, on NumPy arrays."""
    buffers = [
        " ".join([direction, name, x.dtype.name, *map(str, x.shape)])
        for direction, arrays in {"in": operands, "out": results}.items()
        for name, x in arrays.items()
    ]
    done = subprocess.run(
        [program(), operation, geometry, str(batch_rank), *buffers],
        input=b"".join(x.tobytes() for x in operands.values()),
        capture_output=True,
        check=False,
    )
    if done.returncode != 0:
        raise Fault(done.stderr.decode()[:3000])
    if records:
        native.records.append((operation, *done.stderr.decode().splitlines()[-1].split(":", 1)))
    found, offset = {}, 0
    for name, x in results.items():
        found[name] = np.frombuffer(done.stdout, x.dtype, x.size, offset).reshape(x.shape)
        offset += found[name].nbytes
    return found


def _call(operation, geometry, batch_rank, operands, results, records=False):
    # Arrays cross as bytes: the callback's thread does not see a local `enable_x64`.
    def as_bytes(x):
        return jax.lax.bitcast_convert_type(x.astype("uint8") if x.dtype == bool else x, jnp.uint8)

    types = {name: (x.shape, x.dtype) for name, x in operands.items()}
    byte_types = {name: jax.eval_shape(as_bytes, x) for name, x in results.items()}

    def callback(raw):
        arrays = {k: np.array(raw[k]).reshape(-1).view(t).reshape(s) for k, (s, t) in types.items()}
        found = run(operation, geometry, batch_rank, arrays, results, records)
        return {
            k: x.reshape(-1).view(np.uint8).reshape(byte_types[k].shape) for k, x in found.items()
        }

    found = jax.pure_callback(callback, byte_types, jax.tree.map(as_bytes, dict(operands)))
    return {k: jax.lax.bitcast_convert_type(found[k], x.dtype) for k, x in results.items()}


@contextlib.contextmanager
def active():
    """What is lowered for the CPU in this context calls the emulator as if it were a GPU."""
    program()
    launch = Operation._launch
    with (
        mock.patch.object(native, "call", _call),
        mock.patch.object(Operation, "_launch", lambda self, _, *rest: launch(self, "cuda", *rest)),
    ):
        yield


@contextlib.contextmanager
def as_hopper():
    with active(), mock.patch.dict(os.environ, EMULATE_HOPPER="1"):
        yield
