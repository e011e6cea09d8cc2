"""Keeps one file of results for each device, and the tables in the docs that show them."""

import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

from benchmarks.case import Case

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_START, _END = "<!-- results -->\n", "<!-- end of results -->\n"


def device_name() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    return f"CPU, {platform.machine()}, {os.cpu_count()} cores"


def save(name: str, result: dict[str, Any]) -> None:
    path = RESULTS / f"{re.sub(r'[^a-z0-9]+', '-', device_name().lower())}.json"
    cases = json.loads(path.read_text())["cases"] if path.exists() else {}
    cases[name] = result | {"jax": jax.__version__}
    text = json.dumps({"device": device_name(), "cases": cases}, indent=1, sort_keys=True)
    RESULTS.mkdir(exist_ok=True)
    path.write_text(text + "\n")


def _figures(values: list[float]) -> str:
    return " / ".join(f"{float(f'{value:.3g}'):g}" for value in values)


def cells(result: dict[str, Any]) -> dict[str, str]:
    def ratio(first: list[float], second: list[float]) -> str:
        return " / ".join(f"{a / b:.1f}" for a, b in zip(first, second, strict=False))

    def megabytes(*keys: str) -> str:
        return _figures([result[key] / 1e6 for key in keys if key in result])

    plain = result.get("plain_ms", [])
    return {
        "jaxknn, ms": _figures(result["ms"]),
        "plain, ms": _figures(plain),
        "speed-up": ratio(plain, result["ms"]),
        "times the floor": ratio(result["ms"], result["floor_ms"]),
        "ns per 1,000 pairs": _figures(
            [1e9 * ms / result["pairs"] for ms in result["ms"] if result["pairs"]]
        ),
        "temporary MB / bound": megabytes("temporary_bytes", "temporary_bound"),
        "plain, MB": megabytes("plain_temporary_bytes"),
    }


def _table(device: str, results: dict[str, Any], cases: list[Case]) -> str:
    rows = []
    for case in (case for case in cases if case.name in results):
        row = {"case": case.name} | cells(results[case.name])
        if "H100" in device:
            row["peer, measured separately"] = case.peer
        rows.append(row)
    versions = ", ".join(sorted({result["jax"] for result in results.values()}))
    return f"### {device} (jax {versions})\n\n{_markdown(rows)}"


def _markdown(rows: list[dict[str, str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page(cases: list[Case]) -> str:
    """The performance page, with its tables made afresh."""
    files = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"), reverse=True)]
    tables = [_table(file["device"], file["cases"], cases) for file in files]
    legend = _markdown([{"case": case.name, "work": case.description} for case in cases])
    before, _, rest = PAGE.read_text().partition(_START)
    return before + _START + "\n".join([legend, *tables]) + _END + rest.partition(_END)[2]
