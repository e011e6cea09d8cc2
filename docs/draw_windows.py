"""Draws windows.png: what each option does to a window."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxknn import Window

LENGTH, QUERY = 12, (1, 6)
OPTIONS: dict[str, dict[str, Any]] = {
    "size 5": {},
    "dilation 2": {"dilation": 2},
    "stride 3": {"stride": 3},
    "causal": {"causal": True},
    "periodic": {"periodic": True},
    "clipped": {"border": "clip"},
    "clipped, before 1": {"border": "clip", "before": 1},
}


def main() -> None:
    figure = Figure(figsize=(14, 4.6), layout="constrained")
    for column, (title, options) in zip(
        figure.subplots(2, len(OPTIONS)).T, OPTIONS.items(), strict=True
    ):
        line = np.asarray(Window((5,), **options).indices((LENGTH,)))
        pairs = (line[..., None] == np.arange(LENGTH)).any(1) + np.eye(LENGTH)
        keys = np.asarray(Window((5, 5), **options).indices((LENGTH, LENGTH)))[QUERY]
        seen = np.isin(np.arange(LENGTH**2), keys).reshape(LENGTH, LENGTH).astype(float)
        seen[QUERY] += 1
        for axes, cells in zip(column, (pairs, seen), strict=True):
            axes.pcolormesh(cells[::-1], cmap="Blues", vmax=2.2, edgecolors="white", linewidth=0.5)
            axes.set(aspect=1, xticks=[], yticks=[])
        column[0].set(title=title, xlabel="key")
    figure.axes[0].set_ylabel("1D: query")
    figure.axes[len(OPTIONS)].set_ylabel("2D: the keys of the dark query")
    figure.savefig(Path(__file__).with_name("windows.png"), dpi=80)


if __name__ == "__main__":
    main()
