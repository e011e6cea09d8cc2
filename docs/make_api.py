"""Writes api.md from the docstrings."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import jaxknn

PAGE = Path(__file__).with_name("api.md")
_INTRODUCTION = """# API

`make docs` makes this page from the docstrings. See also the [conventions](conventions.md).
`jaxknn.linen` has the layers of `jaxknn.nnx`, without `in_features`, `in_kv_features` and `rngs`.
"""


def _signature(function: Any) -> str:
    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if callable(default) and default is not parameter.empty:
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    given = inspect.signature(function).parameters.values()
    signature = inspect.Signature([plain(x) for x in given if x.name != "self"])
    return str(signature).replace("Ellipsis", "...")


def _markdown(docstring: str) -> str:
    """Turns the indented sections into lists."""
    text = re.sub(r"^  (\w+):", r"- `\1`:", docstring, flags=re.MULTILINE)
    text = re.sub(r"^Returns:\n  ", "**Returns:** ", text, flags=re.MULTILINE)
    return re.sub(r"\n +", " ", re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE))


def _entry(name: str, function: Any, docstring: str | None) -> list[str]:
    call = textwrap.fill(name + _signature(function), 96, subsequent_indent="    ")
    return [f"```\n{call}\n```", *([_markdown(inspect.cleandoc(docstring))] if docstring else [])]


def _describe(name: str, thing: Any) -> list[str]:
    if not inspect.isclass(thing):
        return _entry(name, thing, thing.__doc__)
    is_tuple = issubclass(thing, tuple)
    parts = _entry(name, thing if is_tuple else thing.__init__, thing.__doc__)
    if not is_tuple and "Args:" not in (thing.__doc__ or ""):
        parts.append(_markdown(inspect.getdoc(thing.__init__) or ""))
    for member in vars(thing):
        method = getattr(thing, member)
        is_public = member == "__call__" or not member.startswith(("_", "tree_"))
        if is_public and inspect.isroutine(method) and method.__doc__:
            parts += _entry(f"{name}.{member}", method, method.__doc__)
    return parts


def page() -> str:
    parts = [_INTRODUCTION.strip()]
    for module in (jaxknn, jaxknn.nnx, *(getattr(jaxknn.compat, x) for x in jaxknn.compat.__all__)):
        parts += [f"## {module.__name__}", _markdown(inspect.cleandoc(module.__doc__ or ""))]
        lazy = ["NeighborhoodAttention"] * (module is jaxknn.compat.natten)
        for name in [*module.__all__, *lazy]:
            if not inspect.ismodule(thing := getattr(module, name)):
                parts += [f"### {name}", *_describe(name, thing)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
