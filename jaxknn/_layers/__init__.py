"""What the NNX and Linen modules share. Their own files only make parameters and random keys."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_flax(user: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "flax":
            raise
        message = f"{user} needs Flax, which is not installed. Run `pip install flax`."
        raise ModuleNotFoundError(message, name="flax") from error
