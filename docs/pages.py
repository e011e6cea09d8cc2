"""Runs the Python code of a page of the manual."""

import functools
import re
from pathlib import Path
from typing import Any


@functools.cache
def run(page: Path) -> dict[str, Any]:
    """The names that it defines."""
    names: dict[str, Any] = {}
    for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        exec(compile(code, page.name, "exec"), names)
    return names
