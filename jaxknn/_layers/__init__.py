"""What the NNX and Linen modules share. Their own files only make parameters and random keys."""

import contextlib
from collections.abc import Iterator
from importlib.metadata import version


@contextlib.contextmanager
def needs_flax(user: str) -> Iterator[None]:
    """Around an import of Flax alone, so that whatever fails in it is not this package's."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        missing = error.name or "" if isinstance(error, ModuleNotFoundError) else None
        if missing == "flax":
            message = f"{user} needs Flax, which is not installed. Run `pip install flax`."
            raise ModuleNotFoundError(message, name="flax") from error
        if missing is not None and not missing.startswith("jax"):
            raise
        raise ImportError(
            f"{user} needs Flax, and flax {version('flax')} fails to import with jax "
            f"{version('jax')}: {error}. The fault is between those two. Install a newer Flax or "
            "an older JAX; constraints.txt in a clone of jaxknn has a pair that works."
        ) from error
