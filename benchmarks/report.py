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
README = PAGE.parents[1] / "README.md"
_HEADLINES = {
    "K1": "343,274 points, 16 neighbors, 1x64 float32",
    "G1": "64 images of 56x56, window 7x7, 2x32 bfloat16",
    "G8": "video of 30x48x80, window 18x24x24, 8x128 bfloat16",
    "E1": "800,000 edges, 6x16 float32",
    "M1": "stereo matches, 2x384x384, 4x32 float16",
    "S1": "16 nearest of a million points",
    "A1": "a weather model's encoder: 725,760 edges with features, 16x64 bfloat16",
    "T4": "GenCast's mesh: 40,962 nodes, 3,072 neighbors, 4x128 bfloat16",
    "L1": "a language model's window: 4,096 of 32,768 tokens, 32x128 bfloat16",
    "S7": "32 nearest of 65,536 embeddings of 128",
}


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


def h100_results() -> dict[str, Any]:
    return json.loads(next(RESULTS.glob("*h100*.json")).read_text())["cases"]


def peer_times(case: Case, result: dict[str, Any]) -> dict[str, list[float]]:
    """Those of other libraries, whether measured in the same run or separately."""
    separate = [float(x) for x in re.findall(r"\d+(?:\.\d+)?", case.peer)[-len(result["ms"]) :]]
    name = re.split("[ ,]", case.peer)[0]
    return result.get("rival_ms", {}) | ({f"{name}*": separate} if separate else {})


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


def rivals(result: dict[str, Any]) -> str:
    return ", ".join(f"{k} {_figures(ms)}" for k, ms in result.get("rival_ms", {}).items())


def _table(device: str, results: dict[str, Any], cases: list[Case]) -> str:
    rows = []
    for case in (case for case in cases if case.name in results):
        row = {"case": case.name} | cells(results[case.name])
        if "NVIDIA" in device:
            row["peer, on an H100 separately"] = case.peer
            row["peer, in this run"] = rivals(results[case.name])
        rows.append(row)
    versions = ", ".join(sorted({result["jax"] for result in results.values()}))
    return f"### {device} (jax {versions})\n\n{_markdown(rows)}"


def _markdown(rows: list[dict[str, str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page(cases: list[Case]) -> str:
    """The performance page, with its tables made afresh."""
    paths = sorted(RESULTS.glob("*.json"), key=lambda path: (path.name.startswith("cpu"), path))
    files = [json.loads(path.read_text()) for path in paths]
    tables = [_table(file["device"], file["cases"], cases) for file in files]
    legend = _markdown([{"case": case.name, "work": case.description} for case in cases])
    text = _filled(PAGE.read_text(), "results", "\n".join([legend, *tables]))
    return _filled(text, "headlines", _headlines(cases))


def readme(cases: list[Case]) -> str:
    return _filled(README.read_text(), "headlines", _headlines(cases))


def _headlines(cases: list[Case]) -> str:
    results, rows = h100_results(), []
    for case in (case for case in cases if case.name in _HEADLINES.keys() & results.keys()):
        result = results[case.name]
        others = peer_times(case, result) | {"plain JAX": result.get("plain_ms", [])}
        best = [
            min((ms[i], name) for name, ms in others.items() if ms)
            for i in range(len(result["ms"]))
        ]
        rows.append(
            {
                "work": _HEADLINES[case.name],
                "jaxknn": _figures(result["ms"]),
                "the best other": _figures([ms for ms, _ in best]),
                "which is": " / ".join(dict.fromkeys(name for _, name in best)).replace("*", "\\*"),
            }
        )
    return _markdown(rows)


def _filled(text: str, name: str, table: str) -> str:
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    before, _, rest = text.partition(start)
    return before + start + table + end + rest.partition(end)[2]
